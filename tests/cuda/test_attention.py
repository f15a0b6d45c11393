"""The real attention kernels against a dense mask."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from streampack import PackedLoader
from streampack.integrations.attention import additive_mask, block_mask, gathered_key_arguments
from streampack.models import flash
from streampack.models.varlen import Reach, Runs, attend, has_kernel
from tests.cuda.support import DEVICE, relative_error
from tests.groups import tiny_model, write_groups
from tests.models.test_varlen import CASES, SHAPES, assert_as_dense, draw
from tests.support import make_config

HEADS = ((32, 128), (8, 128), (8, 128))
# Runs that pass the kernel's blocks, runs of one slot as in a dummy pass, and one token after each prompt.
LONG_TREE = [0, 1, 600, 857, 1100], [0, 0, 0, 130, 300], 1500
MORE_CASES = [
    (LONG_TREE, Reach()),
    (LONG_TREE, Reach(window=200)),
    (([0], [0], 1), Reach()),
    (([0, 1, 2], [0, 0, 0], 3), Reach()),
    (([0, 1, 2], [0, 1, 2], 3), Reach()),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shapes", [*SHAPES, HEADS, ((4, 256), (1, 256), (1, 256))], ids=str)
def test_runs_give_what_a_dense_mask_gives(shapes, dtype):
    if torch.cuda.get_device_capability() >= (8, 0):
        assert has_kernel(*draw(shapes, dtype, DEVICE)) == (dtype != torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", dynamic=True)
    for table, reach in CASES + MORE_CASES:
        tensors = draw(shapes, dtype, DEVICE, table[2])
        for function in (attend, compiled):
            assert_as_dense(tensors, table, reach, 1e-3 if dtype == torch.float32 else 0.06, function)


def test_heads_that_are_too_large_for_the_kernel_get_sdpa():
    tensors = draw([(2, 512)] * 3, torch.bfloat16, DEVICE)
    assert not has_kernel(*tensors)
    assert_as_dense(tensors, *CASES[1], 0.06)


def test_dropout_is_unbiased_and_the_backward_pass_drops_the_same():
    query, key, value = draw(SHAPES[0], torch.bfloat16, DEVICE)
    runs, reach = Runs.of(*CASES[0][0]), Reach()
    kept = attend(query, key, value, runs, reach, None, 0.0)
    draws = torch.stack([attend(query, key, value, runs, reach, None, 0.25).float() for _ in range(400)])
    assert relative_error(draws[0], kept) > 0.3 and relative_error(draws.mean(0), kept) < 0.05
    # The result is linear in the values.
    (gradient,) = torch.autograd.grad(draws[0], value, draws[0].detach())
    assert (gradient.float() * value).sum().item() == pytest.approx(draws[0].square().sum().item(), rel=0.02)


@pytest.mark.parametrize("share", [False, True])
def test_the_helpers_for_ones_own_attention_agree(tmp_path, share):
    write_groups(tmp_path / "groups", 40)
    config = make_config(tmp_path / "groups", 512, packing={"share_prefix": share})
    micro = PackedLoader(config, DEVICE, model=tiny_model()).peek().micro_batches()[0]
    tensors = draw([(4, 64)] * 3, torch.bfloat16, DEVICE, micro.input_ids.numel())
    by_head = [each.transpose(0, 1)[None] for each in tensors]
    masked = F.scaled_dot_product_attention(*by_head, attn_mask=additive_mask(micro, torch.bfloat16))
    flex = torch.compile(flex_attention)(*by_head, block_mask=block_mask(micro))
    index, arguments = gathered_key_arguments(micro)
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    sequences = flash.Sequences(*(arguments[name] for name in names), -1)
    varlen = flash.forward(tensors[0], tensors[1][index], tensors[2][index], sequences, 64**-0.5, 0.0)[0]
    results = [
        [each, *torch.autograd.grad(each.square().sum(), tensors)]
        for each in (masked[0].transpose(0, 1), flex[0].transpose(0, 1), varlen)
    ]
    assert max(relative_error(each, results[0]) for each in results[1:]) < 0.02
