"""Sequences that begin alike, folded into a tree.

In sorted order, each sequence shares its first slots with the one before it, and has a run of its own for the
rest. The run begins one token before the two differ, so that every slot has one next token, which lies in
the next slot. `1 2 3 4 5` and `1 2 3 6` take the slots `1 2 3 4 5 | 3 6`, at positions `0 1 2 3 4 | 2 3`.
"""

import numpy as np

from streampack.base.jit import kernel


@kernel
def _common(tokens: np.ndarray, one: int, other: int, most: int) -> int:
    first, second, count = tokens[one : one + most], tokens[other : other + most], 0
    while count < most and first[count] == second[count]:
        count += 1
    return count


@kernel
def sort_sequences(
    tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each group offsets[i]..offsets[i + 1] of the sequences in `tokens`, sorted stably.

    Returns their numbers in that order, and how many first tokens each has in common with the one before it.
    """
    order, common = np.arange(len(starts)), np.zeros(len(starts), np.int64)
    for group in range(len(offsets) - 1):
        first = offsets[group]
        for new in range(first + 1, offsets[group + 1]):
            low, high = first, new
            while low < high:
                middle = (low + high) // 2
                other = order[middle]
                most = min(lengths[new], lengths[other])
                same = _common(tokens, starts[new], starts[other], most)
                if same == most:
                    is_before = lengths[new] < lengths[other]
                else:
                    is_before = tokens[starts[new] + same] < tokens[starts[other] + same]
                low, high = (low, middle) if is_before else (middle + 1, high)
            for place in range(new, low, -1):
                order[place] = order[place - 1]
            order[low] = new
        for place in range(first + 1, offsets[group + 1]):
            one, other = order[place - 1], order[place]
            common[place] = _common(tokens, starts[one], starts[other], min(lengths[one], lengths[other]))
    return order, common


def shared_slots(common: np.ndarray) -> np.ndarray:
    """The slots that a sequence shares, from the tokens that it has in common with the one before it."""
    return np.maximum(common - 1, 0)


def outside_spans(common: np.ndarray, spans: np.ndarray, origins: np.ndarray | int = 0) -> np.ndarray:
    """The tokens in common, lowered so that no run begins inside a span: it then has a copy of all of it.

    `spans` has sorted rows of start and end, among tokens in which the sequences begin at `origins`.
    """
    firsts = origins + shared_slots(common)
    starts = np.append(spans[:, 0], np.iinfo(np.int64).max)[np.searchsorted(spans[:, 1], firsts, "right")]
    return common - np.maximum(firsts - starts, 0)


@kernel
def list_paths(starts: np.ndarray, shared: np.ndarray, lengths: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The slot of every token, for sequences in the order of their runs. Each one's go to its place."""
    paths, path = np.empty(lengths.sum(), np.int64), np.zeros(lengths.max(), np.int64)
    for run in range(len(starts)):
        for position in range(shared[run], lengths[run]):
            path[position] = starts[run] + position - shared[run]
        out = paths[places[run] : places[run] + lengths[run]]
        for position in range(len(out)):
            out[position] = path[position]
    return paths


@kernel
def subtree_ends(starts: np.ndarray, shared: np.ndarray, total: int) -> np.ndarray:
    """For each slot, the first later one that does not follow from it. Runs reach to the next one's start."""
    ends, path, depth = np.full(total, total), np.zeros(total, np.int64), 0
    for run in range(len(starts)):
        for position in range(shared[run], depth):
            ends[path[position]] = starts[run]
        depth = shared[run]
        for slot in range(starts[run], starts[run + 1] if run + 1 < len(starts) else total):
            path[depth] = slot
            depth += 1
    return ends
