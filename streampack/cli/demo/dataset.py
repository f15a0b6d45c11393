"""The demo's dataset: the standard library's docstrings as questions and answers."""

import ast
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from streampack.errors import InputError
from streampack.formats.manifest import Manifest
from streampack.formats.tar.folder import Folder, open_index
from streampack.storage.files import Storage
from streampack.storage.urls import absolute, redact
from streampack.write.writer import ShardWriter

WIDTH = 1024  # no conversation is longer
_SHORTEST_ANSWER = 60
_CONTROL_TOKENS = 4  # a role and an end for each of the two turns
_SHARD_SAMPLES = 256
_KEY_PREFIX = "demo-"


def _docstrings(node: Any, name: str) -> Iterator[tuple[str, str]]:
    if text := ast.get_docstring(node):
        yield name, text
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _docstrings(child, f"{name}.{child.name}")


def conversations(library: Path) -> Iterator[dict[str, Any]]:
    """One for each docstring of a fitting length in the folder's modules, which are parsed but not run."""
    count = 0
    for path in sorted(library.glob("[a-z]*.py")):
        try:
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError):
            continue
        for name, answer in _docstrings(module, path.stem):
            question = f"What is {name} for?"
            size = len((question + answer).encode(errors="replace")) + _CONTROL_TOKENS
            if len(answer) >= _SHORTEST_ANSWER and size <= WIDTH:
                count += 1
                yield {
                    "__key__": f"{_KEY_PREFIX}{count:05d}",
                    "messages": [
                        {"role": "user", "content": question},
                        {"role": "assistant", "content": answer.encode(errors="replace").decode()},
                    ],
                }
    if not count:
        raise InputError(
            f"The demo reads docstrings from the Python sources in {library}, but found none. "
            "Run it with a Python that has its standard library as .py files."
        )


def _refuse_other_data(url: str) -> None:
    folder = Folder(absolute(url), Storage(), {})
    if folder.manifest_beside is None or folder.manifest is None:
        return
    for entry in folder.manifest.shards:
        shard = folder.listed(entry.name)
        assert shard is not None
        with open_index(shard, folder.storage) as index:
            if not index.keys()[1].tobytes().startswith(_KEY_PREFIX.encode()):
                raise InputError(
                    f"{redact(url)} holds a dataset that the demo did not write. Give --out another folder."
                )


def write_demo_dataset(url: str) -> Manifest:
    """Write the shards, in place of an earlier demo's but of no other dataset."""
    _refuse_other_data(url)
    with ShardWriter(url, "bytes", max_shard_samples=_SHARD_SAMPLES, overwrite=True) as writer:
        writer.write_all(conversations(Path(sysconfig.get_path("stdlib"))))
        return writer.close()
