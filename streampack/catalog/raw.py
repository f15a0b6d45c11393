"""Raw files as a source. Each becomes shards of its own in the cache, before training or as it is read.

Files are written together, as one dataset, only where a saved state or the config speaks of that dataset.
"""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from streampack.base.console import progress_bar, say
from streampack.catalog.by_file import prepare_apart
from streampack.catalog.known_files import KnownFiles
from streampack.catalog.lazy import LazySource
from streampack.catalog.prepared import Lease, clear_remains, is_whole, whole_manifest
from streampack.catalog.raw_options import ways_to_prepare
from streampack.catalog.raw_source import Prepared, RawSource, Unchanged, loader_of, short_recipe
from streampack.catalog.recipe import RecipeFinder, changed_parts, changed_recipe, digest_of
from streampack.catalog.shape_output import fixed_randomness
from streampack.catalog.unit_cache import UnitCache
from streampack.catalog.units import NOT_LAZY, RawFile
from streampack.config.prepare import PrepareConfig, check_processor_options
from streampack.config.schema import DataConfig, SourceConfig
from streampack.errors import ConfigError, Option, StateError, warn
from streampack.formats.resolve import Resolver
from streampack.formats.shard import OpenedPath
from streampack.formats.tar.source import WebDatasetFormat
from streampack.records.tokenizers.tokenizer import Tokenizer
from streampack.write.build import Preparation
from streampack.write.inputs.files import Input
from streampack.write.job import write_dataset
from streampack.write.summary import remark_lines

_LARGE_UNIT_BYTES = 256 << 20
_LONG_SECONDS = 60.0
_UNLISTED_FILES = (
    " The release that saved this state did not list the files, so new ones cannot be told from the old. To "
    "add some, resume once without them. The states that are saved from then on take new files."
)


def prepare_source(raw: RawSource, saved: str | None, why_together: Callable[[], str | None]) -> Prepared:
    """Return the path's shards in the cache, which are written now if they are not there.

    `saved` is what a state knows of the source, whose shards are then the first ones to find or to write
    again. A change that the user has made since is an error that says what it was.
    """
    check_processor_options(raw.options)
    known = KnownFiles.parse(saved) if saved else None
    if any(each.is_pipe for each in raw.inputs):
        raise ConfigError(f"{raw.name} can be read only once. Run `streampack write` on it first.")
    if known and known.is_lazy != raw.options.lazy:
        raise changed_recipe(raw.name, ["prepare.lazy"], None)
    if raw.options.lazy:
        return _lazily(raw, known)
    with _mentioning_lazy(raw):
        sizes = raw.each(raw.size_of)
        marks = list(map(raw.mark_of, raw.inputs, sizes))
        order, count = _as_the_state_knows(raw, known, marks) if known else _for_a_new_run(raw, why_together)
        raw.inputs, sizes = [raw.inputs[at] for at in order], [sizes[at] for at in order]
        if count:
            prepared = _together(raw, raw.inputs[:count], sum(sizes[:count]), known)
        if count < len(order):
            prepared = prepare_apart(raw, prepared if count else None, count, sizes, known)
    if not raw.is_one_file():
        marks = [marks[at] for at in order]
        prepared.lease.recipe = str(KnownFiles(prepared.lease.recipe, count, tuple(marks)))
    return prepared


@contextlib.contextmanager
def _mentioning_lazy(raw: RawSource) -> Iterator[None]:
    text = (
        f"{raw.name} is still being prepared. With " + Option("prepare.lazy", True) + ", training would "
        "start at once, and the files would be tokenised just ahead of it."
    )
    timer = threading.Timer(_LONG_SECONDS, say, [text], {"stderr": True})
    timer.daemon = True
    if not _obstacle_to_lazy(raw):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _for_a_new_run(raw: RawSource, why_together: Callable[[], str | None]) -> tuple[Sequence[int], int]:
    """Return the order of the inputs, and how many of the first are written together."""
    listed = range(len(raw.inputs))
    if not raw.is_one_file():
        if (reason := why_together()) is None:
            return listed, 0
        raw.remarks.append("a new file will have all the others tokenised again, since " + reason)
    return listed, len(listed)


def _as_the_state_knows(raw: RawSource, known: KnownFiles, marks: list[str]) -> tuple[Sequence[int], int]:
    """Return the order of the inputs, and how many of the first were written together.

    If an old file is gone, they stay as they are listed, and their recipe then shows the change.
    """
    listed, together = range(len(marks)), known.together
    if together is None:  # the state lists no files, but its shards may still be there, and do
        manifest = whole_manifest(raw.folder_in(known.recipe))
        known = known._replace(marks=tuple(manifest.info["inputs"] if manifest else ()))
        marks, together = [each.short_name for each in raw.inputs], len(known.marks or marks)
    order = known.order_of(marks)
    return (order, together) if order else (listed, len(listed) if together else 0)


