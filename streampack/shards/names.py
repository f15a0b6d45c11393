"""What the files in a folder of shards are called."""

SCRATCH = ".staging"
JOB_FILE = f"{SCRATCH}/job"  # marks a folder that a writer has begun and not finished
_SHARD_ENDINGS = (".tar", ".tar.zst", ".tar.zstd", ".tzst", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def is_shard_name(name: str) -> bool:
    hidden = any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))
    return name.lower().endswith(_SHARD_ENDINGS) and not hidden
