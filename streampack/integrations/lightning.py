"""A Lightning data module whose place in the stream is saved with Lightning's checkpoints.

Lightning keeps the first length that it is told, though epochs differ, so it is told none. It then
reads a batch ahead, so the state that is saved is that of the last batch trained on, not the loader's.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from streampack.batch.packed import PackedBatch
from streampack.config.load import ConfigLike, load_config
from streampack.config.schema import Config
from streampack.errors import ConfigError, StateError, require
from streampack.feed.decode import Transform
from streampack.loader.loader import PackedLoader

require("lightning", "lightning")

from lightning.pytorch import Callback, LightningDataModule  # noqa: E402

__all__ = ["PackedDataModule"]


class _Batches:
    def __init__(self, start: Callable[[], Iterator[PackedBatch]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[PackedBatch]:
        return self._start()


class _Follower(Callback):
    """Tells the data module what has been trained on."""

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        data = trainer.datamodule
        if isinstance(data, PackedDataModule):
            data._trained = data._ahead.popleft()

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


class PackedDataModule(LightningDataModule):
    """Delivers `PackedBatch` objects. Loaders are made in each process, once its rank is known.

    Every validation run reads epoch 0 of `val_config`. `loader` is the training loader, after `setup`.
    """

    def __init__(
        self, config: ConfigLike, val_config: ConfigLike | None = None, *, transform: Transform | None = None
    ) -> None:
        super().__init__()
        self._config, self._transform = load_config(config), transform
        self._val_config = None if val_config is None else load_config(val_config)
        if self._val_config and self._val_config.loader.endless:
            raise ConfigError("val_config sets loader.endless, so validation would never end. Unset it.")
        self.loader: PackedLoader
        self._val_loader: PackedLoader | None = None
        self._trained: dict[str, Any] = {}
        self._ahead: deque[dict[str, Any]] = deque()

    def _open(self, config: Config) -> PackedLoader:
        trainer: Any = self.trainer
        place = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return PackedLoader(
            config, rank=place["rank"], world_size=place["num_replicas"], transform=self._transform
        )

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        if trainer.accumulate_grad_batches != 1:
            raise ConfigError(
                f"accumulate_grad_batches is {trainer.accumulate_grad_batches}, which weighs batches equally "
                "whatever their loss tokens. Leave it at 1, raise loader.batch_size, and loop over "
                "batch.micro_batches() in training_step."
            )
        if not any(isinstance(callback, _Follower) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, _Follower())
        self.loader = self._open(self._config)
        self._val_loader = self._open(self._val_config) if self._val_config else None
        self._trained = self._trained or self.loader.state_dict()

    def teardown(self, stage: str) -> None:
        for loader in filter(None, (self.loader, self._val_loader)):
            loader.close()

    def train_dataloader(self) -> _Batches:
        return _Batches(self._train_batches)

    def _train_batches(self) -> Iterator[PackedBatch]:
        self.loader.load_state_dict(self._trained)  # a loop that was left early had read ahead
        self._ahead.clear()
        for batch in self.loader:
            self._ahead.append(self.loader.state_dict())
            yield batch

    def val_dataloader(self) -> Any:
        return _Batches(self._val_batches) if self._val_loader else []

    def _val_batches(self) -> Iterator[PackedBatch]:
        assert self._val_loader
        self._val_loader.rewind()
        yield from self._val_loader

    def state_dict(self) -> dict[str, Any]:
        return self._trained

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._trained = state_dict
