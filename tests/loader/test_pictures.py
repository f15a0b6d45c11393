"""Pictures reach their samples through every kind of loader, and bad ones are refused or counted."""

import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from PIL import ImageOps
from torch.utils.data import DataLoader

from streampack import (
    MicroBatchSpec,
    PackedDataset,
    PackedLoader,
    ShardWriter,
    load_config,
    pack_batch,
    pack_stream,
)
from streampack.errors import ConfigError, InputError
from streampack.loader.feed.decode import Decoder
from streampack.loader.feed.fetch import ShardFetcher
from streampack.media.pictures.families import family_of
from streampack.plan.progress import Cursor
from tests.media.pictures.models import sample, write_samples
from tests.media.pictures.processors import encoded, noise, tiny_processor
from tests.support import make_config, make_samples, snapshot, write_dataset

FAMILY = "qwen2_vl"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Pictures, blended with plain text and with pairs."""
    folder = tmp_path_factory.mktemp("blend")
    write_samples(folder / "pictures", FAMILY, range(24))
    write_dataset(folder / "text", [make_samples([9, 20, 31, 14] * 3, "text")])
    with ShardWriter(str(folder / "pairs")) as writer:
        for number in range(3):
            writer.write(
                {"__key__": f"pair{number}", "sequences": [{"input_ids": [5, 6, end]} for end in (7, 8)]}
            )
    sources = [{"name": name, "path": str(folder / name)} for name in ("pictures", "text", "pairs")]
    return make_config(sources, 64, loader={"batch_size": 3})


def pixels_of(keys):
    by_sample = [sample(FAMILY, int(key))[1].get("pixel_values") for key in keys if key.isdigit()]
    return [pixels for pixels in by_sample if pixels is not None]


def delivered(batches):
    """All are kept before any is looked at, so that a shared buffer which is used again would show."""
    snapshots = []
    for batch in list(batches):
        for part in (batch, *batch.micro_batches(MicroBatchSpec(n_mbs=2))):
            pixels, expected = part.model_inputs(labels=False).get("pixel_values"), pixels_of(part.keys)
            assert torch.equal(pixels, torch.cat(expected)) if expected else pixels is None
        assert batch.field_names == []
        snapshots.append((snapshot(batch), batch.model_inputs(labels=False)["position_ids"].tolist()))
    return snapshots


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("kind", [PackedLoader, PackedDataset])
def test_shared_prefixes_need_a_model_on_any_number_of_ranks(config, kind, world_size):
    shared = load_config(config, ["packing.share_prefix=true"])
    with pytest.raises(ConfigError, match="share_prefix needs an attention mask"):
        next(iter(kind(shared, rank=0, world_size=world_size)))


@pytest.mark.slow
def test_workers_datasets_and_data_workers_give_the_same_batches(config, start):
    worker = start(config)
    expected = delivered(PackedLoader(config))
    assert len(expected) > 4 and sum(len(batch[0][0]) for batch in expected) == 24 + 12 + 6
    assert delivered(PackedLoader(load_config(config, ["loader.num_workers=1"]))) == expected
    assert delivered(DataLoader(PackedDataset(config), batch_size=None, num_workers=2)) == expected
    remote = config | {"service": {"urls": [worker.ready().url]}}
    for workers in (0, 2):
        with PackedLoader(load_config(remote, [f"loader.num_workers={workers}"])) as loader:
            assert delivered([loader.peek()]) == expected[:1] and delivered(loader) == expected

    sent = worker.batches(batch_size=3)
    files = [sent.file("picture.0.jpg", at) for at in range(len(sent.lengths))]
    keys = [sent.key(at) for at, file in enumerate(files) if file]
    assert keys and list(filter(None, files)) == [
        sample(FAMILY, int(key))[0]["picture.0.jpg"] for key in keys
    ]


def test_a_datasets_pixels_are_not_pickled(config):
    batch = next(iter(PackedDataset(config)))
    pixels = batch._deferred[0].media.by_kind[0].arrays["pixel_values"].numpy().tobytes()
    message = bytes(ForkingPickler.dumps(batch))
    assert pixels[:64] not in message
    assert delivered([pickle.loads(message)]) == delivered([batch])


def test_a_resumed_loader_has_the_same_pictures(config):
    with PackedLoader(config) as loader, PackedLoader(load_config(config, ["loader.num_workers=2"])) as other:
        next(iter(loader))
        other.load_state_dict(loader.state_dict())
        assert delivered(other) == delivered(loader)


def test_a_transform_may_change_pictures_but_not_their_placeholders(config):
    def changing(change):
        return lambda sample: sample | {"pictures": change(sample["pictures"])}

    inverted = changing(lambda images: list(map(ImageOps.invert, images)))
    loader = PackedLoader(load_config(config, ["loader.num_workers=1"]), transform=inverted)
    for batch in loader:
        if expected := pixels_of(batch.keys):
            pair = torch.stack(
                [batch.model_inputs(labels=False)["pixel_values"][:, 0], torch.cat(expected)[:, 0]]
            )
            assert pair.corrcoef()[0, 1] < -0.99 and batch.field_names == []
    assert loader.stats.samples == 42
    for change, message in [
        (lambda images: [image.resize((8, 8)) for image in images], "fills 1 placeholders.*keep its size"),
        (lambda images: images[:1], "as many RGB images"),
    ]:
        with pytest.raises(InputError, match=message):
            list(PackedLoader(config, transform=changing(change)))


def spoiled(way):
    record = dict(sample(FAMILY, 0)[0])
    (start, end, height, width), ids = record["pictures"][0], record["input_ids"].copy()
    if way == "damaged":
        record["picture.0.jpg"] = record["picture.0.jpg"][:-200]
    elif way == "replaced":
        record["picture.0.jpg"] = encoded(noise(width, height), "JPEG")
    elif way == "short":
        ids[start] = 7
    elif way == "stray":
        ids[end + 2] = ids[start]
    else:
        ids[[start + 1, end]], record["pictures"] = ids[[end, start + 1]], [[start, end + 1, height, width]]
    return record | {"input_ids": ids, "pictures": np.array(record["pictures"], np.int32)}


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ("damaged", "picture 0 is damaged"),
        ("replaced", "is 20 by 30, but was written as 30 by 20"),
        ("short", "fills 8 placeholders, but has 7"),
        ("stray", "placeholder, where it has no picture"),
        ("apart", "other tokens among its placeholders"),
    ],
)
def test_a_bad_picture_is_refused_or_skipped(way, message, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "streampack.write.build.checked_sample", lambda sample, _: sample
    )  # as another writer
    with ShardWriter(str(tmp_path), processor=family_of(tiny_processor(FAMILY)).info) as writer:
        for record in (sample(FAMILY, 2)[0], spoiled(way), sample(FAMILY, 3)[0]):
            writer.write(record)
    config = make_config(tmp_path, 256)
    with pytest.raises(InputError, match=f"Sample '0': .*{message}.*on_error"):
        list(PackedLoader(config))
    for workers, transform in [(0, dict), (1, None)]:
        skipping = load_config(config, ["loader.on_error=skip", f"loader.num_workers={workers}"])
        with pytest.warns(UserWarning, match=message), PackedLoader(skipping, transform=transform) as loader:
            ((keys, *_), _) = delivered(loader)[0]
        assert sorted(keys) == ["2", "3"] and loader.stats.skipped_samples == 1


@pytest.mark.parametrize("overlong", ["truncate", "split"])
def test_a_piece_has_just_the_pictures_among_its_tokens(overlong, tmp_path):
    record, inputs = sample(FAMILY, 2)
    width = int(record["pictures"][1][0]) + 2
    config = make_config(write_samples(tmp_path, FAMILY, [2]), width, packing={"overlong": overlong})
    pieces = [batch.model_inputs(labels=False) for batch in PackedLoader(config)]
    grids = sorted(grid for each in pieces for grid in each["image_grid_thw"].tolist())
    assert grids == sorted(inputs["image_grid_thw"][: len(pieces)].tolist())
    assert len(pieces) == (1 if overlong == "truncate" else 2)
    for each in pieces:
        assert each["mm_token_type_ids"].sum() * 4 == len(each["pixel_values"])


def test_a_piece_that_ends_inside_a_picture_is_refused(tmp_path):
    """No plan makes one, but a data worker's answer is not taken on trust."""
    feed = PackedLoader(make_config(write_samples(tmp_path, FAMILY, [0]))).feed
    task = feed._schedule.task(Cursor(0, 0), 1)
    task.packs.pieces["length"] = sample(FAMILY, 0)[0]["pictures"][0][0] + 1
    with pytest.raises(InputError, match="cut in the middle of picture 0"):
        Decoder()(ShardFetcher(feed._planner.catalog).fetch(task))


def test_micro_batches_count_a_pictures_cost(tmp_path):
    """By tokens alone, the two texts would go together, and so would the two pictures."""
    record = sample(FAMILY, 0)[0]
    length = len(record["input_ids"])
    write_samples(tmp_path / "pictures", FAMILY, [0, 40])
    write_dataset(tmp_path / "text", [make_samples([length + 3, length - 3], "text")])
    (batch,) = PackedLoader(make_config([str(tmp_path / "pictures"), str(tmp_path / "text")], 256))
    micros = batch.micro_batches(MicroBatchSpec(n_mbs=2, packing_algorithm="kk"))
    assert [micro.num_pictures for micro in micros] == [1, 1]


def test_packing_from_memory_refuses_pictures():
    record = sample(FAMILY, 0)[0]
    with pytest.raises(InputError, match="only PackedLoader and PackedDataset deliver pictures"):
        list(pack_stream([record], 64))
    with pytest.raises(InputError, match="only PackedLoader and PackedDataset deliver pictures"):
        pack_batch([record], MicroBatchSpec(64))
