"""A `Trainer` that saves its model so that it is prompted, and stops, as it was trained."""

from typing import Any

from transformers import Trainer

from streampack.errors import warn
from streampack.integrations.prompting import adopt_settings, adopt_stop_tokens, find_tokenizer
from streampack.loader.loader import PackedLoader
from streampack.media.kinds import processors_for
from streampack.models.tokenizer import own_tokenizer


class SavedPrompting(Trainer):
    """`processing_class` itself is changed, since many programs save it again after `save_model`."""

    _has_adopted = False  # so that a template that is set after training stays

    def _adopt_settings(self) -> None:
        if isinstance(self.train_dataset, PackedLoader) and not self._has_adopted:
            adopt_settings(self.train_dataset, self.processing_class)
            adopt_stop_tokens(self.train_dataset, self.processing_class, self.model)
            self._has_adopted = True

    def _tokenizer_to_check(self, loader: PackedLoader) -> Any:
        """Return `processing_class`, or else the model's own tokenizer as it will be saved; or None."""
        if self.processing_class is not None or not isinstance(self.train_dataset, PackedLoader):
            return self.processing_class
        if (tokenizer := own_tokenizer(self.model, loader.feed.demands().tokenizers)) is not None:
            adopt_settings(self.train_dataset, tokenizer)
        return tokenizer

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        self._adopt_settings()
        if self.args.should_save and isinstance(self.train_dataset, PackedLoader):
            self._save_missing_tokenizer(self.train_dataset, output_dir or self.args.output_dir)
        super()._save(output_dir, *args, **kwargs)

    def _save_missing_tokenizer(self, loader: PackedLoader, folder: Any) -> None:
        """For media, a `processing_class` that is only a tokenizer is then saved over the processor's."""
        has_media = loader.feed.shape.processor is not None
        if hasattr(self.processing_class, "tokenizer" if has_media else "save_pretrained"):
            return
        if (found := find_tokenizer(loader, self.model)) is not None:
            adopt_stop_tokens(loader, found, self.model)
            found.save_pretrained(folder)
        elif trained := loader.feed.shape.processor:
            for processor in processors_for(trained):
                processor.kind.save_settings(folder, trained)
            warn(
                "The model is saved with its media settings but not its whole processor, which is not on "
                "this machine or needs torchvision. Pass it as processing_class.",
                stacklevel=2,
            )
        elif any(info.chat_templates for info in loader.feed.demands().tokenizers.values()):
            warn(
                "The model is saved without its tokenizer, since the one that wrote the shards is not on "
                "this machine. Pass it as processing_class.",
                stacklevel=2,
            )
