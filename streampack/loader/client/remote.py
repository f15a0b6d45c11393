"""Batches that data workers plan and fetch. The position in the stream is kept here alone."""

import contextlib
import dataclasses
import functools
import json
import os
import ssl
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import wait
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from streampack.base.checks import check
from streampack.base.lru import Lru
from streampack.batch.compact import CompactBatches, decode_batches, sum_counts
from streampack.batch.means import StepCounts
from streampack.catalog.lazy_units import NoTotalsError
from streampack.catalog.opening import open_sources
from streampack.catalog.prepared import Lease
from streampack.catalog.selection import Selection
from streampack.config.schema import Config, ServiceConfig
from streampack.errors import ConfigError, Option, StateError, StreampackError
from streampack.formats.manifest import MANIFEST_NAME
from streampack.loader.client.failover import Call, gave_up, wait_for_one
from streampack.loader.client.replica import Answer, Replica
from streampack.loader.feed import protocol
from streampack.loader.feed.decode import Decoder
from streampack.loader.feed.feed import Demands
from streampack.loader.feed.run_updates import Bookmark, Update, decode_updates
from streampack.loader.feed.schedule import Layout
from streampack.loader.feed.signing import Signer
from streampack.loader.feed.sketches import difference
from streampack.plan.costs import CostModel
from streampack.plan.identity import Identity
from streampack.plan.old_states import PlanOneRun
from streampack.plan.overlong import OverlongCounts
from streampack.plan.phases import SourceShare
from streampack.plan.progress import Cursor
from streampack.plan.saved import SavedRun
from streampack.plan.steps import RankLayout
from streampack.storage.urls import absolute, is_local, join

M = TypeVar("M", bound=BaseModel)

_STRAGGLER_SECONDS = 2.0  # how long start-up waits for the other workers once one has answered
# How many answers may be fetched ahead of the one that the training loop is at: in all, and for each process
# that works on their media. The bookmarks of so many are kept.
_ANSWERS_AHEAD, _ANSWERS_AHEAD_PER_PROCESS = 8, 4


class _Fetched(NamedTuple):
    batches: CompactBatches
    updates: list[Update]
    epoch_packs: int | None  # if the worker has counted them yet


