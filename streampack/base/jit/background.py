"""One process for each kernel cache, which compiles what any process has asked for.

A request is a file in that cache. The compiler ends when none is left, or with the process that started it.
"""

import atexit
import contextlib
import fcntl
import hashlib
import os
import pickle
import pkgutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from streampack.base.jit import locks

_ENDING = ".request"
_SECONDS_BETWEEN_TRIES = 0.25
_MOST_STARTS = 32  # by one process, in case the compiler cannot run here
saving = threading.Lock()  # held while the cache is written, which must not be cut short


class Requests:
    """Those of this process. None is sent before `send`, so that a short run starts no compiler."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._files: dict[tuple[str, Any], Path | None] = {}  # None until it is sent
        self._forget_compiler()
        os.register_at_fork(after_in_child=self._forget_compiler)
        atexit.register(self._end_compiler)

    def _forget_compiler(self) -> None:
        if compiler := getattr(self, "_compiler", None):
            compiler.returncode = 0  # it is no child of this process
        self._compiler: subprocess.Popen[bytes] | None = None
        self._starts, self._next_try = 0, 0.0

    def add(self, name: str, signature: Any) -> None:
        self._files.setdefault((name, signature), None)

    def is_open(self, name: str, signature: Any) -> bool:
        file = self._files.get((name, signature))
        return file is not None and os.path.exists(file)

    def send(self) -> None:
        """And see to it that a compiler runs. Whatever fails here only leaves the compiling to the caller."""
        with contextlib.suppress(OSError):
            for request in [request for request, file in list(self._files.items()) if file is None]:
                self._files[request] = self._write(*request)
            if time.monotonic() >= self._next_try:
                self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
                self._start_compiler()

    def _write(self, name: str, signature: Any) -> Path:
        digest = hashlib.sha256(f"{name}{signature}".encode()).hexdigest()[:16]
        file, partial = self._folder / f"{digest}{_ENDING}", self._folder / os.urandom(8).hex()
        if not file.exists():
            partial.write_bytes(pickle.dumps((name, signature)))
            partial.replace(file)
        return file

    def _start_compiler(self) -> None:
        if self._starts == _MOST_STARTS or not sys.executable or not _requests_in(self._folder):
            return
        if (lock := locks.take(str(self._folder / "compiler.lock"), fcntl.LOCK_EX)) is None:
            return
        try:
            self._end_compiler()
            self._starts += 1
            self._compiler = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as this; this.main()", self._folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[lock],
                start_new_session=True,
            )
        finally:
            os.close(lock)

    def _end_compiler(self) -> None:
        compiler, self._compiler = self._compiler, None
        if compiler:
            # Closing the pipe is not enough, since forks may hold it open. Writing to a dead one is a signal.
            with contextlib.suppress(subprocess.TimeoutExpired):
                compiler.communicate(b"\n" if compiler.poll() is None else None, timeout=2)


def _requests_in(folder: Path) -> list[Path]:
    """The oldest first."""
    found = []
    for file in folder.glob(f"*{_ENDING}"):
        with contextlib.suppress(FileNotFoundError):
            found.append((file.stat().st_mtime_ns, file))
    return [file for _, file in sorted(found)]


def _end_with_parent() -> None:
    os.read(0, 1)
    with saving:
        os._exit(0)


def main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while files := _requests_in(Path(sys.argv[1])):
        with contextlib.suppress(Exception):  # whoever asked meets the error when it compiles by itself
            name, signature = pickle.loads(files[0].read_bytes())  # as numba reads the rest of this folder
            pkgutil.resolve_name(name).compile(signature)
        files[0].unlink(missing_ok=True)
