"""The kernel cache, in fresh processes. They run a copy of the package's base, with two small kernels."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import streampack

pytestmark = pytest.mark.slow

TOLD = "is compiling its loops"
CALLEE = """
from streampack.base.jit import lean_kernel

@lean_kernel
def step(value):
    return value + 1
"""
CALLER = """
from streampack.base.jit import kernel
from streampack.callee import step

@kernel
def twice(value):
    return step(step(value))
"""
PRELUDE = """
import os, signal, sys, threading, time
from streampack.base import jit, waiting
from streampack.caller import step, twice

def report():
    print(twice(0), sum(sum(each.stats.cache_misses.values()) for each in (step, twice)), flush=True)

def while_compiling(action):
    '''It runs once, when the kernels' locks are held.'''
    actions = [action]
    waiting.listen_for_beats(lambda: actions and step.stats.cache_misses and actions.pop()())
"""
# What `report` prints: the result, and how many kernels this process has compiled.
COMPILED, LOADED = "2 2\n", "2 0\n"


class Installation:
    def __init__(self, root):
        self.root, self.package, self.cache = root, root / "streampack", root / "cache"
        self.processes = []
        (self.package / "base").mkdir(parents=True)
        for name in ("jit", "locks", "signals", "waiting"):
            shutil.copy(Path(streampack.__file__).parent / f"base/{name}.py", self.package / "base")
        for name, text in {"__init__": "", "callee": CALLEE, "caller": CALLER}.items():
            (self.package / f"{name}.py").write_text(text)

    def start(self, code="report()", **variables):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(self.cache)} | variables
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-B", "-c", PRELUDE + textwrap.dedent(code)]
        self.processes.append(subprocess.Popen(command, cwd=self.root, env=environment, text=True, **pipes))
        return self.processes[-1]

    def run(self, code="report()", **variables):
        """Returns what it printed, and how often it said that it compiles."""
        return finish(self.start(code, **variables))

    def start_stuck(self):
        stuck = self.start("while_compiling(lambda: (print(flush=True), input())); report()")
        assert stuck.stdout.readline() == "\n"
        return stuck

    def start_waiting(self):
        code = "said = []; waiting.listen_for_beats(lambda: said or said.append(print(flush=True))); report()"
        waiter = self.start(code)
        assert waiter.stdout.readline() == "\n"
        return waiter

    def files(self):
        return sorted(path for path in self.cache.glob("*/*/*") if path.suffix != ".lock")


def finish(process):
    output, errors = process.communicate("\n")
    assert process.returncode == 0, errors
    return output, errors.count(TOLD)


@pytest.fixture
def installed(tmp_path):
    yield (installation := Installation(tmp_path))
    for process in installation.processes:
        process.kill()
        process.wait()


def test_an_upgrade_that_changes_only_a_callee_gives_the_new_result(installed):
    assert installed.run() == (COMPILED, 1)
    assert installed.run() == (LOADED, 0)
    before = (callee := installed.package / "callee.py").stat()
    callee.write_text(CALLEE.replace("+ 1", "+ 3"))
    os.utime(callee, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert installed.run() == ("6 2\n", 1)


def test_code_for_another_type_cpu_or_check_of_bounds_is_not_used(installed):
    assert installed.run("report(); print(twice(0.5))") == (COMPILED + "2.5\n", 1)
    assert installed.run(NUMBA_CPU_NAME="generic") == (COMPILED, 1)
    assert installed.run(NUMBA_BOUNDSCHECK="1") == (COMPILED, 1)


def test_loading_sets_up_the_compiler_only_for_code_that_needs_its_symbols(installed):
    (installed.package / "more.py").write_text(
        "import numpy as np\nfrom streampack.base.jit import kernel\n"
        "@kernel\ndef ones(count): return np.ones(count)\n"
        "@kernel\ndef hashed(text): return hash(text)\n"
    )
    code = """
        from streampack.more import hashed, ones
        print(ones(3).sum(), "numba.np.linalg" in sys.modules, hashed("word") == hash("word"))
    """
    assert installed.run(code) == ("3.0 True True\n", 1)
    assert installed.run(code) == ("3.0 False True\n", 0)


def test_a_process_that_outlives_an_upgrade_stores_nothing(installed):
    assert installed.run("open('streampack/callee.py', 'a').write('# new'); report()") == (COMPILED, 1)
    assert installed.files() == []


def test_only_the_folders_that_were_used_last_are_kept(installed):
    installed.run()
    (ours,) = installed.cache.glob("*/*")
    os.utime(ours, (0, 0))
    for number in range(1, 20):
        (other := ours.with_name(str(number))).mkdir()
        os.utime(other, (number, number))
    assert installed.run() == (LOADED, 0)
    (installed.package / "new.py").touch()
    installed.run()
    kept = {path.name for path in ours.parent.iterdir()}
    assert len(kept) == 8 and kept > {ours.name, *map(str, range(14, 20))}


def test_damaged_files_are_compiled_and_stored_again(installed):
    installed.run()
    emptied, flipped = installed.files()
    emptied.write_bytes(b"")
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    assert installed.run() == (COMPILED, 1)
    assert installed.run() == (LOADED, 0)


def test_a_cache_that_cannot_be_written_only_costs_time(installed):
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)); report()"
    assert installed.run(full_disk) == (COMPILED, 1)
    assert installed.files() == []
    assert installed.run(NUMBA_CACHE_DIR=str(installed.package / "callee.py")) == (COMPILED, 1)


def test_without_the_variable_the_cache_lies_in_the_package(installed):
    installed.cache = installed.package / "__pycache__"
    installed.run(NUMBA_CACHE_DIR="")
    assert len(installed.files()) == 2


def test_ranks_that_start_together_compile_once(installed):
    first, second = installed.start_stuck(), installed.start_waiting()
    assert (finish(first), finish(second)) == ((COMPILED, 1), (LOADED, 0))


def test_neither_a_stuck_nor_a_dead_compiler_holds_others_up(installed):
    stuck = installed.start_stuck()
    assert installed.run("jit._LOCK_SECONDS = 0.1; report()") == (COMPILED, 1)
    for path in installed.files():
        path.unlink()
    waiter = installed.start_waiting()
    stuck.kill()
    assert finish(waiter) == (COMPILED, 1)


def test_ctrl_c_ends_a_wait_for_another_process(installed):
    installed.start_stuck()
    (waiter := installed.start_waiting()).send_signal(signal.SIGINT)
    assert waiter.communicate()[1].endswith("\nKeyboardInterrupt\n")
    assert installed.files() == []


def test_ctrl_c_while_compiling_is_a_keyboard_interrupt_and_loses_nothing(installed):
    code = """
        while_compiling(lambda: signal.raise_signal(signal.SIGINT))
        try:
            twice(0)
        except KeyboardInterrupt:
            report()
    """
    assert installed.run(code) == (COMPILED, 1)


def test_ctrl_c_in_a_call_is_a_keyboard_interrupt(installed):
    code = """
        import numpy as np
        two_arrays = jit.kernel(lambda size: (np.ones(size), np.ones(size, np.int32)))
        two_arrays(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while True:
                    two_arrays(10_000)
            except KeyboardInterrupt:
                pass
    """
    assert installed.run(code) == ("", 0)
    assert installed.files() == []  # the key does not cover a kernel from outside the package


def test_a_fork_keeps_no_lock_of_a_thread_that_compiles(installed):
    code = """
        has_begun, is_forking = threading.Event(), threading.Event()
        os.register_at_fork(before=is_forking.set)
        while_compiling(lambda: (has_begun.set(), is_forking.wait()))
        threading.Thread(target=twice, args=(0,)).start()
        has_begun.wait()
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            print(twice(0.5), flush=True)
            os._exit(0)
    """
    assert installed.run(code) == ("2.5\n", 1)


def test_a_kernel_shows_signs_of_life_all_through_its_compilation(installed):
    code = "beats = []; waiting.listen_for_beats(lambda: beats.append(1)); step(0); print(len(beats) > 20)"
    assert installed.run(code) == ("True\n", 1)
