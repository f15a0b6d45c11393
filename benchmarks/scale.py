"""Start-up, resume and memory on very large datasets, and the balance between many ranks."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import workload
from benchmarks.timing import table
from streampack import PackedLoader, ShardWriter, load_config
from streampack.plan.plan import Plan
from streampack.plan.steps import Deal, attention_costs, plan_steps
from streampack.plan.stream import Cursor, PackStream
from streampack.shards.manifest import MANIFEST_NAME, decode_manifest

RANK, WORLD_SIZE, SHARD_SAMPLES, STEPS = 37, 1024, 10_000, 100


def link_dataset(seed_folder, folder, count):
    """`count` shards that are hard links to a few real ones, so that batches are really read."""
    manifest = decode_manifest((seed_folder / MANIFEST_NAME).read_bytes(), "seed")
    folder.mkdir()
    entries = []
    for number in range(count):
        entry, name = manifest.shards[number % len(manifest.shards)], f"shard-{number:06d}.tar"
        for file in seed_folder.glob(f"{entry.name}*"):
            os.link(file, folder / file.name.replace(entry.name, name))
        entries.append(entry.model_copy(update={"name": name}))
    (folder / MANIFEST_NAME).write_bytes(manifest.model_copy(update={"shards": tuple(entries)}).encode())


def measure_alone(path, position):
    """In a process of its own: seconds to the first batch and for a step, peak MB and open files."""
    process = psutil.Process()
    base, start = process.memory_info().rss, time.perf_counter()
    loader = PackedLoader(path, rank=RANK, world_size=WORLD_SIZE)
    loader.load_state_dict(loader.state_dict() | {"position": int(position)})
    times, peak, files = [], 0, 0
    for _ in zip(range(STEPS), loader, strict=False):
        times.append(time.perf_counter())
        peak, files = max(peak, process.memory_info().rss), max(files, process.num_fds())
    print(
        json.dumps([times[0] - start, (times[-1] - times[0]) / (len(times) - 1), (peak - base) / 1e6, files])
    )


def scale(root):
    workload.write_standard(root / "seed", workload.SHARDS * SHARD_SAMPLES)
    rows = []
    for shards in (1_000, 10_000):
        link_dataset(root / "seed", root / str(shards), shards)
        config = workload.standard_config(
            root / str(shards),
            storage={"plan_dir": str(root / f"plans-{shards}")},
            mb_spec={"max_tokens_per_mb": 8192, "packing_algorithm": "kk"},
        )
        path = root / f"{shards}.json"
        path.write_text(json.dumps(config))

        def run(position, path=path):
            return json.loads(
                subprocess.check_output([sys.executable, "-m", "benchmarks.scale", path, str(position)])
            )

        if not rows:
            run(0)  # compiles the kernels, once for the machine
        first, step, memory, files = run(0)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "streampack", "plan", path], check=True, capture_output=True)
        planning = time.perf_counter() - start
        resume, _, resumed_memory, resumed_files = run(Plan(load_config(path)).count_packs(0) * 9 // 10)
        seconds = (f"{value:.2f}" for value in (first, resume, planning))
        peaks = f"{max(memory, resumed_memory):.0f}", max(files, resumed_files)
        rows.append([f"{shards * SHARD_SAMPLES:,}", f"{shards:,}", *seconds, f"{step * 1e3:.0f}", *peaks])
    header = ["Samples", "Shards", "First batch, s", "Resume at 90%, s", "`streampack plan`, s", "A step, ms"]
    table(f"Rank {RANK} of {WORLD_SIZE:,}", [*header, "Peak MB above imports", "Open files"], rows)


def balance(root):
    rng = np.random.default_rng(0)
    lengths = np.where(rng.random(60_000) < 0.1, rng.normal(3200, 400, 60_000), rng.normal(250, 60, 60_000))
    with ShardWriter(root / "bimodal", vocab_size=256) as writer:
        for length in lengths.clip(8, workload.WIDTH).astype(int):
            writer.write({"input_ids": np.zeros(length, np.uint8)})
    stream, rows = PackStream(Plan(load_config(workload.standard_config(root / "bimodal")))), []
    for ranks in (8, 64):
        count = stream.plan.count_packs(0) // (ranks * workload.BATCH)
        steps = plan_steps(stream, Deal(0, ranks, workload.BATCH, balance="kk"), Cursor(0, 0), count)
        costs = attention_costs(steps.packs)
        loads = costs.reshape(count, workload.BATCH, ranks).sum(1), costs[steps.dealt].sum(2)
        rows.append([ranks, *(f"{(load.max(1) / load.mean(1)).mean():.3f}" for load in loads)])
    table(
        "Attention cost of the slowest rank / the mean, bimodal lengths",
        ["Ranks", "Round-robin", "`kk`"],
        rows,
    )


def main():
    with tempfile.TemporaryDirectory() as root:
        scale(Path(root))
        balance(Path(root))


if __name__ == "__main__":
    measure_alone(*sys.argv[1:]) if sys.argv[1:] else main()
