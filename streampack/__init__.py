"""Packed, exactly resumable batches from WebDataset shards for language-model training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streampack.base.garbage import loading_for_good as _loading_for_good

__version__ = "0.2.0"

# Names load on first use, so that importing the package loads neither torch nor numba.
_HOMES = {
    "Config": "config.schema",
    "MicroBatchSpec": "batch.micro.spec",
    "PackedBatch": "batch.packed",
    "PackedDataset": "loader.dataset",
    "PackedLoader": "loader.loader",
    "PictureFamily": "media.pictures.family",
    "SoundFamily": "media.sounds.family",
    "VideoFamily": "media.videos.family",
    "ShardWriter": "write.writer",
    "StreampackError": "errors",
    "allocate_micro_batches": "batch.micro.allocate",
    "backward": "models.backward",
    "find": "report.search.search",
    "load_config": "config.load",
    "loss_by_source": "models.loss",
    "model_logprobs": "models.scores",
    "model_loss": "models.loss",
    "pack_batch": "loader.pack_batch",
    "pack_dataset": "integrations.datasets",
    "pack_lengths": "packing.pack",
    "pack_stream": "loader.pack_stream",
    "partition_tensor_dict": "batch.tensors.partition",
    "rearrange_micro_batches": "batch.tensors.rearrange",
    "register_family": "media.families",
    "register_packer": "packing.registry",
    "register_shape": "records.shapes.adapters",
    "restore_order": "batch.tensors.rearrange",
    "sequence_logits": "models.sequence_loss",
    "show_samples": "report.report",
    "token_logprobs": "models.logprobs",
    "varlen_attention": "models.attention",
}

__all__ = [
    "Config",
    "MicroBatchSpec",
    "PackedBatch",
    "PackedDataset",
    "PackedLoader",
    "PictureFamily",
    "ShardWriter",
    "SoundFamily",
    "StreampackError",
    "VideoFamily",
    "allocate_micro_batches",
    "backward",
    "find",
    "load_config",
    "loss_by_source",
    "model_logprobs",
    "model_loss",
    "pack_batch",
    "pack_dataset",
    "pack_lengths",
    "pack_stream",
    "partition_tensor_dict",
    "rearrange_micro_batches",
    "register_family",
    "register_packer",
    "register_shape",
    "restore_order",
    "sequence_logits",
    "show_samples",
    "token_logprobs",
    "varlen_attention",
]

if TYPE_CHECKING:
    from streampack.batch.micro.allocate import allocate_micro_batches
    from streampack.batch.micro.spec import MicroBatchSpec
    from streampack.batch.packed import PackedBatch
    from streampack.batch.tensors.partition import partition_tensor_dict
    from streampack.batch.tensors.rearrange import rearrange_micro_batches, restore_order
    from streampack.config.load import load_config
    from streampack.config.schema import Config
    from streampack.errors import StreampackError
    from streampack.integrations.datasets import pack_dataset
    from streampack.loader.dataset import PackedDataset
    from streampack.loader.loader import PackedLoader
    from streampack.loader.pack_batch import pack_batch
    from streampack.loader.pack_stream import pack_stream
    from streampack.media.families import register_family
    from streampack.media.pictures.family import PictureFamily
    from streampack.media.sounds.family import SoundFamily
    from streampack.media.videos.family import VideoFamily
    from streampack.models.attention import varlen_attention
    from streampack.models.backward import backward
    from streampack.models.logprobs import token_logprobs
    from streampack.models.loss import loss_by_source, model_loss
    from streampack.models.scores import model_logprobs
    from streampack.models.sequence_loss import sequence_logits
    from streampack.packing.pack import pack_lengths
    from streampack.packing.registry import register_packer
    from streampack.records.shapes.adapters import register_shape
    from streampack.report.report import show_samples
    from streampack.report.search.search import find
    from streampack.write.writer import ShardWriter


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'streampack' has no attribute {name!r}")
    with _loading_for_good():
        value = globals()[name] = getattr(import_module(f"streampack.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
