"""Which samples `data.holdout` keeps for validation. The node's cache keeps the digests that decide it."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_128_hexdigest

from streampack.base.checks import FormatError
from streampack.base.console import say
from streampack.base.container import Container, Format
from streampack.base.waiting import in_threads
from streampack.catalog.catalog import Catalog
from streampack.catalog.naming import sample_id
from streampack.config.schema import DEFAULT_HOLDOUT_RULE, Config
from streampack.errors import ConfigError, Option, ShardError, StorageError
from streampack.formats.digests import Digests, ShardDigests, mixed, read_digests
from streampack.formats.samples.record import record_key
from streampack.storage.cache import DiskCache
from streampack.storage.urls import absolute, join

_FORMAT = Format(b"SPHOLDO\0")
_PATIENCE = 3600.0  # with another process that is reading the shard
_THREADS = 4
_MOST_IDS = 10  # in a message
_LONG_PASS_BYTES = 1 << 30
# How much of a source is looked at for prompts that too many samples share.
_CHECKED_SHARDS, _CHECKED_SAMPLES = 256, 1 << 21
_FEWEST_IN_A_CROWD, _TOLERANCE = 20, 0.4
# A loader plans before it is given a state, which would tell it the run's rule.
_TO_RESUME = "To resume a run that an earlier release began, set " + Option("data.holdout_by", "stored") + "."


# A sample must stay on its side of the holdout in every release: never change the next two functions.
def holdout_bound(share: float) -> int:
    """Returns the share of 2**64, by the decimal digits that the user wrote."""
    return math.ceil(Fraction(str(share)) * 2**64)


def is_held_out(digests: np.ndarray, bound: int) -> np.ndarray:
    """Returns a flag for each digest. They are mixed, so that even rising ones are divided fairly."""
    return mixed(digests) < np.uint64(bound)


class _DamagedError(Exception):
    """Keeps the digests of a damaged shard out of the cache, since the shard may yet be restored."""


class _UnreadableError(Exception):
    """Carries a failure of the data's storage past those of the cache, which are passed over."""


@contextlib.contextmanager
def _cache_may_fail() -> Iterator[None]:
    try:
        yield
    except _UnreadableError as error:
        raise error.args[0] from None
    except (_DamagedError, StorageError):  # local data needs no cache that works
        pass


def _decode(data: bytes) -> Digests:
    kept = Container.from_buffer(_FORMAT, data)
    return Digests(*(kept.get(rule, np.uint64) for rule in Digests._fields))


