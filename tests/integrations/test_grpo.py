"""`PackedGRPOTrainer` against TRL's `GRPOTrainer`, on the same rollouts."""

import inspect

import pytest
import torch
from transformers import TrainerCallback
from trl import GRPOTrainer

from streampack.errors import ConfigError
from streampack.integrations._rollout_passes import tie_entropies
from streampack.integrations.grpo import PackedGRPOTrainer
from tests.integrations.rollouts import (
    ANSWERS,
    PROMPT_LENGTHS,
    WORDS,
    assert_same,
    make_trainer,
    roll_out,
    save_model,
    train,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*rollout_func")]

KINDS = PackedGRPOTrainer, GRPOTrainer
OFF_POLICY = {"num_iterations": 2, "beta": 0.1, "epsilon": 0.02}
REENTRANT = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CASES = {
    "dapo": OFF_POLICY | {"temperature": 0.7, "pad_to_multiple_of": 16, "gradient_checkpointing": True},
    "grpo": OFF_POLICY | {"loss_type": "grpo", "importance_sampling_level": "sequence", "lora": True},
    "dr_grpo": {"loss_type": "dr_grpo", "mask_truncated_completions": True, "lora": True} | REENTRANT,
    "bnpo": {"loss_type": "bnpo"},
    "cispo": {"loss_type": "cispo", "steps_per_generation": 4, "epsilon_high": 1.01},
    "sapo": {"loss_type": "sapo", "steps_per_generation": 3, "max_steps": 3, "num_iterations": 2},
    "luspo": {"loss_type": "luspo", "importance_sampling_level": "sequence", "steps_per_generation": 1},
    "vespo": OFF_POLICY | {"loss_type": "vespo", "off_policy_mask_threshold": 0.1},
    "entropy bonus": {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9},
    "entropy quantile": {"top_entropy_quantile": 0.4},
    "empty batches": {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 4,
        "mask_truncated_completions": True,
    },
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def both(folder, evaluates=False, **settings):
    return [train(make_trainer(kind, folder, **settings), evaluates=evaluates) for kind in KINDS]


@pytest.mark.parametrize("case", CASES)
def test_loss_gradients_and_metrics_are_trls(llama, case):
    ours, theirs = both(llama, case == "dapo", **CASES[case])
    assert_same(ours, theirs)
    assert min(each.abs().max() for each in theirs.gradients) > 1e-3
    assert sum(ours.slots) < sum(theirs.slots)


def test_tokens_after_the_same_tokens_have_one_entropy():
    ids = torch.tensor([[0, 5, 1, 0], [0, 5, 1, 2], [0, 5, 3, 2], [5, 5, 1, 2]])
    entropies = torch.tensor([[1.0, 0.0], [2.0, 3.0], [4.0, 5.0], [6.0, 7.0]])
    assert tie_entropies(entropies, ids, ids.sign()).tolist() == [[1, 0], [1, 3], [1, 5], [6, 7]]


def two_tokens_each(prompts, trainer):
    answers = [[1 + place % ANSWERS, 0] for place in range(len(prompts))]
    return roll_out(prompts, trainer) | {"completion_ids": answers, "logprobs": None, "env_mask": None}


def test_a_step_computes_each_prompt_once_in_each_model(llama):
    settings = {"gradient_accumulation_steps": 4, "max_steps": 1, "beta": 0.1}
    trainer = make_trainer(PackedGRPOTrainer, llama, options={"rollout_func": two_tokens_each}, **settings)
    seen = []
    embeddings = trainer.ref_model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    # Each further answer repeats its prompt's last token.
    trees = [PROMPT_LENGTHS[name] + 2 * ANSWERS + ANSWERS - 1 for name in "abcd"]
    assert sorted(train(trainer).slots) == sorted(trees)
    assert sum(seen[-2:]) == sum(trees)  # the probe's passes come before these


@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}, {}),
        ("mixtral", {"num_local_experts": 4, "router_aux_loss_coef": 0.5}, {"gradient_checkpointing": True}),
        ("qwen3_moe", EXPERTS | {"router_aux_loss_coef": 0.5, "output_router_logits": True}, {}),
        ("gemma2", {"sliding_window": 6, "final_logit_softcapping": 2.0}, {}),
        ("llama", {}, {"loading": {"attn_implementation": "eager"}}),
        ("llama", {}, {"cast_lm_head_to_fp32": True}),
        ("llama", {"max_position_embeddings": 16, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, {}),
    ],
    ids=[
        "no trees",
        "router",
        "router in the config",
        "windows",
        "dense mask",
        "float32 head",
        "rescaled positions",
    ],
)
def test_they_are_trls_for_other_models(tmp_path, kind, sizes, settings):
    ours, theirs = both(save_model(tmp_path, kind, **sizes), **OFF_POLICY | settings)
    assert_same(ours, theirs)
    assert sum(ours.slots) < 0.7 * sum(theirs.slots) or kind not in ("mixtral", "qwen3_moe", "gemma2")


