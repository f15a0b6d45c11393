"""A Lightning data module whose place in the stream is saved with Lightning's checkpoints.

Lightning keeps the first length that it is told, though epochs differ, so it is told none. It then
reads a batch ahead, so the state that is saved is that of the last batch trained on, not the loader's.
"""

import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from streampack.batch.data import step_counts, with_step_counts
from streampack.batch.means import StepCounts
from streampack.batch.packed import PackedBatch
from streampack.config.load import ConfigLike, load_config
from streampack.config.schema import Config
from streampack.errors import ConfigError, StateError, require
from streampack.integrations._held_out import check_held_out
from streampack.integrations._model_checks import check_trainer_tokenizer, probe_for_trainer
from streampack.loader.feed.transform import Transform
from streampack.loader.loader import PackedLoader

require("lightning", "lightning")

from lightning.pytorch import Callback, LightningDataModule  # noqa: E402

__all__ = ["PackedDataModule"]


class _Batches:
    def __init__(self, start: Callable[[], Iterator[PackedBatch]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[PackedBatch]:
        return self._start()


class _Untrained(NamedTuple):
    """What is kept of a batch from when it is read until it is trained on."""

    state: Callable[[], dict[str, Any]]  # after it
    counts: StepCounts
    numbering: tuple[int, int]  # the step that the loader took it for, and the batches of one


class _ReadAheadLoader(PackedLoader):
    """Its weights change from the next step that is trained, though batches of that were read already."""

    read_again: Callable[[Callable[[], None]], None] = operator.call

    def set_weights(self, weights: Mapping[str, float] | None) -> None:
        self.read_again(functools.partial(super().set_weights, weights))


class _TrainedStateCallback(Callback):
    """Tells the data module what has been trained on, and makes accumulated batches one step."""

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, number: int) -> None:
        data = trainer.datamodule
        if isinstance(data, PackedDataModule):
            if not number % trainer.accumulate_grad_batches and data._ahead[0].numbering != data._numbering():
                data._step_rest = 0
                data._read_again(data._number_steps)
            if trainer.accumulate_grad_batches > 1:
                data._join_step(batch, number)
            data._trained, data._step_rest = data._ahead.popleft().state, max(data._step_rest - 1, 0)

    def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
        """Lightning has divided the loss by the batches in a step, but it is a share of the step already."""
        count = trainer.accumulate_grad_batches
        if isinstance(trainer.datamodule, PackedDataModule) and count > 1:
            loss.register_hook(lambda gradient: gradient * count)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        data = trainer.datamodule
        if trainer.state.fn != "fit" or not isinstance(data, PackedDataModule):
            return
        if type(data).__qualname__ not in checkpoint:
            raise StateError(
                f"The checkpoint holds no state of a {type(data).__qualname__}, so the data cannot be "
                "resumed. To start the data anew, load only the weights, with load_from_checkpoint."
            )
        _finish_epoch(checkpoint["loops"]["fit_loop"])


def _finish_epoch(loop: dict[str, Any]) -> None:
    """Make a checkpoint from after an epoch's last batch one from the start of the next epoch.

    Lightning would otherwise count an empty epoch, or number the next one's batches on from this one's.
    """
    batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
    if not batches["is_last_batch"]:
        return
    if epochs["total"]["processed"] < epochs["total"]["started"]:
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1  # the loggers' step
    for counts in (epochs["total"], epochs["current"], batches["total"]):
        counts.update(dict.fromkeys(counts, counts["started"]))
    batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


def _language_model(module: torch.nn.Module) -> torch.nn.Module | None:
    """The outermost transformers model with an output layer. One that trains goes before a frozen one."""
    models = [
        part
        for part in module.modules()
        if hasattr(part, "get_output_embeddings") and part.get_output_embeddings() is not None  # type: ignore[operator]
    ]
    training = (part for part in models if any(weight.requires_grad for weight in part.parameters()))
    return next(training, models[0] if models else None)


class _ThroughWrapper(torch.nn.Module):
    """Calls a part of the LightningModule by way of the wrapper that gathers its sharded weights."""

    def __init__(self, model: torch.nn.Module, wrapper: torch.nn.Module, module: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.wrapper, self._parts = model, wrapper, (module,)

    def forward(self, **inputs: Any) -> Any:
        attributes = vars(self._parts[0])
        before, attributes["forward"] = attributes.get("forward"), self.model
        try:
            return self.wrapper(**inputs)
        finally:
            del attributes["forward"]
            attributes.update({"forward": before} if before else {})


class PackedDataModule(LightningDataModule):
    """Delivers `PackedBatch` objects. Loaders are made in each process, once its rank is known.

    Every validation run reads epoch 0 of `val_config`. `loader` is the training loader, after `setup`.

    Args:
        model: The language model to probe. By default it is the transformers model in the LightningModule.
        tokenizer: What to compare the shards' tokenizer with. By default it is the model's own.
        probe, check_tokenizer: Whether to do those two.
        allow_changes: Whether a checkpoint may be resumed under other data or settings, as in the loader.
        cp_size: So many neighbouring ranks divide each row, as along a mesh's `cp`.
    """

    def __init__(
        self,
        config: ConfigLike,
        val_config: ConfigLike | None = None,
        *,
        transform: Transform | None = None,
        model: torch.nn.Module | None = None,
        tokenizer: Any = None,
        probe: bool = True,
        check_tokenizer: bool = True,
        allow_changes: bool = False,
        cp_size: int = 1,
    ) -> None:
        super().__init__()
        self._model, self._tokenizer = model, tokenizer
        self._probes, self._checks_tokenizer = probe, check_tokenizer
        self._unfitted: list[PackedLoader] = []
        self._config, self._transform = load_config(config), transform
        self._val_config = None if val_config is None else load_config(val_config)
        if self._val_config and self._val_config.loader.endless:
            raise ConfigError("val_config sets loader.endless, so validation would never end. Unset it.")
        if self._val_config:
            check_held_out(self._config, self._val_config)
        self.loader: PackedLoader
        self._val_loader: PackedLoader | None = None
        self._allows_changes, self._cp_size = allow_changes, cp_size
        self._mesh: DeviceMesh | None = None
        self._trained: Callable[[], dict[str, Any]] | None = None
        self._ahead: deque[_Untrained] = deque()
        self._unread: Iterator[PackedBatch] = iter(())
        self._waiting: deque[PackedBatch] = deque()  # read for their counts, and not yet given to Lightning
        self._step_counts: StepCounts | None = None  # of the batches that are being accumulated
        self._step_rest = 0  # how many of those are not yet trained on
        self._given: PackedBatch | None = None  # the last that Lightning got, which it holds until its turn
        self._epoch, self._accumulate = 0, 1

    def _open(self, config: Config) -> _ReadAheadLoader:
        trainer: Any = self.trainer
        place = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        ranks, parts = place["num_replicas"], self._cp_size
        if parts == 1:
            return _ReadAheadLoader(config, rank=place["rank"], world_size=ranks, transform=self._transform)
        if parts < 1 or ranks % parts or ranks != trainer.world_size:
            raise ConfigError(
                f"cp_size is {parts}, and {ranks} of the {trainer.world_size} ranks are data-parallel. "
                "Choose a divisor of their number, and a strategy without tensor parallelism."
            )
        if self._mesh is None:
            kind = trainer.strategy.root_device.type
            self._mesh = init_device_mesh(kind, (ranks // parts, parts), mesh_dim_names=("dp", "cp"))
        return _ReadAheadLoader(config, mesh=self._mesh, transform=self._transform)

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        if trainer.accumulate_grad_batches != 1 and trainer.strategy.handles_gradient_accumulation:
            raise ConfigError(
                f"accumulate_grad_batches is {trainer.accumulate_grad_batches}, and this strategy weighs "
                "batches by itself, whatever their loss tokens. Leave it at 1, raise loader.batch_size, and "
                "loop over batch.micro_batches() in training_step."
            )
        if not any(isinstance(callback, _TrainedStateCallback) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, _TrainedStateCallback())
        self.loader = loader = self._open(self._config)
        loader.read_again = self._read_again
        self._val_loader = self._open(self._val_config) if self._val_config else None
        self._unfitted = list(filter(None, (self.loader, self._val_loader)))
        self._trained = self._trained or self.loader.lazy_state_dict()

    def _fit(self, loader: PackedLoader) -> None:
        """Before a loader's first batch, since only then is the model wrapped and on its device."""
        if loader not in self._unfitted:
            return
        trainer: Any = self.trainer
        module, wrapper = trainer.lightning_module, trainer.strategy.model
        model = _language_model(module) if self._model is None else self._model
        if self._checks_tokenizer:
            check_trainer_tokenizer(loader, self._tokenizer, model)
        if self._probes:
            if model is None:
                raise ConfigError(
                    f"{type(module).__name__} holds no transformers language model, so nothing shows that "
                    "the samples in a packed row stay apart. Give the data module your model as model=, or "
                    "pass probe=False if you keep them apart yourself."
                )
            if wrapper is not module and not isinstance(wrapper, DistributedDataParallel):
                model = _ThroughWrapper(model, wrapper, module)
            with trainer.precision_plugin.forward_context():
                probe_for_trainer(loader, model)
        self._unfitted.remove(loader)

    def teardown(self, stage: str) -> None:
        for loader in filter(None, (self.loader, self._val_loader)):
            loader.close()

    def train_dataloader(self) -> _Batches:
        return _Batches(self._train_batches)

    def _train_batches(self) -> Iterator[PackedBatch]:
        self._fit(self.loader)
        # A loop that was left early had read ahead.
        self.loader.load_state_dict(self.state_dict(), allow_changes=self._allows_changes)
        self._number_steps()
        self._trained, self._epoch, self._step_rest = self.loader.lazy_state_dict(), self.loader.epoch, 0
        self._ahead.clear()
        self._waiting.clear()
        self._unread, self._step_counts = iter(self.loader), None
        while self._read(0 if self._waiting else 1):
            self._given = self._waiting.popleft()
            yield self._given

    def _numbering(self) -> tuple[int, int]:
        """The step as loggers get it, and the batches of one."""
        trainer: Any = self.trainer
        return trainer.fit_loop.epoch_loop._batches_that_stepped, trainer.accumulate_grad_batches

    def _number_steps(self) -> None:
        step, self._accumulate = self._numbering()
        self.loader.number_steps(step, accumulate=self._accumulate)

    def _read(self, count: int) -> bool:
        """Read up to so many further batches, and return whether any is waiting."""
        step = self.loader.next_step
        for batch in itertools.islice(self._unread, max(count, 0)):
            state = self.loader.lazy_state_dict()
            self._ahead.append(_Untrained(state, step_counts(batch), (step, self._accumulate)))
            self._waiting.append(batch)
            step = self.loader.next_step
        return bool(self._waiting)

    def _read_again(self, change: Callable[[], None]) -> None:
        """Make a change where the step that is being trained ends, and read again what Lightning holds."""
        loader, kept = self.loader, self._step_rest
        held = len(self._ahead) - len(self._waiting) - kept
        loader.feed.keep_workers()
        state = self._ahead[kept - 1].state() if kept else self.state_dict()
        loader.load_state_dict(state, allow_changes=self._allows_changes)
        while len(self._ahead) > kept:
            self._ahead.pop()
            if self._waiting:
                self._waiting.pop()
        try:
            change()
        finally:
            if kept:
                self._ahead[-1] = self._ahead[-1]._replace(state=loader.lazy_state_dict())
            else:
                self._trained = loader.lazy_state_dict()
            self._unread = iter(loader if loader.layout.endless or loader.epoch == self._epoch else ())
            if held > 0 and not self._read(held):  # what is left of the epoch is a tail that is dropped
                self._unread = itertools.islice(loader, held)
                self._read(held)
            if held > 0:
                again = self._waiting[-1]
                self._waiting.clear()
                assert self._given is not None
                vars(self._given).clear()
                vars(self._given).update(vars(again))

    def _join_step(self, batch: Any, number: int) -> None:
        """Give a batch the counts of its whole step. It changes in place, since Lightning holds it."""
        trainer: Any = self.trainer
        if not isinstance(batch, PackedBatch):
            raise ConfigError(
                f"A hook has made a {type(batch).__name__} of the batch, which cannot take the counts of an "
                "accumulated step. Convert it in training_step, or leave accumulate_grad_batches at 1."
            )
        done = number % trainer.accumulate_grad_batches
        if not done or self._step_counts is None:
            size = min(trainer.accumulate_grad_batches - done, trainer.num_training_batches - number)
            self._read(size - len(self._ahead))
            self._step_rest = min(size, len(self._ahead))
            self._step_counts = StepCounts.sum([each.counts for each in itertools.islice(self._ahead, size)])
        vars(batch).update(vars(with_step_counts(batch, self._step_counts)))

    def val_dataloader(self) -> Any:
        return _Batches(self._val_batches) if self._val_loader else []

    def _val_batches(self) -> Iterator[PackedBatch]:
        assert self._val_loader
        self._fit(self._val_loader)
        self._val_loader.rewind()
        yield from self._val_loader

    def state_dict(self) -> dict[str, Any]:
        return self._trained() if self._trained else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._trained = state_dict.copy
