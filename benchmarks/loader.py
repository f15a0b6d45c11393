"""The loader beside webdataset and Megatron-Energon, on the standard workload."""

import collections
import contextlib
import functools
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil

from benchmarks import workload
from benchmarks.scale import link_dataset
from benchmarks.timing import race, table
from streampack import PackedLoader, load_config
from streampack.catalog.opening import open_sources
from streampack.formats.tar.reader import ShardReader

LARGEST_WRITTEN = 400_000  # samples, which take 1.5 GB


def energon_loader(folder, workers):
    from megatron import energon
    from megatron.energon.flavors import BaseWebdatasetFactory

    if not (folder / ".nv-meta").exists():
        names = sorted(path.name for path in folder.glob("*.tar"))
        BaseWebdatasetFactory.prepare_dataset(folder, names, split_parts_ratio=[("train", 1.0)], workers=1)
        (folder / ".nv-meta/dataset.yaml").write_text(
            "__module__: megatron.energon\n__class__: CrudeWebdataset\n"
        )

    class Encoder(energon.TaskEncoder):
        decoder = None  # bytes, for the tuned decoder
        cookers = (energon.Cooker(energon.stateless(lambda sample: workload.decode(sample))),)

        def select_samples_to_pack(self, samples):
            return workload.first_fit_decreasing(samples)

        @energon.stateless
        def pack_selected_samples(self, samples):
            return (samples,)

        def batch(self, samples):
            return workload.collate([pack[0] for pack in samples])

    dataset = energon.get_train_dataset(
        folder,
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=workers),
        batch_size=workload.BATCH,
        packing_buffer_size=workload.BUFFER,
        max_samples_per_sequence=workload.IN_A_ROW,
        shuffle_buffer_size=None,
        task_encoder=Encoder(),
        repeat=False,
    )
    return energon.get_loader(dataset)


def our_epoch(loader, tokens):
    def run():
        assert sum(batch.num_tokens for batch in loader) == tokens

    return run


def peer_epoch(loader, tokens):
    def run():
        assert sum(count for _, count in loader) == tokens

    return run


def bare_copy(tokens):
    """Copying as many bytes as the batches hold, a batch at a time, from memory that is not cached."""
    batch = 3 * workload.BATCH * workload.WIDTH
    source = np.ones((256, batch), np.int64)

    def run():
        for step in range(3 * tokens // batch):
            source[step % len(source)].copy()

    return run


def throughput(folder, tokens):
    shards, rows = sorted(folder.glob("*.tar")), []
    for workers in (0, 2):
        with PackedLoader(
            workload.standard_config(folder / "*.tar", loader={"num_workers": workers})
        ) as ours:
            contenders = {
                "Streampack": our_epoch(ours, tokens),
                "webdataset": peer_epoch(workload.webdataset_loader(shards, workers), tokens),
                "copy": bare_copy(tokens),
            }
            rates = {name: tokens / seconds / 1e6 for name, seconds in race(contenders).items()}
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            energon = race({"Energon": peer_epoch(energon_loader(folder, workers), tokens)}, rounds=1)
        rates["Energon"] = tokens / energon["Energon"] / 1e6
        ratio = rates["Streampack"] / max(rates["webdataset"], rates["Energon"])
        figures = (f"{rates[name]:.1f}" for name in ("Streampack", "webdataset", "Energon"))
        rows.append([workers, *figures, f"{ratio:.1f}x", f"{rates['Streampack'] / rates['copy']:.0%}"])
    header = [
        "Workers",
        "Streampack",
        "webdataset",
        "Energon",
        "Ratio to the faster peer",
        "Share of a bare copy",
    ]
    table("Loading, M tokens/s", header, rows)


def index_loading(config):
    """Reading and checking each index once."""
    catalog = open_sources(load_config(config))

    def run():
        reader = ShardReader(catalog.storage)
        for shard in catalog.shards:
            reader.start_task()
            reader.index(shard.file)

    return run


def ten_times(root):
    """Epochs in a warm process. A loader keeps a small dataset's indexes from one epoch to the next."""
    small, large = (workload.standard_config(root / f"scaling-{count}") for count in (40_000, 400_000))

    def new_loader(config):
        with PackedLoader(config) as loader:
            collections.deque(loader, maxlen=0)

    with PackedLoader(small) as small_loader, PackedLoader(large) as large_loader:
        pairs = {
            "A later epoch of one loader": [
                functools.partial(collections.deque, loader, 0) for loader in (small_loader, large_loader)
            ],
            "A new loader's first epoch": [functools.partial(new_loader, each) for each in (small, large)],
            "Loading the indexes alone": [index_loading(small), index_loading(large)],
        }
        seconds = race({(work, at): runs[at] for work, runs in pairs.items() for at in (0, 1)}, rounds=15)
    rows = [
        [
            work,
            f"{seconds[work, 0]:.3f}",
            f"{seconds[work, 1]:.3f}",
            f"{seconds[work, 1] / seconds[work, 0]:.1f}",
        ]
        for work in pairs
    ]
    table("A warm process, seconds", ["Work", "40,000 samples", "400,000", "Ratio"], rows)


def measure_alone(kind, folder):
    """In a process of its own: seconds to the first batch and for an epoch, and peak MB above the imports."""
    warnings.simplefilter("ignore")
    process, peak, done = psutil.Process(), 0, threading.Event()
    base = process.memory_info().rss

    def watch():
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    shards = sorted(Path(folder).glob("*.tar"))
    loader = (
        PackedLoader(workload.standard_config(folder))
        if kind == "Streampack"
        else workload.webdataset_loader(shards)
    )
    batches = iter(loader)
    next(batches)
    first = time.perf_counter()
    for _ in batches:
        pass
    end = time.perf_counter()
    done.set()
    print(json.dumps([first - start, end - first, (peak - base) / 1e6]))


def into_page_cache(folder):
    """A system may drop files that were only written, long before memory runs out."""
    os.sync()
    for _ in range(2):
        for file in folder.iterdir():
            file.read_bytes()


def scaling(root):
    rows = []
    for kind, samples in (
        ("webdataset", 40_000),
        ("Streampack", 40_000),
        ("Streampack", 400_000),
        ("Streampack", 1_600_000),
    ):
        folder = root / f"scaling-{samples}"
        if samples > LARGEST_WRITTEN:  # hard links take no room
            link_dataset(root / f"scaling-{LARGEST_WRITTEN}", folder, samples // 5000)
        elif not folder.exists():
            workload.write_standard(folder, samples, samples // 5000)
        into_page_cache(folder)
        command = [sys.executable, "-m", "benchmarks.loader", kind, folder]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(1 if kind == "webdataset" else 3)]
        first, rest, memory = np.median(runs, axis=0)
        rows.append(
            [kind, f"{samples:,}", f"{first:.2f}", f"{rest:.2f}", f"{first + rest:.2f}", f"{memory:.0f}"]
        )
    header = [
        "Loader",
        "Samples",
        "First batch, s",
        "Rest of the epoch, s",
        "In all, s",
        "Peak MB above imports",
    ]
    table("A fresh process", header, rows)


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root) / "standard"
        throughput(folder, workload.write_standard(folder))
        scaling(Path(root))
        ten_times(Path(root))


if __name__ == "__main__":
    measure_alone(*sys.argv[1:]) if sys.argv[1:] else main()
