import contextlib
import gc
import weakref

import pytest

from streampack.base.garbage import fewer_collections, loading_for_good


class Node:
    pass


def test_what_was_loaded_is_examined_by_no_young_collection_and_can_still_be_collected():
    if gc.get_freeze_count():
        pytest.skip("this Python starts with frozen objects")
    thresholds = gc.get_threshold()
    with loading_for_good():
        nodes = [Node() for _ in range(20_000)]
        nodes[0].all, first = nodes, weakref.ref(nodes[0])
    assert gc.get_threshold() == thresholds and not gc.get_freeze_count()
    del nodes
    gc.collect(0)
    assert first() is not None
    gc.collect()
    assert first() is None


def test_what_the_program_has_frozen_stays_frozen():
    gc.freeze()
    try:
        with loading_for_good():
            nodes = [Node() for _ in range(20_000)]
        assert gc.get_freeze_count() and any(each is nodes for each in gc.get_objects())
    finally:
        gc.unfreeze()


def test_work_that_overlaps_as_that_of_two_threads_does_leaves_the_thresholds_as_they_were():
    thresholds = gc.get_threshold()
    with contextlib.ExitStack() as later, fewer_collections():
        later.enter_context(loading_for_good())
    assert gc.get_threshold() == thresholds
