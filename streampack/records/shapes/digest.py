"""A digest of what a record says, before any template or tokenizer. Sidecars store it: never change it.

It decides on which side of a hold-out a record falls. So it leaves out what differs between copies of one
record: loss flags, the list of tools, the ids of calls, and the order and nulls of a call's arguments.
"""

import json
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from streampack.formats.samples.tokens import TokenRows
from streampack.records.shapes.content import Answers, Conversation, Document, Message, Tokens

_TEXT, _CHAT, _IDS, _SIDES, _PICTURES = 1, 2, 3, 4, 5  # the seeds
_ID_TYPE = np.dtype("<i4")


def content_digest(content: Document | Conversation | Answers | Tokens) -> int:
    if isinstance(content, Document):
        return _text_digest(content.text, _TEXT)
    if isinstance(content, Conversation):
        return _text_digest("\x1e".join(map(_said, content.messages)), _CHAT)
    if isinstance(content, Answers):
        return sides_digest(content.contents)
    arrays = [sample.ids for sample in content.samples]
    return ids_digest(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))


def sides_digest(sides: Iterable[Document | Conversation]) -> int:
    """Of a prompt with all its answers, in whichever order."""
    return xxh3_64_intdigest(np.array(sorted(map(content_digest, sides)), "<u8").tobytes(), _SIDES)


def with_pictures(digest: int, files: Iterable[bytes]) -> int:
    """Records that ask the same of different pictures are no copies."""
    parts = [digest, *map(xxh3_64_intdigest, files)]
    return digest if len(parts) == 1 else xxh3_64_intdigest(np.array(parts, "<u8").tobytes(), _PICTURES)


def ids_digest(ids: np.ndarray) -> int:
    return xxh3_64_intdigest(np.ascontiguousarray(ids, _ID_TYPE).data, _IDS)


def row_digests(rows: TokenRows) -> list[int]:
    """The `ids_digest` of each row."""
    ids = np.ascontiguousarray(rows.ids, _ID_TYPE).data
    return [xxh3_64_intdigest(ids[start:end], _IDS) for start, end in pairwise(rows.bounds.tolist())]


def _text_digest(text: str, seed: int) -> int:
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed)


def _said(message: Message) -> str:
    said = f"{message['role']}\x1f{message['content']}"
    if reasoning := message.get("reasoning_content"):
        said += f"\x1d{reasoning}"
    for call in message.get("tool_calls", ()):
        function = call["function"]
        said += "\x1c" + json.dumps([function["name"], _canonical(function["arguments"])], sort_keys=True)
    return said


def _canonical(value: Any) -> Any:
    """Arrow adds null keys to objects, and turns whole numbers into floats."""
    if isinstance(value, dict):
        return {name: _canonical(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_canonical, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
