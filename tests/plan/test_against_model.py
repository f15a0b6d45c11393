import random

import pytest

from streampack import PackedLoader, load_config
from streampack.packing.registry import packer_names
from streampack.plan import cursor as stream
from streampack.plan import plan
from tests.plan import model
from tests.support import make_config, make_samples, write_dataset


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_batches_equal_those_of_the_model(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    segment_samples = rng.choice([7, 50, 65_536])
    monkeypatch.setattr(plan, "SEGMENT_SAMPLES", segment_samples)
    monkeypatch.setattr(stream, "WINDOW_SLOTS", 1)
    overlong, sources = rng.choice(["error", "truncate", "split", "drop"]), []
    for source in range(rng.choice([1, 1, 2, 3])):
        longest = 32 if overlong == "error" else 110
        sizes = [rng.choice([1, 2, 9, 30, 270]) for _ in range(rng.randint(1, 5))]
        lengths = [
            [5] + [rng.randint(1, rng.choice([8, longest])) for _ in range(size - 1)] for size in sizes
        ]
        sources.append([make_samples(shard, f"{source}-{at}-") for at, shard in enumerate(lengths)])
        write_dataset(tmp_path / str(source), sources[-1], compress=rng.choice([None, "zstd"]))
    world_size, batch_size = rng.randint(1, 3), rng.randint(1, 4)
    config = load_config(
        make_config(
            [{"path": tmp_path / str(at), "weight": rng.randint(1, 9)} for at in range(len(sources))],
            32,
            data={
                "max_samples_per_sequence": rng.choice([None, 1, 4, 1000]),
                "shuffle": rng.random() < 0.7,
                "seed": seed,
                "open_shards": rng.choice([1, 2, 16]),
                "lanes": rng.choice([1, 1, 3, 8]),
                "epoch_tokens": rng.choice([None, None, 10, 3000]),
            },
            packing={
                "algorithm": rng.choice(packer_names()[:8]),
                "packing_buffer_size": rng.choice([None, 3, 20]),
                "max_sequences_per_bin": rng.choice([None, 2, 5]),
                "make_sequence_length_divisible_by": rng.choice([1, 4]),
                "overlong": overlong,
            },
            loader={"batch_size": batch_size},
        )
    )
    loaders = [PackedLoader(config, rank=rank, world_size=world_size) for rank in range(world_size)]
    size, window = world_size * batch_size, max(16, config.packing.packing_buffer_size or 1)
    for epoch in range(3):
        packs = model.epoch_packs(sources, config, epoch, segment_samples, window)
        assert [len(loader) for loader in loaders] == [-(-len(packs) // size)] * world_size
        steps = list(zip(*map(list, loaders), strict=True))
        assert len(steps) == -(-len(packs) // size)
        for step, batches in enumerate(steps):
            positions = sorted(range(step * size, (step + 1) * size), key=lambda at: at % config.data.lanes)
            wanted = [packs[at] if at < len(packs) else [] for at in positions]
            rows = [model.rows_of(pack, config.packing) for pack in wanted]
            assert [
                row
                for batch in batches
                for row in zip(batch.input_ids.tolist(), batch.labels.tolist(), strict=True)
            ] == rows
            assert [key for batch in batches for key in batch.keys] == [
                piece[0] for pack in wanted for piece in pack
            ]
            losses = sum(label != -100 for _, labels in rows for label in labels)
            assert {batch.global_loss_tokens for batch in batches} == {losses}
