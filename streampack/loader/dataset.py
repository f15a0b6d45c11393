"""The same batches under a DataLoader that the user owns."""

import json
import math
import os
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from streampack.base.locks import acquire_lock
from streampack.batch.collate import DeferredBatch
from streampack.batch.packed import PackedBatch
from streampack.config.load import ConfigLike, load_config
from streampack.errors import ConfigError
from streampack.loader.agreement import Agreement
from streampack.loader.delivery import pass_on_warnings
from streampack.loader.feed.decode import Decoder
from streampack.loader.feed.feed import step_counter
from streampack.loader.feed.schedule import micro_batch_spec
from streampack.loader.feed.state import shared_view
from streampack.loader.feed.transform import Transform
from streampack.loader.holdout import with_kept_holdout
from streampack.loader.local_feed import LocalFeed
from streampack.loader.model import (
    count_for,
    describe_counting,
    first_form,
    fit_to_model,
    refuse_another_tokenizer,
    refuse_unprobed_trees,
)
from streampack.loader.ranks import find_place
from streampack.loader.shared_buffer import SharedBuffer
from streampack.loader.stats import SkipLimit, describe
from streampack.loader.torch_workers import spare_inherited_objects
from streampack.models.mesh import as_group
from streampack.plan.progress import Cursor
from streampack.plan.steps import RankLayout

_RECORD_BYTES = 8192


class _EpochCounter:
    """Workers are copies of the dataset, so they agree on the epoch through memory that all share."""

    def __init__(self) -> None:
        self._memory, self._progress = SharedBuffer(), SharedBuffer()
        self._lock_path = os.path.join(tempfile.gettempdir(), f"streampack-{uuid.uuid4().hex}.lock")
        self.set_next(0)

    def _read(self) -> Any:
        return json.loads(bytes(self._memory.view(_RECORD_BYTES)))

    def _write(self, *record: Any) -> None:
        self._memory.write([json.dumps(record).encode().ljust(_RECORD_BYTES)])

    def set_next(self, epoch: int) -> None:
        self._write(epoch, None, [])
        self.progress[0] = 0

    @property
    def progress(self) -> memoryview:
        """One integer: the batches that the first worker has made in an unfinished loop."""
        return self._progress.view(8).cast("q")

    def next(self) -> int:
        return int(self._read()[0])

    def join(self, pool: Any, worker: int) -> int:
        """The epoch of the loop that this worker has just entered. The first to enter it starts one."""
        lock = acquire_lock(self._lock_path, math.inf)
        try:
            upcoming, current_pool, arrived = self._read()
            if pool != current_pool or worker in arrived:
                upcoming, arrived = upcoming + 1, []
            self._write(upcoming, pool, [*arrived, worker])
            return int(upcoming - 1)
        finally:
            os.unlink(self._lock_path)  # whoever waits for it makes it anew
            lock.release()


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
        mesh: Any = None,
        transform: Transform | None = None,
        model: Any = None,
        check_tokenizer: bool = True,
    ) -> None:
        config = load_config(config, ["loader.num_workers=0"])
        if config.service.urls:
            raise ConfigError("service.urls is set, but PackedDataset reads shards itself. Use PackedLoader.")
        process_group = as_group(process_group)
        place = find_place(rank, world_size, process_group, mesh)
        self._layout = RankLayout.of(config, place.rank, place.world_size)
        self._decoder = Decoder.of(config, transform)
        self._config, self._spec = config, micro_batch_spec(config)
        self._feed = LocalFeed(config, self._layout, self._decoder)
        view = shared_view(config, self._feed, self._layout)
        self._agreement = Agreement(place, process_group, view, is_dataset=True)
        self._epochs = _EpochCounter()
        self.input_form = first_form(self._feed, config, place, check_tokenizer)
        if model is not None:
            if check_tokenizer:
                refuse_another_tokenizer(self._feed, model)
            self.input_form = fit_to_model(self._feed, config, model, place, process_group)
        refuse_unprobed_trees(config, self.input_form)

    def __repr__(self) -> str:
        return f"PackedDataset({describe(self._config, self._feed, self._layout, self.input_form)})"

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. Workers see it, persistent ones too."""
        self._epochs.set_next(int(epoch))

    def __getstate__(self) -> dict[str, Any]:
        self._follow_kept_holdout()  # a spawned worker knows no other loader
        return vars(self)

    def _follow_kept_holdout(self) -> None:
        if config := with_kept_holdout(self._config, self._feed, Cursor(0, 0)):
            self._config, self._feed = config, LocalFeed(config, self._layout, self._decoder)
            count_for(self._feed, config, self.input_form)

    def __len__(self) -> int:
        """The batches that the next loop will yield."""
        if self._layout.endless:
            raise TypeError("An endless dataset has no length. Train for a number of steps instead.")
        self._follow_kept_holdout()
        counter = step_counter(self._config, self._feed, self._layout, Cursor(0, 0))
        return counter.in_epoch(Cursor(self._epochs.next(), 0))

    def __iter__(self) -> Iterator[PackedBatch]:
        self._agreement.join()
        self._follow_kept_holdout()
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        pool = [info.seed - info.id, workers] if info else [os.getpid()]
        if info:
            spare_inherited_objects()
        return self._batches(self._epochs.join(pool, worker), worker, workers)

    def _batches(self, epoch: int, worker: int, workers: int) -> Iterator[PackedBatch]:
        batches = self._worker_batches(epoch, worker, workers)
        return self._compared(batches, epoch) if worker == 0 else batches

    def _compared(self, batches: Iterator[PackedBatch], epoch: int) -> Iterator[PackedBatch]:
        """A loop that one rank alone leaves early puts that rank an epoch ahead."""
        self._agreement.compare_settings()
        self._agreement.compare_costs(describe_counting(self._feed, self._config, self.input_form))
        progress = self._epochs.progress
        if progress[0]:
            self._agreement.left(Cursor(epoch - 1, 0), progress[0])
        for steps, batch in enumerate(batches, 1):
            progress[0] = steps
            yield batch
            if steps.bit_count() == 1:  # workers run ahead of their loops, each by a little more or less
                self._agreement.passed(Cursor(epoch, 0), steps // 2 if get_worker_info() else steps)
        progress[0] = 0

    def _worker_batches(self, epoch: int, worker: int, workers: int) -> Iterator[PackedBatch]:
        skips, before = SkipLimit(self._config.loader.max_skipped_steps), Cursor(epoch, 0)
        for batches in self._feed.fetch_here(before, worker, workers):
            pass_on_warnings(batches)
            for step in range(len(batches)):
                one = batches.only(step)
                skipped = int(one.skipped.sum())
                skips.count(before, one.end, len(one.skipped) - skipped, skipped, "".join(batches.damage[:1]))
                before = one.end
                # A DataLoader hands tensors over in shared memory.
                one.media = one.media and one.media.map_arrays(torch.from_numpy)
                yield DeferredBatch(one, self._spec, self.input_form, self._layout.world_size)
