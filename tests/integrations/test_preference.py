"""PackedDPOTrainer against TRL's trainer, and through evaluation, checkpoints and stored references."""

import contextlib
import copy
import dataclasses
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import TrainingArguments
from trl import DPOConfig

from streampack import PackedLoader, ShardWriter
from streampack.batch.pairs import chosen_and_rejected
from streampack.errors import ConfigError, InputError
from streampack.integrations._reference import StoredReference
from streampack.integrations.preference import PackedDPOTrainer
from tests.examples.launch import free_port, run_python
from tests.groups import logprobs_alone, tiny_model, write_groups
from tests.integrations.pairs import SETTINGS, make_pairs, outcome, pair_loader, trl_trainer, write_pairs
from tests.support import make_config, write_lengths

PAIRS = make_pairs()

pytestmark = pytest.mark.slow


@pytest.fixture
def shards(tmp_path):
    return write_pairs(tmp_path / "pairs", PAIRS)


@pytest.fixture
def make(tmp_path, shards):
    def trainer(model=None, settings=None, **options):
        args = TrainingArguments(str(tmp_path / "run"), **SETTINGS | (settings or {}))
        options.setdefault("train_dataset", pair_loader(shards))
        return PackedDPOTrainer(model or tiny_model(), args, **options)

    return trainer


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    return {
        loss: outcome(trl_trainer(tiny_model(), tiny_model(seed=1), PAIRS, folder, loss_type=loss))
        for loss in ("sigmoid", "ipo")
    }


