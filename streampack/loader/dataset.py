"""The same batches under a DataLoader that the user owns."""

import fcntl
import json
import os
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from streampack.batch.collate import DeferredBatch
from streampack.batch.form import InputForm
from streampack.batch.packed import PackedBatch
from streampack.config.load import ConfigLike, load_config
from streampack.errors import ConfigError
from streampack.feed.decode import Decoder, Transform
from streampack.feed.schedule import micro_batch_spec
from streampack.loader.loader import describe, pass_on_warnings
from streampack.loader.local import LocalFeed
from streampack.loader.model import fit_to_model, warn_of_another_tokenizer
from streampack.loader.ranks import find_rank, group_of_all
from streampack.loader.shared_buffer import SharedBuffer
from streampack.plan.steps import Deal
from streampack.plan.stream import Cursor

_RECORD_BYTES = 8192


class _EpochCounter:
    """Workers are copies of the dataset, so they agree on the epoch through memory that all share."""

    def __init__(self) -> None:
        self._memory = SharedBuffer()
        self.set_next(0)

    def _read(self) -> Any:
        return json.loads(bytes(self._memory.view(_RECORD_BYTES)))

    def _write(self, *record: Any) -> None:
        self._memory.write([json.dumps(record).encode().ljust(_RECORD_BYTES)])

    def set_next(self, epoch: int) -> None:
        self._write(epoch, None, [])

    def next(self) -> int:
        return int(self._read()[0])

    def join(self, crew: Any, worker: int) -> int:
        """The epoch of the loop that this worker has just entered. The first to enter it starts one."""
        fcntl.lockf(self._memory.descriptor, fcntl.LOCK_EX)
        try:
            upcoming, current_crew, arrived = self._read()
            if crew != current_crew or worker in arrived:
                upcoming, arrived = upcoming + 1, []
            self._write(upcoming, crew, [*arrived, worker])
            return int(upcoming - 1)
        finally:
            fcntl.lockf(self._memory.descriptor, fcntl.LOCK_UN)


class PackedDataset(IterableDataset[PackedBatch]):
    """For `DataLoader(dataset, batch_size=None)`, with any number of workers.

    Each loop runs the next epoch from its start. Every worker plans for itself, and there is no saved
    state: `PackedLoader` is faster and resumes. The arguments are the same as its own.
    """

    def __init__(
        self,
        config: ConfigLike,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        transform: Transform | None = None,
        model: Any = None,
    ) -> None:
        config = load_config(config, ["loader.num_workers=0"])
        if config.service.urls:
            raise ConfigError("service.urls is set, but PackedDataset reads shards itself. Use PackedLoader.")
        self._deal = Deal.of(config, *find_rank(rank, world_size, process_group))
        self._config, self._spec = config, micro_batch_spec(config)
        self._feed = LocalFeed(config, self._deal, Decoder(config.loader.decode_images, transform))
        self._epochs = _EpochCounter()
        self.input_form = InputForm()
        if model is not None:
            group = group_of_all(self._deal.world_size, process_group)
            self.input_form = fit_to_model(self._feed, config, model, group)
            warn_of_another_tokenizer(self._feed, model)

    def __repr__(self) -> str:
        return f"PackedDataset({describe(self._config, self._feed, self._deal, self.input_form)})"

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. Workers see it, persistent ones too."""
        self._epochs.set_next(int(epoch))

    def __len__(self) -> int:
        """The batches that the next loop will yield."""
        if self._deal.endless:
            raise TypeError("An endless dataset has no length. Train for a number of steps instead.")
        return self._deal.count_steps(self._feed.count_packs(self._epochs.next()))

    def __iter__(self) -> Iterator[PackedBatch]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        crew = [info.seed - info.id, workers] if info else [os.getpid()]
        return self._batches(self._epochs.join(crew, worker), worker, workers)

    def _batches(self, epoch: int, worker: int, workers: int) -> Iterator[PackedBatch]:
        for batches in self._feed.fetch_here(Cursor(epoch, 0), worker, workers):
            pass_on_warnings(batches)
            for step in range(len(batches)):
                yield DeferredBatch(batches.only(step), self._spec, self.input_form)
