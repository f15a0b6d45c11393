"""Cases that each rank runs, in the folder of the data. Megatron's own code does its part."""

import contextlib
import io
import itertools
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tests.integrations.megatron_on_cpus  # noqa: F401

# isort: split
from megatron.core import num_microbatches_calculator as calculator
from megatron.core import parallel_state, utils
from megatron.core.num_microbatches_calculator import get_num_microbatches, update_num_microbatches
from megatron.training import argument_utils, arguments, checkpointing, global_vars, training

from streampack import PackedLoader
from streampack.errors import ConfigError, StateError
from streampack.integrations.megatron import PackedIterator
from tests.integrations.frameworks import code_on_page, on_all_ranks, sequences_of

MODEL = (
    "--num-layers 4 --hidden-size 16 --num-attention-heads 2 --seq-length 32 --max-position-embeddings 32 "
    "--lr 0.001 --tokenizer-type NullTokenizer --vocab-size 600 --transformer-impl local --no-one-logger "
    "--dataloader-type external --eval-iters 1 --eval-interval 5 --micro-batch-size 2"
)
MASKING = "--dataloader-inter-document-masking"
STEPS = "--global-batch-size 8 --train-iters 10"
USUAL = f"{MASKING} {STEPS}"


def launch(flags, iteration=0, samples=None):
    """Sets Megatron's global state as `pretrain` does, after loading the checkpoint of this iteration."""
    global_vars.unset_global_variables()
    parallel_state.destroy_model_parallel()
    with (
        mock.patch.object(sys, "argv", f"pretrain_gpt.py {MODEL} {flags}".split()),
        mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1"),
        mock.patch.object(arguments, "get_device_arch_version", lambda: 9),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        args = arguments.validate_args(arguments.parse_args())
        global_vars.set_global_variables(args, argument_utils.pretrain_cfg_container_from_args(args))
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        context_parallel_size=args.context_parallel_size,
        create_gloo_process_groups=False,
    )
    state = global_vars.get_train_state()
    state.iteration, state.consumed_train_samples = iteration, 8 * iteration if samples is None else samples
    update_num_microbatches(state.consumed_train_samples)
    return args


def iterators_from(provider):
    with mock.patch.object(training, "broadcast_data_flags"):  # it makes a tensor on CUDA
        return training.build_train_valid_test_data_iterators(provider)


def train_iterator(*arguments, **options):
    return iterators_from(lambda _: (PackedIterator("pretrain.yaml", *arguments, **options), None, None))[0]


def get_batch(iterator):
    """As in `pretrain_gpt.py`: the first tensor-parallel rank reads, and shares the batch with the others."""
    args, rank = global_vars.get_args(), parallel_state.get_tensor_model_parallel_rank()
    return utils.get_batch_on_this_tp_rank(
        next(iterator) if rank == 0 else {},
        has_cu_seqlens=args.sft or args.dataloader_inter_document_masking,
        dynamic_cp=False,
        create_attention_mask_in_dataloader=args.create_attention_mask_in_dataloader,
        broadcast_src_rank=parallel_state.get_tensor_model_parallel_src_rank(),
        broadcast_group=parallel_state.get_tensor_model_parallel_group(),
        cp_size=args.context_parallel_size,
        tp_rank=rank,
        micro_batch_size=args.micro_batch_size,
        seq_length=args.seq_length,
        mtp_on_this_rank=False,
    )


def run_steps(iterator, count):
    """Returns the rows of each step on all data-parallel ranks, and saves after each as Megatron does."""
    args, state, steps = global_vars.get_args(), global_vars.get_train_state(), []
    for _ in range(count):
        update_num_microbatches(state.consumed_train_samples)
        rows = [row for _ in range(get_num_microbatches()) for row in get_batch(iterator)["tokens"].tolist()]
        ranks = on_all_ranks(rows)
        if parallel_state.get_data_parallel_world_size() == 1:
            assert ranks.pop() == ranks[0]
        steps.append(sorted(itertools.chain(*ranks)))
        state.iteration += 1
        state.consumed_train_samples += len(steps[-1])
        checkpointing.maybe_save_dataloader_state(
            iterator, state.iteration, getattr(args, "dataloader_save", None)
        )
    dist.barrier()
    return steps


def test_the_manuals_provider_resumes_on_any_mesh():
    provider, saving = code_on_page("needs Megatron's arguments")["provider"], "--save-interval 1 --save"
    launch(f"{USUAL} {saving} unbroken")
    train, validation, _ = iterators_from(provider)
    unbroken, held_out = run_steps(train, 4), [next(validation)["tokens"] for _ in range(4)]
    assert [len(step) for step in unbroken] == [8] * 4 and validation.iterable.loader.config.is_validation
    for number, mesh in enumerate(("tensor-model", "pipeline-model", "context")):
        launch(f"{USUAL} --{mesh}-parallel-size 2 --micro-batch-size 4 --load unbroken {saving} {mesh}", 2)
        assert run_steps(iterators_from(provider)[0], 2 - number % 2) == unbroken[2 : 4 - number % 2]
    launch(f"{USUAL} --load pipeline-model", 3)
    global_vars.get_train_state().consumed_valid_samples = 8
    train, validation, _ = iterators_from(provider)
    assert run_steps(train, 1) == unbroken[3:] and torch.equal(next(validation)["tokens"], held_out[2])


