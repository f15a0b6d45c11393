"""Cases that each rank runs, in the folder of the data."""

import functools
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tests.integrations.torchtitan_on_cpus  # noqa: F401

# isort: split
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.data.types import DatasetBuildContext
from torchtitan.components.tokenizer import HuggingFaceTokenizer
from torchtitan.components.validator import Validator
from torchtitan.config.transform import ContextParallelTransform, apply_transforms
from torchtitan.models.common.attention import VarlenInnerAttention
from torchtitan.models.common.attention.cp_attention import UlyssesVarlenInnerAttention
from torchtitan.models.llama3 import build_model_config
from torchtitan_recipes.models import llama3
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from streampack import PackedLoader
from streampack.errors import ConfigError, StateError
from streampack.integrations.torchtitan import PackedDataLoader
from tests.integrations.frameworks import code_on_page, on_all_ranks, sequences_of


def for_cpus(recipe, folder):
    recipe.hf_assets_path, recipe.dump_folder = "tokenizer", folder
    recipe.model.layers, recipe.model.local_compile_regions = recipe.model.layers[:2], []
    recipe.training.disable_cuda_graphs, recipe.training.mixed_precision_param = True, "float32"
    recipe.activation_remat, recipe.debug.seed = None, 0
    recipe.metrics.log_freq, recipe.metrics.enable_tensorboard = 1, False
    recipe.profiler.enable_profiling = False
    return recipe


def train(recipe):
    """Returns the trainer, with its `losses` by step."""
    trainer = recipe.build()
    trainer.losses = {}
    trainer.metrics_processor.log = lambda step, loss, *_, **__: trainer.losses.update({step: loss})
    trainer.metrics_processor.log_validation = lambda loss, step: trainer.losses.update({-step: loss})
    trainer.train()
    trainer.close()
    return trainer


def debug_recipe(folder, microbatch=64, overrides=()):
    recipe = llama3_debugmodel(seq_len=32)
    recipe.dataloader = PackedDataLoader.Config(
        config="pretrain.yaml", overrides=overrides, max_num_documents=microbatch // 8
    )
    recipe.training.num_tokens_per_microbatch_per_dp_rank = microbatch
    recipe.training.num_tokens_per_train_step, recipe.training.steps = 256, 4
    recipe.checkpointer = CheckpointManager.Config(interval=2)
    return for_cpus(recipe, folder)


def build(config="pretrain.yaml", overrides=(), *, context=32, tokens=64, rank=0, ranks=1, **fields):
    return PackedDataLoader.Config(config=config, overrides=overrides, **fields).build(
        dp_world_size=ranks,
        dp_rank=rank,
        tokenizer=HuggingFaceTokenizer(tokenizer_path="tokenizer"),
        max_context_length=context,
        num_tokens_per_microbatch=tokens,
    )


def test_losses_after_a_resume_on_another_mesh_are_those_of_an_unbroken_run():
    unbroken = train(debug_recipe("unbroken"))
    assert unbroken.gradient_accumulation_steps == 2 and unbroken.dataloader.loader.world_size == 2
    if dist.get_rank() == 0:
        shutil.copytree("unbroken/checkpoint/step-2", "resumed/checkpoint/step-2")
    dist.barrier()
    recipe = debug_recipe("resumed", microbatch=128)
    recipe.parallelism.context_parallel_degree = 2
    ulysses = ContextParallelTransform(
        inner_attention_map={VarlenInnerAttention: UlyssesVarlenInnerAttention}
    )
    resumed = train(apply_transforms(recipe, [ulysses]))
    assert resumed.dataloader.loader.world_size == 1
    assert resumed.losses == pytest.approx({step: unbroken.losses[step] for step in (3, 4)}, abs=1e-5)
    assert resumed.dataloader.loader.input_form.costs.full == 12 * recipe.model.dim


def test_the_manuals_recipes_go_from_a_short_context_to_a_long_one():
    recipes = code_on_page("a recipe", SHORT=32, LONG=128, RANKS_PER_ROW=2, STEP_TOKENS=256, STEPS=2)
    with mock.patch.object(
        llama3, "build_model_config", lambda _, **rest: build_model_config("debugmodel", **rest)
    ):
        short, long = (
            train(for_cpus(recipes[name](), "manual")) for name in ("short_context", "long_context")
        )
    assert list(short.losses) == [1, 2] and list(long.losses) == [3, 4]
    first, second = (each.dataloader.loader.stats for each in (short, long))
    assert second.slots == 2 * 256
    consumed = [sum(source.tokens for source in stats.consumed.values()) for stats in (first, second)]
    assert consumed[1] - consumed[0] == second.tokens


