"""A `Trainer`'s epochs and step counts, taken from its loader, and its resuming from a checkpoint.

`Trainer` takes all epochs to be equally long, and finds its place after a resume by dividing the step
number and skipping batches. Here the loader's saved state says where training stands, and its plan
says how many steps are left. As in `Trainer`, an update is one step of the optimizer.
"""

import copy
import itertools
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from streampack.errors import ConfigError, StateError, warn
from streampack.integrations._arguments import training_options
from streampack.loader.feed.course_log import LOG_FOLDER
from streampack.loader.feed.state import STATE_FILE

_BATCH_SIZE_FILE = "streampack_batch_size.json"


class LoaderEpochs(Trainer):
    """Takes its epochs, its step counts and its place after a resume from the loader."""

    train_dataset: Any  # a PackedLoader

    def __init__(self, *args: Any, allow_changes: bool | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._allows_changes = allow_changes
        self._saved = TrainerState()  # of the checkpoint that is resumed
        # The last update whose batches were read, and what gives the loader's state from before them.
        self._step_began: tuple[int, Callable[[], dict[str, Any]]] | None = None

    def _inner_training_loop(self, batch_size: int | None = None, *_: Any, **kwargs: Any) -> Any:
        loader, checkpoint = self.train_dataset, kwargs["resume_from_checkpoint"]
        self._saved, self._step_began = TrainerState(), None
        if checkpoint is not None:
            self._saved = TrainerState.load_from_json(str(Path(checkpoint, TRAINER_STATE_NAME)))
        options = training_options(self.args, loader, self._kept_batch_size(checkpoint))
        if loader.feed.demands().lazy and self.args.max_steps > 0:  # its epochs have no known length
            options["endless"] = True
        loader.set_options(**options)
        if checkpoint is None or self.args.ignore_data_skip:
            loader.rewind(int(self._saved.epoch or 0))
        else:
            path = Path(checkpoint, STATE_FILE)
            loader.course_log.adopt(Path(checkpoint, LOG_FOLDER))
            try:
                loader.load_state_dict(json.loads(path.read_bytes()), allow_changes=self._allows_changes)
            except (OSError, ValueError) as error:
                raise StateError(
                    f"Cannot resume the data from {path}: {str(error).rstrip('.')}. With "
                    "ignore_data_skip=True, training goes on from the start of the checkpoint's epoch."
                ) from None
        return super()._inner_training_loop(batch_size, **kwargs)

    def _kept_batch_size(self, checkpoint: str | None) -> int | None:
        """A resumed run keeps its batch size unless the argument has changed, or the config sets one.

        A checkpoint that does not record it is from a release in which an unset batch size was 1.
        """
        if checkpoint is None or self._saved.train_batch_size != self.args.train_batch_size:
            return None
        path = Path(checkpoint, _BATCH_SIZE_FILE)
        return json.loads(path.read_bytes()) if path.exists() else 1

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def _count_updates(self, batches: int) -> int:
        return -(-batches // self.args.gradient_accumulation_steps)

    def _batches_to_the_end(self) -> int | None:
        """The batches from here to the end of the run, or None if neither phases nor `max_passes` end it."""
        loader = self.train_dataset
        return None if loader.feed.run_end() is None else loader.count_run_steps(left=True)

    def _updates_in_epochs(self) -> int:
        """From here to the end of `num_train_epochs`, or of the run if that is sooner."""
        loader, wanted, updates = self.train_dataset, self.args.num_train_epochs, 0
        ahead = self._batches_to_the_end()
        for epoch in range(loader.epoch, math.ceil(wanted)):
            if ahead is not None and ahead <= 0:
                break
            batches = loader.count_steps_left() if epoch == loader.epoch else loader.count_steps(epoch)
            whole = self._count_updates(loader.count_steps(epoch))
            done = whole - self._count_updates(batches)
            in_epoch = math.ceil(whole * min(wanted - epoch, 1)) - done
            if ahead is not None:
                in_epoch = min(in_epoch, self._count_updates(ahead))
                ahead -= min(batches, in_epoch * self.args.gradient_accumulation_steps)
            updates += in_epoch
        if ahead is not None and ahead > 0 and loader.config.phases[-1].tokens:
            warn(
                f"num_train_epochs is {wanted:g}, so training stops {ahead:,} batches before the last phase "
                "ends. Raise it: the end of the phases then ends training.",
                stacklevel=2,
            )
        return updates

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        loader, done = self.train_dataset, self._saved.global_step
        endless = loader.config.loader.endless
        if args.max_steps > 0:
            epochs, max_steps = sys.maxsize, args.max_steps
        elif endless:
            raise ConfigError("loader.endless is set, so epochs do not end. Set max_steps.")
        else:
            epochs, max_steps = math.ceil(args.num_train_epochs), done + self._updates_in_epochs()
        batches = max_steps * args.gradient_accumulation_steps if endless else len(loader)
        size = loader.layout.global_batch_size
        per_update = size * args.gradient_accumulation_steps
        return (
            epochs if max_steps > done else 0,
            max(self._count_updates(batches), 1),  # in an epoch
            batches * size,  # the packs of an epoch, which `Trainer` reports as examples
            max_steps * per_update,  # and those of the run
            per_update,
            batches,
            max_steps,
        )

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The epochs that are done, and the batches to skip. An endless run is one epoch to `Trainer`."""
        super()._init_training_state(*args, **kwargs)
        return 0 if self.train_dataset.config.loader.endless else self.train_dataset.epoch, 0

    def _run_epoch(self, *_: Any, **kwargs: Any) -> None:
        loader, accumulate = self.train_dataset, self.args.gradient_accumulation_steps
        is_lazy = loader.feed.demands().lazy
        if not loader.feed.count_packs(loader.epoch, 1) and (is_lazy or self._batches_to_the_end() == 0):
            warn("Training stops early, since every source has had its max_passes.", stacklevel=2)
            self.control.should_training_stop = True
            return
        if loader.config.loader.endless:
            done = self.state.global_step
            left = (self.state.max_steps - done) * accumulate
        elif loader.epoch > kwargs["epoch"]:  # `loader.skip` has passed all of it
            return
        else:
            loader.set_epoch(kwargs["epoch"])
            if not len(loader):
                raise ConfigError(
                    f"Epoch {loader.epoch} has no whole batch. Lower loader.batch_size, or set loader.tail "
                    "to pad."
                )
            left = loader.count_steps_left()
            done = self._count_updates(len(loader)) - self._count_updates(left)
        if left:
            counts = {
                "steps_in_epoch": done * accumulate + left,
                "num_update_steps_per_epoch": done + self._count_updates(left),
                "steps_trained_in_current_epoch": done * accumulate,
            }
            super()._run_epoch(**kwargs | counts)
            is_stopped = self.control.should_epoch_stop or self.control.should_training_stop
            if not (is_stopped or loader.config.loader.endless) and loader.epoch == kwargs["epoch"]:
                self._run_epoch(**kwargs | {"resume_from_checkpoint": None})  # new weights have lengthened it

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        accumulate = self.args.gradient_accumulation_steps
        self.train_dataset.number_steps(self.state.global_step + 1, accumulate=accumulate)  # as it is logged
        self._step_began = self.state.global_step, self.train_dataset.lazy_state_dict()
        return list(itertools.islice(epoch_iterator, num_batches)), None

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step = self.state.global_step
        if self.args.should_save:
            # A signal can ask for a checkpoint when a step's batches are read but not yet learnt from.
            began = self._step_began
            state = began[1]() if began and began[0] == step else self.train_dataset.state_dict()
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(state))
            self.train_dataset.course_log.copy_to(folder / LOG_FOLDER)
            (folder / _BATCH_SIZE_FILE).write_text(json.dumps(self.train_dataset.layout.batch_size))
        super()._save_checkpoint(model, trial)


class WholeCheckpoints(Trainer):
    """Restores the weights that transformers saves under older names, which `Trainer` passes over."""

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
