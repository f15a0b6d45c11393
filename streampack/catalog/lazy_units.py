"""What the planner knows of a source that is tokenised as it is read. `catalog/lazy.py` does the work."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from streampack.errors import ConfigError, Option
from streampack.formats.shard import OpenedPath
from streampack.formats.tar.numbered import NumberedShard


class NoTotalsError(ConfigError, TypeError):
    """It is a TypeError, since `list` and the like ask for a length, and go on without one only then."""

    @classmethod
    def of(cls, subject: str, names: Sequence[str]) -> "NoTotalsError":
        return cls(
            f"{subject} needs all of the data tokenised, but {names[0]} has "
            + Option("prepare.lazy", True)
            + ". Do without it, as by training for a number of steps, or turn that option off."
        )


class LazyUnits(Protocol):
    """Units go by their numbers in the source, and each array has a value for each."""

    name: str
    recipe: str  # a digest of its template and options, which a resumed run may change
    sample: list[int]  # the units that were checked at the start
    sizes: np.ndarray  # in bytes of their files
    file_of: np.ndarray
    is_small_head: np.ndarray  # whether it is a small one that begins its file
    is_sequential: np.ndarray  # whether it is reached only through all of its file before it
    rejected: dict[int, int]  # the records that were set aside, in the units that this process has met

    def start(self, numbers: Sequence[int], later: Sequence[int] = ()) -> None:
        """Tokenise these in the background, and after a moment the `later` ones. Give up any others."""

    def stop(self) -> None: ...

    def fill(self, processes: int, ray_address: str | None) -> None:
        """Tokenise all that the cache lacks, now."""

    def shards_of(self, number: int) -> list[NumberedShard]:
        """Return the unit's one shard, or none if it has no sample. It is written now if it has to be."""

    def is_open(self, number: int) -> bool:
        """Whether `shards_of` has its answer at hand."""

    def warn_of_rejects(self, number: int) -> None: ...

    def as_path(self, shards: list[Any]) -> OpenedPath:
        """Return some of its shards, or their stand-ins, with what all of them have in common."""
