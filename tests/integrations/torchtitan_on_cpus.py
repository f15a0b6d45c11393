"""Importing this puts stand-ins in the place of what torchtitan takes from a GPU or from a newer torch."""

import itertools
import types
from unittest import mock

import torch
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.nn.functional as F

# isort: off
torch.distributed.pipelining.analyze_pipeline_activation_liveness = None
torch.distributed.pipelining.PipelineStageInfo = None

from torchtitan.tools import utils  # noqa: E402

utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
utils.device_module = mock.Mock(
    get_device_name=lambda *_: "CPU",
    get_device_properties=lambda *_: types.SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda *_: {},
)

import torchtitan.trainer  # noqa: E402
from torchtitan.distributed import fsdp  # noqa: E402
from torchtitan.models.common.attention import VarlenInnerAttention  # noqa: E402


def attend(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, **_):
    """sdpa on each document that torchtitan's own metadata names."""
    heads_first = [each.transpose(0, 1) for each in (q_THK, k_THK, v_THV)]
    parts = [
        F.scaled_dot_product_attention(
            *(each[:, start:end] for each in heads_first), is_causal=True, scale=scale, enable_gqa=True
        )
        for start, end in itertools.pairwise(attention_metadata.cu_seq_q.tolist())
        if end > start
    ]
    return torch.cat(parts, 1).transpose(0, 1).contiguous()


def sum_gradients(model, disable_division=fsdp.disable_fsdp_gradient_division):
    """gloo has only the plain sum."""
    disable_division(model)
    for module in model.modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)


def precision_policy(*, param_dtype_override_fn, **options):
    return torch.distributed.fsdp.MixedPrecisionPolicy(**options)


VarlenInnerAttention.forward = attend
# This torch's FSDP takes plain weights only on a mesh of one dimension, so tensor parallelism cannot run.
fsdp.resolve_fsdp_mesh = lambda context: (context.get_mesh("loss"), None)
fsdp.MixedPrecisionPolicy, fsdp.disable_fsdp_gradient_division = precision_policy, sum_gradients
torchtitan.trainer.dist_utils.set_pg_timeouts = lambda **_: None
torchtitan.trainer.time = types.SimpleNamespace(
    perf_counter=torchtitan.trainer.time.perf_counter, sleep=lambda _: None
)
