"""Under `backward`, a stock sdpa model attends inside samples only, if that is proven to be the same."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from transformers import TrainingArguments, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from benchmarks import models as sweep
from benchmarks.tiny_models import tiny_model as tiny_architecture
from streampack import PackedLoader, backward, model_logprobs, model_loss
from streampack.integrations.trainer import PackedTrainer
from streampack.models import flash, varlen
from streampack.models.attention import packed_attention
from streampack.models.backward import forward_passes
from streampack.models.routers import router_loss, taking_router_logits
from tests.groups import tiny_model
from tests.media.pictures.models import tiny_vlm, write_samples
from tests.models.packs import take_gradients
from tests.models.test_varlen import documented_kernel, use_kernel
from tests.support import make_config


@pytest.fixture(scope="module")
def configs(data, tmp_path_factory):
    trees = sweep.write_trees(str(tmp_path_factory.mktemp("trees") / "shards"))[0]
    return {"samples": data[0], "rows": data[0] | {"mb_spec": {}}, "trees": trees}


@pytest.fixture
def key_counts(monkeypatch):
    """For each call of sdpa, its number of keys."""
    keys, attend = [], F.scaled_dot_product_attention

    def watched(query, key, *arguments, **options):
        keys.append(key.shape[-2])
        return attend(query, key, *arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    return keys


def first_batch(config, model, device=None):
    with PackedLoader(config, device, model=model) as loader:
        return next(iter(loader))


def own_gradients(model, batch):
    for micro in forward_passes(batch):
        model_loss(model, micro).backward()
    return take_gradients(model)


def assert_as_with_own_attention(model, batch, called=None, tolerance=1e-4):
    expected = own_gradients(model, batch)
    backward(model if called is None else called, batch)
    torch.testing.assert_close(take_gradients(model), expected, atol=tolerance, rtol=10 * tolerance)


def longest_path(micro):
    return int(micro.position_ids.max()) + 1


def is_proven(model):
    with packed_attention(model) as has_held:
        return has_held


ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "changes", "layout"),
    [
        ("llama", {"num_key_value_heads": 2}, "rows"),
        ("mistral", {"sliding_window": 14}, "samples"),  # longer than the proof's samples
        ("gemma3_text", ALTERNATING, "samples"),
        ("gemma3_text", ALTERNATING, "trees"),
        ("llama4_text", {"no_rope_layers": [1, 0], "num_hidden_layers": 2}, "samples"),  # chunks
        ("deepseek_v3", {"num_hidden_layers": 2}, "trees"),
        ("gpt2", {}, "rows"),
        ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}, "rows"),
    ],
)
def test_it_gives_the_models_own_gradients_and_attends_inside_samples_only(
    configs, key_counts, architecture, changes, layout
):
    model = tiny_architecture(architecture, "sdpa", **changes).eval()
    sweep.disturb(model)
    batch = first_batch(configs[layout], model)
    assert batch.is_tree == (layout == "trees")
    assert_as_with_own_attention(model, batch)
    key_counts.clear()
    backward(model, batch)
    assert max(key_counts) <= max(longest_path(micro) for micro in forward_passes(batch))
    assert len(key_counts) >= len(batch.keys) * model.config.num_hidden_layers


@pytest.mark.slow
@pytest.mark.parametrize(("family", "is_packed"), [("qwen2_5_vl", True), ("llava", True), ("gemma3", False)])
def test_towers_and_pictures_that_attend_both_ways_keep_their_attention(
    tmp_path, monkeypatch, family, is_packed
):
    model, calls = tiny_vlm(family), []
    batch = first_batch(make_config(write_samples(tmp_path, family), 128, loader={"batch_size": 4}), model)
    assert_as_with_own_attention(model, batch)
    monkeypatch.setattr(varlen, "has_kernel", lambda *_: calls.append(1))
    backward(model, batch)
    assert len(calls) == is_packed * model.config.get_text_config().num_hidden_layers


@pytest.mark.slow
def test_the_trainer_attends_inside_samples_only(configs, key_counts, tmp_path):
    model = tiny_model()
    arguments = TrainingArguments(tmp_path, max_steps=1, report_to="none", save_strategy="no", use_cpu=True)
    loader = PackedLoader(configs["samples"])
    PackedTrainer(model, arguments, train_dataset=loader).train()
    assert max(key_counts) <= max(sweep.LENGTHS) + 1 < 64


def with_another_rule(monkeypatch):
    """Its tokens see only 20 slots back, which neither its config nor a short pass shows."""
    from transformers.models.llama import modeling_llama

    def create(**options):
        return masking_utils.create_causal_mask(**options, and_mask_function=lambda b, h, q, k: q - k < 20)

    monkeypatch.setattr(modeling_llama, "create_causal_mask", create)
    return tiny_model()


def with_a_layer_that_reads_the_mask(monkeypatch):
    def scale(_, arguments, options, output):
        mask = options["attention_mask"]
        return output * (1 if mask is None else 2 - (mask.dtype == torch.bool))

    model = tiny_model()
    model.model.layers[0].register_forward_hook(scale, with_kwargs=True)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        with_another_rule,
        with_a_layer_that_reads_the_mask,
        lambda _: tiny_architecture("falcon", "sdpa"),  # calls sdpa by itself
        lambda _: tiny_architecture("gpt_oss", num_hidden_layers=2),  # sinks
        lambda _: tiny_architecture("gemma2", num_hidden_layers=2),  # a soft cap
    ],
)
def test_a_model_for_which_the_proof_fails_keeps_its_attention(configs, monkeypatch, make):
    model = make(monkeypatch).eval()
    assert not is_proven(model)
    assert_as_with_own_attention(model, first_batch(configs["samples"], model))


def test_the_proof_is_three_short_passes_and_is_repeated_only_for_other_settings():
    model, widths = tiny_model("mistral", sliding_window=4096), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: widths.append(given[0].numel()))
    assert is_proven(model) and is_proven(model) and widths == [12] * 3
    model.config.sliding_window = 3
    assert is_proven(model) and len(widths) == 6


def test_other_calls_inside_and_the_model_after_an_error_are_as_they_were(configs):
    model, ids = tiny_model(), torch.arange(5, 29).view(2, 12)
    inputs = first_batch(configs["rows"], model).model_inputs(labels=False)

    def calls():
        mask = torch.tensor([[0] * 5 + [1] * 7, [1] * 12])
        tokens = model.generate(ids, attention_mask=mask, max_new_tokens=3, do_sample=False)
        unmasked = model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"])).logits
        return tokens, unmasked, model(**inputs, token_type_ids=inputs["input_ids"] * 0).logits

    expected, config = calls(), copy.deepcopy(vars(model.config))
    with pytest.raises(KeyboardInterrupt), packed_attention(model), packed_attention(model):
        torch.testing.assert_close(calls(), expected, atol=0, rtol=0)
        assert vars(model.config) == config
        raise KeyboardInterrupt
    assert ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_routers_loss_is_as_it_was(configs, key_counts):
    model = tiny_model("mixtral", num_local_experts=2)
    inputs = first_batch(configs["rows"], model).model_inputs(labels=False) | {"output_router_logits": True}
    expected = model(**inputs).aux_loss
    with packed_attention(model) as has_held:
        key_counts.clear()
        torch.testing.assert_close(model(**inputs).aux_loss, expected)
    assert has_held and len(key_counts) >= 2 * len(sweep.LENGTHS)


def test_a_mask_that_the_caller_has_edited_is_followed(configs):
    model = tiny_model()
    inputs = first_batch(configs["trees"], model).model_inputs(labels=False)
    inputs["attention_mask"].zero_()
    expected = model(**inputs).logits
    with packed_attention(model):
        assert torch.equal(model(**inputs).logits, expected)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_attends_again_with_a_kernel_that_is_first_used_inside_it(
    configs, monkeypatch, reentrant
):
    calls = use_kernel(monkeypatch, documented_kernel)
    model = tiny_model("gpt2", attn_pdrop=0, resid_pdrop=0, embd_pdrop=0).train()  # its mask is positional
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = first_batch(configs["trees"], model)
    assert_as_with_own_attention(model, batch)
    with torch.autocast("cpu"):
        assert_as_with_own_attention(model, batch, tolerance=0.02)
        calls.clear()
        backward(model, batch)
    assert len(calls) == 2 * model.config.num_hidden_layers * batch.micro_batch_count


@pytest.mark.slow
def test_a_compiled_model_is_one_graph_for_all_lengths(configs):
    torch.compiler.reset()
    model, counter = tiny_model(num_hidden_layers=1), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    batch = first_batch(configs["samples"] | {"mb_spec": {"n_mbs": 3}}, compiled)
    assert len({(len(micro.keys), micro.max_seqlen) for micro in batch.micro_batches()}) == 3
    assert_as_with_own_attention(model, batch, compiled)
    assert counter.frame_count <= 2  # a sample alone has no seq_idx


@pytest.mark.parametrize("layout", ["rows", "trees"])
def test_a_pass_reads_nothing_from_the_device_and_is_one_call_a_layer(configs, monkeypatch, layout):
    """No value can be read on `meta`, where torch's own kernel gives the shapes."""
    calls = use_kernel(monkeypatch, flash.forward, "meta")
    monkeypatch.setattr(varlen, "kernel_works", lambda *_: True)
    model = tiny_model("mistral", sliding_window=8).bfloat16()
    micro = forward_passes(first_batch(configs[layout], model))[0].to("meta")
    with packed_attention(model):
        model.to("meta")(**micro.model_inputs(labels=False)).logits.sum().backward()
    assert [call.keys_back for call in calls] == [7, 7]


