"""Shards that are read in turn are opened, decompressed and downloaded about once, in bounded memory."""

import os
import weakref
from collections import Counter

import pytest

from streampack import PackedLoader
from streampack.base.lru import Lru
from streampack.formats.tar import reader
from streampack.formats.tar.index import ShardIndex
from streampack.loader.feed.fetch import ShardFetcher
from tests.servers import FileServer
from tests.support import LARGE_FRAMES, assert_delivers, keys_of, make_config, write_lengths

SHARDS, PER_SHARD = 200, 8
FRAME_BYTES = PER_SHARD * 2048


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A folder with plain and compressed shards of the same samples, and those samples."""
    root = tmp_path_factory.mktemp("many")
    write_lengths(root / "zstd", [8] * SHARDS * PER_SHARD, PER_SHARD, compress=LARGE_FRAMES)
    return root, write_lengths(root / "plain", [8] * SHARDS * PER_SHARD, PER_SHARD)


@pytest.fixture
def in_turn(monkeypatch):
    """Makes loaders whose tasks take a sample of each shard, or of so many."""

    def make(source, per_task=SHARDS, **sections):
        monkeypatch.setattr("streampack.loader.feed.schedule._TASK_SLOTS", 1)
        data = {"open_shards": SHARDS, "shuffle": False}
        return PackedLoader(make_config(source, 8, data=data, loader={"batch_size": per_task}, **sections))

    return make


def count_calls(monkeypatch, method):
    """How often a method of the reader is called for each shard."""
    calls, original = [], getattr(reader.ShardReader, method)

    def counted(self, shard, *arguments):
        calls.append(shard.url)
        return original(self, shard, *arguments)

    monkeypatch.setattr(reader.ShardReader, method, counted)
    return calls


def test_a_cache_at_its_ceiling_keeps_most_of_what_is_visited_in_turn():
    cache, hits = Lru(2, grace=2, ceiling=8), []
    for _ in range(4):
        cache.next_round()
        hits.append(sum(cache.get(key) is not None or not cache.put(key, True) for key in range(10)))
        assert sum(key in cache for key in range(10)) == 8
    assert hits[0] == 0 and min(hits[1:]) >= 7
    cache.next_round(), cache.next_round(), cache.put("new", True)
    assert sum(key in cache for key in range(10)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("allowed", "kept"), [(256, 96), (1 << 16, SHARDS)])
def test_open_files_are_bounded_and_do_not_thrash(data, in_turn, monkeypatch, allowed, kept):
    monkeypatch.setattr(reader.resource, "getrlimit", lambda _: (allowed, allowed))
    loader, counts, release = in_turn(data[0] / "plain"), [], reader.ShardReader.release
    before = len(os.listdir("/dev/fd"))

    def count_and_release(self):
        counts.append(len(os.listdir("/dev/fd")) - before)
        release(self)

    monkeypatch.setattr(reader.ShardReader, "release", count_and_release)
    opened = count_calls(monkeypatch, "_open_local")
    assert_delivers(loader, data[1])
    assert kept // 2 < max(counts) <= kept + 24 and len(os.listdir("/dev/fd")) <= before
    assert len(opened) <= SHARDS + (PER_SHARD - 1) * (SHARDS - kept) * 1.05


def test_each_frame_is_decompressed_once_while_memory_holds_those_in_use(
    data, in_turn, monkeypatch, cache_dir
):
    monkeypatch.setattr(reader, "_FRAME_BYTES", FRAME_BYTES)
    decompressed = count_calls(monkeypatch, "_decompress")
    assert_delivers(in_turn(data[0] / "zstd"), data[1])
    assert len(decompressed) == SHARDS and not list(cache_dir.glob("blocks/*"))


@pytest.mark.parametrize("has_cache", [True, False])
def test_frames_beyond_the_ceiling_go_to_the_disk_cache_if_there_is_one(
    data, in_turn, monkeypatch, cache_dir, has_cache
):
    monkeypatch.setattr(reader, "_FRAME_BYTES", FRAME_BYTES)
    monkeypatch.setattr(reader, "_FRAME_CEILING", 50 * FRAME_BYTES)
    if not has_cache:
        (cache_dir / "blocks").touch()
    frames, decompress = [], reader.ShardReader._decompress

    def watched(self, shard, *arguments):
        frame = decompress(self, shard, *arguments)
        frames.append((shard.url, weakref.ref(frame)))
        return frame

    monkeypatch.setattr(reader.ShardReader, "_decompress", watched)
    held, fetch = [], ShardFetcher.fetch

    def fetch_and_count(self, task):
        batches = fetch(self, task)
        held.append(sum(frame() is not None for _, frame in list(frames)))
        return batches

    monkeypatch.setattr(ShardFetcher, "fetch", fetch_and_count)
    assert_delivers(in_turn(data[0] / "zstd"), data[1])
    assert max(held) <= 50 + 4  # threads have some in hand
    times = Counter(url for url, _ in frames)
    assert (max(times.values()) <= 3) == has_cache


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "zstd"])
def test_each_remote_extent_is_downloaded_once(data, in_turn, monkeypatch, kind):
    decompressed = count_calls(monkeypatch, "_decompress")
    with FileServer(data[0] / kind) as server:
        assert sorted(keys_of(in_turn(server.url))) == sorted(data[1])
    shards = [name for name, _ in server.served if name.endswith((".tar", ".zst"))]
    assert len(shards) == len(set(shards)) == SHARDS
    assert len(decompressed) == (SHARDS if kind == "zstd" else 0)


def test_indexes_stay_in_memory_when_a_turn_takes_many_tasks(data, in_turn, monkeypatch):
    monkeypatch.setattr(reader, "_INDEX_BYTES", 1)
    loaded = []
    monkeypatch.setattr(reader, "ShardIndex", lambda file: loaded.append(file.digest) or ShardIndex(file))
    assert len(keys_of(in_turn(data[0] / "plain", 25))) == SHARDS * PER_SHARD
    assert SHARDS < len(loaded) <= 3 * SHARDS
