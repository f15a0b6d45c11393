"""What a pass over a source delivers. Where that takes many indexes, it is stored for the next process."""

import contextlib

import numpy as np

from streampack.base.checks import FormatError, check
from streampack.base.container import Container, Format
from streampack.errors import StorageError
from streampack.plan.pieces import PassTotals, PieceTable

TOTALS_FORMAT = Format(b"SPTOTAL\0")
_WORTH_STORING = 64  # indexes


def source_totals(table: PieceTable, shards: range, url: str) -> PassTotals:
    """The URL must name all that decides them."""
    if sum(map(table.loses_tokens, shards)) < _WORTH_STORING:
        return table.totals_of(shards)
    with contextlib.suppress(StorageError, FormatError):  # a damaged file is made again
        stored = Container.from_buffer(TOTALS_FORMAT, table.catalog.storage.read(url)).get("totals", np.int64)
        check(len(stored) == len(PassTotals._fields), "it holds other totals")
        return PassTotals(*stored.tolist())
    found = table.totals_of(shards)
    with contextlib.suppress(StorageError):  # it only saves time
        buffers = TOTALS_FORMAT.encode({}, {"totals": np.array(found, np.int64)})
        table.catalog.storage.write(url, b"".join(buffers))
    return found
