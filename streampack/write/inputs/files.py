"""From the paths, folders, patterns and URLs that a user names to a list of input files in a fixed order.

Saved states of raw sources depend on that order, and on each input's `short_name`.

Some files of a folder are passed over with a remark, and are read only if they are named: documentation such
as README and LICENSE, also under the globs `*`, `**` and `*.*`; work folders, such as Spark's `_temporary`;
img2dataset's `_stats.json` files, and its Parquet files beside tars; and WET files beside other records.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from streampack.errors import InputError, Option, ShardError, did_you_mean
from streampack.formats.listing import Kind, Listing, duplicates_note, listings_of_split
from streampack.formats.loader_index import PARQUET, LoaderShard, is_loader_shard_name, loader_shards
from streampack.formats.metadataset import is_metadataset_name
from streampack.formats.names import ARROW, FORMAT_OF_EXTENSION, is_data_name, record_format, split_extension
from streampack.formats.resolve import Resolver
from streampack.formats.side_files import refuse_logged_table
from streampack.formats.splits import (
    ALL,
    PREPARE_SPLIT,
    SplitChoice,
    choose_split,
    is_training,
    refuse_mixed_paths,
)
from streampack.storage.files import Stamp, Storage
from streampack.storage.listing import first_of_each, real_url
from streampack.storage.urls import absolute, inner_name, is_local, join, redact, split, without_query
from streampack.write.inputs.spans import Span

STDIN, STDIN_NAME = "-", "standard input"
_MAX_FILES = 1_000_000


@dataclass(frozen=True)
class Input:
    url: str
    size: int | None = None  # known for local files
    inner_name: str = ""  # its path inside the folder that was named, if one was
    excluded_keys: frozenset[str] = frozenset()  # of a tar's samples
    dataset: Any = field(default=None, compare=False)  # a Hugging Face Dataset, in place of a file
    described: LoaderShard | None = None  # what the index of MDS or litData says of it
    span: Span | None = None  # if only some of its records are read
    stamp: Stamp | None = None  # of a remote file of which a span is read

    @property
    def short_name(self) -> str:
        """A name that is the same wherever the data lies."""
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
        """Whether it is named like one. Arrow files are not: they are read as rows with all their columns."""
        name = split(self.url)[1]
        is_named = is_data_name(name) and not name.endswith(ARROW)
        return (is_named or self.described is not None) and not self.is_pipe  # whose ids may be bare bytes

    @property
    def extension(self) -> str:
        return split_extension(self.url)[1]


def find_inputs(
    given: Iterable[str], storage: Storage, out: str, remarks: list[str], wanted_split: str | None = None
) -> list[Input]:
    """Return the files in the order given. Those of a folder or a glob are sorted, and none lies in `out`."""
    resolver = Resolver(storage, split=wanted_split, prefers_records=True, leave_out=out)
    choice, given = SplitChoice(wanted_split, PREPARE_SPLIT), list(given)
    if wanted_split is None or is_training(wanted_split):
        refuse_mixed_paths([redact(absolute(name)) for name in given], PREPARE_SPLIT)
    try:
        listings = (
            each for name in given for each in listings_of_split(resolver.resolve(name), choice, name)
        )
        return inputs_of(map(_unless_blended, listings), resolver, choice, remarks)
    except ShardError as error:
        raise InputError(str(error)) from None


def inputs_of(
    listings: Iterable[Listing], resolver: Resolver, choice: SplitChoice, remarks: list[str]
) -> list[Input]:
    """Return the input files of paths that the resolver has listed, in the chosen split."""
    inputs: list[Input] = []
    for listing in listings:
        inputs += _with_loader_shards(_files_of(listing, resolver, choice, remarks), resolver.storage)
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


def _files_of(listing: Listing, resolver: Resolver, choice: SplitChoice, remarks: list[str]) -> list[Input]:
    name, url = listing.name, listing.url
    if name == STDIN:
        choose_split([name], choice, STDIN_NAME, remarks)  # which refuses any but the training split
        return [Input(name)]
    # A prefix or an index stands for other files. Indexes and masks are no inputs of their own.
    if listing.kind is Kind.TOKENS and list(listing.token_files.values()) != [url]:
        files = listing.of_split(choice, remarks).token_files.values()
        return [Input(file, _size(file) or (0 if is_local(file) else None)) for file in files]
    if is_local(url) and not listing.glob and not os.path.exists(url):
        folder, file = split(url)
        hint = did_you_mean(file, resolver.storage.list(folder)) or listing.hub_hint()
        raise InputError(f"The input {name!r} does not exist.{hint}")
    if listing.is_file:
        listing.names_of_split([split(url)[1]], choice, remarks)  # which refuses a file of another split
        return [Input(name, _size(name))]
    resolver.look_inside_datasets(listing)
    return _without_duplicates(_files_below(listing, choice, remarks), remarks)


def _files_below(listing: Listing, choice: SplitChoice, remarks: list[str]) -> list[Input]:
    """Return the shards that Energon's splits choose, and then the other data of a folder or a glob."""
    remarks += listing.notes() + _energon_remarks(listing, choice)
    for shard in listing.shards:
        if is_local(shard.url) and not os.path.exists(shard.url):
            raise InputError(f"Shard {shard.url} is missing. Restore it, or run `streampack index`.")
    # Messages and manifests name files as the user spelt their folder.
    root, spelt = (
        (listing.glob.root, _fixed_start(listing.name)) if listing.glob else (listing.url, listing.name)
    )
    if absolute(spelt) != root:
        spelt = root

    def as_input(url: str, excluded: frozenset[str] = frozenset()) -> Input:
        inner = inner_name(url, root)
        return Input(join(spelt, inner) if spelt else inner, _size(url), inner, excluded)

    of_energon, urls, side = [], set(listing.record_files()), listing.side_files()
    refuse_logged_table(listing.files, root)
    for shard in listing.shards:
        if listing.is_energons(shard):
            of_energon.append(as_input(shard.url, shard.excluded_keys))
        elif shard.url not in side:
            urls.add(shard.url)
    if not urls:
        if of_energon:
            return of_energon
        raise _no_data(listing)
    files = sorted(map(as_input, urls), key=lambda file: file.inner_name)
    others = {*listing.files, *(shard.url for shard in listing.shards if shard.url in side)} - urls
    passed_over = sorted(inner_name(url, root) for url in others if not is_loader_shard_name(url))
    chosen = _of_split(listing, files, choice, remarks)
    if listing.glob:
        _remark_on_others(listing.url, passed_over, remarks, "do not match it, or are not data,")
        return of_energon + [Input(file.url, file.size) for file in chosen]
    _remark_on_others(listing.name, passed_over, remarks, "are not data")
    _refuse_mixed_formats(listing.name, chosen)
    return of_energon + chosen


