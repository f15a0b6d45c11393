"""From a config to its catalog. Loaders, data workers and commands all open their sources here."""

import contextlib
import functools
import random
from collections.abc import Iterator, Sequence

from streampack.base.garbage import fewer_collections
from streampack.base.parallel import Parallelism
from streampack.base.waiting import in_threads
from streampack.catalog.blends import (
    Entry,
    expand,
    inputs_of_subset,
    refuse_unfollowed,
    shards_of_subset,
    weighted,
)
from streampack.catalog.catalog import Catalog, Source
from streampack.catalog.exclusions import names_shards_of
from streampack.catalog.naming import shard_labels, source_names
from streampack.catalog.raw import prepare_source
from streampack.catalog.raw_options import needs_preparing, needs_section, prepare_options
from streampack.catalog.raw_source import Prepared, RawSource
from streampack.catalog.units import NOT_LAZY
from streampack.config.prepare import PrepareConfig
from streampack.config.schema import AUTO, Config, SourceConfig
from streampack.errors import ConfigError, InputError, Option, warn
from streampack.formats.listing import Kind, Listing, listings_of_split, mixed_kinds
from streampack.formats.metadataset import BlendedDataset
from streampack.formats.names import record_format
from streampack.formats.resolve import Resolver
from streampack.formats.shard import OpenedPath, Shard, SourceFormat
from streampack.formats.splits import (
    ALL,
    DATA_SPLIT,
    PREPARE_SPLIT,
    SplitChoice,
    is_training,
    no_such_split,
    refuse_mixed_paths,
)
from streampack.formats.tar.source import WebDatasetFormat
from streampack.formats.tokens.source import NotTokensError, TokenFileFormat
from streampack.storage.files import Storage, open_storage
from streampack.storage.urls import absolute, is_local, redact
from streampack.write.inputs.files import Input, inputs_of

# The first one that accepts a path's listing opens it.
FORMATS: list[type[SourceFormat]] = [WebDatasetFormat, TokenFileFormat]
_FEW_SOURCES, _THREADS = 8, 32


def _open_entries(
    entries: Sequence[Entry],
    config: Config,
    storage: Storage,
    parallelism: Parallelism | None,
    recipes: Sequence[str],
) -> list[tuple[OpenedPath, Prepared | None]]:
    _refuse_mixed_sources(config)
    new_opener = functools.partial(_Opener, config, storage, parallelism or Parallelism(), iter(recipes))
    opener, names = new_opener(None), source_names([each.source for each in entries])

    def open_entry(at: int) -> tuple[OpenedPath, Prepared | None]:
        source, _, dataset, _ = entries[at]
        result = (new_opener(dataset) if dataset else opener).open_or_prepare(source, names[at])
        return (_named(result, source.path), result) if isinstance(result, Prepared) else (result, None)

    opened = {}
    in_place = [at for at, each in enumerate(entries) if prepare_options(each.source, config) is None]
    if len(in_place) > _FEW_SOURCES:
        random.Random().shuffle(in_place)  # so that ranks which start together share any reading of indexes
        if all(is_local(entries[at].source.path) for at in in_place):
            with fewer_collections():
                opened = {at: open_entry(at) for at in in_place}
        else:
            opened = dict(zip(in_place, in_threads(open_entry, in_place, _THREADS), strict=True))
    return [opened.get(at) or open_entry(at) for at in range(len(entries))]


@contextlib.contextmanager
def _as_config_error() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ConfigError(str(error)) from None


def _refuse_mixed_sources(config: Config) -> None:
    """A source that names its own split is left out, since the user has said what it is."""
    if config.data.split is None or is_training(config.data.split):
        paths = [
            redact(absolute(source.path)).rstrip("/")
            for source in config.data.sources
            if source.dataset is None and not ((options := prepare_options(source, config)) and options.split)
        ]
        with _as_config_error():
            refuse_mixed_paths(paths, DATA_SPLIT)


