"""What a pass over a source delivers. Where that takes many indexes, it is stored for the next process."""

import contextlib

import numpy as np

from streampack.base.checks import FormatError, check
from streampack.base.container import Container, Format
from streampack.base.parallel import run_parts
from streampack.errors import StorageError
from streampack.plan.pieces import PassTotals, PieceTable

TOTALS_FORMAT = Format(b"SPTOTAL\0")
_WORTH_STORING = 64  # indexes


def source_totals(table: PieceTable, shards: range, url: str, processes: int = 1) -> PassTotals:
    """The URL must name all that decides them."""
    if sum(map(table.loses_tokens, shards)) < _WORTH_STORING:
        return table.totals_of(shards)
    with contextlib.suppress(StorageError, FormatError):  # a damaged file is made again
        stored = Container.from_buffer(TOTALS_FORMAT, table.catalog.storage.read(url)).get("totals", np.int64)
        check(len(stored) == len(PassTotals._fields), "it holds other totals")
        return PassTotals(*stored.tolist())
    size = -(-len(shards) // (1 if processes == 1 else 4 * processes))
    parts = [shards[at : at + size] for at in range(0, len(shards), size)]
    totals = PassTotals(*map(sum, zip(*run_parts(table.totals_of, parts, processes=processes), strict=True)))
    with contextlib.suppress(StorageError):  # it only saves time
        buffers = TOTALS_FORMAT.encode({}, {"totals": np.array(totals, np.int64)})
        table.catalog.storage.write(url, b"".join(buffers))
    return totals
