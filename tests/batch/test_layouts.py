"""Each context-parallel rank's part of a batch, for attention code that is not ours."""

import pytest
import torch

from streampack import MicroBatchSpec, PackedLoader, ShardWriter
from streampack.errors import ConfigError
from streampack.integrations.attention import context_part
from streampack.integrations.megatron import megatron_inputs, packed_seq_params
from tests.support import make_config

LAYOUTS = ["contiguous", "zigzag_row", "zigzag_sample"]


def loader_of(folder, samples, width, packing, **sections):
    with ShardWriter(folder) as writer:
        writer.write_all({"input_ids": ids} for ids in samples)
    sections = {"data": {"shuffle": False}, "loader": {"batch_size": 2}} | sections
    return PackedLoader(make_config(folder, width, packing=packing, **sections))


@pytest.fixture
def batch(tmp_path):
    samples = [[1, 2, 3], [4, 5, 6, 7], list(range(11, 19))]
    packing = {"algorithm": "concatenative", "make_sequence_length_divisible_by": 4}
    return loader_of(tmp_path, samples, 8, packing, loader={"batch_size": 2, "loss_mean": "sample"}).peek()


@pytest.mark.parametrize(
    ("layout", "ids", "targets"),
    [
        ("contiguous", [[1, 2, 3, 0], [11, 12, 13, 14]], [[2, 3, -100, -100], [12, 13, 14, 15]]),
        ("zigzag_row", [[1, 2, 6, 7], [11, 12, 17, 18]], [[2, 3, 7, -100], [12, 13, 18, -100]]),
        ("zigzag_sample", [[1, 0, 4, 7], [11, 12, 17, 18]], [[2, -100, 5, -100], [12, 13, 18, -100]]),
    ],
)
def test_a_rank_gets_its_slots_with_their_targets_and_weights(batch, layout, ids, targets):
    part = context_part(batch, 0, 2, layout=layout)
    assert (part.input_ids.tolist(), part.targets.tolist()) == (ids, targets)
    assert (part.cu_seqlens.tolist(), part.max_seqlen) == ([0, 4, 8, 16], 8)
    trained = torch.tensor([0] + [2] * 3 + [3] * 7 + [7] * 8)[part.targets.clamp(min=0)]
    torch.testing.assert_close(part.weights, (1 / (3 * trained)).where(trained > 0, 0))


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_row_that_does_not_divide_is_padded(batch, layout):
    parts = [context_part(batch, rank, 3, layout=layout) for rank in range(3)]
    width = 3 * parts[0].input_ids.shape[1]
    assert width == {"contiguous": 9, "zigzag_row": 12}[layout]
    assert parts[0].cu_seqlens.tolist() == [0, 4, width, 2 * width] and parts[0].max_seqlen == width
    targets = torch.cat([part.targets[part.targets >= 0] for part in parts])
    assert sorted(targets.tolist()) == [2, 3, 5, 6, 7, *range(12, 19)]
    assert sum(part.weights.sum() for part in parts).item() == pytest.approx(1)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("cp_size", [1, 2, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_of_one_more_token_give_as_many_inputs_as_megatrons(tmp_path, layout, cp_size, static):
    packing = {"algorithm": "wrapped", "overlap": 1, "document_masking": False}
    spec = {"max_tokens_per_mb": 9, "static": static}
    loader = loader_of(tmp_path, [range(1, 6), range(6, 29)], 9, packing, mb_spec=spec)
    pairs = []
    for batch in loader:
        assert megatron_inputs(batch, 0, cp_size, layout=layout)["input_ids"].shape == (1, 16 // cp_size)
        assert packed_seq_params(batch, cp_size, layout=layout)["cu_seqlens_q"].tolist() == [0, 8, 16]
        for micro in batch.micro_batches():
            params = packed_seq_params(micro, cp_size, layout=layout)
            if static or micro.num_tokens == 9:
                assert (params["total_tokens"], params["max_seqlen_q"]) == (8, 8)
            for rank in range(cp_size):
                inputs = megatron_inputs(micro, rank, cp_size, layout=layout)
                assert inputs["input_ids"].shape == (1, params["total_tokens"] // cp_size)
                kept = inputs["loss_mask"] > 0
                pairs += zip(inputs["input_ids"][kept].tolist(), inputs["labels"][kept].tolist(), strict=True)
    assert sorted(pairs) == [(token, token + 1) for token in range(1, 28)]


def test_each_such_row_in_a_micro_batch_loses_its_last_slot(tmp_path):
    packing = {"algorithm": "wrapped", "overlap": 1, "document_masking": False}
    (micro,) = loader_of(tmp_path, [range(1, 10)], 5, packing).peek().micro_batches(MicroBatchSpec(n_mbs=1))
    part = context_part(micro)
    assert (part.input_ids.tolist(), part.cu_seqlens.tolist()) == ([list(range(1, 9))], [0, 4, 8])
    assert part.targets.tolist() == [list(range(2, 10))]


def test_masked_documents_in_such_rows_are_cut_by_row(tmp_path):
    packing = {"algorithm": "wrapped", "overlap": 1}
    batch = loader_of(tmp_path, [[1, 2, 3], range(4, 10)], 5, packing).peek()
    part = context_part(batch, 0, 2, layout="zigzag_row")
    assert (part.input_ids.tolist(), part.targets.tolist()) == ([[1, 4], [5, 8]], [[2, 5], [6, 9]])
    params = packed_seq_params(batch, 2, layout="zigzag_row", pad_between_seqs=True)
    assert params["cu_seqlens_q"].tolist() == part.cu_seqlens.tolist() == [0, 3, 4, 8]
    with pytest.raises(ConfigError, match="layout='zigzag_row'"):
        megatron_inputs(batch, 0, 2)


def test_a_place_or_a_layout_that_does_not_exist_is_refused(batch):
    with pytest.raises(ConfigError, match=r"layout is 'zigzag'\. Choose from"):
        context_part(batch, 0, 2, layout="zigzag")
    with pytest.raises(ConfigError, match="cp_rank is 1 and cp_size is None"):
        context_part(batch, 1)
