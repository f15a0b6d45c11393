"""Where readers put a task's samples, in whatever order they read them."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from streampack.base.arrays import copy_bytes, make_table, offsets_of, row_type
from streampack.errors import Option, ShardError
from streampack.formats.samples.fields import Field
from streampack.formats.samples.record import KEY
from streampack.formats.samples.weights import absent_value

# Some tokens of a sample: the first, their number, and their place among the tokens of the task.
CUT = row_type(np.int64, "first", "count", "place")
# A sample's file within the bytes of all. Its size is -1 if the sample has none.
FILE_SPAN = row_type(np.int64, "start", "size")
DAMAGE_ADVICE = "`streampack verify` lists all damage; " + Option("loader.on_error", "skip") + " masks it."
_MAX_MESSAGES = 8


def join_files(files: list[bytes | None]) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of FILE_SPAN, and the bytes that they point into."""
    sizes = np.array([-1 if data is None else len(data) for data in files], np.int64)
    spans = make_table(FILE_SPAN, len(files), start=offsets_of(np.maximum(sizes, 0))[:-1], size=sizes)
    return spans, np.frombuffer(b"".join(data or b"" for data in files), np.uint8)


class Target:
    """It has one row for each piece. `cuts` says which tokens a row takes from its sample, and where they go.

    A reader writes those into `tokens`, `mask` and `per_token`, and gives all else to `put_files`.
    """

    def __init__(
        self,
        firsts: np.ndarray,
        counts: np.ndarray,
        fields: Mapping[str, Field],
        token_type: type,
        skip: bool,
        empty: Callable[[int, type], np.ndarray] = np.empty,
    ) -> None:
        offsets, rows = offsets_of(counts), len(counts)
        self.fields, self._skip = fields, skip
        self.cuts = make_table(CUT, rows, first=firsts, count=counts, place=offsets[:-1])
        self.tokens: np.ndarray = empty(offsets[-1], token_type)
        self.mask = empty(offsets[-1], np.uint8)
        self.per_token = {
            name: np.full((offsets[-1], *field.shape), absent_value(name, field.pad), field.dtype)
            for name, field in fields.items()
            if field.kind == "token"
        }
        self.skipped = np.zeros(rows, np.bool_)
        self.damage: list[str] = []
        self.notes: list[str] = []
        names = [KEY, *(name for name in fields if name not in self.per_token)]
        self._spans = {name: make_table(FILE_SPAN, rows, start=-1, size=-1) for name in names}
        self._blobs: dict[str, list[np.ndarray]] = {name: [np.empty(0, np.uint8)] for name in names}
        self._filled = dict.fromkeys(names, 0)

    def put_tokens(
        self, row: int, ids: np.ndarray, mask: np.ndarray | None, per_token: Mapping[str, np.ndarray]
    ) -> None:
        """Take one row's part of a whole sample. Without a mask, every token trains."""
        first, count, place = self.cuts[row].item()
        taken, placed = slice(first, first + count), slice(place, place + count)
        self.tokens[placed] = ids[taken]
        self.mask[placed] = 1 if mask is None else mask[taken]
        for name, values in per_token.items():
            self.per_token[name][placed] = values[taken]

    def put_files(
        self, name: str, rows: np.ndarray, source: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> None:
        """Copy these rows' keys, or their files of one field, from `source`. A size of -1 means no file."""
        places = offsets_of(np.maximum(sizes, 0))
        self._blobs[name].append(blob := np.empty(places[-1], np.uint8))
        copy_bytes(source, starts, sizes, blob, places)
        spans = self._spans[name]
        spans["start"][rows], spans["size"][rows] = places[:-1] + self._filled[name], sizes
        self._filled[name] += len(blob)

    def put_bytes(self, name: str, rows: np.ndarray, files: list[bytes | None]) -> None:
        """As `put_files`, from one object for each row."""
        spans, data = join_files(files)
        self.put_files(name, rows, data, spans["start"].copy(), spans["size"].copy())

    def replace_first_of_keys(self, runs: Sequence[np.ndarray], starts: list[bytes | None]) -> None:
        """For each run of rows, put one of `starts` in the place of the first byte of its keys."""
        rows, (heads, data) = np.concatenate(runs), join_files(starts)
        heads, old = heads.repeat(list(map(len, runs))), self._spans[KEY][rows]
        rests = np.maximum(old["size"] - 1, 0)
        places = offsets_of(sizes := heads["size"] + rests)
        keys = np.empty(places[-1], np.uint8)
        copy_bytes(data.copy(), heads["start"].copy(), heads["size"].copy(), keys, places)
        copy_bytes(
            np.concatenate(self._blobs[KEY]), old["start"] + 1, rests, keys, places[:-1] + heads["size"]
        )
        self.put_files(KEY, rows, keys, places[:-1], sizes)

    def damaged(self, rows: np.ndarray, problem: str, advice: str = "") -> None:
        """Mask these rows in place if the user chose that, and raise otherwise."""
        if not self._skip:
            raise ShardError(problem + " " + advice if advice else problem)
        self.skipped[rows] = True
        for _, count, place in self.cuts[rows].tolist():  # so that no stray memory goes over the wire
            self.tokens[place : place + count] = self.mask[place : place + count] = 0
        _remember(self.damage, problem)

    def warn(self, message: str) -> None:
        """The message reaches the trainer as a warning, from whichever process or machine reads."""
        _remember(self.notes, message)

    def files(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {name: (spans, np.concatenate(self._blobs[name])) for name, spans in self._spans.items()}


def _remember(messages: list[str], message: str) -> None:
    if message not in messages and len(messages) < _MAX_MESSAGES:
        messages.append(message)
