import pytest

from tests.examples.launch import call_example


@pytest.mark.slow
def test_the_model_tells_whether_a_tone_is_high_only_if_it_heard_the_right_clips():
    assert call_example("train_audio")[0] > 0.9
    assert call_example("train_audio", "--shuffle-clips")[0] < 0.7
