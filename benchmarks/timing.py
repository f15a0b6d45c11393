"""What all benchmarks share: a way to time contenders fairly, and a way to print results."""

import os
import platform
import statistics
import time
from pathlib import Path

import numpy as np


def standard_lengths(count, seed=0):
    """Sample lengths of the standard workload: log-normal (mu 6, sigma 1), clipped to 8..4096."""
    return np.clip(np.random.default_rng(seed).lognormal(6, 1, count), 8, 4096).astype(np.int64)


def race(contenders, rounds=5, clock=time.perf_counter):
    """Median seconds for each named function. They take turns, after one warm-up call each."""
    seconds = {name: [] for name in contenders}
    for round_number in range(rounds + 1):
        for name, function in contenders.items():
            start = clock()
            function()
            if round_number:
                seconds[name].append(clock() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores"


def table(title, header, rows):
    """Print a Markdown table."""
    print(f"\n### {title} ({machine()})\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
