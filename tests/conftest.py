import multiprocessing
import os
import signal
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("STREAMPACK_TOKEN", None)
# Tests hand closures to workers, which Python 3.14 would try to pickle.
multiprocessing.set_start_method("fork", force=True)
# A shell's background job ignores Ctrl-C, and would pass that on to the processes that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.records.fixtures", "tests.service.fixtures", "tests.tokenizers"]


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    os.environ["STREAMPACK_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(os, "environ", os.environ)  # a parallel `Dataset.map` leaves a plain dict there
    monkeypatch.setenv("STREAMPACK_CACHE", str(folder))
    return folder
