"""Streampack as the data loader of a torchtitan recipe."""

import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from streampack.errors import ConfigError, require

require("torchtitan.trainer", "torchtitan")

from torchtitan.components.data.collators import HAS_PIN_MEMORY  # noqa: E402
from torchtitan.components.data.loader import BaseDataLoader  # noqa: E402
from torchtitan.components.data.types import TokenizedTrainingMicrobatch  # noqa: E402
from torchtitan.components.validator import BaseValidator  # noqa: E402
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402

from streampack.config.load import ConfigLike  # noqa: E402
from streampack.config.schema import WRAPPED  # noqa: E402
from streampack.config.schema import Config as LoaderSettings  # noqa: E402
from streampack.formats.samples.tokens import IGNORE  # noqa: E402
from streampack.integrations._framework_config import (  # noqa: E402
    for_validation,
    inputs_per_row,
    read_config,
    with_settings,
    with_steps,
)
from streampack.integrations._framework_passes import FrameworkPasses, Rows, positions_from  # noqa: E402
from streampack.loader.loader import PackedLoader  # noqa: E402
from streampack.models.tokenizer import WrongTokenizerError, check_tokenizer  # noqa: E402

__all__ = ["PackedDataLoader"]


class PackedDataLoader(BaseDataLoader):
    """Assign a `PackedDataLoader.Config` to a recipe's `dataloader`, or to that of its validator.

    The width, the ranks and the sizes of a micro-batch and of a step come from the recipe.

    Attributes:
        loader: The `PackedLoader` inside, for its `stats` and `set_weights`.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        config: ConfigLike
        """A YAML file's path, or a dict."""
        overrides: Sequence[str] = ()
        """Changes to it, such as "data.seed=1"."""
        repeat: bool = True
        """Run on from one epoch into the next. Otherwise the data ends with the first."""
        allow_changes: bool = False
        """Resume although the data or the settings have changed, as for a longer context."""
        check_tokenizer: bool = True
        """Refuse shards that were written with another tokenizer than the recipe's."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
    ) -> None:
        trainer, is_validating = _find_trainer()
        model = trainer.config.model if trainer else None
        self.max_num_documents, self._context = config.max_num_documents, max_context_length
        self._depth = config.num_mtp_layers or len(getattr(model, "mtp_layers", None) or ())
        settings, rows = _fit_rows(config, max_context_length, num_tokens_per_microbatch)
        settings = for_validation(settings, endless=config.repeat) if is_validating else settings
        passes = _count_passes(trainer, is_validating, settings, rows, dp_world_size)
        settings = with_steps(
            with_settings(settings, {"loader.endless": config.repeat}, f"repeat is {config.repeat}"),
            rows_per_pass=rows,
            rows_per_step=rows * passes * dp_world_size,
            world_size=dp_world_size,
            hidden_size=getattr(model, "dim", None),
            reason=f"torchtitan's step has {passes * dp_world_size:,} micro-batches of {rows:,} x "
            f"{inputs_per_row(settings):,} tokens",
        )
        self.loader = PackedLoader(
            settings, rank=dp_rank, world_size=dp_world_size, allow_changes=config.allow_changes
        )
        if config.check_tokenizer:
            _check_tokenizer(self.loader, tokenizer)
        self._passes = FrameworkPasses(self.loader, "torchtitan", getattr(model, "vocab_size", None))

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        return map(self._microbatch, self._passes)

    def _microbatch(self, rows: Rows) -> TokenizedTrainingMicrobatch:
        """Join the rows' real tokens. Padding comes last, and is numbered as torchtitan's own."""
        tokens, targets, is_start = (
            each[rows.is_real] for each in (rows.tokens, rows.targets, rows.is_start)
        )
        if self.max_num_documents and (documents := int(is_start.sum())) > self.max_num_documents:
            raise ConfigError(
                f"A micro-batch has {documents:,} sequences, since a group of several counts as one sample, "
                f"but max_num_documents is {self.max_num_documents:,}. Raise it."
            )
        padding = torch.arange(rows.tokens.numel() - len(tokens), device=tokens.device)
        tensors = {
            "input": torch.cat([tokens, torch.zeros_like(padding)]),
            "labels": torch.cat([targets, torch.full_like(padding, IGNORE)]),
            "positions": torch.cat([positions_from(is_start), padding % self._context]),
            "padding_mask": torch.arange(rows.tokens.numel(), device=tokens.device) >= len(tokens),
        }
        trained, routed = get_mtp_token_counts(
            target_mask=tensors["labels"] != IGNORE,
            positions=tensors["positions"],
            padding_mask=tensors["padding_mask"],
            num_mtp_layers=self._depth,
        )
        return TokenizedTrainingMicrobatch(
            **{name: each.pin_memory() if HAS_PIN_MEMORY else each for name, each in tensors.items()},
            loss_token_counts=trained if self._depth else trained[0],
            routing_token_counts=routed,
        )

    def state_dict(self) -> dict[str, Any]:
        """The same on all ranks, so a checkpoint resumes on any mesh."""
        return {"streampack": self._passes.save()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._passes.restore(state_dict["streampack"])

    def close(self) -> None:
        self.loader.close()


def _find_trainer() -> tuple[Any, bool]:
    """Return the trainer that is building this loader, if any, and whether it does so for its validator.

    torchtitan tells a loader neither the size of a step nor the model.

    Finding them among the callers is the reason for the upper bound on torchtitan's version.
    """
    frame, is_validating = inspect.currentframe(), False
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer):
            return caller, is_validating
        frame, is_validating = frame.f_back, is_validating or isinstance(caller, BaseValidator)
    return None, is_validating


def _count_passes(trainer: Any, is_validating: bool, settings: LoaderSettings, rows: int, ranks: int) -> int:
    """Return the micro-batches that each rank takes in a step. Without a trainer, the config says it."""
    if trainer is None:
        loader = settings.loader
        return max((loader.batch_size or (loader.global_batch_size or 0) // ranks) // rows, 1)
    training, parallelism = trainer.config.training, trainer.config.parallelism
    if is_validating or training.num_tokens_per_train_step < 0:
        return parallelism.num_pp_microbatches if parallelism.pipeline_parallel_degree > 1 else 1
    return training.num_tokens_per_train_step // (training.num_tokens_per_microbatch_per_dp_rank * ranks)


def _fit_rows(config: PackedDataLoader.Config, context: int, tokens: int) -> tuple[LoaderSettings, int]:
    """Return the settings with torchtitan's limits on a row, and the rows in a micro-batch of `tokens`.

    Rows are as wide as the context where they can be, so that the packs do not depend on the micro-batch.
    """
    width = tokens if tokens % context else context
    settings = read_config(config.config, config.overrides, width, "torchtitan")
    packing, inputs, limits = settings.packing, inputs_per_row(settings), {}
    rows, is_wrapped = tokens // inputs, packing.algorithm == WRAPPED
    if tokens % inputs:
        raise ConfigError(
            f"packing.max_input_seq_length gives rows of {inputs:,} inputs, which do not fill torchtitan's "
            f"num_tokens_per_microbatch_per_dp_rank of {tokens:,}. Leave it out."
        )
    if inputs > context:
        if is_wrapped:
            raise ConfigError(
                f"packing.algorithm is wrapped, so a sequence may fill a row of {inputs:,} tokens, but "
                f"max_context_length is {context:,}. Make that the width, and a micro-batch a multiple of it."
            )
        if packing.longest_sample > context:
            limits["packing.max_sample_length"] = context
    if documents := config.max_num_documents:
        has_any_number = is_wrapped and packing.document_masking
        if documents < (least := tokens if has_any_number else rows):
            raise ConfigError(
                f"max_num_documents is {documents:,}, but a micro-batch may have {least:,}. Raise it"
                + (", or choose another packing.algorithm than wrapped." if has_any_number else ".")
            )
        if not is_wrapped and (packing.max_sequences_per_bin or inputs) > documents // rows:
            limits["packing.max_sequences_per_bin"] = documents // rows
    reason = f"torchtitan has max_context_length={context} and max_num_documents={documents}"
    return with_settings(settings, limits, reason), rows


def _check_tokenizer(loader: PackedLoader, tokenizer: Any) -> None:
    try:
        check_tokenizer(loader.input_form.unchecked_tokenizers or {}, tokenizer)
    except WrongTokenizerError as error:
        raise ConfigError(f"{error} If this is meant, pass check_tokenizer=False.") from None