def _refuse_training_data(source: SourceConfig, wanted: str | None, own_split: str | None) -> None:
    """Refuse a held-out `data.split` for a raw source that it does not reach, and that is not held out."""
    if wanted is None or wanted == ALL or is_training(wanted):
        return
    if own_split and (own_split == ALL or is_training(own_split)):
        raise ConfigError(
            Option(DATA_SPLIT, wanted)
            + f" asks for held-out data, but {redact(source.path)} is read with "
            + Option(PREPARE_SPLIT, own_split)
            + ". Leave that out, or validate on a share of it with "
            + Option("data.holdout")
            + "."
        )
    if source.dataset is not None and not own_split:
        name = str(getattr(source.dataset, "split", None) or "")
        if not name or is_training(name):
            raise no_such_split(source.path, wanted, [name] if name else [], DATA_SPLIT)


class _Opener:
    def __init__(
        self,
        config: Config,
        storage: Storage,
        parallelism: Parallelism,
        recipes: Iterator[str],
        blended: BlendedDataset | None,
    ) -> None:
        """`blended` is the one dataset to open, whose metadataset has chosen its split and its subset."""
        self._recipes, self._blended = recipes, blended
        self._config, self._storage, self._parallelism = config, storage, parallelism
        split = config.data.stored_split
        if blended:  # a file of records has no splits, and Energon reads all of it
            split = ALL if record_format(blended.url) else blended.split
        self._data = config.data.model_copy(update={"split": split})
        # A holdout divides the training data, so naming either of its sides chooses that.
        self._choice = SplitChoice(self._data.split, DATA_SPLIT, may_take_train=config.data.split is not None)
        self._field_map = {str(role): name for role, name in config.data.fields.items()}
        self._resolver = Resolver(storage, self._field_map, self._data.split)
        self._formats = [kind(self._data, storage) for kind in FORMATS]

    def open_or_prepare(self, source: SourceConfig, name: str) -> OpenedPath | Prepared:
        """Return the source's shards if it is read in place, and else those that are made from it."""
        options, storage = prepare_options(source, self._config), self._storage
        if options is None:
            if source.dataset is not None:
                raise needs_section(source.path)
            return self._open(source, self._resolver.resolve(source.path))
        remarks: list[str] = []
        if self._blended:
            options = options.model_copy(update={"split": None})
        if source.dataset is not None:
            inputs = [Input(source.path, dataset=source.dataset)]
        else:
            split = options.split or self._data.split
            resolver = Resolver(
                storage, self._field_map, split, prefers_records=True, leave_out=storage.cache_dir
            )
            listings = resolver.resolve(source.path)
            self._refuse_unfollowed(source, listings)
            is_stored = all(map(self._format_of, listings))
            if not is_stored or needs_preparing(source, listings, options, self._field_map, storage):
                choice = SplitChoice(split, PREPARE_SPLIT) if options.split else self._choice
                inputs = inputs_of(
                    listings_of_split(listings, choice, source.path), resolver, choice, remarks
                )
                if self._blended:
                    inputs = inputs_of_subset(inputs, self._blended, storage)
            else:  # `prepare.split` says nothing about data that is read in place
                is_same_split = split == self._data.split
                return self._open(source, listings if is_same_split else self._resolver.resolve(source.path))
        _refuse_unused_keys(source, ())
        _refuse_training_data(source, self._data.split, options.split)
        if options.lazy and self._blended:
            raise ConfigError(f"A metadataset weighs {redact(source.path)} by its samples. " + NOT_LAZY)
        return prepare_source(
            RawSource(source.path, inputs, options, remarks, storage, self._parallelism, self._data.shuffle),
            next(self._recipes, None),
            functools.partial(self._why_together, name, options),
        )

    def _why_together(self, name: str, options: PrepareConfig) -> str | None:
        """Return the reason, if there is one, for which a new run needs all files in one dataset."""
        is_mixed = self._data.shuffle and self._data.open_shards == AUTO
        if options.shuffle and not (is_mixed or self._config.is_validation):
            return (
                Option("prepare.shuffle", True)
                + " must mix the files itself, unless "
                + Option("data.shuffle")
                + " and "
                + Option("data.open_shards")
                + " have their defaults"
            )
        if names_shards_of(name, self._data.exclude, self._storage):
            return Option("data.exclude") + " names a shard that holds the records of all files"
        return None

    def _refuse_unfollowed(self, source: SourceConfig, listings: list[Listing]) -> None:
        if not self._blended:  # a metadataset may lie in the folder of one of its datasets
            refuse_unfollowed(source, listings)

    def _format_of(self, listing: Listing) -> SourceFormat | None:
        return next((each for each in self._formats if each.accepts(listing)), None)

    def _open(self, source: SourceConfig, listings: list[Listing]) -> OpenedPath:
        self._refuse_unfollowed(source, listings)
        source_format = self._format_of(listings[0])
        for listing in listings:
            if listing.kind is Kind.UNKNOWN and self._format_of(listing) is None:
                raise listing.no_shards_error(self._storage)
            if self._format_of(listing) is not source_format:
                raise mixed_kinds(listings[0], listing)
        if source_format is None:
            raise needs_section(source.path)
        _refuse_unused_keys(source, source_format.source_keys)
        remarks: list[str] = []
        with _as_config_error():
            listings = listings_of_split(listings, self._choice, source.path)
            listings = [listing.of_split(self._choice, remarks) for listing in listings]
        for remark in remarks:
            warn(remark + ".", stacklevel=2)
        try:
            opened = source_format.open(source, listings)
        except NotTokensError:
            raise needs_section(source.path) from None
        if self._blended:
            opened.shards = shards_of_subset(opened.shards, self._blended)
        return opened


