"""What makes a process safe as a worker, whichever way it was started."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

from streampack.base import signals
from streampack.errors import ConfigError
from streampack.loader.shared_buffer import SharedBuffer

_WATCH_SECONDS = 0.5


def spare_inherited_objects() -> None:
    """A fork must not collect its parent's garbage: freeing a pinned tensor would call CUDA, and abort."""
    gc.freeze()


def become_worker(trainer: int, collects: bool, _number: int) -> None:
    spare_inherited_objects()
    if collects:
        gc.enable()
    signals.forget()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to all, and the trainer answers it
    threading.Thread(target=_end_with, args=(trainer,), name="streampack-watch", daemon=True).start()


def _end_with(trainer: int) -> None:
    """Torch watches only the parent, which may be a fork server, and only between tasks."""
    starter, parent = multiprocessing.parent_process(), os.getppid()
    assert starter
    # Other forks of the trainer keep open the pipe that `is_alive` goes by, so there are two more signs.
    while starter.is_alive() and os.getppid() == parent and _exists(trainer):
        starter.join(_WATCH_SECONDS)
    os._exit(1)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


class Luggage:
    """A value that reaches a spawned process through shared memory.

    Sent through the start-up pipe, a large one would block the trainer for ever if the process died first.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._sent: list[SharedBuffer] = []

    def __reduce__(self) -> tuple[Any, ...]:
        self._sent.append(buffer := SharedBuffer())
        try:
            data = ForkingPickler.dumps(self.value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"Workers are not forked here, so the transform must be picklable ({error}). Define it at "
                "the top of a module, or set loader.multiprocessing_context to fork."
            ) from error
        return _unpack, (buffer, buffer.write([data]))


def _unpack(buffer: SharedBuffer, size: int) -> Luggage:
    luggage = Luggage(ForkingPickler.loads(buffer.view(size)))  # from our own parent
    os.ftruncate(buffer.descriptor, 0)
    return luggage