def test_a_resume_needs_its_state_and_its_settings():
    launch(f"{USUAL} --save-interval 1 --save short")
    first = run_steps(train_iterator(), 1)
    launch(f"{USUAL} --load short", 2)
    with pytest.raises(StateError, match=r"iter_0000002.*resume=False"):
        train_iterator()
    assert run_steps(train_iterator(resume=False), 1) == first
    launch(f"{USUAL} --load short --seq-length 64 --max-position-embeddings 64", 1)
    with pytest.raises(StateError, match="allow_changes"):
        train_iterator()
    assert get_batch(train_iterator(allow_changes=True))["tokens"].shape == (2, 64)


def test_a_schedule_of_batch_sizes_is_followed_and_resumed():
    def schedule(flags, *progress):
        args = launch(f"{USUAL} {flags}", *progress)
        args.step_batch_size_schedule = "0:4 256:8"  # from so many tokens on, so many rows
        calculator.unset_num_microbatches_calculator()
        calculator.init_num_microbatches_calculator(
            rank=args.rank,
            global_batch_size=8,
            micro_batch_size=2,
            data_parallel_size=args.data_parallel_size,
            step_batch_size_schedule=args.step_batch_size_schedule,
            seq_length=32,
        )
        update_num_microbatches(global_vars.get_train_state().consumed_train_samples)
        return train_iterator()

    iterator = schedule("--save-interval 1 --save ramp")
    unbroken = run_steps(iterator, 4)
    assert list(map(len, unbroken)) == [4, 4, 8, 8] and iterator.iterable.loader.layout.global_batch_size == 8
    for done in (1, 2):
        assert (
            run_steps(schedule("--load ramp --tensor-model-parallel-size 2", done, 4 * done), 2)
            == unbroken[done:][:2]
        )


def test_a_virtual_pipeline_resumes_by_counting():
    flags = f"{USUAL} --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
    flags += " --save-interval 1 --save virtual"
    args = launch(flags)
    unbroken = run_steps(train_iterator(), 3)
    assert not getattr(args, "dataloader_save", None)
    launch(flags, 2)
    assert run_steps(train_iterator(), 1) == unbroken[2:]
    launch(flags, 2, samples=12)
    with pytest.raises(StateError, match="virtual pipeline"):
        train_iterator()


def test_megatron_finds_each_sample_with_its_targets():
    launch(f"{STEPS} --sft --no-create-attention-mask-in-dataloader --context-parallel-size 2")
    config = {"data": {"sources": [{"path": "masked", "max_passes": 1}]}}
    iterator, found = PackedIterator(config), []
    for batch in iterator:
        assert batch["max_seqlen"].dtype == batch["cu_seqlens"].dtype == torch.int32
        batch = utils.flatten_batch_for_packed_sequences(batch)
        bounds = batch["cu_seqlens_padded"][0]
        assert not (bounds % 4).any() and bounds.diff().max() == batch["max_seqlen"] and bounds[-1] == 64
        targets = batch["labels"].where(batch["loss_mask"] == 1, -100)
        parts = (
            each[0].split(bounds.diff().tolist())
            for each in (batch["tokens"], targets, batch["position_ids"])
        )
        for ids, targets, positions in zip(*parts, strict=True):
            assert positions.tolist() == list(range(len(ids))) and (targets[ids == 0] == -100).all()
            found += [(ids[ids > 0].tolist(), targets[ids > 0].tolist())] * bool(ids.any())
    batches = PackedLoader(iterator.loader.config, rank=0, world_size=1)
    assert found == [
        (ids.tolist(), targets.tolist()) for batch in batches for ids, targets in sequences_of(batch)
    ]
    assert len(found) == 25


def test_joined_rows_are_those_of_megatrons_own_dataset():
    from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids

    launch(f"{STEPS} --tensor-model-parallel-size 2")
    joined = [
        "packing.algorithm=wrapped",
        "packing.document_masking=false",
        "data.sources=few",
        "data.shuffle=false",
    ]
    batch, text = get_batch(train_iterator(joined)), torch.arange(65)
    mask, loss_mask, positions = _get_ltor_masks_and_position_ids(text[:32], 0, False, False, False, True)
    expected = {"tokens": text[:-1].view(2, 32), "labels": text[1:].view(2, 32)}
    same_in_rows = {"attention_mask": mask, "loss_mask": loss_mask, "position_ids": positions}
    expected |= {name: torch.stack([each, each]) for name, each in same_in_rows.items()}
    torch.testing.assert_close({name: each for name, each in batch.items() if each is not None}, expected)


def test_what_megatron_would_get_wrong_is_refused():
    args = launch(USUAL)
    for words, overrides, changes in (
        ("--seq-length is 32", ["packing.max_input_seq_length=64"], {}),
        ("global batch size of 8", ["loader.global_batch_size=4"], {}),
        ("see each other", [], {"dataloader_inter_document_masking": False}),
        ("--dataloader-type external", [], {"dataloader_type": "single"}),
        ("--eod-mask-loss", [], {"eod_mask_loss": True}),
        ("vocabulary of 100", [], {"padded_vocab_size": 100}),
    ):
        with mock.patch.dict(vars(args), changes), pytest.raises(ConfigError, match=words):
            next(PackedIterator("pretrain.yaml", overrides, args=args))
