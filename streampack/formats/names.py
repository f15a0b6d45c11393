"""What files of records are called, and which files beside them are no data."""

import os
import re

from streampack.formats.tokens.names import is_megatron_cache
from streampack.storage.urls import split, without_query

FORMAT_OF_EXTENSION = {
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    **dict.fromkeys(("tar", "tgz", "tzst"), "tar"),
    **dict.fromkeys(("txt", "text", "md"), "text"),
    "csv": "csv",
    "tsv": "tsv",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_DOCUMENTATION = re.compile(
    r"((readme|licen[sc]e)([-_.]\w+)?|changelog|contributing|code_of_conduct|copying|notice)"
    r"(\.(md|txt|text|rst))?"
)
_METADATA = re.compile(
    r"(readme|licen[sc]e|notice|sources)(\.\w+)?|(dataset_infos?|dataset_dict|state|manifest)\.json"
    r"|cache-\w+\.arrow"
)


def split_extension(url: str) -> tuple[str, str]:
    """Return a file's path without its endings, and its extension: `a/B.csv.gz` gives `a/b` and `csv`."""
    path, extension = os.path.splitext(_COMPRESSED.sub("", without_query(url)[0].lower()))
    return path, extension[1:]


def record_format(url: str) -> str | None:
    """Return the format of records that a file's extension stands for, if it is a known one."""
    return FORMAT_OF_EXTENSION.get(split_extension(url)[1])


def is_documentation(url: str) -> bool:
    """Whether a file is prose about a dataset, such as its README, CHANGELOG or LICENSE."""
    return record_format(url) in (None, "text") and bool(_DOCUMENTATION.fullmatch(split(url)[1].lower()))


def is_record_file(url: str) -> bool:
    """Whether a file in a folder counts as data: its extension is known, and it describes no other files."""
    name = split(url)[1]
    is_about_data = is_documentation(url) or _METADATA.fullmatch(name.lower()) or is_megatron_cache(name)
    return record_format(url) is not None and not is_about_data
