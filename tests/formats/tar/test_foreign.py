"""Shards that other programs wrote."""

import errno
import gzip
import json
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest
import webdataset
import yaml
import zstandard

from streampack import PackedLoader
from streampack.errors import ConfigError, ShardError, StorageError
from tests.formats.tar.tars import npy, token_members, write_tar
from tests.support import (
    assert_delivers,
    keys_of,
    make_config,
    make_samples,
    random_lengths,
    run_epoch,
    write_dataset,
)

SAMPLES = make_samples(random_lengths(12))
BY_KEY = {sample["__key__"]: sample for sample in SAMPLES}


def labels_of(sample):
    return np.where(sample["loss_mask"], sample["input_ids"], -100)


def test_shards_from_stock_webdataset_are_indexed_on_first_use(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "%03d.tar"), maxcount=5, verbose=0) as writer:
        for sample in SAMPLES:
            arrays = {f"{name}.npy": sample[name].astype(np.int64) for name in ("input_ids", "loss_mask")}
            writer.write({"__key__": sample["__key__"], **arrays})
    streams = []
    for source in (tmp_path, tmp_path / "*.tar", tmp_path / "{000..002}.tar", f"file://{tmp_path}/"):
        assert_delivers(PackedLoader(make_config(source)), BY_KEY)
        streams.append(run_epoch(PackedLoader(make_config(source))))
    assert all(stream == streams[0] for stream in streams)
    assert len(list(tmp_path.glob("*.tar.index"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4", ">u2"])
@pytest.mark.parametrize("mask_dtype", ["?", "i8", "f4"])
def test_arrays_of_any_integer_type(tmp_path, dtype, mask_dtype):
    samples = [
        s | {"input_ids": s["input_ids"].astype(dtype), "loss_mask": s["loss_mask"].astype(mask_dtype)}
        for s in SAMPLES
    ]
    write_tar(tmp_path / "a.tar", token_members(samples[:6] + SAMPLES[6:]))
    assert_delivers(PackedLoader(make_config(tmp_path)), BY_KEY)


def as_json(value, **options):
    return json.dumps(value, default=np.ndarray.tolist, **options).encode()


LAYOUTS = {
    "labels": (lambda s: {"input_ids.npy": npy(s["input_ids"]), "labels.npy": npy(labels_of(s), "i8")}, {}),
    "narrow labels": (
        lambda s: {"input_ids.npy": npy(s["input_ids"]), "labels.npy": npy(labels_of(s), "i2")},
        {},
    ),
    "batch of one": (
        lambda s: {"input_ids.npy": npy([s["input_ids"]]), "labels.npy": npy([labels_of(s)])},
        {},
    ),
    "padded": (
        lambda s: {
            "input_ids.npy": npy([0, *s["input_ids"], 0]),
            "labels.npy": npy([-100, *labels_of(s), 0]),
            "attention_mask.npy": npy([0] + [1] * len(s["input_ids"]) + [0]),
        },
        {},
    ),
    "trl": (lambda s: {"input_ids.npy": npy(s["input_ids"]), "assistant_masks.npy": npy(s["loss_mask"])}, {}),
    "json record": (lambda s: {"json": as_json({"input_ids": s["input_ids"], "labels": labels_of(s)})}, {}),
    "json files": (
        lambda s: {"input_ids.json": as_json(s["input_ids"]), "loss_mask.json": as_json(s["loss_mask"])},
        {},
    ),
    "other names": (
        lambda s: {"tokens.npy": npy(s["input_ids"]), "Mask.npy": npy(s["loss_mask"])},
        {"input_ids": "tokens.npy", "loss_mask": "mask"},
    ),
    "other keys": (
        lambda s: {"json": as_json({"ids": s["input_ids"], "train": s["loss_mask"]})},
        {"input_ids": "ids", "loss_mask": "train"},
    ),
    "keys in UTF-8": (
        lambda s: {"json": as_json({"ïds": s["input_ids"], "m": s["loss_mask"]}, ensure_ascii=False)},
        {"input_ids": "ïds", "loss_mask": "m"},
    ),
    "mask in json": (
        lambda s: {"input_ids.npy": npy(s["input_ids"]), "json": as_json({"train": s["loss_mask"]})},
        {"loss_mask": "train"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_and_masks_under_other_names_and_forms(tmp_path, layout):
    files, fields = LAYOUTS[layout]
    write_tar(
        tmp_path / "a.tar", [(f"./{s['__key__']}.{n}", data) for s in SAMPLES for n, data in files(s).items()]
    )
    batches = list(PackedLoader(make_config(tmp_path, data={"fields": fields})))
    assert_delivers(batches, BY_KEY)
    assert all(batch.global_loss_tokens == (batch.labels != -100).sum() for batch in batches)
    assert set(batches[0].samples().keys()) == {"input_ids", "labels", "position_ids"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"input_ids.npy": npy([1, -2])}, "outside 0"),
        ({"input_ids.npy": npy([1, 2**31], "u4")}, "outside 0"),
        ({"input_ids.npy": npy([1, 2], "f4")}, "not integers"),
        ({"input_ids.npy": npy([1, 2])[:-1]}, "7 bytes follow"),
        ({"input_ids.npy": npy([{}], object)}, "pickled"),
        ({"input_ids.npy": npy([1, 2]), "loss_mask.npy": npy([1])}, "1 values for 2 tokens"),
        ({"input_ids.npy": npy([1, 2]), "loss_mask.npy": npy([1, 256])}, "other than 0 and 1"),
        ({"input_ids.npy": npy([1, 2]), "labels.npy": npy([2, -100])}, "unshifted"),
    ],
)
def test_wrong_tokens_are_refused_with_shard_and_sample(tmp_path, files, message):
    write_tar(tmp_path / "a.tar", [(f"bad.{name}", data) for name, data in files.items()])
    with pytest.raises(ShardError, match=rf"a\.tar, sample 'bad'.*{message}"):
        PackedLoader(make_config(tmp_path))


def test_untokenized_shards_and_an_absent_named_mask_are_refused(tmp_path):
    write_tar(tmp_path / "a.tar", [("a.tokens.npy", npy([1, 2]))])
    with pytest.raises(ShardError, match=r"1 samples without token ids; its files end in tokens\.npy"):
        PackedLoader(make_config(tmp_path))
    with pytest.raises(ShardError, match="no 'mask', which the field map names"):
        PackedLoader(make_config(tmp_path, data={"fields": {"input_ids": "tokens", "loss_mask": "mask"}}))


def test_excluding_another_sample_does_not_hide_one_without_token_ids(tmp_path):
    members = [("a.input_ids.npy", npy([1, 2])), ("b.input_ids.npy", npy([3, 4])), ("c.txt", b"words")]
    write_tar(tmp_path / "0.tar", members)
    (tmp_path / ".nv-meta").mkdir()

    def without(key):
        split = {"split_parts": {"train": ["0.tar"]}, "exclude": [f"0.tar/{key}"]}
        (tmp_path / ".nv-meta/split.yaml").write_text(yaml.safe_dump(split))
        return sorted(keys_of(PackedLoader(make_config(tmp_path))))

    assert without("c") == ["a", "b"]
    with pytest.raises(ConfigError, match="1 samples without token ids that are not excluded"):
        without("b")


def test_a_mask_under_an_unknown_name_is_refused_until_it_is_named(tmp_path):
    write_tar(tmp_path / "a.tar", [("a.input_ids.npy", npy([1, 2, 3])), ("a.mask.npy", npy([0, 0, 1]))])
    with pytest.raises(ConfigError, match=r"every token would be trained.*loss_mask: mask\}"):
        PackedLoader(make_config(tmp_path)).peek()
    (batch,) = PackedLoader(make_config(tmp_path, 3, data={"fields": {"loss_mask": "mask"}}))
    assert batch.labels.tolist() == [[-100, -100, 3]]


def test_a_sample_with_no_tokens_still_arrives(tmp_path):
    write_tar(tmp_path / "a.tar", [("a.input_ids.npy", npy([])), ("b.input_ids.npy", npy([4, 5]))])
    (batch,) = PackedLoader(make_config(tmp_path))
    assert dict(
        zip(batch.keys, [row.tolist() for row in batch.samples()["input_ids"].unbind()], strict=True)
    ) == {"a": [], "b": [4, 5]}


@pytest.mark.parametrize("kind", ["gz", "bz2", "xz", "zstd", "zstd cut anywhere"])
def test_compression_is_found_by_content(tmp_path, kind):
    path = write_tar(tmp_path / "a.tar", token_members(SAMPLES), mode="w" if "zstd" in kind else f"w:{kind}")
    if "zstd" in kind:
        data, step = path.read_bytes(), 3000 if "cut" in kind else 1 << 30
        path.write_bytes(
            b"".join(zstandard.compress(data[at : at + step]) for at in range(0, len(data), step))
        )
    assert_delivers(PackedLoader(make_config(tmp_path)), BY_KEY)


def test_a_cut_gzip_shard_is_an_error(tmp_path):
    path = write_tar(tmp_path / "a.tgz", token_members(SAMPLES))
    path.write_bytes(gzip.compress(path.read_bytes())[:-4])
    with pytest.raises(ShardError, match=r"a\.tgz is damaged or cut"):
        PackedLoader(make_config(tmp_path))


def test_equal_names_in_other_folders_and_equal_keys_in_other_shards_stay_apart(tmp_path):
    for name, token in (("x", 7), ("y", 8)):
        write_tar(tmp_path / name / "0.tar", [("0.input_ids.npy", npy([token]))], mode="w:gz")
    for _ in range(2):
        (batch,) = PackedLoader(make_config(tmp_path))
        assert sorted(batch.input_ids[0, :2].tolist()) == [7, 8]


def test_a_shard_rewritten_after_indexing_is_stale_even_at_the_same_size(tmp_path):
    path = write_tar(tmp_path / "a.tar", token_members(SAMPLES[:2]))
    size = path.stat().st_size
    run_epoch(PackedLoader(make_config(tmp_path)))
    for samples in (SAMPLES[:3], SAMPLES[2:4]):
        assert write_tar(path, token_members(samples)).stat().st_size == size
        with pytest.raises(ShardError, match=r"a\.tar.*index is stale"):
            run_epoch(PackedLoader(make_config(tmp_path)))


@pytest.mark.parametrize("pattern", ["", "*.tar", "{a,b}.tar"])
def test_a_shard_that_has_gone_since_indexing_is_missed(tmp_path, pattern):
    for name, samples in (("a", SAMPLES[:6]), ("b", SAMPLES[6:])):
        write_tar(tmp_path / f"{name}.tar", token_members(samples))
    PackedLoader(make_config(tmp_path))
    (tmp_path / "b.tar").unlink()
    with pytest.raises(ShardError, match=r"b\.tar is missing"):
        run_epoch(PackedLoader(make_config(tmp_path / pattern)))


def _read_keys(folder):
    return keys_of(PackedLoader(make_config(folder)))


def test_many_processes_index_and_inflate_the_same_cold_shards(tmp_path, cache_dir):
    for number in range(6):
        write_tar(tmp_path / f"{number}.tgz", token_members(SAMPLES[2 * number :][:2]), mode="w:gz")
    with multiprocessing.get_context("fork").Pool(4) as pool:
        results = pool.map(_read_keys, [tmp_path] * 4)
    assert sorted(results[0]) == sorted(BY_KEY)
    assert results == [results[0]] * 4
    assert not [*tmp_path.glob(".*"), *cache_dir.rglob("*.draft")]


def test_an_energon_folder_gives_its_split_without_its_excludes(tmp_path):
    for number in range(4):
        write_tar(tmp_path / f"d/{number}.tar", token_members(SAMPLES[3 * number :][:3]))
    (tmp_path / ".nv-meta").mkdir()
    split = {
        "split_parts": {"train": ["d/{0..2}.tar"], "val": ["d/3.tar"]},
        "exclude": ["d/1.tar", "d/2.tar/s7"],
    }
    (tmp_path / ".nv-meta/split.yaml").write_text(yaml.safe_dump(split))
    assert sorted(keys_of(PackedLoader(make_config(tmp_path)))) == ["s0", "s1", "s2", "s6", "s8"]
    assert sorted(keys_of(PackedLoader(make_config(tmp_path, data={"split": "val"})))) == ["s10", "s11", "s9"]
    with pytest.raises(ConfigError, match="has only train, val"):
        PackedLoader(make_config(tmp_path, data={"split": "test"}))


@pytest.mark.slow
def test_energon_prepares_our_shards_and_we_read_its_split(tmp_path):
    pytest.importorskip("megatron.energon")
    write_dataset(tmp_path, [SAMPLES[:6], SAMPLES[6:]])
    options = [
        "--non-interactive",
        "--split-ratio",
        "1,1,0",
        "--sample-type",
        "CrudeWebdataset",
        "--num-workers",
        "1",
    ]
    command = [
        sys.executable,
        "-c",
        "from megatron.energon.cli.main import main; main()",
        "prepare",
        tmp_path,
        *options,
    ]
    subprocess.run(command, check=True, capture_output=True)
    counts = json.loads((tmp_path / ".nv-meta/.info.json").read_text())["shard_counts"]
    assert counts == {"shard-000000.tar": 6, "shard-000001.tar": 6}
    assert sorted(keys_of(PackedLoader(make_config(tmp_path)))) == [f"s{number}" for number in range(6)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "does not exist"),
        ("web", "Did you mean the token files 'web_text_document'"),
        ("", "holds no shards"),
        ("*.tar", "No shard matches"),
        ("a.tar", "is missing"),
    ],
)
def test_a_source_that_names_nothing_says_so(tmp_path, name, message):
    if name == "web":
        (tmp_path / "web_text_document.idx").touch()
    with pytest.raises(ShardError, match=message):
        PackedLoader(make_config(tmp_path / name))


def test_a_subfolder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch):
    for name in ("open", "closed", "lost+found"):
        write_tar(tmp_path / name / "a.tar", token_members(SAMPLES))
    denied, scandir = {"lost+found"}, os.scandir

    def guarded(path):  # permissions do not bind root
        if os.path.basename(path) in denied:
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    assert len(keys_of(PackedLoader(make_config(tmp_path)))) == 2 * len(SAMPLES)
    denied.add("closed")
    with pytest.raises(StorageError, match=r"Cannot list .*Permission denied.*closed"):
        PackedLoader(make_config(tmp_path))


def test_pipes_bad_braces_huge_ranges_and_repeats_are_refused(tmp_path):
    write_dataset(tmp_path, [SAMPLES])
    cases = {
        "pack_stream": "pipe:cat a.tar",
        "do not match": "a{0..3.tar",
        "the limit": "a{0..99999999999}.tar",
        "twice": [str(tmp_path), str(tmp_path / "*.tar")],
    }
    for message, source in cases.items():
        with pytest.raises(ConfigError, match=message):
            PackedLoader(make_config(source))
