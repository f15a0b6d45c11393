"""Raw files as a source. They become shards in the cache: all together, each alone, or as they are read."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from streampack.base.console import progress_bar, say
from streampack.catalog.by_file import prepare_apart
from streampack.catalog.known_files import KnownFiles, mark_of
from streampack.catalog.lazy import LazySource
from streampack.catalog.prepared import (
    Lease,
    clear_remains,
    is_whole,
    whole_manifest,
)
from streampack.catalog.raw_options import ways_to_prepare
from streampack.catalog.raw_source import (
    FEW_FILES,
    Prepared,
    RawSource,
    Unchanged,
    changed_by_the_user,
    loader_of,
    short_recipe,
)
from streampack.catalog.recipe import RecipeFinder, changed_recipe, digest_of
from streampack.catalog.shape_output import fixed_randomness
from streampack.catalog.unit_cache import UnitCache
from streampack.catalog.units import NOT_LAZY, RawFile
from streampack.config.prepare import PrepareConfig, check_processor_options
from streampack.config.schema import DataConfig, SourceConfig
from streampack.errors import ConfigError, Option, warn
from streampack.formats.resolve import Resolver
from streampack.formats.shard import OpenedPath
from streampack.formats.tar.source import WebDatasetFormat
from streampack.records.tokenizers.tokenizer import Tokenizer
from streampack.write.build import Preparation
from streampack.write.inputs.files import Input
from streampack.write.job import write_dataset
from streampack.write.summary import remark_lines

# Many files that are smaller than this are written together: a shard for each costs as much as its tokens.
_SMALL_FILE_BYTES = 64 << 10
_LARGE_UNIT_BYTES = 256 << 20
_LONG_SECONDS = 60.0


def prepare_source(raw: RawSource, saved: str | None, must_be_together: Callable[[], bool]) -> Prepared:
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
        marks = list(map(mark_of, raw.inputs, sizes))
        order, count = _order_and_together(raw, known, sizes, marks, must_be_together)
        raw.inputs, sizes = [raw.inputs[at] for at in order], [sizes[at] for at in order]
        if count:
            prepared = _together(raw, raw.inputs[:count], sum(sizes[:count]), known and known.recipe)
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


def _order_and_together(
    raw: RawSource,
    known: KnownFiles | None,
    sizes: list[int],
    marks: list[str],
    must_be_together: Callable[[], bool],
) -> tuple[Sequence[int], int]:
    """Return the order of the inputs, and how many of the first are written together."""
    listed = range(len(sizes))
    if known is None:
        are_small = len(sizes) > FEW_FILES and sum(sizes) < len(sizes) * _SMALL_FILE_BYTES
        # Compressed shards are read in their order, so only shuffling all records mixes the files.
        mixes = (raw.options.shuffle or raw.options.compress) and raw.is_shuffled(sum(sizes))
        is_together = raw.is_one_file() or are_small or mixes or must_be_together()
        return listed, len(sizes) if is_together else 0
    if known.marks or known.together == 0:
        if (order := known.order_of(marks)) is not None:
            return order, known.together or 0
        return listed, len(sizes) if known.together else 0  # which finds that the files have changed
    # The state lists no files, but its shards may still be there, and do.
    manifest = whole_manifest(raw.folder_in(known.recipe))
    names = tuple(manifest.info["inputs"] if manifest else ())
    order = known._replace(marks=names).order_of([each.short_name for each in raw.inputs])
    return (order, len(names)) if names and order else (listed, min(known.together or len(sizes), len(sizes)))


def _together(raw: RawSource, inputs: list[Input], size: int, saved: str | None) -> Prepared:
    changes, old_folder = list[list[str]](), saved and raw.folder_in(saved)
    for way in ways_to_prepare(raw.options, size, raw.shuffles):
        check = Unchanged(raw, inputs, way, tokenizer := loader_of(way))
        recipe = check.recipe
        if saved and (changed := changed_by_the_user(saved, recipe.short())):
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
    raise changed_recipe(raw.name, min(changes, key=len), kept_in)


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
    """`data.fields` and `data.split` speak of the user's files."""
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
    marks = [mark_of(file.input, file.size) for file in files]
    if known and (order := known.order_of(marks)):
        files, marks = [files[at] for at in order], [marks[at] for at in order]
    # A run that has stopped at a bad record can go on by skipping it, with the shards that it has.
    plain = raw.options.model_copy(update={"lazy": False, "shuffle": False, "on_error": "stop"})
    finder, tokenizer = RecipeFinder(raw.storage), loader_of(plain)
    common = finder.recipe([], plain, tokenizer)
    lease, digests = raw.shared_folder(common, "lazy"), [file.digest for file in files]
    if known:
        old = short_recipe(lease, common._replace(inputs=digest_of(digests[: len(known.marks) or None])))
        if changed := {"inputs", "tokenizer"}.intersection(changed_by_the_user(known.recipe, old)):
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
