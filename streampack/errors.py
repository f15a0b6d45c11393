"""Every error that Streampack raises on purpose, and help for wording them."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class StreampackError(Exception):
    """The root of all Streampack errors. Each takes one message, so it crosses processes whole."""


class ConfigError(StreampackError, ValueError):
    """A setting or an argument is wrong."""


class PackingError(StreampackError, ValueError):
    """Lengths cannot be packed or partitioned as asked, or a packer returned wrong bins."""


class InputError(StreampackError, ValueError):
    """A user's file, record or sample cannot be used."""


class ShardError(StreampackError):
    """A shard, an index or a manifest is damaged, stale or missing."""


class StorageError(StreampackError):
    """Storage cannot be reached, read or written."""


class StateError(StreampackError, ValueError):
    """A saved state does not fit this loader."""


class WorkerError(StreampackError):
    """A worker process or a data worker failed for good."""


class MissingExtraError(StreampackError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which cannot be imported ({error}). Install Streampack's '{extra}' extra: "
            f"pip install '.[{extra}]' in its checkout, or pip install 'FILE.whl[{extra}]' for a wheel."
        ) from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest choice; empty if none is near."""
    near = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""