def _unless_blended(listing: Listing) -> Listing:
    if not listing.glob and (url := next(filter(is_metadataset_name, listing.files), None)):
        raise InputError(
            f"{redact(url)} is an Energon metadataset, and one dataset cannot hold its blend. Name it in a "
            "config's data.sources, or name the datasets that are to be written."
        )
    return listing


def _with_loader_shards(files: list[Input], storage: Storage) -> list[Input]:
    """Put the shards that an index of MDS or litData lists in its place."""
    meant, inputs = loader_shards([file.url for file in files], storage), list[Input]()
    for file in files:
        if file.url not in meant:
            inputs.append(file)
        for shard in meant.get(file.url, ()):
            url = os.path.join(os.path.dirname(file.url), shard.name) if is_local(file.url) else shard.url
            if (size := _size(url)) is None and is_local(url):
                raise InputError(f"{url} is missing, though {shard.index_url} lists it. Restore it.")
            inner = os.path.join(os.path.dirname(file.inner_name), shard.name)
            inputs.append(Input(url, size, inner, described=None if shard.layout == PARQUET else shard))
    return inputs


def _size(url: str) -> int | None:
    return os.path.getsize(absolute(url)) if is_local(url) and os.path.isfile(absolute(url)) else None


def _no_data(listing: Listing) -> InputError:
    if listing.glob:
        return InputError(f"No file matches {redact(listing.name)!r}. Check the pattern.")
    if named := listing.other_format():
        return InputError(named)
    return InputError(
        f"The folder {redact(listing.name)!r} holds no data file outside the output folder. Known endings: "
        f"{', '.join(sorted(FORMAT_OF_EXTENSION))}. Name other files one by one."
    )