class FirstExpert(torch.nn.Module):
    """transformers' own experts read their loads from the device, unless it is a GPU."""

    def forward(self, hidden, chosen, weights):
        return hidden * weights[:, :1].to(hidden.dtype)


@pytest.mark.parametrize("layout", ["rows", "trees"])
def test_nor_does_a_pass_with_a_routers_loss(configs, monkeypatch, layout):
    calls = use_kernel(monkeypatch, flash.forward, "meta")
    monkeypatch.setattr(varlen, "kernel_works", lambda *_: True)
    model = tiny_model("mixtral")
    for layer in model.model.layers:
        layer.mlp.experts = FirstExpert()
    micro = forward_passes(first_batch(configs[layout], model.bfloat16()))[0].to("meta")
    model.config.output_router_logits = True
    with packed_attention(model):
        model.to("meta")(**micro.model_inputs(labels=False)).aux_loss.backward()
        model_loss(model, micro).backward()
        with taking_router_logits(model, are_needed=True) as logits:
            model_logprobs(model, micro)
        router_loss(model, logits, micro).backward()
    assert len(calls) == 3 * 2 and micro.is_tree == (layout == "trees")


def test_without_a_spec_a_model_that_takes_one_row_gets_no_wider_one(configs):
    model = tiny_model()
    batch = first_batch(configs["rows"], model)
    expected, widths = own_gradients(model, batch), []
    batch.context.form = batch.input_form.without_boundaries()
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: widths.append(given[0].numel()))
    backward(model, batch, probe=False)
    assert len(widths) == len(batch.input_ids) and max(widths) <= batch.input_ids.shape[1]
    torch.testing.assert_close(take_gradients(model), expected)
