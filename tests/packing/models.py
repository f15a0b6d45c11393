"""The packers, written slowly and obviously."""

from streampack.base.randomness import permutation


def load(members, lengths):
    return sum(lengths[index] for index in members)


def falling(lengths):
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


def place_each(order, lengths, capacity, cap, choose, bins=()):
    bins = list(bins)
    for index in order:
        accepting = [
            members
            for members in bins
            if load(members, lengths) + lengths[index] <= capacity and len(members) != cap
        ]
        if (chosen := choose(accepting, bins) if accepting else None) is None:
            bins.append([index])
        else:
            chosen.append(index)
    return [members for members in bins if members]


def earliest(accepting, bins):
    return accepting[0]


def concatenative(lengths, capacity, cap):
    def last(accepting, bins):
        return bins[-1] if accepting[-1] is bins[-1] else None

    return place_each(range(len(lengths)), lengths, capacity, cap, last)


def first_fit_decreasing(lengths, capacity, cap):
    order = sorted(range(len(lengths)), key=lambda index: (lengths[index], index), reverse=True)
    return place_each(order, lengths, capacity, cap, earliest)


def first_fit_shuffle(lengths, capacity, cap):
    return place_each(permutation(len(lengths), 0).tolist(), lengths, capacity, cap, earliest)


def greedy_knapsack(lengths, capacity, cap):
    left, bins = falling(lengths), []
    while left:
        bins.append([])
        for index in list(left):
            if load(bins[-1], lengths) + lengths[index] <= capacity and len(bins[-1]) != cap:
                bins[-1].append(index)
                left.remove(index)
    return bins


def balanced_greedy_knapsack(lengths, capacity, cap, delta=0):
    def lightest(accepting, bins):
        return min(accepting, key=lambda members: load(members, lengths))

    empty = [[] for _ in range(-(-sum(lengths) // capacity) + delta)]
    return place_each(falling(lengths), lengths, capacity, cap, lightest, empty)


def best_fit_decreasing(lengths, capacity, cap):
    order = falling(lengths)

    def fullest(accepting, bins):
        return min(accepting, key=lambda members: (-load(members, lengths), order.index(members[-1])))

    def fullest_or_unchanged(accepting, bins):
        # An empty sample leaves a bin's room, and so its age, as it was.
        counted = [[index for index in members if lengths[index]] or members for members in accepting]
        return accepting[counted.index(fullest(counted, bins))]

    return place_each(order, lengths, capacity, cap, fullest_or_unchanged)


def modified_first_fit_decreasing(lengths, capacity, cap):
    if cap is not None:
        return first_fit_decreasing(lengths, capacity, cap)
    left = falling(lengths)

    def between(low, high):
        return [index for index in left if capacity / low < lengths[index] <= capacity / high]

    def fitting(candidates, members):
        return [index for index in candidates if load(members, lengths) + lengths[index] <= capacity]

    def move(index, members):
        members.append(index)
        left.remove(index)

    bins = [[index] for index in between(2, 1)]
    del left[: len(bins)]
    for members in bins:
        for index in fitting(between(3, 2), members)[:1]:
            move(index, members)
    for members in reversed(bins):
        rising = sorted(between(6, 3), key=lambda index: (lengths[index], index))
        if len(members) == 1 and len(rising) >= 2 and load(members + rising[:2], lengths) <= capacity:
            move(rising[0], members)
            move(fitting(rising[1:], members)[-1], members)
    for members in bins:
        while candidates := fitting(left, members):
            move(candidates[0], members)
    extra = []
    for index in left:
        members = extra.pop(0) if extra and fitting([index], extra[0]) else []
        extra = sorted([*extra, [*members, index]], key=lambda members: load(members, lengths))
    return bins + extra


def karmarkar_karp(values, count, equal_size):
    def rank(members):
        return load(members, values), len(members), members

    if equal_size:
        rising = sorted(range(len(values)), key=lambda index: (values[index], index))
        states = [[[index] for index in rising[at : at + count]] for at in range(0, len(values), count)]
    else:
        states = [[[index], *[[]] * (count - 1)] for index in range(len(values))]
    while True:
        states = [sorted(state, key=rank, reverse=True) for state in states]
        if len(states) == 1:
            return [sorted(members) for members in states[0]]
        states.sort(key=lambda state: (rank(state[0])[0] - rank(state[-1])[0], rank(state[0])))
        first, second = states.pop(), states.pop()
        states.append([one + other for one, other in zip(first, second[::-1], strict=True)])
