"""Streampack as Megatron-LM's external data loader. Megatron is imported only when one is made."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch

from streampack.config.load import ConfigLike
from streampack.config.schema import Config
from streampack.errors import ConfigError, StateError, require
from streampack.formats.samples.tokens import IGNORE
from streampack.integrations._framework_config import (
    for_validation,
    inputs_per_row,
    read_config,
    with_settings,
    with_steps,
)
from streampack.integrations._framework_passes import FrameworkPasses, Rows, positions_from
from streampack.loader.loader import PackedLoader

# Arguments that only Megatron's own datasets follow, each with what to do instead.
_UNFOLLOWED = {
    "eod_mask_loss": "The token after a document's end has no loss unless packing.document_masking is false.",
    "reset_position_ids": "Pass --dataloader-inter-document-masking.",
    "reset_attention_mask": "Pass --dataloader-inter-document-masking.",
    "fim_data": "Set prepare.fim_rate, on raw text.",
    "phase_transition_iterations": "Set data.phases.",
    "full_validation": "Pass --eval-iters.",
    "sequence_packing_scheduler": "The loader packs and balances the steps itself.",
    "dynamic_context_parallel": "Pass a fixed --context-parallel-size.",
    "hybrid_context_parallel": "Pass a fixed --context-parallel-size.",
}
_VARYING_STEPS = ("rampup_batch_size", "step_batch_size_schedule", "decrease_batch_size_if_needed")


class PackedIterator:
    """Megatron's micro-batches, for the dataset provider to return under `--dataloader-type external`.

    The width, the batch sizes and the ranks are Megatron's. The state is saved with each checkpoint, and is
    restored from the one that Megatron has loaded.

    Args:
        config: A YAML file's path, a dict or a `Config`.
        overrides: Changes to it, such as "data.seed=1".
        validation: Make the validation iterator. It reads `data.holdout`, or else `data.split`.
        resume: False begins the data at its start, even if Megatron has loaded a checkpoint.
        allow_changes: Resume although the data or the settings have changed, as for a longer context.
        args: Megatron's arguments, for a loop of your own around megatron-core. Unset, `get_args()`.

    Attributes:
        loader: The `PackedLoader` inside, for its `stats` and `set_weights`.
    """

    is_save_state_rank_independent = True  # so Megatron writes one file, and not one for each rank

    def __init__(
        self,
        config: ConfigLike,
        overrides: Iterable[str] = (),
        *,
        validation: bool = False,
        resume: bool = True,
        allow_changes: bool = False,
        args: Any = None,
    ) -> None:
        vocab_size = getattr(args, "padded_vocab_size", None)
        if args is None:
            training = require("megatron.training", "megatron")
            args, vocab_size = training.get_args(), training.get_tokenizer().vocab_size
        self._args, self._is_validation = args, validation
        self._has_boundaries = bool(self._flag("sft") or self._flag("dataloader_inter_document_masking"))
        ranks = require("megatron.core.parallel_state", "megatron")
        rank, world_size = ranks.get_data_parallel_rank(), ranks.get_data_parallel_world_size() or 1
        settings = self._settings(read_config(config, overrides, args.seq_length, "Megatron"), world_size)
        self.loader = PackedLoader(settings, rank=rank, world_size=world_size, allow_changes=allow_changes)
        self._passes = FrameworkPasses(self.loader, "Megatron", vocab_size)
        self._check_boundaries()
        # With a virtual pipeline Megatron holds a list of iterators, from which it cannot save a state.
        is_saved = not validation and not self._flag("virtual_pipeline_model_parallel_size")
        state_folder = self._flag("dataloader_save")
        if is_saved and not state_folder:
            args.dataloader_save = self._flag("save")
        if resume and getattr(progress := _progress(args), "iteration", None):
            if is_saved:
                self._load([self._flag("load"), state_folder], progress.iteration)
            else:
                self._skip_consumed(progress, allow_changes)

    def _flag(self, name: str) -> Any:
        return getattr(self._args, name, None)

    def _size(self, name: str) -> int:
        return (self._is_validation and self._flag(f"eval_{name}")) or getattr(self._args, name)

    def _step_size(self) -> int:
        """Return the rows of Megatron's current step, on all ranks together."""
        if self._is_validation or not any(map(self._flag, _VARYING_STEPS)):
            return self._size("global_batch_size")
        calculator = require("megatron.core.num_microbatches_calculator", "megatron")
        return calculator.get_current_running_global_batch_size()

    def _settings(self, config: Config, world_size: int) -> Config:
        for name, instead in _UNFOLLOWED.items():
            if self._flag(name):
                flag = "--" + name.replace("_", "-")
                raise ConfigError(f"PackedIterator cannot follow {flag}, so leave that out. {instead}")
        if getattr(self._args, "dataloader_type", "external") != "external":
            raise ConfigError(
                "Megatron would take PackedIterator for a dataset. Pass --dataloader-type external."
            )
        if (inputs := inputs_per_row(config)) != self._args.seq_length:
            raise ConfigError(
                f"packing.max_input_seq_length gives rows of {inputs:,} inputs, but --seq-length is "
                f"{self._args.seq_length:,}. Leave the key out."
            )
        config = for_validation(config, endless=True) if self._is_validation else config
        config = with_settings(config, {"loader.endless": True}, "Megatron counts steps and not epochs")
        if self._flag("sft") and (parts := self._flag("context_parallel_size") or 1) > 1:
            multiple = (
                2 * parts * (self._args.tensor_model_parallel_size if self._flag("sequence_parallel") else 1)
            )
            if config.packing.make_sequence_length_divisible_by % multiple:
                needed = {"packing.make_sequence_length_divisible_by": multiple}
                config = with_settings(config, needed, "--sft cuts each sample for context parallelism")
        rows, step = self._size("micro_batch_size"), self._step_size()
        reason = f"Megatron has a global batch size of {step:,} and a micro batch size of {rows:,}"
        return with_steps(
            config,
            rows_per_pass=rows,
            rows_per_step=step,
            world_size=world_size,
            hidden_size=self._flag("hidden_size"),
            reason=reason,
        )

    def _check_boundaries(self) -> None:
        packing = self.loader.config.packing
        holds_one = packing.packing_buffer_size is None or packing.max_sequences_per_bin == 1
        is_one_sequence = not packing.document_masking or (
            holds_one and packing.algorithm != "wrapped" and not self.loader.feed.shape.has_groups
        )
        if not (self._has_boundaries or is_one_sequence):
            raise ConfigError(
                "Megatron would let the samples in a row see each other. Pass "
                "--dataloader-inter-document-masking. If they are meant to, set packing.algorithm: wrapped "
                "and packing.document_masking: false."
            )

    def _load(self, folders: list[Any], iteration: int) -> None:
        pattern = f"iter_{iteration:07d}/mp_rank_00*/train_dataloader_dprank000.pt"
        folders = [os.fspath(folder) for folder in folders if folder]
        if (file := next((file for each in folders for file in Path(each).glob(pattern)), None)) is None:
            raise StateError(
                f"Megatron goes on from iteration {iteration:,}, but there is no {pattern} in "
                f"{' or '.join(folders) or '--load'}, so samples would be repeated. Load a checkpoint "
                "that has it, or pass resume=False to begin the data at its start."
            )
        self.restore_state(torch.load(file, weights_only=True)["dataloader_state_dict"])

    def _skip_consumed(self, progress: Any, allow_changes: bool) -> None:
        """Go on by Megatron's count of samples, as its own loader does."""
        if self._is_validation:
            self.loader.skip(getattr(progress, "consumed_valid_samples", 0) // self._step_size())
            return
        has_varied = any(map(self._flag, _VARYING_STEPS))
        if (
            allow_changes
            or has_varied
            or progress.consumed_train_samples != progress.iteration * self._step_size()
        ):
            raise StateError(
                "With a virtual pipeline Megatron saves no state of the loader, so a run resumes only with "
                "the settings and the one global batch size that it began with. Keep those, or pass "
                "resume=False and a new data.seed to begin the data anew."
            )
        self.loader.skip(progress.iteration)
        self.loader.number_steps(progress.iteration + 1)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, torch.Tensor]:
        if self._passes.is_between_steps:
            self._passes.set_step_size(self._step_size())
        if (rows := next(self._passes, None)) is None:
            raise StopIteration("Every source has had its max_passes. Raise those, or lower --train-iters.")
        batch = {
            "tokens": rows.tokens,
            "labels": rows.targets.clamp(min=0),
            "loss_mask": (rows.targets != IGNORE).float(),
            "position_ids": positions_from(rows.is_start),
        }
        if self._has_boundaries:
            bounds = _boundaries(rows)
            batch |= {"cu_seqlens": bounds, "max_seqlen": bounds.diff().amax(1)}
            if (self._flag("context_parallel_size") or 1) > 1:
                batch["cu_seqlens_padded"] = bounds.clone()
        if self._flag("create_attention_mask_in_dataloader"):  # true where a token cannot see another
            sequences = rows.is_start.cumsum(1)
            batch["attention_mask"] = ~(sequences[:, :, None] == sequences[:, None]).tril()[:, None]
        return batch

    def save_state(self) -> dict[str, Any]:
        """Return the state, which is the same on all ranks. Megatron calls this for each checkpoint."""
        return {"streampack": self._passes.save()}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        if "streampack" not in state:
            raise StateError(
                "This is another loader's state. Pass resume=False to begin the data at its start."
            )
        self._passes.restore(state["streampack"])

    def close(self) -> None:
        self.loader.close()


def _progress(args: Any) -> Any:
    """Return what counts Megatron's iterations and samples: its train state, or else its arguments."""
    get_train_state = getattr(sys.modules.get("megatron.training.global_vars"), "get_train_state", None)
    return (get_train_state and get_train_state()) or args


def _boundaries(rows: Rows) -> torch.Tensor:
    """Return each row's starts, and then its width up to width + 1 entries, as Megatron's datasets do.

    Padding is part of the sequence before it. A row of 4 with starts at 0 and 3 gives [0, 3, 4, 4, 4].
    """
    count, width = rows.is_start.shape
    bounds = torch.full((count, width + 1), width, dtype=torch.int32, device=rows.is_start.device)
    row, slot = rows.is_start.nonzero().unbind(1)
    bounds[row, rows.is_start.cumsum(1)[row, slot] - 1] = slot.int()
    return bounds
