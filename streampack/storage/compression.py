"""A shard's tar bytes, whatever it is compressed with. The content tells which, never the name."""

import bz2
import contextlib
import gzip
import io
import lzma
import threading
import zlib
from typing import Any

import numpy as np
import zstandard
from xxhash import xxh3_128

from streampack.base.arrays import offsets_of
from streampack.errors import ShardError

GZIP = b"\x1f\x8b\x08"
_ZSTD, _HAS_CHECKSUM = b"\x28\xb5\x2f\xfd", 4  # a bit of the byte that follows
_MAX_UNZIPPED = 1 << 30
# A zstd file may start with a frame that is to be skipped, as those of pzstd do.
_SKIPPABLE = {bytes([first]) + b"\x2a\x4d\x18": "zstd" for first in range(0x50, 0x60)}
_MAGIC = {GZIP: "gzip", _ZSTD: "zstd", b"BZh": "bzip2", b"\xfd7zXZ\0": "xz"} | _SKIPPABLE
_MAX_WINDOW = 1 << 31  # that of `zstd --long=31`, which is the largest
_OPENERS: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
# zstd expands at most 32,768 times, so this much input bounds one step's output at 256 MiB.
_ZSTD_STEP = 8192
_thread = threading.local()


def _decompressor() -> zstandard.ZstdDecompressor:
    if not hasattr(_thread, "decompressor"):
        _thread.decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW)
    return _thread.decompressor


def decompress_into(frame: Any, out: np.ndarray) -> None:
    """Fill `out` with one zstd frame. A damaged one gives zeros, which fail every sample's checksum."""
    with contextlib.suppress(zstandard.ZstdError):
        is_of_that_size = zstandard.frame_content_size(frame) in (-1, len(out))
        if is_of_that_size and _decompressor().stream_reader(frame).readinto(out) == len(out):
            return
    out[:] = 0


def decompress_frames(data: Any, segments: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the contents of zstd frames end to end, read-only, as `decompress_into` gives each.

    `segments` has each frame's place and size in `data`, and `sizes` the size of its content, as uint64.
    """
    if len(sizes) and "multi_decompress_to_buffer" in zstandard.backend_features:  # as in its wheels
        with contextlib.suppress(zstandard.ZstdError):
            frames: Any = zstandard.BufferWithSegments(data, segments.tobytes())
            each: Any = _decompressor().multi_decompress_to_buffer(frames, sizes.tobytes())
            if len(contents := b"".join(each)) == sizes.sum():
                return np.frombuffer(contents, np.uint8)
    bounds = offsets_of(sizes.astype(np.int64))
    raw = np.empty(bounds[-1], np.uint8)
    for at, (start, size) in enumerate(segments.tolist()):
        decompress_into(data[start : start + size], raw[bounds[at] : bounds[at + 1]])
    raw.flags.writeable = False
    return raw


def without_checksum(frame: memoryview) -> memoryview:
    """The zstd frame, changed in place, for a reader that checks what it uses. That saves a seventh."""
    if frame[:4] != _ZSTD or len(frame) < 10 or not frame[4] & _HAS_CHECKSUM:
        return frame
    frame[4] &= ~_HAS_CHECKSUM
    return frame[:-4]


class _Counted(io.RawIOBase):
    def __init__(self, stream: Any, head: bytes) -> None:
        self._stream, self._head = stream, head
        self.count = 0

    def readinto(self, target: Any) -> int:
        if self._head:
            count = min(len(target), len(self._head))
            target[:count], self._head = self._head[:count], self._head[count:]
        else:
            count = self._stream.readinto(target)
        self.count += count
        return count


class _Frames(io.RawIOBase):
    """Decompresses frame after frame, and notes where each one ends."""

    def __init__(self, stored: _Counted) -> None:
        self._stored = stored
        self._frame: Any = None
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW)
        self._input, self._output = b"", memoryview(b"")
        self._produced = 0
        self.ends: list[tuple[int, int]] = []

    def readinto(self, target: Any) -> int:
        while not self._output:
            data, self._input = self._input or self._stored.read(_ZSTD_STEP), b""
            if not data:
                if self._frame is not None:
                    raise EOFError("it ends inside a frame")
                return 0
            self._frame = self._frame or self._decompressor.decompressobj()
            self._output = memoryview(self._frame.decompress(data))
            self._produced += len(self._output)
            if self._frame.eof:
                self._input, self._frame = self._frame.unused_data, None
                self.ends.append((self._produced, self._stored.count - len(self._input)))
        count = min(len(target), len(self._output))
        target[:count], self._output = self._output[:count], self._output[count:]
        return count


class UnpackedStream(io.RawIOBase):
    """Once read to its end, it knows the stored size, the content's digest and the zstd frames.

    `label` begins its errors, as in "Shard a.tar".
    """

    def __init__(self, stored: Any, label: str) -> None:
        head = stored.read(262)
        self._label = label
        self._stored = _Counted(stored, head)
        kinds = [kind for magic, kind in _MAGIC.items() if head.startswith(magic) and head[257:] != b"ustar"]
        self.compression = kinds[0] if kinds else "none"
        self.digest = xxh3_128()
        self.frames: list[tuple[int, int]] = []
        self._raw: Any = self._stored
        if self.compression == "zstd":
            self._raw = _Frames(self._stored)
            self.frames = self._raw.ends
        elif kinds:
            self._raw = _OPENERS[self.compression](self._stored)

    @property
    def stored_size(self) -> int:
        return self._stored.count

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        view = memoryview(target)
        try:
            count = self._raw.readinto(view)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise ShardError(f"{self._label} is damaged or cut short ({error}). Restore it.") from None
        self.digest.update(view[:count])
        return count


def without_transport_gzip(data: bytes) -> bytes:
    """A manifest or an index, which a server may send gzipped even when asked not to."""
    if not data.startswith(GZIP):
        return data
    with contextlib.suppress(zlib.error):  # what follows says that it is damaged
        return zlib.decompressobj(wbits=31).decompress(data, _MAX_UNZIPPED)
    return data
