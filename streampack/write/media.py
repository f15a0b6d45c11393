"""The payloads of records: fetched from only the places that the user allows, measured and checked.

A backslash in a path counts as a slash. `..` and links are followed first, so the folder that a link leads to
must be allowed too. For `ShardWriter`, standard input and a `Dataset`, the input's folder is the current one.
A change to a file on the web goes unnoticed once the source is prepared.
"""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from streampack.base.arrays import offsets_of, span_indices
from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array
from streampack.base.watchdog import StuckError, watched
from streampack.config.prepare import FETCH_OPTION, ROOT_OPTION, PrepareConfig
from streampack.errors import ConfigError, InputError, Option, StorageError
from streampack.formats.samples.group import prompt_length
from streampack.formats.samples.record import Sample
from streampack.formats.shared_media import EXTENSION, SharingPayload
from streampack.formats.tar.headers import MAX_SAMPLE_BYTES
from streampack.media.kind import MAX_SPANS, MediaError, MediaKind, Source
from streampack.media.kinds import KINDS
from streampack.media.processor import ProcessorInfo
from streampack.records.record import TokenColumns
from streampack.records.shapes.content import Answers, Example, GivenMedia
from streampack.records.shapes.media_items import check_size
from streampack.records.shapes.places import repeat_marks
from streampack.records.shapes.recognise import ShapeReader
from streampack.storage.files import MissingFileError, Storage
from streampack.storage.urls import (
    absolute,
    is_http,
    is_local,
    join,
    redact,
    split,
    stays_inside,
    without_query,
)
from streampack.write.inputs.files import Input
from streampack.write.inputs.formats import InputReader

_WEB_RETRIES = 2  # dead links are common, and must not hold a job for minutes each
_STUCK_SECONDS = 120.0


class MediaFiles:
    """For one input. A relative path is looked for in each of the `media_roots`, then in the input's folder.

    Records that have no file, such as a program's, have the current folder.
    """

    def __init__(self, config: PrepareConfig, storage: Storage, source: Input | None = None) -> None:
        has_folder = source and source.dataset is None and not source.is_pipe
        input_folder = split(absolute(source.url))[0] if source and has_folder else "."
        self._roots = [_resolved(root) for root in (*config.media_roots, input_folder)]
        for given, root in zip(config.media_roots, self._roots, strict=False):
            if is_local(root) and not os.path.isdir(root):
                raise ConfigError(ROOT_OPTION + f" names {given!r}, which is no folder. Check the path.")
        self._storage = storage
        # It has none of the user's options, since those may hold credentials for other hosts.
        self._web = Storage(None, storage.timeout, _WEB_RETRIES) if config.fetches_media else None

    def read(self, media: Sequence[GivenMedia]) -> tuple[GivenMedia, ...]:
        """Return the items with their bytes. An InputError is the record's fault; a StorageError is not."""
        loaded, total = [], 0
        for item in media:
            if item.members:
                item = item._replace(members=self.read(item.members))
            elif item.address is not None:
                item = self._fetched(item, item.address)
            loaded.append(item)
            if (total := total + item.size()) > MAX_SAMPLE_BYTES:
                raise InputError(
                    f"its {item.kind.plural} are over the limit of 1 GiB a sample. Split the record."
                )
        return tuple(loaded)

    def locate(self, address: str, name: str = "a file") -> str | None:
        """Return the file that an address means, with links followed.

        None for a web address outside the roots.
        """
        if not is_local(address):
            if self._is_inside(address):
                return address
            if is_http(address) and "::" not in address.partition("]")[2 if "://[" in address else 0]:
                return None
            raise self._outside(name)
        path = address.removeprefix("file://").replace("\\", "/")
        places = [os.path.realpath(path)] if os.path.isabs(path) else self._places(path)
        if not (allowed := [place for place in places if self._is_inside(place)]):
            raise self._outside(name)
        if len(allowed) == 1 and not is_local(allowed[0]):  # reading it will tell
            return allowed[0]
        for place in allowed:
            if os.path.isfile(place) if is_local(place) else self._storage.exists(place):
                return place
        raise self._missing(name)

    def _places(self, path: str) -> list[str]:
        return [
            os.path.realpath(os.path.join(root, path))
            if is_local(root)
            else join(root, os.path.normpath(path))
            for root in self._roots
        ]

    def _is_inside(self, place: str) -> bool:
        for root in self._roots:
            (start, end), (path, place_end) = without_query(root), without_query(place)
            start = start if start.endswith("/") else f"{start}/"
            if path.startswith(start) and (
                is_local(root) or (end == place_end and stays_inside(path[len(start) :]))
            ):
                return True
        return False

    def _fetched(self, item: GivenMedia, address: str) -> GivenMedia:
        place = self.locate(address, item.name)
        if place and is_local(place) and item.kind.is_read_in_place:
            check_size(self._storage.size(place), item.kind, item.name)
            return item._replace(address=None, path=place)
        return item._replace(address=None, data=self._read(address, place, item.kind, item.name))

    def _read(self, address: str, place: str | None, kind: MediaKind, name: str) -> bytes:
        if place is not None:
            try:
                return _read_limited(self._storage, place, kind, name)
            except MissingFileError:
                raise self._missing(name) from None
        if self._web is None:
            raise InputError(
                f"{name} is on the web. To download such {kind.plural}, pass " + FETCH_OPTION + "."
            )
        try:
            return _read_limited(self._web, address, kind, name)
        except StorageError as error:
            raise InputError(f"{name} cannot be fetched. {error}") from None

    def _shown(self) -> str:
        return " or ".join(dict.fromkeys(map(redact, self._roots)))

    def _missing(self, name: str) -> InputError:
        return InputError(
            f"{name} is no file in {self._shown()}. Restore it, or name its folder with " + ROOT_OPTION + "."
        )

    def _outside(self, name: str) -> InputError:
        return InputError(
            f"{name} lies outside {self._shown()}, by its path or through a link. If you trust the records, "
            "allow the place that it leads to with " + ROOT_OPTION + "."
        )


