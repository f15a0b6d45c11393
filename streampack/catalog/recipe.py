"""What a prepared source is made of, as digests. Finding them reads nothing that is known to be unchanged.

A local file is read again only if its size, times or inode have changed. A remote file is known by its URL
together with its ETag or hash, and the signature in a signed URL does not count. If the URL has any other
query, or the server gives only a time, the file is read again when one of those changes. Without a time it is
downloaded at each start. A `Dataset` in memory is read at each start. A tokenizer on the Hub counts as the
files that this machine last downloaded.

A registered shape counts with its constants and helpers, in any module. If it uses more than those, such as a
file, an object or a library, it is run over the source at each start, and known by what it returns. `random`
and `numpy.random` are seeded for it. A shape that still returns something else each time is refused.
"""

import contextlib
import functools
import hashlib
import inspect
import json
import os
from collections.abc import Callable, Sequence
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128

from streampack.base.waiting import in_threads
from streampack.catalog.code_digest import code_digest
from streampack.catalog.shape_output import fixed_randomness, output_digest
from streampack.config.prepare import PROCESSOR_OPTIONS, PrepareConfig
from streampack.errors import InputError, StateError, StorageError
from streampack.formats.names import companion_urls
from streampack.records.shapes.columns import load_custom_shapes
from streampack.records.tokenizers.tokenizer import Tokenizer
from streampack.storage.files import Stamp, Storage
from streampack.storage.stamps import settled_status, unsigned_query
from streampack.storage.urls import absolute, is_local, redact
from streampack.write.inputs.files import Input
from streampack.write.inputs.read_binary import dataset_batches
from streampack.write.media import MediaFiles, media_in

# Raise it whenever the writer makes other shards from the same input. A stored case checks that.
RULES = 4
# The values under which these options give the shards of releases that had other defaults, or none.
RELEASED_OPTIONS: dict[str, Any] = {
    "special_text": "keep",
    "allow_dropping": ("names", "reasoning", "tools"),
    "shuffle": False,
}
_THREADS = 8
_TEMPLATE_OPTIONS = {"chat_template", "template_variables"}
# The parts that refine another one, and are reported as that.
_REFINED = {"details": "inputs", "shapes": "options"}
_PARTS = {
    "inputs": "its files",
    "tokenizer": "the tokenizer",
    "template": "the chat template or its variables",
    "options": "the options under prepare",
    "rules": "this release's way of writing",
}


class Recipe(NamedTuple):
    inputs: str
    tokenizer: str
    template: str
    options: str
    rules: str
    details: str  # the content of the inputs that a URL's query chooses, and of token files' companions
    shapes: str  # all that the registered shapes use, or else all that they return

    @property
    def key(self) -> str:
        return digest_of(list(self))[:24]

    def short(self) -> str:
        """Returns what a saved state keeps: enough to find the shards, and to tell which part has changed."""
        return "-".join([self.key, *(part[:4] for part in self)])


def changed_parts(saved: str, ours: str) -> list[str]:
    """Return the parts that the user has changed between two recipes, each as `short` gives it.

    The writer's rules do not count, and nor does the key: that of a shared folder holds the path's name.
    """
    pairs = zip(Recipe._fields, saved.split("-")[1:], ours.split("-")[1:], strict=False)
    changed = [_REFINED.get(name, name) for name, old, new in pairs if old != new and name != "rules"]
    return list(dict.fromkeys(changed))


def changed_recipe(name: str, parts: Sequence[str], kept_in: str | None) -> StateError:
    """`kept_in` is the folder of the shards that the state was saved with, if the cache still has them."""
    way_out = f"name its old shards, {kept_in}, in data.sources" if kept_in else "start without the state"
    what = " and ".join(_PARTS.get(part, part) for part in parts)
    return StateError(f"For {name}, {what} changed since the state was saved. Undo that, or {way_out}.")


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


