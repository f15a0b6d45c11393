import pytest
import torch

from streampack import PackedLoader
from streampack.cli.demo.train import TinyModel
from tests.support import make_config, random_lengths, write_lengths


def loss_and_gradient(model, batches):
    model.zero_grad()
    loss = sum(model(batch) for batch in batches)
    loss.backward()
    return loss.item(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("multiple", [1, 8])
def test_packed_rows_train_like_samples_run_one_by_one(tmp_path, multiple):
    write_lengths(tmp_path, random_lengths(25))
    torch.manual_seed(0)
    model = TinyModel(256, 64).double()
    alone = PackedLoader(make_config(tmp_path, packing={"packing_buffer_size": None}))
    config = make_config(
        tmp_path,
        packing={"make_sequence_length_divisible_by": multiple},
        loader={"batch_size": 3},
        mb_spec={"max_tokens_per_mb": 80},
    )
    batches = list(PackedLoader(config))
    assert 3 * len(batches) < len(alone)
    loss, gradient = loss_and_gradient(model, alone)
    for packed in (batches, [micro for batch in batches for micro in batch.micro_batches()]):
        packed_loss, packed_gradient = loss_and_gradient(model, packed)
        assert packed_loss == pytest.approx(loss, rel=1e-10)
        torch.testing.assert_close(packed_gradient, gradient)