def media_in(source: Input, config: PrepareConfig, storage: Storage) -> tuple[list[str], list[str]]:
    """Return the paths and URLs of an input's media, and their kinds. The writer reports bad records."""
    shapes, addresses, kinds = ShapeReader(config), dict[str, None](), set[str]()
    for record in InputReader(storage, config, shapes, []).read(source):
        if record.fault is None and not isinstance(record.value, TokenColumns):
            with contextlib.suppress(InputError, ConfigError):
                example = shapes.read(
                    record.value, from_arrow=record.from_arrow, value_types=record.value_types
                )
                items = [each for item in example.media for each in (item, *item.members)]
                addresses |= dict.fromkeys(each.address for each in items if each.address)
                kinds.update(item.kind.plural for item in example.media)
    return list(addresses), sorted(kinds)


def _resolved(root: str) -> str:
    return os.path.realpath(absolute(root)) if is_local(root) else absolute(root)


def _read_limited(storage: Storage, url: str, kind: MediaKind, name: str) -> bytes:
    blocks, size = [], 0
    with storage.open(url) as stream:
        while block := storage.attempt("read", url, lambda: stream.read(1 << 20)):
            blocks.append(block)
            check_size(size := size + len(block), kind, name)
    return b"".join(blocks)


def _stored(item: GivenMedia, processor: ProcessorInfo, notes: set[str]) -> list[GivenMedia]:
    kind = item.kind
    source = Source(item.data, item.path, item.options or {}, [each.data for each in item.members])
    try:
        pages = watched(
            lambda: kind.store(source, processor, notes), _STUCK_SECONDS if kind.may_get_stuck else None
        )
    except StuckError:
        raise MediaError(f"keeps its decoder stuck for {_STUCK_SECONDS:g} seconds. Encode it again") from None
    return [
        GivenMedia(
            kind, item.name, SharingPayload.of(own, shared), header=header._replace(extension=EXTENSION)
        )
        if shared
        else GivenMedia(kind, item.name, own, header=header)
        for own, header, shared in pages
    ]