class RecipeFinder:
    """A digest is remembered under a stamp that changes whenever its subject does, such as a file's times."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._folder = storage, os.path.join(storage.cache_dir, "digests")
        self._files: set[str] = set()  # the inputs and media files of its recipes
        self._codes: list[str | None] | None = None

    def stamps(self) -> list[Any]:
        """Return what tells whether a recipe's files get written to, even if they end as they began."""

        def stamp(url: str) -> Any:
            look = self._stamp if is_local(url) else self._storage.stamp
            return self._storage.if_present(url, lambda: look(url))

        return in_threads(stamp, sorted(self._files), _THREADS)

    def recipe(
        self,
        inputs: Sequence[Input],
        config: PrepareConfig,
        load: Callable[[], Tokenizer | None] | None,
        by_kind: Sequence[str] = (),
    ) -> Recipe:
        """Without `load`, the tokenizer and the template are left out, except for `digests_by_kind`."""
        options = config.model_dump(
            exclude={
                "tokenizer",
                "processor",
                "picture_root",
                "split",
                "shapes",
                *_TEMPLATE_OPTIONS,
                *RELEASED_OPTIONS,
            },
            exclude_defaults=True,
        )
        options |= {key: value for key, value in config if RELEASED_OPTIONS.get(key, value) != value}
        shapes = [
            (shape.name, shape.columns, shape.optional, _source_of(shape.adapt))
            for shape in load_custom_shapes(config)
        ]
        tokenizer = template = ""
        if load:
            tokenizer, template, *by_kind = self._tokenizer(config, load).split()
        contents, settings = self._inputs(inputs), digest_of([options, shapes])
        details = digest_of([self._details(each) for each in inputs if each.dataset is None])
        with fixed_randomness(config.seed) if self.opaque_shapes(config) else contextlib.nullcontext():
            shaping = self._shaping(inputs, config, [settings, details])
        if config.processor is not None:
            with fixed_randomness(config.seed):
                named = [self._named_files(each, config, [settings, details, shaping]) for each in inputs]
            contents = digest_of([contents, [files for files, _ in named]])
            held = {plural for _, kinds in named for plural in kinds}
            if used := [each for each in by_kind if each.partition("=")[0] in held]:
                tokenizer = digest_of([tokenizer, used])
        return Recipe(contents, tokenizer, template, settings, digest_of(RULES), details, shaping)

    def digests_by_kind(self, config: PrepareConfig, load: Callable[[], Tokenizer | None]) -> list[str]:
        """Return the digests of the processor's settings that count only for inputs with such media."""
        return [] if config.processor is None else self._tokenizer(config, load).split()[2:]

    def _details(self, source: Input) -> list[str | None]:
        companions = list(companion_urls(source.url).values()) if source.may_be_token_file else []
        companions = [source.described.index_url] if source.described else companions
        queried = [source.url] if unsigned_query(source.url) else []
        return [self._content_if_present(url) for url in (*queried, *companions)]

    def _shaping(self, inputs: Sequence[Input], config: PrepareConfig, settings: list[str]) -> str:
        """Return a digest of the shapes' code if that decides their output, and else one of the output."""
        if None not in (codes := self._codes_of_shapes(config)):
            return digest_of(codes)
        outputs = []
        for source in inputs:
            stamp = ["has no shape", self._content(source), sorted(source.excluded_keys), settings, RULES]
            output = None if self._recall(stamp) else output_digest(source, config, self._storage)
            if output is None:
                self._remembered(stamp, lambda: "true")
            outputs.append(output)
        return digest_of(outputs)

    def opaque_shapes(self, config: PrepareConfig) -> list[str]:
        """Return the names of the registered shapes whose code does not tell what they return."""
        pairs = zip(load_custom_shapes(config), self._codes_of_shapes(config), strict=False)
        return [shape.name for shape, code in pairs if code is None]

    def _codes_of_shapes(self, config: PrepareConfig) -> list[str | None]:
        """They are taken once, before the shapes have run, since a shape may count in a global."""
        if self._codes is None:
            self._codes = [code_digest(shape.adapt) for shape in load_custom_shapes(config)]
        return self._codes

    def _named_files(
        self, source: Input, config: PrepareConfig, settings: list[str]
    ) -> tuple[str, list[str]]:
        """Returns a digest of the files that an input names, and its kinds. Web files go by address."""
        stamp = ["kinds", self._content(source), sorted(source.excluded_keys), settings, RULES]
        named = self._remembered(stamp, lambda: json.dumps(media_in(source, config, self._storage)))
        addresses, kinds = json.loads(named)
        files, places = MediaFiles(config, self._storage, source), list[str | None]()
        for address in addresses:
            try:
                places.append(files.locate(address))
            except InputError:
                places.append(None)
        local = [place if place and is_local(place) else None for place in places]
        remote = [place for place in places if place and not is_local(place)]
        self._files.update(filter(None, local))
        return digest_of(
            [
                self._remembered(
                    [place and _local_stamp(place) for place in local],
                    lambda: digest_of(in_threads(lambda place: place and self._read(place), local, _THREADS)),
                ),
                in_threads(self._content_if_present, remote, _THREADS),
            ]
        ), kinds

    def _content_if_present(self, url: str) -> str | None:
        """A query may choose the file, and two files may have one ETag, so such a file is downloaded."""
        if unsigned_query(url):
            return self._storage.if_present(url, lambda: self._downloaded(url, self._storage.stamp(url)))
        return self._storage.if_present(url, lambda: self._content(Input(url)))

    def _inputs(self, inputs: Sequence[Input]) -> str:
        contents = in_threads(self._content, inputs, _THREADS)
        return digest_of(
            [
                (each.short_name, sorted(each.excluded_keys), content)
                for each, content in zip(inputs, contents, strict=True)
            ]
        )

    def _recall(self, stamp: Any) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            if known := json.loads(Path(self._folder, digest_of(stamp)).read_bytes()):
                return str(known)
        return None

    def _remembered(self, stamp: Any, compute: Callable[[], str]) -> str:
        if (value := self._recall(stamp)) is None:
            value = compute()
            with contextlib.suppress(StorageError):  # a read-only cache only costs time
                self._storage.write(os.path.join(self._folder, digest_of(stamp)), json.dumps(value).encode())
        return value

    def _stamp(self, path: str) -> list[Any]:
        return self._storage.attempt("read", path, lambda: _local_stamp(absolute(path)))

    def _content(self, source: Input) -> str:
        if (dataset := source.dataset) is not None:
            stamp = _dataset_stamp(dataset)
            compute = functools.partial(_dataset_digest, dataset)
            return compute() if stamp is None else self._remembered(stamp, compute)
        self._files.add(url := source.url)
        if is_local(url):
            return self._remembered(self._stamp(url), lambda: self._read(absolute(url)))
        remote = self._storage.stamp(url)
        if remote.has_version:
            return digest_of([redact(url), remote.text])  # without the query, since a signature changes
        return self._downloaded(url, remote)

    def _downloaded(self, url: str, stamp: Stamp) -> str:
        if stamp.modified is None and not stamp.has_version:
            return self._read(url)
        return self._remembered([redact(url), unsigned_query(url), stamp.text], lambda: self._read(url))

    def _read(self, url: str) -> str:
        digest = xxh3_128()
        with self._storage.open(url) as stream:
            while block := self._storage.attempt("read", url, lambda: stream.read(4 << 20)):
                digest.update(block)
        return digest.hexdigest()

    def _tokenizer(self, config: PrepareConfig, load: Callable[[], Tokenizer | None]) -> str:
        """Returns the digests of the tokenizer and the template. It loads neither while no file changes.

        One follows for each further kind of media, which counts only for inputs that hold it.
        """

        def compute() -> str:
            if (tokenizer := load()) is None:
                return "none none" if config.processor is None else f"{digest_of(config.processor)} none"
            info = tokenizer.info
            processor = [tokenizer.processor.without_others().model_dump()] if tokenizer.processor else []
            identity = digest_of([info.name, info.fingerprint, info.pad_token_id, *processor])
            others = tokenizer.processor.others.items() if tokenizer.processor else ()
            by_kind = [f"{plural}={digest_of(each.model_dump())}" for plural, each in others]
            return " ".join([identity, digest_of(tokenizer.rules), *by_kind])

        name = config.tokenizer if config.processor is None else config.processor
        name = os.fspath(name) if isinstance(name, os.PathLike) else name
        folder = _tokenizer_folder(name) if isinstance(name, str) and name != "bytes" else None
        if folder is None:
            return compute()
        files = [
            path for pattern in ("*", "*/*.jinja") for path in sorted(folder.glob(pattern)) if path.is_file()
        ]
        if config.chat_template is not None and os.path.isfile(config.chat_template):
            files.append(Path(config.chat_template))
        options = config.model_dump(include={"special_text", "allow_dropping", *_TEMPLATE_OPTIONS})
        if config.processor is not None:
            options |= config.model_dump(
                include={name for name in PROCESSOR_OPTIONS if name.endswith("_settings")}
            )
        versions = [
            metadata.version(library) for library in ("transformers", "tokenizers") if _is_installed(library)
        ]
        return self._remembered([name, list(map(_local_stamp, files)), options, versions, RULES], compute)


