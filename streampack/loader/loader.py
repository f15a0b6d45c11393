"""The loader that a training loop iterates."""

import contextlib
import dataclasses
import functools
import logging
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

from streampack.batch.collate import Collator
from streampack.batch.form import InputForm
from streampack.batch.means import StepCounts
from streampack.batch.packed import PackedBatch
from streampack.config.load import ConfigLike, load_config
from streampack.config.schema import Config, LoaderConfig
from streampack.errors import ConfigError, StateError
from streampack.loader.agreement import Agreement
from streampack.loader.delivery import Deliveries, close_if_idle, collate_all
from streampack.loader.device import on_device, resolve_device
from streampack.loader.feed.course_log import CourseLog
from streampack.loader.feed.decode import Decoder
from streampack.loader.feed.feed import Feed, step_counter
from streampack.loader.feed.schedule import micro_batch_spec
from streampack.loader.feed.state import make_state, restore, shared_view
from streampack.loader.feed.transform import Transform
from streampack.loader.holdout import keep_holdout, with_kept_holdout
from streampack.loader.local_feed import LocalFeed
from streampack.loader.mistakes import NO_DATASET, refuse_length_for_lightning, refuse_settings
from streampack.loader.model import (
    compare_tokenizers,
    count_for,
    counting,
    describe_counting,
    first_form,
    fit_to_model,
    refuse_another_tokenizer,
    refuse_unprobed_trees,
)
from streampack.loader.ranks import find_place
from streampack.loader.stats import LoaderStats, SkipLimit, consumed_in, describe
from streampack.models.mesh import as_group
from streampack.packing.bins import whole_number
from streampack.plan.course import Course, Division
from streampack.plan.progress import Cursor
from streampack.plan.saved import SavedRun
from streampack.plan.steering import listed_weights
from streampack.plan.step_sizes import StepCounter
from streampack.plan.steps import RankLayout

logger = logging.getLogger("streampack")


