"""Restoring the weights that transformers saves under older names, which its `Trainer` passes over."""

import copy
from typing import Any

from transformers import PreTrainedModel, Trainer

from streampack.errors import StateError


class WholeCheckpoints(Trainer):
    _checkpoint: Any = None  # the folder that is being loaded

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *arguments: Any, **keywords: Any) -> None:
        self._checkpoint = resume_from_checkpoint
        super()._load_from_checkpoint(resume_from_checkpoint, *arguments, **keywords)

    def _load_best_model(self) -> None:
        self._checkpoint = self.state.best_model_checkpoint
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        model = self.model
        if not (
            load_result.missing_keys and load_result.unexpected_keys and isinstance(model, PreTrainedModel)
        ):
            return super()._issue_warnings_after_load(load_result)
        # Only `from_pretrained` knows the older names. Its model stays on the CPU.
        kind: Any = type(model)
        stored, report = kind.from_pretrained(
            self._checkpoint, config=copy.deepcopy(model.config), dtype=model.dtype, output_loading_info=True
        )
        if report["missing_keys"]:
            raise StateError(
                f"{self._checkpoint} has no weight {min(report['missing_keys'])}, but has others such as "
                f"{load_result.unexpected_keys[0]}. Resume with the model that it was saved from."
            )
        model.load_state_dict(stored.state_dict())
        return None
