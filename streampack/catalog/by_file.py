"""Preparing each file of a source alone, so that a new one leaves the others' shards as they are."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from streampack.base.console import progress_bar, say
from streampack.base.parallel import run_parts
from streampack.base.waiting import in_threads
from streampack.catalog.known_files import KnownFiles
from streampack.catalog.prepared import Lease, clear_remains, is_whole, whole_manifest
from streampack.catalog.raw_source import Prepared, RawSource, Unchanged, loader_of, short_recipe
from streampack.catalog.recipe import RecipeFinder, changed_parts, changed_recipe, digest_of
from streampack.catalog.shape_output import fixed_randomness
from streampack.config.prepare import PrepareConfig
from streampack.errors import InputError
from streampack.formats.manifest import Manifest, merge_kinds
from streampack.formats.samples.fields import merge_fields
from streampack.formats.samples.tokens import token_names
from streampack.formats.shard import InputTotals, OpenedPath
from streampack.formats.tar.numbered import shards_in
from streampack.formats.tar.source import TarShard
from streampack.media.processor import ProcessorInfo
from streampack.storage.files import Storage
from streampack.storage.urls import absolute, redact
from streampack.write.appending import check_per_token
from streampack.write.build import Preparation
from streampack.write.inputs.files import Input
from streampack.write.job import Progress, write_dataset
from streampack.write.publish import check_columns, tally_of
from streampack.write.rejects import REJECTS_NAME, first_reject
from streampack.write.summary import JobResult

_THREADS = 16
_POOL_BYTES = 16 << 20  # fewer would be done before a pool has started
_LARGE_BYTES = 256 << 20  # such a file has enough shards to keep a pool busy
_TINY_BYTES, _MANY_FILES = 16 << 10, 1000


class _FileJob(NamedTuple):
    input: Input
    size: int
    options: PrepareConfig
    folder: str
    check_unchanged: Unchanged

    def __str__(self) -> str:
        return self.input.name


def prepare_apart(
    raw: RawSource, before: Prepared | None, first: int, sizes: list[int], known: KnownFiles | None
) -> Prepared:
    """Return the shards of `before`, which holds the inputs up to `first`, and then each later input's own.

    They lie in one folder for the source's options, and in that, in one for each file's content.
    """
    options = raw.options.model_copy(update={"shuffle": False})
    finder, tokenizer = RecipeFinder(raw.storage), loader_of(options)
    common, by_kind = finder.recipe([], options, tokenizer), finder.digests_by_kind(options, tokenizer)
    lease = raw.shared_folder(common, "file by file")

    def job_for(at: int) -> _FileJob:
        way = options.model_copy(update={"shuffle": raw.is_shuffled(sizes[at])})
        check = Unchanged(raw, [raw.inputs[at]], way, by_kind=by_kind)
        return _FileJob(raw.inputs[at], sizes[at], way, check.recipe._replace(rules="").key, check)

    # Whatever runs over the records does so with seeded global generators, which threads would share.
    threads = 1 if options.processor is not None or finder.opaque_shapes(options) else _THREADS
    jobs = in_threads(job_for, range(first, len(sizes)), threads)
    keys = [job.folder for job in jobs]
    lease.recipe = short_recipe(lease, common._replace(inputs=digest_of(keys)))
    if known and not first:
        old = short_recipe(lease, common._replace(inputs=digest_of(keys[: len(known.marks)])))
        if changed := changed_parts(known.recipe, old):
            if by_kind and changed == ["inputs"]:  # a file's key covers the settings for its media too
                kinds = " or ".join(each.partition("=")[0] for each in by_kind)
                changed = [f"its files or the processor's settings for {kinds}"]
            raise changed_recipe(raw.name, changed, None)
        kept = Lease(raw.folder_in(known.recipe), known.recipe[:24] + lease.recipe[24:])
        if all(is_whole(os.path.join(kept.folder, key)) for key in keys[: len(known.marks)]):
            lease = kept  # they were written under other rules, or the path had another name
    jobs = [job._replace(folder=os.path.join(lease.folder, job.folder)) for job in jobs]
    if None in (manifests := [whole_manifest(job.folder) for job in jobs]):
        with raw.turn_to_write(lease.folder):
            if missing := list({job.folder: job for job in jobs if not is_whole(job.folder)}.values()):
                raw.announce(f"{len(missing):,} of the files of " * (len(missing) < len(raw.inputs)))
                _mention_tiny_files(missing)
                preparation = Preparation(options, raw.storage, tokenizer())
                raw.describe(lease, "file by file")
                result = _write_files(missing, preparation, *dataclasses.astuple(raw.parallelism))
                raw.summarise(result, os.path.join(lease.folder, "*"))
        manifests = [whole_manifest(job.folder) for job in jobs]
    whole = [each for each in manifests if each]
    opened = _open_files(jobs, whole, before.opened if before else OpenedPath([]), first, raw.storage)
    names = [
        f"{redact(absolute(job.input.url))}@{'shuffled-' * bool(job.options.shuffle)}{number}"
        for job, each in zip(jobs, whole, strict=True)
        for number in range(len(each.shards))
    ]
    if before:
        lease = Lease(before.lease.folder, before.lease.recipe, lease)
    return Prepared(opened, lease, before.together if before else (), tuple(names))


def _mention_tiny_files(jobs: Sequence[_FileJob]) -> None:
    if (count := sum(job.size < _TINY_BYTES for job in jobs)) > _MANY_FILES:
        say(
            f"{count:,} files are so small that making a shard of each takes longer than tokenising them. "
            "`streampack write` joins them into a few shards many times faster.",
            stderr=True,
        )


def _write_file(preparation: Preparation, job: _FileJob, **settings: Any) -> JobResult:
    clear_remains(job.folder)
    job.check_unchanged.begin()
    own = preparation.under(preparation.config.model_copy(update={"shuffle": job.options.shuffle}))
    with fixed_randomness(job.options.seed):
        return write_dataset(
            [job.input], job.folder, own, before_publishing=job.check_unchanged, is_whole=False, **settings
        )


def _write_files(
    jobs: Sequence[_FileJob], preparation: Preparation, processes: int, ray_address: str | None
) -> JobResult:
    """Return what the jobs have written, as if it were one dataset."""
    total, results = sum(job.size for job in jobs), list[JobResult]()
    shares_files = ray_address is not None or (processes > 1 and total >= _POOL_BYTES)
    with progress_bar("records") as progress:
        records = done = 0
        if shares_files and len(jobs) > 1 and total < _LARGE_BYTES * len(jobs):
            write = functools.partial(_write_file, preparation)
            written = run_parts(write, jobs, processes=processes, ray_address=ray_address)
        else:
            advance: Progress = lambda more, left: progress(  # noqa: E731
                records + more, left and records + left * (total - done) // max(jobs[len(results)].size, 1)
            )
            settings = {"processes": processes, "ray_address": ray_address, "progress": advance}
            written = (_write_file(preparation, job, **settings) for job in jobs)
        for job, result in zip(jobs, written, strict=True):
            results.append(result)
            records, done = records + result.manifest.info["records"], done + job.size
            progress(records, records * total // max(done, 1))
    manifests = [result.manifest for result in results]
    together = Manifest(
        shards=tuple(shard for each in manifests for shard in each.shards),
        fields={name: field for each in manifests for name, field in each.fields.items()},
        columns={name: kind for each in manifests for name, kind in each.columns.items()},
        info=tally_of(manifests).as_info(),
    )
    return JobResult(
        together,
        [remark for result in results for remark in result.remarks],
        sum(result.reused_parts for result in results),
        next((result.first_reject for result in results if result.first_reject), None),
        content_bytes=sum(result.content_bytes or 0 for result in results),
    )


def _open_files(
    jobs: Sequence[_FileJob], manifests: Sequence[Manifest], before: OpenedPath, first: int, storage: Storage
) -> OpenedPath:
    """Return `before` with these files' shards after its own. `first` is the number of its inputs.

    It refuses what one job over all the files would.
    """
    pairs = [(job, each) for job, each in zip(jobs, manifests, strict=True) if each.shards]
    tally, options = tally_of(manifests), jobs[0].options
    if not (pairs or before.shards):
        if not tally.rejected:
            raise InputError(f"There is no record in {jobs[0].input.name}.")
        folder = next(job.folder for job, each in zip(jobs, manifests, strict=True) if each.info["rejected"])
        error = first_reject([os.path.join(folder, REJECTS_NAME)], storage) or ""
        raise InputError(f"All {tally.rejected:,} records were rejected; the first at " + error)
    fields = before.fields | {job.input.name: each.fields for job, each in pairs}
    check_per_token(fields, options.per_token)
    known = {shard.name: shard.kinds for shard in before.shards[:1] if isinstance(shard, TarShard)}
    kinds = merge_kinds(known | {job.input.name: each.columns for job, each in pairs})
    check_columns(options.index_columns, kinds, tally.as_info())
    opened = dataclasses.replace(
        before, shards=list(before.shards), inputs=list(before.inputs), token_names=token_names({})
    )
    opened.fields = {jobs[0].input.name: merge_fields(fields.items())}
    for number, (job, each) in enumerate(zip(jobs, manifests, strict=True), first + 1):
        shards = shards_in(job.folder, each, number, storage)
        opened.shards += [dataclasses.replace(shard, kinds=kinds) for shard in shards]
        opened.inputs.append(InputTotals(job.input.short_name, each.samples, each.tokens, each.loss_tokens))
        if each.tokenizer and (each.tokenizer.chat_templates or not opened.tokenizers):
            opened.tokenizers = {"": each.tokenizer}
    # Each manifest records the processor only for the kinds of media that its file holds.
    processors = [*before.processors.values(), *(each.processor for each in manifests)]
    if processor := ProcessorInfo.joined(processors):
        opened.processors = {"": processor}
    return opened
