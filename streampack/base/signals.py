"""Holding back Python's signal handlers, such as Ctrl-C's, over code that an exception must not cut short."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = sorted(signal.valid_signals())
_handlers: dict[int, Any] = {}  # the real ones, while they are held back
_pending: list[int] = []
_is_holding = False


def _receive(number: int, frame: Any) -> None:
    if _is_holding:
        _pending.append(number)
    else:
        _handlers[number](number, frame)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def deliver() -> None:
    """Run the handlers of the signals that have been held back."""
    while _pending and _is_main():
        number = _pending.pop(0)
        _handlers[number](number, None)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Handlers run when this ends. Keep it short, or call `deliver` where it is safe."""
    global _is_holding
    if _is_holding or not _is_main():
        yield
        return
    replaced = []
    try:
        _is_holding = True
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                if handler is not _receive:  # an earlier exception may have left it in place
                    _handlers[number] = handler
                replaced.append(number)
                signal.signal(number, _receive)
        yield
    finally:
        _is_holding = False
        for number in replaced:
            if signal.getsignal(number) is _receive:
                signal.signal(number, _handlers[number])
        deliver()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Within `held`, a stretch that may be long and is safe to interrupt."""
    global _is_holding
    if not (_is_holding and _is_main()):
        yield
        return
    try:
        _is_holding = False
        deliver()
        yield
    finally:
        _is_holding = True


def forget() -> None:
    """For a process that was forked within `held`, and so will never leave it."""
    global _is_holding
    _is_holding = False
    _pending.clear()
