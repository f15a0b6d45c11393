"""`PackedDPOTrainer` and `PackedGRPOTrainer` beside TRL's own, on prompts with pictures."""

import copy
import random

import pytest
import torch
from datasets import Dataset
from transformers import TrainingArguments
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from streampack import PackedLoader
from streampack.integrations.grpo import PackedGRPOTrainer
from streampack.integrations.preference import PackedDPOTrainer
from tests.integrations import pairs, rollouts
from tests.media.pictures.models import tiny_vlm
from tests.media.pictures.processors import tiny_processor
from tests.media.pictures.test_groups import GROUPS, images_of, prompt_of, write
from tests.support import make_config
from tests.write.support import say

pytestmark = pytest.mark.slow
FAMILIES = ["qwen2_vl", "llava"]


def reference_for(model):
    reference = copy.deepcopy(model)
    for weight in reference.parameters():
        weight.data *= 0.9
    return reference


@pytest.mark.parametrize("family", FAMILIES)
def test_dpo_equals_trls(tmp_path, family):
    """Two pairs differ only in their picture, which the stored reference must tell apart."""
    records = [
        {"prompt": prompt_of(pictures), "images": images_of(pictures)}
        | {"chosen": [say("assistant", answers[0])], "rejected": [say("assistant", answers[1])]}
        for pictures, answers in GROUPS
    ]
    args = DPOConfig(str(tmp_path / "trl"), **pairs.SETTINGS, per_device_train_batch_size=4, max_length=None)
    model, options = tiny_vlm(family), {"processing_class": tiny_processor(family)}
    theirs = pairs.outcome(
        DPOTrainer(model, reference_for(model), args, train_dataset=Dataset.from_list(records), **options)
    )
    folder = write(tmp_path / "pairs", family, records, side="both")
    for precomputes in (False, True):
        loader = PackedLoader(make_config(folder, 512, packing={"share_prefix": True}))
        model, args = tiny_vlm(family), TrainingArguments(str(tmp_path / "run"), **pairs.SETTINGS)
        options = {"train_dataset": loader, "precompute_ref_log_probs": precomputes}
        log, weights = pairs.outcome(PackedDPOTrainer(model, reference_for(model), args, **options))
        assert loader.input_form.takes_trees
        for name in ("loss", "logps/chosen", "rewards/margins"):
            assert log[name] == pytest.approx(theirs[0][name], rel=1e-5, abs=1e-4)
        torch.testing.assert_close(weights, theirs[1], atol=1e-4, rtol=0)


def with_fixed_answers(kind):
    class Fixed(kind):
        def _generate_single_turn(self, prompt_ids, *_):
            draw = random.Random(self.state.global_step)
            answers = [[*draw.choices(range(40, 43), k=draw.randint(1, 5)), 257] for _ in prompt_ids]
            return answers, None, None

    return Fixed


@pytest.mark.parametrize("family", FAMILIES)
def test_grpo_equals_trls(tmp_path, family):
    prompts = [{"prompt": [say("user", "Which?")], "images": images_of(pictures)} for pictures, _ in GROUPS]
    runs, encoded = [], []
    for kind in (PackedGRPOTrainer, GRPOTrainer):
        model, args = tiny_vlm(family), GRPOConfig(str(tmp_path), **rollouts.SETTINGS)
        options = {"train_dataset": Dataset.from_list(prompts), "processing_class": tiny_processor(family)}
        encoded.append(counts := [])

        def count(_, positional, inputs, counts=counts):
            if torch.is_grad_enabled() and inputs.get("pixel_values") is not None:
                counts.append(len(inputs.get("image_grid_thw", inputs["pixel_values"])))

        model.register_forward_pre_hook(count, with_kwargs=True)
        runs.append(rollouts.train(with_fixed_answers(kind)(model, rollouts.reward, args, **options)))
    rollouts.assert_same(*runs)
    assert list(map(sum, encoded)) == [4, 4 * rollouts.ANSWERS]
