"""How many packs and tokens each chunk of a source gives. They are counted once, and kept for all nodes."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from streampack.base.checks import FormatError
from streampack.base.container import Container, Format
from streampack.base.parallel import run_parts
from streampack.errors import StorageError
from streampack.plan.planner import Planner
from streampack.plan.progress import PassOrder
from streampack.plan.settings import digest
from streampack.storage.urls import join

CHUNKS_FORMAT = Format(b"SPCHUNK\0")
_CHUNKS_PER_PART = 2048


class Chunked(NamedTuple):
    """A source's chunks at the width of a phase, in any pass."""

    phase: int
    source: int
    pass_order: PassOrder


class ChunkTable(NamedTuple):
    packs: np.ndarray
    tokens: np.ndarray


def all_chunked(planner: Planner) -> list[Chunked]:
    """Those that a run with a large batch reads."""
    by_url = {}
    for at, phase in enumerate(planner.phases):
        for number in sorted(planner.large_sources):
            is_read = phase.demands[number].weight or phase.demands[number].passes
            if is_read and (pass_order := phase.packers[number].chunked()):
                chunked = Chunked(at, number, pass_order)
                by_url[table_url(planner, chunked)] = chunked
    return list(by_url.values())


def table_url(planner: Planner, chunked: Chunked) -> str:
    order, width = chunked.pass_order, planner.phases[chunked.phase].width
    cuts = order.first, order.end, order.before, order.after, order.chunk, order.chunk_key
    name = digest([planner.identity.of_pieces(chunked.source), width, cuts], 24)
    return join(planner.table_folder(), f"{name}.chunks")


def _count_of(planner: Planner, chunked: Chunked) -> int:
    return planner.phases[chunked.phase].packers[chunked.source].chunks(chunked.pass_order).count


def stored_table(planner: Planner, chunked: Chunked) -> ChunkTable | None:
    """None if there is none, or only a damaged one."""
    with contextlib.suppress(StorageError, FormatError):
        stored = Container.from_buffer(
            CHUNKS_FORMAT, planner.catalog.storage.read(table_url(planner, chunked))
        )
        table = ChunkTable(stored.get("packs", np.int32), stored.get("tokens", np.int64))
        if len(table.packs) == len(table.tokens) == _count_of(planner, chunked):
            return table
    return None


def store_table(planner: Planner, chunked: Chunked, table: ChunkTable) -> None:
    buffers = CHUNKS_FORMAT.encode({}, table._asdict())
    planner.catalog.storage.write(table_url(planner, chunked), b"".join(buffers))


def _count_part(planner: Planner, part: tuple[Chunked, range]) -> np.ndarray:
    (phase, source, pass_order), chunks = part
    return planner.phases[phase].packers[source].count_chunks(pass_order, chunks)


def count_tables(
    planner: Planner,
    wanted: Sequence[Chunked],
    keep: Callable[[Chunked, ChunkTable], object],
    processes: int = 1,
    ray_address: str | None = None,
    advance: Callable[[int, int], object] = lambda done, total: None,
) -> None:
    """Pack every chunk, and hand each table to `keep` as it is finished. `advance` is told of the chunks."""
    counts = [_count_of(planner, chunked) for chunked in wanted]
    parts = [
        (chunked, range(first, min(first + _CHUNKS_PER_PART, count)))
        for chunked, count in zip(wanted, counts, strict=True)
        for first in range(0, count, _CHUNKS_PER_PART)
    ]
    done, total = 0, sum(counts)
    results = run_parts(
        functools.partial(_count_part, planner),
        parts,
        processes=processes if total > 4 * _CHUNKS_PER_PART else 1,
        ray_address=ray_address,
        describe=lambda part: f"the chunks of source {planner.names[part[0].source]}",
    )
    with contextlib.closing(results):
        for chunked, count in zip(wanted, counts, strict=True):
            rows = []
            for result in itertools.islice(results, -(-count // _CHUNKS_PER_PART)):
                rows.append(result)
                advance(done := done + len(result), total)
            packs, tokens = np.concatenate(rows).T
            keep(chunked, ChunkTable(packs.astype(np.int32), np.ascontiguousarray(tokens)))
