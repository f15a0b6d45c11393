"""Compile what a worker runs, for every built-in packer and every way in which tokens are stored."""

import sys
import tempfile

import numpy as np

from streampack import ShardWriter, load_config
from streampack.feed.fetch import ShardFetcher
from streampack.feed.schedule import Schedule
from streampack.microbatch.spec import MicroBatchSpec
from streampack.packing.built_in import BUILT_IN
from streampack.plan.plan import Plan
from streampack.plan.steps import Deal
from streampack.plan.stream import Cursor, PackStream


def write(folder, top_id, compress):
    with ShardWriter(folder, compress=compress, max_shard_samples=20) as writer:
        for length in range(2, 80):
            ids = np.full(length, top_id, np.int32)
            writer.write({"input_ids": ids, "loss_mask": np.arange(length) % 2, "weights": ids / 2, "n": 1})


def fetch(sources, algorithm):
    packing = {"max_input_seq_length": 64, "algorithm": algorithm, "overlong": "split"}
    plan = Plan(load_config({"data": {"sources": sources}, "packing": packing}))
    schedule = Schedule(PackStream(plan), Deal(0, 2, 4, balance="kk"), MicroBatchSpec(64))
    ShardFetcher(plan.catalog).fetch(schedule.task(Cursor(1, 0), 4))
    schedule.is_padded = True
    schedule.task(Cursor(1, 0), 1)


def main():
    with tempfile.TemporaryDirectory() as root:
        narrow, wide = f"{root}/narrow", f"{root}/wide"
        write(narrow, 1000, None)
        write(wide, 100_000, "zstd")
        for algorithm in BUILT_IN:
            fetch(narrow, algorithm)
        fetch(wide, "tight")
        fetch([{"path": narrow, "weight": 1}, {"path": wide, "weight": 2}], "tight")
    if "torch" in sys.modules:
        sys.exit("Serving imported torch.")


if __name__ == "__main__":
    main()
