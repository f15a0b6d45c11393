"""The samples that a search reads: all that the sources store, whether or not the run selects them."""

from collections.abc import Iterator

import numpy as np

from streampack.base.console import progress_bar
from streampack.base.parallel import Parallelism
from streampack.catalog.naming import sample_id
from streampack.errors import Option, ShardError
from streampack.plan.phases import amounts_of
from streampack.report.search.scan import Scanned, Scanner, jobs_of, scan
from streampack.report.target import Target, with_real_shards


class Corpus:
    """Its catalog is the target's, with the real shards of lazy sources in place of their stand-ins."""

    def __init__(self, target: Target, parallelism: Parallelism, *, is_quiet: bool = False) -> None:
        self.target, self.parallelism, self._is_quiet = target, parallelism, is_quiet
        self.notes: list[str] = []
        is_left_out = target.table.selection.is_left_out
        for entry in target.catalog.entries:
            if entry.lazy and not any(map(is_left_out, entry.shards)):
                entry.lazy.fill(parallelism.processes, parallelism.ray_address)
        table = with_real_shards(target.table, range(len(target.catalog.shards)))
        self.table, self.catalog = table.at(max(target.config.widths)), table.catalog
        target.catalog.require_tokens(is_left_out)
        self._shards = {at: shard for at, shard in enumerate(self.catalog.shards) if not is_left_out(at)}
        self.samples = sum(shard.summary.samples for shard in self._shards.values())
        self.tokens = sum(shard.summary.tokens for shard in self._shards.values())
        phases = [
            amounts_of(target.config, self.catalog.sources, at) for at in range(len(target.config.widths))
        ]
        self._is_used = [any(map(any, amounts)) for amounts in zip(*phases, strict=True)]
        if unread := len(self.catalog.shards) - len(self._shards):
            self.notes.append(f"Shards that data.exclude names whole were not searched ({unread:,}).")

    def id_of(self, address: int) -> str:
        return sample_id(self.catalog.labels[address >> 32], address & 0xFFFFFFFF)

    def left_out(self, shard: int) -> dict[str, np.ndarray]:
        """Return for each reason the samples that it keeps from being read. The last that holds counts."""
        reasons = self.table.selection.reasons(shard)
        if self._is_used[self.catalog.source_of[shard]]:
            return reasons
        return {"a weight of 0": np.ones(self.catalog.shards[shard].summary.samples, bool), **reasons}

    def scan(self, scanner: Scanner) -> Iterator[Scanned]:
        """A damaged sample stops it, unless the run leaves that out or skips damage."""
        jobs = [job for number, shard in self._shards.items() for job in jobs_of(number, shard)]
        done = unread = 0
        with progress_bar("tokens", is_wanted=not self._is_quiet) as progress:
            progress(done, self.tokens)
            for each in scan(scanner, jobs, self.parallelism):
                if len(each.damaged) and self.target.config.loader.on_error != "skip":
                    is_excluded = self.table.selection.is_excluded(each.job.number)
                    if not is_excluded[each.damaged].all():
                        skip = Option("loader.on_error", "skip")
                        raise ShardError(f"{each.problem} To search the sound samples, set " + skip + ".")
                done, unread = done + each.tokens, unread + len(each.damaged)
                progress(done, self.tokens)
                yield each
        if unread:
            self.notes.append(f"Damaged samples were not searched ({unread:,}).")
