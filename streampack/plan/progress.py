"""Where a run stands. It says what has been read, and not how that came about, so it does not grow.

To replay the past instead, a state would have to keep every old filter and list of exclusions. The price is
that packs can be reordered only a little, since every sample that is out of order has to be listed.
"""

import dataclasses
import enum
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streampack.base.arrays import make_table, row_type
from streampack.plan.order import Interleaving


class Cursor(NamedTuple):
    epoch: int
    position: int  # packs of this epoch that all ranks together have consumed


PASS = 1_000_000  # passes are counted in millionths
SMALLEST_WINDOW, LARGEST_WINDOW = 1024, 8192
MAX_LANES, MAX_CHUNK_SAMPLES = 1 << 16, 1 << 22
_CHUNK_BUFFERS = 4
# A sample's position in its pass's order, and a span of its tokens. A `stop` of 0 is the sample's end.
SPAN = row_type(np.int64, "position", "start", "stop")


class Unread(NamedTuple):
    """The samples from `mark` on are unread, and those before it are read, except where `spans` differ.

    A span from 0 to 0 says that all of its sample differs. Any other is an unread part of a begun sample.
    The spans are sorted. They are bytes so that the whole can be a key.
    """

    mark: int
    spans: bytes = b""

    @property
    def table(self) -> np.ndarray:
        return np.frombuffer(self.spans, SPAN) if self.spans else make_table(SPAN, 0)

    @property
    def first(self) -> int:
        """The first position that it names."""
        return min(self.mark, int(self.table["position"][0])) if self.spans else self.mark

    @property
    def last(self) -> int:
        """The last position that it names."""
        return max(self.mark, int(self.table["position"][-1])) if self.spans else self.mark

    def lies_in(self, positions: range) -> bool:
        """Whether it names only these positions. The mark may also be their end."""
        edges = self.table["position"][[0, -1]].tolist() if self.spans else []
        return positions.start <= self.mark <= positions.stop and all(at in positions for at in edges)


class Stretch(NamedTuple):
    """Positions start..stop of an order that has keys of its own. Only converted states have these."""

    shards_key: int
    samples_key: int
    start: int
    stop: int


class Mixing(enum.IntEnum):
    """How the samples of several shards are put in order. States hold these numbers."""

    TURNS = 0  # the open shards take turns
    EVEN = 1  # as TURNS, but a smaller shard takes fewer, so that all end together
    FULL = 2  # all samples are shuffled together
    CHUNKS = 3  # runs of neighbouring samples are shuffled, and the samples within each


class PassOrder(NamedTuple):
    """The order in which a pass reads shards first..end of a source. Appended shards get a further one."""

    first: int
    end: int
    key: int
    interleaving: Interleaving
    lanes: int
    window: int = SMALLEST_WINDOW  # samples that are shuffled among themselves, after the shards' turns
    # Where the source began the pass in a pool, the samples in each shard of the paths around it. Those
    # shards keep their places in the order, and are passed over.
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    stretches: tuple[Stretch, ...] = ()  # if there are any, they are the lanes
    mixing: Mixing = Mixing.TURNS
    chunk: int = 0  # the samples in each, under `Mixing.CHUNKS`
    chunk_key: int = 0  # shuffles the samples within each, and is the same in every pass

    @property
    def buffers(self) -> int:
        """Those that share the room for waiting samples. No count of lanes may change a chunk's packs."""
        return _CHUNK_BUFFERS if self.chunk else self.lanes


class LaneProgress(NamedTuple):
    """`anchor` is what was unread when the lane's open segment was packed, and `packs` have left it since."""

    anchor: Unread
    packs: int = 0


