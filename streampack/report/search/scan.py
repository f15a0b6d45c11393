"""Reading all tokens once, a few million at a time, on threads or on Ray."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.parallel import Parallelism, run_parts
from streampack.base.recycling import Recycler
from streampack.base.waiting import ThreadPool, check_in
from streampack.formats.samples.fields import Field
from streampack.formats.shard import Shard, Wanted
from streampack.formats.target import Target
from streampack.loader.feed.fetch import BulkReader

TOKENS_AT_ONCE = 1 << 20
LONGEST_PART = 1 << 22  # a longer sample is read in parts
TOKENS_A_JOB = 1 << 25
_TOKENS_FOR_A_SPAN = 1 << 14  # what a payload weighs in memory


class Block(NamedTuple):
    """Some samples of one shard, or a part of a long one. Row i has the tokens bounds[i]..bounds[i + 1]."""

    samples: np.ndarray
    first: int  # the first token's place in its sample
    bounds: np.ndarray
    target: Target


class Job(NamedTuple):
    number: int  # of the shard, in the catalog
    shard: Shard
    samples: range | np.ndarray

    def __str__(self) -> str:
        return self.shard.name


class Scanned(NamedTuple):
    job: Job
    results: list[Any]  # one for each block
    tokens: int
    damaged: np.ndarray  # those samples were read as zeros
    problem: str  # with the first of them


class Scanner(NamedTuple):
    """What is done with each block. Parts of a long sample share `overlap` tokens."""

    function: Callable[[Block], Any]
    overlap: int = 0
    payloads: Mapping[str, Field] = {}


def jobs_of(number: int, shard: Shard) -> Iterator[Job]:
    """A large shard is shared out, unless it is solid, and so may have to be read from its start."""
    count = shard.summary.samples
    parts = min(1 if shard.is_solid else shard.summary.tokens // TOKENS_A_JOB + 1, count)
    return (Job(number, shard, range(count * at // parts, count * (at + 1) // parts)) for at in range(parts))


def _parts(
    samples: np.ndarray, lengths: np.ndarray, load: np.ndarray, overlap: int
) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
    """Yield the samples of each block, their first token, and their numbers of tokens."""
    is_long = lengths[samples] > LONGEST_PART
    short = samples[~is_long]
    firsts = np.flatnonzero(np.diff(offsets_of(load[short])[:-1] // TOKENS_AT_ONCE, prepend=-1))
    for first, end in itertools.pairwise([*firsts.tolist(), len(short)]):
        yield short[first:end], 0, lengths[short[first:end]]
    for sample in samples[is_long].reshape(-1, 1):
        for first in range(0, lengths[sample[0]], LONGEST_PART):
            yield sample, first, np.minimum(lengths[sample] - first, LONGEST_PART + overlap)


def _scan_job(scanner: Scanner, job: Job) -> tuple[list[Any], int, np.ndarray, str]:
    shard, chosen = job.shard, job.samples
    samples = np.arange(chosen.start, chosen.stop) if isinstance(chosen, range) else chosen
    load = lengths = shard.lengths()[0].astype(np.int64)
    for kind in shard.summary.kinds:
        load = load + np.diff(shard.spans(kind)[0]) * _TOKENS_FOR_A_SPAN
    token_type = np.uint16 if shard.summary.max_token_id < 1 << 16 else np.int32
    results, damaged, problem, memory = [], [samples[:0]], "", Recycler()
    with contextlib.closing(shard.new_reader(salvage=True)) as reader:
        for part, first, counts in _parts(samples[lengths[samples] > 0], lengths, load, scanner.overlap):
            check_in()
            wanted = Wanted(shard, part, np.arange(len(part)))
            target = Target(
                np.full_like(part, first), counts, scanner.payloads, token_type, skip=True, empty=memory.take
            )
            reader.start_task([wanted] if shard.is_remote else [])
            if isinstance(reader, BulkReader) and not scanner.payloads:
                reader.read_all([wanted], target)
            else:
                reader.read_into(wanted, target)
            damaged.append(part[target.skipped])
            problem = problem or "".join(target.damage[:1])
            results.append(scanner.function(Block(part, first, offsets_of(counts), target)))
    return results, int(lengths[samples].sum()), np.unique(np.concatenate(damaged)), problem


def _on_threads(function: Callable[[Job], Any], jobs: Sequence[Job], threads: int) -> Iterator[Any]:
    """The work is in kernels, which hold no lock. So threads fill the cores, and share one set of tables."""
    pool, waiting = ThreadPool(threads), deque[Future[Any]]()
    try:
        for job in jobs:
            waiting.append(pool.submit(function, job))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)
    finally:
        pool.abandon()


def scan(scanner: Scanner, jobs: Sequence[Job], parallelism: Parallelism) -> Iterator[Scanned]:
    """Yield each job's results, in their order."""
    function = functools.partial(_scan_job, scanner)
    processes, address = parallelism.processes, parallelism.ray_address
    if address is None:
        results = _on_threads(function, jobs, processes)
    else:
        results = run_parts(function, jobs, processes=processes, ray_address=address)
    return (Scanned(job, *result) for job, result in zip(jobs, results, strict=True))
