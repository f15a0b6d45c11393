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
from typing import Any, TypeVar

from pydantic import BaseModel

from streampack.base.checks import check
from streampack.base.lru import Lru
from streampack.batch.compact import CompactBatches, decode_batches
from streampack.catalog.opening import open_sources
from streampack.catalog.prepared import Lease
from streampack.catalog.selection import Selection
from streampack.config.schema import Config, ServiceConfig
from streampack.errors import ConfigError, StateError, StreampackError
from streampack.formats.manifest import MANIFEST_NAME
from streampack.loader.client.failover import Call, gave_up, wait_for_one
from streampack.loader.client.replica import Answer, Replica
from streampack.loader.feed import protocol
from streampack.loader.feed.decode import Decoder
from streampack.loader.feed.feed import Demands
from streampack.loader.feed.schedule import Layout
from streampack.plan.cursor import Cursor
from streampack.plan.identity import Identity
from streampack.plan.opened import SourceShare
from streampack.plan.overlong import OverlongCounts
from streampack.plan.saved import SavedRun
from streampack.plan.steps import RankLayout
from streampack.storage.urls import absolute, is_local, join

M = TypeVar("M", bound=BaseModel)
_Fetched = tuple[CompactBatches, int | None]  # and the epoch's packs, if the worker knows them yet

_STRAGGLER_SECONDS = 2.0  # how long start-up waits for the other workers once one has answered


def preference(deal: RankLayout, lanes: int, replicas: int, turn: int) -> list[int]:
    """The replicas, best first, for a rank's request number `turn` of an epoch.

    Ranks that read the same lanes choose the same replica. Where there are more replicas than such
    groups, a group's requests take turns among its replicas, all its ranks alike.
    """
    groups = 1 if deal.balance == "kk" else min(lanes, deal.world_size)
    group = deal.rank * groups // deal.world_size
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
    token = protocol.read_token(service.token_file)
    timeout = min(service.timeout, service.give_up_after / 2, 86_400)  # leaves time to try another
    return [Replica(url, f"service.urls.{at}", token, timeout, tls) for at, url in enumerate(service.urls)]


