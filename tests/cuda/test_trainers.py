"""On the device, each trainer gives what it gives on the host, or what TRL's own gives."""

import json

import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import TrainingArguments
from trl import GRPOTrainer

from streampack.integrations.grpo import PackedGRPOTrainer
from streampack.integrations.preference import PackedDPOTrainer
from streampack.integrations.sft_trainer import PackedSFTTrainer
from streampack.integrations.trainer import PackedTrainer
from tests.cuda.support import DEVICE, ON_DEVICE, relative_error
from tests.examples import ranks as examples
from tests.groups import tiny_model
from tests.integrations import pairs, rollouts
from tests.integrations.conftest import config, make_trainer  # noqa: F401
from tests.integrations.test_grpo import CASES
from tests.integrations.training import logged_losses, planned_batches, train_one_by_one, updates_of


@pytest.fixture(autouse=True)
def _fresh_accelerator(monkeypatch):
    """Accelerate keeps its device and its precision for the whole process."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def on_host(weights):
    return {name: weight.cpu() for name, weight in weights.items()}


@pytest.mark.parametrize("name", ["accelerate", "trainer", "trl", "lightning"])
def test_an_example_and_its_resumes_equal_the_plain_loop(config, tmp_path, name):  # noqa: F811
    (tmp_path / "config.json").write_text(json.dumps(config))
    accumulate = examples.RUNS[name][1]
    expected = train_one_by_one(updates_of(planned_batches(config), accumulate))
    for after in examples.STARTS[accumulate]:
        outcome = examples.run(tmp_path, name, after)
        expected.assert_matches(outcome["losses"], on_host(outcome["weights"]), after)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", [PackedTrainer, PackedSFTTrainer])
def test_mixed_precision_stays_near_the_plain_loop(make_trainer, config, kind, precision):  # noqa: F811
    trainer = make_trainer(
        kind, num_train_epochs=1, gradient_checkpointing=True, **ON_DEVICE, **{precision: True}
    )
    trainer.train()
    expected = train_one_by_one(updates_of(planned_batches(config, 1), 2), decay=True)
    assert trainer.model.device.type == DEVICE
    assert logged_losses(trainer) == pytest.approx(expected.losses, abs=0.01)
    assert relative_error(trainer.model.state_dict(), expected.weights) < 2e-3


@pytest.mark.parametrize(("share", "precompute"), [(False, False), (True, False), (True, True)])
def test_dpo_equals_trls(tmp_path, share, precompute):
    given = pairs.make_pairs()
    theirs = pairs.trl_trainer(tiny_model(), tiny_model(seed=1).to(DEVICE), given, tmp_path, **ON_DEVICE)
    ours = PackedDPOTrainer(
        tiny_model(),
        tiny_model(seed=1),
        TrainingArguments(str(tmp_path / "run"), **pairs.SETTINGS | ON_DEVICE),
        train_dataset=pairs.pair_loader(pairs.write_pairs(tmp_path / "pairs", given), share),
        precompute_ref_log_probs=precompute,
    )
    (logged, weights), (expected, expected_weights) = map(pairs.outcome, (ours, theirs))
    del expected["epoch"]
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)
    torch.testing.assert_close(weights, expected_weights, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*rollout_func")
@pytest.mark.parametrize("case", ["dapo", "grpo", "entropy bonus", "empty batches"])
def test_grpo_equals_trls(tmp_path, case):
    folder, settings = rollouts.save_model(tmp_path), CASES[case] | ON_DEVICE
    kinds = PackedGRPOTrainer, GRPOTrainer
    rollouts.assert_same(*(rollouts.train(rollouts.make_trainer(kind, folder, **settings)) for kind in kinds))


@pytest.mark.filterwarnings("ignore:.*rollout_func")
def test_grpo_in_bf16_stays_near_trls(tmp_path):
    folder, settings = rollouts.save_model(tmp_path), ON_DEVICE | {"bf16": True, "beta": 0.1}
    kinds = PackedGRPOTrainer, GRPOTrainer
    ours, theirs = (rollouts.train(rollouts.make_trainer(kind, folder, **settings)) for kind in kinds)
    assert relative_error(ours.gradients, theirs.gradients) < 0.1