def preference(rank_layout: RankLayout, lanes: int, replicas: int, turn: int) -> list[int]:
    """The replicas, best first, for a rank's request number `turn` of an epoch.

    Ranks that read the same lanes choose the same replica. Where there are more replicas than such
    groups, a group's requests take turns among its replicas, all its ranks alike.
    """
    groups = 1 if rank_layout.balance == "kk" else min(lanes, rank_layout.world_size)
    group = rank_layout.rank * groups // rank_layout.world_size
    turn = turn if groups < replicas else 0
    first = (group * replicas + turn % replicas) // groups
    others = [(first + step) % replicas for step in range(1, replicas)]
    spread = (group + turn // replicas) % max(len(others), 1)  # a lost replica's load goes to all others
    return [first, *others[spread:], *others[:spread]]


def _open_replicas(service: ServiceConfig) -> list[Replica]:
    tls = None
    if any(url.lower().startswith("https") for url in service.urls):
        try:
            tls = ssl.create_default_context(cafile=service.ca_file and os.path.expanduser(service.ca_file))
        except OSError as error:
            raise ConfigError(f"service.ca_file must name a file of PEM certificates: {error}") from None
    signer = Signer(token) if (token := protocol.read_token(service.token_file)) else None
    timeout = min(service.timeout, service.give_up_after / 2, 86_400)  # leaves time to try another
    return [Replica(url, f"service.urls.{at}", signer, timeout, tls) for at, url in enumerate(service.urls)]


def _local_fingerprint(config: Config) -> str | None:
    """The fingerprint of the trainer's sources, if they are indexed folders on this machine."""
    paths = [source.path for source in config.data.sources]
    if paths and all(
        is_local(path) and os.path.exists(join(absolute(path), MANIFEST_NAME)) for path in paths
    ):
        with contextlib.suppress(StreampackError):
            catalog = open_sources(config)
            return Identity(config, catalog, Selection(config, catalog)).data
    return None


def _known_settings(config: Config) -> dict[str, Any]:
    unknown = {key for key in protocol.OPTIONAL_SETTINGS if not getattr(config.data, key.split(".")[1])}
    return {key: value for key, value in protocol.stream_settings(config).items() if key not in unknown}


def _parser(model: type[M]) -> Callable[[Answer], M]:
    return lambda answer: model.model_validate_json(answer.body)


class RemoteFeed:
    """The `Feed` of a loader that has `service.urls`."""

    rejected_records = 0  # the data workers report them

    def __init__(self, config: Config, rank_layout: RankLayout, decoder: Decoder) -> None:
        self._service, self._rank_layout, self._decoder = config.service, rank_layout, decoder
        self._replicas = _open_replicas(config.service)
        self._rank_request = dataclasses.asdict(rank_layout) | {
            "mb_spec": config.mb_spec.model_dump(),
            "pad_token_id": config.packing.pad_token_id,
            "on_error": config.loader.on_error,
            "loss_mean": config.loader.loss_mean,
            "loss_weights": config.data.loss_weights if config.data.sources else None,
        }
        fingerprint = config.service.fingerprint or _local_fingerprint(config)
        self._stream: dict[str, Any] = {"fingerprint": fingerprint, "settings": _known_settings(config)}
        self._config = config
        described = self._describe()
        self.facts, self.shape = described.facts, described.shape
        self._task_steps, self._demands = described.steps, described.demands
        self.prepared: list[tuple[str, Lease]] = []
        self._row_layout: Layout = "packed"
        self._costs = CostModel()
        self._shape = self.shape.model_dump_json()  # as text, in which a pad value of NaN equals itself
        # From here on, a worker that comes back with other data or weights is refused.
        settings = _known_settings(config) | described.optional_settings
        self._stream = {"fingerprint": self.facts.fingerprint, "settings": settings}
        self._counts: Lru[int, int] = Lru(64)
        self._overlong = described.overlong
        self._new_start = self._start = self._carried_start = described.start
        ahead = _ANSWERS_AHEAD + _ANSWERS_AHEAD_PER_PROCESS * config.loader.num_workers
        self._bookmarks: deque[dict[Cursor, Bookmark]] = deque(maxlen=ahead)  # of each recent answer

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has all that this one has learnt and been told, but its own connections and processes."""
        service = self._service.model_copy(update={"fingerprint": self.facts.fingerprint})
        config = self._config.model_copy(update={"service": service})
        kept = {name: value for name, value in vars(self).items() if name not in ("_replicas", "_pool")}
        return type(self), (config, self._rank_layout, self._decoder), kept

    def _body(self, **fields: Any) -> bytes:
        size = {"global_batch_size": self._rank_layout.global_batch_size}
        return json.dumps(self._stream | size | fields, separators=(",", ":")).encode()

    def _describe(self) -> protocol.Description:
        """Asks every worker, since ranks that believed different ones would train on different data."""
        body, parse = self._body(**self._rank_request), _parser(protocol.Description)
        calls = [Call([replica], "describe", body, parse) for replica in self._replicas]
        try:
            patience, waiting = self._service.give_up_after, calls
            while waiting and not any(call.future.done() and not call.future.exception() for call in calls):
                wait_for_one(waiting, patience)
                still_waiting = [call for call in waiting if not call.future.done()]
                if len(still_waiting) == len(waiting):
                    raise gave_up(calls, patience)
                waiting = still_waiting
            pairs = list(zip(self._replicas, calls, strict=True))
            wait([call.future for replica, call in pairs if replica.is_up], _STRAGGLER_SECONDS)
            descriptions = {}
            for replica, call in pairs:
                if not call.future.done():
                    replica.failed("it has not answered yet")
                elif not call.future.exception():
                    descriptions[replica.url] = call.future.result()
            if not descriptions:
                kind = type(calls[0].future.exception() or ConfigError())
                lines = [line for call in calls for line in call.report()]
                raise kind("\n".join(["No data worker can serve this loader:", *lines]))
            agreed = _agreed(descriptions)
            if self._stream["fingerprint"] is None:
                _check_sources(self._config, list(descriptions.values()))
            return agreed
        except BaseException:
            self.close()
            raise
        finally:
            for call in calls:
                call.cancel()

    def _order(self, turn: int) -> list[Replica]:
        lanes = self._start.run.batch_size or self._config.data.lanes  # chunks keep to their ranks
        numbers = preference(self._rank_layout, lanes, len(self._replicas), turn)
        return [self._replicas[number] for number in numbers]

    def _ask(self, route: str, model: type[M], **fields: Any) -> M:
        call = Call(self._order(0), route, self._body(**fields), _parser(model))
        return call.result(self._service.give_up_after)

    @property
    def source_names(self) -> list[str]:
        return list(self._start.run.sources)

    @property
    def restarts(self) -> int:
        return sum(replica.failures for replica in self._replicas)

    def count_packs(self, epoch: int, limit: int | None = None) -> int:
        if limit is None and self._demands.lazy:
            raise NoTotalsError.of("Counting steps", self._demands.lazy)
        if (packs := self._counts.get(epoch)) is None:
            if limit is not None:
                return self._ask("count", protocol.PackCount, epoch=int(epoch), limit=limit).packs
            packs = self._counts.put(epoch, self._ask("count", protocol.PackCount, epoch=int(epoch)).packs)
        return packs if limit is None else min(packs, limit)

    def _known_bookmark(self, cursor: Cursor) -> Bookmark | None:
        if cursor == self._start.run.cursor:
            return Bookmark(self._start.run, {})
        return next((each[cursor] for each in reversed(self._bookmarks) if cursor in each), None)

    def _ask_bookmark(self, cursor: Cursor, origin: Any, base: SavedRun) -> Bookmark:
        run = self._ask("progress", SavedRun, origin=origin, **cursor._asdict())
        return Bookmark(base, {}, [Update.whole(run)])  # so that the sources keep the base's names

    def _ask_run(self, cursor: Cursor, origin: Any, base: SavedRun) -> SavedRun:
        return self._ask_bookmark(cursor, origin, base)()

    def _learn(self, cursor: Cursor) -> Bookmark:
        """The bookmark at the cursor, which is asked for if need be, and is then the most recent one."""
        origin, base = self._stream.get("origin"), self._start.run
        bookmark = self._known_bookmark(cursor) or self._ask_bookmark(cursor, origin, base)
        self._bookmarks.append({cursor: bookmark})
        return bookmark

    def seek(self, cursor: Cursor) -> None:
        # A position past its epoch's end is refused once it is used, as a local loader refuses it.
        with contextlib.suppress(StateError):
            self._learn(cursor)

    def bookmark(self, cursor: Cursor) -> Callable[[], SavedRun]:
        """It makes no request, unless the `seek` to this cursor has failed."""
        origin, base = self._stream.get("origin"), self._start.run
        return self._known_bookmark(cursor) or functools.partial(self._ask_run, cursor, origin, base)

    def carry_over(self, run: SavedRun | PlanOneRun) -> tuple[SavedRun, list[str]]:
        answer = self._ask("carry", protocol.CarryAnswer, origin=None, run=run.model_dump())
        if answer.start is None:
            raise StateError(answer.problem)
        self._carried_start = answer.start
        return answer.start.run, answer.changes

    def follow(self, run: SavedRun | None) -> None:
        if run is not None and run is not self._carried_start.run:
            self.carry_over(run)
        self._start = self._new_start if run is None else self._carried_start
        self._stream = self._stream | {"origin": run and run.model_dump(exclude_defaults=True)}
        self._counts.clear()
        self._bookmarks.clear()

    def run_end(self) -> Cursor | None:
        end = self._ask("end", protocol.RunEnd).end
        return end and Cursor(*end)

    def overlong(self) -> OverlongCounts:
        if self._overlong is None:
            self._overlong = self._ask("overlong", protocol.OverlongAnswer).overlong
        return self._overlong

    def overlong_if_cheap(self) -> OverlongCounts | None:
        return self._overlong

    def sources(self) -> tuple[SourceShare, ...]:
        return self._start.shares

    def demands(self, exact: bool = False) -> Demands:
        return self._ask("demands", protocol.DemandsAnswer).demands if exact else self._demands

    def count_as(self, layout: Layout, costs: CostModel | None = None) -> None:
        self._row_layout, self._costs = layout, costs or self._costs

    def _request(self, cursor: Cursor, steps: int) -> Call[_Fetched]:
        source_count = len(self._start.run.sources)

        def parse(answer: Answer) -> _Fetched:
            wire_batches, wire_updates = protocol.split_answer(answer.body)
            batches = decode_batches(wire_batches)
            shape = batches.shape.model_copy(
                update={"width": self.shape.width, "batch_size": self.shape.batch_size}
            )
            check(shape.model_dump_json() == self._shape, "it has other fields or another padding")
            check(batches.shape.width in self._config.widths, "it has another width")
            size = batches.shape.batch_size * self._rank_layout.world_size
            sizes = self._config.global_batch_sizes(self._rank_layout.global_batch_size)
            check(size in sizes, "it has another batch size")
            check(batches.end > cursor and len(batches) <= steps, "it holds other steps")
            cursors = protocol.cursors_after(batches.steps, batches.end)
            updates = decode_updates(wire_updates, cursors, source_count)
            hint = answer.headers.get(protocol.EPOCH_PACKS_HEADER, "")
            return _Fetched(batches, updates, int(hint) if hint.isdecimal() and len(hint) < 20 else None)

        turn = cursor.position // (steps * self.shape.batch_size * self._rank_layout.world_size)
        body = self._body(
            **self._rank_request, **cursor._asdict(), steps=steps, layout=self._row_layout, costs=self._costs
        )
        return Call(self._order(cursor.epoch + turn), "batches", body, parse)

    def batches(self, cursor: Cursor) -> Generator[CompactBatches, None, None]:
        with contextlib.closing(self.undecoded(cursor)) as fetched:
            yield from map(self._decoder, fetched)

    def undecoded(self, cursor: Cursor) -> Generator[CompactBatches, None, None]:
        """The batches as they arrive. Requests ahead guess where they start, and a wrong guess is dropped."""
        steps = min(self._task_steps, self._start.max_steps)
        epoch, bookmark = cursor.epoch, self._learn(cursor)
        flight = deque([(cursor, self._request(cursor, steps))])
        try:
            while flight:
                batches, updates, packs = flight.popleft()[1].result(self._service.give_up_after)
                self._bookmarks.append(bookmark.followed_by(updates))
                bookmark = self._bookmarks[-1][batches.end]
                # Of a new epoch nothing is known yet, not even that it has a second request.
                limit = 1 if batches.end.epoch != cursor.epoch else self._service.prefetch
                cursor = batches.end
                if flight and flight[0][0] != cursor:
                    _cancel(flight)
                if self._rank_layout.endless and not len(batches):  # every source has had its max_passes
                    _cancel(flight)
                elif not flight and (self._rank_layout.endless or cursor.epoch == epoch):
                    flight.append((cursor, self._request(cursor, steps)))
                stride = steps * batches.shape.batch_size * self._rank_layout.world_size
                while 0 < len(flight) < limit:
                    guess = Cursor(cursor.epoch, flight[-1][0].position + stride)
                    if packs is not None and guess.position >= packs:
                        break
                    flight.append((guess, self._request(guess, steps)))
                yield batches
        finally:
            _cancel(flight)

    def epoch_counts(self, cursor: Cursor) -> StepCounts:
        answers = self.undecoded(cursor)
        return StepCounts.sum([sum_counts(each.steps, each.totals, each.provenance) for each in answers])

    def peek(self, cursor: Cursor) -> CompactBatches:
        return self._decoder(self._request(cursor, 1).result(self._service.give_up_after).batches)

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()


def _cancel(flight: deque[tuple[Cursor, Call[_Fetched]]]) -> None:
    while flight:
        flight.pop()[1].cancel()


def _check_sources(config: Config, descriptions: list[protocol.Description]) -> None:
    """The workers have the same data, though perhaps at other paths, so one that fits speaks for all."""
    problem = None
    for description in descriptions:
        if (problem := difference(config, description.sources)) is None:
            return
    raise ConfigError(
        f"{problem} Restart the worker with this trainer's data. To train on what it serves, leave out "
        + Option("data.sources")
        + ", or set "
        + Option("service.fingerprint", descriptions[0].facts.fingerprint)
        + "."
    )


def _agreed(descriptions: dict[str, protocol.Description]) -> protocol.Description:
    """The first of the descriptions by URL, if all are of the same data."""

    def identity(description: protocol.Description) -> str:
        sources = description.optional_settings["data.sources"]
        return f"fingerprint {description.facts.fingerprint} and sources {sources}"

    (first_url, first), *others = descriptions.items()
    for url, other in others:
        if identity(other) != identity(first):
            raise ConfigError(
                f"The data workers serve different data: {first_url} has {identity(first)}, and {url} has "
                f"{identity(other)}. Give them the same sources, or choose with service.fingerprint."
            )
        if other.shape.model_dump_json() != first.shape.model_dump_json():
            raise ConfigError(
                f"The data workers read the same data differently: {first_url} has {first.shape}, and {url} "
                f"has {other.shape}. Give them the same manifests, data.fields and loss weights."
            )
    return first
