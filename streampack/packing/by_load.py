"""Packers that give a sample to the fullest or to the lightest bin with room."""

import numpy as np

from streampack.base.jit import kernel
from streampack.packing.ordering import Arrays, group, longest_first, replace_least, sift_up


@kernel
def best_fit_decreasing(lengths: np.ndarray, capacity: int, cap: int, option: int) -> Arrays:
    """Of bins with equal room, the one that has had that room longest wins.

    Bins with too little room wait. As lengths fall they return, roomiest first, and each is tighter than
    any that returned before. So the bins that fit form a stack, with the best fit on top.
    """
    count = len(lengths)
    order = longest_first(lengths)
    longest = lengths[order[0]] if count else 0
    shortest = lengths[order[count - 1]] if count else 0
    owners, sizes = np.empty(count, np.int64), np.empty(count, np.int64)
    stack, rooms = np.empty(count, np.int64), np.empty(count, np.int64)
    # Bins wait in a list for each room, newest first, if such a table is small beside the input.
    # Otherwise they wait in a heap of (-room, -rank of their last sample).
    table = longest if longest <= 16 * count else 0
    newest, older = np.empty(table, np.int64), np.empty(count, np.int64)
    for room in range(table):
        newest[room] = -1
    keys, ties = np.empty(count, np.int64), np.empty(count, np.int64)
    for rank in range(count):  # a pass of its own lets the cache misses overlap; owners take these places
        owners[rank] = lengths[order[rank]]
    unswept = table
    bins = fitting = waiting = 0
    for rank in range(count):
        length = owners[rank]
        while unswept > length:
            unswept -= 1
            owner = newest[unswept]
            while owner >= 0:
                stack[fitting], rooms[fitting] = owner, unswept
                fitting += 1
                owner = older[owner]
        while waiting and -keys[0] >= length:
            stack[fitting], rooms[fitting] = owners[-ties[0]], -keys[0]
            fitting += 1
            waiting -= 1
            replace_least(keys, ties, waiting, keys[waiting], ties[waiting])
        if fitting == 0:
            stack[0], rooms[0], sizes[bins] = bins, capacity, 0
            fitting = 1
            bins += 1
        owner = owners[rank] = stack[fitting - 1]
        room = rooms[fitting - 1] = rooms[fitting - 1] - length
        sizes[owner] += 1
        if sizes[owner] == cap or room < shortest:
            fitting -= 1
        elif room < length:
            fitting -= 1
            if table:
                older[owner], newest[room] = newest[room], owner
            else:
                sift_up(keys, ties, waiting, -room, -rank)
                waiting += 1
    return group(order, owners, bins)


@kernel
def balanced_greedy_knapsack(lengths: np.ndarray, capacity: int, cap: int, spare_bins: int) -> Arrays:
    count = len(lengths)
    order = longest_first(lengths)
    total = 0
    for index in range(count):
        total += lengths[index]
    bins = open_bins = min(count, (total + capacity - 1) // capacity + spare_bins)
    owners, sizes = np.empty(count, np.int64), np.empty(count, np.int64)
    loads, numbers = np.empty(count, np.int64), np.empty(count, np.int64)
    for number in range(count):
        loads[number], numbers[number], sizes[number] = 0, number, 0
    used = 0  # empty bins are taken in order, so those never used are the last
    for rank in range(count):
        length = lengths[order[rank]]
        if open_bins and loads[0] + length <= capacity:
            owner = numbers[0]
            if sizes[owner] + 1 < cap:
                replace_least(loads, numbers, open_bins, loads[0] + length, owner)
            else:
                open_bins -= 1
                replace_least(loads, numbers, open_bins, loads[open_bins], numbers[open_bins])
        else:
            owner = bins
            bins += 1
            if cap > 1:
                sift_up(loads, numbers, open_bins, length, owner)
                open_bins += 1
        owners[rank] = owner
        sizes[owner] += 1
        used = max(used, owner + 1)
    return group(order, owners, used)
