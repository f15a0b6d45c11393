"""Running a kernel's own source as Python, until it has been compiled.

Numba computes in 64 bits, and numpy in the types of the operands. So they agree unless numpy overflows, and
then the run is undone. Only shifts overflow in silence: shift no narrow integer to the left.
"""

import builtins
import itertools
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

_MOST_BYTES = 256 << 20  # of the arrays that are copied, so that a run can be undone
_NUMPY_REFUSES = ArithmeticError, IndexError, TypeError, ValueError  # what numba may let pass
_TURNS = 256  # of a loop, between two looks at the clock
_countdown = itertools.cycle(range(_TURNS))
_versions: dict[int, Callable[..., Any]] = {}  # by the id of what they stand for
_repeatable: set[int] = set()  # ids of kernels whose runs need no undoing
_thread = threading.local()


class UnfinishedError(Exception):
    """The kernel must be compiled after all. Its arguments are as they were."""


def in_python(compiled: Any) -> Callable[[F], F]:
    """Decorates what runs in place of a kernel or an intrinsic whose source Python cannot run, or slowly."""

    def register(function: F) -> F:
        _versions[id(compiled)] = function
        return function

    return register


def repeatable(kernel: F) -> F:
    """For a kernel that can be cut short and begun again. Only such may share an array with a thread."""
    _repeatable.add(id(kernel))
    return kernel


def is_running() -> bool:
    return getattr(_thread, "watch", None) is not None


def _range(*bounds: Any) -> Iterable[int]:
    whole = range(*bounds)
    return whole if _len(whole) <= _TURNS else itertools.chain.from_iterable(_watched(whole))


def _watched(whole: range) -> Iterator[range]:
    for first in range(0, len(whole), _TURNS):
        _thread.watch()
        yield whole[first : first + _TURNS]


def _len(values: Any) -> int:
    if not next(_countdown):
        _thread.watch()
    return len(values)


def version_of(value: Any) -> Any:
    """What a kernel finds under a global name when it runs as Python."""
    if id(value) not in _versions and (source := getattr(value, "py_func", None)):
        # No long loop does without these two, so it is they that look at the clock.
        names: dict[str, Any] = {"__builtins__": builtins, "range": _range, "len": _len}
        for name in source.__globals__.keys() & source.__code__.co_names:
            names[name] = version_of(source.__globals__[name])
        _versions[id(value)] = types.FunctionType(source.__code__, names)
    return _versions.get(id(value), value)


def _as_numba_gives(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_as_numba_gives, result))
    return result.item() if isinstance(result, np.generic) else result


def run(kernel: Any, arguments: tuple[Any, ...], seconds: float, meanwhile: Callable[[], None]) -> Any:
    """The kernel's result, if it comes within so many seconds."""
    arrays = [each for each in arguments if isinstance(each, np.ndarray) and each.flags.writeable]
    arrays = [] if id(kernel) in _repeatable else arrays
    if sum(array.nbytes for array in arrays) > _MOST_BYTES:
        raise UnfinishedError
    copies, deadline = [array.copy() for array in arrays], time.monotonic() + seconds

    def watch() -> None:
        meanwhile()
        if time.monotonic() > deadline:
            raise UnfinishedError

    try:
        _thread.watch = watch
        with np.errstate(all="raise"):
            return _as_numba_gives(version_of(kernel)(*arguments))
    except BaseException as error:  # an interrupt too, which a compiled kernel never meets halfway
        for array, copy in zip(arrays, copies, strict=True):
            array[...] = copy
        if isinstance(error, _NUMPY_REFUSES):
            raise UnfinishedError from error
        raise
    finally:
        _thread.watch = None
