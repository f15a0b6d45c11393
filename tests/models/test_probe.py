"""The loader finds the form that a model needs, and the model then gives what it gives unpacked."""

import functools
import logging
import pickle
import random

import numpy as np
import peft
import pytest
import torch
import transformers

from benchmarks import models as sweep
from benchmarks.tiny_models import tiny_model
from streampack import PackedDataset, PackedLoader, load_config, model_loss, pack_stream
from streampack.errors import ConfigError
from tests.examples.launch import free_port, run_python
from tests.models import toys
from tests.models.packs import assert_trains_as_unpacked
from tests.support import make_config, write_lengths

PACKED, PADDED = "packed rows", "padded rows"
PLANES, MASK = "packed rows with four planes of positions", "packed rows with an explicit mask"


def form_of(model, data, *overrides):
    return PackedLoader(load_config(data[0], overrides), model=model).input_form


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "form"),
    [
        ("mistral", PACKED),  # with a sliding window
        ("gpt2", PACKED),  # learned positions
        ("mixtral", PACKED),
        ("qwen2_5_vl", PLANES),
        ("mpt", MASK),
        ("bloom", PADDED),
        ("mamba", PADDED),
        ("lfm2", PADDED),  # a hybrid that raises for seq_idx without its kernel
        ("qwen3_next", PADDED),
        ("roberta", PADDED),  # its positions start at 2
        ("marian", PADDED),  # its own loss is not shifted
    ],
)
def test_each_kind_of_architecture_trains_as_unpacked(data, architecture, form):
    model = tiny_model(architecture)
    loader = PackedLoader(data[0], model=model)
    assert loader.input_form.name == form
    assert_trains_as_unpacked(model, loader, data[1])


def test_the_sweep_passes_what_is_right_and_fails_what_leaks(monkeypatch, capsys):
    monkeypatch.setattr(sweep, "quieten", lambda: None)
    with pytest.raises(SystemExit, match=r"^0$"):
        sweep.main(["llama", "bloom"])
    assert "2 of 2 equal" in capsys.readouterr().out
    monkeypatch.setattr(PackedLoader, "set_model", lambda *_, **__: None)
    monkeypatch.setattr("streampack.model_loss", functools.partial(model_loss, probe=False))
    with pytest.raises(SystemExit, match=r"Wrong: bloom$"):
        sweep.main(["llama", "bloom"])


@pytest.mark.parametrize(
    ("kind", "form", "one_row"),
    [
        (toys.Convolution, PADDED, False),
        (toys.WithSeqIdx, PACKED, False),
        (toys.OneRowOnly, PACKED, True),
        (toys.NeedsPositions, PACKED, False),
    ],
)
def test_models_of_ones_own_are_judged_by_what_they_do(data, kind, form, one_row):
    model = kind()
    loader = PackedLoader(data[0], model=model)
    assert (loader.input_form.name, loader.input_form.one_row) == (form, one_row)
    assert_trains_as_unpacked(model, loader, data[1])


def test_the_form_and_its_reason_are_logged(data, caplog):
    with caplog.at_level(logging.INFO, "streampack"):
        form_of(tiny_model("llama"), data), form_of(tiny_model("bloom"), data)
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("INFO", "LlamaForCausalLM gets packed rows, because its samples stay apart in them."),
        (
            "WARNING",
            "BloomForCausalLM gets padded rows, because in plain packed rows a sample changes the ones "
            "after it.",
        ),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_a_leak_is_told_from_bf16_rounding(data, autocast):
    faint = {PADDED: toys.Convolution(strength=1e-5), PACKED: toys.WithSeqIdx(strength=1e-5)}
    for form, model in [*faint.items(), (PACKED, tiny_model("mixtral")), (PADDED, tiny_model("jamba"))]:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            assert form_of(model if autocast else model.bfloat16(), data).name == form


def test_a_leak_is_told_from_dropout_even_if_that_is_always_on(data):
    assert form_of(tiny_model("gpt2", resid_pdrop=0.5).train(), data).name == PACKED
    assert form_of(toys.WithSeqIdx(dropout=0.3), data).name == PACKED
    assert form_of(toys.Convolution(dropout=0.3), data).name == PADDED


