import numpy as np
import pytest

from streampack.base.arrays import as_matrix, make_table
from streampack.plan.narrow_pieces import NarrowPieces
from streampack.plan.packs import PIECE, WHOLE_GROUP


@pytest.mark.parametrize("top", [0, 1, 0xFFFE, 0xFFFF, 0x10000, 2**31 - 1])
def test_any_run_of_narrowed_pieces_comes_back_as_it_was(top):
    rows = np.random.default_rng(top).choice([0, top // 2, top], (50, len(PIECE))).astype(np.int32)
    pieces = rows.reshape(-1).view(PIECE)
    pieces["start"][7] = WHOLE_GROUP
    narrow = NarrowPieces.of(pieces)
    for first, end in [(0, 50), (3, 20), (49, 50), (50, 50)]:
        narrow.widen(first, back := np.empty((end - first, len(PIECE)), np.int32))
        assert back.tolist() == as_matrix(pieces)[first:end].tolist()


def test_whole_samples_of_one_shard_take_four_bytes_each():
    lengths = np.arange(1000) * 8 + 1
    columns = {"length": lengths, "loss": lengths - 1, "slots": lengths}
    pieces = make_table(PIECE, 1000, shard=70_000, sample=100_000 + np.arange(1000), **columns)
    assert NarrowPieces.of(pieces).planes.nbytes == 4000
