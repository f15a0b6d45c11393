import json

import pytest

from streampack import PackedLoader, StreampackError
from streampack.errors import ShardError
from tests.formats.tar.tars import flip, flip_token, offset_of
from tests.support import (
    LARGE_FRAMES,
    assert_delivers,
    make_config,
    make_samples,
    random_lengths,
    write_dataset,
    write_lengths,
)

LENGTHS = random_lengths(30)
SHARD = "shard-000001.tar"


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def replace(path):
    other = (
        write_dataset(path.parent.parent / "other", [make_samples(LENGTHS, seed=5)[10:20]])
        / "shard-000000.tar"
    )
    assert other.stat().st_size == path.stat().st_size
    other.replace(path)


# What is done to the shard, the samples that it harms, and what the error says.
DAMAGE = {
    "cut in data": (lambda p: cut(p, offset_of(p, "s18.input_ids.npy")[1] + 130), [18, 19], "has .* bytes"),
    "cut in a header": (lambda p: cut(p, offset_of(p, "s19.loss_mask.npy")[0] + 99), [19], "has .* bytes"),
    "cut between members": (lambda p: cut(p, offset_of(p, "s19.input_ids.npy")[0]), [19], "has .* bytes"),
    "flipped token": (lambda p: flip_token(p, "s13"), [13], "sample 's13' fails its checksum"),
    "flipped mask": (lambda p: flip(p, offset_of(p, "s13.loss_mask.npy")[1] + 128), [13], "sample 's13'"),
    "flipped header": (lambda p: flip(p, offset_of(p, "s10.input_ids.npy")[0]), [10], "sample 's10'"),
    "missing": (lambda p: p.unlink(), range(10, 20), "is missing"),
    "replaced": (replace, range(10, 20), "index is stale"),
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_an_error_that_names_the_shard(folder, kind, workers):
    write_lengths(folder, LENGTHS)
    harm, _, message = DAMAGE[kind]
    harm(folder / SHARD)
    with pytest.raises(ShardError, match=f"{SHARD}.*{message}") as caught:
        list(PackedLoader(make_config(folder, loader={"num_workers": workers})))
    assert "Traceback" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("kind", DAMAGE)
def test_skip_masks_damaged_samples_in_place_and_keeps_ranks_in_step(folder, kind):
    samples = write_lengths(folder, LENGTHS)
    config = make_config(
        folder, loader={"on_error": "skip", "num_workers": 1}, mb_spec={"max_tokens_per_mb": 32}
    )

    def run():
        loaders = [PackedLoader(config, rank=rank, world_size=2) for rank in range(2)]
        return [batch for loader in loaders for batch in loader], sum(
            loader.stats.skipped_samples for loader in loaders
        )

    sound, _ = run()
    harm, harmed, _ = DAMAGE[kind]
    harm(folder / SHARD)
    with pytest.warns(UserWarning, match=f"Skipped: .*{SHARD}"):
        batches, skipped = run()
    assert skipped == len(harmed)
    kept = {key: sample for key, sample in samples.items() if int(key[1:]) not in harmed}
    assert_delivers(batches, kept)
    assert_delivers([micro for batch in batches for micro in batch.micro_batches()], kept)
    for batch, before in zip(batches, sound, strict=True):
        assert batch.cu_seqlens_padded.tolist() == before.cu_seqlens_padded.tolist()
        assert len(batch.micro_batches()) == len(before.micro_batches())
        assert int((batch.input_ids != 0).sum()) == batch.num_tokens


@pytest.mark.parametrize(("compress", "in_a_frame"), [("zstd", 2), (LARGE_FRAMES, 128)])
def test_a_damaged_zstd_frame_harms_only_its_own_samples(folder, compress, in_a_frame):
    samples = write_lengths(folder, [5] * 300, 300, compress=compress)
    flip(folder / "shard-000000.tar.zst", 200)
    with pytest.raises(ShardError, match=r"shard-000000\.tar\.zst: sample 's0'"):
        list(PackedLoader(make_config(folder, data={"shuffle": False})))
    with pytest.warns(UserWarning, match="Skipped"):
        batches = list(PackedLoader(make_config(folder, loader={"on_error": "skip"})))
    assert_delivers(batches, {key: sample for key, sample in samples.items() if int(key[1:]) >= in_a_frame})


def test_a_shard_that_is_cut_while_it_is_open_is_noticed(folder, monkeypatch):
    monkeypatch.setattr("streampack.loader.feed.schedule._TASK_SLOTS", 1)
    write_lengths(folder, LENGTHS, 30)
    batches = iter(PackedLoader(make_config(folder)))
    next(batches)
    cut(folder / "shard-000000.tar", 512)
    with pytest.raises(ShardError, match="has 512 bytes"):
        list(batches)


@pytest.mark.slow
@pytest.mark.parametrize("name", [SHARD + ".index", "manifest.json"])
def test_any_flipped_byte_or_cut_in_an_index_or_the_manifest_is_an_error(folder, name):
    write_lengths(folder, LENGTHS)
    path = folder / name
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    for data in [*flipped, b"", b"{}", whole[:40], whole[: len(whole) // 2], whole[:-3]]:
        path.write_bytes(data)
        with pytest.raises(StreampackError, match=rf"{name.removesuffix('.index')}"):
            list(PackedLoader(make_config(folder, loader={"on_error": "skip"})))


def test_a_missing_or_swapped_index_is_an_error(folder):
    write_lengths(folder, LENGTHS)
    (folder / "shard-000002.tar.index").replace(folder / f"{SHARD}.index")
    with pytest.raises(ShardError, match=r"index of shard .*000001\.tar is damaged or stale"):
        list(PackedLoader(make_config(folder / SHARD)))
    with pytest.raises(ShardError, match=r"index of shard .*000002\.tar is missing"):
        list(PackedLoader(make_config(folder / "shard-000002.tar")))


def test_a_manifest_saved_by_an_editor_still_opens_and_a_newer_one_is_refused(folder):
    samples = write_lengths(folder, LENGTHS)
    path = folder / "manifest.json"
    body = json.loads(path.read_text())
    path.write_bytes(json.dumps(body, indent=4, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig"))
    assert_delivers(PackedLoader(make_config(folder)), samples)
    path.write_text(json.dumps(body | {"version": 3}))
    with pytest.raises(ShardError, match=r"format version 3.*Upgrade"):
        PackedLoader(make_config(folder))
