"""A raw source on its way into the cache, and what all ways of preparing one have in common."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from streampack.base.console import say
from streampack.base.parallel import Parallelism
from streampack.base.waiting import in_threads
from streampack.catalog.known_files import file_mark
from streampack.catalog.lazy_units import LazyUnits
from streampack.catalog.naming import folder_name, root_of
from streampack.catalog.prepared import ABOUT_NAME, Lease, prepared_folder, writing_turn
from streampack.catalog.raw_options import is_shuffled
from streampack.catalog.recipe import Recipe, RecipeFinder, digest_of
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError, StorageError
from streampack.formats.shard import OpenedPath
from streampack.media.kinds import KINDS, nouns
from streampack.records.tokenizers.tokenizer import Tokenizer, tokenizer_of
from streampack.storage.files import Storage
from streampack.storage.urls import absolute, is_local, redact
from streampack.write.inputs.files import Input
from streampack.write.summary import JobResult, summary_lines

_THREADS, _FEW_FILES = 32, 256


class Prepared(NamedTuple):
    opened: OpenedPath
    lease: Lease
    together: tuple[str, ...] = ()  # the labels of the shards that were written together, below the source's
    apart: tuple[str, ...] = ()  # for each later shard, its file's place and its own number there
    lazy: LazyUnits | None = None


@dataclasses.dataclass
class RawSource:
    path: str
    inputs: list[Input]
    options: PrepareConfig
    remarks: list[str]
    storage: Storage
    parallelism: Parallelism
    shuffles: bool  # `data.shuffle`

    @property
    def name(self) -> str:
        return redact(self.path)

    def is_one_file(self) -> bool:
        first = self.inputs[0]
        return first.dataset is not None or absolute(first.url) == absolute(self.path)

    def each(self, look: Callable[[Input], Any]) -> list[Any]:
        is_near = all(is_local(each.url) for each in self.inputs) and len(self.inputs) <= _FEW_FILES
        return list(map(look, self.inputs)) if is_near else in_threads(look, self.inputs, _THREADS)

    def size_of(self, source: Input) -> int:
        if (dataset := source.dataset) is not None:
            return dataset.data.nbytes * len(dataset) // max(len(dataset.data), 1)
        return source.size if source.size is not None else self.storage.stamp(source.url).size or 0

    def mark_of(self, source: Input, size: int) -> str:
        """Return what a state knows a file by. A pattern may match files of one name in several folders."""
        url, root = absolute(source.name), self._root + "/"
        return file_mark(url.removeprefix(root) if url.startswith(root) else source.short_name, size)

    @functools.cached_property
    def _root(self) -> str:
        return root_of(self.path)

    def is_shuffled(self, size: int) -> bool:
        return is_shuffled(self.options, size, self.shuffles)

    def folder_in(self, recipe: str) -> str:
        return prepared_folder(self.storage.cache_dir, recipe.partition("-")[0])

    @contextlib.contextmanager
    def turn_to_write(self, folder: str) -> Iterator[None]:
        with writing_turn(
            folder, lambda: say(f"Waiting for another process to prepare {self.name}.", stderr=True)
        ):
            yield

    def announce(self, what: str = "") -> None:
        say(f"Preparing {what}{self.name}. Later runs will find it in the cache.", stderr=True)

    def summarise(self, result: JobResult, folder: str) -> None:
        for line in summary_lines(dataclasses.replace(result, remarks=self.remarks + result.remarks), folder):
            say(line, stderr=True)

    def shared_folder(self, recipe: Recipe, way: str) -> Lease:
        """Return a lease on the folder that has one within it for each file. Its recipe names no file."""
        return Lease(self.folder_in(recipe._replace(inputs=digest_of([way, folder_name(self.path)])).key))

    def describe(self, lease: Lease, way: str) -> bool:
        """Name the folder for `streampack cache`, and return whether it is new."""
        if is_new := not os.path.exists(path := os.path.join(lease.folder, ABOUT_NAME)):
            with contextlib.suppress(StorageError):
                self.storage.write(path, f"{self.name}, {way}".encode(errors="replace"))
        return is_new


class Unchanged:
    """Takes the recipe of some inputs. Calling it later raises if that has changed in the meantime."""

    def __init__(
        self,
        raw: RawSource,
        inputs: list[Input],
        options: PrepareConfig,
        tokenizer: Callable[[], Tokenizer | None] | None = None,
        by_kind: Sequence[str] = (),
    ) -> None:
        self._name, self._finder = raw.name, RecipeFinder(raw.storage)
        self._arguments = inputs, options, tokenizer, by_kind
        self.recipe = self._finder.recipe(*self._arguments)
        self._stamps: list[Any] = []

    def begin(self) -> None:
        self._stamps = self._finder.stamps()

    def __call__(self) -> None:
        before, after = self.recipe, self._finder.recipe(*self._arguments)
        if self._finder.stamps() != self._stamps or after._replace(shapes=before.shapes) != before:
            raise InputError(
                f"{self._name}, or a {nouns(KINDS)} or the tokenizer, changed while it was being prepared. "
                "Start again."
            )
        if after != before:
            raise ConfigError(
                f"A registered shape gave other records when {self._name} was read again, so no later run "
                "could tell whether the cache holds the right ones. If a file that it reads was edited, "
                "start again. Otherwise make its result depend on the record alone, as with "
                "random.Random(record['id']), or write shards once with `streampack write` and name those."
            )


def loader_of(options: PrepareConfig) -> Any:
    """Return a function that loads the tokenizer when it is first called."""
    return functools.cache(functools.partial(tokenizer_of, options))


def short_recipe(lease: Lease, recipe: Recipe) -> str:
    """Return a recipe as a state keeps it, under the key of the folder that holds its files' shards."""
    return os.path.basename(lease.folder) + recipe.short().removeprefix(recipe.key)
