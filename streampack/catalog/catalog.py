"""The shards of all sources, opened: their counts, their fields, and a fingerprint of their contents."""

import dataclasses
import json
import warnings
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from xxhash import xxh3_128_hexdigest

from streampack.base.waiting import in_threads
from streampack.errors import ConfigError
from streampack.formats.manifest import TokenizerInfo
from streampack.formats.processor_info import ProcessorInfo
from streampack.formats.samples.fields import merge_fields
from streampack.formats.samples.pictures import PICTURES_FILE, picture_files
from streampack.formats.shard import OpenedPath, Shard
from streampack.storage.files import Storage

_THREADS = 16


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    shards: range  # their numbers in the catalog
    weight: Fraction | None
    labels: tuple[str, ...]  # of its shards, such as `web/shard-000017.tar`


@dataclasses.dataclass(frozen=True)
class Totals:
    size: int
    samples: int
    tokens: int
    loss_tokens: int
    max_length: int
    max_token_id: int
    pictures: int = 0


class Catalog:
    """`open_sources` makes one from a config. Its shards are those of the paths, in their order."""

    def __init__(self, sources: list[Source], paths: list[OpenedPath], storage: Storage) -> None:
        self.sources, self.storage = sources, storage
        self.shards: list[Shard] = [shard for path in paths for shard in path.shards]
        self.labels = [label for source in sources for label in source.labels]
        self.source_of = np.repeat(np.arange(len(sources)), [len(source.shards) for source in sources])
        self.fields = merge_fields(pair for path in paths for pair in path.fields.items())
        self.token_names = sorted({name for path in paths for name in path.token_names})
        known = [pair for path in paths for pair in path.tokenizers.items()]
        self.tokenizer = _shared_tokenizer(known)
        # The first folder with each chat template.
        self.tokenizers = dict(
            {str(info.chat_templates): (owner, info) for owner, info in known[::-1]}.values()
        )
        self.processor = _shared_processor(paths)
        self.inputs = [totals for path in paths for totals in path.inputs]
        self.prepared = [path.prepared for path in paths if path.prepared]
        self.pad_token_id = (self.tokenizer.pad_token_id if self.tokenizer else None) or 0
        self.is_remote = any(shard.is_remote for shard in self.shards)
        self.is_compressed = any(shard.is_compressed for shard in self.shards)
        summaries = [shard.summary for shard in self.shards]
        self.has_groups = any(summary.sequences for summary in summaries)
        # Shards whose largest id nobody has seen or declared say nothing about the vocabulary.
        firsts = np.cumsum([0, *(len(path.shards) for path in paths)])
        unknown = [self.source_of[firsts[at]] for at, path in enumerate(paths) if path.has_unknown_ids]
        self.with_unknown_ids = tuple(dict.fromkeys(sources[at].name for at in unknown))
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
            pictures=sum(summary.pictures or 0 for summary in summaries),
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
            warnings.warn(
                f"{owners[0]} and {owners[1]} were written with different chat templates, so the model "
                "learns two layouts. Write them with the same one.",
                stacklevel=2,
            )

    def warn_of_unused_masks(self) -> None:
        """Where every token trains beside a field that looks like a mask, the mask has gone unnoticed."""
        masks = [name for name, field in self.fields.items() if field.kind == "token" and "mask" in name]
        if masks and self.totals.loss_tokens == self.totals.tokens - self.totals.samples:
            warnings.warn(
                f"Every token has a loss, because {masks[0]!r} is not a name that is taken for a loss mask. "
                f"If it is one, set data.fields: {{loss_mask: {masks[0]}}}.",
                stacklevel=2,
            )

    def fingerprint(self) -> str:
        """Of contents and their order, never of places: data may move or be compressed."""
        sources = [
            [
                [shard.summary.digest, shard.summary.tokens, shard.summary.loss_tokens, shard.excluded]
                for shard in self.shards[source.shards.start : source.shards.stop]
            ]
            for source in self.sources
        ]
        return xxh3_128_hexdigest(json.dumps(sources, separators=(",", ":")).encode())

    def warm(self, numbers: Sequence[int]) -> None:
        """Fetch the lengths of remote shards together, instead of one by one when they are needed."""
        remote = [self.shards[number] for number in numbers if self.shards[number].is_remote]
        if len(remote) > 1:
            in_threads(lambda shard: shard.warm(), remote, _THREADS)


def _shared_processor(paths: list[OpenedPath]) -> ProcessorInfo | None:
    known = [pair for path in paths for pair in path.processors.items()]
    if not known:
        return None
    first_owner, first = known[0]
    for owner, processor in known:
        if difference := first.difference(processor):
            raise ConfigError(
                f"The pictures in {first_owner} and in {owner} were written with different processors: "
                f"{difference}. Write them with the same one."
            )
    for path in paths:
        for owner, fields in path.fields.items():
            if PICTURES_FILE in fields and not path.processors and not picture_files(fields):
                raise ConfigError(
                    f"{owner} has a field {PICTURES_FILE} of its own, which would be taken for the places of "
                    f"pictures beside {first_owner}. Write it under another name."
                )
    return first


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