def test_a_dense_mask_is_never_larger_than_trls(llama):
    trainer = make_trainer(PackedGRPOTrainer, llama, loading={"attn_implementation": "eager"})
    shapes = []
    embeddings = trainer.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    ids = torch.arange(WORDS).view(4, 16)
    for shared, shape in ((14, (1, 25)), (2, (4, 16))):
        alike = torch.cat([ids[:1, :shared].expand(4, -1), ids[:, shared:]], 1)
        trainer._get_per_token_logps_and_entropies(trainer.model, alike, torch.ones_like(ids), 2)
        assert shapes[-1] == shape


def test_candidate_sets_of_the_sampler_are_followed(llama):
    ids = torch.arange(1, 13).view(2, 6)
    candidates = torch.stack([ids[:, 3:], ids[:, 3:] + 20], 2)
    ours, theirs = (
        trainer._get_per_token_logps_and_entropies(
            trainer.model, ids, torch.ones_like(ids), 3, sampling_mask=candidates
        )[0]
        for trainer in (make_trainer(kind, llama) for kind in KINDS)
    )
    torch.testing.assert_close(ours, theirs)


def test_sampling_draws_what_trl_draws(llama):
    assert_same(*both(llama, options={"rollout_func": None}, beta=0.1, gradient_checkpointing=True))


def test_an_evaluation_within_a_step_changes_nothing(llama):
    class Interrupt(TrainerCallback):
        def on_substep_end(self, *_, **__):
            self.trainer.evaluate()

    trainers = [make_trainer(kind, llama, max_steps=1, per_device_eval_batch_size=32) for kind in KINDS]
    for trainer in trainers:
        trainer.add_callback(callback := Interrupt())
        callback.trainer = trainer
    assert_same(*map(train, trainers))


def test_a_subclass_with_a_loss_of_its_own_gets_trls_batches(llama):
    def squaring(kind):
        class Squaring(kind):
            def _compute_loss(self, model, inputs):
                return (1 + super()._compute_loss(model, inputs)) ** 2

        return Squaring

    assert_same(*(train(make_trainer(squaring(kind), llama)) for kind in KINDS))


def test_trls_private_seams_have_not_moved(llama):
    """What they do is compared above. This names the one that has gone."""
    trainer = make_trainer(PackedGRPOTrainer, llama)
    assert list(inspect.signature(GRPOTrainer._compute_loss).parameters) == ["self", "model", "inputs"]
    assert {"_buffered_inputs", "_step", "_metrics", "_entropy_bonus_enabled"} <= vars(trainer).keys()
    assert inspect.signature(PackedGRPOTrainer) == inspect.signature(GRPOTrainer)


def test_a_version_of_trl_with_another_seam_is_refused(llama, monkeypatch):
    monkeypatch.setattr(GRPOTrainer, "_get_per_token_logps_and_entropies", lambda self, model, batch: None)
    with pytest.raises(ConfigError, match=r"pip install 'trl>=1\.21,<1\.22'"):
        make_trainer(PackedGRPOTrainer, llama)
