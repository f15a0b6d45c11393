"""Noticing ranks that read different streams, through the process group's store.

The first rank to reach a point leaves its view in the store, and each later one compares. So no collective
is called and nobody waits. Loaders are paired across ranks by the order in which they were made.
"""

import contextlib
import datetime
import json
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

from streampack.plan.progress import Cursor
from streampack.plan.settings import differences

_made: Counter[str] = Counter()
_CONNECT = datetime.timedelta(seconds=2)


def _place(cursor: Cursor) -> str:
    return f"epoch {cursor.epoch:,} after {cursor.position:,} packs"


class Agreement:
    """Warns if this rank's settings (`view`) or its place in the stream differ from another rank's.

    It does nothing without a process group, or once the store has failed. It may go to other processes.
    """

    def __init__(self, rank: int, world_size: int, group: Any, view: Mapping[str, Any]) -> None:
        self._rank, self._loops, self._last_start = rank, 0, Cursor(-1, 0)
        self._store: Any = None
        self._address: tuple[Any, ...] = ()
        self._owner = os.getpid()
        if world_size == 1 or not (dist.is_available() and dist.is_initialized()):
            return
        members = dist.get_process_group_ranks(group) if group is not None else []
        peers = f"{world_size}/{members[:2]}" if 0 < len(members) < dist.get_world_size() else str(world_size)
        _made[peers] += 1
        # torchrun's store may outlast a restart of its workers.
        self._prefix = f"streampack/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{peers}/{_made[peers]}"
        self._store = dist.distributed_c10d._get_default_store()
        while isinstance(self._store, dist.PrefixStore):
            self._store = self._store.underlying_store
        if isinstance(self._store, dist.TCPStore):
            self._address = self._store.host, self._store.port
        elif isinstance(self._store, dist.FileStore):
            self._address = (self._store.path,)  # type: ignore[attr-defined]
        if (first := self._first("view", dict(view))) and (
            changes := differences(first[1], json.loads(json.dumps(view)), f"on rank {first[0]}", "here")
        ):
            self._warn(first[0], f"{'; '.join(changes)}. Give all ranks the same data and settings.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_store": None, "_owner": None}

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            if self._owner != os.getpid():  # a fork must neither use nor close its parent's connection
                self._owner, self._inherited, self._store = os.getpid(), self._store, None
                self._store = self._connect()
            yield self._store
        except RuntimeError:  # its host has ended, as rank 0 may before the others
            self._store = None

    def _connect(self) -> Any:
        with contextlib.suppress(RuntimeError):
            if len(self._address) == 2:
                return dist.TCPStore(*self._address, is_master=False, timeout=_CONNECT)
            return dist.FileStore(*self._address) if self._address else None
        return None

    def _first(self, key: str, value: Any) -> tuple[int, Any] | None:
        """The rank that came first with this key, and its value."""
        with self._connection() as store:
            if store is not None:
                stored = store.compare_set(f"{self._prefix}/{key}", "", json.dumps([self._rank, value]))
                return tuple(json.loads(stored))
        return None

    def _warn(self, other: int, problem: str) -> None:
        warnings.warn(f"Rank {self._rank} and rank {other} read different streams: {problem}", stacklevel=3)

    def began(self, start: Cursor, left: tuple[Cursor, int] | None) -> None:
        """Call it once a loop asks for its second batch, since taking only one may be just a look.

        `left` is the start and the steps of the loop before it, if that was left early.
        """
        if left and left[0] == self._last_start:
            self.left(*left)
        if start == self._last_start:
            return
        self._loops, self._last_start = self._loops + 1, start
        if (first := self._first(f"loop/{self._loops}", start)) and Cursor(*first[1]) != start:
            self._warn(
                first[0],
                f"this loop began at {_place(start)} here, and at {_place(Cursor(*first[1]))} on rank "
                f"{first[0]}. Restore the same state on all ranks, and use loader.peek() to look at a batch.",
            )
            self._store = None  # they would differ in every loop from now on

    def left(self, start: Cursor, steps: int) -> None:
        """The loop from `start` was left after so many steps, and the next does not go back there."""
        self._first(f"left/{start}", steps)
        self._first(f"left/{start}/{self._rank}", True)

    def passed(self, start: Cursor, steps: int) -> None:
        """The loop from `start` has taken at least so many steps."""
        with self._connection() as store:
            key = f"{self._prefix}/left/{start}" if store is not None else ""
            if key and store.check([key]) and not store.check([f"{key}/{self._rank}"]):
                other, theirs = json.loads(store.get(key))
                if theirs < steps:
                    self._warn(
                        other,
                        f"rank {other} left the loop from {_place(start)} early and began another, while it "
                        "goes on here. Use PackedLoader's peek() to look at a batch on one rank.",
                    )
                    self._store = None
