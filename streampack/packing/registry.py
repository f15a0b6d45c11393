"""Packers by name: the built-in ones, registered functions, entry points and `module:function`."""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import entry_points
from typing import TypeVar

from streampack.errors import ConfigError, did_you_mean
from streampack.packing.built_in import BUILT_IN, BuiltIn, load_built_in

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
