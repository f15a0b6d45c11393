"""What shards, token files and files of records are called, and which files belong together."""

import os
import re

from streampack.storage.urls import join, split, without_query

STAGING_FOLDER = ".staging"
JOB_FILE = f"{STAGING_FOLDER}/job"  # marks a folder that a writer has begun and not finished
ARRAY_JOBS_FOLDER = f"{STAGING_FOLDER}/parts"  # a folder for each job of an array, until they are merged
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


MEGATRON_INDEX, ARROW, CHECKSUMS = ".idx", ".arrow", ".checksums"
_DOLMA_INDEX = ".csv.gz"
_DATA_ENDINGS = (".bin", ".ds", ".npy", ARROW)
_OLMO_IDS, _OLMO_MASK = re.compile(r"^token_ids(?=.*\.npy$)"), re.compile(r"^labels_mask(?=.*\.npy$)")
_MEGATRON_CACHE = re.compile(
    r".+_indexmap_.+_idx\.npy|[0-9a-f]{32}-\w+Dataset-.*(_index\.npy|description\.txt)"
)


def is_data_name(name: str) -> bool:
    return name.endswith(_DATA_ENDINGS) and not _OLMO_MASK.match(name) and not is_megatron_cache(name)


def is_megatron_cache(name: str) -> bool:
    """Whether it is one of the shuffled orders that Megatron keeps beside its data, or describes them."""
    return bool(_MEGATRON_CACHE.fullmatch(name))


def data_behind(name: str) -> str | None:
    """Return the file of tokens that a name stands for.

    An index stands for its data, even if that is gone.
    """
    if is_data_name(name):
        return name
    if name.endswith(MEGATRON_INDEX):
        return name.removesuffix(MEGATRON_INDEX) + ".bin"
    if name.endswith((".ds.index", ".ds.loss", ".ds.metadata")):
        return name.rpartition(".")[0]
    return _OLMO_MASK.sub("token_ids", name) if _OLMO_MASK.match(name) else None


def is_of_a_set(name: str) -> bool:
    """Whether it may be a file of tokens, or one that goes with such a file."""
    return bool(data_behind(name)) or name.endswith((_DOLMA_INDEX, CHECKSUMS))


def stem(name: str) -> str:
    return name.rpartition(".")[0]


def key_prefix(url: str) -> str:
    """A document's key is this and its number in the file, from 0."""
    return f"{stem(split(url)[1])}:"


def companion_urls(url: str) -> dict[str, str]:
    """Return the files that may describe a file of tokens, by their role."""
    folder, name = split(url)
    names = {}
    if name.endswith(".bin"):
        names = {"index": stem(name) + MEGATRON_INDEX}
    elif name.endswith(".ds"):
        names = {"index": f"{name}.index", "mask": f"{name}.loss", "metadata": f"{name}.metadata"}
    elif name.endswith(".npy"):
        names = {"index": stem(name) + _DOLMA_INDEX}
        names |= {"mask": _OLMO_IDS.sub("labels_mask", name)} if _OLMO_IDS.match(name) else {}
    return {role: join(folder, each) for role, each in names.items()}


FORMAT_OF_EXTENSION = {
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    **dict.fromkeys(("tar", "tgz", "tzst"), "tar"),
    **dict.fromkeys(("txt", "text", "md"), "text"),
    "csv": "csv",
    "tsv": "tsv",
    "wet": "wet",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_DOCUMENTATION = re.compile(
    r"((readme|licen[sc]e)([-_.]\w+)?|change[-_]?log|contributing|code_of_conduct|copying|notice"
    r"|release[-_]notes|data(set)?[-_]?card|datasheet|(md5|sha\d+|check)sums?)"
    r"([-_.][a-z]{2}([-_][a-z]{2,4})?)?(\.(md|txt|text|rst))?"  # with a language, as in README.zh-CN.md
    r"|(authors|changes|citation|contributors)\.(md|rst)"
)
_METADATA = re.compile(
    r"(readme|licen[sc]e|notice|sources)(\.\w+)?|(dataset_infos?|dataset_dict|state|manifest)\.json"
    r"|cache-\w+\.arrow"
)


def split_extension(url: str) -> tuple[str, str]:
    """Return a file's path without its endings, and its extension: `a/B.csv.gz` gives `a/b` and `csv`."""
    path, extension = os.path.splitext(_COMPRESSED.sub("", without_query(url)[0].lower()))
    return path, extension[1:]


def is_compressed_name(url: str) -> bool:
    return bool(_COMPRESSED.search(without_query(url)[0].lower()))


def record_format(url: str) -> str | None:
    """Return the format of records that a file's extension stands for, if it is a known one."""
    return FORMAT_OF_EXTENSION.get(split_extension(url)[1])


def is_documentation(url: str) -> bool:
    """Whether a file is prose about a dataset, such as its README, CHANGELOG or LICENSE."""
    return record_format(url) in (None, "text") and bool(
        _DOCUMENTATION.fullmatch(_COMPRESSED.sub("", split(url)[1].lower()))
    )


def is_record_file(url: str) -> bool:
    """Whether a file in a folder counts as data: its extension is known, and it describes no other files."""
    name = split(url)[1]
    is_about_data = is_documentation(url) or _METADATA.fullmatch(name.lower()) or is_megatron_cache(name)
    return record_format(url) is not None and not is_about_data
