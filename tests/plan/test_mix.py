"""What is in a step: the sources' shares, books, shards and fill; and how a batch names it."""

import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pytest
import torch

from streampack import PackedLoader, load_config, pack_stream
from streampack.errors import ConfigError
from streampack.plan.progress import Cursor
from streampack.plan.steps import RankLayout, plan_steps
from tests.plan.support import SPAN, config_of, open_stream
from tests.support import keys_of, make_config, random_lengths, write_dataset


def write_zeros(folder, lengths, per_shard):
    samples = [{"input_ids": np.zeros(length, np.uint8)} for length in lengths]
    return write_dataset(folder, [samples[at : at + per_shard] for at in range(0, len(samples), per_shard)])


def steps_of(stream, size, count):
    packs = plan_steps(stream, RankLayout(0, 1, size, endless=True), Cursor(0, 0), count).packs
    return [packs.cut(at, at + size).pieces for at in range(0, len(packs), size)]


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    """Each book is about 42 packs, as one of 170,000 tokens is at a width of 4,096."""
    lengths = np.random.RandomState(0).randint(1800, 3600, 150)
    return write_zeros(tmp_path_factory.mktemp("books"), lengths, 40)


@pytest.mark.parametrize("lanes", [1, 8])
def test_every_source_is_within_a_point_of_its_share_in_every_step(books, weighted, lanes):
    sources = weighted(web=0.6, code=0.24, math=0.01) | {"books": (books, {"weight": 0.15})}
    stream = open_stream(load_config(config_of(sources, lanes=lanes)))
    for pieces in steps_of(stream, 1024, 50):
        tokens = np.bincount(stream.planner.catalog.source_of[pieces["shard"]], pieces["length"], 4)
        assert np.abs(tokens / tokens.sum() - [0.6, 0.24, 0.01, 0.15]).max() < 0.003


def test_no_book_is_over_a_twentieth_of_a_step_even_among_books_alone(books):
    for pieces in steps_of(open_stream(load_config(config_of({"books": books}))), 128, 120):
        tokens = np.bincount(pieces["shard"] * 40 + pieces["sample"], pieces["length"])
        assert tokens.max() / tokens.sum() < 0.05


def test_a_step_draws_on_all_of_200_shards(tmp_path):
    write_zeros(tmp_path, [16] * 4000, 20)
    for pieces in steps_of(open_stream(load_config(config_of({"topics": tmp_path}))), 250, 8):
        assert len(np.unique(pieces["shard"])) >= 190


def test_a_step_of_one_shard_draws_on_many_of_its_blocks(tmp_path):
    write_zeros(tmp_path, [16] * 20_000, 20_000)
    for pieces in steps_of(open_stream(load_config(make_config(tmp_path))), 32, 20):
        assert len(np.unique(pieces["sample"] // 128)) >= 40


@pytest.mark.parametrize("algorithm", ["tight", "first_fit_decreasing"])
def test_the_default_buffer_fills_wide_packs_of_short_samples(tmp_path, algorithm):
    write_zeros(tmp_path, random_lengths(5000, 3), 5000)  # 2,048 samples in a pack
    sources = tmp_path
    loader = PackedLoader(make_config(sources, 4096, packing={"algorithm": algorithm}))
    assert sorted(batch.num_tokens for batch in PackedLoader(loader.config))[1] > 0.99 * 4096
    next(iter(loader))
    assert len(json.dumps(loader.state_dict())) < 1500 and len(keys_of(PackedLoader(loader.config))) == 5000
    assert sum(1 for _ in pack_stream([{"input_ids": [1]}] * 300, make_config(sources, 16_384))) == 1


def test_with_lanes_each_rank_keeps_to_its_own_shards_of_every_source(tmp_path):
    sources = {name: (write_zeros(tmp_path / name, [16] * 6400, 100), {"weight": 1}) for name in "ab"}
    stream = open_stream(load_config(config_of(sources, lanes=4, open_shards=2)))
    steps = plan_steps(stream, RankLayout(0, 4, 2), Cursor(0, 0), 400)
    used = [
        set(steps.packs.take(steps.assigned[:, rank].ravel()).pieces["shard"].tolist()) for rank in range(4)
    ]
    assert len(set.union(*used)) == 128 and all(len(own) < 44 for own in used)


def test_a_batch_names_its_sources_and_counts_their_loss_tokens_on_all_ranks(corpus):
    sources = [{"path": str(corpus[0][name]), "weight": own} for name, own in {"code": 2, "math": 1}.items()]
    config = make_config(sources, loader={"batch_size": 3}, mb_spec={"n_mbs": 2})
    ranks = [PackedLoader(config, rank=rank, world_size=2) for rank in range(2)]
    assert ranks[0].source_names == ["code", "math"]
    for step in zip(*ranks, strict=True):
        losses = torch.zeros(2, dtype=torch.int64)
        for micro in itertools.chain(*(batch.micro_batches() for batch in pickle.loads(pickle.dumps(step)))):
            numbers = [int(key[1:]) for key in micro.keys]
            assert micro.source_ids.tolist() == [n // 1000 - 1 for n in numbers]
            assert micro.sample_ids == [
                f"{'code' if n < 2000 else 'math'}/shard-{n % 1000 // 50:06d}.tar#{n % 50}" for n in numbers
            ]
            losses.index_add_(0, micro.source_ids, torch.tensor(micro.sequences.real().length - 1).long())
            assert torch.equal(micro.global_source_loss_tokens, step[0].global_source_loss_tokens)
        assert torch.equal(losses, step[0].global_source_loss_tokens)


def test_samples_of_folders_with_equal_keys_have_ids_of_their_own_which_exclude_takes(tmp_path):
    for folder in range(4):
        write_dataset(
            tmp_path / f"part{folder}/train", [[{"input_ids": [folder * SPAN + n, 1]} for n in range(5)]]
        )
    for sources in (str(tmp_path), [str(path) for path in sorted(tmp_path.glob("*/train"))]):
        (batch,) = PackedLoader(make_config(sources, loader={"batch_size": 9}))
        assert (len(set(batch.keys)), len(set(batch.sample_ids))) == (5, 20)
        (rest,) = PackedLoader(
            make_config(sources, loader={"batch_size": 9}, data={"exclude": batch.sample_ids[:3]})
        )
        assert Counter(rest.sample_ids) == Counter(batch.sample_ids[3:])
    with pytest.raises(ConfigError, match="does not know its sources"):
        _ = next(pack_stream([{"input_ids": [1]}], 8)).source_ids
