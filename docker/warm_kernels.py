"""Compile what a worker runs, for every built-in packer and every way in which tokens are stored."""

import sys
import tempfile

import numpy as np

from streampack import ShardWriter, load_config
from streampack.feed.fetch import ShardFetcher
from streampack.feed.schedule import Schedule
from streampack.microbatch.spec import MicroBatchSpec
from streampack.packing.built_in import BUILT_IN
from streampack.plan.steps import Deal
from streampack.plan.stream import Cursor
from streampack.plan.versions import open_stream


def write(folder, top_id, compress):
    with ShardWriter(folder, compress=compress, max_shard_samples=20) as writer:
        for length in range(2, 80):
            ids = np.full(length, top_id, np.int32)
            writer.write({"input_ids": ids, "loss_mask": np.arange(length) % 2, "weights": ids / 2, "n": 1})


def fetch(sources, algorithm):
    packing = {"max_input_seq_length": 64, "algorithm": algorithm, "overlong": "split"}
    for version in (1, 2):
        data = {"sources": sources, "plan_version": version, "lanes": version}
        stream = open_stream(load_config({"data": data, "packing": packing}))
        schedule = Schedule(stream, Deal(0, 2, 4, balance="kk"), MicroBatchSpec(64))
        ShardFetcher(stream.plan.catalog).fetch(schedule.task(Cursor(1, 0), 4))
        schedule.count_as("padded")
        schedule.task(Cursor(1, 0), 1)
        stream.lanes_of(np.arange(2))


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