def test_a_validator_reads_the_holdout():
    recipe = debug_recipe("validated", overrides=["data.holdout=0.2", "loader.global_batch_size=8"])
    recipe.training.steps, recipe.checkpointer = 1, None
    recipe.validator = Validator.Config(steps=2, dataloader=recipe.dataloader)
    with mock.patch("streampack.integrations.torchtitan.PackedLoader", wraps=PackedLoader) as made:
        assert list(train(recipe).losses) == [1, -1]
    assert [call.args[0].data.split for call in made.call_args_list] == [None, "validation"]


def test_a_step_size_that_is_not_the_recipes_is_refused():
    with pytest.raises(
        ConfigError, match=r"global_batch_size is 4, but .* 4 micro-batches of 2 x 32 .* needs 8"
    ):
        debug_recipe("refused", overrides=["loader.global_batch_size=4"]).build()


def test_microbatches_are_what_torchtitans_collator_makes_of_the_samples():
    config = {"data": {"sources": "masked"}, "packing": {"overlong": "split"}}
    for tokens, depth, multiple in ((64, 0, 1), (48, 2, 4)):
        context = DatasetBuildContext(
            tokenizer=None,
            max_context_length=16,
            num_tokens_per_microbatch=tokens,
            read_options=None,
            num_mtp_layers=depth,
        )
        collate = TextCollator.Config().build(context=context)
        overrides = [f"packing.make_sequence_length_divisible_by={multiple}"]
        ours = build(config, overrides, context=16, tokens=tokens, repeat=False, num_mtp_layers=depth)
        for microbatch, batch in zip(
            ours, PackedLoader(ours.loader.config, rank=0, world_size=1), strict=True
        ):
            expected = collate(
                [TextSequence(input_ids=ids, labels=targets) for ids, targets in sequences_of(batch)]
            )
            for name in (
                "input",
                "labels",
                "positions",
                "padding_mask",
                "loss_token_counts",
                "routing_token_counts",
            ):
                assert torch.equal(getattr(microbatch, name), getattr(expected, name)), name


def test_an_epoch_predicts_every_token_once_within_the_recipes_limits():
    rank = dist.get_rank()
    wrapped = ["packing.algorithm=wrapped"]
    for overrides, tokens, documents in (([], 128, 4), ([], 80, 3), (wrapped, 128, None)):
        overrides = [*overrides, "data.sources=few", "loader.global_batch_size=8"]
        ours = build(
            overrides=overrides, tokens=tokens, rank=rank, ranks=2, repeat=False, max_num_documents=documents
        )
        microbatches = list(ours)
        assert len(set(on_all_ranks(len(microbatches)))) == 1
        targets = [token for each in microbatches for token in each.labels.tolist() if token >= 0]
        assert sorted(functools.reduce(list.__add__, on_all_ranks(targets))) == [
            t for t in range(1, 600) if t % 50
        ]
        for each in microbatches:
            assert each.input.shape == (tokens,) and each.positions.max() < 32
            assert ((each.positions == 0) & ~each.padding_mask).sum() <= (documents or tokens)
            assert torch.equal(each.labels[each.labels >= 0], each.input[each.labels >= 0] + 1)


def test_what_torchtitan_cannot_take_is_refused():
    wrapped = ["packing.algorithm=wrapped"]
    for words, overrides, options in (
        ("do not fill", ["packing.max_input_seq_length=24"], {}),
        ("max_sample_length is 40", ["packing.max_input_seq_length=64", "packing.max_sample_length=40"], {}),
        ("Make that the width", wrapped, {"tokens": 80}),
        ("than wrapped", wrapped, {"max_num_documents": 8}),
        ("may have 2", [], {"max_num_documents": 1}),
        ("max_sequences_per_bin is 9", ["packing.max_sequences_per_bin=9"], {"max_num_documents": 8}),
        ("repeat is True", ["loader.endless=false"], {}),
        ("global_batch_size is 3", ["loader.global_batch_size=3"], {}),
        ("check_tokenizer=False", ["data.sources=bytes"], {}),
    ):
        with pytest.raises(ConfigError, match=words):
            build(overrides=overrides, **options)
    loader = build(overrides=["data.sources=bytes", "loader.global_batch_size=4"], check_tokenizer=False)
    next(iter(loader))
    with pytest.raises(StateError, match="Save between steps"):
        loader.state_dict()