def test_where_a_leak_could_not_be_seen_rows_are_padded(data):
    assert "a leak could not be seen" in form_of(toys.Blind(strength=0.0), data).reason
    loader = PackedLoader(data[0])
    loader.set_model(tiny_model("llama"), padded=True)
    assert str(loader.input_form) == "padded rows, because they were asked for"


def test_a_model_that_is_not_causal_gets_padded_rows_or_is_refused(data):
    model = tiny_model("bert", is_decoder=False)
    loader = PackedLoader(data[0], model=model)
    assert "it is not causal" in loader.input_form.reason
    assert_trains_as_unpacked(model, loader, data[1])
    with pytest.raises(ConfigError, match="No input form is right for HeedsWidth"):
        form_of(toys.HeedsWidth(), data)


def test_an_explicit_mask_never_overrules_a_window_that_the_probe_cannot_reach(data):
    assert form_of(tiny_model("mpt", sliding_window=40), data).name == MASK
    assert form_of(tiny_model("mpt", sliding_window=39), data).name == PADDED


def test_rows_wider_than_a_model_can_take_are_not_packed(data):
    model = tiny_model("gpt_neo", max_position_embeddings=64)
    assert form_of(model, data, "mb_spec.max_tokens_per_mb=64").name == PACKED
    loader = PackedLoader(data[0], model=model)
    assert "rows it raises RuntimeError" in loader.input_form.reason
    assert_trains_as_unpacked(model, loader, data[1])


@pytest.mark.parametrize("make", [lambda: tiny_model("rwkv", rescale_every=1), lambda: toys.Convolution(0.5)])
def test_the_probe_leaves_no_trace(data, make):
    model = make().train()
    first, *_, last = model.children()
    last.eval()
    next(first.parameters()).grad = torch.ones_like(next(first.parameters()))

    def everything():
        hooks = sum(len(module._forward_pre_hooks) for module in model.modules())
        gradients = [None if weight.grad is None else weight.grad.tolist() for weight in model.parameters()]
        randomness = random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()
        values = {name: value.tolist() for name, value in model.state_dict().items()}
        return values, gradients, [module.training for module in model.modules()], randomness, hooks

    before = everything()
    form_of(model, data)
    assert everything() == before and torch.is_grad_enabled()


def test_a_compiled_model_is_probed_without_compiling(data):
    def refuse(*_):
        raise AssertionError("compiled")

    assert form_of(torch.compile(tiny_model("bloom"), backend=refuse), data).name == PADDED
    model = tiny_model("llama")
    for layer in model.model.layers:
        layer.compile(backend=refuse)
    assert form_of(model, data).name == PACKED


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(
    ("adapter", "form"),
    [
        (peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"), PACKED),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6), PADDED),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6), PADDED),
    ],
    ids=["lora", "prompt", "prefix"],
)
def test_adapters_train_as_unpacked(data, adapter, form):
    model = peft.get_peft_model(tiny_model("llama"), adapter)
    loader = PackedLoader(data[0], model=model)
    assert (loader.input_form.name, loader.input_form.max_positions) == (form, None)
    assert_trains_as_unpacked(model, loader, data[1])
    loader.rewind()
    with torch.no_grad():
        assert sweep.largest_error(model, loader, data[1]) < 1e-4


def test_ids_beyond_the_embeddings_are_refused(data):
    largest = max(ids.max() for ids in data[1].values())
    form_of(tiny_model("llama", vocab_size=int(largest) + 1, bos_token_id=1, eos_token_id=2), data)
    with pytest.raises(
        ConfigError, match=f"token id {largest}, but LlamaForCausalLM has embeddings for {largest}"
    ):
        form_of(tiny_model("llama", vocab_size=int(largest), bos_token_id=1, eos_token_id=2), data)
    with pytest.raises(ConfigError, match=r"padded with the token id 256.*packing\.pad_token_id"):
        form_of(toys.Convolution(), data, "packing.pad_token_id=256")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "setting"), [("gpt2", "n_positions"), ("opt", "max_position_embeddings")]
)
def test_samples_beyond_the_learned_positions_are_refused_and_wider_rows_are_not(data, architecture, setting):
    with pytest.raises(ConfigError, match=r"takes 40 positions.*learned 39.*max_input_seq_length"):
        form_of(tiny_model(architecture, **{setting: 39}), data)
    model = tiny_model(architecture, **{setting: 40})
    loader = PackedLoader(load_config(data[0], ["loader.batch_size=6"]), model=model)  # with empty rows of 64
    assert loader.input_form.name == PACKED
    assert_trains_as_unpacked(model, loader, data[1])