def _local_stamp(path: str | Path) -> list[Any]:
    status = settled_status(path)
    return [os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _is_installed(library: str) -> bool:
    return next(iter(metadata.distributions(name=library)), None) is not None


def _tokenizer_folder(name: str) -> Path | None:
    """The user's folder, or that of the revision which the Hub's client last downloaded."""
    if os.path.isdir(name):
        return Path(name)
    with contextlib.suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(file := try_to_load_from_cache(name, "tokenizer_config.json"), str):
            return Path(file).parent
    return None


def _dataset_stamp(dataset: Any) -> list[Any] | None:
    """Return None for a Dataset with rows in memory. Its fingerprint only names the steps that made it."""
    blocks = getattr(dataset.data, "blocks", [[dataset.data]])  # a concatenation has rows of blocks
    if not all(hasattr(block, "path") for row in blocks for block in row):
        return None
    try:
        files = [_local_stamp(each["filename"]) for each in dataset.cache_files]
    except FileNotFoundError:  # it lives on in its mapping
        return None
    # The chosen rows may be in memory too. The first rows show a file that was replaced after it was mapped.
    digest = xxh3_128()
    indices = [] if dataset._indices is None else dataset._indices.table.to_batches()
    for batch in (*indices, *islice(dataset_batches(dataset), 1)):
        digest.update(batch.serialize())
    return [dataset._fingerprint, files, digest.hexdigest()]


def _dataset_digest(dataset: Any) -> str:
    digest = xxh3_128(str(dataset.features).encode())
    for batch in dataset_batches(dataset):
        digest.update(batch.serialize())
    return digest.hexdigest()


def _source_of(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        code = getattr(function, "__code__", None)
        return (
            repr((code.co_code, code.co_names, [each for each in code.co_consts if not inspect.iscode(each)]))
            if code
            else type(function).__name__
        )
