"""Packers by name: the built-in ones, registered functions, entry points and `module:function`."""

import functools
import inspect
import operator
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import numpy as np

from streampack.errors import ConfigError, PackingError, did_you_mean
from streampack.packing.bins import UNLIMITED, Bins

if TYPE_CHECKING:
    from streampack.packing.ordering import Arrays

_Option = Literal["seed", "balanced_knapsack_delta"] | None


@dataclass(frozen=True)
class BuiltIn:
    """One algorithm, for each way in which lengths arrive.

    Attributes:
        pack_all: Takes (lengths, capacity, cap, option), and sees all lengths at once.
        pack_buffered: Takes the buffer's size too, and sees no more lengths than that at a time.
        pack_items: Takes (pairs of item and length, capacity, cap, size), and yields the same bins as
            `pack_buffered`. Without one, the buffer is packed again and again with `pack_all`.
        option: The setting that the kernels receive as `option`.
    """

    pack_all: Callable[[np.ndarray, int, int, int], "Arrays"]
    pack_buffered: Callable[[np.ndarray, int, int, int, int], "Arrays"]
    pack_items: Callable[[Iterator[tuple[Any, int]], int, int, int], Iterator[list[Any]]] | None
    option: _Option


class _Names(NamedTuple):
    """A `BuiltIn` by the names of its functions, so that listing or registering packers loads no numba."""

    pack_all: str
    pack_buffered: str
    pack_items: str | None = None
    option: _Option = None


BUILT_IN = {
    "tight": _Names("tight:pack_all", "tight:pack_buffered", "tight:pack_items"),
    "best_fit_decreasing": _Names("by_load:best_fit_decreasing", "rounds:best_fit"),
    "first_fit_decreasing": _Names("first_fit:first_fit_decreasing", "rounds:decreasing"),
    "first_fit_shuffle": _Names("first_fit:first_fit_shuffle", "rounds:shuffled", option="seed"),
    "modified_first_fit_decreasing": _Names("first_fit:modified_first_fit_decreasing", "rounds:modified"),
    "greedy_knapsack": _Names("first_fit:greedy_knapsack", "rounds:greedy"),
    "balanced_greedy_knapsack": _Names(
        "by_load:balanced_greedy_knapsack", "rounds:balanced", option="balanced_knapsack_delta"
    ),
    "concatenative": _Names(
        "first_fit:concatenative", "first_fit:concatenative_buffered", "first_fit:concatenative_items"
    ),
}


@functools.cache
def load_built_in(name: str) -> BuiltIn:
    def load(function: str | None) -> Any:
        return function and pkgutil.resolve_name(f"streampack.packing.{function}")

    entry = BUILT_IN[name]
    return BuiltIn(load(entry.pack_all), load(entry.pack_buffered), load(entry.pack_items), entry.option)


PackFunction = Callable[..., Iterable[Sequence[int]]]
F = TypeVar("F", bound=PackFunction)

ENTRY_POINT_GROUP = "streampack.packers"

_registered: dict[str, PackFunction] = {}


def register_packer(name: str) -> Callable[[F], F]:
    """Decorate `function(lengths, capacity)`, which returns bins of indices, to make it an algorithm.

    It is also given `max_sequences_per_bin`, `seed` and its own options, if it declares them.
    """
    if not isinstance(name, str) or not name or ":" in name:
        raise ConfigError(f'A packer needs a name without ":", as in @register_packer("mine"); got {name!r}.')
    if name in BUILT_IN:
        raise ConfigError(f"{name!r} is a built-in packer. Register yours under another name.")

    def register(function: F) -> F:
        if not callable(function):
            raise ConfigError(f"Packer {name!r} must be a function, but is {function!r}.")
        # The same definition may run again, as in a notebook.
        if name in _registered and _origin(_registered[name]) != _origin(function):
            raise ConfigError(f"Packer {name!r} is already {_origin(_registered[name])}. Use another name.")
        _registered[name] = function
        return function

    return register


def packer_names() -> list[str]:
    """Every name that `get_packer` knows, the built-in ones first."""
    plug_ins = {*_registered, *entry_points(group=ENTRY_POINT_GROUP).names}
    return [*BUILT_IN, *sorted(plug_ins.difference(BUILT_IN))]


def get_packer(name: str) -> BuiltIn | PackFunction:
    if not isinstance(name, str):
        raise ConfigError(f"algorithm must be a packer's name, not {name!r}. Name it with register_packer.")
    if name in BUILT_IN:
        return load_built_in(name)
    if name in _registered:
        return _registered[name]
    if ":" in name:
        return _load(name, lambda: pkgutil.resolve_name(name))
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        return _load(name, entry.load)
    names = packer_names()
    raise ConfigError(
        f"There is no packing algorithm {name!r}.{did_you_mean(name, names)} "
        f"Choose from {', '.join(names)}, or give module:function."
    )


def _load(name: str, load: Callable[[], PackFunction]) -> PackFunction:
    try:
        function = load()
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Packer {name!r} cannot be loaded ({error}). Check the name, and that its module is importable."
        ) from error
    if not callable(function):
        raise ConfigError(f"Packer {name!r} must be a function, but is a {type(function).__name__}.")
    return function


def _origin(function: PackFunction) -> str:
    return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"


def bind_plug_in(
    name: str, function: PackFunction, capacity: int, cap: int, options: dict[str, Any]
) -> Callable[[np.ndarray, int], Bins]:
    """Returns a function of (lengths, seed) that gives the checked bins. Wrong options fail here."""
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
        bins = _read_bins(name, function(lengths.tolist(), capacity, **seeded), len(lengths))
        if problem := _find_problem(bins, lengths, capacity, cap):
            raise PackingError(f"Packer {name!r} {problem}")
        return bins

    return pack


def _read_bins(name: str, result: Any, count: int) -> Bins:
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
