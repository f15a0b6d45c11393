"""Sorting more items than fit in memory, which is how a job shuffles its records."""

import heapq
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator

_RUN_BYTES = 128 << 20
_BLOCK_BYTES = 1 << 15
_ITEM_OVERHEAD = 150  # what Python adds to each item in memory
_HEADER = struct.Struct("<QQQ")

Item = tuple[int, int, bytes]  # a sort key, a size that travels with the item, and its data


def sort_on_disk(items: Iterable[Item], folder: str | None, run_bytes: int = _RUN_BYTES) -> Iterator[Item]:
    """Yield the items in order. Sorted runs spill to one unnamed file in the folder, and are then merged."""
    with tempfile.TemporaryFile(dir=folder) as file:
        spans: list[tuple[int, int]] = []
        run: list[Item] = []
        held = 0
        for item in items:
            run.append(item)
            held += len(item[2]) + _ITEM_OVERHEAD
            if held >= run_bytes:
                start = file.tell()
                for key, size, data in sorted(run):
                    file.write(_HEADER.pack(key, size, len(data)) + data)
                spans.append((start, file.tell()))
                run, held = [], 0
        file.flush()
        yield from heapq.merge(sorted(run), *(_read_run(file.fileno(), *span) for span in spans))


def _read_run(descriptor: int, position: int, end: int) -> Iterator[Item]:
    buffer = bytearray()

    def take(count: int) -> bytes:
        nonlocal position
        if len(buffer) < count:
            block = os.pread(
                descriptor, min(max(count - len(buffer), _BLOCK_BYTES), end - position), position
            )
            position += len(block)
            buffer.extend(block)
        data = bytes(buffer[:count])
        del buffer[:count]
        return data

    while buffer or position < end:
        key, size, length = _HEADER.unpack(take(_HEADER.size))
        yield key, size, take(length)
