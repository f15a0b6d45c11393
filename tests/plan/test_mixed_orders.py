"""With no option set, a step of sorted data is as well mixed as a full shuffle would make it."""

import itertools
import json

import numpy as np
import pytest

from streampack import PackedLoader, ShardWriter
from streampack.catalog import raw_options
from streampack.errors import ConfigError
from streampack.plan import source
from streampack.plan.cutting import PassTotals
from streampack.plan.mixed_orders import EvenOrder, FullShuffle, permuted
from streampack.plan.order import Interleaving
from tests.support import assert_resumes, keys_of, make_config, random_lengths, write_lengths

TOPICS, SAMPLES = 100, 20_000
IN_A_FULL_SHUFFLE = TOPICS * (1 - (1 - 1 / TOPICS) ** 64)  # of the topics, in a step of 64 samples


def sorted_records():
    return ({"input_ids": [1 + number * TOPICS // SAMPLES] * 8} for number in range(SAMPLES))


def topics_in_a_step(path, **sections):
    steps = itertools.islice(PackedLoader(make_config(path, 128, loader={"batch_size": 4}, **sections)), 100)
    return np.mean([len(batch.input_ids.unique()) for batch in steps])


@pytest.fixture
def sorted_file(tmp_path):
    path = tmp_path / "sorted.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in sorted_records()))
    return path


@pytest.fixture
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(source, "_SMALL", PassTotals(0, 0))


def test_small_sorted_shards_are_mixed_in_full(tmp_path):
    with ShardWriter(tmp_path, max_shard_samples=7000) as writer:
        writer.write_all(sorted_records())
    assert topics_in_a_step(tmp_path) > 0.98 * IN_A_FULL_SHUFFLE


def test_a_raw_source_is_mixed_in_full_though_it_is_not_small(sorted_file, nothing_is_small):
    assert topics_in_a_step(sorted_file, prepare={}) > 0.98 * IN_A_FULL_SHUFFLE


@pytest.mark.slow
def test_a_large_raw_source_is_shuffled_as_it_is_prepared(sorted_file, nothing_is_small, monkeypatch):
    def loader(**data):
        return PackedLoader(make_config(sorted_file, 128, prepare={"compress": "zstd"}, data=data))

    in_file_order, small = loader(shuffle=False), loader()
    sample_id, state = small.peek().sample_ids[0], next(iter(small)) and small.state_dict()
    monkeypatch.setattr(raw_options, "_UNSHUFFLED_BYTES", 1000)
    assert topics_in_a_step(sorted_file, prepare={"compress": "zstd"}) > 0.98 * IN_A_FULL_SHUFFLE
    assert loader(shuffle=False).peek().keys == in_file_order.peek().keys
    with pytest.raises(ConfigError, match=r"data\.exclude"):  # it would name another sample
        loader(exclude=sample_id)
    batch = loader().peek()
    assert batch.keys[0] not in keys_of(loader(exclude=batch.sample_ids[0]))
    (resumed := loader()).load_state_dict(state)
    assert keys_of(resumed) == keys_of(small)


def test_a_small_shard_is_spread_over_the_pass(tmp_path, nothing_is_small):
    for name, token, count in (("large", 1, 30_000), ("small", 2, 1000)):
        with ShardWriter(tmp_path / name) as writer:
            writer.write_all({"input_ids": [token] * 8} for _ in range(count))
    loader = PackedLoader(make_config([str(tmp_path / "large"), str(tmp_path / "small")], 1024))
    assert len(loader.source_names) == 1
    of_small = np.array([int((batch.input_ids == 2).sum()) // 8 for batch in loader])
    assert of_small.sum() == 1000
    assert all(200 < quarter.sum() < 300 for quarter in np.array_split(of_small, 4))


@pytest.mark.slow
def test_an_evenly_spread_pass_resumes_at_every_step(tmp_path, nothing_is_small):
    write_lengths(tmp_path, random_lengths(70), 30)
    assert_resumes(lambda: PackedLoader(make_config(tmp_path, loader={"batch_size": 2})))


def addresses(order, start, stop):
    runs, places = order.between(start, stop)
    shards = np.repeat(runs.shards, np.diff(runs.offsets))
    return list(zip(shards[places].tolist(), runs.samples[places].tolist(), strict=True))


def orders_of(counts, key):
    counts = np.array(counts, np.int64)
    return FullShuffle(3, counts, key), EvenOrder(3, counts, Interleaving(len(counts), 1, True), key, key + 1)


@pytest.mark.parametrize("seed", range(20))
def test_each_sample_has_one_position_however_the_pass_is_cut(seed):
    rng = np.random.RandomState(seed)
    counts = [1, *rng.choice([0, 1, 2, 7, 128, 300], rng.randint(6)).tolist()]
    cuts = sorted([0, sum(counts), *rng.randint(sum(counts) + 1, size=4).tolist()])
    for order in orders_of(counts, seed):
        whole = addresses(order, 0, sum(counts))
        assert sorted(whole) == [(3 + at, each) for at, count in enumerate(counts) for each in range(count)]
        assert [each for cut in itertools.pairwise(cuts) for each in addresses(order, *cut)] == whole


def test_the_orders_that_states_replay_never_change():
    full, even = (addresses(order, 0, 9) for order in orders_of([4, 2, 3], 5))
    assert full == [(4, 1), (5, 0), (3, 0), (3, 2), (5, 1), (5, 2), (4, 0), (3, 3), (3, 1)]
    assert even == [(3, 0), (5, 2), (4, 0), (3, 3), (3, 1), (5, 1), (4, 1), (3, 2), (5, 0)]


@pytest.mark.parametrize("count", [1, 5, 64, 65, 1000])
def test_a_permutation_is_the_same_place_by_place_as_whole(count):
    whole = permuted(0, count, count, 7).tolist()
    assert sorted(whole) == list(range(count))
    assert [permuted(at, at + 1, count, 7)[0] for at in range(count)] == whole
