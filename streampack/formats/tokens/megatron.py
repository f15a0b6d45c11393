"""Megatron's `.idx`: the lengths and byte offsets of sequences, and the sequences of each document.

It descends from that of fairseq, which lists no documents: each sequence is one.
"""

import dataclasses
import struct

import numpy as np

from streampack.base.arrays import offsets_of, run_sums
from streampack.formats.tokens.byte_file import ByteFile
from streampack.formats.tokens.documents import Documents, check_lengths

MAGIC = b"MMIDIDX\0\0"
_HEADER, _FAIRSEQ_HEADER = struct.Struct("<9sQBQQ"), struct.Struct("<9sQBQ")
TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_FLOATS = (6, 7)


@dataclasses.dataclass(frozen=True)
class MegatronIndex:
    file: ByteFile
    data: ByteFile
    dtype: np.dtype
    sequences: int
    count: int
    header_size: int = _HEADER.size

    @classmethod
    def open(cls, file: ByteFile, data: ByteFile) -> "MegatronIndex":
        head = file.head(_HEADER.size)
        if head.startswith(b"TNTIDX"):
            raise file.fault("has fairseq's older layout", "Write it again with --dataset-impl mmap.")
        if not MAGIC.startswith(head[: len(MAGIC)]):
            raise file.fault(
                "is not Megatron's index, but another format with the same ending",
                "Read it with the program that made it, and give the ids to ShardWriter.",
            )
        _, version, code, sequences = _FAIRSEQ_HEADER.unpack(file.read(0, _FAIRSEQ_HEADER.size))
        if version != 1:
            raise file.fault(f"has version {version}, and only 1 is known")
        if code not in TYPES:
            kind = "floats" if code in _FLOATS else f"the unknown type {code}"
            raise file.fault(f"describes {kind}, and no token ids", "Name a file of integers.")
        if file.size == _FAIRSEQ_HEADER.size + 12 * sequences:
            index = cls(file, data, np.dtype(TYPES[code]), sequences, sequences, _FAIRSEQ_HEADER.size)
            if not sequences or index._offset(0) == 0:  # else it is Megatron's, and cut short
                index._check_ends(has_modes=False)
                return index
        bounds = _HEADER.unpack(file.read(0, _HEADER.size))[-1]
        size = _HEADER.size + 12 * sequences + 8 * bounds
        if file.size not in (size, size + sequences) or not bounds:  # with a mode for each sequence
            raise file.fault(f"is cut short or damaged: it has {file.size:,} bytes, and describes {size:,}")
        index = cls(file, data, np.dtype(TYPES[code]), sequences, bounds - 1)
        index._check_ends(has_modes=file.size > size)
        return index

    @property
    def layout(self) -> tuple[str, int, int, int]:
        """The fields that `open` has found, with the type as text."""
        return self.dtype.str, self.sequences, self.count, self.header_size

    def _check_ends(self, has_modes: bool) -> None:
        if self._bounds(0, 0)[0] != 0 or self._bounds(self.count, self.count)[0] != self.sequences:
            raise self.file.fault(f"has documents that do not cover its {self.sequences:,} sequences")
        size = 0
        if last := self.sequences:
            size = self._offset(last - 1) + int(self._lengths(last - 1, last)[0]) * self.dtype.itemsize
        if size != self.data.size or self._offset(0):
            raise self.data.fault(
                f"has {self.data.size:,} bytes, but its index describes {size:,}",
                f"It is cut short, or {self.file.name} belongs to another file: copy both again.",
            )
        if has_modes and self.file.array("i1", self.file.size - self.sequences, self.sequences).any():
            raise self.file.fault("is multimodal, so not all of it is token ids", "Name a file of text only.")

    def _lengths(self, first: int, end: int) -> np.ndarray:
        return self.file.array("<i4", self.header_size + 4 * first, end - first)

    def _offsets(self, first: int, end: int) -> np.ndarray:
        return self.file.array("<i8", self.header_size + 4 * self.sequences + 8 * first, end - first)

    def _offset(self, sequence: int) -> int:
        return int(self._offsets(sequence, sequence + 1)[0]) if sequence < self.sequences else self.data.size

    def _bounds(self, first: int, end: int) -> np.ndarray:
        if self.header_size == _FAIRSEQ_HEADER.size:
            return np.arange(first, end + 1)
        return self.file.array("<i8", _HEADER.size + 12 * self.sequences + 8 * first, end - first + 1)

    def place_of_lengths(self, first: int, end: int) -> int:
        """Return the byte at which the lengths of these documents lie, or 0 unless each is one sequence.

        None of them may be empty.
        """
        low, high = int(self._bounds(first, first)[0]), int(self._bounds(end, end)[0])
        return self.header_size + 4 * low if high - low == end - first else 0

    def read(self, first: int, end: int, *, thorough: bool = False) -> Documents:
        bounds, width = self._bounds(first, end), self.dtype.itemsize
        low, high = int(bounds[0]), int(bounds[-1])
        is_one_each = high - low == end - first and (bounds[1:] > bounds[:-1]).all()
        if low < 0 or high > self.sequences or not (is_one_each or (bounds[1:] >= bounds[:-1]).all()):
            raise self.file.fault(f"lists the sequences of documents {first:,} to {end - 1:,} out of order")
        lengths, start = self._lengths(low, high), self._offset(low)
        stop = start + int(lengths.sum(dtype=np.int64)) * width
        fits = lengths.min(initial=0) >= 0 and 0 <= start <= stop == self._offset(high) <= self.data.size
        if fits and thorough:
            fits = np.array_equal(self._offsets(low, high), start + offsets_of(lengths)[:-1] * width)
        if not fits or start % width:
            raise self.file.fault(
                f"has lengths that do not fit its offsets, in documents {first:,} to {end - 1:,}"
            )
        if not is_one_each:
            check_lengths(lengths := run_sums(lengths, bounds - low), first, self.file)
        return Documents(start // width, lengths)
