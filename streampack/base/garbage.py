"""Keeping the cycle collector away from work that makes many small objects and no cycles."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_A_COLLECTION, _OBJECTS_OF_A_LOADING = 100_000, 1_000_000


@contextlib.contextmanager
def fewer_collections(objects: int = _OBJECTS_A_COLLECTION) -> Iterator[None]:
    """Looking for cycles would take a tenth of the time of writing, and a quarter of opening many shards."""
    least, *older = gc.get_threshold()
    is_low = 0 < least < _OBJECTS_A_COLLECTION  # or else another thread may be here, and will restore it
    if is_low:
        gc.set_threshold(objects, *older)
    try:
        yield
    finally:
        if is_low:
            gc.set_threshold(least, *older)


@contextlib.contextmanager
def loading_for_good() -> Iterator[None]:
    """What is made here stays, as modules do, so it joins the oldest generation without being examined."""
    with fewer_collections(_OBJECTS_OF_A_LOADING):
        yield
        if gc.get_count()[0] > _OBJECTS_A_COLLECTION // 10 and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
