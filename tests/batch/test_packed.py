import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from streampack import MicroBatchSpec, PackedLoader
from streampack.errors import ConfigError
from streampack.formats.manifest import TokenizerInfo
from tests.support import assert_delivers, make_config, random_lengths, snapshot, write_dataset, write_lengths

TWO = [
    {"__key__": "a", "input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]},
    {"__key__": "b", "input_ids": [4, 5], "loss_mask": [1, 1]},
]


def only_batch(folder, width, packing=None, **sections):
    packing = {"algorithm": "concatenative"} | (packing or {})
    (batch,) = PackedLoader(make_config(folder, width, data={"shuffle": False}, packing=packing, **sections))
    return batch


def rows(jagged):
    return [row.tolist() for row in jagged.unbind()]


def test_an_exactly_full_pack_has_no_empty_sequence(tmp_path):
    batch = only_batch(write_dataset(tmp_path, [TWO]), 5)
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1]]
    assert batch.labels.tolist() == [[-100, 2, 3, -100, 5]]
    assert batch.cu_seqlens.tolist() == batch.cu_seqlens_padded.tolist() == [0, 3, 5]
    assert (batch.keys, batch.num_tokens, batch.global_loss_tokens, batch.max_seqlen) == (["a", "b"], 5, 3, 3)
    assert {batch.input_ids.dtype, batch.labels.dtype, batch.position_ids.dtype} == {torch.int64}
    assert {batch.cu_seqlens.dtype, batch.cu_seqlens_padded.dtype} == {torch.int32}


def test_padding_filler_and_a_long_tail(tmp_path):
    write_dataset(tmp_path, [TWO], tokenizer=TokenizerInfo("t", "f", 10, pad_token_id=5))
    batch = only_batch(tmp_path, 3008, {"make_sequence_length_divisible_by": 4}, loader={"batch_size": 2})
    assert batch.input_ids[0, :9].tolist() == [1, 2, 3, 5, 4, 5, 5, 5, 5]
    assert batch.labels[batch.labels != -100].tolist() == [2, 3, 5]  # a real token with the pad's id trains
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, *range(3004)], list(range(3008))]
    assert (batch.cu_seqlens.tolist(), batch.cu_seqlens_padded.tolist()) == ([0, 3, 5, 5], [0, 4, 3008, 6016])
    samples = batch.samples()
    assert (rows(samples["input_ids"]), rows(samples["labels"])) == (
        [[1, 2, 3], [4, 5]],
        [[-100, 2, 3], [-100, 5]],
    )
    assert only_batch(tmp_path, 8, {"pad_token_id": 0}).input_ids[0, -1] == 0


def test_the_vocabulary_is_the_tokenizers_or_just_holds_the_ids(tmp_path):
    write_dataset(tmp_path / "named", [TWO], tokenizer=TokenizerInfo("t", "f", 10))
    write_dataset(tmp_path / "bare", [TWO])
    assert [PackedLoader(make_config(tmp_path / name)).vocab_size for name in ("named", "bare")] == [10, 6]


def test_micro_batches_are_single_rows_without_a_tail_and_dummies_fill_the_count(tmp_path):
    write_dataset(tmp_path, [TWO])
    batch = only_batch(tmp_path, 64, {"make_sequence_length_divisible_by": 4}, mb_spec={"n_mbs": 3})
    micros = batch.micro_batches()
    assert [micro.input_ids.tolist() for micro in micros] == [[[1, 2, 3, 0]], [[4, 5, 0, 0]], [[0, 0, 0, 0]]]
    assert [micro.cu_seqlens.tolist() for micro in micros] == [[0, 3], [0, 2], [0, 0]]
    assert [(micro.keys, micro.num_tokens, len(micro.samples())) for micro in micros] == [
        (["a"], 3, 1),
        (["b"], 2, 1),
        ([], 0, 0),
    ]
    assert (micros[2].labels.tolist(), micros[2].position_ids.tolist()) == ([[-100] * 4], [[0, 1, 2, 3]])
    assert {(micro.global_loss_tokens, micro.max_seqlen) for micro in micros} == {(3, 4)}
    (whole,) = batch.micro_batches(MicroBatchSpec())
    assert (whole.cu_seqlens.tolist(), whole.cu_seqlens_padded.tolist()) == ([0, 3, 5], [0, 4, 8])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ffd", "kk"])
def test_micro_batches_keep_the_spec_and_every_sample(tmp_path, algorithm):
    samples = write_lengths(tmp_path, random_lengths(400))
    spec = {"max_tokens_per_mb": 50, "n_mbs": 2, "n_mbs_divisor": 3, "packing_algorithm": algorithm}
    packing = {"make_sequence_length_divisible_by": 2}
    cuts = [
        batch.micro_batches()
        for batch in PackedLoader(
            make_config(tmp_path, packing=packing, loader={"batch_size": 5}, mb_spec=spec)
        )
    ]
    assert all(
        len(micros) % 3 == 0 and max(micro.input_ids.shape[1] for micro in micros) <= 50 for micros in cuts
    )
    assert_delivers([micro for micros in cuts for micro in micros], samples)


def test_a_spec_that_cannot_hold_a_sample_fails_at_start_up(tmp_path):
    write_lengths(tmp_path, [9, 3, 80])
    for policy, longest in (("drop", 9), ("truncate", 64)):
        with pytest.raises(
            ConfigError, match=rf"max_tokens_per_mb is 8, but a sample takes up to {longest} "
        ):
            PackedLoader(
                make_config(tmp_path, packing={"overlong": policy}, mb_spec={"max_tokens_per_mb": 8})
            )
    assert (
        len(
            PackedLoader(
                make_config(tmp_path, packing={"overlong": "drop"}, mb_spec={"max_tokens_per_mb": 9})
            )
        )
        == 1
    )
    with pytest.raises(ConfigError, match=r"mb_spec\.granularity is 2"):
        PackedLoader(make_config(tmp_path, 128, mb_spec=MicroBatchSpec(granularity=2).__dict__))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def test_micro_batches_never_read_the_device_and_gather_each_field_once(tmp_path):
    write_dataset(tmp_path, [[sample | {"value": np.ones((len(sample["input_ids"]), 2))} for sample in TWO]])
    batch = only_batch(tmp_path, 8, mb_spec={"n_mbs": 3})
    # The meta device holds no values, so anything that needed one would raise.
    with Operations() as operations:
        micros = batch.to("meta").micro_batches()
    assert operations.names.count("index_select.default") == 4
    assert [(micro.fields["value"].shape, micro.keys) for micro in micros] == [
        (m.fields["value"].shape, m.keys) for m in batch.micro_batches()
    ]
    assert all(
        tensor.is_meta
        for micro in micros
        for tensor in micro.model_inputs().values()
        if torch.is_tensor(tensor)
    )


def test_batches_survive_pickling_and_copying(tmp_path):
    batch = only_batch(write_dataset(tmp_path, [TWO]), 8, mb_spec={"n_mbs": 2})
    for twin in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch), batch.to("cpu")):
        assert list(map(snapshot, [twin, *twin.micro_batches()])) == list(
            map(snapshot, [batch, *batch.micro_batches()])
        )
