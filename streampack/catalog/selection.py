"""Which samples of each shard a config reads: what its `where`, `holdout` and `exclude` leave."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, get_args

import numpy as np
from xxhash import xxh3_64_hexdigest

from streampack.base.waiting import in_threads
from streampack.catalog.catalog import Catalog
from streampack.catalog.exclusions import find_exclusions
from streampack.catalog.holdout import Holdout
from streampack.catalog.where import Filter
from streampack.config.schema import VALIDATION, Config, HoldoutRule
from streampack.errors import ConfigError


def holdout_rule_in(description: str) -> HoldoutRule:
    """Returns the rule under which `Selection.describe` gave this text for a holdout."""
    return next((rule for rule in get_args(HoldoutRule) if description.endswith(f", by {rule})")), "stored")


MAX_DESCRIPTION = 60
_THREADS = 16
_MOST_LABELS = 1000  # that a misspelt one is compared with


class Selection:
    """Shards and sources go by their numbers in the catalog.

    What depends on every sample's values, such as a missing one, is an error of `mask`.
    """

    def __init__(self, config: Config, catalog: Catalog) -> None:
        data, self._catalog = config.data, catalog
        self._is_validation = data.split == VALIDATION
        self._exclusions = find_exclusions(data.exclude, catalog)
        self._holdout = Holdout(config, catalog, self.is_left_out) if data.holdout else None
        self._checked_sources: set[int] = set()  # whose prompts allow the holdout
        self._filters: dict[int, Filter] = {}
        for number, source in enumerate(catalog.sources):
            if source.config.where:
                self._add_filter(number, source.config.where)
        is_named = bool(self._exclusions.shards or self._exclusions.samples)
        is_named = is_named or any(shard.excluded for shard in catalog.shards)
        self.takes_all = not (is_named or self._holdout or self._filters)

    def _add_filter(self, source: int, where: str) -> None:
        opened = self._catalog.sources[source]
        numbers = [number for number in opened.shards if not self.is_left_out(number)]
        shards = [self._catalog.shards[number] for number in numbers]
        row_filter = self._filters[source] = Filter(where, opened.name, shards)
        if shards:
            row_filter.check_kinds(shards[0])
            if not opened.lazy:  # of which only a part is ever at hand
                self._warn_of_absent_texts(row_filter, numbers)

    def _warn_of_absent_texts(self, row_filter: Filter, numbers: list[int]) -> None:
        """The first shard usually has them all, and ends the search."""
        absent, seen = row_filter.texts(), defaultdict[str, set[str]](set)
        for at, number in enumerate(numbers):
            if not absent:
                return
            if at % _THREADS == 1:
                self.warm(numbers[at : at + _THREADS])
            for name, column in self._catalog.shards[number].columns(sorted(dict(absent))).items():
                labels = column.labels or ()
                absent.difference_update((name, label) for label in labels)
                seen[name].update(labels[: max(_MOST_LABELS - len(seen[name]), 0)])
        for name, text in sorted(absent)[:3]:
            row_filter.warn_of_absent(name, text, sorted(seen[name]))

    def _filter(self, shard: int) -> Filter | None:
        return self._filters.get(int(self._catalog.source_of[shard]))

    def is_left_out(self, shard: int) -> bool:
        """Whether the whole shard is excluded. None of its files may then be touched."""
        return shard in self._exclusions.shards

    def is_narrowed(self, shard: int) -> bool:
        """Whether `mask` may leave anything out."""
        if self.takes_all:
            return False
        is_named = self.is_left_out(shard) or shard in self._exclusions.samples
        return bool(is_named or self._holdout or self._filter(shard) or self._catalog.shards[shard].excluded)

    def mask(self, shard: int, lengths: np.ndarray, losses: np.ndarray, first: int = 0) -> np.ndarray:
        """True for each sample that is read, of those from `first` on that have these `Shard.lengths`."""
        if self.is_left_out(shard):
            return np.zeros(len(lengths), bool)
        mask = self._not_excluded(shard)[first : first + len(lengths)]
        if self._holdout:
            if (source := int(self._catalog.source_of[shard])) not in self._checked_sources:
                self._holdout.check_prompts(source, self._on_either_side)
                self._checked_sources.add(source)
            mask &= self._holdout.flags(shard, mask, first) == self._is_validation
        row_filter = self._filter(shard)
        return (
            row_filter.narrow(mask, self._catalog.shards[shard], lengths, losses, first)
            if row_filter
            else mask
        )

    def is_excluded(self, shard: int) -> np.ndarray:
        """True for each sample that is left out by name."""
        return ~self._not_excluded(shard)

    def reasons(self, shard: int) -> dict[str, np.ndarray]:
        """For each setting, True for each sample of the shard that it is the first to leave out."""
        if not self.is_narrowed(shard):
            return {}
        is_excluded, is_used = self.is_excluded(shard), self._on_either_side(shard)
        return {
            "data.exclude": is_excluded,
            "where": ~is_excluded & ~is_used,
            "data.holdout": is_used & ~self.mask(shard, *self._catalog.shards[shard].lengths()),
        }

    def excluded_from(self, shard: int, count: int) -> tuple[int, ...]:
        """What `data.exclude` names in a lazy source's shard, once it is known to have so many samples."""
        named: Any = range(count) if self.is_left_out(shard) else self._exclusions.samples.get(shard, ())
        if len(named) and named[-1] >= count:
            raise ConfigError(
                f"data.exclude names sample {named[-1]} of {self._catalog.labels[shard]}, which has "
                f"{count:,}, numbered from 0. Correct or remove it."
            )
        return tuple(map(int, named))

    def _not_excluded(self, shard: int) -> np.ndarray:
        opened = self._catalog.shards[shard]
        mask = np.ones(opened.summary.samples, bool)
        if opened.excluded:
            mask[list(opened.excluded)] = False
        if (named := self._exclusions.samples.get(shard)) is not None:
            mask[named] = False
        return mask

    def _on_either_side(self, shard: int) -> np.ndarray:
        """True for each sample that training or validation reads."""
        mask, opened, row_filter = self._not_excluded(shard), self._catalog.shards[shard], self._filter(shard)
        return row_filter.narrow(mask, opened, *opened.lengths()) if row_filter else mask

    def _needs_columns(self, shard: int) -> bool:
        row_filter = self._filter(shard)
        needs_sidecar = self._holdout and self._holdout.rule == "stored"
        return bool(needs_sidecar or (row_filter and row_filter.stored_names))

    def warm(self, shards: Sequence[int], *, lengths: bool = True) -> None:
        """Fetch together what `mask` needs of remote shards. `lengths` fetches those in any case."""

        def fetch(number: int) -> None:
            self._catalog.shards[number].warm(columns=self._needs_columns(number))

        shards = [at for at in shards if not self.is_left_out(at)]
        remote = [at for at in shards if self._catalog.shards[at].is_remote]
        if len(remote := [at for at in remote if lengths or self._needs_columns(at)]) > 1:
            in_threads(fetch, remote, _THREADS)
        if self._holdout:
            self._holdout.warm(shards)

    def describe(self, source: int, shards: int | None = None) -> dict[str, str]:
        """Short texts that are equal when the selection is. Saved states hold them: never reword them.

        With `shards`, they speak only of the source's first so many, which later ones cannot change.
        """
        numbers = self._catalog.sources[source].shards[:shards]
        described = {}
        if row_filter := self._filters.get(source):
            pairs = itertools.product(row_filter.stored_names, numbers)
            values = [self._catalog.shards[number].column_digest(name) for name, number in pairs]
            described["where"] = _short(row_filter.condition.text, values)
        if self._holdout:
            side = VALIDATION if self._is_validation else "train"
            rule = "" if self._holdout.rule == "stored" else f", by {self._holdout.rule}"
            described["holdout"] = f"{self._holdout.share} ({side}{rule})"
        whole = [str(at) for at, number in enumerate(numbers) if self.is_left_out(number)]
        named = {at: self._exclusions.samples.get(number) for at, number in enumerate(numbers)}
        parts = {at: samples for at, samples in named.items() if samples is not None}
        if whole or parts:
            counts = {"shard": len(whole), "sample": sum(map(len, parts.values()))}
            text = " and ".join(f"{n:,} {noun}{'s' * (n > 1)}" for noun, n in counts.items() if n)
            marks = [f"{at}:{xxh3_64_hexdigest(each.astype('<i8').tobytes())}" for at, each in parts.items()]
            described["exclude"] = _short(text, whole + marks)
        return described


def _short(text: str, hidden: Iterable[str]) -> str:
    """The text itself, or as much of it as fits before a digest of all of it and of what is hidden."""
    parts = [text, *hidden]
    if len(parts) == 1 and len(text) <= MAX_DESCRIPTION:
        return text
    end = f" ({xxh3_64_hexdigest(chr(0).join(parts).encode(errors='surrogatepass'))[:12]})"
    room = MAX_DESCRIPTION - len(end)
    return (text if len(text) <= room else f"{text[: room - 3]}...") + end
