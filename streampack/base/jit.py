"""Kernels: hot loops that numba compiles, and the cache that keeps their machine code.

Numba's own cache will not do. It misses a change to a callee or a constant in another file, and it runs
damaged code. All that relies on numba's private names is in this file, and is why its version is bounded.

The cache is under NUMBA_CACHE_DIR, or else in the package's `__pycache__`, or in `~/.cache/numba` if that is
read-only. A damaged file is compiled again. A read-only cache is used as it is, and each process then
compiles for itself whatever is missing there.

A folder of this cache is named by a digest of the package's source and the libraries' versions, so nothing is
ever stale. Kernels that are defined outside the package are not cached.
"""

import contextlib
import functools
import glob
import logging
import os
import pickle
import shutil
import sys
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.core import config, event, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys
from xxhash import xxh3_128, xxh3_128_digest, xxh3_128_hexdigest

from streampack.base import signals, waiting
from streampack.base.locks import locked

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parents[1]
_KEPT_FOLDERS = 8  # of the cache: one for each version of the source, the most recently used ones
_LOCK_SECONDS = 60.0  # after which another process that compiles is taken to be stuck
_CHECKSUM_BYTES = 16

logger = logging.getLogger("streampack")

# Numba calls this memo for the type of each array that a kernel returns, and checks nothing. A signal handler
# that raises in it leaves a hole in the result, which can crash Python. A cache that is written in C gives
# the same answers, and runs no handler.
serialize._numba_unpickle = functools.cache(serialize._numba_unpickle)

# A fork would keep for ever the locks of another thread that compiles. This comes after filelock's import, so
# that it runs before filelock's own hook, which would keep that thread from releasing its file lock.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def _digest_of_source() -> str:
    digest = xxh3_128()
    for name in sorted(glob.glob("**/*.py", root_dir=_PACKAGE, recursive=True)):
        # An editor may have left a dangling link.
        with contextlib.suppress(OSError), open(f"{_PACKAGE}/{name}", "rb", buffering=0) as file:
            digest.update(os.fsencode(name) + xxh3_128_digest(file.read()))
    return digest.hexdigest()


_SOURCE_DIGEST = _digest_of_source()


@functools.cache
def _cache_folder() -> Path:
    """Returns the folder for this source and these libraries, and marks it as used. It may not exist."""
    settings: Any = config
    if settings.CACHE_DIR:
        root = Path(settings.CACHE_DIR)
    elif os.access(_PACKAGE, os.W_OK):
        root = _PACKAGE / "__pycache__"
    else:
        root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "numba")
    versions = numba.__version__, llvmlite.__version__, np.__version__, sys.version
    key = xxh3_128_hexdigest(repr((_SOURCE_DIGEST, versions, settings.BOUNDSCHECK, settings.OPT)).encode())
    folder = root.absolute() / "streampack-kernels" / key
    with contextlib.suppress(OSError):
        os.utime(folder)
    return folder


@functools.cache
def _before_first_compilation() -> None:
    """Tells the user, and removes the folders that have gone unused for longest."""
    folder = _cache_folder()
    logger.warning(
        "Streampack is compiling its loops for this machine, which takes 10 to 25 seconds. Later runs find "
        "them in %s, if it can be written. NUMBA_CACHE_DIR chooses another place.",
        folder.parent,
    )
    with contextlib.suppress(OSError):
        others = sorted(set(folder.parent.iterdir()) - {folder}, key=os.path.getmtime, reverse=True)
        for unused in others[_KEPT_FOLDERS - 1 :]:
            shutil.rmtree(unused, ignore_errors=True)


@functools.cache
def start_runtime() -> None:
    """Has a thread compile numba's runtime, which the first kernel needs, while the caller goes on."""
    context = cpu_target.target_context
    threading.Thread(target=rtsys.initialize, args=(context,), name="streampack-runtime").start()


class _Cache(NullCache):
    """One kernel's files, one for each signature and kind of CPU. Each holds a checksum and then the code."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"

    def path(self, signature: Any) -> Path:
        variant = repr((signature, cpu_target.target_context.codegen().magic_tuple()))
        return _cache_folder() / f"{self._name}-{xxh3_128_hexdigest(variant.encode())}"

    def read(self, signature: Any) -> bytes | None:
        """Returns the stored code, or None if it is absent or damaged."""
        try:
            data = self.path(signature).read_bytes()
        except OSError:
            return None
        checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        return code if checksum == xxh3_128_digest(code) else None

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (code := self.read(signature)) is None:
            _before_first_compilation()
            return None
        # Numba's own cache first sets up all of its compiler, which takes longer than loading every kernel.
        # Finished code needs only the runtime, and one more module's symbols if it hashes a string.
        rtsys.initialize(context)
        if b"_numba_hashsecret" in code:
            context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(code))  # as numba reads its own cache

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Keeps no code that holds this process's addresses, or that an upgrade since its start may be in."""
        if compiled.library.has_dynamic_globals or _digest_of_source() != _SOURCE_DIGEST:
            return
        path, code = self.path(signature), serialize.dumps(compiled._reduce())
        draft = path.with_name(f"{uuid.uuid4().hex}.draft")
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(xxh3_128_digest(code) + code)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)


class _Heartbeat(event.Listener):
    def on_start(self, _: Any) -> None:
        waiting.beat()

    on_end = on_start


class _Kernel(CPUDispatcher):
    """What a signal handler raises, such as Ctrl-C's KeyboardInterrupt, comes out of it as it is."""

    _cache: Any

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().__call__(*arguments, **keywords)
        except SystemError as error:  # the memo above missed, or numba had run before it was there
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
        raise cause

    def enable_caching(self) -> None:
        self._cache = _Cache(self.py_func)

    def compile(self, signature: Any) -> Any:
        """Loads or compiles the code, in turn with other processes. Numba calls it for each callee, too."""
        if signature in self.overloads:
            return self.get_overload(signature)
        # A signal handler's exception would be lost in LLVM's calls back into Python, or leave its lock held.
        with signals.held(), global_compiler_lock, contextlib.ExitStack() as stack:
            if isinstance(self._cache, _Cache) and self._cache.read(signature) is None:
                path = self._cache.path(signature)
                with signals.allowed():
                    stack.enter_context(locked(f"{path}.lock", _LOCK_SECONDS))
            with event.install_listener("numba:run_pass", _Heartbeat()):
                return super().compile(signature)


def _as_kernel(function: F, *, counts_references: bool) -> F:
    options: dict[str, Any] = {"nogil": True, "no_cfunc_wrapper": True, "_nrt": counts_references}
    compiled = numba.njit(function, **options)
    if isinstance(compiled, CPUDispatcher):  # not under NUMBA_DISABLE_JIT
        compiled.__class__ = _Kernel
        source = Path(function.__code__.co_filename)
        if source.is_relative_to(_PACKAGE) and source.is_file():  # the key covers no other source
            compiled.enable_caching()
    return cast(F, compiled)


def kernel(function: F) -> F:
    """Returns the function compiled, cached on disk and free of the GIL. Kernels check no bounds.

    Never `parallel`: its thread pool does not survive a fork.
    """
    return _as_kernel(function, counts_references=True)


def lean_kernel(function: F) -> F:
    """Returns a kernel that makes and returns no array, and so spares each slice a reference count."""
    return _as_kernel(function, counts_references=False)
