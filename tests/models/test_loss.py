import pytest
import torch
import torch.nn.functional as F

from streampack import MicroBatchSpec
from streampack.errors import InputError
from streampack.integrations.loss import packed_loss
from tests.models.packs import awkward_batch, load_batch, real_spans
from tests.support import expected_labels


def random_logits(batch, dtype=torch.float32):
    logits = torch.randn(*batch.input_ids.shape, 256, generator=torch.Generator().manual_seed(0))
    return logits.to(dtype).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_losses_and_gradients_equal_a_loop_over_samples(tmp_path, dtype):
    whole, samples = awkward_batch(tmp_path / "data")
    all_tokens = sum(int(sample["loss_mask"][1:].sum()) for sample in samples.values())
    for batch in (whole, *whole.micro_batches(MicroBatchSpec(n_mbs=2))):
        logits, sums, counts = random_logits(batch, dtype), [], []
        for key, span in real_spans(batch):
            targets = torch.tensor(expected_labels(samples[key]))[1:]
            sums.append(F.cross_entropy(logits.flatten(0, 1)[span][:-1].float(), targets, reduction="sum"))
            counts.append(int((targets != -100).sum()))
        means = torch.stack([total / max(count, 1) for total, count in zip(sums, counts, strict=True)])

        found = packed_loss(logits, batch)
        assert found.sample_tokens.tolist() == counts
        for ours, theirs in ((found.loss, sum(sums) / all_tokens), (found.sample_losses, means)):
            torch.testing.assert_close(ours, theirs)
            gradients = (torch.autograd.grad(x.sum(), logits, retain_graph=True) for x in (ours, theirs))
            torch.testing.assert_close(*gradients)


def test_nothing_to_learn_gives_zero_and_no_nan(tmp_path):
    dummy = awkward_batch(tmp_path / "data")[0].micro_batches()[-1]
    sample = {"__key__": "a", "input_ids": [1, 2, 3], "loss_mask": [0, 0, 0]}
    masked = load_batch(tmp_path / "masked", [sample], 4, 1, 1)
    assert masked.global_loss_tokens == 0
    for batch, zeros in ((dummy, []), (masked, [0])):
        logits = random_logits(batch)
        found = packed_loss(logits, batch)
        found.loss.backward()
        assert found.loss == 0 and not logits.grad.any()
        assert found.sample_losses.tolist() == found.sample_tokens.tolist() == zeros


def test_shifted_logits_are_refused(tmp_path):
    batch, _ = awkward_batch(tmp_path / "data")
    with pytest.raises(InputError, match=r"\[6, 31, 256\].*\[6, 32\].*unshifted"):
        packed_loss(random_logits(batch)[:, :-1], batch)
