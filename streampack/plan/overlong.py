"""What becomes of over-long samples, and how much is lost."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from streampack.base.arrays import make_table, span_indices
from streampack.base.jit import lean_kernel
from streampack.config.schema import Config
from streampack.errors import ConfigError
from streampack.formats.shard import Shard
from streampack.plan.packs import PIECE
from streampack.storage.urls import redact

Edges = tuple[np.ndarray, np.ndarray]  # as `Shard.loss_edges` gives them
_CHOICES = (
    "or set packing.overlong to 'truncate' (keep each one's start), 'split' (keep every "
    "token, in several pieces) or 'drop'."
)


@dataclasses.dataclass(frozen=True)
class OverlongCounts:
    """What the over-long policy does in one pass over the data."""

    samples: int = 0  # longer than the width, or with more spans than a pack may have
    truncated: int = 0
    split: int = 0
    dropped: int = 0  # by `drop`, or by `truncate` where no loss token was left
    no_loss: int = 0  # truncated samples, or pieces of split ones, that were left with no loss token
    lost_tokens: int = 0
    lost_targets: int = 0  # tokens with a loss that `split` puts first in a piece, where none predicts them

    def __add__(self, other: "OverlongCounts") -> "OverlongCounts":
        return OverlongCounts(
            *map(sum, zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True))
        )


def name_sample(shard: Shard, sample: int) -> str:
    """For a message: its key, and the record that it was made from, or else its shard."""
    (key,) = shard.keys(np.array([sample]))
    origin = shard.origin(key)
    return f"{key!r} ({redact(origin)})" if origin else f"{key!r} of {shard.name}"


def refuse_overlong(config: Config, what: str, *details: str) -> ConfigError:
    key, limit, remedy = "packing.max_input_seq_length", config.packing.longest_sample, "Raise the width"
    if limit < config.packing.max_input_seq_length:
        key, remedy = "packing.max_sample_length", "Raise that"
    return ConfigError(
        " ".join([f"{what} longer than {config.key(key)} ({limit}).", *details, f"{remedy}, {_CHOICES}"])
    )


def whole_pieces(shard: int, lengths: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """One piece for each of a shard's samples. Their `slots` are not filled in."""
    samples = np.arange(len(lengths))
    return make_table(PIECE, len(lengths), shard=shard, sample=samples, length=lengths, loss=losses)


@lean_kernel
def count_losses(pieces: np.ndarray, edge_offsets: np.ndarray, edges: np.ndarray) -> None:
    for piece in pieces:
        first, end = piece["start"] + 1, piece["start"] + piece["length"]
        total = 0
        for edge in range(edge_offsets[piece["sample"]], edge_offsets[piece["sample"] + 1], 2):
            total += max(min(edges[edge + 1], end) - max(edges[edge], first), 0)
        piece["loss"] = total


def fill_losses(pieces: np.ndarray, edges: Edges | None) -> None:
    """Without edges, every token trains."""
    if edges is None:
        pieces["loss"] = np.maximum(pieces["length"] - 1, 0)
    else:
        count_losses(pieces, *edges)


def cut_evenly(whole: np.ndarray, width: int, overlap: int, *, keeps_all: bool) -> np.ndarray:
    """Each one's first piece, or all its pieces. Their losses are not filled in."""
    lengths = whole["length"].astype(np.int64)
    counts = np.maximum(-(-(lengths - overlap) // (width - overlap)) * keeps_all, lengths > 0)
    pieces = np.repeat(whole, counts)
    skipped = span_indices(np.zeros_like(counts), counts) * (width - overlap)
    pieces["start"] += skipped
    pieces["length"] = np.minimum(pieces["length"] - skipped, width)
    return pieces


def cut_overlong(
    whole: np.ndarray, edges: Edges, width: int, policy: str, overlap: int = 0
) -> tuple[np.ndarray, OverlongCounts]:
    """The pieces that replace over-long samples without media."""
    return apply_policy(whole, edges, policy, functools.partial(cut_evenly, width=width, overlap=overlap))


def apply_policy(
    whole: np.ndarray, edges: Edges, policy: str, cut: Callable[..., np.ndarray]
) -> tuple[np.ndarray, OverlongCounts]:
    """The pieces that replace over-long samples. `cut` takes those and `keeps_all`, as `cut_evenly` does."""
    pieces = cut(whole, keeps_all=policy == "split") if policy in ("truncate", "split") else whole[:0]
    count_losses(pieces, *edges)
    no_loss = pieces["loss"] == 0
    truncated = split = lost_tokens = lost_targets = 0
    if policy == "truncate":  # a prompt without its answer teaches nothing, and alone gives a NaN loss
        pieces = pieces[~no_loss]
        truncated = len(pieces)
    if policy == "split":
        count_losses(uncut := whole.copy(), *edges)
        split = len(whole)
        lost_targets = int(uncut["loss"].sum(dtype=np.int64) - pieces["loss"].sum(dtype=np.int64))
    else:
        lost_tokens = int(whole["length"].sum(dtype=np.int64) - pieces["length"].sum(dtype=np.int64))
    return pieces, OverlongCounts(
        samples=len(whole),
        truncated=truncated,
        split=split,
        dropped=len(whole) - truncated - split,
        no_loss=int(no_loss.sum()),
        lost_tokens=lost_tokens,
        lost_targets=lost_targets,
    )
