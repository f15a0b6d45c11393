"""A file that lists entries of `data.exclude`: one a line, or as a JSON list."""

import json
import re
from collections.abc import Iterator

from streampack.base.text import EncodingError, decode_text
from streampack.errors import ConfigError, ShardError
from streampack.storage.compression import UnpackedStream
from streampack.storage.files import Storage
from streampack.storage.urls import redact

_FIX = "Save it as UTF-8 text with one entry a line"
_JSON_LIST = re.compile(r'\s*(\[\s*(["\]\[{]|[0-9]+\s*[,\]])|\{\s*")')


def read_entry_list(url: str, storage: Storage) -> Iterator[tuple[str, str, int]]:
    """Yields each entry, with "line" or "item" and its number. Blank lines and `# comments` are no entries."""
    name = f"{redact(url)}, which data.exclude names,"
    text = _read_text(url, storage, name)
    if _JSON_LIST.match(text):
        yield from _json_entries(text, name)
        return
    for number, line in enumerate(text.split("\n"), 1):
        entry = line.strip().lstrip("\ufeff")  # files that were joined have a mark each
        if entry[:1] in "\"'" and len(entry) > 2 and entry[0] == entry[-1]:
            entry = entry[1:-1]
        if entry[:2].rstrip() not in ("", "#"):
            yield entry, "line", number


def _read_text(url: str, storage: Storage, name: str) -> str:
    with storage.open(url) as stored:
        try:
            text = decode_text(UnpackedStream(stored, name).readall())
        except ShardError as error:
            raise ConfigError(str(error)) from None
        except EncodingError as error:
            raise ConfigError(f"{name} is not text ({error}). {_FIX}.") from None
    if "\0" in text:
        raise ConfigError(f"{name} is not text: it holds zero bytes. {_FIX}.")
    return text


def _json_entries(text: str, name: str) -> Iterator[tuple[str, str, int]]:
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{name} is not a JSON list ({error}). Mend it, or give one entry a line."
        ) from None
    if not isinstance(items, list):
        raise ConfigError(f"{name} holds a JSON object. Give a list, or one entry a line.")
    for number, item in enumerate(items, 1):
        if type(item) not in (str, int):
            shown = redact(json.dumps(item))[:60]
            raise ConfigError(f"{name} has {shown} as item {number}. Each must be a shard, a key or an id.")
        yield str(item), "item", number
