import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import tarfile

import numpy as np
import pytest
import torch
import webdataset

from streampack import PackedLoader, ShardWriter
from streampack.errors import InputError, ShardError, StorageError
from streampack.formats.tar.encode import TokenMembers
from streampack.formats.tar.indexer import index_shard
from streampack.storage.files import Storage
from tests.support import assert_delivers, keys_of, make_config, make_samples, random_lengths, write_dataset

SAMPLES = make_samples(random_lengths(300))
BY_KEY = {sample["__key__"]: sample for sample in SAMPLES}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_stock_webdataset_reads_every_kind_of_field(tmp_path):
    key = "folder.v1/" + "k" * 150
    sample = {
        "input_ids": [1, 2, 3],
        "labels": [-100, 2, 3],
        "value": [0.5, 1.5, 2.5],
        "reward": 2,
        "txt": b"hi",
    }
    write_dataset(tmp_path, [[{"__key__": key, **sample}]])
    (read,) = webdataset.WebDataset(str(tmp_path / "shard-000000.tar"), shardshuffle=False).decode()
    assert (read["__key__"], read["json"], read["txt"]) == (key, {"reward": 2}, "hi")
    arrays = [read[f"{name}.npy"].tolist() for name in ("input_ids", "loss_mask", "value")]
    assert arrays == [[1, 2, 3], [0, 1, 1], [0.5, 1.5, 2.5]]


@pytest.mark.parametrize(("vocab_size", "dtype"), [(256, "u1"), (257, "u2"), (65_536, "u2"), (65_537, "i4")])
def test_ids_take_the_narrowest_type_and_come_back_whole(tmp_path, vocab_size, dtype):
    sample = {"__key__": "a", "input_ids": [0, vocab_size - 1]}
    write_dataset(tmp_path, [[sample]], vocab_size=vocab_size)
    (read,) = webdataset.WebDataset(str(tmp_path / "shard-000000.tar"), shardshuffle=False).decode()
    assert read["input_ids.npy"].dtype == dtype
    assert_delivers(PackedLoader(make_config(tmp_path)), {"a": sample})


def test_a_small_member_costs_one_kibibyte_and_a_tensor_row_only_itself(tmp_path):
    rows = torch.ones(1000, 1000, dtype=torch.int64)
    write_dataset(tmp_path, [[{"input_ids": row[:10]} for row in rows]])
    assert (tmp_path / "shard-000000.tar").stat().st_size == 1001 * 1024


@pytest.mark.parametrize("compress", [None, "zstd"])
def test_writing_twice_and_indexing_again_give_the_same_bytes(tmp_path, compress):
    one, other = (write_dataset(tmp_path / name, [SAMPLES], compress=compress) for name in "ab")
    assert contents(one) == contents(other)
    (index,) = one.glob("*.index")
    assert index_shard(str(index.with_suffix("")), Storage(), {}) == index.read_bytes()
    assert_delivers(PackedLoader(make_config(one)), BY_KEY)


def test_the_zstd_program_unpacks_our_shards(tmp_path):
    if not shutil.which("zstd"):
        pytest.skip("the zstd program is not installed")
    plain, packed = (
        write_dataset(tmp_path / "a", [SAMPLES]),
        write_dataset(tmp_path / "b", [SAMPLES], compress="zstd"),
    )
    unpacked = subprocess.run(
        ["zstd", "-dc", packed / "shard-000000.tar.zst"], check=True, capture_output=True
    )
    assert unpacked.stdout == (plain / "shard-000000.tar").read_bytes()
    loaders = [PackedLoader(make_config([{"name": "web", "path": str(each)}])) for each in (plain, packed)]
    assert loaders[0].state_dict() == loaders[1].state_dict()


def test_the_size_limit_counts_headers_and_no_shard_is_empty(tmp_path):
    write_dataset(tmp_path, [SAMPLES[:8], []], max_shard_bytes=4 * 2048 + 1024)
    shards = sorted(tmp_path.glob("*.tar"))
    assert [path.stat().st_size for path in shards] == [9216, 9216]
    with tarfile.open(shards[0]) as archive:
        assert not any(member.pax_headers for member in archive)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"__key__": "doc.v2"}, "no dot"),
        ({"__key__": "__meta__/a"}, "cut its key"),
        ({"__key__": "../a"}, "cut its key"),
        ({"__key__": "good"}, "earlier sample has this key"),
        ({"input_ids": []}, "empty"),
        ({"input_ids": [1, -1]}, "token 1 has id -1"),
        ({"input_ids": np.array([1, 300], np.uint64)}, "token 1 has id 300"),
        ({"input_ids": [1.5, 2]}, "not integers"),
        ({"input_ids": [[1], [2, 3]]}, "flat list"),
        ({"loss_mask": np.array([1])}, "1 values for 2 tokens"),
        ({"loss_mask": np.array([0, 2])}, "other than 0 and 1"),
        ({"labels": [2, -100]}, "unshifted"),
        ({"position_ids": [0, 0]}, "another name"),
        ({"value": [1.0]}, r'per_sample=\["value"\]'),
        ({"value": [[1.0], [2.0]]}, "one type throughout"),
        ({"a/b": b"x"}, "becomes a file name"),
        ({"when": object()}, "cannot be stored"),
    ],
)
def test_a_bad_sample_is_refused_and_the_others_are_kept(tmp_path, sample, message):
    good = {"input_ids": [1, 2], "value": [0.5, 0.5]}
    with ShardWriter(tmp_path, vocab_size=256) as writer:
        writer.write({"__key__": "good", **good})
        with pytest.raises(InputError, match=message):
            writer.write(good | sample)
        writer.write({"__key__": "last", **good})
    assert sorted(keys_of(PackedLoader(make_config(tmp_path)))) == ["good", "last"]


