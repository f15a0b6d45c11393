"""Seconds to a first result in a fresh process with no kernel cache, and with a full one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import pretraining, workload
from benchmarks.timing import table

FIRST_BATCH = """
import sys, time, torch
start = time.perf_counter()
from streampack import PackedLoader
next(iter(PackedLoader(sys.argv[1])))
print(time.perf_counter() - start)
"""


def first_batch(root, name, config):
    """Without `import torch`."""
    (path := root / f"{name}.json").write_text(json.dumps(config))
    return lambda environment: float(run(["-c", FIRST_BATCH, path], environment))


def command(*arguments):
    """From the start of the process to its end."""

    def measure(environment):
        start = time.perf_counter()
        run(["-m", "streampack", *arguments], environment)
        return time.perf_counter() - start

    return measure


def run(arguments, environment):
    ended = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return ended.stdout


def cases(root):
    workload.write_standard(root / "standard")
    workload.write_standard(root / "small", 2000)
    pretraining.write_megatron(root / "short", np.random.default_rng(0).integers(30, 101, 300_000))
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    (root / "two.jsonl").write_text(2 * (json.dumps({"messages": turns}) + "\n"))
    short, width = pretraining.config_of(str(root / "short")), ("--width", str(workload.WIDTH))
    writing = "write", root / "two.jsonl", "--tokenizer", "bytes", "--out", root / "two", "--overwrite"
    return {
        "First batch, the standard workload": first_batch(
            root, "standard", workload.standard_config(root / "standard")
        ),
        "First batch, short documents in place": first_batch(root, "short", short),
        "`write`, two chats": command(*writing),
        "`inspect`, the standard workload": command("inspect", root / "standard", *width),
        "`inspect --json`, 2,000 samples": command("inspect", root / "small", *width, "--json"),
        "`inspect --json`, the standard workload": command("inspect", root / "standard", *width, "--json"),
    }


def main():
    def with_cache(folder):
        return os.environ | {"NUMBA_CACHE_DIR": folder}

    with tempfile.TemporaryDirectory() as name:
        root, rows = Path(name), []
        for work, measure in cases(root).items():
            caches = [tempfile.mkdtemp(dir=root) for _ in range(3)]
            cold = [measure(with_cache(cache)) for cache in caches]
            warm = [measure(with_cache(cache)) for cache in caches]
            rows.append([work, f"{np.median(cold):.1f}", f"{np.median(warm):.1f}"])
    table("First use, seconds", ["Work", "No cache", "Full cache"], rows)


if __name__ == "__main__":
    main()
