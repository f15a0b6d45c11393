"""Keeping the cycle collector away from work that makes many small objects and no cycles."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_A_COLLECTION = 100_000


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """Looking for cycles would take a tenth of the time of writing, and a quarter of opening many shards."""
    least, *older = gc.get_threshold()
    is_low = 0 < least < _OBJECTS_A_COLLECTION
    if is_low:
        gc.set_threshold(_OBJECTS_A_COLLECTION, *older)
    try:
        yield
    finally:
        if is_low:
            gc.set_threshold(least, *older)
