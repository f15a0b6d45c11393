"""One rank of a very large job: its start, its steps and its memory, and counting the run's steps."""

import argparse
import itertools
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import table

RANK, WORLD_SIZE, BATCH, WIDTH = 1000, 2048, 4096, 8192
DOCUMENTS, STEPS, RUN_TOKENS = 1_000_000, 600, 15 * 10**12


def write_sources(root, count):
    """A Megatron pair for each source. They share one real index, and their tokens take no room on disk."""
    lengths = np.random.default_rng(0).lognormal(6.6, 1.2, DOCUMENTS).clip(8, 100_000).astype("<i4")
    with open(root / "index", "wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, DOCUMENTS, DOCUMENTS + 1))
        for column in (lengths, 4 * (np.cumsum(lengths, dtype="<i8") - lengths), np.arange(DOCUMENTS + 1)):
            column.tofile(index)
    for number in range(count):
        os.link(root / "index", root / f"{number}.idx")
        with open(root / f"{number}.bin", "wb") as tokens:
            tokens.write(struct.pack("<i", number))
            tokens.truncate(4 * int(lengths.sum(dtype=np.int64)))
    return [
        {"name": f"s{at}", "path": str(root / f"{at}.bin"), "weight": 1 / (at + 1)} for at in range(count)
    ]


def measure(root, job):
    """Runs in a process of its own, whose imports are not timed."""
    from streampack import PackedLoader

    start, state = time.perf_counter(), root / "state.json"
    loader = PackedLoader(root / "config.json", rank=RANK, world_size=WORLD_SIZE)
    if job == "count":
        return {"steps": loader.count_run_steps(), "seconds": time.perf_counter() - start}
    if job == "resume":
        loader.load_state_dict(json.loads(state.read_text()))
    next(batches := iter(loader))
    found = {"seconds": time.perf_counter() - start}
    if job != "resume":
        start, steps = time.perf_counter(), STEPS if job == "start" else 1
        assert sum(1 for _ in itertools.islice(batches, steps)) == steps
        found["step"], start = (time.perf_counter() - start) / steps, time.perf_counter()
        found["bytes"], found["saving"] = (
            state.write_text(json.dumps(loader.state_dict())),
            time.perf_counter() - start,
        )
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return found | {"peak": peak * 1024}


def alone(root, job):
    command = [sys.executable, "-m", "benchmarks.cluster", "--measure", str(root), job]
    return json.loads(subprocess.check_output(command))


def run(root, sources):
    config = {
        "data": {"sources": write_sources(root, sources), "phases": [{"tokens": RUN_TOKENS}]},
        "packing": {"max_input_seq_length": WIDTH, "overlong": "split"},
        "loader": {"global_batch_size": BATCH},
        "storage": {"plan_dir": str(root / "plan"), "cache_dir": str(root / "cache")},
    }
    (root / "config.json").write_text(json.dumps(config))
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "streampack", "plan", root / "config.json"], check=True, capture_output=True
    )
    planning = time.perf_counter() - start
    for counted in (root / "plan").glob("*.epoch"):  # the count is measured as for a config that is new
        counted.unlink()
    alone(root, "warm up")  # compiles the kernels, once for the machine
    first, resumed, count = (alone(root, job) for job in ("start", "resume", "count"))
    rows = [
        ["`streampack plan`, once", f"{planning:.0f} s"],
        ["First batch", f"{first['seconds']:.1f} s"],
        ["Resume to the first batch", f"{resumed['seconds']:.1f} s"],
        [f"A step, planned and loaded (mean of {STEPS})", f"{first['step'] * 1e3:.0f} ms"],
        ["Peak memory, with torch", f"{max(first['peak'], resumed['peak']) / 1e9:.2f} GB"],
        ["A state", f"{first['bytes'] / 1e3:.0f} KB, in {first['saving']:.1f} s"],
        [f"Counting the {count['steps']:,} steps of 15 T tokens", f"{count['seconds']:.0f} s"],
    ]
    title = f"{sources:,} sources, {sources * DOCUMENTS:.0e} documents, rank {RANK:,} of {WORLD_SIZE:,}"
    table(title, ["Work", "Measured"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=int, default=1000)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(Path(arguments.measure[0]), arguments.measure[1])))
        return
    with tempfile.TemporaryDirectory() as root:
        run(Path(root), arguments.sources)


if __name__ == "__main__":
    main()
