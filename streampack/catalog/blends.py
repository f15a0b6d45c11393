"""A metadataset in `data.sources`, as ordinary entries: one for each of its datasets.

Energon's weights are shares of samples. Times the mean length of each dataset's samples, they are ours.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from streampack.catalog.catalog import IGNORE_METADATASET, Catalog, Source
from streampack.catalog.naming import source_names
from streampack.catalog.raw_options import prepare_options
from streampack.catalog.selection import Selection
from streampack.config.schema import Config, SourceConfig
from streampack.errors import ConfigError, Option, ShardError
from streampack.formats.energon import read_shard_counts
from streampack.formats.listing import Listing
from streampack.formats.metadataset import (
    BlendedDataset,
    find_metadataset,
    is_metadataset_name,
    read_metadataset,
)
from streampack.formats.shard import Shard
from streampack.formats.splits import TRAIN, is_for_evaluation
from streampack.formats.tar.scan import iter_samples
from streampack.formats.tar.source import TarShard
from streampack.storage.compression import UnpackedStream
from streampack.storage.files import Storage
from streampack.storage.urls import absolute, redact
from streampack.write.inputs.files import Input

_MOST_MEASURED = 64  # of a dataset's shards whose lengths have to be read. They stand for the others.


class Entry(NamedTuple):
    """What is opened as one path. For a dataset of a metadataset, `source` has no weight yet."""

    source: SourceConfig
    number: int  # in `data.sources`
    dataset: BlendedDataset | None = None
    metadataset_folder: str | None = None  # if the metadataset was named by its folder


def expand(config: Config, storage: Storage) -> list[Entry]:
    entries = []
    for number, source in enumerate(config.data.sources):
        is_followed = source.dataset is None and source.metadataset != "ignore"
        if not (url := is_followed and find_metadataset(source.path)):
            entries.append(Entry(source, number))
            continue
        folder = None if url == absolute(source.path) else source.path
        try:
            datasets = _datasets_of(url, source, config, storage)
        except ConfigError as error:
            if folder is None:
                raise
            way_out = " To read the folder's data without it, give the source " + IGNORE_METADATASET + "."
            raise ConfigError(str(error) + way_out) from None
        parts = [source.model_copy(update={"path": each.url, "name": None}) for each in datasets]
        for part, name, dataset in zip(parts, source_names(parts), datasets, strict=True):
            passes = None
            if source.weight is None and dataset.weight is None:
                passes = float(Fraction(str(source.passes or 1)) * (dataset.repetitions or 1))
            update = {"name": source.name and f"{source.name}/{name}", "passes": passes}
            entries.append(Entry(part.model_copy(update=update), number, dataset, folder))
    return entries


def _datasets_of(url: str, source: SourceConfig, config: Config, storage: Storage) -> list[BlendedDataset]:
    options = prepare_options(source, config)
    split = (options and options.split) or config.data.stored_split or TRAIN
    datasets = read_metadataset(url, split, storage)
    if is_for_evaluation(split):  # Energon validates on each sample once
        return [dataclasses.replace(each, weight=None, repetitions=None) for each in datasets]
    datasets = [each for each in datasets if 0 not in (each.weight, each.repetitions)]
    if source.metadataset == "once":
        return [dataclasses.replace(each, weight=None, repetitions=None) for each in datasets]
    if source.passes and datasets[0].weight is not None:
        raise ConfigError(
            f"The source {redact(source.path)} has passes, but its metadataset blends by weight. Give it a "
            "weight instead, or read each dataset that often with " + Option("metadataset", "once") + "."
        )
    return datasets


def refuse_unfollowed(source: SourceConfig, listings: Sequence[Listing]) -> None:
    """Refuse a folder with a metadataset that `expand` does not find: a remote one, or one further down."""
    for listing in listings if source.metadataset != "ignore" else ():
        if listing.is_folder and (url := next(filter(is_metadataset_name, listing.files), None)):
            raise ConfigError(
                f"{redact(listing.name)} holds the metadataset {redact(url)}. Name that file to follow its "
                "blend. To read the folder's data without it, give the source " + IGNORE_METADATASET + "."
            )


def shards_of_subset(shards: list[Shard], dataset: BlendedDataset) -> list[Shard]:
    """Energon counts the samples of a split's shards in their order, and the excluded ones among them."""
    if dataset.subset is None:
        return shards
    kept = list[Shard]()
    for at, outside in _parts_of_subset([shard.summary.samples for shard in shards], dataset):
        if not isinstance(shard := shards[at], TarShard):
            raise _no_subset_of(dataset)
        kept.append(dataclasses.replace(shard, excluded=tuple(sorted({*outside, *shard.excluded}))))
    return kept


