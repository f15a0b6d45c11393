"""What a peer's process does. It imports nothing of Streampack's."""

import json
import os
import sys
import time
from typing import NamedTuple

import numpy as np


class Work(NamedTuple):
    prefix: str  # of a Megatron pair with int32 ids
    folder: str  # the peer's own
    width: int
    batch_size: int
    vocab_size: int

    def documents(self):
        tokens = np.asarray(np.memmap(f"{self.prefix}.bin", np.int32, "r"))
        (count,) = np.fromfile(f"{self.prefix}.idx", np.uint64, 1, offset=18)
        lengths = np.fromfile(f"{self.prefix}.idx", np.int32, int(count), offset=34)
        return np.split(tokens, np.cumsum(lengths)[:-1])


def serve(ways_of):
    """Answer each line of input with the tokens of one epoch.

    `ways_of` takes the work, and gives functions by name that each run an epoch and return its tokens. The
    fastest is used, and its name is the first answer.
    """
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the peer prints is no answer
    ways = ways_of(Work(*json.loads(sys.argv[1])))

    def seconds(name):
        start = time.perf_counter()
        ways[name]()
        return time.perf_counter() - start

    best = min(ways, key=lambda name: min(seconds(name), seconds(name)))
    print(best, file=answers)
    for _ in sys.stdin:
        print(ways[best](), file=answers)
