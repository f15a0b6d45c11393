"""Kernels, and the choice of how each call runs: from the cache, as Python, or compiled now."""

import contextlib
import fcntl
import functools
import glob
import logging
import math
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from streampack.base import signals, waiting
from streampack.base.jit import background, python
from streampack.base.jit.locks import locked
from streampack.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])

MODE = os.environ.get("STREAMPACK_KERNELS") or "auto"
if MODE not in ("auto", "compiled", "python"):
    raise ConfigError(f"STREAMPACK_KERNELS is {MODE!r}. Choose from auto, compiled and python.")

_KERNEL_SECONDS = 2.0  # that one kernel may spend as Python, which is about what compiling it takes
# Once all kernels together have spent so long as Python, the compiler is started; and the user is told.
_START_SECONDS, _TELL_SECONDS = 0.1, 3.0
_CALL_SECONDS = 0.1  # that one call may take from then on
_LOCK_SECONDS = 60.0  # after which a process that compiles is taken to be stuck

logger = logging.getLogger("streampack")

# numba calls this memo of its own for the type of each array that a kernel returns, and checks nothing. A
# signal handler that raises in it leaves a hole in the result, which can crash Python. A cache that is
# written in C gives the same answers, and runs no handler.
if hasattr(serialize, "_numba_unpickle"):
    serialize._numba_unpickle = functools.cache(serialize._numba_unpickle)

# A fork would keep for ever the locks of another thread that compiles.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


class _NotCachedError(Exception):
    pass


class _Cache(FunctionCache):
    is_needed = False  # whether a miss is an error, and no reason to compile

    def load_overload(self, signature: Any, context: Any) -> Any:
        found = super().load_overload(signature, context)
        if found is None and self.is_needed:
            raise _NotCachedError
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with background.saving:
            super().save_overload(signature, compiled)


@functools.cache
def _requests() -> background.Requests:
    return background.Requests(FunctionCache(kernel).cache_path)


@functools.cache
def _tell(is_kept: bool) -> None:
    logger.warning(
        "Streampack is compiling its loops for this machine, and is slow for up to 20 seconds. %s",
        "They are kept for later runs; NUMBA_CACHE_DIR says where."
        if is_kept
        else "Set NUMBA_CACHE_DIR to a folder that can be written, to keep them for later runs.",
    )


class _Kernel(CPUDispatcher):
    """What a signal handler raises, such as Ctrl-C's KeyboardInterrupt, comes out of it as it is."""

    _own_seconds = _all_seconds = 0.0  # spent as Python by this kernel, and by all
    _stem: str | None = None  # begins the names of its files in the cache, if there is one

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().__call__(*arguments, **keywords)
        except SystemError as error:  # the cache above missed, or numba had run before it was there
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
        raise cause

    def enable_caching(self) -> None:
        self._cache = _Cache(self.py_func)
        module = self.py_func.__module__.rpartition(".")[2]
        self._stem = os.path.join(self._cache.cache_path, f"{module}.{self.py_func.__name__}-")

    @property
    def _name(self) -> str:
        return f"{self.py_func.__module__}:{self.py_func.__qualname__}"

    def _locked(self, kind: int, seconds: float) -> contextlib.AbstractContextManager[bool]:
        return locked(f"{self._stem}lock", kind, seconds) if self._stem else contextlib.nullcontext(True)

    def compile(self, signature: Any) -> Any:
        """Numba calls it for the kernels that a kernel calls, too."""
        if signature in self.overloads:
            return self.get_overload(signature)
        with global_compiler_lock, self._locked(fcntl.LOCK_EX, _LOCK_SECONDS):
            return self._load_or_compile(signature)

    def _load_or_compile(self, signature: Any) -> Any:
        with signals.held():  # LLVM calls back into Python, where an exception would be lost
            waiting.beat()
            return super().compile(signature)

    def _from_cache(self, signature: Any) -> Any:
        """None if it is not there yet. Numba's own look takes long the first time, even if it finds none."""
        if not self._stem or not glob.glob(f"{glob.escape(self._stem)}*.nbi"):
            return None
        if _requests().is_open(self._name, signature):
            return None
        with global_compiler_lock, self._locked(fcntl.LOCK_SH, 0) as is_free:
            try:
                self._cache.is_needed = True
                return self._load_or_compile(signature) if is_free else None
            except _NotCachedError:
                return None
            finally:
                self._cache.is_needed = False

    def _compile_for_args(self, *arguments: Any) -> Any:
        """Numba asks here what to call, as long as it has no machine code for the arguments' types."""
        if python.is_running():
            return python.version_of(self)
        if MODE == "python":
            return lambda *arguments: python.run(self, arguments, math.inf, waiting.beat)
        if MODE == "compiled":
            return self._compile_now(*arguments)
        signature = tuple(map(self.typeof_pyval, arguments))
        return self._from_cache(signature) or functools.partial(self._call_uncompiled, signature)

    def _call_uncompiled(self, signature: Any, *arguments: Any) -> Any:
        last = time.monotonic()

        def meanwhile() -> None:
            nonlocal last
            spent, last = time.monotonic() - last, time.monotonic()
            self._own_seconds += spent
            _Kernel._all_seconds += spent
            waiting.beat()
            if self._stem and self._all_seconds > _START_SECONDS:
                _requests().send()
            if self._all_seconds > _TELL_SECONDS:
                _tell(bool(self._stem))

        seconds = min(
            _KERNEL_SECONDS - self._own_seconds, max(_TELL_SECONDS - self._all_seconds, _CALL_SECONDS)
        )
        if seconds > 0:
            if self._stem:
                _requests().add(self._name, signature)
            with contextlib.suppress(python.UnfinishedError):
                result = python.run(self, arguments, seconds, meanwhile)
                meanwhile()
                return result
        _tell(bool(self._stem))
        return self._compile_now(*arguments)(*arguments)

    def _compile_now(self, *arguments: Any) -> Any:
        return super()._compile_for_args(*arguments)  # type: ignore[misc]


def _compiled(function: F, **options: Any) -> F:
    options |= {"nogil": True, "no_cfunc_wrapper": True}
    compiled = numba.njit(**options)(function)
    if isinstance(compiled, CPUDispatcher):  # not under NUMBA_DISABLE_JIT
        compiled.__class__ = _Kernel
        with contextlib.suppress(RuntimeError):  # no folder is writable, so compile in every process
            compiled.enable_caching()
    return cast(F, compiled)


def kernel(function: F) -> F:
    """Compiled, cached on disk and free of the GIL. Kernels check no bounds.

    Never `parallel`: its thread pool does not survive a fork.
    """
    return _compiled(function, _nrt=True)


def lean_kernel(function: F) -> F:
    """A kernel that makes and returns no array. So it counts no references, which each slice would cost."""
    return _compiled(function, _nrt=False)


def wrapping_kernel(function: F) -> F:
    """A lean kernel whose 64-bit integers are meant to overflow, as a hash's are. It calls no other."""
    compiled = lean_kernel(function)
    python.in_python(compiled)(np.errstate(over="ignore")(function))
    return compiled
