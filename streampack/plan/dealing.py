"""Dealing a step's packs to ranks and to passes together, so that passes which run at once cost the same.

Ranks meet after every pass, so a step takes the sum of its passes' greatest costs. That is least if the
first pass gets the costliest packs, the second the next, and so on. But a pack that leaves its home rank
has to be fetched apart, so packs leave only as far as evenness needs. All is in integers, and a step's deal
depends on that step alone.
"""

import numpy as np

from streampack.base.jit import kernel
from streampack.packing.ordering import longest_first, replace_least

# In thousandths of a step: the loss that is not worth moving packs for, and how much may be added to a
# greater loss that no deal avoids.
_TOLERATED, _ADDED = 20, 4
_NODE = 8  # aligned groups of so many ranks are likely to share a cache
_MOST_SWEEPS, _MOST_OFFERS = 64, 16
_FULL = 1 << 62


def deal(costs: np.ndarray, homes: np.ndarray, ranks: int, passes: np.ndarray) -> np.ndarray:
    """For [steps, packs] costs and home ranks (-1 for none), the [steps, ranks, batch size] packs' places.

    A rank's pass i is its seats passes[i]..passes[i + 1].
    """
    seats = np.empty((len(costs), ranks, costs.shape[1] // ranks), np.int64)
    costs, homes, passes = (np.ascontiguousarray(each, np.int64) for each in (costs, homes, passes))
    _deal_steps(costs, homes, passes, seats)
    return seats


def lost_share(costs: np.ndarray, passes: np.ndarray) -> float:
    """The share of the time that ranks wait, for [steps, ranks, batch size] costs. It decides no deal."""
    taken = int(np.add.reduceat(costs, passes[:-1], axis=2).max(1).sum()) if len(costs) else 0
    return 1 - int(costs.sum()) / costs.shape[1] / taken if taken else 0.0


@kernel
def _deal_steps(costs: np.ndarray, homes: np.ndarray, passes: np.ndarray, seats: np.ndarray) -> None:
    for step in range(len(seats)):
        _deal_step(costs[step], homes[step], passes, seats[step])


@kernel
def _deal_step(costs: np.ndarray, homes: np.ndarray, passes: np.ndarray, seats: np.ndarray) -> None:
    ranks, size = seats.shape
    count, order = len(passes) - 1, longest_first(costs)
    totals, unseated = np.zeros(ranks, np.int64), np.zeros(ranks, np.int64)  # the latter by home
    ideal = least = 0
    for pack in range(len(costs)):
        ideal += costs[pack]
        if homes[pack] >= 0:
            unseated[homes[pack]] += 1
    ideal //= ranks
    for number in range(count):
        least += costs[order[number * ranks]] if count == size else ideal // count
    slack = max(ideal + ideal * _TOLERATED // 1000 - least, least * _ADDED // 1000) // max(count - 1, 1)
    for number in range(count):
        first, end = passes[number], passes[number + 1]
        if number + 1 < count:
            offered = order[first * ranks : passes[number + 2] * ranks]
            _choose(offered, costs, homes, unseated, end - first, size - end, slack)
        _fill_pass(order[first * ranks : end * ranks], costs, homes, totals, seats[:, first:end])


@kernel
def _choose(
    offered: np.ndarray,
    costs: np.ndarray,
    homes: np.ndarray,
    unseated: np.ndarray,
    size: int,
    later: int,
    slack: int,
) -> None:
    """Of the packs of two passes, costliest first, move those of the earlier to the front, in that order.

    Each rank has `size` seats in it, and `later` after it. It takes all packs that would slow the next pass
    by more than `slack`. Its other seats go to packs that can sit at home, and then to those that never can.
    """
    held, is_chosen = np.zeros(len(unseated), np.int64), np.zeros(len(offered), np.bool_)
    left = size * len(unseated)
    limit = costs[offered[left]] + slack
    for turn in range(5):
        for at in range(len(offered)):
            home = homes[offered[at]]
            has_seat = home >= 0 and held[home] < size
            has_no_later_seat = home < 0 or unseated[home] > later
            if turn == 0:
                is_wanted = costs[offered[at]] > limit
            elif turn <= 2:
                is_wanted = has_seat and (has_no_later_seat or turn == 2)
            else:
                is_wanted = has_no_later_seat or turn == 4
            if left and is_wanted and not is_chosen[at]:
                is_chosen[at], left = True, left - 1
                if home >= 0:
                    held[home] += 1
                    unseated[home] -= 1
    before, front, back = offered.copy(), 0, size * len(unseated)
    for at in range(len(before)):
        if is_chosen[at]:
            offered[front], front = before[at], front + 1
        else:
            offered[back], back = before[at], back + 1


@kernel
def _fill_pass(
    packs: np.ndarray, costs: np.ndarray, homes: np.ndarray, totals: np.ndarray, seats: np.ndarray
) -> None:
    """Seat one pass's packs, which come costliest first and stay so on each rank, and add to the `totals`."""
    ranks, size = seats.shape
    own_costs, own_homes = np.empty(len(packs), np.int64), np.empty(len(packs), np.int64)
    for at in range(len(packs)):
        own_costs[at], own_homes[at] = costs[packs[at]], homes[packs[at]]
    # With one seat a rank, every seating takes as long, so it may as well even out the totals.
    loads = totals.copy() if size == 1 else np.zeros(ranks, np.int64)
    places = _seat(own_costs, own_homes, loads, size)
    if size > 1:
        reachable = np.zeros(ranks, np.int64)
        _seat(own_costs, np.full(len(packs), -1, np.int64), reachable, size)
        total = most = 0
        for rank in range(ranks):
            total, most = total + reachable[rank], max(most, reachable[rank])
        mean = total // ranks
        target = max(mean + mean * _TOLERATED // 1000, most + most * 2 * _ADDED // 1000)
        _swap(places, own_costs, own_homes, loads, target)
    owners, filled = np.empty(len(packs), np.int64), np.zeros(ranks, np.int64)
    for rank in range(ranks):
        for seat in range(size):
            owners[places[rank, seat]] = rank
    for at in range(len(packs)):
        seats[owners[at], filled[owners[at]]] = packs[at]
        filled[owners[at]] += 1
        totals[owners[at]] += own_costs[at]


@kernel
def _seat(costs: np.ndarray, homes: np.ndarray, loads: np.ndarray, size: int) -> np.ndarray:
    """The packs of each rank. One sits at home; or else in its home's node; or else on the lightest rank."""
    ranks = len(loads)
    places, filled = np.empty((ranks, size), np.int64), np.zeros(ranks, np.int64)
    is_seated = np.zeros(len(costs), np.bool_)
    for reach in (1, _NODE):
        for pack in range(len(costs)):
            if homes[pack] < 0 or is_seated[pack]:
                continue
            first, best = homes[pack] // reach * reach, -1
            for rank in range(first, min(first + reach, ranks)):
                if filled[rank] < size and (best < 0 or loads[rank] < loads[best]):
                    best = rank
            if best >= 0:
                places[best, filled[best]], is_seated[pack] = pack, True
                filled[best] += 1
                loads[best] += costs[pack]
    keys, heap = np.full(ranks, -1, np.int64), np.zeros(ranks, np.int64)
    for rank in range(ranks):
        replace_least(keys, heap, ranks, loads[rank] if filled[rank] < size else _FULL, rank)
    for pack in range(len(costs)):
        if not is_seated[pack]:
            rank = heap[0]
            places[rank, filled[rank]] = pack
            filled[rank] += 1
            loads[rank] += costs[pack]
            replace_least(keys, heap, ranks, loads[rank] if filled[rank] < size else _FULL, rank)
    return places


@kernel
def _swap(places: np.ndarray, costs: np.ndarray, homes: np.ndarray, loads: np.ndarray, target: int) -> None:
    """In each sweep, every rank above the target makes its best swap with another of the lightest ranks.

    Of the swaps that reach the target, the best takes the fewest packs from their homes.
    """
    ranks, size = places.shape
    stride = -(-size // _MOST_OFFERS)
    for sweep in range(_MOST_SWEEPS):
        by_load = longest_first(loads)
        if loads[by_load[0]] <= target:
            return
        for at in range(ranks):
            heavy, light = by_load[at], by_load[ranks - 1 - (at + sweep // 2 * (sweep % 2)) % ranks]
            best, given, taken = loads[heavy], -1, -1
            for one in range(sweep % stride, size if loads[heavy] > target else 0, stride):
                for other in range(sweep % stride, size, stride):
                    costly, cheap = places[heavy, one], places[light, other]
                    moved = costs[costly] - costs[cheap]
                    leaving = int(homes[costly] == heavy) + int(homes[cheap] == light)
                    most = max(loads[heavy] - moved, loads[light] + moved, target - 2 + leaving)
                    if moved > 0 and most < best:
                        best, given, taken = most, one, other
            if given >= 0 and heavy != light:
                moved = costs[places[heavy, given]] - costs[places[light, taken]]
                places[heavy, given], places[light, taken] = places[light, taken], places[heavy, given]
                loads[heavy] -= moved
                loads[light] += moved