def in_child(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*manifest does not list")
@pytest.mark.parametrize("existing", [False, True])
def test_a_writer_killed_at_any_rename_leaves_the_old_dataset_or_the_new_or_none(tmp_path, existing):
    old, new = SAMPLES[:4], SAMPLES[4:10]
    outcomes = set()
    for fatal in range(1, 100):
        folder = tmp_path / str(fatal)
        if existing:
            write_dataset(folder, [old[:2], old[2:]])

        def write(folder=folder, fatal=fatal):
            calls, replace = iter(range(1, 1000)), os.replace

            def replace_then_die(*names):
                replace(*names)
                if next(calls) == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)

            os.replace = replace_then_die
            write_dataset(folder, [new[:3], new[3:]], overwrite=True)

        code = in_child(write)
        try:
            outcomes.add(tuple(sorted(keys_of(PackedLoader(make_config(folder))))))
        except ShardError:
            outcomes.add(())
            with pytest.raises(ShardError):
                PackedLoader(make_config(folder / "*.tar"))
        write_dataset(folder, [new], overwrite=True)
        assert len(contents(folder)) == 3
        if code == 0:
            break
    assert outcomes == {tuple(s["__key__"] for s in samples) for samples in (old if existing else [], new)}


def test_a_full_disk_is_an_error_and_harms_nothing(tmp_path):
    before = contents(write_dataset(tmp_path, [SAMPLES[:4]]))

    def write():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        writer = ShardWriter(tmp_path, overwrite=True)
        with pytest.raises(StorageError, match="Free some space"):
            for sample in make_samples([9] * 2000):
                writer.write(sample)
        with pytest.raises(StorageError, match="has failed to write"):
            writer.close()

    assert in_child(write) == 0
    assert contents(tmp_path) == before


def test_a_folder_in_use_is_refused(tmp_path):
    write_dataset(tmp_path / "ours", [SAMPLES[:2]])
    with pytest.raises(InputError, match="already holds a dataset"):
        ShardWriter(tmp_path / "ours")
    (tmp_path / "ours/manifest.json").unlink()
    with pytest.raises(InputError, match="already holds shards"):
        ShardWriter(tmp_path / "ours", overwrite=True)

    def intrude():
        with pytest.raises(StorageError, match="Another writer"):
            ShardWriter(tmp_path / "busy")

    with ShardWriter(tmp_path / "busy") as writer:
        intrude()
        assert in_child(intrude) == 0
        writer.write(SAMPLES[0])
    assert keys_of(PackedLoader(make_config(tmp_path / "busy"))) == ["s0"]


def test_a_writer_that_is_still_dying_is_waited_for(tmp_path, monkeypatch):
    def write_forever():
        with ShardWriter(tmp_path):
            started.set()
            signal.pause()

    started, dying = multiprocessing.Event(), multiprocessing.Process(target=write_forever)
    dying.start()
    try:
        assert started.wait(60)
        monkeypatch.setattr("streampack.base.waiting.beat", lambda: (dying.kill(), dying.join()))
        with ShardWriter(tmp_path) as writer:
            writer.write(SAMPLES[0])
        assert dying.exitcode == -signal.SIGKILL
    finally:
        dying.kill()
    assert keys_of(PackedLoader(make_config(tmp_path))) == ["s0"]


@pytest.mark.parametrize("vocab_size", [None, 250, 1000])
def test_the_compiled_writer_and_the_general_one_give_the_same_bytes(vocab_size):
    members = TokenMembers(vocab_size)
    for length, key in zip(
        [1, 9, 10, 384, 385, 12_345], ["a", "é/b", "k" * 13, "k" * 14, "k" * 15, "k" * 86], strict=True
    ):
        (sample,) = make_samples([length])
        for dtype, mask in ((np.int64, sample["loss_mask"]), (np.uint8, None)):
            arguments = key.encode(), sample["input_ids"].astype(dtype), mask
            assert members.encode(*arguments) == members.encode_checked(*arguments)
