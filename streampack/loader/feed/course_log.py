"""The files that a run's course points to: its configs, the runs after its changes, and its earlier entries.

Each is named by a digest, so any number of runs can share a folder, and none is ever replaced.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError

from streampack.config.schema import Config
from streampack.errors import ConfigError, StorageError, warn
from streampack.plan.course import Course, names_of
from streampack.plan.saved import SavedRun
from streampack.storage.cache import cache_folder
from streampack.storage.files import Storage
from streampack.storage.urls import absolute, is_local, redact

LOG_FOLDER = "streampack_course"  # in a Trainer's checkpoint
CONFIG_FILE, RUN_FILE, ENTRIES_FILE = "{}.config.json", "{}.run.json", "{}.entries.json"


def default_folder(config: Config) -> str:
    given = config.storage.course_dir
    if given and not is_local(given):
        raise ConfigError(f"storage.course_dir is {redact(given)}. Name a local or a mounted folder.")
    return absolute(given) if given else os.path.join(cache_folder(config.storage.cache_dir), "courses")


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value


def _config_text(config: Config, run: SavedRun) -> str:
    """Return what decides the stream, with no credential, and the number of each source's shards."""
    sections: dict[str, Any] = config.model_dump(
        mode="json",
        include={"data", "packing", "prepare"},
        exclude={"data": {"sources": {"__all__": {"dataset"}}}},
        exclude_unset=True,
        warnings=False,
    )
    for source in sections["data"]["sources"]:
        source["path"] = absolute(source["path"]) if is_local(source["path"]) else source["path"]
    sections["data"]["exclude"] = [
        os.path.abspath(each) if os.path.isfile(each) else each for each in config.data.exclude
    ]
    shards = {name: source.shards[0] for name, source in run.sources.items()}
    return json.dumps({"config": _redacted(sections), "shards": shards}, indent=1)


class CourseLog:
    """Writes to the log in a local folder. Without a file of it, `inspect` lacks some steps, and says so."""

    def __init__(self, config: Config, rank: int) -> None:
        self._rank, self._folder = rank, default_folder(config)
        self._files: dict[str, Path] = {}  # the run's own, each where it was last put

    def _write(self, name: str, text: Callable[[], str]) -> None:
        if not (path := self._files.get(name, Path(self._folder, name))).exists():
            path = Path(self._folder, name)
            Storage().write(str(path), text().encode())
        self._files[name] = path

    def archive(self, name: str, text: str) -> None:
        """Keep entries that leave the state. Every rank has the same, so the first one writes them."""
        try:
            if self._rank == 0:
                self._write(ENTRIES_FILE.format(name), lambda: text)
        except StorageError:
            warn(
                f"Cannot write to {self._folder}, so inspect will not find this run's earlier steps. Set "
                "storage.course_dir to a folder that can be written.",
                stacklevel=2,
            )

    def complete(self, config: Config, course: Course, run: SavedRun) -> None:
        """Write what a state of this run will need once the run has changed."""
        with contextlib.suppress(StorageError, PydanticSerializationError):  # a config may hold any object
            for name, origin in course.origins:
                self._write(RUN_FILE.format(name), partial(origin.model_dump_json, exclude_defaults=True))
            if config.data.sources:
                self._write(CONFIG_FILE.format(names_of(run)[0]), partial(_config_text, config, run))

    def adopt(self, folder: Path) -> None:
        """Take the files in a checkpoint for the run's own."""
        self._files |= {path.name: path for path in folder.glob("*.json")}

    def copy_to(self, folder: Path) -> None:
        """Put the run's files into a checkpoint, so that it needs nothing else."""
        folder.mkdir(exist_ok=True)
        for name, path in self._files.items():
            with contextlib.suppress(FileNotFoundError):  # as in a cache that was cleared
                if not (folder / name).exists():
                    shutil.copyfile(path, folder / name)
                self._files[name] = folder / name
