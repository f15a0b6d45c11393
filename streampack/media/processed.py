"""Processed spans with their places among a run of tokens, and the form in which workers hand them over."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64

from streampack.base.arrays import as_matrix, as_table, make_table, offsets_of, row_type
from streampack.base.container import Container, Format
from streampack.media.kind import Arrays, Processed

# Where a span's first placeholder is among the tokens, how many it has, its cost, the number of its arrays,
# and a digest of what it shows.
PLACE = row_type(np.int64, "token", "placeholders", "cost", "item", "digest")
_FORMAT = Format(b"SPMEDIA\0")  # it only passes from a worker process to its parent


def digest_of(*parts: bytes | np.ndarray) -> int:
    """A number below 2**63 that tells payloads, or a span's arrays, apart."""
    digest = xxh3_64()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)
    return digest.intdigest() >> 1


@dataclasses.dataclass(frozen=True)
class ProcessedSpans:
    """The spans of one kind, in the order of the tokens. Those of a group's sequences share their arrays."""

    places: np.ndarray  # a row of PLACE for each
    grids: np.ndarray  # int64, a row for each
    arrays: dict[str, Any]  # those of all items, joined
    offsets: Arrays  # which cut them apart again

    @classmethod
    def join(
        cls, tokens: Sequence[int], spans: Sequence[Processed], digests: Sequence[int] | int = 0
    ) -> "ProcessedSpans":
        """`tokens` are the places of the spans' first placeholders. One object is one item."""
        counts, costs = [span.placeholders for span in spans], [span.cost for span in spans]
        distinct = {id(span): span for span in spans}
        numbers = {key: number for number, key in enumerate(distinct)}
        items, names = [numbers[id(span)] for span in spans], spans[0].arrays if spans else ()
        parts = {name: [span.arrays[name] for span in distinct.values()] for name in names}
        grids = np.zeros((len(spans), max((len(span.grid) for span in spans), default=1)), np.int64)
        for row, span in zip(grids, spans, strict=True):
            row[: len(span.grid)] = span.grid
        return cls(
            make_table(
                PLACE, len(tokens), token=tokens, placeholders=counts, cost=costs, item=items, digest=digests
            ),
            grids,
            {name: np.concatenate(arrays) for name, arrays in parts.items()},
            {name: offsets_of(np.array(list(map(len, arrays)))) for name, arrays in parts.items()},
        )

    def within(self, tokens: slice) -> "ProcessedSpans":
        """Those that lie among these tokens, with places that count from the first of them."""
        first, end = np.searchsorted(self.places["token"], [tokens.start, tokens.stop]).tolist()
        places = self.places[first:end].copy()
        low, high = (int(places["item"].min()), int(places["item"].max()) + 1) if len(places) else (0, 0)
        places["token"] -= tokens.start
        places["item"] -= low
        return ProcessedSpans(
            places,
            self.grids[first:end],
            {name: self.arrays[name][cuts[low] : cuts[high]] for name, cuts in self.offsets.items()},
            {name: cuts[low : high + 1] - cuts[low] for name, cuts in self.offsets.items()},
        )


@dataclasses.dataclass(frozen=True)
class ProcessedMedia:
    """The spans of all kinds, in the order of `processors_for`."""

    by_kind: list[ProcessedSpans]

    def within(self, tokens: slice) -> "ProcessedMedia":
        return ProcessedMedia([spans.within(tokens) for spans in self.by_kind])

    def map_arrays(self, convert: Callable[[Any], Any]) -> "ProcessedMedia":
        return ProcessedMedia(
            [
                dataclasses.replace(
                    spans, arrays={name: convert(array) for name, array in spans.arrays.items()}
                )
                for spans in self.by_kind
            ]
        )

    def encode(self) -> list[Any]:
        """Buffers that `decode` takes when they are joined."""
        columns: Arrays = {}
        for kind, spans in enumerate(self.by_kind):
            columns |= {f"{kind}:places": as_matrix(spans.places), f"{kind}:grids": spans.grids}
            for name, array in spans.arrays.items():
                columns |= {f"{kind}:array:{name}": array, f"{kind}:offsets:{name}": spans.offsets[name]}
        return _FORMAT.encode({"names": [list(spans.arrays) for spans in self.by_kind]}, columns)

    @classmethod
    def decode(cls, data: Any) -> "ProcessedMedia":
        """The media, with arrays that are read-only views of the data."""
        columns = Container.from_buffer(_FORMAT, data)
        return cls(
            [
                ProcessedSpans(
                    as_table(columns.get(f"{kind}:places", np.int64, 2), PLACE, "places"),
                    columns.get(f"{kind}:grids", np.int64, 2),
                    {name: columns.get(f"{kind}:array:{name}", ndim=None) for name in names},
                    {name: columns.get(f"{kind}:offsets:{name}", np.int64) for name in names},
                )
                for kind, names in enumerate(columns.meta["names"])
            ]
        )
