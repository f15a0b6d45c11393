"""Calling a user's packer, and checking what it returns."""

import inspect
import operator
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from streampack.errors import ConfigError, PackingError, did_you_mean
from streampack.packing.bins import Bins
from streampack.packing.checks import UNLIMITED
from streampack.packing.registry import PackFunction


def bind_plug_in(
    name: str, function: PackFunction, capacity: int, cap: int, options: dict[str, Any]
) -> Callable[[np.ndarray, int], Bins]:
    """A function of (lengths, seed) that gives the packer's bins, checked. Wrong options fail here."""
    signature = inspect.signature(function)
    declared = list(signature.parameters)[2:]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    keywords = dict(options)
    if takes_any or "max_sequences_per_bin" in declared:
        keywords["max_sequences_per_bin"] = None if cap == UNLIMITED else cap
    if "seed" in declared:
        keywords["seed"] = 0
    try:
        signature.bind([], capacity, **keywords)
    except TypeError as error:
        hints = "".join(did_you_mean(option, declared) for option in options if option not in declared)
        raise ConfigError(
            f"Packer {name!r} cannot be called with lengths, capacity and {sorted(keywords)}: {error}.{hints}"
        ) from error

    def pack(lengths: np.ndarray, seed: int) -> Bins:
        seeded = {**keywords, "seed": seed} if "seed" in declared else keywords
        bins = _read(name, function(lengths.tolist(), capacity, **seeded), len(lengths))
        if problem := _find_problem(bins, lengths, capacity, cap):
            raise PackingError(f"Packer {name!r} {problem}")
        return bins

    return pack


def _read(name: str, result: Any, count: int) -> Bins:
    """One more than `count` of anything is already wrong, so an endless generator ends too."""
    try:
        return Bins.from_lists(
            [operator.index(index) for index in islice(members, count + 1)]
            for members in islice(result, count + 1)
        )
    except (TypeError, OverflowError) as error:
        raise PackingError(f"Packer {name!r} must return lists of integer indices ({error}).") from error


def _find_problem(bins: Bins, lengths: np.ndarray, capacity: int, cap: int) -> str | None:
    count, rule = len(lengths), "Each index must be in exactly one bin."
    if (strays := bins.indices[(bins.indices < 0) | (bins.indices >= count)]).size:
        return f"returned index {strays[0]}, but there are only {count} samples. {rule}"
    uses = np.bincount(bins.indices, minlength=count)
    if (repeated := np.flatnonzero(uses > 1)).size:
        return f"repeated index {repeated[0]}. {rule}"
    if (lost := np.flatnonzero(uses == 0)).size:
        return f"lost {lost.size} of {count} samples, first index {lost[0]}. {rule}"
    sizes, loads = np.diff(bins.offsets), bins.loads(lengths)
    if (sizes == 0).any():
        return f"returned bin {sizes.argmin()} empty. Leave empty bins out."
    if (loads > capacity).any():
        return f"overfilled bin {loads.argmax()}: it holds {loads.max()} tokens, but capacity is {capacity}."
    if (sizes > cap).any():
        return (
            f"put {sizes.max()} samples in bin {sizes.argmax()}, but max_sequences_per_bin is {cap}. "
            "Give it a max_sequences_per_bin parameter and honour it."
        )
    return None