def _energon_remarks(listing: Listing, choice: SplitChoice) -> list[str]:
    remarks, wanted = list[str](), choice.wanted
    for folder, energon in listing.energon_splits.items() if wanted != ALL else ():
        excluded = sum(map(len, energon.excluded_keys.values()))
        without = f", without the {excluded:,} samples that it excludes" if excluded else ""
        remarks.append(
            f"{redact(folder)}: Energon's split {wanted or 'train'} is read{without}; see "
            + Option(choice.key)
        )
    return remarks


def _without_duplicates(inputs: list[Input], remarks: list[str]) -> list[Input]:
    urls = [absolute(file.url) for file in inputs]
    kept = first_of_each(urls, list(map(real_url, urls)))
    if len(kept) < len(urls):
        remarks.append(duplicates_note(sorted({*urls} - {urls[at] for at in kept})))
    return [inputs[at] for at in kept]


def _remark_on_others(path: str, others: list[str], remarks: list[str], why: str) -> None:
    if others:
        shown = ", ".join(map(redact, others[:3])) + (", ..." if len(others) > 3 else "")
        remarks.append(f"{redact(path)}: files that {why} were passed over ({len(others)}): {shown}")


def _fixed_start(pattern: str) -> str:
    """Return the folder before a pattern's first wildcard."""
    return re.split(r"[*?\[]", without_query(pattern)[0])[0].rpartition("/")[0]


def _of_split(listing: Listing, files: list[Input], choice: SplitChoice, remarks: list[str]) -> list[Input]:
    """Return the files of the chosen split."""
    folder, by_name = redact(listing.name), {file.inner_name: file for file in files}
    names = listing.names_of_split(list(by_name), choice, remarks)
    subsets = sorted({name.rpartition("/")[0] for name in names})
    if listing.is_folder and folder.startswith("hf://") and len(subsets) > 1:
        remarks.append(
            f"{folder}: the folders {', '.join(subsets[:5])} are merged; to read one, add it to the path"
        )
    return [by_name[name] for name in names]


def _refuse_mixed_formats(folder: str, files: list[Input]) -> None:
    """Refuse a folder in which some files may be notes on the others, their metadata, or copies of them.

    That is plain text or tar beside any other format, and two files that differ only in their format.
    """
    first_of_stem: dict[str, Input] = {}
    for file in files:
        is_apart = {record_format(files[0].url), record_format(file.url)} & {"text", "tar"}
        twin = first_of_stem.setdefault(split_extension(file.inner_name)[0], file)
        other = files[0] if is_apart else twin
        if record_format(other.url) != record_format(file.url):
            first, second = (_pattern_for(folder, each) for each in (other, file))
            everything = f", or {redact(join(folder, '**'))!r} for all of its files" if twin is file else ""
            raise InputError(
                f"{redact(folder)} holds both {other.inner_name} and {file.inner_name}, so it is not clear "
                f"which is the data. Name a pattern instead: {first!r} or {second!r} for one "
                f"kind{everything}."
            )


def _pattern_for(folder: str, file: Input) -> str:
    endings = file.inner_name.lower().rindex(f".{file.extension}")
    return redact(join(folder, f"**/*{file.inner_name[endings:]}"))
