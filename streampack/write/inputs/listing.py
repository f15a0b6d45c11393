"""From the paths, folders, patterns and URLs that a user names to a list of files in a fixed order."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from streampack.errors import ConfigError, InputError, ShardError, did_you_mean
from streampack.formats.locate import Located, Locator, doubles_note
from streampack.formats.manifest import MANIFEST_NAME
from streampack.formats.splits import ALL, choose_split, split_of, token_files_of_split
from streampack.formats.tar.names import INDEX_SUFFIX, is_shard_name
from streampack.formats.tokens.names import (
    ARROW,
    companion_urls,
    is_data_name,
    is_megatron_cache,
    is_of_a_set,
)
from streampack.storage.files import Storage
from streampack.storage.listing import Glob, first_of_each, is_glob, real_url
from streampack.storage.patterns import expand_braces
from streampack.storage.urls import (
    absolute,
    inner_name,
    is_http,
    is_local,
    join,
    redact,
    split,
    without_caches,
    without_query,
)

STDIN, STDIN_NAME = "-", "standard input"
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


class _NoDataError(InputError):
    """A name gives no file of records. It may still mean token files."""


@dataclass(frozen=True)
class Input:
    url: str
    size: int | None = None  # known for local files
    inner_name: str = ""  # its path inside the folder that was named, if one was
    excluded_keys: frozenset[str] = frozenset()  # of a tar's samples
    dataset: Any = field(default=None, compare=False)  # a Hugging Face Dataset, in place of a file

    @property
    def short_name(self) -> str:
        """The same wherever the data lies."""
        return self.inner_name.encode(errors="replace").decode() or self.name.rpartition("/")[2]

    @property
    def name(self) -> str:
        return STDIN_NAME if self.url == STDIN else redact(self.url).encode(errors="replace").decode()

    @property
    def is_pipe(self) -> bool:
        """Whether it can be read only once."""
        return self.url == STDIN or (self.dataset is None and is_local(self.url) and self.size is None)

    @property
    def may_be_token_file(self) -> bool:
        """By its name. Arrow files do not count, since they are read as rows with all their columns."""
        name = split(self.url)[1]
        return is_data_name(name) and not name.endswith(ARROW) and not self.is_pipe

    @property
    def extension(self) -> str:
        return os.path.splitext(_COMPRESSED.sub("", without_query(self.url)[0].lower()))[1][1:]


def find_inputs(
    given: Iterable[str], storage: Storage, out: str, remarks: list[str], wanted_split: str | None = None
) -> list[Input]:
    """The files, in the order given. Those of a folder or a pattern are sorted, and none lies in `out`."""
    inputs: list[Input] = []
    locator = Locator(storage, split=wanted_split, leave_out=absolute(out), is_thorough=True)
    for name in given:
        for pattern in _expand_braces(without_caches(name)):
            inputs += _files_of(pattern, locator, storage, remarks, wanted_split)
            if len(inputs) > _MAX_FILES:
                raise InputError(
                    f"The inputs are more than {_MAX_FILES:,} files. Write them as several datasets."
                )
    if not inputs:
        raise InputError(
            "There is no input. Name a file, a folder, a pattern, a URL, or - for standard input."
        )
    if len({real_url(item.url) for item in inputs}) < len(inputs):
        remarks.append("a file is named more than once, so its records are written more than once")
    return inputs


def _size(url: str) -> int | None:
    return os.path.getsize(absolute(url)) if is_local(url) and os.path.isfile(absolute(url)) else None


def _expand_braces(name: str) -> list[str]:
    try:
        return expand_braces(name)
    except ConfigError as error:
        raise InputError(str(error)) from None


def _is_file(name: str, storage: Storage) -> bool:
    if name == STDIN or is_http(name):
        return True
    url = absolute(name)
    if is_glob(url):
        return False
    if not is_local(url):
        entries = storage.entries_if_allowed(url)
        return not any(entries) if entries else not storage.read_if_present(join(url, MANIFEST_NAME))
    if not os.path.lexists(url):
        folder, file = split(url)
        raise _NoDataError(f"The input {name!r} does not exist.{did_you_mean(file, storage.list(folder))}")
    return os.path.exists(url) and not os.path.isdir(url)


def _files_of(
    name: str, locator: Locator, storage: Storage, remarks: list[str], wanted: str | None
) -> list[Input]:
    """Token files count where there is no other data. Their indexes and masks are no inputs of their own."""
    own: list[str] = []
    try:
        found = _inputs_of(name, locator, storage, own, wanted)
    except _NoDataError as error:
        if tokens := _token_inputs(name, storage, remarks, wanted, []):
            return tokens
        raise InputError(str(error)) from None
    names = [split(each.url)[1] for each in found]
    is_prefix = len(found) == 1 and not is_local(name) and found[0].extension not in FORMAT_OF_EXTENSION
    may_be_tokens = is_prefix or all(is_of_a_set(each) and not each.endswith(ARROW) for each in names)
    tables = [absolute(each.url) for each in found if each.extension == "csv"]
    if may_be_tokens and (tokens := _token_inputs(name, storage, remarks, wanted, tables)):
        return tokens
    remarks += own
    return found


def _token_inputs(
    name: str, storage: Storage, remarks: list[str], wanted: str | None, tables: list[str]
) -> list[Input]:
    """Empty unless all of the `tables` are their indexes."""
    if is_data_name(split(name)[1]) and is_local(name) and not is_glob(absolute(name)):
        return []  # it is an input as it is
    own: list[str] = []
    try:
        urls = token_files_of_split(name, storage, wanted, own)
    except ShardError as error:
        raise InputError(str(error)) from None
    indexes = {companion_urls(url).get("index") for url in urls}
    if any(split(url)[1].endswith(ARROW) for url in urls) or not indexes.issuperset(tables):
        return []
    remarks += own
    return [Input(url, _size(url) or (0 if is_local(url) else None)) for url in urls]


def _inputs_of(
    name: str, locator: Locator, storage: Storage, remarks: list[str], wanted: str | None
) -> list[Input]:
    if _is_file(name, storage):
        return _named(name, [name], wanted, remarks)
    url = absolute(name)
    try:
        found = locator.below(url)
    except ShardError as error:
        raise InputError(str(error)) from None
    remarks += found.notes()
    for folder, energon in found.splits.items():
        if wanted != ALL:
            excluded = sum(map(len, energon.excluded_keys.values()))
            without = f", without the {excluded:,} samples that it excludes" if excluded else ""
            remarks.append(
                f"{redact(folder)}: Energon's split {wanted or 'train'} is read{without}; see --split"
            )
    for place in found.places:
        if is_local(place.url) and not os.path.exists(place.url):
            raise InputError(f"Shard {place.url} is missing. Restore it, or run `streampack index`.")
    # Messages and manifests name files as the user spelt their folder.
    root, spelt = Glob(url).root, _fixed_start(name) if is_glob(url) else name
    if absolute(spelt) != root:
        spelt = root

    def as_input(file: str, excluded: frozenset[str] = frozenset()) -> Input:
        inner = inner_name(file, root)
        return Input(join(spelt, inner) if spelt else inner, _size(file), inner, excluded)

    shards = [(place, as_input(place.url, place.excluded_keys)) for place in found.places]
    settled = [each for place, each in shards if any(place.url.startswith(f"{at}/") for at in found.splits)]
    rest = {each for _, each in shards} - set(settled) | set(map(as_input, found.others))
    files = {each.url: each for each in sorted(rest, key=lambda each: each.inner_name)}
    if not is_glob(url):
        chosen = (
            _of_folder(name, list(files.values()), remarks, wanted)
            if not settled or any(map(_is_data, rest))
            else []
        )
    elif files or settled:
        chosen = _named(name, _matched(Glob(url), files, found, remarks), wanted, remarks) if files else []
    else:
        raise _NoDataError(f"No file matches {redact(name)!r}. Check the pattern.")
    return _each_once(settled + chosen, remarks)


def _each_once(inputs: list[Input], remarks: list[str]) -> list[Input]:
    urls = [absolute(each.url) for each in inputs]
    kept = first_of_each(urls, list(map(real_url, urls)))
    if len(kept) < len(urls):
        remarks.append(doubles_note(sorted({*urls} - {urls[at] for at in kept})))
    return [inputs[at] for at in kept]


def _is_data(file: Input) -> bool:
    name = split(file.url)[1]
    return file.extension in FORMAT_OF_EXTENSION and not (
        _NOT_DATA.fullmatch(name.lower()) or is_megatron_cache(name)
    )


def _matched(glob: Glob, files: dict[str, Input], found: Located, remarks: list[str]) -> list[str]:
    """Shards, and the files that the glob matches. Where it matches only folders, their data files."""
    ours = (MANIFEST_NAME, INDEX_SUFFIX) if found.places else ()
    direct = {url for url in files if glob.matches(absolute(url)) and not url.endswith(ours)}
    urls = [
        url
        for url, file in files.items()
        if url in direct or is_shard_name(split(url)[1]) or (not direct and _is_data(file))
    ]
    _remark_on_others(
        found.url, sorted(files.keys() - set(urls)), remarks, "do not match it, or are not data,"
    )
    return urls


def _remark_on_others(owner: str, others: list[str], remarks: list[str], why: str) -> None:
    if others:
        shown = ", ".join(split(url)[1] for url in others[:3]) + (", ..." if len(others) > 3 else "")
        remarks.append(f"{redact(owner)}: files that {why} were passed over ({len(others)}): {shown}")


def _fixed_start(pattern: str) -> str:
    """The folder before a pattern's first wildcard."""
    return re.split(r"[*?\[]", without_query(pattern)[0])[0].rpartition("/")[0]


