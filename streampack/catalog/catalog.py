"""The shards of all sources, opened: their counts, their fields, and digests of their contents."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np
from xxhash import xxh3_128_hexdigest

from streampack.base.waiting import in_threads
from streampack.catalog.lazy_units import LazyUnits
from streampack.catalog.misreading import first_misreading
from streampack.config.schema import SourceConfig
from streampack.errors import ConfigError, Option, StateError, warn
from streampack.formats.manifest import TokenizerInfo
from streampack.formats.samples.fields import merge_fields
from streampack.formats.shard import OpenedPath, Shard
from streampack.media.kind import MediaKind
from streampack.media.kinds import KINDS, plurals
from streampack.media.processor import ProcessorInfo
from streampack.storage.files import Storage

_THREADS = 16
_MOST_NAMES = 3  # of its paths, in the name of a pool
IGNORE_METADATASET = Option("metadataset", "ignore")


@dataclasses.dataclass(frozen=True)
class Source:
    """An entry of `data.sources`, or a pool of neighbouring bare paths, whose samples are packed together."""

    name: str
    shards: range  # their numbers in the catalog
    config: SourceConfig  # of a pool, its first path's
    labels: tuple[str, ...]  # of its shards, such as `web/shard-000017.tar`
    may_pool: bool
    metadataset_folder: str | None = None  # the entry of `data.sources` by whose metadataset it came
    lazy: LazyUnits | None = None  # if it is tokenised as it is read


def _pool_of(entries: Sequence[Source]) -> Source:
    names = [entry.name for entry in entries]
    return dataclasses.replace(
        entries[0],
        name="+".join(names) if len(names) <= _MOST_NAMES else f"{names[0]}+{len(names) - 1} more",
        shards=range(entries[0].shards.start, entries[-1].shards.stop),
        labels=tuple(label for entry in entries for label in entry.labels),
    )


def _owners(sources: Sequence[Source]) -> np.ndarray:
    return np.repeat(np.arange(len(sources)), [len(source.shards) for source in sources])


@dataclasses.dataclass(frozen=True)
class Totals:
    size: int
    samples: int
    tokens: int
    loss_tokens: int
    max_length: int
    max_token_id: int


class Catalog:
    """`open_sources` makes one from a config. Its shards are those of the paths, in their order.

    `entries` has one for each path, and `sources` are what the planner blends: entries, or pools of them.
    """

    def __init__(self, entries: list[Source], paths: list[OpenedPath], storage: Storage) -> None:
        self.entries = self.sources = entries
        self.storage, self._paths = storage, paths
        self._misreading: str | None = None  # None until it is looked for
        self.shards: list[Shard] = [shard for path in paths for shard in path.shards]
        self.labels = [label for source in entries for label in source.labels]
        self.entry_of = self.source_of = _owners(entries)  # for each shard
        self.fields = merge_fields(pair for path in paths for pair in path.fields.items())
        self.token_names = sorted({name for path in paths for name in path.token_names})
        known = [pair for path in paths for pair in path.tokenizers.items()]
        self.tokenizer = _shared_tokenizer(known)
        # The first folder with each chat template.
        self.tokenizers = dict(
            {str(info.chat_templates): (owner, info) for owner, info in known[::-1]}.values()
        )
        self.kinds = _kinds_in(self.shards) if any(path.processors for path in paths) else []  # of media
        self.processor = _shared_processor(paths, self.kinds)
        self.inputs = [totals for path in paths for totals in path.inputs]
        self.prepared = [path.prepared for path in paths if path.prepared]
        self.lazy = [entry.lazy for entry in entries if entry.lazy]
        self.pad_token_id = (self.tokenizer.pad_token_id if self.tokenizer else None) or 0
        self.is_remote = any(shard.is_remote for shard in self.shards)
        self.has_solid_shards = any(shard.is_solid for shard in self.shards)
        summaries = [shard.summary for shard in self.shards]
        self.has_groups = any(summary.sequences for summary in summaries)
        # Shards whose largest id nobody has seen or declared say nothing about the vocabulary.
        pairs = zip(entries, paths, strict=True)
        self.with_unknown_ids = tuple(entry.name for entry, path in pairs if path.has_unknown_ids)
        self.known_max_token_id = max(
            (
                shard.summary.max_token_id
                for path in paths
                if not path.has_unknown_ids
                for shard in path.shards
            ),
            default=0,
        )
        self.totals = Totals(
            size=sum(summary.size for summary in summaries),
            samples=sum(summary.samples for summary in summaries),
            tokens=sum(summary.tokens for summary in summaries),
            loss_tokens=sum(summary.loss_tokens for summary in summaries),
            max_length=max(summary.max_length for summary in summaries),
            max_token_id=max(summary.max_token_id for summary in summaries),
        )

    @property
    def vocab_size(self) -> int | None:
        """The tokenizer's, or else the largest id plus one. None if that is unknown."""
        if self.tokenizer:
            return self.tokenizer.vocab_size
        return None if self.with_unknown_ids else self.totals.max_token_id + 1

    def require_tokens(self, is_left_out: Callable[[int], bool] = lambda _: False) -> None:
        for number, shard in enumerate(self.shards):
            if not is_left_out(number):
                shard.check_tokens()

    def warn_of_mixed_templates(self) -> None:
        if len(owners := sorted(name for name, info in self.tokenizers.items() if info.chat_templates)) > 1:
            warn(
                f"{owners[0]} and {owners[1]} were written with different chat templates, so the model "
                "learns two layouts. Write them with the same one.",
                stacklevel=2,
            )

    def check_meaning(self, is_left_out: Callable[[int], bool], *, goes_on: bool) -> None:
        """Refuse a new run on shards that would be trained without a mask or a border that they hold.

        A run that `goes_on` is only warned, since its state counts the samples as they were read then.
        """
        if self._misreading is None:
            self._misreading = first_misreading(self._paths, is_left_out)
            if self._misreading and goes_on:
                warn(f"The data is read as saved states know it. {self._misreading}", stacklevel=2)
        if self._misreading and not goes_on:
            raise ConfigError(self._misreading)

    def check_added(self, shards: Container[int]) -> None:
        """Refuse such shards among those that join a run which goes on."""
        if problem := first_misreading(self._paths, lambda shard: shard not in shards):
            raise ConfigError(problem)

    def check_state_without_metadatasets(self) -> None:
        """Raise if a state from a release that read no metadataset means other data by a folder's name."""
        if folder := next(filter(None, (entry.metadataset_folder for entry in self.entries)), None):
            raise StateError(
                f"The state was saved by a release that read {folder} without its metadataset. To go on as "
                "the run began, give that source " + IGNORE_METADATASET + ". To add the blend to the run "
                "as new sources, name its YAML file instead of the folder."
            )

    def with_entries(self, entries: list[Source]) -> "Catalog":
        """Return a copy with other settings for the same paths, and with no pools."""
        changed = copy.copy(self)
        changed.entries = changed.sources = entries
        changed.source_of = self.entry_of
        return changed

    def without_appended(self, counts: Mapping[str, int]) -> "Catalog":
        """The catalog as it was when its sources, by name, had so many shards."""
        entries, paths, first = [], [], 0
        for entry, path in zip(self.entries, self._paths, strict=True):
            source = self.sources[self.source_of[entry.shards.start]]
            stop = source.shards.start + counts.get(source.name, len(source.shards))
            kept = len(range(entry.shards.start, min(entry.shards.stop, stop)))
            entries.append(
                dataclasses.replace(
                    entry, shards=range(first, first := first + kept), labels=entry.labels[:kept]
                )
            )
            paths.append(dataclasses.replace(path, shards=path.shards[:kept]))
        return self if first == len(self.shards) else Catalog(entries, paths, self.storage).pooled()

    def pooled(self, fixed: Sequence[range] = ()) -> "Catalog":
        """Return a copy with one source for each `fixed` run of entries, and each other run of bare paths."""
        run_of = {entry: run for run in fixed for entry in run}

        def pool_key(pair: tuple[int, Source]) -> object:
            number, entry = pair
            return run_of.get(number) or ("bare" if entry.may_pool else number)

        runs = itertools.groupby(enumerate(self.entries), pool_key)
        pooled = copy.copy(self)
        pooled.sources = [_pool_of([entry for _, entry in run]) for _, run in runs]
        pooled.source_of = _owners(pooled.sources)
        return pooled

    def entries_of(self, source: Source) -> range:
        """The numbers of the entries that a source is made of."""
        return range(self.entry_of[source.shards[0]], self.entry_of[source.shards[-1]] + 1)

    @functools.cached_property
    def _contents(self) -> tuple[bytes, list[int]]:
        """A JSON text for each shard, each followed by a comma and a space, and where each begins."""
        summaries = (shard.summary for shard in self.shards)
        texts = [f'["{each.digest}", {each.tokens}, {each.loss_tokens}], ' for each in summaries]
        return "".join(texts).encode(), [0, *itertools.accumulate(map(len, texts))]

    def digest_of(self, shards: range) -> str:
        """A digest of the contents of some shards, wherever they lie and however they are compressed.

        Saved states hold these: never change them.
        """
        text, starts = self._contents
        return xxh3_128_hexdigest(b"[" + text[starts[shards.start] : starts[shards.stop] - 2] + b"]")[:12]

    def warm(self, numbers: Sequence[int], *, keys: bool = False, edges: Container[int] = ()) -> None:
        """Fetch the lengths or keys of remote shards together, instead of one by one when they are needed.

        The shards among `edges` also get their loss edges.
        """

        def fetch(number: int) -> None:
            shard = self.shards[number]
            if keys:
                shard.keys(np.empty(0, np.int64))
                return
            shard.warm()
            if number in edges:
                shard.loss_edges()

        if len(remote := [number for number in numbers if self.shards[number].is_remote]) > 1:
            in_threads(fetch, remote, _THREADS)


