"""Which rank gets which of a step's packs, under each setting of `loader.balance`."""

import dataclasses
from collections.abc import Callable

import numpy as np

from streampack.packing.karmarkar_karp import balanced_partitions
from streampack.plan.costs import CostModel, pack_costs
from streampack.plan.dealing import deal
from streampack.plan.packs import HOMES, Packs
from streampack.plan.pieces import PieceTable


def _one_pass(batch_size: int, width: int) -> np.ndarray:
    return np.array([0, batch_size])


@dataclasses.dataclass(frozen=True)
class Work:
    """What ranks do with their packs. All ranks must have the same, since each deals for itself."""

    costs: CostModel = CostModel()  # noqa: RUF009
    as_trees: bool = True
    passes: Callable[[int, int], np.ndarray] = _one_pass  # for a batch size and a width, as `deal` takes them

    def of(self, packs: Packs, table: PieceTable) -> np.ndarray:
        return pack_costs(packs, table, self.costs, as_trees=self.as_trees)


def attention_costs(packs: Packs) -> np.ndarray:
    """For each pack, the sum of its samples' squared lengths."""
    return packs.sums(packs.pieces["slots"].astype(np.int64) ** 2)


def _by_step(values: np.ndarray, shape: tuple[int, ...], filler: int) -> np.ndarray:
    """The packs' values as [steps, packs of a step]."""
    steps, ranks, batch_size = shape
    table = np.full((steps, ranks * batch_size), filler, np.int64)
    table.ravel()[: len(values)] = values
    return table


def _home_ranks(packs: Packs, shape: tuple[int, ...]) -> np.ndarray:
    homes = np.empty(0, np.int64) if packs.homes is None else packs.homes
    return _by_step(np.where(homes < 0, -1, homes * shape[1] // HOMES), shape, -1)


def assign_by_squares(packs: Packs, table: PieceTable, shape: tuple[int, ...]) -> np.ndarray:
    """`kk`. An encoder's work on a span's token counts as much as a token in a sample that fills a row."""
    costs = attention_costs(packs)
    if table.catalog.kinds:
        widths = table.width if packs.widths is None else packs.widths
        costs += widths * packs.sums(table.media_of(packs.pieces).costs)
    steps = _by_step(costs, shape, 0)
    places = [balanced_partitions(step, shape[1], equal_size=True).indices for step in steps]
    return np.array(places, np.int64).reshape(steps.shape)


def assign_to_homes(packs: Packs, places: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`none`. The `places` stay as they are, except in steps whose packs have homes."""
    homes = _home_ranks(packs, shape)
    if (has_homes := (homes >= 0).any(1)).any():
        homes, passes = homes[has_homes], _one_pass(shape[2], 0)
        places[has_homes] = deal(np.zeros_like(homes), homes, shape[1], passes).reshape(homes.shape)
    return places


def assign_evenly(
    packs: Packs,
    table: PieceTable,
    work: Work,
    places: np.ndarray,
    widths: np.ndarray,
    ranks: int,
) -> np.ndarray:
    """`auto`. With lanes, the `places` are in their order, and a pack stays among the ranks of its lane."""
    lanes, batch_size = table.config.data.lanes, places.shape[1] // ranks
    shape, peers = (len(places), ranks, batch_size), 1 if ranks % lanes else ranks // lanes
    costs = np.take_along_axis(_by_step(work.of(packs, table), shape, 0), places, 1)
    homes = _home_ranks(packs, shape) if lanes == 1 else np.full(places.shape, -1)
    for width in np.unique(widths).tolist():
        steps = widths == width
        own_costs, own_homes, own_places = (
            each[steps].reshape(-1, peers * batch_size) for each in (costs, homes, places)
        )
        seats = deal(own_costs, own_homes, peers, work.passes(batch_size, width)).reshape(own_places.shape)
        places[steps] = np.take_along_axis(own_places, seats, 1).reshape(-1, places.shape[1])
    return places
