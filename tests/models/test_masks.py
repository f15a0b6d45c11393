import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from streampack import MicroBatchSpec
from streampack.errors import ConfigError
from streampack.integrations.attention import additive_mask, block_mask, varlen_arguments
from tests.models.packs import assert_logits_as_alone, awkward_batch, real_spans, stock_model


@pytest.fixture
def batches(tmp_path):
    """A whole batch, a micro-batch of several samples, and a dummy one."""
    batch, _ = awkward_batch(tmp_path / "data")
    return batch, batch.micro_batches(MicroBatchSpec(n_mbs=2))[0], batch.micro_batches()[-1]


def random_qkv(batch):
    """Each [packs, heads, width, 16]."""
    packs, width = batch.input_ids.shape
    return torch.randn(3, packs, 2, width, 16, generator=torch.Generator().manual_seed(0))


def end_to_end(tensor):
    """[..., heads, packs * width, 16]"""
    return tensor.transpose(-4, -3).flatten(-3, -2)


def assert_attends_as_alone(output, qkv, batch):
    assert output.isfinite().all()
    for _, span in real_spans(batch):
        alone = F.scaled_dot_product_attention(*end_to_end(qkv)[:, :, span], is_causal=True)
        torch.testing.assert_close(output[:, span], alone)


def test_varlen_arguments_cut_the_rows_into_their_samples(batches):
    def varlen(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
        """What flash attention's kernel computes and demands, slowly."""
        assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
        assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max() and type(max_seqlen_q) is int
        output = torch.full_like(q, torch.nan)
        for start, end in itertools.pairwise(cu_seqlens_q.tolist()):
            parts = (tensor[:, start:end] for tensor in (q, k, v))
            output[:, start:end] = F.scaled_dot_product_attention(*parts, is_causal=causal)
        return output

    for batch in batches:
        qkv = random_qkv(batch)
        assert_attends_as_alone(varlen(*end_to_end(qkv), **varlen_arguments(batch)), qkv, batch)


def test_additive_mask_keeps_samples_apart(batches):
    for batch in batches:
        qkv = random_qkv(batch)
        output = F.scaled_dot_product_attention(*qkv, attn_mask=additive_mask(batch))
        assert_attends_as_alone(end_to_end(output), qkv, batch)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_additive_mask_serves_a_stock_model_with_its_cache_on(tmp_path, name, attention):
    batch, samples = awkward_batch(tmp_path / "data")
    model = stock_model(name, attention)
    output = model(batch.input_ids, position_ids=batch.position_ids, attention_mask=additive_mask(batch))
    assert_logits_as_alone(model, output.logits, batch, samples)


def test_additive_mask_has_the_dtype_that_is_asked_for(batches):
    mask = additive_mask(batches[0], torch.float16)
    assert mask.shape == (6, 1, 32, 32) and mask.dtype == torch.float16
    assert mask.unique().tolist() == [-65504, 0]
    with pytest.raises(ConfigError, match=r"torch\.bool.*floating"):
        additive_mask(batches[0], torch.bool)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_block_mask_keeps_samples_apart(batches):
    for batch in batches:
        qkv = random_qkv(batch)
        assert_attends_as_alone(end_to_end(flex_attention(*qkv, block_mask=block_mask(batch))), qkv, batch)


def listed(counts, indices):
    return [row[:count].tolist() for count, row in zip(counts.flatten(), indices.flatten(0, 2), strict=True)]


@pytest.mark.parametrize("size", [2, 3, 4, 7, 16, 128])
def test_block_mask_lists_the_blocks_that_torch_finds_in_the_dense_mask(batches, size):
    """Only compiled kernels read these lists."""
    for batch in batches:
        dense = additive_mask(batch)[:, 0] == 0
        packs, width = batch.input_ids.shape
        theirs = create_block_mask(
            lambda b, h, q, k, dense=dense: dense[b, q, k], packs, None, width, width, "cpu", size
        )
        ours = block_mask(batch, size)
        assert ours.shape == theirs.shape
        for kind in ("kv", "full_kv", "q", "full_q"):
            names = f"{kind}_num_blocks", f"{kind}_indices"
            actual, expected = (listed(*(getattr(mask, name) for name in names)) for mask in (ours, theirs))
            assert actual == expected


def test_block_size_must_be_positive(batches):
    with pytest.raises(ConfigError, match="block_size is 0"):
        block_mask(batches[0], 0)
