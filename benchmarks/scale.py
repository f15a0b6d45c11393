"""Start-up, resume and memory on very large datasets, and the balance between many ranks."""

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
import psutil

from benchmarks import workload
from benchmarks.timing import standard_lengths, table
from streampack import PackedLoader, ShardWriter, load_config
from streampack.formats.manifest import MANIFEST_NAME, decode_manifest
from streampack.loader.feed.feed import open_planner
from streampack.plan.assigning import attention_costs
from streampack.plan.progress import Cursor
from streampack.plan.steps import RankLayout, plan_steps
from streampack.plan.stream import PackStream

RANK, WORLD_SIZE, SHARD_SAMPLES, STEPS = 37, 1024, 10_000, 100
DOCUMENTS, LATER_STEPS = 100_000_000, 2000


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


def open_stream(config):
    return PackStream(open_planner(config))


def measure_alone(path, state_file=None):
    """In a process of its own: seconds to the first batch and for a step, peak MB and open files."""
    process = psutil.Process()
    base, start = process.memory_info().rss, time.perf_counter()
    loader = PackedLoader(path, rank=RANK, world_size=WORLD_SIZE)
    if state_file:
        loader.load_state_dict(json.loads(Path(state_file).read_text()))
    times, peak, files = [], 0, 0
    for _ in zip(range(STEPS), loader, strict=False):
        times.append(time.perf_counter())
        peak, files = max(peak, process.memory_info().rss), max(files, process.num_fds())
    print(
        json.dumps([times[0] - start, (times[-1] - times[0]) / (len(times) - 1), (peak - base) / 1e6, files])
    )


def run_alone(function, *arguments):
    command = [sys.executable, "-m", "benchmarks.scale", function.__name__, *map(str, arguments)]
    return json.loads(subprocess.check_output(command))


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
        if not rows:
            run_alone(measure_alone, path)  # compiles the kernels, once for the machine
        first, step, memory, files = run_alone(measure_alone, path)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "streampack", "plan", path], check=True, capture_output=True)
        planning = time.perf_counter() - start
        late = PackedLoader(path, rank=RANK, world_size=WORLD_SIZE)
        late.skip(len(late) * 9 // 10)
        (root / "state.json").write_text(json.dumps(late.state_dict()))
        resume, _, resumed_memory, resumed_files = run_alone(measure_alone, path, root / "state.json")
        seconds = (f"{value:.2f}" for value in (first, resume, planning))
        peaks = f"{max(memory, resumed_memory):.0f}", max(files, resumed_files)
        rows.append([f"{shards * SHARD_SAMPLES:,}", f"{shards:,}", *seconds, f"{step * 1e3:.0f}", *peaks])
    header = ["Samples", "Shards", "First batch, s", "Resume at 90%, s", "`streampack plan`, s", "A step, ms"]
    table(f"Rank {RANK} of {WORLD_SIZE:,}", [*header, "Peak MB above imports", "Open files"], rows)


def write_sparse_megatron(prefix, documents):
    write_sparse(prefix, np.resize(standard_lengths(1_000_003).astype(np.int32), documents))


def write_sparse(prefix, lengths):
    """A Megatron pair with a real index. The tokens are all 0, and take no room on disk."""
    lengths, documents = np.asarray(lengths, np.int32), len(lengths)
    with open(f"{prefix}.idx", "wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, documents, documents + 1))
        lengths.tofile(index)
        (4 * (np.cumsum(lengths, dtype=np.int64) - lengths)).tofile(index)
        np.arange(documents + 1).tofile(index)
    with open(f"{prefix}.bin", "wb") as tokens:
        tokens.truncate(4 * int(lengths.sum(dtype=np.int64)))


def first_batch_alone(path):
    """In a process of its own: seconds to the first batch; MB after imports, then, and after many steps."""

    def peak():  # `getrusage` would count the parent's too
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    imported, start = peak(), time.perf_counter()
    batches = iter(PackedLoader(path))
    next(batches)
    found = [time.perf_counter() - start, imported, peak()]
    for _ in itertools.islice(batches, LATER_STEPS):
        pass
    print(json.dumps([*found, peak()]))


def in_place(root):
    write_sparse_megatron(root / "corpus", DOCUMENTS)
    rows, path = [], root / "in-place.json"
    for algorithm in ("tight", "wrapped"):
        for cache in ("compiling", "cache"):  # the second has the kernels, but knows nothing of the data
            config = {
                "data": {"sources": str(root / "corpus")},
                "packing": {"max_input_seq_length": workload.WIDTH, "algorithm": algorithm},
                "loader": {"batch_size": workload.BATCH},
                "storage": {"cache_dir": str(root / f"{cache}-{len(rows)}")},
            }
            path.write_text(json.dumps(config))
            seconds, *peaks = run_alone(first_batch_alone, path)
        rows.append([f"`{algorithm}`", f"{seconds:.2f}", *(f"{peak:.0f}" for peak in peaks)])
    header = ["Peak MB after imports", "At the first batch", f"After {LATER_STEPS:,} more"]
    table(f"A Megatron pair of {DOCUMENTS:,} documents", ["Packer", "First batch, s", *header], rows)


def balance(root):
    rng = np.random.default_rng(0)
    lengths = np.where(rng.random(60_000) < 0.1, rng.normal(3200, 400, 60_000), rng.normal(250, 60, 60_000))
    with ShardWriter(root / "bimodal", vocab_size=256) as writer:
        for length in lengths.clip(8, workload.WIDTH).astype(int):
            writer.write({"input_ids": np.zeros(length, np.uint8)})
    stream, rows = open_stream(load_config(workload.standard_config(root / "bimodal"))), []
    for ranks in (8, 64):
        count = stream.count_packs(0) // (ranks * workload.BATCH)
        steps = plan_steps(stream, RankLayout(0, ranks, workload.BATCH, balance="kk"), Cursor(0, 0), count)
        costs = attention_costs(steps.packs)
        loads = costs.reshape(count, workload.BATCH, ranks).sum(1), costs[steps.assigned].sum(2)
        rows.append([ranks, *(f"{(load.max(1) / load.mean(1)).mean():.3f}" for load in loads)])
    table(
        "Attention cost of the slowest rank / the mean, bimodal lengths",
        ["Ranks", "Round-robin", "`kk`"],
        rows,
    )


def main():
    with tempfile.TemporaryDirectory() as root:
        scale(Path(root))
        in_place(Path(root))
        balance(Path(root))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()
