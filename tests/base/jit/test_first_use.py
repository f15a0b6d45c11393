"""Processes with an empty kernel cache."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[3]
TOLD = "is compiling its loops"
PRELUDE = """
import fcntl, os, sys, time
import numpy as np, psutil
from streampack.base.arrays import convert, copy_bytes
from streampack.base.jit import kernels, locks

def call():
    out, one = np.zeros(3, np.uint8), np.ones(1, np.int64)
    copy_bytes(np.arange(5, dtype=np.uint8), 2 * one, 2 * one, out, one)
    assert out.tolist() == [0, 2, 3]

def compiled_here():
    return sum(sum(each.stats.cache_misses.values()) for each in (convert, copy_bytes))
"""


@pytest.fixture
def start(tmp_path):
    def start(code, mode="auto"):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "STREAMPACK_KERNELS": mode}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-W", "error", "-c", PRELUDE + textwrap.dedent(code)]
        return subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes)

    return start


def test_a_short_run_compiles_nothing_starts_nothing_and_says_nothing(start, tmp_path):
    code = "kernels._START_SECONDS = 99; call(); print(copy_bytes.signatures, psutil.Process().children())"
    assert start(code).communicate() == ("[] []\n", "")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_ranks_go_on_as_python_until_one_compiler_has_served_them_all(start, tmp_path):
    code = """
        kernels._START_SECONDS, kernels._KERNEL_SECONDS, kernels._TELL_SECONDS = 0, 999, 999
        calls = 0
        while not copy_bytes.signatures:
            call()
            calls += 1
            time.sleep(0.05)
        print(calls > 1, compiled_here())
    """
    assert [rank.communicate() for rank in [start(code), start(code)]] == [("True 0\n", "")] * 2
    assert len(list(tmp_path.rglob("*.nbc"))) == 2 and not list(tmp_path.rglob("*.request"))


@pytest.mark.slow
def test_ranks_that_cannot_go_on_say_so_once_and_compile_once(start):
    code = "kernels._KERNEL_SECONDS = 0; print(flush=True); input(); call(); call(); print(compiled_here())"
    ranks = [start(code), start(code)]
    assert [rank.stdout.readline() for rank in ranks] == ["\n", "\n"]
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    answers = [rank.communicate() for rank in ranks]
    (idle, _), busy = sorted((out, errors.count(TOLD)) for out, errors in answers)
    assert (idle, busy) == ("0\n", ("2\n", 1))


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_the_compiler_ends_with_the_process_that_started_it(start, tmp_path, is_killed):
    code = """
        kernels._START_SECONDS = 0
        locks.take(f"{copy_bytes._stem}lock", fcntl.LOCK_EX)  # so that the compiler cannot finish
        call()
        print(psutil.Process().children()[0].pid, flush=True)
        input()
    """
    with start(code) as process:
        compiler = psutil.Process(int(process.stdout.readline()))
        if is_killed:
            process.kill()
        assert process.communicate("\n")[1] == ""
    with contextlib.suppress(psutil.NoSuchProcess):
        while compiler.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)
    assert list(tmp_path.rglob("*.request"))


def test_a_compiler_that_cannot_run_leaves_the_work_to_the_caller(start):
    code = """
        kernels._START_SECONDS, kernels._KERNEL_SECONDS, sys.executable = 0, 0.01, "/no/such/python"
        while not copy_bytes.signatures:
            call()
        print(compiled_here())
    """
    out, errors = start(code).communicate()
    assert out == "2\n" and errors.count("\n") == errors.count(TOLD) == 1


def test_an_unknown_mode_is_refused(start):
    assert "STREAMPACK_KERNELS is 'fast'. Choose from" in start("", "fast").communicate()[1]
