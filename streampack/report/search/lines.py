"""The line of its input file that a sample came from. Shards know only its number among the records.

Where that file is gone, changed, remote or huge, no line is found, and the record's number stands for it.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from streampack.catalog.lazy import StandIn
from streampack.catalog.raw_options import prepare_options
from streampack.config.prepare import PrepareConfig
from streampack.errors import StreampackError
from streampack.formats.samples.record import record_key
from streampack.formats.splits import ALL
from streampack.report.search.items import read_records, texts_in
from streampack.report.search.spelling import letters_of
from streampack.report.target import Target
from streampack.storage.urls import absolute, is_local
from streampack.write.inputs.files import Input, find_inputs

_MOST_CHARACTERS = 1 << 29  # of all files together, so that this never takes longer than the search
_COMPARED = 16
_MARKS = re.compile(r"<\|\w+\|>|</?s>|\ufffd")
_ORIGIN = re.compile(r"(.*), record \d+( after byte \d+)?", re.DOTALL)


class WantedLine(NamedTuple):
    shard: int
    key: str
    origin: str | None
    text: str  # that was found in the sample


def _input_of(target: Target, shard: int, name: str, listed: dict[int, list[Input]]) -> Input | None:
    """A raw source lists its files. Shards name theirs as the writer was given them."""
    catalog = target.catalog
    if isinstance(stand_in := catalog.shards[shard], StandIn):
        file, span = stand_in.source.units[stand_in.number]
        is_part = span.stop - span.start < span.size
        return dataclasses.replace(file.input, span=span._replace(counts_lines=True) if is_part else None)
    source = catalog.entries[entry := int(catalog.entry_of[shard])].config
    if entry not in listed:
        listed[entry] = []
        if prepare_options(source, target.config) and source.dataset is None and is_local(source.path):
            with contextlib.suppress(StreampackError):
                listed[entry] = find_inputs(
                    [source.path], catalog.storage, catalog.storage.cache_dir, [], ALL
                )
    if own := next((each for each in listed[entry] if each.short_name == name), None):
        return own
    return Input(name, os.path.getsize(name)) if os.path.isfile(name) else None


def _holds(record: object, text: str) -> bool:
    """The file may have changed since, so its record must hold the start or the end of what was found."""
    texts = (each.value for each in texts_in(record) if isinstance(each.value, str))
    held = letters_of("".join(texts).encode(errors="replace"))
    found = letters_of(_MARKS.sub("", text).encode())
    return bool(found) and (found[:_COMPARED] in held or found[-_COMPARED:] in held)


def find_lines(target: Target, wanted: Sequence[WantedLine]) -> Iterator[tuple[int, str, int]]:
    """Yield the index in `wanted`, the file and the line, wherever a local file still has the record."""
    files: dict[tuple[Input, int], dict[int, list[int]]] = {}
    listed: dict[int, list[Input]] = {}
    for at, (shard, key, origin, _) in enumerate(wanted):
        match = _ORIGIN.fullmatch(origin or "")
        source = match and _input_of(target, shard, match[1], listed)
        if source and source.size and is_local(absolute(source.url)):
            number = int(record_key(key).partition("-")[2])
            files.setdefault((source, int(target.catalog.entry_of[shard])), {}).setdefault(number, []).append(
                at
            )
    left = _MOST_CHARACTERS
    for (source, entry), records in files.items():
        options = prepare_options(target.catalog.entries[entry].config, target.config) or PrepareConfig()
        last = max(records)
        with contextlib.suppress(StreampackError, OSError):
            for number, record in read_records(source, target.catalog.storage, options):
                line = re.match(r"line (\d+)", record.place)
                for at in records.get(number, ()) if line else ():
                    if line and _holds(record.value, wanted[at].text):
                        yield at, source.name, int(line[1])
                left -= 200 + sum(len(text.value) for text in texts_in(record.value))
                if not line or number >= last or left < 0:
                    break
