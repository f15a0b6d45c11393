"""What the files in a folder of shards are called."""

import re

SCRATCH = ".staging"
JOB_FILE = f"{SCRATCH}/job"  # marks a folder that a writer has begun and not finished
_SHARD_ENDINGS = (".tar", ".tar.zst", ".tar.zstd", ".tzst", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
SIDECAR_SUFFIX = ".columns"
_SIDECAR = re.compile(r"(.+)\.[0-9a-f]{16}\.columns")


def sidecar_name(shard: str, digest: str) -> str:
    """A sidecar is named by its content, so a new one never takes the place of one that a job reads."""
    return f"{shard}.{digest}{SIDECAR_SUFFIX}"


def shard_of_sidecar(name: str) -> str | None:
    match = _SIDECAR.fullmatch(name)
    return match[1] if match and is_shard_name(match[1]) else None


def is_shard_name(name: str) -> bool:
    hidden = any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))
    return name.lower().endswith(_SHARD_ENDINGS) and not hidden
