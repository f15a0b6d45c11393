"""The kernel that scores rows of logits, against autograd in float64."""

import pytest
import torch

from streampack.models.chunks import Projection, Request, Scaling, Upstream, has_row_kernel, score_logits
from tests.cuda.support import DEVICE, relative_error


def truth(logits, targets):
    logprobs = logits.log_softmax(1)
    entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(1)
    return [logprobs.gather(1, targets[:, None])[:, 0], entropy, logits.mean(1), logits.argmax(1) == targets]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-5), (torch.bfloat16, 8e-3)], ids=str)
@pytest.mark.parametrize("words", [7, 50_257])
@pytest.mark.parametrize("rows", [None, [4, 0, 0, 2, 1]])
def test_scores_and_gradients_of_logits(dtype, tolerance, words, rows):
    torch.manual_seed(0)
    logits = torch.randn(5, words).mul(5).to(DEVICE, dtype)
    logits[0, 3:], logits[1, 2] = -torch.inf, 90  # ruled-out tokens, and a certain one
    rows, targets = rows and torch.tensor(rows, device=DEVICE), torch.tensor([1, 2, 0, 6, 2], device=DEVICE)
    wide, weights = logits.double().requires_grad_(), torch.randn(2, 5, device=DEVICE)
    assert has_row_kernel(logits.requires_grad_())
    actual = score_logits(logits, Request(targets, 4, temperature=0.7), rows)
    expected = truth((wide if rows is None else wide[rows]) / 0.7, targets)
    torch.testing.assert_close(list(actual), [each.float() for each in expected], atol=1e-4, rtol=1e-5)
    for used in ([0], [1], [0, 1]):
        gradients = (
            torch.autograd.grad(
                sum((scores[at] * weights[at]).sum() for at in used), given, retain_graph=True
            )
            for scores, given in ((actual, logits), (expected, wide))
        )
        assert relative_error(*gradients) < tolerance


@pytest.mark.parametrize(
    "scaling", [Scaling(), Scaling(0.5), Scaling(2.0, 3.0), Scaling(0.01, 30.0)], ids=str
)
def test_an_output_layer_in_several_chunks(monkeypatch, scaling):
    monkeypatch.setattr("streampack.models.chunks._CHUNK_BYTES", 4 * 9000 * 16)
    torch.manual_seed(0)
    given = [torch.randn(size).to(DEVICE) for size in ((40, 8), (9000, 8), (9000,))]
    targets, weights = torch.randint(9000, (40,)).to(DEVICE), torch.randn(40).to(DEVICE)
    scores, gradients = Projection(*given, torch.float32, scaling).run(
        targets, 1, Upstream(weights), [True] * 3
    )
    wide = [each.double().requires_grad_() for each in given]
    logits = torch.nn.functional.linear(*wide) * scaling.factor
    expected = truth(scaling.cap * (logits / scaling.cap).tanh() if scaling.cap else logits, targets)[0]
    assert relative_error(scores[0], expected) < 1e-6
    assert relative_error(gradients, torch.autograd.grad((expected * weights).sum(), wide)) < 1e-5
