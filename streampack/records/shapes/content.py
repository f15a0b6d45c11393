"""What a record holds once its shape is known: a document, a conversation or token ids."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from streampack.formats.column_builder import Scalar
from streampack.formats.samples.record import Sample
from streampack.media.pictures.opening import PictureHeader

Message = dict[str, Any]
Pieces = list[tuple[str, bool]]  # stretches of a text, and whether each is trained
TOKEN_SHAPE = "token ids"
MARK = "\uffff"  # the place of a picture in a text. Unicode reserves it for a program's own use.


class GivenPicture(NamedTuple):
    name: str  # for messages
    data: bytes
    address: str | None = None  # the path or URL from which `data` is still to be read
    header: PictureHeader | None = None  # once it has been opened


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
    # By message, its content with the line breaks beside its pictures, for a template that sets none itself.
    with_breaks: dict[int, str] = field(default_factory=dict)
    # By message, the parts that its content came in, for a template that trims them or sets them apart.
    parts: dict[int, list[str]] = field(default_factory=dict)

    def each_turn(self) -> list["Conversation"]:
        """For each trained turn, the conversation as it stood when that turn was given."""
        ends = [index + 1 for index, trained in enumerate(self.trained) if trained]
        return [
            replace(
                self,
                messages=self.messages[:end],
                trained=[False] * (end - 1) + [True],
                plain=self.plain if len(ends) == 1 else None,
                pieces={end - 1: self.pieces[end - 1]} if end - 1 in self.pieces else {},
            )
            for end in ends
        ]


@dataclass
class Answers:
    """A group: one prompt with each of its answers. A pair's chosen side is first."""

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
    pictures: tuple[GivenPicture, ...] = ()  # one for each MARK in the content

    def size(self) -> int:
        """Roughly its characters. The same content has the same size, whichever file it came from."""
        size = _content_size(self.content)
        if self.pictures:
            size += sum(len(picture.data) for picture in self.pictures)
        return size + _size(self.extras) if self.extras else size


def count_marks(content: Document | Conversation) -> int:
    texts = (
        [content.text] if isinstance(content, Document) else [each["content"] for each in content.messages]
    )
    return sum(text.count(MARK) for text in texts)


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
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum([len(item) if type(item) is str else _size(item) for item in value.values()])
    return sum(map(_size, value)) if isinstance(value, list) else 4
