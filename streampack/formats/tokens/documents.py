"""What every format of token file gives: the type of its ids, and where its documents are."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Protocol, get_args

import numpy as np
from xxhash import xxh3_64

from streampack.base.arrays import offsets_of, run_sums
from streampack.config.schema import SourceConfig
from streampack.errors import ConfigError, Option
from streampack.formats.samples.tokens import MAX_TOKEN_ID
from streampack.formats.tokens.byte_file import ByteFile

MAX_LENGTH = 2**31 - 1
ID_TYPES: tuple[str, ...] = get_args(get_args(SourceConfig.model_fields["dtype"].annotation)[0])


class UndescribedFileError(ConfigError):
    """Neither a file nor its source says what type its ids have, or where its documents end."""


@dataclasses.dataclass(frozen=True)
class FileDescription:
    """What the user says of a file."""

    dtype: str | None = None
    eos_token_id: int | None = None
    vocab_size: int | None = None
    fields: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Arrow's columns, by their role

    def agreeing(self, dtype: np.dtype, file: ByteFile) -> np.dtype:
        """The type that a file gives."""
        if self.dtype not in (None, dtype.name):
            raise ConfigError(
                "The source has "
                + Option("dtype", self.dtype)
                + f", but {file.name} gives {dtype.name}. Leave it out."
            )
        return dtype

    def top_id(self, dtype: np.dtype) -> int:
        return min(np.iinfo(dtype).max, (self.vocab_size or MAX_TOKEN_ID + 1) - 1)


class Documents(NamedTuple):
    """Consecutive documents, some of which may be empty. Places count ids from the file's first byte."""

    start: int
    lengths: np.ndarray
    scattered: np.ndarray | None = None  # each one's place, unless they lie end to end from `start`
    edges: tuple[np.ndarray, np.ndarray] | None = None  # as `Shard.loss_edges`; None if every token trains

    def starts(self) -> np.ndarray:
        return self.start + offsets_of(self.lengths)[:-1] if self.scattered is None else self.scattered

    def losses(self) -> np.ndarray:
        """A document's first token never has a loss."""
        if self.edges is None:
            return np.maximum(self.lengths - 1, 0)
        offsets, edges = self.edges
        return run_sums(edges[1::2] - np.maximum(edges[::2], 1), offsets // 2)

    def without_empty(self) -> "tuple[Documents, np.ndarray | None]":
        """With the numbers of those that are left, unless all are."""
        if self.lengths.all():
            return self, None
        kept = np.flatnonzero(self.lengths)
        edges = self.edges and (self.edges[0][np.append(kept, len(self.lengths))], self.edges[1])
        return Documents(self.start, self.lengths[kept], self.starts()[kept], edges), kept

    def digest(self) -> int:
        """Saved states depend on it."""
        digest = xxh3_64(self.start.to_bytes(8, "little"))
        digest.update(np.ascontiguousarray(self.lengths, "<i4").data)
        if self.edges is not None:
            digest.update(self.edges[0].astype("<i8").data)
            digest.update(self.edges[1].astype("<i4").data)
        return digest.intdigest()


class DocumentIndex(Protocol):
    """It is picklable, and keeps no file open."""

    @property
    def count(self) -> int: ...

    def read(self, first: int, end: int, *, thorough: bool = False) -> Documents:
        """At least one document, checked to lie inside the data. `thorough` also checks what is redundant."""


def check_lengths(lengths: np.ndarray, first: int, file: ByteFile) -> None:
    if len(lengths) and not 0 <= lengths.min() <= lengths.max() <= MAX_LENGTH:
        at = int(np.argmax((lengths < 0) | (lengths > MAX_LENGTH)))
        raise file.fault(f"gives document {first + at:,} a length of {lengths[at]:,} tokens")


def edges_of(mask: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each document's loss edges, from their bool masks end to end."""
    bounds = offsets_of(lengths)
    borders = bounds[(bounds > 0) & (bounds < len(mask))]
    turns_on, turns_off = mask.copy(), mask.copy()
    turns_on[1:] &= ~mask[:-1]
    turns_off[:-1] &= ~mask[1:]
    turns_on[borders], turns_off[borders - 1] = mask[borders], mask[borders - 1]
    firsts, lasts = np.flatnonzero(turns_on), np.flatnonzero(turns_off)
    offsets = np.searchsorted(firsts, bounds)
    edges = np.column_stack([firsts, lasts + 1]) - np.repeat(bounds[:-1], np.diff(offsets))[:, None]
    return 2 * offsets, edges.astype(np.int32).ravel()


def mask_of(edges: tuple[np.ndarray, np.ndarray], lengths: np.ndarray) -> np.ndarray:
    """The reverse of `edges_of`, as uint8."""
    bounds = offsets_of(lengths)
    places = edges[1] + np.repeat(bounds[:-1], np.diff(edges[0]))
    runs = np.diff(places, prepend=0, append=bounds[-1])
    return np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs)
