"""Attention over runs against a dense mask: the loop, the kernel's arguments, and the kernel itself."""

import concurrent.futures
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

from streampack.models import flash, varlen
from streampack.models.varlen import Reach, Runs, attend, has_kernel

# Two samples, and a tree whose second branch leaves the first.
TREE = [0, 1, 7, 16, 20], [0, 0, 0, 4, 6], 23
SAMPLES = [0, 1, 14], [0, 0, 0], 23
CASES = [(TREE, Reach()), (TREE, Reach(window=3)), (SAMPLES, Reach()), (SAMPLES, Reach(chunk=4))]
SHAPES = [((4, 16), (4, 16), (4, 16)), ((4, 12), (2, 12), (2, 20))]


def documented_kernel(query, key, value, sequences, scale, dropout):
    """What torch's kernel demands and computes. A sequence's last query meets its last key."""
    (cu_q, cu_k, max_q, max_k, keys_back), attended = sequences, []
    assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16)
    assert query.shape[2] == key.shape[2] == value.shape[2] and query.shape[2] % 8 == 0
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(query), len(key))
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    parts = (each.split(cu.diff().tolist()) for each, cu in ((query, cu_q), (key, cu_k), (value, cu_k)))
    for q, k, v in zip(*parts, strict=True):
        back = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        attended.append(dense(q, k, v, ((back <= keys_back) | (keys_back < 0)) & (back >= 0), scale, dropout))
    return torch.cat(attended).to(query.dtype), torch.zeros(query.shape[1], len(query))


def documented_backward(upstream, given, attended, sums, sequences, scale):
    def gradients():
        leaves = [each.detach().requires_grad_() for each in given]
        again = documented_kernel(*leaves, sequences, scale, 0.0)[0]
        assert torch.equal(again, attended)
        return list(torch.autograd.grad(again, leaves, upstream))

    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # inside an operator, autograd is off
        return thread.submit(gradients).result()


def dense(query, key, value, seen, scale, dropout=0.0):
    tensors = (each.float().transpose(0, 1) for each in (query, key, value))
    seen = seen.to(query.device)
    return F.scaled_dot_product_attention(*tensors, seen, dropout, scale=scale, enable_gqa=True).transpose(
        0, 1
    )


def use_kernel(monkeypatch, kernel, device="cpu"):
    """Returns the list to which each forward call adds its sequences."""
    calls = []

    def counted(*arguments):
        calls.append(arguments[3])
        return kernel(*arguments)

    monkeypatch.setattr(flash, "forward", counted)
    monkeypatch.setattr(flash, "backward", documented_backward)
    monkeypatch.setattr(varlen, "KERNEL_DEVICES", {device})
    monkeypatch.setattr(varlen, "kernel_works", functools.cache(varlen.kernel_works.__wrapped__))
    return calls


def mask_of(starts, shared, slots, reach):
    seen, path = torch.zeros(slots, slots, dtype=torch.bool), []
    for (start, end), count in zip(itertools.pairwise([*starts, slots]), shared, strict=True):
        path = path[:count]
        for slot in range(start, end):
            path.append(slot)
            first = (len(path) - 1) // reach.chunk * reach.chunk if reach.chunk else -reach.window
            seen[slot, path[first:]] = True
    return seen


def draw(shapes, dtype, device="cpu", slots=23):
    torch.manual_seed(0)
    return [torch.randn(slots, *shape).to(device, dtype).requires_grad_() for shape in shapes]


def assert_as_dense(tensors, table, reach, tolerance, function=attend):
    results = []
    for attended in (
        function(*tensors, Runs.of(*table), reach, None, 0.0),
        dense(*tensors, mask_of(*table, reach), None),
    ):
        loss = (
            attended * torch.arange(attended.numel()).sin().view(attended.shape).to(attended.device)
        ).sum()
        results.append([attended.float(), *torch.autograd.grad(loss, tensors)])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize(("table", "reach"), CASES)
def test_the_loop_gives_what_a_dense_mask_gives(table, reach, shapes):
    assert_as_dense(draw(shapes, torch.float32), table, reach, 1e-5)


@pytest.mark.parametrize("shapes", SHAPES)
def test_the_kernel_is_checked_once_and_then_called_once_for_all_runs(monkeypatch, shapes):
    calls, tensors = use_kernel(monkeypatch, documented_kernel), draw(shapes, torch.bfloat16)
    with torch.inference_mode():
        assert has_kernel(*tensors)
    for table, reach in CASES:
        calls.clear()
        assert_as_dense(tensors, table, reach, 0.03)
        assert len(calls) == 1


def test_float32_reaches_the_kernel_only_under_autocast(monkeypatch):
    calls, tensors = use_kernel(monkeypatch, documented_kernel), draw(SHAPES[0], torch.float32)
    assert attend(*tensors, Runs.of(*TREE), Reach(), None, 0.0).dtype == torch.float32
    assert not calls
    with torch.autocast("cpu"):
        kept, dropped = (attend(*tensors, Runs.of(*TREE), Reach(), None, share) for share in (0.0, 0.5))
    assert calls and kept.dtype == torch.bfloat16 and (kept - dropped).abs().max() > 0.5


@pytest.mark.slow
def test_the_compiler_takes_the_operators_backward_pass(monkeypatch):
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert_as_dense(draw(SHAPES[1], torch.float32), TREE, Reach(window=3), 1e-5, compiled)
    calls, tensors = use_kernel(monkeypatch, documented_kernel), draw(SHAPES[1], torch.bfloat16)
    assert has_kernel(*tensors)
    calls.clear()
    assert_as_dense(tensors, TREE, Reach(window=3), 0.03, compiled)
    assert len(calls) == 1


def on_an_older_card(*_):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")


def one_key_too_many(query, key, value, sequences, *options):
    further = sequences._replace(keys_back=sequences.keys_back + (sequences.keys_back >= 0))
    return documented_kernel(query, key, value, further, *options)


def without_gradients_for_keys(query, key, *arguments):
    return documented_kernel(query, key.detach() + 0 * key, *arguments)


@pytest.mark.parametrize("kernel", [on_an_older_card, one_key_too_many, without_gradients_for_keys])
def test_a_kernel_that_fails_its_check_is_not_used(monkeypatch, caplog, kernel):
    use_kernel(monkeypatch, kernel)
    assert_as_dense(draw(SHAPES[0], torch.bfloat16), TREE, Reach(window=3), 0.05)
    assert "Each sample gets a call of sdpa instead" in caplog.text


def test_nor_is_one_whose_backward_pass_for_compiled_models_is_wrong(monkeypatch):
    use_kernel(monkeypatch, documented_kernel)
    monkeypatch.setattr(flash, "backward", lambda *given: [2 * each for each in documented_backward(*given)])
    assert not has_kernel(*draw(SHAPES[0], torch.bfloat16))