class SourceProgress(NamedTuple):
    passes: int = 0  # that have ended
    pass_order: PassOrder | None = None  # None until the pass begins
    lanes: tuple[LaneProgress, ...] = ()
    tokens: int = 0  # given in the whole run
    pass_tokens: int = 0  # given in the open pass
    weight: int = 0  # 0 once it has given what it may
    deficit: int = 0  # how far it is behind its share, in tokens times the sum of the weights
    epoch_began: int = -1  # its passes, in millionths, when the epoch began; -1 if it goes by weight
    turn: int = 0  # the lane that gives the next pack, in an order of chunks

    def repacked(self, unread: Sequence[Unread]) -> "SourceProgress":
        """The same progress, with segments that begin at what is unread now."""
        return self._replace(lanes=tuple(map(LaneProgress, unread)))

    def after_giving(self, tokens: int) -> "SourceProgress":
        return self._replace(tokens=self.tokens + tokens, pass_tokens=self.pass_tokens + tokens)

    def after_its_pass(self) -> "SourceProgress":
        return self._replace(passes=self.passes + 1, pass_tokens=0, pass_order=None, lanes=(), turn=0)

    def narrowed(self, old_width: int, new_width: int) -> "SourceProgress":
        """The progress with a deficit of as many packs as before: narrow packs do not repay a wide one."""
        return self._replace(deficit=self.deficit * new_width // old_width) if new_width < old_width else self

    def resized(self, old_size: int, new_size: int) -> "SourceProgress":
        """The progress at the same fraction of a pass, now that a pass has another number of tokens."""
        return self._replace(pass_tokens=self.pass_tokens * new_size // old_size) if old_size else self


@dataclasses.dataclass(frozen=True)
class Progress:
    sources: tuple[SourceProgress, ...]
    cursor: Cursor = Cursor(0, 0)  # noqa: RUF009
    tokens: int = 0  # given by all sources in the whole run, as the next ones are in the epoch and the phase
    epoch_tokens: int = 0
    weighted_tokens: int = 0  # of the epoch's, those from sources that go by weight
    phase: int = 0
    phase_tokens: int = 0
    # Numbers of packs, in rising order, each with how many of the ended epochs had so many. A run that began
    # in an earlier release counts only its later epochs.
    epoch_lengths: tuple[tuple[int, int], ...] = ()
    # Whether passes that begin in this epoch are ordered by `Mixing.TURNS`. An epoch that was saved by a
    # release with no other order so keeps its samples, though it may end within a later pass.
    takes_turns: bool = False
    batch_size: int = 0  # the largest global one, if large sources are read in chunks; it decides their lanes
    # Only where phases set batch sizes: each phase's global one, where each after the first began, and a
    # position in this epoch at which a step of the present phase begins.
    step_sizes: tuple[int, ...] = ()
    phase_starts: tuple[Cursor, ...] = ()
    step_start: int = 0

    @property
    def step_size(self) -> int:
        """The present phase's global batch size, or 0 if the packs do not depend on it."""
        return self.step_sizes[self.phase] if self.step_sizes else self.batch_size

    @property
    def rest_of_step(self) -> int:
        """The packs that the open step lacks, where phases set batch sizes."""
        ahead = self.step_start - self.cursor.position
        return max(ahead, ahead % max(self.step_size, 1)) if self.step_sizes else 0

    def at_a_step(self) -> "Progress":
        """The progress of a run that goes on from here with a new step, whatever size its last ones had."""
        return dataclasses.replace(self, step_start=self.cursor.position if self.step_sizes else 0)

    def after(
        self, sources: tuple[SourceProgress, ...], packs: int, tokens: int, weighted: int
    ) -> "Progress":
        """The progress after so many more packs and tokens, of which `weighted` go by weight."""
        return dataclasses.replace(
            self,
            sources=sources,
            cursor=Cursor(self.cursor.epoch, self.cursor.position + packs),
            tokens=self.tokens + tokens,
            epoch_tokens=self.epoch_tokens + tokens,
            weighted_tokens=self.weighted_tokens + weighted,
            phase_tokens=self.phase_tokens + tokens,
        )

    def in_epoch(self, epoch: int) -> "Progress":
        """The progress once this epoch has ended here, and any others before `epoch` were empty."""
        lengths = Counter(dict(self.epoch_lengths))
        lengths += Counter([self.cursor.position]) + Counter({0: epoch - self.cursor.epoch - 1})
        return dataclasses.replace(
            self,
            cursor=Cursor(epoch, 0),
            epoch_lengths=tuple(sorted(lengths.items())),
            takes_turns=False,
            step_start=0,
        )
