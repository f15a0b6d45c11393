"""Outages are waited out, wrong addresses are not, and neither is blamed on the data."""

import email.utils
import os
import socket
import subprocess
import sys
import threading
import time

import pytest

from streampack import PackedLoader
from streampack.errors import ShardError, StorageError
from streampack.storage import retry
from streampack.storage.files import Storage
from tests.formats.tar.tars import flip_token
from tests.servers import FileServer
from tests.support import assert_delivers, keys_of, make_config, write_lengths

pytest.importorskip("aiohttp")


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries pass at once, but count on the clock that patience goes by."""
    taken, clock = [], time.monotonic
    monkeypatch.setattr(retry, "pause", taken.append)
    monkeypatch.setattr(retry, "clock", lambda: clock() + sum(taken))
    return taken


@pytest.fixture
def server(tmp_path):
    write_lengths(tmp_path, [5] * 20, 20)
    with FileServer(tmp_path) as running:
        running.spoils_all = True
        yield running


def read_manifest(server, **settings):
    return Storage(**settings).read(f"{server.url}/manifest.json")


@pytest.mark.parametrize("status", [429, 503])
def test_throttling_is_borne_for_five_minutes_from_the_first_request(server, pauses, caplog, status):
    server.faults = [status] * 20
    assert len(keys_of(PackedLoader(make_config(server.url)))) == 20
    assert sum(pauses) > 100 and len(set(pauses)) == 20 and pauses[:5] == sorted(pauses[:5])
    assert f"HTTP status {status}). Trying again" in caplog.text and len(caplog.records) < 12
    server.faults, pauses[:] = [status] * 1000, []
    with pytest.raises(StorageError, match=f"tries.*{status}"):
        read_manifest(server)
    assert 280 < sum(pauses) <= 300


@pytest.mark.parametrize("is_date", [False, True])
def test_retry_after_is_obeyed(server, pauses, is_date):
    server.faults = [(429, email.utils.formatdate(time.time() + 100, usegmt=True) if is_date else "100")]
    assert read_manifest(server)
    assert len(pauses) == 1 and 80 < pauses[0] <= 105


@pytest.mark.parametrize("retries", [0, 2, 70])
def test_explicit_retries_are_a_count(server, pauses, retries):
    server.faults = [503] * 100
    with pytest.raises(StorageError):
        read_manifest(server, retries=retries)
    assert len(server.asked) == retries + 1


def test_only_an_address_that_has_answered_is_waited_for(tmp_path, pauses):
    write_lengths(tmp_path, [5])
    with FileServer(tmp_path) as server:
        storage = Storage()
        storage.read(f"{server.url}/manifest.json")
        server.faults, server.spoils_all = ["reset"] * 1000, True
        with pytest.raises(StorageError):
            storage.read(f"{server.url}/manifest.json")
    assert sum(pauses) > 280
    pauses.clear()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(StorageError, match="after 5 tries"):
            PackedLoader(make_config(f"http://127.0.0.1:{unused.getsockname()[1]}/data"))
    assert sum(pauses) < 3


def test_a_request_that_the_server_will_never_take_is_not_waited_for(server, pauses):
    storage = Storage()
    storage.read(f"{server.url}/manifest.json")
    server.faults = [405] * 100
    with pytest.raises(StorageError, match="after 5 tries"):
        storage.read(f"{server.url}/manifest.json")


@pytest.mark.parametrize("ranges", [True, False])
def test_short_answers_that_last_are_a_fault_of_storage_even_under_skip(tmp_path, pauses, ranges):
    write_lengths(tmp_path, [5] * 20, 20)
    with FileServer(tmp_path, ranges) as server:
        server.faults = ["short" if ranges else "drop"] * 1000
        with pytest.raises(StorageError, match="ShortAnswer"):
            keys_of(PackedLoader(make_config(server.url, loader={"on_error": "skip"})))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_file_without_checksums_is_not_cut_where_its_connection_ends(tmp_path, ranges):
    (tmp_path / "a.jsonl").write_bytes(data := b"{}\n" * 1000)
    with FileServer(tmp_path, ranges) as server:
        server.faults = ["short"]
        with Storage().open(f"{server.url}/a.jsonl") as stream:
            assert stream.read() == data


def test_a_failing_disk_is_no_damage(tmp_path, monkeypatch):
    write_lengths(tmp_path, [5] * 20, 20)
    loader = PackedLoader(make_config(tmp_path, loader={"on_error": "skip"}))
    loader.peek()
    real_open = os.open  # a folder's descriptor fails every read, in compiled code too
    monkeypatch.setattr(os, "open", lambda path, *rest: real_open(os.path.dirname(path), *rest))
    with pytest.raises(StorageError, match=r"Cannot read .*shard-000000"):
        keys_of(loader)


@pytest.mark.slow
def test_lasting_damage_is_fetched_only_a_few_times(tmp_path, monkeypatch):
    monkeypatch.setattr("streampack.loader.feed.schedule._TASK_SLOTS", 64)
    samples = write_lengths(tmp_path, [30] * 40, 40)
    for key in ("s1", "s10", "s20", "s30"):
        flip_token(tmp_path / "shard-000000.tar", key)
        del samples[key]
    with FileServer(tmp_path) as server:
        with pytest.warns(UserWarning, match="fails its checksum"):
            assert_delivers(PackedLoader(make_config(server.url, loader={"on_error": "skip"})), samples)
        assert sum(name.endswith(".tar") for name, _ in server.served) <= 6
        with pytest.raises(ShardError, match="fails its checksum"):
            keys_of(PackedLoader(make_config(server.url)))


@pytest.mark.slow
def test_a_silent_s3_server_is_asked_once_for_each_try():
    pytest.importorskip("s3fs")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = {"endpoint_url": f"http://127.0.0.1:{silent.getsockname()[1]}", "key": "a", "secret": "b"}
        with pytest.raises(StorageError):
            Storage(options, timeout=1, retries=0).read_range("s3://bucket/a.tar", 0, 10)
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


@pytest.mark.slow
def test_a_process_can_end_in_the_middle_of_an_outage(tmp_path):
    write_lengths(tmp_path, [5] * 40, 5)
    with FileServer(tmp_path) as server:
        server.faults = [503] * 100_000
        script = f"import streampack; list(streampack.PackedLoader({make_config(server.url)}))"
        with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
            watchdog = threading.Timer(120, process.kill)
            watchdog.start()
            assert any("Trying again" in line for line in process.stderr)
            process.send_signal(2)
            assert process.stderr.read().rstrip().endswith("KeyboardInterrupt")
            assert process.wait() == -2
            watchdog.cancel()