def _own_fingerprint(config: Config) -> str | None:
    """That of the trainer's sources, if they are indexed folders on this machine."""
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

    def __init__(self, config: Config, deal: RankLayout, decoder: Decoder) -> None:
        self._service, self._deal, self._decoder = config.service, deal, decoder
        self._replicas = _open_replicas(config.service)
        self._own_part = dataclasses.asdict(deal) | {
            "mb_spec": config.mb_spec.model_dump(),
            "pad_token_id": config.packing.pad_token_id,
            "on_error": config.loader.on_error,
        }
        fingerprint = config.service.fingerprint or _own_fingerprint(config)
        self._stream: dict[str, Any] = {"fingerprint": fingerprint, "settings": _known_settings(config)}
        described = self._describe()
        self.config, self.facts, self.shape = config, described.facts, described.shape
        self._steps, self._demands = described.steps, described.demands
        self.prepared: list[tuple[str, Lease]] = []
        self.source_names = described.source_names
        self._layout: Layout = "packed"
        self._shape = self.shape.model_dump_json()  # as text, in which a pad value of NaN equals itself
        # From here on, a worker that comes back with other data or weights is refused.
        settings = _known_settings(config) | described.optional_settings
        self._stream = {"fingerprint": self.facts.fingerprint, "settings": settings}
        self._counts: Lru[int, int] = Lru(64)
        self._summary: protocol.Summary | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        service = self._service.model_copy(update={"fingerprint": self.facts.fingerprint})
        config = self.config.model_copy(update={"service": service})
        return (
            type(self),
            (config, self._deal, self._decoder),
            {"_layout": self._layout, "_stream": self._stream},
        )

    def _body(self, **fields: Any) -> bytes:
        return json.dumps(self._stream | fields, separators=(",", ":")).encode()

    def _describe(self) -> protocol.Description:
        """Asks every worker, since ranks that believed different ones would train on different data."""
        body, parse = self._body(**self._own_part), _parser(protocol.Description)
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
            found = {}
            for replica, call in pairs:
                if not call.future.done():
                    replica.failed("it has not answered yet")
                elif not call.future.exception():
                    found[replica.url] = call.future.result()
            if not found:
                kind = type(calls[0].future.exception() or ConfigError())
                lines = [line for call in calls for line in call.report()]
                raise kind("\n".join(["No data worker can serve this loader:", *lines]))
            return _agreed(found)
        except BaseException:
            self.close()
            raise
        finally:
            for call in calls:
                call.cancel()

    def _order(self, turn: int) -> list[Replica]:
        numbers = preference(self._deal, self.config.data.lanes, len(self._replicas), turn)
        return [self._replicas[number] for number in numbers]

    def _ask(self, route: str, model: type[M], **fields: Any) -> M:
        call = Call(self._order(0), route, self._body(**fields), _parser(model))
        return call.result(self._service.give_up_after)

    @property
    def restarts(self) -> int:
        return sum(replica.failures for replica in self._replicas)

    def count_packs(self, epoch: int, limit: int | None = None) -> int:
        if (packs := self._counts.get(epoch)) is None:
            if limit is not None:
                return self._ask("count", protocol.PackCount, epoch=int(epoch), limit=limit).packs
            packs = self._counts.put(epoch, self._ask("count", protocol.PackCount, epoch=int(epoch)).packs)
        return packs if limit is None else min(packs, limit)

    def seek(self, cursor: Cursor) -> None:
        self.count_packs(cursor.epoch, cursor.position)

    def bookmark(self, cursor: Cursor) -> Callable[[], SavedRun]:
        return functools.partial(self._run_at, cursor, self._stream.get("origin"))

    def _run_at(self, cursor: Cursor, origin: Any) -> SavedRun:
        return self._ask("progress", protocol.RunAnswer, origin=origin, **cursor._asdict()).run

    def carry_over(self, run: SavedRun) -> tuple[SavedRun, list[str]]:
        answer = self._ask("carry", protocol.RunAnswer, origin=None, run=run.model_dump())
        if answer.problem:
            raise StateError(answer.problem)
        return answer.run, answer.changes

    def follow(self, run: SavedRun | None) -> None:
        self._stream = self._stream | {"origin": run and run.model_dump()}
        self._counts.clear()

    def run_end(self) -> Cursor | None:
        end = self._ask("end", protocol.RunEnd).end
        return end and Cursor(*end)

    def _summarise(self) -> protocol.Summary:
        self._summary = self._summary or self._ask("summary", protocol.Summary)
        return self._summary

    def overlong(self) -> OverlongCounts:
        return self._summarise().overlong

    def sources(self) -> tuple[SourceShare, ...]:
        return self._summarise().sources

    def demands(self, exact: bool = False) -> Demands:
        return self._ask("demands", protocol.DemandsAnswer).demands if exact else self._demands

    def count_as(self, layout: Layout) -> None:
        self._layout = layout

    def _request(self, cursor: Cursor, steps: int | None = None) -> Call[_Fetched]:
        def parse(answer: Answer) -> _Fetched:
            batches = decode_batches(answer.body)
            shape = batches.shape.model_copy(update={"width": self.shape.width})
            check(shape.model_dump_json() == self._shape, "it has other fields or another padding")
            check(batches.shape.width in self.config.widths, "it has another width")
            check(batches.end > cursor and len(batches) <= self._steps, "it holds other steps")
            hint = answer.headers.get(protocol.EPOCH_PACKS_HEADER, "")
            return batches, int(hint) if hint.isdecimal() and len(hint) < 20 else None

        turn = cursor.position // (self._steps * self._deal.global_batch_size)
        body = self._body(
            **self._own_part, **cursor._asdict(), steps=steps or self._steps, layout=self._layout
        )
        return Call(self._order(cursor.epoch + turn), "batches", body, parse)

    def batches(self, cursor: Cursor) -> Generator[CompactBatches, None, None]:
        with contextlib.closing(self.undecoded(cursor)) as fetched:
            yield from map(self._decoder, fetched)

    def undecoded(self, cursor: Cursor) -> Generator[CompactBatches, None, None]:
        """Requests after the first guess where their batches start. A wrong guess is thrown away."""
        epoch, stride = cursor.epoch, self._steps * self._deal.global_batch_size
        flight = deque([(cursor, self._request(cursor))])
        try:
            while flight:
                batches, packs = flight.popleft()[1].result(self._service.give_up_after)
                # Of a new epoch nothing is known yet, not even that it has a second request.
                limit = 1 if batches.end.epoch != cursor.epoch else self._service.prefetch
                cursor = batches.end
                if flight and flight[0][0] != cursor:
                    _cancel(flight)
                if self._deal.endless and not len(batches):  # every source has had its max_passes
                    _cancel(flight)
                elif not flight and (self._deal.endless or cursor.epoch == epoch):
                    flight.append((cursor, self._request(cursor)))
                while 0 < len(flight) < limit:
                    guess = Cursor(cursor.epoch, flight[-1][0].position + stride)
                    if packs is not None and guess.position >= packs:
                        break
                    flight.append((guess, self._request(guess)))
                yield batches
        finally:
            _cancel(flight)

    def peek(self, cursor: Cursor) -> CompactBatches:
        return self._decoder(self._request(cursor, 1).result(self._service.give_up_after)[0])

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()


def _cancel(flight: deque[tuple[Cursor, Call[_Fetched]]]) -> None:
    while flight:
        flight.pop()[1].cancel()


def _agreed(found: dict[str, protocol.Description]) -> protocol.Description:
    def identity(description: protocol.Description) -> str:
        sources = description.optional_settings["data.sources"]
        return f"fingerprint {description.facts.fingerprint} and sources {sources}"

    (first_url, first), *others = found.items()
    for url, other in others:
        if identity(other) != identity(first):
            raise ConfigError(
                f"The data workers serve different data: {first_url} has {identity(first)}, and {url} has "
                f"{identity(other)}. Give them the same sources, or choose with service.fingerprint."
            )
        if other.shape.model_dump_json() != first.shape.model_dump_json():
            raise ConfigError(
                f"The data workers read the same data differently: {first_url} has {first.shape}, and {url} "
                f"has {other.shape}. Give them the same manifests and data.fields."
            )
    return first
