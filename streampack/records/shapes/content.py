"""What a record holds once its shape is known (a document, a conversation or token ids), and its digest.

The digest is of what a record says, before any template or tokenizer. Sidecars store it: never change it.
It decides on which side of a hold-out a record falls. So it leaves out what differs between copies of one
record: loss flags, the list of tools, the ids of calls, and the order and nulls of a call's arguments.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streampack.formats.columns import Scalar
from streampack.formats.samples.record import Sample
from streampack.formats.samples.tokens import TokenRows
from streampack.media.kind import Header, MediaKind
from streampack.media.kinds import KINDS

Message = dict[str, Any]
Pieces = list[tuple[str, bool]]  # stretches of a text, and whether each is trained
TOKEN_SHAPE = "token ids"
MARKS = "".join(kind.mark for kind in KINDS)  # the places of media in a text
_IN_PLACE_SIZE = 1 << 18
ANY_MARK = re.compile(f"([{MARKS}])")


class GivenMedia(NamedTuple):
    kind: MediaKind
    name: str  # for messages
    data: bytes
    address: str | None = None  # the path or URL from which `data` is still to be read
    header: Header | None = None  # once it has been measured
    path: str | None = None  # in place of `data`, the local file of a kind that is read in place
    options: dict[str, Any] | None = None  # such as a range of time
    members: tuple["GivenMedia", ...] = ()  # in place of `data`, such as a list of frames

    def size(self) -> int:
        """Return its bytes. Little of a file that is read in place ends up in its sample."""
        return _IN_PLACE_SIZE if self.path else len(self.data) + sum(each.size() for each in self.members)


@dataclass
class Document:
    """Plain text. Without `pieces`, all of it is trained."""

    text: str
    pieces: Pieces | None = None


@dataclass
class Conversation:
    """Messages in the OpenAI form, with text content and with call arguments as objects."""

    messages: list[Message]
    trained: list[bool]  # one for each message; true only for assistant turns
    tools: list[dict[str, Any]] = field(default_factory=list)
    train_prompts: bool = False
    plain: Pieces | None = None  # the text to use if there is no template, where that makes sense
    # By message, where only some of its content is trained, or where it is excepted from `train_prompts`.
    pieces: dict[int, Pieces] = field(default_factory=dict)
    variables: dict[str, Any] = field(default_factory=dict)  # the record's own, for the template
    # By message, its content with the line breaks beside its media, for a template that sets none itself.
    with_breaks: dict[int, str] = field(default_factory=dict)
    # By message, the parts that its content came in, for a template that trims them or sets them apart.
    parts: dict[int, list[str]] = field(default_factory=dict)
    reasoning_column: str | None = None  # the record's column that an answer's reasoning came from
    is_prompt: bool = False  # it ends in the opening of an answer that is still to be sampled
    weights: dict[int, float] = field(default_factory=dict)  # by message, where its losses' factor is not 1

    @property
    def trained_weights(self) -> dict[int, float]:
        trained = enumerate(self.trained) if self.weights else ()
        return {index: self.weights[index] for index, flag in trained if flag and index in self.weights}

    def each_turn(self) -> Iterator["Conversation"]:
        """Yield, for each trained turn, the conversation as it stood when that turn was given."""
        ends = [index + 1 for index, trained in enumerate(self.trained) if trained]
        for end in ends:
            yield replace(
                self,
                messages=self.messages[:end],
                trained=[False] * (end - 1) + [True],
                plain=self.plain if len(ends) == 1 else None,
                pieces={end - 1: self.pieces[end - 1]} if end - 1 in self.pieces else {},
            )


@dataclass
class Answers:
    """A group: one prompt with each of its answers. Or pairs, end to end, each with its chosen side first."""

    contents: list[Document | Conversation]
    values: list[dict[str, Any]]  # each one's own fields, such as its reward
    is_pair: bool


@dataclass
class Tokens:
    """The samples of a record that was token ids already."""

    samples: list[Sample]


@dataclass(slots=True)
class Example:
    """One record on its way to becoming a sample. `notes` gathers what the summary must tell of it."""

    shape: str
    content: Document | Conversation | Answers | Tokens
    extras: dict[str, Any] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)
    unused: dict[str, str] = field(default_factory=dict)  # keys, each with an example the first time
    digest: int = 0  # of its content
    scalars: tuple[Scalar, ...] = ()  # its values in the `index_columns`
    media: tuple[GivenMedia, ...] = ()  # one for each mark in the content; each kind's are in their order

    def size(self) -> int:
        """Return roughly its characters. The same content has the same size, whichever file it came from."""
        size = _content_size(self.content)
        if self.media:
            size += sum(item.size() for item in self.media)
        return size + _size(self.extras) if self.extras else size

    def media_of(self, kind: MediaKind) -> list[GivenMedia]:
        return [item for item in self.media if item.kind == kind]


def count_marks(content: Document | Conversation, kind: MediaKind) -> int:
    texts = (
        [content.text] if isinstance(content, Document) else [each["content"] for each in content.messages]
    )
    return sum(text.count(kind.mark) for text in texts)


def _content_size(content: Document | Conversation | Answers | Tokens) -> int:
    if isinstance(content, Conversation):
        return _size(content.messages) + _size(content.tools)
    if isinstance(content, Document):
        return len(content.text)
    if isinstance(content, Answers):
        return sum(map(_content_size, content.contents))
    return sum(map(_token_size, content.samples))


def _token_size(sample: Sample) -> int:
    arrays = [sample.ids, sample.mask, *(sample.fields[name] for name in sample.per_token)]
    files = sum(len(value) for value in sample.fields.values() if isinstance(value, bytes))
    return files + sum(4 * values.size for values in arrays if values is not None)


def _size(value: Any) -> int:
    if not isinstance(value, (dict, list)):
        return len(value) if isinstance(value, (str, bytes)) else 4
    size = 0
    for item in value.values() if isinstance(value, dict) else value:
        size += len(item) if type(item) is str else _size(item)
    return size


_TEXT, _CHAT, _IDS, _SIDES, _MEDIA = 1, 2, 3, 4, 5  # the seeds
_ID_TYPE = np.dtype("<i4")


def content_digest(content: Document | Conversation | Answers | Tokens) -> int:
    if isinstance(content, Document):
        return _text_digest(content.text, _TEXT)
    if isinstance(content, Conversation):
        return _text_digest("\x1e".join(map(_message_text, content.messages)), _CHAT)
    if isinstance(content, Answers):
        return sides_digest(content.contents)
    arrays = [sample.ids for sample in content.samples]
    return ids_digest(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))


def sides_digest(sides: Iterable[Document | Conversation]) -> int:
    """Return the digest of a prompt with all its answers, in whichever order."""
    return xxh3_64_intdigest(np.array(sorted(map(content_digest, sides)), "<u8").tobytes(), _SIDES)


def with_media(digest: int, files: Iterable[bytes]) -> int:
    """Records that ask the same of different media are no copies."""
    parts = [digest, *map(xxh3_64_intdigest, files)]
    return digest if len(parts) == 1 else xxh3_64_intdigest(np.array(parts, "<u8").tobytes(), _MEDIA)


def ids_digest(ids: np.ndarray) -> int:
    return xxh3_64_intdigest(np.ascontiguousarray(ids, _ID_TYPE).data, _IDS)


def row_digests(rows: TokenRows) -> list[int]:
    """Return the `ids_digest` of each row."""
    ids = np.ascontiguousarray(rows.ids, _ID_TYPE).data
    return [xxh3_64_intdigest(ids[start:end], _IDS) for start, end in pairwise(rows.bounds.tolist())]


def _text_digest(text: str, seed: int) -> int:
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed)


def _message_text(message: Message) -> str:
    text = f"{message['role']}\x1f{message['content']}"
    if reasoning := message.get("reasoning_content"):
        text += f"\x1d{reasoning}"
    for call in message.get("tool_calls", ()):
        function = call["function"]
        text += "\x1c" + json.dumps([function["name"], _canonical(function["arguments"])], sort_keys=True)
    return text


def _canonical(value: Any) -> Any:
    """Arrow adds null keys to objects, and turns whole numbers into floats."""
    if isinstance(value, dict):
        return {name: _canonical(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_canonical, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