def _named(pattern: str, urls: list[str], wanted: str | None, remarks: list[str]) -> list[Input]:
    """Files that the user has named, or matched with a pattern, are all read unless a split is asked for."""
    root = _fixed_start(pattern)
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


def _of_folder(folder: str, found: list[Input], remarks: list[str], wanted: str | None) -> list[Input]:
    files = {each.inner_name: each for each in found if _is_data(each)}
    if not files:
        raise _NoDataError(
            f"The folder {redact(folder)!r} holds no data file outside --out. Known endings: "
            f"{', '.join(sorted(FORMAT_OF_EXTENSION))}. Name other files one by one."
        )
    _remark_on_others(
        folder, [each.url for each in found if each.inner_name not in files], remarks, "are not data"
    )
    on_hub = folder.startswith("hf://")
    by_folder = any(each.inner_name == "dataset_dict.json" for each in found)
    chosen = choose_split(
        list(files), wanted, redact(folder), remarks, by_folder=by_folder, is_declared=on_hub
    )
    if on_hub and len(subsets := sorted({name.rpartition("/")[0] for name in chosen})) > 1:
        remarks.append(
            f"{folder}: the folders {', '.join(subsets[:5])} are merged; to read one, add it to the path"
        )
    return [files[name] for name in chosen]
