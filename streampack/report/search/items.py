"""An evaluation set as items, each with its texts. Its records may have any columns."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streampack.base.garbage import fewer_collections
from streampack.config.prepare import PrepareConfig
from streampack.errors import InputError, Option, warn
from streampack.formats.samples.media_fields import is_media_name
from streampack.formats.splits import ALL
from streampack.formats.tokens.documents import FileDescription
from streampack.records.record import CELLS, Record, singly
from streampack.records.shapes.messages import CONTENT_KEYS, ROLES
from streampack.records.shapes.recognise import ShapeReader
from streampack.records.shapes.unused_keys import PROMPT, key_kind_of
from streampack.records.shapes.values import snake_name
from streampack.storage.files import Storage
from streampack.write.inputs.files import Input, find_inputs
from streampack.write.inputs.formats import InputReader

MAX_CHARACTERS = 50_000_000
_MAX_DEPTH = 16
_NO_CONTENT = re.compile(r"system(_\w+)?|tools|functions|(\w+_)?(id|url|link|path|licen[cs]e)|__key__|key")
_SUBJECT = re.compile(r"(\w+_)?(context|passage|article|document|story|question|problem)")
_IDS = re.compile(r"(\w+_)?(input_ids|token_ids|tokens|prompt_ids|response_ids|completion_ids)")


class Text(NamedTuple):
    value: str | np.ndarray  # or token ids
    is_prompt: bool
    is_subject: bool  # a passage or a question, which several items may well share


class Item(NamedTuple):
    place: str  # such as "eval.jsonl, line 3"
    texts: list[Text]


class _AnyColumns(ShapeReader):
    """A table's header need name no shape."""

    def is_header(self, cells: Iterable[str]) -> bool:
        names = [snake_name(cell) for cell in cells if cell.strip()]
        return len(names) > 1 or any(key_kind_of(name) or name == "text" for name in names)

    def no_header(self, columns: str) -> str:
        return f"no line is a header; the columns seem to be {columns}. Call a lone column `text`."

    def is_message(self, value: Any) -> bool:
        return isinstance(value, Mapping) and _role_of(value) is not None


def _role_of(value: Mapping[Any, Any]) -> str | None:
    role = value.get("role") or value.get("from")
    return ROLES.get(role.lower()) if isinstance(role, str) and value.keys() & CONTENT_KEYS else None


def texts_in(value: Any, key: str = "", ignored: Sequence[str] = (), depth: int = 0) -> Iterator[Text]:
    """Yield all texts of a record but its system prompts, tools, media and identifiers."""
    if isinstance(value, str) and value[:2] in ("[{", '["', '{"'):  # a table holds lists as JSON
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, str):
        yield Text(value, key_kind_of(key) is PROMPT, bool(_SUBJECT.fullmatch(key)))
    elif depth > _MAX_DEPTH:
        raise InputError(f"it is nested more than {_MAX_DEPTH} deep. Flatten it.")
    elif isinstance(value, Mapping):
        role = _role_of(value)
        for name, inner in value.items() if role not in ("system", "developer") else ():
            name = snake_name(str(name))
            if not (name in ignored or _NO_CONTENT.fullmatch(name) or is_media_name(name)):
                meaning = role or key if name in CONTENT_KEYS else name
                yield from texts_in(inner, meaning, ignored, depth + 1)
    elif isinstance(value, list | tuple | np.ndarray) and np.iterable(value) and len(value):
        if not isinstance(value[0], int | float | np.number):
            for inner in value:
                yield from texts_in(inner, key, ignored, depth + 1)
        elif _IDS.fullmatch(key):
            if not all(isinstance(each, int | np.integer) and 0 <= each < 2**31 for each in value):
                raise InputError(f"its {key!r} holds something other than token ids. Correct it.")
            yield Text(np.array(value, np.int32), False, False)


def read_records(
    source: Input, storage: Storage, options: PrepareConfig, description: FileDescription | None = None
) -> Iterator[tuple[int, Record]]:
    """Yield a file's records with the numbers that the writer gives them."""
    reader = InputReader(storage, options, _AnyColumns(options), [], description)
    for number, record in enumerate(singly(reader.read(source)), 1):
        yield reader.passed_over + number, record


@fewer_collections()
def read_items(
    paths: Sequence[str], storage: Storage, options: PrepareConfig, description: FileDescription
) -> list[Item]:
    items, size, remarks = list[Item](), 0, list[str]()
    ignored = list(map(snake_name, options.ignore))
    for source in find_inputs(paths, storage, storage.cache_dir, remarks, options.split or ALL):
        for number, record in read_records(source, storage, options, description):
            place = f"{source.name}, {record.place}"
            try:
                if record.fault:
                    raise InputError(record.fault)
                items.append(Item(place, list(texts_in(record.value, "", ignored))))
            except InputError as error:
                raise InputError(f"{place}: " + str(error)) from None
            if number == 1 and record.value_types is CELLS and any(map(_is_sentence, record.value)):
                items.insert(-1, Item(f"{source.name}, line 1", list(texts_in(list(record.value)))))
            size += sum(
                len(text.value) * (1 if isinstance(text.value, str) else 4) for text in items[-1].texts
            )
            if size > MAX_CHARACTERS:
                raise InputError(
                    f"{place}: the evaluation set is over the limit of {MAX_CHARACTERS:,} characters. Search "
                    "for it in parts, or choose one split with " + Option("prepare.split") + "."
                )
    if not items:
        raise InputError("The evaluation set has no record.")
    for remark in remarks:
        warn(remark, stacklevel=2)
    return items


def _is_sentence(name: str) -> bool:
    """Then the table has no header, and its first row is an item too."""
    return len(name.split()) > 4