def _named(prepared: Prepared, path: str) -> OpenedPath:
    """Messages name the user's files, and not the cache."""
    opened = prepared.opened
    opened.tokenizers = {redact(path): info for info in opened.tokenizers.values()}
    opened.processors = {redact(path): info for info in opened.processors.values()}
    return opened


def _refuse_unused_keys(source: SourceConfig, used: Sequence[str]) -> None:
    for key in TokenFileFormat.source_keys:
        if getattr(source, key) is not None and key not in used:
            raise ConfigError(
                f"The source {redact(source.path)} has "
                + Option(key)
                + ", which is only for token files that are read in place. Remove the key."
            )


def open_sources(
    config: Config, parallelism: Parallelism | None = None, recipes: Sequence[str] = ()
) -> Catalog:
    """Open every entry of `data.sources`, and pool neighbouring bare paths into one source.

    Raw files are prepared first. `recipes` are those of a saved state, one for each raw path.
    """
    given = [source.path for source in config.data.sources]
    expanded = expand(config, storage := open_storage(config.storage, given))
    configs = [each.source for each in expanded]
    if any(each.dataset for each in expanded):  # which may lie on other storage
        storage = open_storage(config.storage, given + [entry.path for entry in configs])
    opened = _open_entries(expanded, config, storage, parallelism, recipes)
    paths = [path for path, _ in opened]
    phases_name_sources = any(phase.weights is not None for phase in config.data.phases)
    entries: list[Source] = []
    for name, (entry, _, blended, folder), (path, raw) in zip(
        source_names(configs), expanded, opened, strict=True
    ):
        _refuse_repeats(path.shards, redact(entry.path))
        path.prepared, lazy = raw and (name, raw.lease), raw and raw.lazy
        labels = [f"{name}/{label}" for label in raw.together] if raw else []
        labels += shard_labels(name, entry.path, raw.apart if raw else [each.name for each in path.shards])
        first = entries[-1].shards.stop if entries else 0
        may_pool = entry.is_bare and not (blended or phases_name_sources or lazy)
        entries.append(
            Source(name, range(first, first + len(path.shards)), entry, tuple(labels), may_pool, folder, lazy)
        )
    # Bare paths ask for each sample once an epoch.
    bare = [
        path for path, each in zip(paths, expanded, strict=True) if each.source.is_bare and not each.dataset
    ]
    _refuse_repeats([shard for path in bare for shard in path.shards], "data.sources")
    catalog = Catalog(entries, paths, storage)
    return catalog.with_entries(weighted(catalog, expanded, config)).pooled()


def _refuse_repeats(shards: list[Shard], name: str) -> None:
    seen: dict[str, str] = {}
    for shard in shards:
        if (first := seen.get(shard.url)) is not None:
            alias = "" if first == shard.name else f", once through a link as {shard.name}"
            raise ConfigError(
                f"{name} names shard {first} twice{alias}. To repeat data, give sources weights."
            )
        seen[shard.url] = shard.name
