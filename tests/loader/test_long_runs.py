"""What would go wrong only late in a run, or only after a resume."""

import copy
import dataclasses
import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from streampack import PackedDataset, PackedLoader, ShardWriter
from streampack.errors import ShardError, StateError
from tests.formats.tar.tars import flip_token
from tests.support import keys_of, make_config, random_lengths, write_lengths


def draw(sample):
    return sample | {"drawn": (random.random(), np.random.rand(), torch.rand(1).item())}


def draws(batches):
    return [pair for batch in batches for pair in zip(batch.keys, batch.samples()["drawn"], strict=True)]


def test_a_random_transform_depends_on_the_seed_the_epoch_and_the_sample_alone(tmp_path):
    def loader(seed=0, rank=0, world_size=1, **settings):
        config = make_config(tmp_path, data={"seed": seed}, loader=settings)
        return PackedLoader(config, transform=draw, rank=rank, world_size=world_size)

    write_lengths(tmp_path, random_lengths(30))
    plain, before = loader(), (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state())
    epochs = [draws(plain) for _ in range(3)]
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before[:2]
    assert torch.equal(torch.get_rng_state(), before[2])
    everything = [*itertools.chain(*epochs), *draws(loader(seed=1))]
    assert len({number for _, drawn in everything for number in drawn}) == 3 * 120
    assert draws(loader(num_workers=2)) == epochs[0]
    assert sorted(draws(loader(0, 0, 2)) + draws(loader(0, 1, 2))) == sorted(epochs[0])
    assert draws(itertools.islice(loader(endless=True, batch_size=5), 6))[:90] == everything[:90]
    dataset = PackedDataset(make_config(tmp_path), transform=draw)
    assert draws(DataLoader(dataset, batch_size=None, num_workers=2)) == epochs[0]
    resumed = loader()
    resumed.set_epoch(1)
    resumed.skip(3)
    assert (rest := draws(resumed)) == epochs[1][-len(rest) :]


@pytest.mark.slow
def test_data_workers_give_the_same_draws_and_the_same_peek(blend_config, blend_workers):
    config = blend_config | {"loader": {"batch_size": 7, "endless": True}}
    local, remote = (
        PackedLoader(config | {"service": {"urls": urls}}, transform=draw)
        for urls in ([], [blend_workers[0].url])
    )
    assert draws(itertools.islice(remote, 40)) == draws(itertools.islice(local, 40))
    assert remote.epoch > 1 and draws([remote.peek()]) == draws([local.peek()])


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize(
    ("samples", "steps", "span"), [(150, 99, "100 steps in a row"), (20, 19, "a whole epoch")]
)
def test_skipping_stops_once_nothing_sound_comes(tmp_path, endless, samples, steps, span):
    write_lengths(tmp_path, [8] * samples, samples)
    settings = {"on_error": "skip", "endless": endless}
    loader = PackedLoader(make_config(tmp_path, 8, loader=settings))
    dataset = PackedDataset(make_config(tmp_path, 8, loader=settings))
    unlimited = PackedLoader(make_config(tmp_path, 8, loader=settings | {"max_skipped_steps": None}))
    (tmp_path / "shard-000000.tar").unlink()
    for batches in (loader, dataset):
        with pytest.raises(ShardError, match=f"For {span}.*is missing.*max_skipped_steps"):
            keys_of(batches)
    assert loader.state_dict()["position"] == steps
    assert len(list(itertools.islice(unlimited, samples))) == samples


@pytest.mark.filterwarnings("ignore:Skipped")
def test_one_sound_sample_an_epoch_keeps_skipping_going(tmp_path):
    for key in list(write_lengths(tmp_path, [8] * 20, 20))[1:]:
        flip_token(tmp_path / "shard-000000.tar", key)
    loader = PackedLoader(make_config(tmp_path, 8, loader={"on_error": "skip"}))
    assert [keys_of(loader) for _ in range(10)] == [["s0"]] * 10


def test_a_bin_count_that_cannot_be_reached_loses_no_sample(tmp_path):
    write_lengths(tmp_path, [8] * 100)
    config = make_config(tmp_path, 8, packing={"bin_count_multiple": 8})
    loader = PackedLoader(config)
    with pytest.warns(UserWarning, match="keeps its own number of packs"):
        assert sum(len(keys_of(loader)) for _ in range(3)) == 300


def test_stats_can_be_saved(tmp_path):
    write_lengths(tmp_path, [5, 100])
    loader = PackedLoader(
        make_config(tmp_path, packing={"overlong": "split"}), transform=lambda sample: sample
    )
    keys_of(loader)
    stats = loader.stats
    assert json.loads(json.dumps(dataclasses.asdict(stats))) == vars(stats)
    for other in (pickle.loads(pickle.dumps(stats)), copy.deepcopy(stats)):
        assert (other, other.overlong.split, other.sources) == (stats, 1, stats.sources)


def write_rivals(folder):
    with ShardWriter(folder, pad_values={"gain": -1}) as writer:
        writer.write({"input_ids": [1] * 3, "clean": [2] * 3, "noised": [3] * 3, "gain": [0.5] * 3})
    return {
        name: PackedLoader(make_config(folder, 4, data={"fields": {"input_ids": name} if name else {}}))
        for name in ("", "clean", "clean.npy", "noised")
    }


def test_a_state_is_refused_under_other_fields(tmp_path):
    loaders = write_rivals(tmp_path)
    for saved, resumed in itertools.permutations(("", "clean", "noised"), 2):
        with pytest.raises(StateError, match=r"data\.fields is '.*' in the state"):
            loaders[resumed].load_state_dict(loaders[saved].state_dict())
    assert loaders["clean"].state_dict()["data"]["fingerprint"].count('"fields":"clean"') == 1
    loaders["clean.npy"].load_state_dict(loaders["clean"].state_dict())


def test_other_fields_keep_the_pad_values(tmp_path):
    for loader in write_rivals(tmp_path).values():
        assert loader.peek().fields["gain"].tolist() == [[0.5, 0.5, 0.5, -1]]