def _kinds_in(shards: list[Shard]) -> list[MediaKind]:
    return [kind for kind in KINDS if any(shard.summary.span_count(kind) for shard in shards)]


def _shared_processor(paths: list[OpenedPath], kinds: list[MediaKind]) -> ProcessorInfo | None:
    known = [pair for path in paths for pair in path.processors.items()]
    if not known:
        return None
    # Sources may hold different kinds, so the first says nothing of some.
    distinct = {processor.model_dump_json(): (owner, processor) for owner, processor in reversed(known)}
    for (first_owner, first), (owner, processor) in itertools.combinations(reversed(distinct.values()), 2):
        if difference := first.difference(processor):
            raise ConfigError(
                f"The {plurals(kinds)} in {first_owner} and in {owner} were written with different "
                f"processors: {difference}. Write them with the same one."
            )
    for kind, path in itertools.product(KINDS, paths):
        for owner, fields in path.fields.items():
            if kind.table_file in fields and not path.processors and not kind.payload_files(fields):
                raise ConfigError(
                    f"{owner} has a field {kind.table_file} of its own, which would be taken for the places "
                    f"of {kind.plural} beside {known[0][0]}. Write it under another name."
                )
    return ProcessorInfo.joined(processor for _, processor in known)


def _shared_tokenizer(known: list[tuple[str, TokenizerInfo]]) -> TokenizerInfo | None:
    if not known:
        return None
    first_owner, first = known[0]
    for owner, tokenizer in known:
        if tokenizer.fingerprint != first.fingerprint:
            raise ConfigError(
                f"The sources have different tokenizers: {first_owner} has {first.name} "
                f"({first.fingerprint[:12]}) and {owner} has {tokenizer.name} "
                f"({tokenizer.fingerprint[:12]}). Write them with the same one."
            )
    return first
