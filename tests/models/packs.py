"""Batches whose rows are known, and tiny stock models."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from benchmarks import models as sweep
from streampack import PackedLoader, model_loss
from streampack.models.runner import logits_of
from tests.models import toys
from tests.support import make_config, make_samples, write_dataset

# Rows of 32: [5, 1, 7, 3] with a tail, one exactly full, [20, 9], [14], and two of filler.
LENGTHS = [5, 1, 7, 3, 32, 20, 9, 14]


def load_batch(folder, samples, width, multiple, batch_size, **sections):
    """All the samples, in order, in one batch."""
    write_dataset(folder, [samples])
    packing = {"algorithm": "concatenative", "make_sequence_length_divisible_by": multiple}
    config = make_config(
        folder, width, data={"shuffle": False}, packing=packing, loader={"batch_size": batch_size}, **sections
    )
    with PackedLoader(config) as loader:
        (batch,) = loader
    return batch


def awkward_batch(folder, multiple=4):
    """The batch of LENGTHS and its samples by key. Its last two micro-batches are dummies."""
    samples = make_samples(LENGTHS)
    batch = load_batch(folder, samples, 32, multiple, 6, mb_spec={"n_mbs": 10})
    return batch, {sample["__key__"]: sample for sample in samples}


def real_spans(batch):
    """Each sample's key, and where it lies in the flattened batch."""
    bounds = zip(batch.cu_seqlens_padded[:-1].tolist(), batch.cu_seqlens.diff().tolist(), strict=True)
    spans = [slice(start, start + length) for start, length in bounds if length]
    return list(zip(batch.keys, spans, strict=True))


def stock_model(name, attention):
    """With the default of a cache, and weights large enough that a leak shows."""
    torch.manual_seed(0)
    shared = {"vocab_size": 256, "initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0}
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "llama":
        config = LlamaConfig(intermediate_size=32, **sizes, **shared)
    else:
        config = GPT2Config(n_positions=32, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **sizes, **shared)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


def assert_logits_as_alone(model, logits, batch, samples):
    assert logits.isfinite().all()
    for key, span in real_spans(batch):
        alone = model(torch.tensor(samples[key]["input_ids"]).long()[None]).logits[0]
        torch.testing.assert_close(logits.flatten(0, 1)[span], alone, atol=1e-4, rtol=0)


def take_gradients(model):
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return gradients


def assert_trains_as_unpacked(model, loader, samples):
    """Loss and gradients, of the whole batch and of its micro-batches."""
    sweep.disturb(model.eval())
    expected = 0
    for ids in map(torch.tensor, samples.values()):
        more = (
            {"position_ids": torch.arange(len(ids))[None]} if isinstance(model, toys.NeedsPositions) else {}
        )
        logits = logits_of(model(input_ids=ids[None], **more))[0, -len(ids) : -1]
        expected += F.cross_entropy(logits, ids[1:], reduction="sum")
    (batch,) = loader
    expected = expected / batch.global_loss_tokens
    expected.backward()
    gradients = take_gradients(model)
    for parts in ([batch], batch.micro_batches()):
        loss = sum(model_loss(model, part) for part in parts)
        loss.backward()
        torch.testing.assert_close(loss, expected, atol=2e-5, rtol=0)
        torch.testing.assert_close(take_gradients(model), gradients, atol=1e-4, rtol=1e-3)
