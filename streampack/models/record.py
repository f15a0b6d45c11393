"""What probes have found out about each model, which is kept for as long as the model lives."""

import dataclasses
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import nn

from streampack.batch.form import InputForm
from streampack.media.kind import MediaProcessor
from streampack.models.head import HeadFacts
from streampack.models.runner import find_config, text_setting, unwrap


@dataclasses.dataclass
class ModelRecord:
    """It holds no reference to its model.

    Attributes:
        fitting: The keys of the forms that loaders have chosen for this model.
        results: By the key of any other form, what the probe found when the model was handed such a batch.
        tokenizers: Those of the data that have been compared with the model's own.
        compared: The world sizes and meshes under which its ranks were seen to get the batches they need.
        heads: By the class of the form, how the model's logits and its loss come about.
    """

    config: Any
    fitting: set[Hashable] = dataclasses.field(default_factory=set)
    results: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    tokenizers: set[Hashable] = dataclasses.field(default_factory=set)
    compared: set[Hashable] = dataclasses.field(default_factory=set)
    heads: dict[type[InputForm], HeadFacts] = dataclasses.field(default_factory=dict)

    def setting(self, name: str) -> Any:
        return text_setting(self.config, name)

    def key(self, form: InputForm, media: Sequence[MediaProcessor]) -> Hashable:
        """Return what a verdict depends on. A model whose attention is replaced is so probed again."""
        attention = getattr(self.config, "_attn_implementation", None)
        bare = dataclasses.replace(form, id_limit=None, needs_blank_media=False, mesh=None)
        return bare, form.context_size > 1, attention, tuple(processor.family_name for processor in media)


_RECORDS: weakref.WeakKeyDictionary[nn.Module, ModelRecord] = weakref.WeakKeyDictionary()


def record_of(model: Any) -> ModelRecord:
    inner = unwrap(model)
    if inner not in _RECORDS:
        _RECORDS[inner] = ModelRecord(find_config(inner))
    return _RECORDS[inner]


def heads_of(model: nn.Module) -> dict[type[InputForm], HeadFacts]:
    """FSDP and DeepSpeed's engine leave logits as they are, and so share these with the model in them."""
    inner = unwrap(model)
    while type(inner).__name__ in ("FullyShardedDataParallel", "DeepSpeedEngine"):
        inner = unwrap(inner.module)  # type: ignore[arg-type]
    return record_of(inner).heads


def remember_form(model: nn.Module, form: InputForm, media: Sequence[MediaProcessor]) -> None:
    """Note that the form fits the model, and so the model inside it if it is a wrapper such as FSDP."""
    for module in _wrapped(unwrap(model)):
        record = record_of(module)
        record.fitting.add(record.key(form, media))


def _wrapped(model: nn.Module) -> Iterator[nn.Module]:
    """The model, its first part with weights, and so on, down to the one that holds a transformers config."""
    yield model
    if not hasattr(vars(model).get("config"), "get_text_config"):
        for part in model.children():
            if next(part.parameters(), None) is not None:
                yield from _wrapped(part)
                return
