from statistics import mean

import pytest

from tests.examples.launch import call_example

pytestmark = pytest.mark.slow


def test_the_reward_model_learns_to_prefer_the_chosen_side():
    accuracies, _ = call_example("train_reward_model")
    assert accuracies[-3:] == [1, 1, 1] and accuracies[0] < 1


def test_grpos_reward_rises():
    rewards, _ = call_example("train_grpo")
    assert mean(rewards[:3]) < 0.25 and mean(rewards[-3:]) > 0.6


def test_the_student_comes_near_its_teacher():
    losses, _ = call_example("train_distillation")
    assert mean(losses[-3:]) < losses[0] / 4
