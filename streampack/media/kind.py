"""What a kind of media owes to the rest of Streampack, which does not know one kind from another.

A *span* is the tokens that stand for one picture, or one item of another kind. Nothing cuts through it.
Among them are its *placeholders*, in whose slots the model puts what its encoder makes of the span's
*payload*, a stored file. Other tokens, such as timestamps, may lie between them. A span's *cost* is the
encoder's work, counted in tokens of text.

A tar sample without media of a kind has none of that kind's members. Otherwise it has these:

    KEY.NOUN.N.EXTENSION  payload N, counted from 0 in the order of the tokens. A picture's is its file, byte
                          for byte. `media/videos/clip.py` describes a video's, and `formats/shared_media.py`
                          one that lies partly beside the shards.
    KEY.PLURAL.npy        int32, a row for each span: its start, its end, and the kind's `size_names`. A
                          picture's height and width are those after the EXIF turn. A video's frames, height
                          and width are those that the model gets.

A span includes the tokens that wrap its placeholders. A group's spans lie in the start that its sequences
share, before any loss, and its one table holds for each sequence.
"""

import dataclasses
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, NamedTuple

import numpy as np

from streampack.base.arrays import row_type
from streampack.base.checks import check
from streampack.config.prepare import PrepareConfig
from streampack.errors import InputError
from streampack.media.processor import ProcessorInfo, ProcessorParts

if TYPE_CHECKING:
    from torch import Tensor

Arrays = dict[str, np.ndarray]
Size = tuple[int, ...]  # what a span's placeholders were counted from, such as a height and a width
SPAN = row_type(np.int32, "start", "end")  # among its sample's tokens
MAX_SPANS = 512  # of one kind in one sample; each adds a field name to its shard
ENCODED_KEYS = ("bytes", "data", "base64")
_PAYLOAD_FILE = re.compile(r"(\w+)\.(0|[1-9][0-9]{0,8})\.[a-z0-9]+")


class MediaError(InputError):
    """A payload cannot be used. The message continues a sentence that names it."""


class Header(NamedTuple):
    """What a payload says of itself."""

    extension: str
    size: Size
    facts: Hashable = ()  # whatever else its text depends on, such as the times of its frames


class Source(NamedTuple):
    """An item as a record gives it."""

    data: bytes
    path: str | None = None  # in place of `data`, for a kind that `is_read_in_place`
    options: Mapping[str, Any] = {}  # by the names in its kind's `option_keys` and `option_columns`
    members: Sequence[bytes] = ()  # in place of `data`: files of its kind's `member_kind`

    def open(self) -> BinaryIO:
        return open(self.path, "rb") if self.path else io.BytesIO(self.data)


class SharedFile(NamedTuple):
    """Bytes that a dataset stores once, however many payloads use them."""

    digest: str  # XXH3-128
    data: bytes


class SharedRange(NamedTuple):
    file: SharedFile
    start: int
    end: int


class Stored(NamedTuple):
    """An item as it is written. `decode` and `preview` get the payload followed by the `shared` bytes."""

    payload: bytes
    header: Header
    shared: Sequence[SharedRange] = ()


class Cap(NamedTuple):
    """A limit on the spans in a pack. It counts those of all kinds that name it."""

    key: str  # of `packing`
    noun: str


CLIP_CAP = Cap("max_clips_per_bin", "clip")


class Processed(NamedTuple):
    """What a model takes for one span."""

    arrays: Arrays  # those of several spans are joined on their first axis
    placeholders: int
    cost: int
    grid: tuple[int, ...]  # how its placeholders are laid out, for its processor; zeros pad the shorter ones


class PlacedSpans(NamedTuple):
    """The spans of one kind in the rows that a model gets, in the order of their slots."""

    tensors: dict[str, "Tensor"]  # their joined arrays, on the device; none if there is no span
    firsts: np.ndarray  # the slot of each one's first placeholder, in the flattened rows
    placeholders: np.ndarray
    grids: np.ndarray  # a row for each
    sequence_ends: np.ndarray  # the slot after its sequence, or after all branches that share it
    input_ids: "Tensor"
    positions: "Tensor"  # those that the rows have as plain text
    upload: Callable[[np.ndarray], "Tensor"]  # sends an array to the device without waiting
    model_settings: Mapping[str, Any]  # those that processors name, once a model has been probed