def inputs_of_subset(inputs: list[Input], dataset: BlendedDataset, storage: Storage) -> list[Input]:
    """The same for shards that have yet to be tokenised. It reads the keys of those at the subset's ends."""
    if dataset.subset is None:
        return inputs
    counts = read_shard_counts(dataset.url, storage)
    if not all(each.inner_name in counts for each in inputs):
        raise _no_subset_of(dataset)
    kept = []
    for at, outside in _parts_of_subset([counts[each.inner_name] for each in inputs], dataset):
        shard = inputs[at]
        if outside:
            with storage.open(shard.url) as stored:
                label = f"Shard {shard.name}"
                keys = [key for key, _ in iter_samples(UnpackedStream(stored, label), label)]
            if len(keys) != counts[shard.inner_name]:
                raise ShardError(
                    f"{label} has {len(keys):,} samples, but Energon counted {counts[shard.inner_name]:,}. "
                    "Run `energon prepare` again."
                )
            shard = dataclasses.replace(shard, excluded_keys=shard.excluded_keys | {keys[n] for n in outside})
        kept.append(shard)
    return kept


def _parts_of_subset(counts: list[int], dataset: BlendedDataset) -> Iterator[tuple[int, list[int]]]:
    """Yield the number of each shard that the subset reaches, and those of its samples that lie outside."""
    assert dataset.subset
    chosen = dataset.subset.samples(sum(counts), dataset.url)
    for at, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(counts)])):
        if max(start, chosen.start) < min(end, chosen.stop):
            yield at, [*range(chosen.start - start), *range(chosen.stop - start, end - start)]


def _no_subset_of(dataset: BlendedDataset) -> ConfigError:
    return ConfigError(
        f"A metadataset takes a subset of {redact(dataset.url)}, which is followed only for tar shards that "
        "Energon prepared or that hold token ids. Write it with `streampack write`, and name that folder."
    )


def weighted(catalog: Catalog, entries: Sequence[Entry], config: Config) -> list[Source]:
    """Return the catalog's entries, with a share of the tokens for each dataset that is blended by weight.

    A metadataset as a whole has the weight of its source, or else that of the tokens that it holds.
    """
    sources = list(catalog.entries)
    blended = [at for at, each in enumerate(entries) if each.dataset and each.source.passes is None]
    if not blended:
        return sources
    # A holdout is as likely to take any sample, and so leaves the mean lengths as they are.
    selection = Selection(
        config.model_copy(update={"data": config.data.model_copy(update={"holdout": None})}), catalog
    )
    totals = {at: _totals(catalog, selection, sources[at].shards, config) for at in blended}
    all_tokens = sum(tokens for _, tokens in totals.values())
    for number, group in itertools.groupby(blended, lambda at: entries[at].number):
        shares = {at: _token_share(entries[at], *totals[at]) for at in group}
        given, total = config.data.sources[number].weight, sum(shares.values())
        whole = sum(totals[at][1] for at in shares) / all_tokens if given is None else Fraction(str(given))
        for at, share in shares.items():
            # All before this is exact, and one fraction rounds to the same float on every machine.
            update = {"weight": float(whole * share / total)}
            sources[at] = dataclasses.replace(
                sources[at], config=sources[at].config.model_copy(update=update)
            )
    return sources


def _token_share(entry: Entry, samples: Fraction, tokens: Fraction) -> Fraction:
    assert entry.dataset
    if not tokens:
        raise ConfigError(
            f"{redact(entry.dataset.url)} is blended by a metadataset, but has no samples to train on. Check "
            "its data, where, data.exclude and packing.overlong; or give it a weight of 0 there."
        )
    if entry.dataset.weight is not None:
        return entry.dataset.weight * tokens / samples
    return (entry.dataset.repetitions or 1) * tokens


def _totals(
    catalog: Catalog, selection: Selection, shards: range, config: Config
) -> tuple[Fraction, Fraction]:
    """Return how many samples are read from some shards, and their tokens after any truncation."""
    width, policy = config.widths[0], config.packing.overlong
    whole, altered = np.zeros(2, np.int64), []
    for number in shards:
        summary = catalog.shards[number].summary
        if selection.is_left_out(number) or not summary.samples:
            continue
        if selection.is_narrowed(number) or (policy in ("truncate", "drop") and summary.max_length > width):
            altered.append(number)
        else:
            whole += summary.samples, summary.tokens
    part, measured = np.zeros(2, np.int64), 0
    for step in (-(-len(altered) // _MOST_MEASURED), 1) if altered else ():
        part[:], measured = 0, 0
        selection.warm(altered[::step])
        for number in altered[::step]:
            lengths, losses = catalog.shards[number].lengths()
            measured += len(lengths)
            lengths = lengths[selection.mask(number, lengths, losses)]
            lengths = lengths[lengths <= width] if policy == "drop" else lengths
            lengths = np.minimum(lengths, width) if policy == "truncate" else lengths
            part += len(lengths), lengths.sum(dtype=np.int64)
        if part[0] or step == 1:  # else a rare selection lies in the shards that were passed over
            break
    scale = Fraction(sum(catalog.shards[number].summary.samples for number in altered), measured or 1)
    return int(whole[0]) + scale * int(part[0]), int(whole[1]) + scale * int(part[1])
