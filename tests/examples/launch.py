"""Running the examples, in this process or in new ones."""

import contextlib
import importlib
import io
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]


def printed_losses(text):
    return [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)$", text, re.MULTILINE)]


def call_example(name, *arguments):
    """What its `main` returns, and what it prints."""
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
        example = importlib.import_module(name)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return example.main(list(map(str, arguments))), output.getvalue()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def python(*arguments, **variables):
    """A process whose output is piped. It and its workers are gone when the block ends."""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""} | variables,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # which torchrun passes on to its ranks


def run_python(*arguments, **variables):
    with python(*arguments, **variables) as process:
        output, _ = process.communicate()
    assert process.returncode == 0, output
    return output
