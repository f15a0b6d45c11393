import pytest

from tests.examples.launch import call_example


@pytest.mark.slow
def test_the_model_tells_which_way_a_square_moves_only_if_it_saw_the_right_clips():
    assert call_example("train_video")[0] > 0.9
    assert call_example("train_video", "--shuffle-clips")[0] < 0.55
