import signal

import pytest

from streampack.base import signals


def test_a_handler_runs_only_where_it_is_allowed_and_is_put_back():
    seen = []
    previous = signal.signal(signal.SIGUSR1, handler := lambda *_: seen.append("handled"))
    try:
        with signals.held():
            signal.raise_signal(signal.SIGUSR1)
            seen.append("held")
            with signals.allowed():
                signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR1)
            seen.append("held")
        assert seen == ["held", "handled", "handled", "held", "handled"]
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_an_interrupt_comes_out_at_the_end():
    steps = []
    with pytest.raises(KeyboardInterrupt), signals.held():
        signal.raise_signal(signal.SIGINT)
        steps.append("finished")
    assert steps == ["finished"]
