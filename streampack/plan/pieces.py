"""From samples to the pieces that are packed: what becomes of over-long ones, and how much is lost."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from streampack.base.arrays import offsets_of, span_indices
from streampack.base.lru import Lru
from streampack.base.tables import join_tables, make_table
from streampack.config.schema import Config
from streampack.errors import ConfigError
from streampack.jit import kernel
from streampack.plan.packs import PIECE, slots_of
from streampack.sources.catalog import Catalog

_CACHE_BYTES = 8 << 20  # beyond the open shards of each source
_CHOICES = (
    "Raise the width, or set packing.overlong to 'truncate' (keep each one's start), 'split' (keep every "
    "token, in several pieces) or 'drop'."
)


@dataclasses.dataclass(frozen=True)
class OverlongCounts:
    """What the over-long policy does in one pass over the data."""

    samples: int = 0  # longer than the width
    truncated: int = 0
    split: int = 0
    dropped: int = 0  # by `drop`, or by `truncate` where no loss token was left
    no_loss: int = 0  # truncated samples, or pieces of split ones, that were left with no loss token
    lost_tokens: int = 0

    def __add__(self, other: "OverlongCounts") -> "OverlongCounts":
        return OverlongCounts(
            *map(sum, zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True))
        )


def refuse_overlong(config: Config, what: str) -> ConfigError:
    key, width = config.key("packing.max_input_seq_length"), config.packing.max_input_seq_length
    return ConfigError(f"{what} longer than {key} ({width}). {_CHOICES}")


def whole_pieces(shard: int, lengths: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """One piece for each of a shard's samples. Their `slots` are not filled in."""
    samples = np.arange(len(lengths))
    return make_table(PIECE, len(lengths), shard=shard, sample=samples, length=lengths, loss=losses)


@kernel
def _losses(pieces: np.ndarray, edge_offsets: np.ndarray, edges: np.ndarray) -> None:
    for piece in pieces:
        first, end = piece["start"] + 1, piece["start"] + piece["length"]
        total = 0
        for edge in range(edge_offsets[piece["sample"]], edge_offsets[piece["sample"] + 1], 2):
            total += max(min(edges[edge + 1], end) - max(edges[edge], first), 0)
        piece["loss"] = total


def cut_overlong(
    whole: np.ndarray, edges: tuple[np.ndarray, np.ndarray], width: int, policy: str
) -> tuple[np.ndarray, OverlongCounts]:
    """The pieces that replace over-long samples. `edges` are their loss spans, as a shard gives them."""
    lengths = whole["length"].astype(np.int64)
    if policy == "split":
        counts = -(-lengths // width)
    else:
        counts = np.full(len(whole), 1 if policy == "truncate" else 0)
    pieces = np.repeat(whole, counts)
    pieces["start"] = span_indices(np.zeros_like(counts), counts) * width
    pieces["length"] = np.minimum(pieces["length"] - pieces["start"], width)
    _losses(pieces, *edges)
    no_loss = pieces["loss"] == 0
    truncated = split = 0
    if policy == "truncate":  # a prompt without its answer teaches nothing, and alone gives a NaN loss
        pieces = pieces[~no_loss]
        truncated = len(pieces)
    elif policy == "split":
        split = len(whole)
    return pieces, OverlongCounts(
        samples=len(whole),
        truncated=truncated,
        split=split,
        dropped=len(whole) - truncated - split,
        no_loss=int(no_loss.sum()),
        lost_tokens=int(lengths.sum() - pieces["length"].sum(dtype=np.int64)),
    )


@dataclasses.dataclass(frozen=True, slots=True)
class ShardPieces:
    pieces: np.ndarray  # in sample order
    offsets: np.ndarray | None  # of each sample's pieces; None where each sample is one piece
    overlong: OverlongCounts

    def of(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pieces of these samples, and how many each one has."""
        if self.offsets is None:
            return self.pieces.take(samples), np.ones(len(samples), np.int64)
        starts = self.offsets[samples]
        counts = self.offsets[samples + 1] - starts
        return self.pieces.take(span_indices(starts, counts)), counts


class PieceTable:
    """Reads lengths from shards as they are needed, and keeps those of the shards in use."""

    def __init__(self, catalog: Catalog, config: Config) -> None:
        self._catalog, self._config = catalog, config
        self._width = config.packing.max_input_seq_length
        self._cache: Lru[int, ShardPieces] = Lru(_CACHE_BYTES, grace=len(catalog.sources) + 1)

    def is_altered(self, shard: int) -> bool:
        """Whether a shard's pieces differ from its samples."""
        found = self._catalog.shards[shard]
        return found.summary.max_length > self._width or bool(found.excluded)

    def loses_tokens(self, shard: int) -> bool:
        keeps_all = self._config.packing.overlong == "split" and not self._catalog.shards[shard].excluded
        return self.is_altered(shard) and not keeps_all

    def of_open(self, shards: Sequence[int]) -> list[ShardPieces]:
        """For one source's open shards, which the next call for that source is likely to want again."""
        self._cache.next_round()
        found = {shard: known for shard in shards if (known := self._cache.get(shard))}
        missing = [shard for shard in shards if shard not in found]
        for shard, loaded in zip(missing, self.each(missing), strict=True):
            found[shard] = self._cache.put(shard, loaded, loaded.pieces.nbytes + 1024)
        return [found[shard] for shard in shards]

    def each(self, shards: Sequence[int]) -> Iterator[ShardPieces]:
        """For any number of shards, keeping none."""
        self._catalog.warm(shards)
        return map(self._load, shards)

    def _load(self, number: int) -> ShardPieces:
        shard, packing = self._catalog.shards[number], self._config.packing
        lengths, losses = shard.lengths()
        pieces = whole_pieces(number, lengths, losses)
        offsets, counts = None, OverlongCounts()
        if self.is_altered(number):
            pieces = np.delete(pieces, list(shard.excluded))
            long = pieces["length"] > self._width
            cut, counts = cut_overlong(pieces[long], shard.loss_edges(), self._width, packing.overlong)
            pieces = join_tables(PIECE, [pieces.compress(~long), cut])
            pieces = pieces.take(np.argsort(pieces["sample"], kind="stable"))
            offsets = offsets_of(np.bincount(pieces["sample"], minlength=len(lengths)))
        pieces["slots"] = slots_of(pieces["length"], packing.make_sequence_length_divisible_by)
        return ShardPieces(pieces, offsets, counts)

    def altered_shards(self) -> list[int]:
        return [shard for shard in range(len(self._catalog.shards)) if self.is_altered(shard)]

    @functools.cached_property
    def overlong(self) -> OverlongCounts:
        return sum((found.overlong for found in self.each(self.altered_shards())), OverlongCounts())

    def check_policy(self) -> None:
        """Refuse over-long samples unless the user has chosen what happens to them."""
        if self._config.packing.overlong == "error" and (count := self.overlong.samples):
            longest = max(self._catalog.shards, key=lambda shard: shard.summary.max_length)
            total = self._catalog.totals.samples
            detail = f"the longest has {longest.summary.max_length} tokens, in {longest.name}"
            raise refuse_overlong(self._config, f"{count} of {total} samples ({detail}) are")
