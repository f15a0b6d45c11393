"""What the files in a folder of shards are called."""

import re

SCRATCH = ".staging"
JOB_FILE = f"{SCRATCH}/job"  # marks a folder that a writer has begun and not finished
PORTIONS = f"{SCRATCH}/parts"  # a folder for each job of an array, until they are merged
INDEX_SUFFIX = ".index"
_SHARD_ENDINGS = (".tar", ".tar.zst", ".tar.zstd", ".tzst", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
SIDECAR_SUFFIX = ".columns"
_SIDECAR = re.compile(r"(.+)\.[0-9a-f]{16}\.columns")
# Its prefix, its number, and then the job of an array that wrote it and its number in that job.
OUR_SHARD = re.compile(r"(shard|shard-new)-(\d{6,})(?:-p\d{6,}-\d{6,})?\.tar(?:\.zst)?")


def sidecar_name(shard: str, digest: str) -> str:
    """A sidecar is named by its content, so a new one never takes the place of one that a job reads."""
    return f"{shard}.{digest}{SIDECAR_SUFFIX}"


def shard_of_sidecar(name: str) -> str | None:
    match = _SIDECAR.fullmatch(name)
    return match[1] if match and is_shard_name(match[1]) else None


def shard_of(name: str) -> str:
    """Return the shard whose index or sidecar a file is; for any other file, its own name."""
    return shard_of_sidecar(name) or name.removesuffix(INDEX_SUFFIX)


def is_shard_name(name: str) -> bool:
    hidden = any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))
    return name.lower().endswith(_SHARD_ENDINGS) and not hidden