@dataclasses.dataclass(frozen=True)  # so that a pickled one is still equal to itself
class MediaKind(ABC):
    """How one kind is named, stored and decoded, whatever the model. It has no state.

    A sample stores its payloads as `picture.0.jpg` and so on, and a table with a row for each span, as
    `pictures.npy`. The same two words name the kind in indexes, manifests and messages.
    """

    noun: ClassVar[str]
    plural: ClassVar[str]  # also the key under which a transform gets the decoded payloads
    decoded_form: ClassVar[str]  # what those are, in the plural
    size_names: ClassVar[tuple[str, ...]]  # the table's columns after start and end
    size_words: ClassVar[tuple[str, ...]]  # what follows each of those numbers in a sentence
    record_name: ClassVar[str]  # what records, chat templates and MIME types call it
    address_tag: ClassVar[str | None] = None  # of the element that may enclose an address in a text
    extensions: ClassVar[tuple[str, ...]]  # by which its files are known; the first is the usual MIME subtype
    max_bytes: ClassVar[int]  # of a file that a record gives
    mark: ClassVar[str]  # a Unicode noncharacter of its own, for its place in a text. Digests include it.
    model_class: ClassVar[str]  # the class of transformers that loads a model with its encoder
    placeholder_setting: ClassVar[str]  # the key of the placeholder's id in such a model's config
    cap: ClassVar[Cap]
    tag_may_be_text: ClassVar[bool] = False  # whether its tag is HTML too, and so no mark without an item
    is_read_in_place: ClassVar[bool] = False  # whether `store` gets a local file's path, and not its bytes
    may_get_stuck: ClassVar[bool] = False  # whether its decoder is watched; it then calls `note_progress`
    member_kind: ClassVar["MediaKind | None"] = None  # of which a list may be one item, as frames are
    # By their keys beside an item, and by their columns in its record, the names of a `Source`'s options.
    option_keys: ClassVar[Mapping[str, str]] = {}
    option_columns: ClassVar[Mapping[str, str]] = {}

    @property
    def table_file(self) -> str:
        return f"{self.plural}.npy"

    @property
    def columns(self) -> tuple[str, str]:
        """Where a record lists several, or has one."""
        return f"{self.record_name}s", self.record_name

    @property
    def source_keys(self) -> tuple[str, ...]:
        """Where Hugging Face and the chat APIs keep one in an object. Its content goes before its name."""
        name = self.record_name
        return (*ENCODED_KEYS, "source", name, f"{name}_url", "inline_data", "file_data", "url", "path")

    def payload_file(self, number: int, extension: str) -> str:
        return f"{self.noun}.{number}.{extension}"

    def _number_of(self, name: Any) -> int | None:
        match = _PAYLOAD_FILE.fullmatch(name) if isinstance(name, str) else None
        return int(match[2]) if match and match[1] == self.noun else None

    def payload_files(self, names: Iterable[Any]) -> list[str]:
        """Those of a sample's files or fields that are payloads of this kind, in the order of the tokens."""
        numbered = sorted((number, name) for name in names if (number := self._number_of(name)) is not None)
        return [name for _, name in numbered]

    def checked_table(self, value: Any, files: list[str], length: int) -> np.ndarray:
        """An int32 row of start, end and `Size` for each span, or a FormatError.

        The table must fit a sample of `length` tokens that has these payload files.
        """
        noun, plural, columns = self.noun, self.plural, ("start", "end", *self.size_names)
        check(len(files) <= MAX_SPANS, f"it has {len(files):,} {plural}, and the limit is {MAX_SPANS}")
        numbers = list(map(self._number_of, files))
        check(numbers == list(range(len(files))), f"its {noun} files are not numbered 0, 1, 2 and so on")
        try:
            table = np.asarray(value)
        except (ValueError, OverflowError):
            table = np.empty(0)
        check(
            table.dtype.kind in "iu" and table.shape == (len(files), len(columns)),
            f"{plural!r} must have a row of whole numbers ({', '.join(columns)}) for each of its "
            f"{len(files)} {noun} files",
        )
        check(((table >= 0) & (table < 1 << 31)).all() and table[:, 2:].all(), f"{plural!r} is out of range")
        table = table.astype(np.int32)
        starts, ends = table[:, 0], table[:, 1]
        check(
            (starts < ends).all() and (ends[:-1] <= starts[1:]).all() and (ends <= length).all(),
            f"the blocks in {plural!r} are empty, overlap, or lie beyond its {length} tokens",
        )
        return table

    @abstractmethod
    def recognises(self, value: Any) -> bool:
        """Whether a record's value is a payload of this kind, or an object that `as_payload` saves as one."""

    def as_payload(self, value: Any, notes: set[str]) -> Any:
        """A library's object as the bytes of a file or a list of members, or a MediaError.

        Any other value stays as it is.
        """
        return value

    def store(self, source: Source, info: ProcessorInfo, notes: set[str]) -> list[Stored]:
        """The items that a source holds, for a processor that takes this kind; or a MediaError.

        Whatever decides a span's length is settled here, and goes into its payload or its size.
        """
        return [Stored(source.data, self.measure(source.data))]

    @abstractmethod
    def measure(self, payload: bytes) -> Header:
        """The header of a payload that can be decoded to its end; or a MediaError."""

    @abstractmethod
    def expander(self, parts: ProcessorParts, config: PrepareConfig) -> "MediaExpander | None":
        """What a writer makes spans with, or None if this processor does not take this kind."""

    def placeholder_id(self, info: ProcessorInfo) -> int | None:
        """None if the processor does not take this kind. Unlike `processor`, this loads nothing."""
        family = info.others.get(self.plural)
        return family.placeholder_id if family else None

    def family_name(self, info: ProcessorInfo) -> str:
        return info.others[self.plural].family

    def recorded(self, info: ProcessorInfo) -> ProcessorInfo:
        """The part of a processor that this kind needs."""
        return ProcessorInfo(others={key: each for key, each in info.others.items() if key == self.plural})

    def costs(self, tokens: np.ndarray, info: ProcessorInfo) -> np.ndarray:
        """The int64 costs of spans of these lengths, which is all that the planner knows of them."""
        return tokens

    def adopt_settings(self, processor: Any, info: ProcessorInfo) -> None:  # noqa: B027
        """Give a transformers processor the settings that the data was written with."""

    def save_settings(self, folder: str, info: ProcessorInfo) -> None:  # noqa: B027
        """Save those settings beside a model, whose whole processor is not at hand."""

    @abstractmethod
    def describe(self, size: Size) -> str:
        """The size as a report shows it."""

    @abstractmethod
    def preview(self, payload: bytes) -> str:
        """HTML that shows a payload. It is made anew, so that no byte of the file reaches a browser."""

    @abstractmethod
    def decode(self, payload: bytes, size: Size) -> Any:
        """What a transform and the processor take. It is a MediaError if that has not the stored size."""

    @abstractmethod
    def is_decoded(self, value: Any) -> bool:
        """Whether a transform's result is of the form that `decode` gives."""

    @abstractmethod
    def sets_positions(self, argument: str) -> bool:
        """Whether a model that takes an argument of this name gives spans positions of their own."""

    @abstractmethod
    def processor(self, info: ProcessorInfo) -> "MediaProcessor | None":
        """The processor that shards were written with, or None if it does not take this kind."""

    def rollout_processor(self, config: Any, own: Any) -> "MediaProcessor | None":
        """For rollouts in memory, from a transformers processor or else from the model's config.

        It is None if they cannot hold this kind. Otherwise it can `split`, and the kind can `run_processor`.
        """
        return None

    def run_processor(self, own: Any, items: list[Any]) -> dict[str, Any]:
        """What a transformers processor makes of one rollout's items, or a MediaError."""
        raise NotImplementedError