def _together(raw: RawSource, inputs: list[Input], size: int, known: KnownFiles | None) -> Prepared:
    saved = known.recipe if known else None
    changes, old_folder = list[list[str]](), saved and raw.folder_in(saved)
    for way in ways_to_prepare(raw.options, size, raw.shuffles):
        check = Unchanged(raw, inputs, way, tokenizer := loader_of(way))
        recipe = check.recipe
        if saved and (changed := changed_parts(saved, recipe.short())):
            changes.append(changed)
            continue
        lease = Lease(old_folder, saved) if saved and old_folder else None
        if lease is None or not is_whole(lease.folder):
            lease = Lease(raw.folder_in(recipe.key), recipe.short())
        if not is_whole(lease.folder):
            _write(raw, inputs, way, tokenizer, lease.folder, check)
        opened = _open_folder(raw, lease.folder)
        # An id that counts records in the files' order must never be taken for one that does not.
        start = "shuffled/" if way.shuffle and not raw.options.shuffle else ""
        return Prepared(opened, lease, tuple(start + os.path.basename(each.name) for each in opened.shards))
    kept_in = old_folder if old_folder and is_whole(old_folder) else None
    error = changed_recipe(raw.name, changed := min(changes, key=len), kept_in)
    if changed == ["inputs"] and known and not (known.marks or kept_in or raw.is_one_file()):
        raise StateError(str(error) + _UNLISTED_FILES)
    raise error


def _write(
    raw: RawSource,
    inputs: list[Input],
    options: PrepareConfig,
    tokenizer: Callable[[], Tokenizer | None],
    folder: str,
    check: Unchanged,
) -> None:
    with raw.turn_to_write(folder):
        if is_whole(folder):
            return
        clear_remains(folder)
        check.begin()
        raw.announce()
        with progress_bar("records") as progress, fixed_randomness(options.seed):
            result = write_dataset(
                inputs,
                folder,
                Preparation(options, raw.storage, tokenizer()),
                **dataclasses.asdict(raw.parallelism),
                progress=progress,
                before_publishing=check,
            )
        raw.summarise(result, folder)


def _open_folder(raw: RawSource, folder: str) -> OpenedPath:
    """Open prepared shards, without `data.fields` and `data.split`, which speak of the user's files."""
    (listing,) = Resolver(raw.storage).resolve(folder)
    if not listing.shards:
        raise listing.no_shards_error(raw.storage)
    return WebDatasetFormat(DataConfig(), raw.storage).open(SourceConfig(path=folder), [listing])


def _obstacle_to_lazy(raw: RawSource) -> str | None:
    if raw.options.processor is not None:
        return "has a processor"
    if raw.options.shuffle:
        return "has all its records shuffled as it is prepared"
    return "is a Dataset" if raw.inputs[0].dataset is not None else None


def _lazily(raw: RawSource, known: KnownFiles | None) -> Prepared:
    if obstacle := _obstacle_to_lazy(raw):
        raise ConfigError(f"{raw.name} {obstacle}, so it cannot be read lazily. " + NOT_LAZY)
    files: list[RawFile] = raw.each(functools.partial(RawFile.look_at, storage=raw.storage))
    marks = [raw.mark_of(file.input, file.size) for file in files]
    if known and (order := known.order_of(marks)):
        files, marks = [files[at] for at in order], [marks[at] for at in order]
    # A run that has stopped at a bad record can go on by skipping it, with the shards that it has.
    plain = raw.options.model_copy(update={"lazy": False, "shuffle": False, "on_error": "stop"})
    finder, tokenizer = RecipeFinder(raw.storage), loader_of(plain)
    common = finder.recipe([], plain, tokenizer)
    lease, digests = raw.shared_folder(common, "lazy"), [file.digest for file in files]
    if known:
        old = short_recipe(lease, common._replace(inputs=digest_of(digests[: len(known.marks)])))
        if changed := {"inputs", "tokenizer"}.intersection(changed_parts(known.recipe, old)):
            raise changed_recipe(raw.name, sorted(changed), None)
    recipe = short_recipe(lease, common._replace(inputs=digest_of(digests)))
    lease.recipe = str(KnownFiles(recipe, 0, tuple(marks), is_lazy=True))
    if raw.describe(lease, "lazy"):  # no summary will tell of them
        for line in remark_lines(raw.remarks):
            say(line, stderr=True)
    large = (file for file in files if file.size > _LARGE_UNIT_BYTES and not file.can_be_cut(plain))
    if file := next(large, None):
        warn(
            f"{file.input.name} is tokenised whole when it is first needed. Parquet, JSON lines and lines "
            "of text are read in parts.",
            stacklevel=2,
        )
    options = plain.model_copy(update={"on_error": raw.options.on_error})
    cache = UnitCache(
        lease.folder, options, raw.storage, tokenizer() if tokenizer.cache_info().currsize else None
    )
    settings = digest_of([common.template, common.options, common.shapes])[:12]
    lazy = LazySource(raw.name, files, options, cache, raw.storage, settings, finder.opaque_shapes(plain))
    shards = lazy.stand_ins()
    return Prepared(lazy.as_path(shards), lease, (), tuple(shard.name for shard in shards), lazy)
