"""The peers as contenders in a race. Each is a process in its own environment, which waits for its turn."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

from benchmarks.peers.child import Work
from benchmarks.peers.environments import PEERS, python_of

_LEAST_SHARE = 0.99  # of the tokens; peers drop what does not fill a row


class _Contender:
    """A call is one epoch, and returns its tokens."""

    def __init__(self, name, process, tokens):
        self._name, self._process, self._tokens = name, process, tokens
        self.way = self._answer()

    def _answer(self):
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self._name} ended with status {self._process.wait()}; its error is above.")
        return line.strip()

    def __call__(self):
        print(file=self._process.stdin, flush=True)
        if not _LEAST_SHARE * self._tokens <= (tokens := int(self._answer())) <= self._tokens:
            raise RuntimeError(f"{self._name} gave {tokens:,} of {self._tokens:,} tokens.")
        return tokens


@contextlib.contextmanager
def running_peers(prefix, folder, width, batch_size, vocab_size, names=PEERS, id_bytes=4):
    """Contenders by name, on a Megatron pair. They keep their files under `folder`."""
    contenders, tokens = {}, os.path.getsize(f"{prefix}.bin") // id_bytes
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONWARNINGS": "ignore"}
    with contextlib.ExitStack() as stack:
        for name in names:
            peer = PEERS[name]
            if (python := python_of(name)) is None:
                print(f"{name} is left out. `python -m benchmarks.peers` makes its environment.")
                continue
            (own := Path(folder, peer.script)).mkdir(parents=True)
            work = Work(str(prefix), str(own), width, batch_size, vocab_size)
            process = subprocess.Popen(
                [python, "-m", f"benchmarks.peers.{peer.script}", json.dumps(work)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=environment,
            )
            contenders[name] = _Contender(name, stack.enter_context(process), tokens)
            print(f"{name} is fastest under {contenders[name].way}.")
        yield contenders