class Holdout:
    """Shards and sources go by their numbers in the catalog. It reads nothing until it is asked.

    `is_left_out` says which shards must not be touched. Through `storage.plan_dir`, nodes share their work.
    """

    def __init__(self, config: Config, catalog: Catalog, is_left_out: Callable[[int], bool]) -> None:
        assert config.data.holdout
        self.share, self.rule = config.data.holdout, config.data.holdout_by or DEFAULT_HOLDOUT_RULE
        self._catalog, self._is_left_out, self._bound = catalog, is_left_out, holdout_bound(self.share)
        self._shared_folder = config.storage.plan_dir and join(absolute(config.storage.plan_dir), "holdout")
        # It evicts nothing, since filling it takes a pass over all the data.
        self._cache = DiskCache(os.path.join(catalog.storage.cache_dir, "holdout"), 1 << 62, _PATIENCE)
        self._with_media = {
            number
            for number, entry in enumerate(catalog.entries if catalog.kinds else ())
            if any(catalog.shards[shard].summary.kinds for shard in entry.shards)
        }
        self._unkept: dict[int, ShardDigests] = {}  # what the cache could not take
        self._is_announced = catalog.totals.size < _LONG_PASS_BYTES

    def flags(self, shard: int, is_selected: np.ndarray, first: int = 0) -> np.ndarray:
        """True for each sample from `first` on that is held out. A selected one with no side is an error."""
        part = slice(first, first + len(is_selected))
        if self.rule == "stored":
            return is_held_out(self._catalog.shards[shard].content_digests()[part], self._bound)
        digests, is_damaged, problem = self._digests(shard)
        if len(lost := first + np.flatnonzero(is_damaged[part] & is_selected)):
            label = self._catalog.labels[shard]
            names = [label] if len(lost) > _MOST_IDS else [sample_id(label, each) for each in lost.tolist()]
            raise ShardError(
                f"{problem} The holdout goes by tokens, so it has no side for a damaged sample. Restore the "
                f"data, or leave out the {len(lost):,} of this shard, as in "
                + Option("data.exclude", names)
                + ". "
                + _TO_RESUME
            )
        return is_held_out(getattr(digests, self.rule)[part], self._bound)

    def warm(self, shards: Sequence[int]) -> None:
        """Read the shards that the cache does not know, and that no other process is reading."""

        def fill(shard: int) -> None:
            if shard not in self._unkept:
                with _cache_may_fail():
                    self._cache.warm(self._name(shard), lambda out: self._write(shard, out))

        if self.rule != "stored" and len(shards) > 1:
            first = os.getpid() % len(shards)  # so that processes which start together share the work
            in_threads(fill, [*shards[first:], *shards[:first]], _THREADS)

    def check_prompts(self, source: int, selected: Callable[[int], np.ndarray]) -> None:
        """Refuse a source whose share is far from the wanted one, because a few prompts hold so much of it.

        A prompt is a crowd if its n samples among N make n * n > 8 * N. Among prompts of one size, that is
        over eight times as many answers to each as there are prompts, which best-of-n data does not have.
        """
        opened = self._catalog.sources[source]
        if self.rule != "prompt" or opened.lazy:  # a few of its units do not tell
            return
        shards = [shard for shard in opened.shards if not self._is_left_out(shard)]
        shards = shards[:: max(-(-len(shards) // _CHECKED_SHARDS), 1)]
        step = 1 + sum(self._catalog.shards[shard].summary.samples for shard in shards) // _CHECKED_SAMPLES
        self.warm(shards)
        parts, total = [np.empty(0, np.uint64)], 0
        for shard in shards:
            prompt, content = self._digests(shard).digests
            samples = np.flatnonzero(selected(shard))[::step]
            parts.append(prompt[samples][prompt[samples] != content[samples]])
            total += len(samples)
        prompts, counts = np.unique(np.concatenate(parts), return_counts=True)
        is_crowd = (counts >= _FEWEST_IN_A_CROWD) & (counts**2 > 8 * total)
        excess = counts[is_crowd] @ (is_held_out(prompts[is_crowd], self._bound) - self.share)
        if abs(excess) > _TOLERANCE * min(self.share, 1 - self.share) * total:
            raise ConfigError(
                f"In source {opened.name}, {counts.max() / total:.1%} of the samples have the same prompt. "
                "A holdout keeps each prompt on one side, so it would take about "
                f"{self.share + excess / total:.1%} of the source, and not {100 * self.share:g}%. To divide "
                "the answers to a prompt between the sides, set "
                + Option("data.holdout_by", "content")
                + ". "
                + _TO_RESUME
            )

    def _has_turns(self, shard: int) -> bool:
        """Whether its records may be chats whose turns are samples of their own, as those with media are."""
        return self._catalog.entry_of[shard] in self._with_media

    def _name(self, shard: int) -> str:
        key = f"{self._catalog.shards[shard].content_key} {self._has_turns(shard)}"
        return xxh3_128_hexdigest(key.encode())

    def _digests(self, shard: int) -> ShardDigests:
        """Every turn of a chat has those of its first turn, also if that lies in the shard before."""
        own = self._load(shard)
        if not self._continues_a_chat(shard):
            return own
        continues, earlier = self._first_turns(shard) == 0, self._digests(shard - 1)
        pairs = zip(earlier.digests, own.digests, strict=True)
        return ShardDigests(
            Digests(*(np.where(continues, before[-1], here) for before, here in pairs)),
            own.is_damaged | (continues & earlier.is_damaged[-1]),
            own.problem or earlier.problem,
        )

    def _continues_a_chat(self, shard: int) -> bool:
        entry = self._catalog.entries[self._catalog.entry_of[shard]]
        if not self._has_turns(shard) or shard == entry.shards[0] or self._is_left_out(shard - 1):
            return False
        before, opened = self._catalog.shards[shard - 1 : shard + 1]
        if not (before.summary.samples and opened.summary.samples):
            return False
        (last,), (first,) = before.keys(np.array([before.summary.samples - 1])), opened.keys(np.array([0]))
        record, _, turn = last.rpartition("#")
        return turn.isdecimal() and first == f"{record}#{int(turn) + 1}"

    def _first_turns(self, shard: int) -> np.ndarray:
        """For each sample, the shard's first one of the same record."""
        samples = np.arange(self._catalog.shards[shard].summary.samples)
        records = np.array([record_key(key) for key in self._catalog.shards[shard].keys(samples)], object)
        samples[1:][records[1:] == records[:-1]] = 0
        return np.maximum.accumulate(samples)

    def _load(self, shard: int) -> ShardDigests:
        if shard not in self._unkept:
            name = self._name(shard)
            with (
                _cache_may_fail(),
                open(self._cache.open(name, lambda out: self._write(shard, out)), "rb") as file,
            ):
                file.seek(0)
                with contextlib.suppress(FormatError):
                    digests = _decode(file.read())
                    return ShardDigests(digests, np.zeros(len(digests.prompt), bool))
                self._cache.discard(name)
        if shard not in self._unkept:
            self._unkept[shard] = self._read(shard)
        return self._unkept[shard]

    def _write(self, shard: int, out: BinaryIO) -> None:
        try:
            out.write(self._shared_or_read(shard))
        except StorageError as error:
            raise _UnreadableError(error) from None

    def _shared_or_read(self, shard: int) -> bytes:
        storage = self._catalog.storage
        url = self._shared_folder and join(self._shared_folder, self._name(shard))
        if url and (data := storage.read_if_present(url)):
            with contextlib.suppress(FormatError):  # a damaged file is made again
                _decode(data)
                return data
        if (read := self._read(shard)).is_damaged.any():
            self._unkept[shard] = read
            raise _DamagedError
        data = b"".join(_FORMAT.encode({}, read.digests._asdict()))
        if url:
            with contextlib.suppress(StorageError):  # it only saves time
                storage.write(url, data)
        return data

    def _read(self, shard: int) -> ShardDigests:
        if not self._is_announced:
            self._is_announced = True
            say("Reading all tokens once, to find the holdout. The cache will keep it.", stderr=True)
        read = read_digests(self._catalog.shards[shard], self._catalog.fields)
        if not self._has_turns(shard):
            return read
        firsts = self._first_turns(shard)
        digests = Digests(*(each[firsts] for each in read.digests))
        return ShardDigests(digests, read.is_damaged | read.is_damaged[firsts], read.problem)
