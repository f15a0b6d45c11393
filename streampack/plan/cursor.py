"""A place in the stream of packs that all ranks consume together."""

from typing import NamedTuple


class Cursor(NamedTuple):
    epoch: int
    position: int  # packs of this epoch that all ranks together have consumed
