"""Sources in which every token says where it came from, and a slow, obvious account of a run."""

import json
import struct

import numpy as np

from streampack import PackedLoader, ShardWriter
from streampack.loader.feed.feed import open_planner
from streampack.plan import chunks, planner, source
from streampack.plan.cutting import PassTotals
from streampack.plan.stream import PackStream

SPAN = 1000  # token t of sample n is n * SPAN + t


def write_source(folder, lengths, first=0, per_shard=20, **options):
    """Samples first, first + 1, ... with a `score` of n % 10. Returns their lengths by number."""
    with ShardWriter(folder, max_shard_samples=per_shard, index_columns=["score"], **options) as writer:
        for number, length in enumerate(lengths, first):
            ids = number * SPAN + np.arange(length)
            writer.write({"__key__": f"n{number}", "input_ids": ids, "score": number % 10})
    return dict(enumerate(lengths, first))


def config_of(sources, width=64, loader=(), packing=(), **data):
    """`sources` maps each name to its folder, or to its folder and further keys."""
    entries = [
        {"name": name, "path": str(own[0]), **own[1]}
        if isinstance(own, tuple)
        else {"name": name, "path": str(own)}
        for name, own in sources.items()
    ]
    return {
        "data": {"sources": entries, **data},
        "packing": {"max_input_seq_length": width, "overlong": "split", **dict(packing)},
        "loader": {"batch_size": 4, **dict(loader)},
    }


def open_stream(config):
    return PackStream(open_planner(config))


def pieces_of(batch):
    """The source's number, first token and length of each sequence, in order."""
    real = batch.sequences.real()
    firsts = batch.input_ids.flatten()[real.start.tolist()].tolist()
    return list(zip(batch.source_ids.tolist(), firsts, real.length.tolist(), strict=True))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def without_course(state):
    """Where a state stands, without how its run came there."""
    fingerprint, _, text = state["data"]["fingerprint"].partition(" ")
    kept = {key: value for key, value in json.loads(text).items() if key != "course"}
    text = json.dumps(kept, separators=(",", ":"))
    return state | {"data": state["data"] | {"fingerprint": f"{fingerprint} {text}"}}


def restored(config, state, **options):
    loader = PackedLoader(config, **options)
    loader.load_state_dict(state)
    return loader


class Ledger:
    """One source's tokens. A token may come again only once the pass owes none.

    A pass owes what has been selected all along, and what was appended while it owed anything. What a
    wider filter admits may come in this pass or only in the next.
    """

    def __init__(self):
        self.allowed, self.owed, self.seen, self.passes = set(), set(), set(), 0
        self.next_owed = set()

    def select(self, lengths, appended=()):
        self.allowed = {n * SPAN + t for n, length in lengths.items() for t in range(length)}
        new = {token for token in self.allowed if token // SPAN in appended} if self.owed else set()
        self.next_owed = set(self.allowed) if self.owed else self.next_owed & self.allowed
        self.owed = (self.owed & self.allowed | new) if self.seen else set(self.allowed)

    def receive_step(self, pieces):
        """A step's packs have no order, so what is owed counts first."""

        def turn(piece):
            first, length = piece
            return not self.owed.issuperset(range(first, first + length)), first in self.seen, -length

        pieces = list(pieces)
        while pieces:
            pieces.remove(piece := min(pieces, key=turn))
            self.receive(*piece)

    def receive(self, first, length):
        tokens = set(range(first, first + length))
        assert tokens <= self.allowed, f"sample {first // SPAN} is not selected"
        if tokens & self.seen:
            assert not self.owed, f"{first} came again before {sorted(self.owed)[:3]} came once"
            self.owed, self.seen, self.passes = self.next_owed, set(), self.passes + 1
        self.next_owed = set(self.allowed) if self.owed else self.next_owed - tokens
        self.owed -= tokens
        self.seen |= tokens


def write_sparse(prefix, lengths):
    """A Megatron pair with a real index. Its tokens take no room, and are 0 but for the first."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    starts, count = np.cumsum(lengths) - lengths, len(lengths)
    columns = lengths.astype("<i4"), 4 * starts.astype("<i8"), np.arange(count + 1, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, count, count + 1)
    prefix.with_suffix(".idx").write_bytes(header + b"".join(column.tobytes() for column in columns))
    with prefix.with_suffix(".bin").open("wb") as tokens:
        tokens.write(struct.pack("<i", int(lengths.sum()) % 1000))
        tokens.truncate(4 * int(lengths.sum()))


def shrink_chunks(monkeypatch):
    """Any source is large, a chunk has about three packs, and a step of two packs reads chunks."""
    monkeypatch.setattr(source, "_SMALL", PassTotals(0, 0))
    monkeypatch.setattr(planner, "MIN_BATCH_SIZE", 2)
    for name, value in {"_CHUNK_PACKS": 3, "_MIN_CHUNK_TOKENS": 1, "_MIN_CHUNKS": 2, "_MIN_LANES": 6}.items():
        monkeypatch.setattr(chunks, name, value)