def assert_same(saved, expected):
    assert {name: saved[0][name] for name in expected[0] if name != "epoch"} == pytest.approx(
        {name: value for name, value in expected[0].items() if name != "epoch"}, rel=1e-5, abs=1e-4
    )
    torch.testing.assert_close(saved[1], expected[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("loss", "attention", "share", "accumulate", "precompute"),
    [
        ("sigmoid", "sdpa", False, 1, False),
        ("sigmoid", "varlen", True, 4, False),
        ("sigmoid", "eager", True, 1, True),
        ("ipo", "sdpa", True, 2, False),
    ],
)
def test_loss_gradients_and_metrics_equal_trls(
    make, shards, truth, loss, attention, share, accumulate, precompute
):
    trainer = make(
        tiny_model(attention=attention),
        {"gradient_accumulation_steps": accumulate},
        ref_model=tiny_model(seed=1),
        train_dataset=pair_loader(shards, share, 8 // accumulate),
        loss_type=loss,
        precompute_ref_log_probs=precompute,
    )
    assert_same(outcome(trainer), truth[loss])
    assert trainer.train_dataset.input_form.takes_trees == share


@pytest.mark.long
def test_two_ranks_equal_trl(tmp_path, shards, truth):
    place = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    run_python(
        "-m",
        "torch.distributed.run",
        *place,
        "-m",
        "tests.integrations.pairs",
        tmp_path,
        GLOO_SOCKET_IFNAME="lo",
    )
    for saved in torch.load(tmp_path / "results.pt"):
        assert_same(saved, truth["sigmoid"])


def sums(model):
    """[2, pairs] log-probs of the answers, and their lengths."""
    rows = [
        [logprobs_alone(model, pair["prompt_ids"] + pair[side])[len(pair["prompt_ids"]) :] for pair in PAIRS]
        for side in ("chosen_ids", "rejected_ids")
    ]
    return torch.stack([torch.stack([row.sum() for row in side]) for side in rows]), torch.tensor(
        [list(map(len, side)) for side in rows]
    )


def test_simpo_needs_no_reference(make):
    logprobs, lengths = sums(model := tiny_model())
    chosen, rejected = 2 * logprobs / lengths
    (loss := -F.logsigmoid(chosen - rejected - 0.3).mean()).backward()
    trainer = make(loss_type="simpo", beta=2, simpo_gamma=0.3)
    expected = {name: (weight - weight.grad).detach() for name, weight in model.named_parameters()}
    assert_same(outcome(trainer), ({"loss": loss.item()}, expected))
    assert trainer.ref_model is None


def test_a_reference_that_needs_other_rows_is_served_too(make):
    reference = tiny_model("lfm2", layer_types=["conv", "full_attention"])
    chosen, rejected = sums(tiny_model())[0] - sums(reference)[0]
    logged, _ = outcome(make(ref_model=reference))
    assert logged["loss"] == pytest.approx(-F.logsigmoid(0.1 * (chosen - rejected)).mean().item(), abs=1e-4)


@pytest.mark.parametrize("share", [False, True])
def test_without_the_probe_a_stored_reference_is_computed_in_the_loaders_form(make, shards, share):
    model, loader = tiny_model("llama" if share else "bloom", "eager"), pair_loader(shards, share)
    loader.set_model(model)
    assert loader.input_form.takes_trees if share else loader.input_form.is_padded
    logged, _ = outcome(make(model, train_dataset=loader, probe=False, precompute_ref_log_probs=True))
    assert (logged["rewards/chosen"], logged["rewards/rejected"]) == pytest.approx((0, 0), abs=1e-5)


def test_a_reference_is_stored_for_pairs_that_fit_a_micro_batch_only_as_trees(make, tmp_path):
    pair = {"prompt_ids": list(range(1, 41)), "chosen_ids": [5], "rejected_ids": [6]}
    loader = pair_loader(write_pairs(tmp_path / "long", [pair]))
    logged, _ = outcome(make(train_dataset=loader, precompute_ref_log_probs=True))
    assert logged["loss"] == pytest.approx(math.log(2), abs=1e-4)


def test_a_stored_reference_is_not_reused_once_the_model_gets_other_fields(make, tmp_path):
    with ShardWriter(tmp_path / "typed") as writer:
        rows = [{"input_ids": [1, 2, 3, end], "token_type_ids": [7, 7, 8, 8]} for end in (4, 5)]
        writer.write({"sequences": rows})
    for fields in ([], ["token_type_ids"]):
        loader = pair_loader(tmp_path / "typed", share=False)
        trainer = make(tiny_model("gpt2"), train_dataset=loader, fields=fields, precompute_ref_log_probs=True)
        assert outcome(trainer)[0]["rewards/chosen"] == pytest.approx(0, abs=1e-5)


def test_a_stored_reference_is_not_reused_once_samples_are_cut_elsewhere(make, tmp_path):
    pair = {"prompt_ids": [1, 2], "chosen_ids": [3] * 10, "rejected_ids": [4] * 10}
    shards = write_pairs(tmp_path / "long", [pair])
    for limit in (None, 8):
        config = make_config(shards, 48, packing={"overlong": "truncate", "max_sample_length": limit})
        trainer = make(train_dataset=PackedLoader(config), precompute_ref_log_probs=True)
        assert outcome(trainer)[0]["rewards/chosen"] == pytest.approx(0, abs=1e-5)


def test_a_sum_of_losses_equals_trls(make, shards, tmp_path):
    settings = {
        "loss_type": ["hinge", "sft", "robust", "exo_pair"],
        "loss_weights": [1, 0.5, 0.7, 0.3],
        "label_smoothing": 0.1,
        "beta": 0.3,
    }
    expected = outcome(trl_trainer(tiny_model(), tiny_model(seed=1), PAIRS, tmp_path, **settings))
    trainer = make(
        settings={"gradient_accumulation_steps": 4},
        ref_model=tiny_model(seed=1),
        train_dataset=pair_loader(shards, batch_size=2),
        eval_dataset=pair_loader(shards, batch_size=3),
        **settings,
    )
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected[0]["loss"], abs=1e-4)
    assert_same(outcome(trainer), expected)


@pytest.mark.parametrize(("weight", "share"), [(None, False), (0.1, True), (0.0, False)])
def test_the_routers_loss_equals_trls(shards, tmp_path, weight, share):
    def experts():
        return tiny_model(
            "mixtral", num_hidden_layers=1, router_aux_loss_coef=0.05, output_router_logits=share
        )

    expected = outcome(trl_trainer(experts(), experts(), PAIRS, tmp_path, router_aux_loss_coef=weight))
    args = DPOConfig(str(tmp_path), router_aux_loss_coef=weight, **SETTINGS)
    loader = PackedLoader(make_config(shards, 512, packing={"share_prefix": share}, loader={"batch_size": 1}))
    assert_same(outcome(PackedDPOTrainer(experts(), args, train_dataset=loader)), expected)
    assert ("aux_loss" in expected[0]) == (weight != 0) and loader.input_form.takes_trees == share


def adapted(seed=0, **settings):
    """By default with an adapter that changes the model, as one does after SFT."""
    model = tiny_model()
    torch.manual_seed(seed)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **{"init_lora_weights": False} | settings))


