"""Costs from a model's config, and what depends on the model in even and fixed steps."""

import os

import numpy as np
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounter

from streampack import PackedLoader, backward
from streampack.errors import ConfigError
from streampack.models.costs import model_costs
from streampack.models.runner import text_setting
from tests.models.packs import stock_model, take_gradients
from tests.support import make_config, write_lengths


def costs_of(name, **settings):
    model = torch.nn.Module()
    model.config = transformers.AutoConfig.for_model(name, **settings)
    return model_costs(model)


def test_costs_follow_the_config():
    llama = {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    assert costs_of("llama", **llama) == costs_of("llama", num_hidden_layers=3, **llama) == (53_248, 0, 0)
    assert costs_of("gpt2") == (12 * 768, 0, 0)
    assert costs_of("mistral", sliding_window=4096, **llama) == (0, 53_248, 4096)
    assert costs_of("mixtral", **llama).full == 53_248 + 3 * 14336
    assert costs_of("mamba") == (0, 0, 0)
    gemma = costs_of("gemma3_text", num_hidden_layers=6)
    assert gemma.window and gemma.full == pytest.approx(5 * gemma.windowed, abs=5)
    hybrid, full = (costs_of("qwen3_next", **more) for more in ({}, {"layer_types": ["full_attention"] * 48}))
    assert hybrid.full == pytest.approx(4 * full.full, abs=4)
    assert model_costs(torch.nn.Linear(1, 1)) is None


def test_layers_with_settings_of_their_own_count_by_their_mean():
    two = {"num_hidden_layers": 2}
    layers = {0: {"head_dim": 64}, 1: {"head_dim": 192}}
    assert costs_of("llama", per_layer_config=layers, **two) == costs_of("llama", head_dim=128, **two)
    assert costs_of("gemma4_text").window == 512


def test_layers_with_different_windows_are_refused():
    def window_of(*sizes):
        layers = {number: {"sliding_window": size} for number, size in enumerate(sizes)}
        config = transformers.MistralConfig(num_hidden_layers=2, per_layer_config=layers)
        return text_setting(config, "sliding_window")

    assert window_of(None, 8) == 8
    with pytest.raises(ConfigError, match="layers differ in their sliding_window"):
        window_of(4, 8)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    write_lengths(folder, np.random.default_rng(0).integers(2, 60, 25).tolist() + [64] * 3)
    return folder


def test_the_users_costs_go_before_the_models_and_outlast_new_options(shards):
    model = stock_model("llama", "sdpa")
    loader = PackedLoader(make_config(shards), rank=0, world_size=2, model=model)
    assert loader.feed._schedule.work.costs == model_costs(model) == (224, 0, 0)
    loader.set_options(batch_size=2)
    assert loader.feed._schedule.work.costs == (224, 0, 0)
    config = make_config(shards, loader={"cost": {"token": 5, "attention": 1}})
    assert PackedLoader(config, rank=0, world_size=2, model=model).feed._schedule.work.costs == (5, 0, 0)


def _with_a_model_on_one_rank(rank, shards, folder, results):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.path.exists("/sys/class/net/lo") else "lo0")
    torch.set_num_threads(1)
    outcomes, model = [], None if rank else stock_model("llama", "sdpa")
    costs = [None, {"token": 5, "attention": 1}]
    made = [
        PackedLoader(make_config(shards, loader={"cost": cost}), rank=rank, world_size=2, model=model)
        for cost in costs
    ]
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for loader in made:
        try:
            outcomes.append(len(list(loader)) > 1)
        except ConfigError as error:
            outcomes.append(str(error))
    results.put(outcomes)
    torch.distributed.barrier()


@pytest.mark.slow
def test_ranks_whose_costs_differ_are_stopped(shards, tmp_path):
    results = torch.multiprocessing.get_context("fork").SimpleQueue()
    arguments = shards, tmp_path, results
    torch.multiprocessing.start_processes(_with_a_model_on_one_rank, arguments, 2, start_method="fork")
    differing, agreeing = zip(results.get(), results.get(), strict=True)
    assert agreeing == (True, True)
    (message,) = (outcome for outcome in differing if outcome is not True)
    assert "n^2 / 224" in message and "n^2 / 49,152" in message and "loader.cost" in message


@pytest.mark.slow
@pytest.mark.parametrize("mb_spec", [{"max_tokens_per_mb": 64}, {}])
def test_a_static_run_compiles_once_and_has_the_same_gradients(shards, mb_spec):
    torch.compiler.reset()
    model, counter = stock_model("llama", "sdpa"), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=False)
    static, varying = (
        PackedLoader(make_config(shards, loader={"batch_size": 5}, mb_spec=mb_spec | more), model=model)
        for more in ({"static": True}, {})
    )
    for batch, other in zip(static, varying, strict=True):
        loss, gradients = backward(compiled, batch), take_gradients(model)
        torch.testing.assert_close(loss, backward(model, other))
        torch.testing.assert_close(gradients, take_gradients(model), atol=1e-4, rtol=1e-3)
    assert static.stats.batches > 2 and static.stats.filler_packs
    assert counter.frame_count == 1


def test_padded_rows_cannot_be_static(shards):
    loader = PackedLoader(make_config(shards, mb_spec={"static": True}))
    with pytest.raises(ConfigError, match="this model needs padded rows"):
        loader.set_model(stock_model("llama", "sdpa"), padded=True)
