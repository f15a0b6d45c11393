"""Shards of small zstd frames give what plain ones give, for about the same bytes."""

import logging

import numpy as np
import pytest
import zstandard

from streampack import PackedLoader
from streampack.formats.tar import frames
from streampack.formats.tar.indexer import index_shard
from streampack.loader.feed import fetch_policy
from streampack.storage.files import Storage
from tests.plan.support import shrink_chunks
from tests.servers import FileServer
from tests.support import LARGE_FRAMES, make_config, make_samples, run_epoch, write_dataset, write_lengths

LENGTHS = [3, 5, 700, 9, 40_000, 2, 2, 2, 2, 5000, 1, 3000]


def split_loader(source, width=1000, **place):
    config = make_config([{"name": "a", "path": str(source)}], width, packing={"overlong": "split"})
    return PackedLoader(config, **place)


def test_short_samples_share_a_frame_and_a_long_one_has_several():
    sizes = np.array([1, 1, 2, 1, 5, 15, 1, 30, 3]) * 1024
    ends = frames.frame_ends((512 + sizes.cumsum()).tolist(), 512)
    assert (np.diff([512, *ends]) / 1024).tolist() == [4, 1, 5, 15, 1, 8, 8, 14, 3]


@pytest.mark.parametrize("in_one_call", [True, False])
@pytest.mark.parametrize("field", [{}, {"score": 0.5}], ids=["tokens alone", "a further field"])
def test_the_batches_are_those_of_plain_shards(tmp_path, monkeypatch, field, in_one_call):
    if not in_one_call:  # as where zstandard was built against the system's library
        monkeypatch.setattr(zstandard, "backend_features", set())
    samples = [each | field for each in make_samples(LENGTHS * 3)]
    for sample in samples[::5]:
        del sample["loss_mask"]
    plain = write_dataset(tmp_path / "plain", [samples[:20], samples[20:]])
    packed = write_dataset(tmp_path / "zstd", [samples[:20], samples[20:]], compress="zstd")
    assert run_epoch(split_loader(packed)) == run_epoch(split_loader(plain))


def test_a_large_source_is_read_in_the_chunks_of_a_plain_one(tmp_path, monkeypatch):
    shrink_chunks(monkeypatch)
    runs = []
    for compress in (None, "zstd", LARGE_FRAMES):
        write_lengths(tmp_path / str(compress), [20] * 300, 100, compress=compress)
        runs.append(run_epoch(split_loader(tmp_path / str(compress), 64, rank=1, world_size=4)))
    assert runs[0] == runs[1] != runs[2]


def test_indexing_finds_the_writers_frames(tmp_path):
    shard = write_dataset(tmp_path, [make_samples(LENGTHS)], compress="zstd") / "shard-000000.tar.zst"
    assert index_shard(str(shard), Storage(), {}) == shard.with_suffix(".zst.index").read_bytes()


def test_a_cut_costs_its_own_frames_however_long_its_sample_is(tmp_path, monkeypatch):
    write_dataset(tmp_path, [make_samples([2_000_000])], compress="zstd")
    sizes, unpack = [], frames.unpack
    monkeypatch.setattr(frames, "unpack", lambda spans: sizes.append(len((done := unpack(spans))[0])) or done)
    assert sum(batch.num_tokens for batch in split_loader(tmp_path, 16_000)) >= 2_000_000
    assert 5 * 2_000_000 < sum(sizes) < 7 * 2_000_000  # a token has 4 bytes, and its mask 1


@pytest.mark.parametrize(
    ("compress", "ranks", "is_told"), [(LARGE_FRAMES, 8, True), (LARGE_FRAMES, 2, False), ("zstd", 8, False)]
)
def test_many_nodes_are_told_to_convert_solid_shards(tmp_path, monkeypatch, caplog, compress, ranks, is_told):
    monkeypatch.setattr(fetch_policy, "_SMALL_SOURCE_BYTES", 100)
    write_lengths(tmp_path, [20] * 300, 100, compress=compress)
    with FileServer(tmp_path) as server, caplog.at_level(logging.WARNING):
        run_epoch(split_loader(server.url, 64, rank=0, world_size=ranks))
    assert caplog.text.count("write --compress zstd") == is_told