class PackedLoader:
    """Packed batches for one rank. Each `for` runs to the end of the current epoch.

    A loop that is left early is continued by the next one, so no sample is lost. It owns a torch
    DataLoader and is none itself, so that Accelerate and Lightning do not shard it a second time.

    Args:
        config: A YAML file's path, a dict or a `Config`.
        device: Where batches are delivered. On CUDA they are prefetched through pinned memory.
        rank, world_size: This process's place among the data-parallel ranks. Unset, they come from
            `process_group`, the default process group or torchrun's variables.
        mesh: A torch `DeviceMesh`, in their place. Its dimensions dp, dp_replicate, dp_shard and fsdp divide
            the data, cp or sp divides each row, and tp and pp get equal batches.
        transform: Changes each sample's dict, in the workers. It keeps the sample's length and its
            number of loss tokens.
        model: As for `set_model`.
        check_tokenizer: Whether to refuse a model whose own tokenizer is not the one that wrote the data.
        allow_changes: The default of `load_state_dict`, for checkpoint libraries that call it themselves.
    """

    def __init__(
        self,
        config: ConfigLike,
        device: Any = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        mesh: Any = None,
        transform: Transform | None = None,
        model: Any = None,
        check_tokenizer: bool = True,
        allow_changes: bool = False,
        **settings: NoReturn,
    ) -> None:
        refuse_settings(settings, PackedLoader)
        self.given_config = self.config = load_config(config)
        self.device, self._allows_changes = resolve_device(device), allow_changes
        self._group = as_group(process_group)
        self._place = find_place(rank, world_size, self._group, mesh)
        self.rank, self.world_size = self._place[:2]
        self.layout = RankLayout.of(self.config, self.rank, self.world_size)
        self._spec = micro_batch_spec(self.config)
        self.decoder = Decoder.of(self.config, transform)
        self.feed = self._open(self.config, self.layout)
        self.vocab_size = self.feed.shape.vocab_size
        self._cursor = self._origin = Cursor(0, 0)  # the feed's stream goes on from the origin
        self._ended_epochs: dict[int, int] = {}  # how many of those before the origin had so many packs
        self._course, self.course_log = Course(), CourseLog(self.config, self.rank)
        self._running: Deliveries | None = None
        self._skipped_in: Deliveries | None = None  # the loop that goes on after a skip or new weights
        self._stats = LoaderStats()
        self._skips = SkipLimit(self.config.loader.max_skipped_steps)
        self._left: tuple[Cursor, int] | None = None  # an unfinished loop's start and steps
        self._agreement = Agreement(
            self._place, self._group, shared_view(self.config, self.feed, self.layout)
        )
        self._checks_tokenizer = check_tokenizer
        self.input_form = first_form(self.feed, self.config, self._place, check_tokenizer)
        if model is not None:
            self.set_model(model)

    def _open(self, config: Config, layout: RankLayout, recipes: Sequence[str] = ()) -> Feed:
        feed: Feed
        if config.service.urls:
            from streampack.loader.remote_feed import PooledRemoteFeed  # its client is slow to import

            feed = PooledRemoteFeed(config, layout, self.decoder)
        else:
            feed = LocalFeed(config, layout, self.decoder, recipes)
        weakref.finalize(self, feed.close)
        return feed

    def _use(self, feed: Feed) -> None:
        """Replace the feed by one for today's config and layout."""
        self.close()
        self.feed = feed
        self._agreement = Agreement(self._place, self._group, shared_view(self.config, feed, self.layout))
        self.set_input_form(self.input_form)

    def _reopen(self, config: Config) -> None:
        layout = RankLayout.of(config, self.rank, self.world_size)
        feed = self._open(config, layout, [lease.recipe for _, lease in self.feed.prepared])
        self.config, self.layout = config, layout
        self._use(feed)

    def set_options(self, **options: Any) -> None:
        """Lay these keys over the `loader` section of `given_config`, as a trainer's arguments ask.

        They take the place of any that were set before. The place in the stream and the input form stay.
        All ranks call it alike.
        """
        section = LoaderConfig(**dict(self.given_config.loader) | options)
        if dict(section) != dict(self.config.loader):
            self._continue_under(self.config.model_copy(update={"loader": section}))

    def set_mesh(self, mesh: Any) -> None:
        """Go on as if the loader had been made with this `mesh`. Call `set_model` after it."""
        if (place := find_place(None, None, None, mesh)) != self._place:
            self._place, self._group, self.rank, self.world_size = place, None, place.rank, place.world_size
            self._continue_under(self.config)

    def _continue_under(self, config: Config) -> None:
        state = self.state_dict() if self._cursor != (0, 0) or self._course.entries else None
        self._reopen(config)
        if state is not None:
            self.load_state_dict(state)

    def _follow_kept_holdout(self) -> None:
        """Its packs are others under another rule, so the loader goes back to its epoch's start."""
        if config := with_kept_holdout(self.config, self.feed, self._cursor):
            self._reopen(config)
            self._origin, self._ended_epochs, self._course = Cursor(0, 0), {}, Course()
            self.rewind(self.epoch)

    def __repr__(self) -> str:
        place = f"epoch {self.epoch:,} after {self._cursor.position:,} packs"
        return f"PackedLoader({describe(self.config, self.feed, self.layout, self.input_form)}, {place})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_group": None}  # a process group cannot leave its process

    def set_model(self, model: Any, *, padded: bool = False, check_tokenizer: bool | None = None) -> None:
        """Probe the model, and from now on feed it in the cheapest form that keeps its samples apart.

        All ranks call it together. The steps and the place stay as they are. With `padded`, the model gets
        one sample in each row whatever the probe would find. `check_tokenizer` is the loader's, unless given.
        """
        self._stop()
        if self._checks_tokenizer if check_tokenizer is None else check_tokenizer:
            refuse_another_tokenizer(self.feed, model)
        self.input_form = fit_to_model(self.feed, self.config, model, self._place, self._group, padded=padded)

    def set_input_form(self, form: InputForm) -> None:
        self._stop()  # a running loop has dealt ahead, each rank by a little more or less
        count_for(self.feed, self.config, form)
        self.input_form = dataclasses.replace(form, mesh=self._place.mesh)

    def check_tokenizer(self, tokenizer: Any = None, *, model: Any = None) -> None:
        """Refuse shards that were written for another vocabulary, and warn of another chat template.

        Pass a transformers tokenizer or processor, or else a model that has one beside its weights.
        """
        compare_tokenizers(self.feed, model, tokenizer)
        if tokenizer is not None:  # the user's word counts for more than the files beside the weights
            self._checks_tokenizer = False
            self.input_form = dataclasses.replace(self.input_form, unchecked_tokenizers=None)

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to. It goes up as an epoch's last batch is delivered."""
        return self._cursor.epoch

    @property
    def stats(self) -> LoaderStats:
        """A snapshot of the counts so far."""
        stats = dataclasses.replace(
            self._stats, worker_restarts=self.feed.restarts, rejected_records=self.feed.rejected_records
        )
        stats._overlong, stats._sources = self.feed.overlong, self.feed.sources
        stats._overlong_if_cheap = self.feed.overlong_if_cheap
        stats._consumed = functools.partial(consumed_in, self.feed.bookmark(self._cursor))
        return stats

    @property
    def source_names(self) -> list[str]:
        """The sources, in the order of `data.sources`. A batch's `source_ids` are places in this list."""
        return list(self.feed.source_names)

    def _counter(self) -> StepCounter:
        return step_counter(self.config, self.feed, self.layout, self._origin)

    def count_steps(self, epoch: int) -> int:
        """The batches in a whole epoch. Epochs pack differently, so their counts may differ a little."""
        self._follow_kept_holdout()
        return self._counter().in_epoch(Cursor(epoch, 0))

    def count_steps_left(self) -> int:
        """The batches from here to the end of the current epoch."""
        self._follow_kept_holdout()
        return self._counter().in_epoch(self._cursor)

    def count_run_steps(self, *, left: bool = False) -> int:
        """The batches until the last phase ends, or until every source has had its `max_passes`.

        They count from the run's start, or with `left` from here. It plans all of the run.
        """
        if (end := self.feed.run_end()) is None:
            raise ConfigError("The run has no end. Give every phase its tokens, or every source max_passes.")
        counter = self._counter()
        if left:
            return counter.between(self._cursor, end)
        return counter.in_run(end, self._origin.epoch, self._ended_epochs)

    def skip(self, steps: int) -> None:
        """Pass so many batches without reading them, across epochs too. All ranks skip alike.

        A running loop goes on after them, or ends if they lead into another epoch.
        """
        if steps := whole_number("steps", steps, 0):
            cursor, running = self._counter().skip(self._cursor, steps), self._interrupt()
            self._move_to(cursor)
            self._stats.skipped_steps += steps
            self._skipped_in = running

    def set_weights(self, weights: Mapping[str, float] | None) -> None:
        """Mix the sources by these weights from the next batch on. All ranks call it alike.

        A source that is left out has 0, and None goes back to the config's. They hold until a phase with
        weights of its own begins, and are saved with the state. A running loop goes on with them.
        """
        self._follow_kept_holdout()
        listed, before = listed_weights(weights, self.source_names), self.feed.bookmark(self._cursor)()
        run, _ = self.feed.carry_over(before.model_copy(update={"new_weights": listed}))
        self._agreement.set_weights(self._cursor, listed)
        # A loop that is steered at every step never comes to its own check of these.
        self._agreement.compare_costs(describe_counting(self.feed, self.config, self.input_form))
        course = self._course.changed(before, run, self._division(), self.course_log.archive, listed)
        running = self._interrupt()
        self._follow(run, course)
        self._move_to(self._origin)
        self._skipped_in = running

    @property
    def next_step(self) -> int:
        """The number of the step that the next batch belongs to. Skipped batches do not count."""
        return self._course.step

    def number_steps(self, step: int, *, accumulate: int = 1) -> None:
        """Say what the trainer calls the step that the next batch begins, and how many batches make one.

        `inspect --step` then takes those numbers. Otherwise each batch is a step, and they count from 0.
        """
        self._course = self._course.numbered(
            whole_number("step", step, 0), whole_number("accumulate", accumulate)
        )

    def _division(self) -> Division:
        rows, costs = counting(self.feed, self.config, self.input_form)
        division = Division.of(self.layout, mb_spec=self.config.mb_spec, rows=rows, costs=tuple(costs))
        # Each batch compares it with the course's, which costs nothing if it is the same object.
        return next(
            (last.division for last in self._course.entries[-1:] if last.division == division), division
        )

    def _interrupt(self) -> Deliveries | None:
        """Stop fetching for the running loop, which is returned, and is about to go on elsewhere."""
        running = self._running or self._skipped_in
        self.feed.keep_workers()
        self._stop()
        return running

    def _follow(self, run: SavedRun, course: Course) -> None:
        self.feed.follow(run)
        self._origin, self._ended_epochs, self._course = Cursor(*run.cursor), dict(run.epoch_lengths), course

    def rewind(self, epoch: int = 0) -> None:
        """Go to the start of an epoch, even if it is the current one."""
        if epoch < 0:
            raise ConfigError(f"epoch is {epoch}; epochs count from 0.")
        if not epoch and self._cursor != (0, 0):  # the run begins anew, with any weights that it began with
            self._course = self._course.restarted(keeps_stream=self._origin == (0, 0))
        self._move_to(Cursor(int(epoch), 0))

    def _move_to(self, cursor: Cursor) -> None:
        self._stop()
        if cursor < self._origin:
            self.feed.follow(None)
            self._course = self._course._replace(end=None, unrecorded=None)
            self._origin, self._ended_epochs = Cursor(0, 0), {}
        self._cursor, self._left = cursor, None
        self._skips.reset()
        self.feed.seek(cursor)

    def __len__(self) -> int:
        """The batches that the current epoch has from its start, on every rank."""
        if self.layout.endless:
            raise TypeError("An endless loader has no length. Train for a number of steps instead.")
        refuse_length_for_lightning()
        return self.count_steps(self.epoch)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: object) -> NoReturn:
        """A torch DataLoader calls this, since it takes the loader for a dataset."""
        raise TypeError(NO_DATASET)

    def peek(self) -> PackedBatch | None:
        """The next batch, or None if the epoch has none. It is not consumed, so one rank alone may look."""
        refuse_unprobed_trees(self.config, self.input_form)
        self._follow_kept_holdout()
        batches = self.feed.peek(self._cursor)
        if not len(batches):
            return None
        batch = Collator(batches, self._spec, self.input_form, world_size=self.world_size).collate(0)[0]
        return batch if self.device is None else batch.to(self.device)

    def __iter__(self) -> Iterator[PackedBatch]:
        self._follow_kept_holdout()
        self._agreement.join()
        epoch = self.epoch
        while (yield from self._until_a_skip()) and (self.layout.endless or self.epoch == epoch):
            pass

    def _until_a_skip(self) -> Generator[PackedBatch, None, bool]:
        began, stats, start, steps = time.perf_counter(), self._stats, self._cursor, 0
        self._stop()
        refuse_unprobed_trees(self.config, self.input_form)
        left, self._left, has_overlap = self._left, None, self.config.packing.overlap
        division = self._division()
        pin_memory = self.device is not None and self.device.type == "cuda"
        running = self._running = collate_all(
            self.feed.batches(start), self._spec, self.input_form, pin_memory, self.world_size
        )
        # A loop that is still open at exit ends then, before Python has taken its modules apart.
        closer = weakref.finalize(self, close_if_idle, running)
        with contextlib.ExitStack() as stack:
            stack.callback(closer)
            stack.callback(running.close)
            for batch, progress in running if self.device is None else on_device(running, self.device):
                self._skips.count(
                    self._cursor, progress.cursor, progress.samples, progress.skipped, progress.damage
                )
                self._agreement.note(batch, steps + 1)
                course = self._course_after(batch is not None, progress.cursor, division)
                waited, slots = time.perf_counter() - began, batch.input_ids.numel() if batch else 0
                # Python runs signal handlers at calls and loops. With none from here to the `yield`, no
                # interrupt can leave the state past a batch that never arrived.
                self._cursor, self._course = progress.cursor, course
                if progress.dropped:
                    stats.dropped_packs += progress.dropped.packs
                    stats.dropped_samples += progress.dropped.samples
                    stats.dropped_tokens += progress.dropped.tokens
                if batch is None:
                    continue
                steps += 1
                self._left = start, steps
                stats.batches += 1
                stats.slots += slots
                stats.tokens += batch.num_tokens
                stats.samples += progress.samples
                stats.loss_tokens += progress.loss_tokens
                stats.skipped_samples += progress.skipped
                stats.filler_packs += progress.filler
                stats.lost_targets += 0 if has_overlap else progress.lost_targets
                stats.wait_seconds += waited
                yield batch
                began = time.perf_counter()
                if self._skipped_in is running:
                    return True
                if self._running is not running:
                    raise StateError(
                        "This loop's loader was restored, closed or iterated again. Start a new loop."
                    )
                if steps == 1:
                    self._agreement.began(
                        start, left, describe_counting(self.feed, self.config, self.input_form)
                    )
                self._agreement.goes_on(start, steps, progress.cursor)
        self._left = None
        self._agreement.kept_weights(self._cursor)
        return False

    def _course_after(self, is_batch: bool, cursor: Cursor, division: Division) -> Course:
        start, archive = self._cursor, self.course_log.archive
        course = self._course.going_on(start, division, lambda: self.feed.bookmark(start)(), archive)
        ends_epoch = cursor.epoch > start.epoch and not self.layout.endless
        return course.after(cursor, is_batch=is_batch, ends_step=ends_epoch)

    def _stop(self) -> None:
        running, self._running, self._skipped_in = self._running, None, None
        if running is not None:
            running.close()

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the current one changes nothing, also after a restore."""
        if epoch != self.epoch:
            self.rewind(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the stream stands after the batches received so far: JSON types, equal on all ranks."""
        return self.lazy_state_dict()()

    def lazy_state_dict(self) -> Callable[[], dict[str, Any]]:
        """What gives the present state whenever it is called. Making it costs nothing."""
        feed, cursor = self.feed, self._cursor
        return functools.partial(
            make_state, self.config, feed, cursor, feed.bookmark(cursor), self._course, self.course_log
        )

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool | None = None) -> None:
        """Continue a saved stream, under any number of workers or ranks and any batch size.

        With `allow_changes`, the data and settings may differ from the saved ones. Each source
        then goes on with its unread samples, and the changes are logged.
        """
        is_allowed = self._allows_changes if allow_changes is None else allow_changes
        reopen = functools.partial(self._open, self.config, self.layout)
        feed, (cursor, run, changes, course, before) = restore(
            state, self.config, self.feed, reopen, allow_changes=is_allowed
        )
        self._stop()
        if changes and self.rank == 0:
            listed = "; ".join(changes)
            logger.warning("The run goes on from epoch %d, pack %d, with changes: %s.", *cursor, listed)
        keep_holdout(self, self.config, feed, run, logs=self.rank == 0)
        if feed is not self.feed:
            self._use(feed)
            self._stats = LoaderStats()
        self._follow(run, course.resumed(before, run, self._division(), self.course_log.archive))
        self._move_to(cursor)

    def close(self) -> None:
        """Stop workers and close files now, instead of when the loader is collected."""
        self._stop()
        self.feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def epoch_counts(loader: PackedLoader) -> StepCounts:
    """Return the counts of all steps that are left in a loader's epoch. It must not be endless."""
    loader._follow_kept_holdout()
    return loader.feed.epoch_counts(loader._cursor)
