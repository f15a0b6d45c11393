"""`pack_dataset` beside TRL's, on datasets in memory and on disk."""

import tempfile
from functools import partial

import datasets
import numpy as np
import pyarrow as pa
import trl

from benchmarks.timing import race, standard_lengths, table
from streampack import pack_dataset

SAMPLES, WIDTH = 40_000, 4096


def standard_dataset():
    offsets = np.cumsum([0, *standard_lengths(SAMPLES)]).astype(np.int32)
    random = np.random.default_rng(0)
    columns = {
        "input_ids": random.integers(50_000, size=offsets[-1], dtype=np.int32),
        "loss_mask": random.integers(2, size=offsets[-1], dtype=np.uint8),
    }
    lists = {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}
    return datasets.Dataset(pa.table(lists), fingerprint="standard")


def compare(dataset, place, strategy, map_kwargs):
    contenders = {
        name: partial(function, dataset, WIDTH, strategy, map_kwargs)
        for name, function in (("ours", pack_dataset), ("TRL", trl.pack_dataset))
    }
    ours, theirs = (run() for run in contenders.values())
    assert ours.features == theirs.features
    assert ours.data.table.equals(theirs.data.table)
    seconds = race(contenders)
    times = [f"{1000 * seconds[name]:.0f}" for name in contenders]
    return [strategy, place, *times, f"{seconds['TRL'] / seconds['ours']:.1f}x"]


def main():
    datasets.disable_progress_bars()
    dataset, strategies = standard_dataset(), ("bfd", "bfd_split", "wrapped")
    rows = [compare(dataset, "in memory", strategy, None) for strategy in strategies]
    with tempfile.TemporaryDirectory() as folder:
        dataset.save_to_disk(folder)
        stored = datasets.load_from_disk(folder)
        rows += [
            compare(stored, "on disk", strategy, {"load_from_cache_file": False}) for strategy in strategies
        ]
    header = ["strategy", "dataset", "Streampack (ms)", "TRL (ms)", "ratio"]
    table(f"pack_dataset, {SAMPLES:,} samples of the standard workload", header, rows)


if __name__ == "__main__":
    main()
