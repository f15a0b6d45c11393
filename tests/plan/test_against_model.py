"""Random runs against a slow model: the rows of every rank, each source's passes, and the read order."""

import itertools
import random
from collections import Counter

import pytest

from streampack import PackedLoader, load_config
from tests.plan import model
from tests.plan.support import config_of, shrink_chunks
from tests.support import keys_of, make_samples, pack_keys, seeds, write_dataset


def packs_of(batch, pieces):
    """The model's pieces in each row of a batch. `pieces` are keyed by key and ids."""
    ids = (tuple(each.tolist()) for each in batch.samples()["input_ids"].unbind())
    return [[pieces[key, next(ids)] for key in row] for row in pack_keys(batch)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_rows_and_passes_are_those_of_the_model_on_any_world_size(tmp_path, seed):
    rng = random.Random(seed)
    sources, config = model.random_run(tmp_path, rng)
    whole = [
        [piece for shard in shards for each in shard for piece in model.pieces_of(each, config.packing)]
        for shards in sources
    ]
    pieces = {(piece[0], tuple(piece[1])): piece for piece in itertools.chain(*whole)}
    wanted = [Counter((key, tuple(ids)) for key, ids, _ in source) for source in whole]
    world_size, seen = rng.randint(1, 3), Counter()
    loaders = [PackedLoader(config, rank=rank, world_size=world_size) for rank in range(world_size)]
    alone = PackedLoader(load_config(config, [f"loader.batch_size={world_size * config.loader.batch_size}"]))
    for _ in range(3):
        lengths = [len(loader) for loader in loaders]
        steps = list(zip(*map(list, loaders), strict=True))
        assert lengths == [len(steps)] * world_size
        for batches, together in zip(steps, alone, strict=True):
            packs = [pack for batch in batches for pack in packs_of(batch, pieces)]
            assert sorted(packs) == sorted(packs_of(together, pieces))
            assert max(map(len, packs)) <= (config.packing.max_sequences_per_bin or 32)
            rows = [model.rows_of(pack, config.packing) for pack in packs]
            tensors = [zip(batch.input_ids.tolist(), batch.labels.tolist(), strict=True) for batch in batches]
            assert list(itertools.chain(*tensors)) == rows
            losses = sum(label != -100 for _, labels in rows for label in labels)
            assert {batch.global_loss_tokens for batch in batches} == {losses}
            seen.update((key, tuple(ids)) for pack in packs for key, ids, _ in pack)
        for source in wanted:  # no piece comes again before the others of its source have come
            passes = [seen[key] // count for key, count in source.items()]
            assert max(passes) - min(passes) <= 1
    assert seen


@pytest.mark.parametrize("seed", range(10))
def test_the_read_order_without_a_shuffle_is_that_of_the_model(tmp_path, seed):
    sources, config = model.random_run(tmp_path, random.Random(seed))
    overrides = [
        f"data.sources={tmp_path / '0'}",
        "data.shuffle=false",
        "data.lanes=1",
        "data.epoch_tokens=null",
    ]
    config = load_config(config, [*overrides, "packing.algorithm=concatenative"])
    samples = model.one_pass(sources[0], config.data, 0, 0)
    assert keys_of(PackedLoader(config)) == [
        key for each in samples for key, *_ in model.pieces_of(each, config.packing)
    ]


@pytest.mark.parametrize("seed", seeds(6, usual=range(3)))
def test_the_steps_of_sources_in_chunks_are_those_of_the_model(tmp_path, monkeypatch, seed):
    shrink_chunks(monkeypatch)
    rng, samples, sources = random.Random(seed), {}, {}
    for name, weight in zip("abc", rng.choice([[1], [3, 1], [5, 2, 1]]), strict=False):
        sizes = [rng.choice([1, 9, 60]) for _ in range(3)] + [40]
        shards = [
            make_samples([rng.randint(2, 32) for _ in range(size)], f"{name}{at}-")
            for at, size in enumerate(sizes)
        ]
        write_dataset(tmp_path / name, shards)
        samples[name], sources[name] = list(itertools.chain(*shards)), (tmp_path / name, {"weight": weight})
    size = rng.choice([2, 6, 12])
    loader = {"batch_size": None, "global_batch_size": size}
    config = load_config(config_of(sources, 32, loader, seed=seed, epoch_tokens=10**6))
    expected = model.chunk_run(samples, config, chunk_packs=3, min_lanes=6)
    ranks = [PackedLoader(config, rank=rank, world_size=2) for rank in range(2)]
    for batches in itertools.islice(zip(*ranks, strict=True), 400 // size):
        packs = [[sample["__key__"] for sample in pack] for pack in itertools.islice(expected, size)]
        assert sorted(pack for batch in batches for pack in pack_keys(batch)) == sorted(packs)