class MediaExpander(ABC):
    """One kind, as a live processor spells it in a text. It can be pickled."""

    kind: MediaKind
    family_name: str
    recorded: ProcessorInfo  # its part of what shards keep
    marker: str  # what the chat template writes for one item
    wrappers: tuple[str, str]  # what it writes before and after the marker
    replaces_wrappers = False  # whether its text takes their place too

    @abstractmethod
    def expand(self, header: Header) -> tuple[str, int]:
        """The text that takes the marker's place, and its number of placeholders; or a MediaError."""


class MediaProcessor(ABC):
    """One kind, as one family of models takes it. It can be pickled."""

    kind: MediaKind
    family_name: str
    placeholder_id: int
    is_known: bool  # or else only the probe can show that packed rows are right
    attends_both_ways: bool  # whether a span's placeholders all see each other
    shields_encoder: bool  # whether the model keeps the text's boundaries from its encoder's flash attention
    is_thread_safe = False  # whether several threads may decode and process at once
    model_settings: tuple[str, ...] = ()  # what `add_inputs` needs of a model's config, as dotted names

    def decode(self, payload: bytes, size: Size) -> Any:
        """What `process` takes if no transform is to see it, which may be less than its kind would decode."""
        return self.kind.decode(payload, size)

    def split(self, arrays: Arrays, placeholders: int) -> list[Processed]:
        """The spans in a transformers processor's results, which are to fill so many placeholders."""
        raise NotImplementedError

    @abstractmethod
    def process(self, decoded: Any, stored_size: Size, places: np.ndarray) -> Processed:
        """The model's inputs for a span that has placeholders at these places among its tokens.

        It is a MediaError unless they fill exactly those. A transform may have changed `decoded`.
        """

    @property
    @abstractmethod
    def examples(self) -> list[Processed]:
        """Two small, different spans, the shorter first: for the probe, and for a pass that has none."""

    @abstractmethod
    def add_inputs(self, inputs: dict[str, Any], spans: PlacedSpans) -> None:
        """Add the model's arguments for these spans to those that other kinds have put in `inputs`."""