@pytest.mark.parametrize(
    ("is_new", "settings", "precompute"),
    [
        (False, {"init_lora_weights": False, "modules_to_save": ["norm"]}, False),
        (False, {"init_lora_weights": False}, True),
        (False, {}, False),
        (True, {}, True),
        (True, {"init_lora_weights": False}, False),
        (True, {"init_lora_weights": "pissa", "r": 4}, False),
    ],
)
def test_an_adapter_has_trls_reference(make, tmp_path, is_new, settings, precompute):
    def arguments():
        config = LoraConfig(task_type="CAUSAL_LM", **settings)
        return (tiny_model(), config) if is_new else (get_peft_model(tiny_model(), config), None)

    model, config = arguments()
    expected = trl_trainer(model, None, PAIRS, tmp_path, config, max_steps=2)
    model, config = arguments()
    trainer = make(model, {"max_steps": 2}, peft_config=config, precompute_ref_log_probs=precompute)
    weights = [
        {name: each for name, each in outcome(one)[1].items() if "ref" not in name}
        for one in (trainer, expected)
    ]
    assert_same((trainer.state.log_history[1], weights[0]), (expected.state.log_history[1], weights[1]))
    assert trainer.ref_model is None


def test_a_model_that_trains_more_than_its_adapter_is_copied(make):
    model = adapted()
    model.get_output_embeddings().requires_grad_(True)
    reference = copy.deepcopy(model)
    expected = make(copy.deepcopy(model), {"max_steps": 2}, ref_model=reference)
    torch.testing.assert_close(outcome(make(model, {"max_steps": 2}))[1], outcome(expected)[1])


def test_stored_log_probs_are_those_of_this_very_adapter(make):
    for model in (adapted(1), adapted(2), adapted(2, lora_alpha=32), adapted(init_lora_weights=True)):
        assert outcome(make(model, precompute_ref_log_probs=True))[0]["rewards/chosen"] == pytest.approx(
            0, abs=1e-5
        )


def test_a_second_trainer_starts_from_the_adapter_as_it_is_then(make):
    model = adapted()
    for _ in range(2):
        assert outcome(make(model))[0]["rewards/chosen"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize("began_with", ["a trained adapter", "the base model"])
def test_a_resumed_adapter_keeps_the_reference_that_its_run_began_with(
    make, tmp_path, began_with, precompute
):
    """A checkpoint of the first releases holds no reference, since that was always the base model."""
    settings = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1}
    has_base = began_with == "the base model"
    expected = outcome(make(adapted(), settings, ref_model=tiny_model() if has_base else None))[1]
    for model in (adapted(), adapted(init_lora_weights=True))[: 1 if has_base else 2]:
        trainer = make(model, settings, precompute_ref_log_probs=precompute)
        for step in (1, 2):  # the second checkpoint is by then the resumed run's own
            warns = has_base and step == 1
            with (
                pytest.warns(UserWarning, match="without its adapter") if warns else contextlib.nullcontext()
            ):
                trainer.train(resume_from_checkpoint=str(tmp_path / f"run/checkpoint-{step}"))
            torch.testing.assert_close(dict(model.named_parameters()), expected)


