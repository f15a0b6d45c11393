"""From the paths, folders, patterns and URLs that a user names to a list of files in a fixed order."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from streampack.errors import ConfigError, InputError, did_you_mean
from streampack.prepare.files.splits import ALL, choose_split, split_of
from streampack.shards.energon import SPLIT_FILES, read_energon_split
from streampack.storage.files import Storage
from streampack.storage.patterns import expand_braces
from streampack.storage.urls import absolute, is_http, is_local, join, redact, split, without_query

STDIN = "-"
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
# Files that describe a dataset, and lie beside its data.
_NOT_DATA = re.compile(
    r"(readme|licen[sc]e|notice|sources)(\.\w+)?|(dataset_infos?|dataset_dict|state|manifest)\.json|cache-\w+\.arrow"
)
_MAX_FILES = 1_000_000


@dataclass(frozen=True)
class Input:
    url: str
    size: int | None = None  # known for local files
    inner_name: str = ""  # its path inside the folder that was named, if one was
    excluded_keys: frozenset[str] = frozenset()  # of a tar's samples
    dataset: Any = field(
        default=None, compare=False
    )  # a Hugging Face Dataset, which is read instead of a file

    @property
    def short_name(self) -> str:
        """The same wherever the data lies."""
        return self.inner_name.encode(errors="replace").decode() or self.name.rpartition("/")[2]

    @property
    def name(self) -> str:
        return "standard input" if self.url == STDIN else redact(self.url).encode(errors="replace").decode()

    @property
    def extension(self) -> str:
        return os.path.splitext(_COMPRESSED.sub("", without_query(self.url)[0].lower()))[1][1:]


def find_inputs(
    given: Iterable[str], storage: Storage, out: str, remarks: list[str], wanted_split: str | None = None
) -> list[Input]:
    """The files, in the order given. Those of a folder or a pattern are sorted, and none lies in `out`."""
    inputs: list[Input] = []
    for name in given:
        for pattern in _expand_braces(name):
            found = _files(pattern, storage, absolute(out), remarks)
            inputs += (
                _folder(pattern, storage, absolute(out), remarks, wanted_split)
                if found is None
                else _named(pattern, found, wanted_split, remarks)
            )
            if len(inputs) > _MAX_FILES:
                raise InputError(
                    f"The inputs are more than {_MAX_FILES:,} files. Write them as several datasets."
                )
    if not inputs:
        raise InputError(
            "There is no input. Name a file, a folder, a pattern, a URL, or - for standard input."
        )
    if len({item.url for item in inputs}) < len(inputs):
        remarks.append("a file is named more than once, so its records are written more than once")
    return inputs


def _size(url: str) -> int | None:
    return os.path.getsize(absolute(url)) if is_local(url) and os.path.isfile(absolute(url)) else None


def _expand_braces(name: str) -> list[str]:
    try:
        return expand_braces(name)
    except ConfigError as error:
        raise InputError(str(error)) from None


def _files(name: str, storage: Storage, out: str, remarks: list[str]) -> list[str] | None:
    """None for a folder."""
    if name == STDIN or is_http(name):
        return [name]
    if is_local(name) and os.path.exists(absolute(name)):
        return None if os.path.isdir(absolute(name)) else [name]
    if glob.has_magic(name):
        if is_local(name):
            found = glob.glob(os.path.expanduser(name.removeprefix("file://")), recursive=True)
            found = [url for url in found if not os.path.isdir(url) and not _is_inside(url, out)]
        else:
            filesystem, path = storage.filesystem(name)
            entries = storage.attempt("list", name, lambda: filesystem.glob(path, detail=True))
            found = [
                filesystem.unstrip_protocol(key) for key, entry in entries.items() if entry["type"] == "file"
            ]
        if not found:
            raise InputError(f"No file matches {redact(name)!r}. Check the pattern.")
        return sorted(found)
    if not is_local(name):
        return None if storage.list(name, recursive=True) else [name]
    folder, file = split(absolute(name))
    raise InputError(f"The input {name!r} does not exist.{did_you_mean(file, storage.list(folder))}")


def _named(pattern: str, urls: list[str], wanted: str | None, remarks: list[str]) -> list[Input]:
    """Files that the user has named, or matched with a pattern, are all read unless a split is asked for."""
    root = re.split(r"[*?\[]", without_query(pattern)[0] if is_http(pattern) else pattern)[0].rpartition("/")[
        0
    ]
    by_name = {
        url.removeprefix(root).lstrip("/") if url.startswith(root) else url.rpartition("/")[2]: url
        for url in urls
    }
    if wanted is not None:
        return [
            Input(by_name[name], _size(by_name[name]))
            for name in choose_split(list(by_name), wanted, redact(pattern), remarks)
        ]
    if len(splits := sorted(set(filter(None, map(split_of, by_name))))) > 1:
        remarks.append(
            f"{redact(pattern)} matches the splits {', '.join(splits)}, which are merged; see --split"
        )
    return [Input(url, _size(url)) for url in urls]


def _is_inside(url: str, folder: str) -> bool:
    return absolute(url).startswith(folder + "/")


def _folder(folder: str, storage: Storage, out: str, remarks: list[str], wanted: str | None) -> list[Input]:
    names = storage.list(folder, recursive=True)
    if wanted != ALL and not set(SPLIT_FILES).isdisjoint(names):
        return _energon_inputs(folder, storage, remarks, wanted)
    files: list[str] = []
    others: list[str] = []
    for name in names:
        url = join(folder, name)
        if any(part.startswith((".", "__MACOSX")) for part in name.split("/")) or _is_inside(url, out):
            continue
        is_data = Input(url).extension in FORMAT_OF_EXTENSION and not _NOT_DATA.fullmatch(
            split(url)[1].lower()
        )
        (files if is_data else others).append(name)
    if not files:
        raise InputError(
            f"The folder {redact(folder)!r} holds no data file outside --out. Known endings: "
            f"{', '.join(sorted(FORMAT_OF_EXTENSION))}. Name other files one by one."
        )
    if others:
        shown = ", ".join(name.rpartition("/")[2] for name in others[:3]) + (
            ", ..." if len(others) > 3 else ""
        )
        remarks.append(f"{redact(folder)}: files that are not data were passed over ({len(others)}): {shown}")
    on_hub, by_folder = folder.startswith("hf://"), "dataset_dict.json" in names
    chosen = choose_split(files, wanted, redact(folder), remarks, by_folder=by_folder, is_declared=on_hub)
    if on_hub and len(subsets := sorted({name.rpartition("/")[0] for name in chosen})) > 1:
        remarks.append(
            f"{folder}: the folders {', '.join(subsets[:5])} are merged; to read one, add it to the path"
        )
    return [Input(join(folder, name), _size(join(folder, name)), name) for name in chosen]


def _energon_inputs(folder: str, storage: Storage, remarks: list[str], wanted: str | None) -> list[Input]:
    found = read_energon_split(folder, wanted or "train", storage)
    assert found
    excluded = sum(map(len, found.excluded_keys.values()))
    without = f", without the {excluded:,} samples that it excludes" if excluded else ""
    remarks.append(f"{redact(folder)}: Energon's split {wanted or 'train'} is read{without}; see --split")
    return [
        Input(
            join(folder, name), _size(join(folder, name)), name, frozenset(found.excluded_keys.get(name, ()))
        )
        for name in found.shards
    ]
