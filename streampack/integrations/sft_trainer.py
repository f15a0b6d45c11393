"""TRL's `SFTTrainer`, fed by a `PackedLoader`."""

import contextlib
from typing import Any

from streampack.errors import ConfigError, Option, require
from streampack.integrations.trainer import PackedTrainer
from streampack.loader.loader import PackedLoader

require("trl", "trl")

from datasets import Dataset  # noqa: E402
from trl import SFTTrainer  # noqa: E402

__all__ = ["PackedSFTTrainer"]


class PackedSFTTrainer(PackedTrainer, SFTTrainer):
    """`PackedTrainer` with TRL's losses, metrics and adapters. The shards hold the tokens and loss masks."""

    _needs_own_loss = False

    def __init__(self, model: Any, args: Any = None, *, train_dataset: PackedLoader, **kwargs: Any) -> None:
        given = {name: getattr(args, name, None) for name in ("assistant_only_loss", "completion_only_loss")}
        for name, value in (given | {"formatting_func": kwargs.get("formatting_func")}).items():
            if value:
                raise ConfigError(
                    f"{name} is set, but the text and its loss mask were fixed when the shards were written. "
                    "Leave it out; " + Option("prepare.train_on") + " chooses the trained tokens."
                )
        # TRL insists on a Dataset, and reads a row to learn its kind.
        self._stand_in = Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
        super().__init__(model, args, train_dataset=self._stand_in, **kwargs)
        self.train_dataset = train_dataset

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """TRL counts tokens by the mask or the positions, and some input forms give those other shapes."""
        counted = self._total_train_tokens
        with contextlib.ExitStack() as stack:
            if isinstance(inputs.get("attention_mask"), dict):  # TRL would sum it, so only the model gets it
                masks = {"attention_mask": inputs.pop("attention_mask")}
                stack.enter_context(
                    model.register_forward_pre_hook(
                        lambda _, given, named: (given, named | masks), with_kwargs=True
                    )
                )
            result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if self._micro is not None and model.training:
            tokens = self.accelerator.gather(self._micro.cu_seqlens[-1:]).sum().item()
            self._total_train_tokens = counted + tokens // self.get_tp_size()
            self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return result

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is self._stand_in or isinstance(dataset, PackedLoader):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        others = {name: data for name, data in datasets.items() if not isinstance(data, PackedLoader)}
        super()._reject_skip_prepare_without_labels(others, *args)
