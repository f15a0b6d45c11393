"""On the device, a step's loss and gradients are those of its samples run one by one on the host."""

import contextlib
import copy

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from benchmarks import models as sweep
from benchmarks.tiny_models import tiny_model as tiny_architecture
from streampack import PackedLoader, backward, model_logprobs
from tests.cuda.support import DEVICE, never_waiting, relative_error
from tests.groups import logprobs_alone, tiny_model
from tests.integrations.pairs import make_pairs, pair_loader, write_pairs
from tests.media.pictures import models as pictures
from tests.models.packs import take_gradients
from tests.models.test_packed_attention import ALTERNATING, is_proven
from tests.support import make_config

FAMILIES = {
    "llama": {"num_key_value_heads": 2},
    "mistral": {"sliding_window": 14},
    "gemma2": {},
    "gemma3_text": ALTERNATING,
    "gpt2": {},
    "qwen3_moe": {},
    "deepseek_v3": {},
    "gpt_oss": {},
    "lfm2": {},
    "bloom": {},
}
WITH_ROUTERS = {"qwen3_moe", "deepseek_v3", "gpt_oss"}  # in half precision, they may choose another expert
TOLERANCES = {"float32": 1e-4, "autocast": 0.06, "bfloat16": 0.06, "float16": 0.02}  # of the gradients


@pytest.fixture(scope="module")
def configs(data, tmp_path_factory):
    return {"samples": data, "trees": sweep.write_trees(str(tmp_path_factory.mktemp("trees") / "shards"))}


def one_by_one(model, samples):
    total = -sum(logprobs_alone(model, ids).sum() for ids in samples.values())
    (loss := total / sum(len(ids) - 1 for ids in samples.values())).backward()
    return loss.item(), take_gradients(model)


def in_precision(precision):
    dtype = {"autocast": torch.bfloat16, "float16": torch.float16}.get(precision)
    return torch.autocast(DEVICE, dtype) if dtype else contextlib.nullcontext()


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("layout", ["samples", "trees"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_equals_its_samples_alone_and_the_form_is_the_hosts(configs, family, layout, precision):
    config, samples = configs[layout]
    truth = tiny_architecture(family, **{"num_hidden_layers": 4} | FAMILIES[family]).eval()
    sweep.disturb(truth)
    model = copy.deepcopy(truth).to(DEVICE, torch.bfloat16 if precision == "bfloat16" else None)
    scaler = torch.amp.GradScaler(DEVICE, 256, enabled=precision == "float16")
    with in_precision(precision):
        (batch,) = PackedLoader(config, DEVICE, model=model)
        loss = backward(model, batch, scaler=scaler)
    assert batch.input_form.name == PackedLoader(config, model=truth).input_form.name
    assert is_proven(model) == is_proven(truth)
    expected_loss, expected = one_by_one(truth, samples)
    gradients = {name: each / scaler.get_scale() for name, each in take_gradients(model).items()}
    tolerance = TOLERANCES[precision] * (4 if family in WITH_ROUTERS else 1)
    assert loss.item() == pytest.approx(expected_loss, rel=tolerance / 20)
    assert relative_error([gradients[name] for name in expected], expected) < tolerance


@pytest.mark.parametrize("backend", [None, "inductor", "by layer", "checkpointed"])
@pytest.mark.parametrize("layout", ["samples", "trees"])
def test_a_step_never_waits_for_the_device(configs, layout, backend):
    torch.compiler.reset()
    (config, samples), truth = configs[layout], tiny_model("mistral", sliding_window=8, head_dim=64)
    called = model = copy.deepcopy(truth).to(DEVICE).train()
    if backend == "inductor":
        called = torch.compile(model, dynamic=True)
    for layer in model.model.layers if backend == "by layer" else ():
        layer.compile(dynamic=True)
    if backend == "checkpointed":
        model.gradient_checkpointing_enable()
    (batch,) = PackedLoader(config, DEVICE, model=called)
    with torch.autocast(DEVICE, torch.bfloat16):
        backward(called, batch)
        model.zero_grad()
        with never_waiting():
            backward(called, batch)
    assert relative_error(take_gradients(model), one_by_one(truth, samples)[1]) < 0.1


@pytest.mark.parametrize("attention", ["eager", "varlen", "flex_attention"])
@pytest.mark.parametrize("layout", ["samples", "trees"])
def test_log_probs_are_those_of_the_samples_alone_under_any_attention(configs, layout, attention):
    torch.compiler.reset()
    (config, _), truth = configs[layout], tiny_model(head_dim=16)
    model = tiny_model(attention=attention, head_dim=16).to(DEVICE)
    (batch,) = PackedLoader(config, DEVICE, model=model)
    assert not batch.input_form.is_padded
    for micro in batch.micro_batches():
        rows = zip(micro.samples()["input_ids"].unbind(), model_logprobs(model, micro).unbind(), strict=True)
        for ids, row in rows:
            torch.testing.assert_close(row.cpu(), logprobs_alone(truth, ids.cpu()), atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "autocast"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "llava", "gemma3", "idefics3"])
def test_a_step_with_pictures_equals_its_samples_alone(tmp_path, family, precision):
    truth = pictures.tiny_vlm(family)
    model = copy.deepcopy(truth).to(DEVICE)
    loader = {"batch_size": 8, "num_workers": 1}
    config = make_config(pictures.write_samples(tmp_path, family), 128, loader=loader, mb_spec={"n_mbs": 3})
    with in_precision(precision), PackedLoader(config, DEVICE, model=model) as loader:
        (batch,) = loader
        backward(model, batch)
    assert batch.input_form.name == PackedLoader(config, model=truth).input_form.name
    expected = pictures.one_by_one(truth, family, batch.keys)[1]
    # cuDNN's convolutions round float32 to ten bits.
    assert relative_error(pictures.take_gradients(model), expected) < max(TOLERANCES[precision], 0.01)


@pytest.mark.parametrize("share", [False, True])
def test_a_reward_model_trains_as_on_the_host(tmp_path, share):
    config = tiny_model(num_labels=1).config
    truth = AutoModelForSequenceClassification.from_config(config)
    shards, results = write_pairs(tmp_path / "pairs", make_pairs()), []
    for model in (copy.deepcopy(truth).to(DEVICE), truth):
        (loader := pair_loader(shards, share)).set_model(model)
        results.append([backward(model, loader.peek().to(model.device)), *take_gradients(model).values()])
    assert relative_error(*results) < 1e-4


def test_a_batch_on_the_host_goes_to_the_model_and_its_log_probs_come_back(configs):
    (config, samples), truth = configs["samples"], tiny_model()
    model = copy.deepcopy(truth).to(DEVICE)
    (batch,) = PackedLoader(config, model=model)
    assert backward(model, batch).item() == pytest.approx(one_by_one(truth, samples)[0], rel=1e-4)
    torch.testing.assert_close(
        *(model_logprobs(each, batch).values() for each in (model, truth)), atol=1e-4, rtol=0
    )
