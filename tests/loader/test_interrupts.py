"""Wherever Ctrl-C cuts a loop short, the next loop goes on with the batch that is due."""

import contextlib
import itertools
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

import streampack
from streampack import PackedLoader
from tests.catalog.raw_text import documents, put
from tests.plan.support import shrink_chunks
from tests.support import endlessly, make_config, random_lengths, snapshot, write_lengths

PACKAGE, STEPS = str(Path(streampack.__file__).parent), 14
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def run(config, interrupt_at=None):
    """The batches, the state after them, and how often each place was passed at which a handler can run.

    `interrupt_at` is such a place, and which of the times that it is passed.
    """
    passed, received = Counter(), []

    def watch(frame, event, _):
        frame = frame.f_back if event == "call" else frame
        if event in ("call", "c_return") and frame and frame.f_code.co_filename.startswith(PACKAGE):
            place = frame.f_code.co_filename.removeprefix(PACKAGE), frame.f_lineno, frame.f_lasti
            passed[place] += 1
            if (place, passed[place]) == interrupt_at:
                signal.raise_signal(signal.SIGINT)

    with PackedLoader(config, rank=1, world_size=2) as loader:
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(watch)
            try:
                received.extend(itertools.islice(endlessly(loader), STEPS))
            finally:
                sys.setprofile(None)
        received.extend(itertools.islice(endlessly(loader), STEPS - len(received)))
        return list(map(snapshot, received)), loader.state_dict(), passed


def config_of(kind, folder, monkeypatch):
    """A few tasks an epoch, and more steps than one epoch has."""
    monkeypatch.setattr("streampack.loader.feed.schedule._TASK_SLOTS", 256)
    write_lengths(folder / "a", random_lengths(40, 90), 15)
    write_lengths(folder / "b", random_lengths(30, seed=1), 20, compress="zstd")
    sources = [{"name": name, "path": str(folder / name), "weight": 1} for name in "ab"]
    sections = {"packing": {"overlong": "split"}, "loader": {"batch_size": 2}}
    if kind == "chunks":
        shrink_chunks(monkeypatch)
        sections["data"] = {"holdout": 0.1}
    if kind == "lazy":
        put(folder / "raw/a.jsonl", documents("a", 60, 20))
        sources.append(
            {"path": str(folder / "raw"), "weight": 1, "prepare": {"tokenizer": "bytes", "lazy": True}}
        )
        sections["loader"]["endless"] = True
    return make_config(sources, **sections)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("segments", ("/plan/blending.py", "/plan/stream.py")),
        *(pytest.param(kind, "/", marks=pytest.mark.long) for kind in ("segments", "chunks", "lazy")),
    ],
)
@pytest.mark.timeout(900)
def test_an_interrupt_at_any_call_loses_and_repeats_nothing(tmp_path, monkeypatch, kind, files):
    config = config_of(kind, tmp_path, monkeypatch)
    run(config)  # which loads the kernels and fills the cache
    *expected, passed = run(config)
    places = [place for place in passed if place[0].startswith(files)]
    assert len(places) > 100
    faults = []
    for trial in sorted({(place, time) for place in places for time in (1, passed[place])}):
        try:
            if list(run(config, trial)[:2]) != expected:
                faults.append((trial, "other batches"))
        except Exception as error:
            faults.append((trial, repr(error)[:200]))
    assert not faults, "\n".join(map(str, faults))
