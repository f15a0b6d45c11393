"""The fast way to read plain tar shards: the pieces of many of them in one call of a kernel."""

import numpy as np

from streampack.base import jobs
from streampack.formats.samples.record import KEY
from streampack.formats.shard import Wanted
from streampack.formats.tar.gather import READ_BYTES, VISIT, gather_keys, gather_tokens
from streampack.formats.tar.index import ShardIndex
from streampack.formats.tar.reader import ShardReader, Stored
from streampack.formats.target import Target

# Files and frames are held until the call, even if the reader's caches have let go of them.
_MAX_RETIRED_FILES, _MAX_FRAME_BYTES = 24, 32 << 20
_MAX_PIECES = 4096  # so that a worker on a slow disk shows signs of life
_WORTH_SHARING = 64  # pieces


class Visits:
    """Collects pieces whose bytes have been located, and then reads them."""

    def __init__(self, reader: ShardReader, target: Target) -> None:
        self._reader, self._target = reader, target
        self._held: list[tuple[Wanted, ShardIndex, Stored]] = []
        self._numbers: list[int] = []  # rows of VISIT, end to end
        self._pieces = self._frame_bytes = 0

    def add(self, wanted: Wanted, index: ShardIndex, stored: Stored) -> bool:
        """Returns whether it is time to `read`."""
        descriptor, base, frame = stored
        address, size = (0, 0) if frame is None else (frame.ctypes.data, len(frame))
        first, end = self._pieces, self._pieces + len(wanted.samples)
        self._numbers += index.addresses
        self._numbers += descriptor, base, address, size, index.header.mask_is_labels, first, end
        self._held.append((wanted, index, stored))
        self._pieces = end
        self._frame_bytes += size
        return (
            end >= _MAX_PIECES
            or self._frame_bytes >= _MAX_FRAME_BYTES
            or len(self._reader.retired) >= _MAX_RETIRED_FILES
        )

    def read(self) -> list[Wanted]:
        """Give the target the pieces that are sound, and return the others."""
        held, target, visits = self._held, self._target, np.array(self._numbers, np.int64).view(VISIT)
        if not held:
            return []
        self._held, self._numbers, self._pieces, self._frame_bytes = [], [], 0, 0
        wanted, indexes, _ = zip(*held, strict=True)
        _, samples, rows = zip(*wanted, strict=True)
        all_samples, all_rows = np.concatenate(samples), np.concatenate(rows)
        offsets, keys = gather_keys(visits, all_samples)
        target.put_files(KEY, all_rows, keys, offsets[:-1], offsets[1:] - offsets[:-1])
        failed = self._gather(visits, all_samples, all_rows, max(index.largest for index in indexes))
        self._reader.release()
        if not failed.any():
            return []
        return [
            Wanted(each.shard, each.samples[own], each.rows[own])
            for each, own in zip(wanted, np.split(failed, visits["first"][1:]), strict=True)
            if own.any()
        ]

    def _gather(self, visits: np.ndarray, samples: np.ndarray, rows: np.ndarray, largest: int) -> np.ndarray:
        """Returns which pieces failed."""
        target, size = self._target, max(READ_BYTES, largest)
        cuts, failed = target.cuts.take(rows), np.empty(len(rows), np.bool_)
        # Beside frames, the decompressors have use for any core that is free.
        is_shared = jobs.is_in_job() and len(rows) >= _WORTH_SHARING and not visits["frame"].any()
        room = self._reader.scratch(size * (1 + is_shared)).view()
        room.flags.writeable = False

        def gather(first: int, end: int, scratch: np.ndarray) -> None:
            gather_tokens(visits, first, end, samples, cuts, scratch, target.tokens, target.mask, failed)

        if is_shared:
            half = len(rows) // 2
            jobs.share(lambda: gather(0, half, room[:size]), lambda: gather(half, len(rows), room[size:]))
        else:
            gather(0, len(rows), room)
        return failed