def test_padded_rows_fit_the_learned_positions_where_each_pack_has_one_sample(tmp_path):
    samples = {
        key: written_sample["input_ids"].tolist()
        for key, written_sample in write_lengths(tmp_path, [2]).items()
    }
    model = tiny_model("gpt2", n_positions=40)
    loader = PackedLoader(make_config(tmp_path, 64, loader={"batch_size": 2}))
    loader.set_model(model, padded=True)
    assert_trains_as_unpacked(model, loader, samples)


def test_only_the_samples_that_arrive_must_fit_the_positions(tmp_path, data):
    write_lengths(tmp_path, [20, 30, 100])
    config = make_config(tmp_path, packing={"overlong": "drop"})
    PackedLoader(config, model=tiny_model("gpt2", n_positions=30))
    assert form_of(tiny_model("llama", max_position_embeddings=16), data).max_positions is None
    tuned = peft.get_peft_model(
        tiny_model("gpt2", n_positions=35),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6),
    )
    with pytest.raises(ConfigError, match=r"takes 30 positions.*learned 29"):
        PackedLoader(config, model=tuned)


def test_what_cannot_be_probed_is_refused_with_its_error(data):
    with pytest.raises(ConfigError, match="model is a str"):
        form_of("gpt2", data)
    with pytest.raises(ConfigError, match=r"Linear cannot be probed.*raises TypeError") as raised:
        form_of(torch.nn.Linear(2, 2), data)
    assert isinstance(raised.value.__cause__, TypeError)
    with pytest.raises(ConfigError, match="cannot be probed"):
        form_of(tiny_model("llama").to("meta"), data)


def test_a_model_with_a_config_of_its_own_is_called_by_its_own_name(data):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model.config = {"layers": 1}
    with pytest.raises(ConfigError, match="Sequential cannot be probed"):
        form_of(model, data)


@pytest.mark.slow
def test_the_dataset_and_the_stream_take_a_model_too(data):
    model, records = tiny_model("bloom"), [{"input_ids": ids} for ids in data[1].values()]
    loader = torch.utils.data.DataLoader(PackedDataset(data[0], model=model), batch_size=None, num_workers=1)
    assert_trains_as_unpacked(model, loader, data[1])
    stream = pack_stream(records, 64, batch_size=4, max_tokens_per_mb=64, model=model)
    assert_trains_as_unpacked(model, stream, data[1])
    with pytest.raises(ConfigError, match="Sample '1' has the token id 256"):
        list(pack_stream([{"input_ids": [5]}, {"input_ids": [256]}], 64, model=model))
    with pytest.raises(ConfigError, match="Sample '3' takes 40 positions"):
        list(pack_stream(records, 64, model=tiny_model("gpt2", n_positions=39)))


@pytest.mark.slow
@pytest.mark.long
def test_ranks_agree_under_ddp_and_fsdp(tmp_path):
    sweep.write_samples(str(tmp_path / "shards"))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    output = run_python(*torchrun, "--master-port", free_port(), "-m", "tests.models.ranks", tmp_path)
    assert output.count("all held") == 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("architecture", "settings"), [("prophetnet", {"init_std": 0.1}), ("cpmant", {})])
def test_a_model_that_heeds_the_rows_width_is_refused_in_any_precision(data, architecture, settings, dtype):
    with pytest.raises(ConfigError, match="No input form is right"):
        form_of(tiny_model(architecture, **settings).to(dtype), data)


def test_float32_weights_with_flash_attention_are_probed_as_they_must_train(data):
    def as_flash_does(_, arguments, output):
        if output.dtype == torch.float32:
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")

    model = toys.WithSeqIdx()
    model.config = transformers.PreTrainedConfig(attn_implementation="flash_attention_2")
    model.mix.register_forward_hook(as_flash_does)
    assert form_of(model, data).name == PACKED and not torch.is_autocast_enabled("cpu")