def measured(example: Example, processor: ProcessorInfo | None) -> Example | InputError:
    """Return the example with its items as they are stored, each page as one; or why one cannot be used."""
    if not (example.media and processor):
        return example
    media, counts = [], {kind: list[int]() for kind in KINDS}
    for item in example.media:
        if item.kind.placeholder_id(processor) is None:
            return InputError(
                f"the processor takes no {item.kind.plural}, as far as Streampack knows its family. Remove "
                f"{item.name}, or see streampack.register_family."
            )
        try:
            media += (pages := _stored(item, processor, example.notes))
        except MediaError as error:
            return InputError(f"{item.name} {error}.")
        counts[item.kind].append(len(pages))
    content: Any = example.content
    for kind, of_kind in counts.items():
        if sum(of_kind) > MAX_SPANS:
            return InputError(f"it has {sum(of_kind):,} pages, and the limit is {MAX_SPANS}. Split it.")
        if sum(of_kind) > len(of_kind) and isinstance(content, Answers):
            repeated = [repeat_marks(each, kind, of_kind) for each in content.contents]  # type: ignore[type-var]
            content = dataclasses.replace(content, contents=repeated)
        elif sum(of_kind) > len(of_kind):
            content = repeat_marks(content, kind, of_kind)
    return dataclasses.replace(example, content=content, media=tuple(media))


def checked_sample(sample: Sample, processor: ProcessorInfo | None) -> Sample:
    """Return a sample of token ids with its tables of spans as they are stored, or a FormatError."""
    spans: list[list[int]] = []
    for kind in KINDS:
        value = sample.fields.get(kind.plural, sample.fields.get(kind.table_file))
        if (placeholder_id := kind.placeholder_id(processor) if processor else None) is None:
            if value is not None and kind.payload_files(sample.fields):
                raise FormatError(
                    f"it has {kind.plural}; name their processor with " + Option("prepare.processor")
                )
            continue
        fields = {
            name: each for name, each in sample.fields.items() if name not in (kind.plural, kind.table_file)
        }
        if (table := _checked_table(sample, kind, value, placeholder_id)) is not None:
            fields[kind.plural] = table
            spans += table[:, :2].tolist()
        sample = dataclasses.replace(sample, fields=fields)
    if spans:
        check((np.diff(np.ravel(sorted(spans))) >= 0).all(), "the blocks of two kinds of media overlap")
    return sample


def _checked_table(sample: Sample, kind: MediaKind, value: Any, placeholder_id: int) -> np.ndarray | None:
    noun, plural = kind.noun, kind.plural
    files, is_placeholder = kind.payload_files(sample.fields), sample.ids == placeholder_id
    if not files and (value is None or (isinstance(value, list | tuple | np.ndarray) and not len(value))):
        check(not is_placeholder.any(), f"its ids have placeholders of {plural}, but it has no {noun}")
        return None
    table = kind.checked_table(
        read_array(value) if isinstance(value, bytes) else value, files, len(sample.ids)
    )
    inside = span_indices(table[:, 0], table[:, 1] - table[:, 0])
    if sample.members:
        lengths = sample.members.lengths
        check(
            table[-1, 1] <= prompt_length(sample.ids, sample.mask, lengths),
            f"a group's {plural} must lie in the start that all its sequences share, before any loss",
        )
        inside = (offsets_of(np.array(lengths))[:-1, None] + inside).ravel()
    is_filled = all(is_placeholder[start:end].any() for start, end in table[:, :2].tolist())
    check(
        is_filled and is_placeholder[inside].sum() == is_placeholder.sum(),
        f"the blocks in {plural!r} do not match its placeholders, which have the id {placeholder_id}",
    )
    trained = is_placeholder if sample.mask is None else np.logical_and(is_placeholder, sample.mask)
    check(not trained[1:].any(), f"a placeholder has a loss; give it a loss_mask that is 0 on {plural}")
    for file, stored in zip(files, table[:, 2:].tolist(), strict=True):
        payload = sample.fields[file]
        check(
            not file.endswith(f".{EXTENSION}"),
            f"{file!r} names files beside its shard, which are not copied; write the original records",
        )
        check(isinstance(payload, bytes | bytearray), f"{file!r} must be the bytes of a {noun}'s file")
        try:
            size = kind.measure(payload).size
        except MediaError as error:
            raise FormatError(f"{file!r} {error}") from None
        if list(size) != stored:
            actual = " and ".join(f"{n} {word}" for n, word in zip(size, kind.size_words, strict=True))
            raise FormatError(f"{file!r} is {actual}, but its row says {' and '.join(map(str, stored))}")
    return table
