import re

import pytest

from tests.examples.launch import call_example

pytestmark = pytest.mark.slow


def test_the_mix_follows_the_losses_also_after_a_resume(tmp_path):
    _, output = call_example("train_steering", "--out", tmp_path)
    lines = re.findall(r"^step (\d+): hard had (\S+), and now weighs (\S+)$", output, re.MULTILINE)
    steps, shares, weights = ([float(each) for each in column] for column in zip(*lines, strict=True))
    assert steps == list(range(4, 40, 5)) and min(weights) > 0.6
    assert shares == pytest.approx([0.5, *weights[:-1]], abs=0.08)
