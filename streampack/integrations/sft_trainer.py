"""TRL's `SFTTrainer`, fed by a `PackedLoader`."""

import contextlib
from typing import Any

import torch

from streampack.errors import ConfigError, Option, require
from streampack.integrations.trainer import PackedTrainer
from streampack.loader.loader import PackedLoader
from streampack.records.tokenizers.identity import named_templates

require("trl", "trl")

from datasets import Dataset  # noqa: E402
from trl import SFTTrainer  # noqa: E402

from streampack.integrations._arguments import refuse_argument  # noqa: E402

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
        with contextlib.ExitStack() as self._while_made:
            super().__init__(model, args, train_dataset=self._stand_in, **kwargs)
        del self._while_made
        self.train_dataset = train_dataset
        if isinstance(train_dataset, PackedLoader):
            self._check_text_arguments(train_dataset)

    def create_accelerator_and_postprocess(self) -> None:
        """TRL goes on to refuse `packing` beside `cp_size`, which is right only for packing of its own."""
        super().create_accelerator_and_postprocess()
        if self.get_cp_size() > 1 and hasattr(self, "_while_made"):
            for name in ("packing", "eval_packing"):
                self._while_made.callback(setattr, self.args, name, getattr(self.args, name))
                setattr(self.args, name, False)

    def _check_text_arguments(self, loader: PackedLoader) -> None:
        """Refuse the arguments that ask for other tokens than the shards hold."""
        args: Any = self.args
        reason, sources = "the tokens were fixed when the shards were written", loader.config.data.sources
        sections = list(filter(None, (loader.config.prepare, *(source.prepare for source in sources))))
        written = loader.feed.demands().tokenizers.values()
        templates = [info.chat_templates for info in written if info.chat_templates]
        if args.completion_only_loss is False and all(each.train_on != "all" for each in sections):
            refuse_argument("completion_only_loss", False, reason, Option("prepare.train_on", "all"))
        if (column := args.dataset_text_field) not in (
            "text",
            *(each.columns.get("text") for each in sections),
        ):
            refuse_argument("dataset_text_field", column, reason, Option("prepare.columns", {"text": column}))
        if args.chat_template_path is not None:
            given = named_templates(getattr(self.processing_class, "chat_template", None))
            if any(each != given for each in templates):
                path = args.chat_template_path
                refuse_argument("chat_template_path", path, reason, Option("prepare.chat_template"))
        if args.eos_token is not None and written and not templates:  # after chats, it only stops generation
            raise ConfigError(
                f"eos_token is {args.eos_token!r}, but {reason}. Leave it out, and set it on the tokenizer "
                "that writes them."
            )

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
            self._total_train_tokens = (
                counted + tokens // self.get_tp_size() // self._micro.input_form.context_size
            )
            self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return result

    def _slot_losses(self, output: Any, targets: torch.Tensor, is_part: bool) -> torch.Tensor:
        losses = super()._slot_losses(output, targets, is_part)
        args: Any = self.args
        return losses * losses.detach().neg().exp() if args.loss_type == "dft" else losses

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is self._stand_in or isinstance(dataset, PackedLoader):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        others = {name: data for name, data in datasets.items() if not isinstance(data, PackedLoader)}
        super()._reject_skip_prepare_without_labels(others, *args)
