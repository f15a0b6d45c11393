"""What a prepared source is made of, as digests. Finding them reads nothing that is unchanged."""

import contextlib
import hashlib
import inspect
import json
import os
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128

from streampack.base.waiting import in_threads
from streampack.config.prepare import PrepareConfig
from streampack.errors import InputError, StorageError
from streampack.records.shapes.columns import load_custom_shapes
from streampack.records.tokenizers.tokenizer import Tokenizer
from streampack.storage.files import MissingFileError, Storage
from streampack.storage.urls import absolute, is_local, redact
from streampack.write.inputs.files import Input
from streampack.write.inputs.read_binary import dataset_batches
from streampack.write.media import MediaFiles, addresses_in

# Raise it whenever the writer makes other shards from the same input. A stored case checks that.
RULES = 3
_THREADS = 8
_TEMPLATE_OPTIONS = {"chat_template", "template_variables"}


class Recipe(NamedTuple):
    inputs: str
    tokenizer: str
    template: str
    options: str
    rules: str

    @property
    def key(self) -> str:
        return _digest(list(self))[:24]

    def short(self) -> str:
        """Returns what a saved state keeps: enough to find the shards, and to tell which part has changed."""
        return "-".join([self.key, *(part[:4] for part in self)])


def changed_parts(saved: str, ours: str) -> list[str]:
    """The parts in which two recipes differ, each as `short` gives it."""
    pairs = zip(Recipe._fields, saved.split("-")[1:], ours.split("-")[1:], strict=False)
    return [name for name, old, new in pairs if old != new]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


class RecipeFinder:
    """A digest is remembered under a stamp that changes whenever its subject does, such as a file's times."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._folder = storage, os.path.join(storage.cache_dir, "digests")

    def recipe(
        self, inputs: Sequence[Input], config: PrepareConfig, load: Callable[[], Tokenizer | None]
    ) -> Recipe:
        options = config.model_dump(
            exclude={"tokenizer", "processor", "picture_root", "split", "shapes", *_TEMPLATE_OPTIONS},
            exclude_defaults=True,
        )
        shapes = [
            (shape.name, shape.columns, shape.optional, _source_of(shape.adapt))
            for shape in load_custom_shapes(config)
        ]
        tokenizer, template = self._tokenizer(config, load).split()
        contents, settings = self._inputs(inputs), _digest([options, shapes])
        if config.processor is not None:
            contents = _digest([contents, [self._named_files(each, config, settings) for each in inputs]])
        return Recipe(contents, tokenizer, template, settings, _digest(RULES))

    def _named_files(self, source: Input, config: PrepareConfig, settings: str) -> str:
        """Returns a digest of the files that an input's records name. Those on the web go by address."""
        stamp = ["media", self._content(source), sorted(source.excluded_keys), settings, RULES]
        named = self._remembered(stamp, lambda: json.dumps(addresses_in(source, config, self._storage)))
        files, places = MediaFiles(config, self._storage, source), list[str | None]()
        for address in json.loads(named):
            try:
                places.append(files.locate(address))
            except InputError:
                places.append(None)
        local = [place if place and is_local(place) else None for place in places]
        remote = [place for place in places if place and not is_local(place)]
        return _digest(
            [
                self._remembered(
                    [place and _local_stamp(place) for place in local],
                    lambda: _digest(in_threads(lambda place: place and self._read(place), local, _THREADS)),
                ),
                in_threads(self._remote_file, remote, _THREADS),
            ]
        )

    def _remote_file(self, url: str) -> str | None:
        with contextlib.suppress(MissingFileError):
            return self._content(Input(url))
        return None

    def _inputs(self, inputs: Sequence[Input]) -> str:
        contents = in_threads(self._content, inputs, _THREADS)
        return _digest(
            [
                (each.short_name, sorted(each.excluded_keys), content)
                for each, content in zip(inputs, contents, strict=True)
            ]
        )

    def _remembered(self, stamp: Any, compute: Callable[[], str]) -> str:
        path = os.path.join(self._folder, _digest(stamp))
        with contextlib.suppress(OSError, ValueError):
            if known := json.loads(Path(path).read_bytes()):
                return str(known)
        value = compute()
        with contextlib.suppress(StorageError):  # a read-only cache only costs time
            self._storage.write(path, json.dumps(value).encode())
        return value

    def _content(self, source: Input) -> str:
        if (dataset := source.dataset) is not None:
            files = [_local_stamp(each["filename"]) for each in dataset.cache_files]
            return self._remembered([dataset._fingerprint, files], lambda: _dataset_digest(dataset))
        if is_local(source.url):
            path = absolute(source.url)
            return self._remembered(
                self._storage.attempt("read", path, lambda: _local_stamp(path)), lambda: self._read(path)
            )
        stamp = self._storage.stamp(source.url)
        version = [redact(source.url), stamp.text]  # without the query, since a signature changes
        if stamp.has_version:
            return _digest(version)
        if stamp.modified is not None:
            return self._remembered(version, lambda: self._read(source.url))
        return self._read(source.url)

    def _read(self, url: str) -> str:
        digest = xxh3_128()
        with self._storage.open(url) as stream:
            while block := self._storage.attempt("read", url, lambda: stream.read(4 << 20)):
                digest.update(block)
        return digest.hexdigest()

    def _tokenizer(self, config: PrepareConfig, load: Callable[[], Tokenizer | None]) -> str:
        """Returns the digests of the tokenizer and the template. It loads neither while no file changes."""

        def compute() -> str:
            if (tokenizer := load()) is None:
                return "none none" if config.processor is None else f"{_digest(config.processor)} none"
            info = tokenizer.info
            processor = [tokenizer.processor.model_dump()] if tokenizer.processor else []
            identity = _digest([info.name, info.fingerprint, info.pad_token_id, *processor])
            return f"{identity} {_digest(tokenizer.rules)}"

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
        options = config.model_dump(include={"special_text", *_TEMPLATE_OPTIONS})
        if config.processor is not None:
            options["picture_settings"] = config.picture_settings
        versions = [
            metadata.version(library) for library in ("transformers", "tokenizers") if _is_installed(library)
        ]
        return self._remembered([name, list(map(_local_stamp, files)), options, versions, RULES], compute)


def _local_stamp(path: str | Path) -> list[Any]:
    """It waits until the file's clock has moved on, since a write in the same tick would not show."""
    status = os.stat(path)
    tick = 2.0 if status.st_ctime_ns % 10**9 == 0 else 0.02
    if 0 < (left := status.st_ctime + tick - time.time()) <= tick:
        time.sleep(left)
        status = os.stat(path)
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
            else repr(function)
        )
