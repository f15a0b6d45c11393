"""Variable-length attention gives what sdpa gives, without a mask of width x width."""

import pytest
import torch

from benchmarks import models as sweep
from benchmarks.tiny_models import tiny_model
from streampack import PackedLoader, model_loss, varlen_attention
from tests.models.packs import assert_trains_as_unpacked, take_gradients


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"num_key_value_heads": 2}),
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 2}),
        ("llama4_text", {}),  # chunks
        ("deepseek_v3", {}),  # values are wider than keys
        ("qwen2_5_vl", {}),
    ],
)
def test_it_equals_sdpa_and_attends_inside_samples_only(data, monkeypatch, architecture, changes):
    model = tiny_model(architecture, varlen_attention(), **changes)
    loader = PackedLoader(data[0], model=model)
    assert not loader.input_form.is_padded
    assert_trains_as_unpacked(model, loader, data[1])
    loader.rewind()
    (batch,), widths, attend = loader, [], torch.nn.functional.scaled_dot_product_attention
    micro = batch.micro_batches()[0]

    def watched(query, *arguments, **options):
        widths.append(query.shape[2])
        return attend(query, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    actual = model(**micro.model_inputs(labels=False)).logits
    assert max(widths) == micro.max_seqlen < micro.input_ids.shape[1]
    model.set_attn_implementation("sdpa")
    torch.testing.assert_close(model(**micro.model_inputs(labels=False)).logits, actual, atol=1e-4, rtol=0)
    assert max(widths) == micro.input_ids.shape[1]


def test_padded_batches_and_generation_are_as_with_sdpa():
    ids, mask = torch.randint(5, 200, (2, 12)), torch.tensor([[0] * 5 + [1] * 7, [1] * 12])
    outputs = []
    for attention in ("sdpa", varlen_attention()):
        model = tiny_model("mistral", attention).eval()
        sweep.disturb(model)
        tokens = model.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=False, pad_token_id=0)
        outputs.append((model(ids, attention_mask=mask).logits, tokens))
    torch.testing.assert_close(*outputs, atol=0, rtol=0)


@pytest.mark.slow
def test_it_works_with_gradient_checkpointing_and_compilation(data):
    model = tiny_model("mistral", varlen_attention(), num_hidden_layers=1).train()
    (batch,) = PackedLoader(data[0], model=model)
    model_loss(model, batch).backward()
    expected = take_gradients(model)
    model_loss(torch.compile(model, backend="eager"), batch).backward()
    torch.testing.assert_close(take_gradients(model), expected)
    model.gradient_checkpointing_enable()
    model_loss(model, batch).backward()
    torch.testing.assert_close(take_gradients(model), expected)


def test_a_model_that_sdpa_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="does not support"):
        tiny_model("gpt_oss", varlen_attention())
