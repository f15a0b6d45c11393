"""Packs as micro-batches, and fixed shapes."""

import numpy as np
import pytest
import torch

import streampack
from streampack.errors import ConfigError

WIDTH = 64


def make_records(count=300):
    rng = np.random.default_rng(0)
    return [{"input_ids": rng.integers(1, 50, length).tolist()} for length in rng.integers(2, 40, count)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with streampack.ShardWriter(folder) as writer:
        for record in make_records():
            writer.write(record)
    return str(folder)


def settings(packing=(), batch_size=8, **mb_spec):
    packing = {"max_input_seq_length": WIDTH, **dict(packing)}
    return {"packing": packing, "loader": {"batch_size": batch_size}, "mb_spec": mb_spec}


def batches(shards, *, rank=1, world_size=2, **options):
    config = {"data": {"sources": shards}} | settings(**options)
    return list(streampack.PackedLoader(config, rank=rank, world_size=world_size))


def samples_of(batch):
    ids, real = batch.input_ids.flatten().tolist(), batch.sequences.real()
    return [ids[start : start + length] for start, length in zip(real.start, real.length, strict=True)]


@pytest.mark.parametrize("packing", [{}, {"algorithm": "wrapped"}])
@pytest.mark.parametrize("mb_spec", [{}, {"n_mbs": 8, "n_mbs_divisor": 8}])
def test_packs_that_fit_the_cap_are_the_passes(shards, packing, mb_spec):
    *whole, last = batches(shards, packing=packing, max_tokens_per_mb=WIDTH, **mb_spec)
    assert len(whole) > 3
    for batch in whole:
        micros = batch.micro_batches()
        assert len(micros) == 8
        for row, micro in zip(batch.input_ids, micros, strict=True):
            assert torch.equal(micro.input_ids[0], row[: micro.input_ids.shape[1]])
        assert sum(micro.num_tokens for micro in micros) == batch.num_tokens
    assert len(last.micro_batches()) <= 8


def test_a_named_algorithm_regroups_the_samples(shards):
    batch = batches(shards, max_tokens_per_mb=WIDTH, packing_algorithm="ffd")[0]
    lengths = batch.sequences.length
    expected = streampack.allocate_micro_batches(
        lengths, streampack.MicroBatchSpec(WIDTH, batch.micro_batch_count)
    )
    assert [m.sequences.length.tolist() for m in batch.micro_batches()] == [
        lengths[list(group)].tolist() for group in expected
    ]


def test_rows_that_are_mostly_empty_are_joined(shards):
    batch = batches(shards, packing={"packing_buffer_size": None}, batch_size=16, max_tokens_per_mb=WIDTH)[0]
    assert len(batch.micro_batches()) < 10


def test_more_passes_than_packs_all_get_samples(shards):
    micros = batches(shards, batch_size=4, max_tokens_per_mb=WIDTH, n_mbs=6)[0].micro_batches()
    assert len(micros) == 6
    assert all(0 < micro.num_tokens <= WIDTH for micro in micros)


def signature(micro):
    inputs = micro.model_inputs()
    return tuple((name, getattr(value, "shape", value)) for name, value in inputs.items())


@pytest.mark.parametrize(
    ("options", "count", "packs"),
    [
        ({"max_tokens_per_mb": WIDTH}, 8, 1),
        ({"max_tokens_per_mb": 3 * WIDTH, "packing": {"max_sequences_per_bin": 3}}, 4, 2),
        ({"n_mbs_divisor": 3, "packing": {"make_sequence_length_divisible_by": 4}}, 3, 3),
        ({"packing": {"algorithm": "wrapped", "document_masking": False}}, 1, 8),
    ],
)
def test_static_micro_batches_are_all_alike_and_hold_every_sample(shards, options, count, packs):
    steps = [
        batch
        for rank in range(3)
        for batch in batches(shards, rank=rank, world_size=3, static=True, **options)
    ]
    assert len(set(map(signature, steps))) == 1
    assert len({signature(micro) for batch in steps for micro in batch.micro_batches()}) == 1
    for batch in steps:
        micros = batch.micro_batches()
        assert [micro.input_ids.shape for micro in micros] == [(1, packs * WIDTH)] * count
        assert [sample for micro in micros for sample in samples_of(micro)] == samples_of(batch)
        assert sum(int((micro.labels != -100).sum()) for micro in micros) == (batch.labels != -100).sum()
        for micro in micros:
            bounds = micro.cu_seqlens_padded
            assert bounds.unique()[:-1].tolist() == (micro.position_ids[0] == 0).nonzero()[:, 0].tolist()
            assert (bounds[-1], micro.cu_seqlens[-1]) == (packs * WIDTH, micro.num_tokens)
            assert bounds.diff().max() <= micro.max_seqlen


def test_the_last_batch_of_a_stream_is_static_too():
    steps = list(streampack.pack_stream(make_records(40), settings(max_tokens_per_mb=WIDTH, static=True)))
    assert not steps[-1].micro_batches()[-1].num_tokens
    assert {len(batch.micro_batches()) for batch in steps} == {8}
    assert len({signature(micro) for batch in steps for micro in batch.micro_batches()}) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_tokens_per_mb": 48}, "lower packing.max_input_seq_length to 48"),
        ({"packing_algorithm": "kk"}, "shapes vary with mb_spec.packing_algorithm"),
    ],
)
def test_what_cannot_be_static_is_refused(shards, options, words):
    with pytest.raises(ConfigError, match=words):
        batches(shards, static=True, **options)
