import pytest
from transformers import AutoProcessor

from tests.examples.launch import call_example

pytestmark = pytest.mark.slow


def test_the_model_names_colours_only_if_it_saw_the_right_pictures():
    try:
        AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    except OSError:
        pytest.skip("SmolVLM's processor is neither cached nor reachable")
    assert call_example("train_pictures")[0] > 0.9
    assert call_example("train_pictures", "--shuffle-pictures")[0] < 0.55
