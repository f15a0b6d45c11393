"""Shared memory that has no name, so that nothing is left behind however a process ends."""

import mmap
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable
from multiprocessing import reduction
from typing import Any

from streampack.errors import ConfigError


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # unlike /dev/shm, not limited to 64 MB in a container
        return os.memfd_create("streampack")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _inherit(handle: Any) -> "SharedBuffer":
    return SharedBuffer(handle.detach())


class SharedBuffer:
    """A growing buffer that child processes share, whether they are forked or spawned."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _anonymous_file() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor).atexit = False  # a loop left open still needs it
        self._view = memoryview(b"")

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (reduction.DupFd(self.descriptor),)

    def view(self, size: int) -> memoryview:
        """Returns the first `size` bytes. The buffer grows if it has fewer."""
        if len(self._view) < size:
            capacity = os.fstat(self.descriptor).st_size
            if capacity < size:
                os.ftruncate(self.descriptor, capacity := size + size // 4)
            self._view = memoryview(mmap.mmap(self.descriptor, capacity))
        return self._view[:size]

    def write(self, buffers: Iterable[Any]) -> int:
        """Store the buffers back to back, and return their size."""
        buffers = [buffer for buffer in buffers if len(buffer)]
        view, at = self.view(sum(map(len, buffers))), 0
        for buffer in buffers:
            view[at : at + len(buffer)] = buffer
            at += len(buffer)
        return at


class SharedPickle:
    """A value that reaches a spawned process through shared memory.

    Sent through the start-up pipe, a large one would block the trainer for ever if the process died first.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._sent: list[SharedBuffer] = []

    def __reduce__(self) -> tuple[Any, ...]:
        self._sent.append(buffer := SharedBuffer())
        try:
            data = reduction.ForkingPickler.dumps(self.value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"Workers are not forked here, so the transform must be picklable ({error}). Define it at "
                "the top of a module, or set loader.multiprocessing_context to fork."
            ) from error
        return _unpickle, (buffer, buffer.write([data]))


def _unpickle(buffer: SharedBuffer, size: int) -> SharedPickle:
    shared = SharedPickle(reduction.ForkingPickler.loads(buffer.view(size)))  # from our own parent
    os.ftruncate(buffer.descriptor, 0)
    return shared
