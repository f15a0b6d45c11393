"""What it costs a model to train on a pack: its tokens, its attention and its media."""

from typing import NamedTuple

import numpy as np

from streampack.base.arrays import offsets_of, run_sums
from streampack.config.schema import CostConfig
from streampack.plan.packs import Packs
from streampack.plan.pieces import PieceTable

_MOST = 2**31 - 1


class CostModel(NamedTuple):
    """A sample of n tokens costs as much as `n + n² / full + min(n², 2 * window * n - window²) / windowed`.

    So `full` is the length at which attention costs as much as all else. A divisor of 0 leaves its term out.
    The default is a dense model of hidden size 4,096, in which a layer costs 12 * 4096 * n + n².
    """

    full: int = 49_152
    windowed: int = 0
    window: int = 0

    @classmethod
    def of(cls, token: float, attention: float, window_attention: float, window: int | None) -> "CostModel":
        """From coefficients in any unit. All that follows from here is in integers."""
        full, windowed = (
            max(round(min(token / each, _MOST)), 1) if each else 0 for each in (attention, window_attention)
        )
        return cls(full, windowed, min(window, _MOST)) if windowed and window else cls(full)

    @classmethod
    def chosen(cls, given: CostConfig | None, of_model: "CostModel | None" = None) -> "CostModel":
        """The user's coefficients, or else the model's, or else the default."""
        return cls.of(**dict(given)) if given else of_model or cls()

    def __str__(self) -> str:
        full = f" + n^2 / {self.full:,}" * bool(self.full)
        return f"n{full}" + f" + (n^2 within a window of {self.window:,}) / {self.windowed:,}" * bool(
            self.windowed
        )

    def squares(self, lengths: np.ndarray) -> list[tuple[np.ndarray, int]]:
        """For each term of attention, what sequences of these lengths add to it, and its divisor."""
        terms = [(lengths * lengths, self.full)] if self.full else []
        if self.windowed:
            seen = np.minimum(lengths, self.window)
            terms.append((seen * (2 * lengths - seen), self.windowed))
        return terms

    def of_runs(
        self, offsets: np.ndarray, lengths: np.ndarray, shared: np.ndarray | None = None
    ) -> np.ndarray:
        """The cost of each run of sequences. In a tree, others have paid for a sequence's `shared` start."""
        lengths = lengths.astype(np.int64)
        costs = run_sums(lengths if shared is None else lengths - shared, offsets)
        for number, (squares, divisor) in enumerate(self.squares(lengths)):
            if shared is not None:
                squares -= self.squares(shared.astype(np.int64))[number][0]
            costs += run_sums(squares, offsets) // divisor
        return costs


def pack_costs(packs: Packs, table: PieceTable, model: CostModel, *, as_trees: bool = True) -> np.ndarray:
    """The cost of each pack, in tokens. Without `as_trees`, the model gets each sequence of a tree whole."""
    if not table.config.packing.document_masking:
        return model.of_runs(np.arange(len(packs) + 1), packs.sums(packs.pieces["slots"]))
    if table.catalog.has_groups:
        widths = None if packs.widths is None else np.repeat(packs.widths, np.diff(packs.offsets))
        counts, pieces, branches = table.sequences_of(packs.pieces, widths)
        shared = branches["shared"] if as_trees else None
        costs = model.of_runs(offsets_of(counts)[packs.offsets], pieces["slots"], shared)
    else:
        costs = model.of_runs(packs.offsets, packs.pieces["slots"])
    return costs + packs.sums(table.media_of(packs.pieces).costs) if table.catalog.kinds else costs