def test_reference_log_probs_are_stored_once_beside_the_shards(make, shards, tmp_path):
    def passes(reference, **options):
        calls = []
        reference.register_forward_hook(lambda *_: calls.append(1))
        outcome(make(ref_model=reference, precompute_ref_log_probs=True, **options))
        return len(calls)

    assert passes(tiny_model(seed=1)) and not passes(tiny_model(seed=1))
    (stored,) = shards.glob("reference-*.logprobs")
    sources = [
        {"path": str(path), "weight": 1}
        for path in (shards, write_pairs(tmp_path / "more", make_pairs(30, 1)))
    ]
    blend = make_config(sources, 48, data={"epoch_tokens": 100}, packing={"share_prefix": True})
    assert passes(tiny_model(seed=1), train_dataset=PackedLoader(blend), settings={"max_steps": 8})
    assert list(shards.glob("reference-*")) == [stored]
    stored.write_bytes(stored.read_bytes()[:-1])
    assert passes(tiny_model(seed=1)) and passes(tiny_model(seed=2))
    with pytest.raises(InputError, match="No reference log-prob was computed"):
        make(precompute_ref_log_probs=True).evaluate(pair_loader(tmp_path / "more"))


def test_reference_log_probs_under_an_older_fingerprint_are_found(tmp_path):
    shards = shutil.copytree(Path(__file__).parents[1] / "stored/groups/shards", tmp_path / "shards")
    reference, loader = StoredReference("a model"), PackedLoader(make_config(shards, 96))
    reference.add(loader, score=None)
    reference.look_up(batch := loader.peek())
    assert reference.of(batch).tolist() == (-batch.sequences.real().length).tolist()


def test_a_loss_weight_is_refused_and_not_ignored(make, shards):
    loader = PackedLoader(make_config([{"path": str(shards), "loss_weight": 2}], 256))
    with pytest.raises(ConfigError, match="loss_weight"):
        make(train_dataset=loader).train()


def test_evaluation_is_a_mean_over_pairs(make, shards, truth):
    metrics = make(ref_model=tiny_model(seed=1), eval_dataset=pair_loader(shards, batch_size=3)).evaluate()
    for name in ("loss", "rewards/accuracies", "rewards/margins", "logps/rejected", "entropy"):
        assert metrics[f"eval_{name}"] == pytest.approx(truth["sigmoid"][0][name], abs=1e-4)


@pytest.mark.parametrize("precompute", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(make, shards, tmp_path, precompute):
    def trainer():
        settings = {"max_steps": 7, "save_strategy": "steps", "save_steps": 3, "learning_rate": 0.1}
        return make(
            None,
            settings,
            train_dataset=pair_loader(shards, batch_size=1),
            precompute_ref_log_probs=precompute,
        )

    whole, resumed = trainer(), trainer()
    first, weights = outcome(whole)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)
    torch.testing.assert_close(
        outcome(resumed, resume_from_checkpoint=str(tmp_path / "run/checkpoint-3"))[1],
        weights,
        atol=0,
        rtol=0,
    )
    assert resumed.state.log_history[:7] == whole.state.log_history[:7]


def test_the_better_reward_is_chosen(make, tmp_path, truth):
    with ShardWriter(tmp_path / "scored") as writer:
        for pair in PAIRS:
            rows = [
                {"input_ids": pair["prompt_ids"] + pair[side], "response_mask": [1] * len(pair[side])}
                for side in ("rejected_ids", "chosen_ids")
            ]
            writer.write({"sequences": rows, "rewards": [0, 1]})
    assert_same(
        outcome(make(ref_model=tiny_model(seed=1), train_dataset=pair_loader(tmp_path / "scored"))),
        truth["sigmoid"],
    )


