"""Stopping ranks that read different streams, through the process group's store.

The first rank to reach a point leaves its view in the store, and each later one compares. So no collective
is called and nobody waits. Loaders are paired across ranks by the order in which their first loops go past
one batch, so a rank may make or look at a loader alone. Datasets, which loop in workers, are paired by the
order in which they were made.
"""

import contextlib
import datetime
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

from streampack.batch.packed import PackedBatch
from streampack.errors import ConfigError
from streampack.loader.ranks import Place, has_group
from streampack.models.mesh import batch_digest
from streampack.plan.progress import Cursor
from streampack.plan.settings import differences, shortened

_paired: Counter[str] = Counter()
_CONNECT = datetime.timedelta(seconds=2)
_KEPT_WEIGHTS = 1024  # calls of `set_weights`, in the store
_WEIGHT_CHECK_STEPS = 64  # so often a rank asks whether another has set weights alone
_SAME_WEIGHTS = "Call set_weights on all ranks at the same step, with numbers that were reduced over them."


def _place(cursor: Cursor) -> str:
    return f"epoch {cursor.epoch:,} after {cursor.position:,} packs"


class Agreement:
    """Raises if this rank's settings (`view`) or its place in the stream differ from another rank's.

    It does nothing without a process group, or once the store has failed. It may go to other processes.
    """

    def __init__(
        self, place: Place, group: Any, view: Mapping[str, Any], *, is_dataset: bool = False
    ) -> None:
        self._place, self._view = place, json.loads(json.dumps(view))
        self._loops, self._last_start, self._last_costs = 0, Cursor(-1, 0), ""
        self._weights_set = 0  # how often
        self._store: Any = None
        self._address: tuple[Any, ...] | None = None  # until the store has been looked for
        self._owner: int | None = os.getpid()
        members = dist.get_process_group_ranks(group) if group is not None else []
        is_part = bool(members) and len(members) < dist.get_world_size()
        self._peers = f"{'dataset' if is_dataset else 'loader'}/{place.world_size}/{members[:2] * is_part}"
        # In a mesh, all ranks compare, and several may be one data-parallel rank.
        self._rank, self._has_peers = place.rank, False
        self._digest: int | None = None  # of the last batch, until it is compared
        if (mesh := place.mesh) is not None:
            self._rank, self._peers = dist.get_rank(), f"{self._peers}/mesh/{mesh.members}"
            self._has_peers = any(each.role != "data" for each in mesh.dimensions)
        self._prefix = self._next_prefix() if is_dataset else ""

    def _next_prefix(self) -> str:
        """torchrun's store may outlast a restart of its workers."""
        _paired[self._peers] += 1
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        return f"streampack/{restarts}/{self._peers}/{_paired[self._peers]}"

    def join(self) -> None:
        """Call it before each loop, since the process group may have been made after the loader."""
        self._place.check()
        is_alone = self._place.world_size == 1 and not self._has_peers
        if self._address is not None or is_alone or not has_group():
            return
        self._store, self._address = dist.distributed_c10d._get_default_store(), ()
        while isinstance(self._store, dist.PrefixStore):
            self._store = self._store.underlying_store
        if isinstance(self._store, dist.TCPStore):
            self._address = self._store.host, self._store.port
        elif isinstance(self._store, dist.FileStore):
            self._address = (self._store.path,)  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        self.join()  # a spawned worker has no process group to ask
        return vars(self) | {"_store": None, "_owner": None}

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            # A fork must neither use nor close its parent's connection.
            if self._owner != os.getpid() and self._address is not None:
                self._owner, self._inherited, self._store = os.getpid(), self._store, None
                self._store = self._connect()
            yield self._store
        except RuntimeError:  # its host has ended, as rank 0 may before the others
            self._store = None

    def _connect(self) -> Any:
        with contextlib.suppress(RuntimeError):
            if self._address and len(self._address) == 2:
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

    def _error(self, other: int, problem: str) -> ConfigError:
        return ConfigError(
            f"Rank {self._rank} and rank {other} read different streams, so some samples would be "
            f"repeated and others lost: {problem}"
        )

    def compare_settings(self) -> None:
        if self._address is None:
            return
        self._prefix = self._prefix or self._next_prefix()
        if (first := self._first("view", self._view)) and (
            changes := differences(first[1], self._view, f"on rank {first[0]}", "here")
        ):
            raise self._error(
                first[0],
                f"{'; '.join(changes)}. Give all ranks the same data and settings, the seed included, and "
                "use their loaders in the same order. For a loader that is one rank's alone, pass rank=0, "
                "world_size=1; for one that some ranks share, their process_group.",
            )

    def began(self, start: Cursor, left: tuple[Cursor, int] | None, costs: str) -> None:
        """Call it once a loop asks for its second batch, since taking only one may be just a look.

        `left` is the start and the steps of the loop before it, if that was left early. The `costs` by which
        packs are dealt follow the model, and so may change from one loop to the next.
        """
        if self._address is None:
            return
        self.compare_settings()
        if left and left[0] == self._last_start:
            self.left(*left)
        if (start, costs) == (self._last_start, self._last_costs):
            return
        if (first := self._first(f"loop/{self._loops}", start)) and Cursor(*first[1]) != start:
            raise self._error(
                first[0],
                f"this loop began at {_place(start)} here, and at {_place(Cursor(*first[1]))} on rank "
                f"{first[0]}. Restore the same state on all ranks, and use loader.peek() to look at a batch.",
            )
        self.compare_costs(costs)
        self._loops, self._last_start, self._last_costs = self._loops + 1, start, costs

    def compare_costs(self, costs: str) -> None:
        if self._prefix and (first := self._first(f"costs/{self._loops}", costs)) and first[1] != costs:
            raise self._error(
                first[0],
                f"packs are dealt by the cost {first[1]} on rank {first[0]}, and by {costs} here. Give all "
                "ranks the same model=, or none; or set the same loader.cost on all.",
            )

    def note(self, batch: PackedBatch | None, step: int) -> None:
        """Take a digest of a loop's batches 1, 2, 4 and so on, before the user can change them."""
        self._digest = None
        if self._has_peers and batch is not None and step.bit_count() == 1:
            self._digest = batch_digest(batch)

    def goes_on(self, start: Cursor, steps: int, cursor: Cursor) -> None:
        """Call it whenever the loop from `start` asks for a further batch. It seldom asks the store."""
        is_due = steps.bit_count() == 1
        if is_due and steps > 1:
            self.passed(start, steps)
        if is_due or not steps % _WEIGHT_CHECK_STEPS:
            self.kept_weights(cursor)
        self._compare_batch(cursor)

    def _compare_batch(self, after: Cursor) -> None:
        """Equal settings may still give the ranks of a replica different batches, as a transform can."""
        if self._digest is None or not self._prefix:
            return
        first = self._first(f"batch/{self._loops}/{after}/{self._place.rank}", self._digest)
        if first and first[1] != self._digest:
            raise ConfigError(
                f"Rank {self._rank} and rank {first[0]} are one replica in the mesh, so they need equal "
                f"batches, but those that end at {_place(after)} differ. Give them the same transform, with "
                "no randomness of its own."
            )

    def set_weights(self, cursor: Cursor, weights: tuple[float, ...]) -> None:
        """Compare a call of `set_weights` with the same one of the other ranks."""
        self.join()
        if not self._prefix:
            self.compare_settings()
        count, ours = self._weights_set, [list(cursor), list(weights)]
        if first := self._first(f"weights/{count}", ours):
            if first[1] != ours:
                at, theirs = Cursor(*first[1][0]), shortened(first[1][1])
                raise self._error(
                    first[0],
                    f"the weights are set to {shortened(weights)} at {_place(cursor)} here, and to {theirs} "
                    f"at {_place(at)} on rank {first[0]}. {_SAME_WEIGHTS}",
                )
            with self._connection() as store:
                if store is not None and first[0] == self._rank and count >= _KEPT_WEIGHTS:
                    store.delete_key(f"{self._prefix}/weights/{count - _KEPT_WEIGHTS}")
        self._weights_set += 1

    def kept_weights(self, cursor: Cursor) -> None:
        """This rank has come as far as the cursor without a further call of `set_weights`."""
        with self._connection() as store:
            key = f"{self._prefix}/weights/{self._weights_set}"
            if store is not None and store.check([key]):
                other, (at, _) = json.loads(store.get(key))
                if Cursor(*at) < cursor:
                    problem = f"rank {other} set weights at {_place(Cursor(*at))}, and this one did not."
                    raise self._error(other, f"{problem} {_SAME_WEIGHTS}")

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
                    raise self._error(
                        other,
                        f"rank {other} left the loop from {_place(start)} early and began another, while it "
                        "goes on here. Use PackedLoader's peek() to look at a batch on one rank.",
                    )
