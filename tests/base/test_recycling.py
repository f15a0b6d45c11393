import numpy as np

from streampack.base.recycling import Recycler


def test_memory_is_used_again_only_when_its_last_view_is_gone():
    memory = Recycler()
    first = memory.take(100, np.int32)
    address, view = first.ctypes.data, memoryview(first[10:].view(np.uint8)[::2].view())
    del first
    second = memory.take(100, np.int32)
    assert second.ctypes.data != address
    del view
    assert memory.take(390).ctypes.data == address


def test_it_keeps_little_of_what_never_fits_again():
    memory = Recycler()
    for power in range(14):
        assert len(memory.take(3**power)) == 3**power
    assert len(memory._memory) <= 5 and len(memory.take(0)) == 0