def test_trls_config_is_followed_or_refused(shards, tmp_path):
    def trainer(**settings):
        return PackedDPOTrainer(
            tiny_model(),
            None,
            DPOConfig(str(tmp_path), **SETTINGS | settings),
            train_dataset=pair_loader(shards),
        )

    assert outcome(trainer(loss_type="ipo", beta=0.25, gradient_checkpointing=True))[0][
        "loss"
    ] == pytest.approx(4, abs=1e-3)
    refused = [
        {"loss_type": "aot"},
        {"label_smoothing": 0.1},
        {"label_smoothing": 0.5, "loss_type": "robust"},
        {"router_aux_loss_coef": 0.1},
        {"ld_alpha": 0.5},
        {"f_divergence_type": "js_divergence"},
        {"use_weighting": True},
        {"sync_ref_model": True},
        {"model_init_kwargs": {"dtype": "bfloat16"}},
        {"activation_offloading": True},
        {"precompute_ref_batch_size": 4},
    ]
    for settings in refused:
        with pytest.raises(ConfigError, match=next(iter(settings))):
            trainer(**settings)
    followed = {"beta", "loss_weights", "disable_dropout", "precompute_ref_log_probs"}
    of_every_trainer = {"max_length", "truncation_mode"}
    of_refused_losses = {
        "discopop_tau",
        "f_alpha_divergence_coef",
        "ref_model_mixup_alpha",
        "ref_model_sync_steps",
    }
    of_loading = {"trust_remote_code", "dataset_num_proc", "padding_free", "pad_to_multiple_of", "pad_token"}
    own = {field.name for field in dataclasses.fields(DPOConfig)} - set(
        TrainingArguments.__dataclass_fields__
    )
    assert own == followed.union(of_every_trainer, of_refused_losses, of_loading, *refused)


@pytest.mark.parametrize(
    ("options", "record", "message"),
    [
        ({}, {"prompt": "a", "completions": ["b", "c"], "rewards": [1, 1]}, "reward 1.*prefers neither"),
        ({}, {"prompt": "a", "completions": ["b", "c"], "ranks": [2, 2]}, "rank 2.*prefers neither"),
        (
            {"train_on": "each"},
            {"messages": [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]},
            "turns of one chat",
        ),
    ],
)
def test_two_sequences_that_are_no_preference_are_refused(make, tmp_path, options, record, message):
    with ShardWriter(tmp_path / "other", "bytes", **options) as writer:
        writer.write(record)
    with pytest.raises(InputError, match=message):
        make(tiny_model(vocab_size=300), train_dataset=pair_loader(tmp_path / "other")).train()


def test_every_real_pair_is_taken_the_right_way_round(tmp_path):
    def chat(answer):
        texts = zip(("user", "assistant") * 2, ("a", "b", "c", answer), strict=True)
        return [{"role": role, "content": text} for role, text in texts]

    with (
        pytest.warns(UserWarning, match="to keep"),
        ShardWriter(tmp_path, "bytes", side="both", keep=["score"]) as writer,
    ):
        writer.write({"prompt": "a", "chosen": "Y", "rejected": "N"})
        writer.write({"prompt": "a", "chosen": "Y", "rejected": "N", "score": 7})  # of the pair as a whole
        writer.write({"chosen": chat("Y"), "rejected": chat("N")})
        writer.write({"prompt": "a", "completions": ["N", "Y"], "rewards": [-1, -0.5]})
        writer.write({"prompt": "a", "completions": ["N", "Y"], "ranks": [2, 1], "rewards": [1, 0]})
        writer.write({"prompt": "a", "completions": ["N", "Y"], "ranks": [1, 1], "scores": [0, 1]})
    (batch,) = PackedLoader(make_config(tmp_path, 512))
    rows = batch.samples()["input_ids"].unbind()
    said = [[ord("Y") in rows[at].tolist() for at in side] for side in chosen_and_rejected(batch).tolist()]
    assert said == [[True] * 6, [False] * 6]


def test_data_that_is_not_pairs_is_refused(make, tmp_path):
    write_lengths(tmp_path / "plain", [5] * 4)
    write_groups(tmp_path / "groups", 6)
    with pytest.raises(ConfigError, match=r"prepare\.side: both"):
        make(train_dataset=pair_loader(tmp_path / "plain", False)).train()
    with pytest.raises(InputError, match=r"Sample 'g\d' has \d sequences"):
        make(train_dataset=pair_loader(tmp_path / "groups")).train()


def test_a_given_references_adapter_is_part_of_it(make):
    def loss(seed, **options):
        base = tiny_model()
        torch.manual_seed(seed)
        reference = get_peft_model(base, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"))
        return outcome(make(ref_model=reference, **options))[0]["loss"]

    stored = [loss(seed, precompute_ref_log_probs=True) for seed in (1, 2)]
    assert stored[1] == pytest.approx(loss(2), abs=1e-5) and abs(stored[0] - stored[1]) > 1e-3
