import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from streampack.base.jit import kernel, python
from tests.base.jit.tour import tour

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_every_kernel_gives_the_same_results_as_python(tmp_path):
    command = [sys.executable, "-m", "tests.base.jit.tour", tmp_path / "python", tmp_path / "found.json"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"STREAMPACK_KERNELS": "python"}, check=True)
    as_python, left_out = json.loads((tmp_path / "found.json").read_text())
    assert as_python == tour(tmp_path / "compiled")
    assert left_out == ["_rotate", "_round"]  # of the checksum, which Python takes from a library


@kernel
def accumulate(values):
    for at in range(1, len(values)):
        values[at] = (values[at - 1] + values[at]) // 2
    return values[-1], values[-1] > 0


def run(values, seconds=math.inf, meanwhile=lambda: None):
    return python.run(accumulate, (values,), seconds, meanwhile)


def test_results_have_the_types_that_numba_gives():
    assert [(type(each), each) for each in run(np.array([2, 4, 9], np.int32))] == [(int, 6), (bool, True)]


def test_a_run_in_which_numpy_overflows_is_undone():
    values = np.array([0, 100, 250, 250], np.uint8)
    with pytest.raises(python.UnfinishedError):
        run(values)
    assert values.tolist() == [0, 100, 250, 250]


def test_a_run_that_is_late_or_interrupted_is_undone():
    values, looks = np.arange(0, 200_000, 2), iter(range(3, -1, -1))
    with pytest.raises(python.UnfinishedError):
        run(values, seconds=0)

    def interrupt_soon():
        if not next(looks):
            assert values[5] != 10
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(values, meanwhile=interrupt_soon)
    assert (values == np.arange(0, 200_000, 2)).all() and not python.is_running()
