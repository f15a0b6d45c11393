"""The one way in which hot loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile on first call, cached on disk and free of the GIL. Kernels check no bounds.

    Never `parallel`: its thread pool does not survive a fork.
    """
    try:
        return cast(F, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:  # no folder is writable, so compile in every process
        return cast(F, numba.njit(nogil=True)(function))
