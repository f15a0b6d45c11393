"""Stock transformers models treat a packed batch as its samples run one by one."""

import pytest
import torch

from streampack import MicroBatchSpec
from tests.integrations.training import summed_loss
from tests.models.packs import assert_logits_as_alone, awkward_batch, load_batch, stock_model, take_gradients

pytestmark = [
    pytest.mark.parametrize("attention", ["sdpa", "eager"]),
    pytest.mark.parametrize("name", ["llama", "gpt2"]),
]


@pytest.mark.slow
@pytest.mark.parametrize("multiple", [1, 4])
def test_logits_loss_and_gradients_equal_those_of_samples_run_alone(tmp_path, name, attention, multiple):
    batch, samples = awkward_batch(tmp_path / "data", multiple)
    model = stock_model(name, attention)
    tokens = sum(int(sample["loss_mask"][1:].sum()) for sample in samples.values())
    expected = sum(summed_loss(model, sample) for sample in samples.values()) / tokens
    expected.backward()
    gradients = take_gradients(model)

    with_dummies, joined = batch.micro_batches(), batch.micro_batches(MicroBatchSpec(n_mbs=2))
    assert not batch.cu_seqlens.diff()[-1] and not with_dummies[-1].keys
    assert joined[0].input_ids.shape[1] > 32  # wider than GPT-2's table of positions
    for parts in ([batch], with_dummies, joined):
        total = 0
        for part in parts:
            output = model(**part.model_inputs(), num_items_in_batch=batch.global_loss_tokens)
            assert_logits_as_alone(model, output.logits, part, samples)
            total += output.loss
        total.backward()
        torch.testing.assert_close(total, expected)
        torch.testing.assert_close(take_gradients(model), gradients, atol=1e-4, rtol=0)
    torch.testing.assert_close(model(**batch.model_inputs()).loss, expected)


def test_changing_one_sample_leaves_the_next_alone(tmp_path, name, attention):
    samples = [
        {"__key__": "a", "input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]},
        {"__key__": "b", "input_ids": [4, 5], "loss_mask": [1, 1]},
    ]
    inputs = load_batch(tmp_path / "data", samples, 5, 1, 1).model_inputs()
    assert inputs["labels"].tolist() == [[-100, 2, 3, -100, 5]]
    model = stock_model(name, attention)

    def change_in_second(**more):
        other = {"input_ids": torch.tensor([[7, 8, 9, 4, 5]])}
        return (model(**inputs | more).logits - model(**inputs | more | other).logits)[0, 3:].abs().max()

    assert change_in_second() == 0
    # What model_inputs leaves out would leak.
    assert change_in_second(use_cache=True) > 0.1
    assert change_in_second(attention_mask=torch.ones(1, 5)) > 0.1
