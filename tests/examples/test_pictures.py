from tests.examples.launch import call_example


def test_the_model_names_colours_only_if_it_saw_the_right_pictures():
    assert call_example("train_pictures")[0] > 0.9
    assert call_example("train_pictures", "--shuffle-pictures")[0] < 0.55
