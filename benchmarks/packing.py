"""The speed of the packers: best fit beside lightbinpack, every algorithm alone, and the buffer."""

from functools import partial

import lightbinpack
import numpy as np

from benchmarks.timing import race, standard_lengths, table
from streampack import pack_lengths
from streampack.packing.bins import Bins
from streampack.packing.pack import pack_buffered
from streampack.packing.registry import BUILT_IN

COUNT, WIDTH, CAP = 1_000_000, 4096, 16
SEGMENT = 65_536


def rate(count, seconds):
    return f"{count / seconds / 1e6:.1f}"


def best_fit():
    array = standard_lengths(COUNT)
    listed = array.tolist()
    ours = partial(pack_lengths, capacity=WIDTH, algorithm="best_fit_decreasing")
    peers = {
        f"lightbinpack {name}": partial(getattr(lightbinpack, name), listed, WIDTH)
        for name in ("obfd", "obfdp", "bfd", "ffd")
    }
    contenders = {
        "Streampack, from an array": lambda: ours(array),
        "Streampack, from a list": lambda: ours(listed),
        "Streampack, from a list to lists": lambda: ours(listed).tolist(),
        **peers,
    }
    results = {name: run() for name, run in contenders.items()}
    # Ties go to different bins, so equal output means the same loads, each as often.
    expected = np.sort(Bins.from_lists(results["lightbinpack obfd"]).loads(array))
    assert np.array_equal(np.sort(ours(array).loads(array)), expected)
    assert np.array_equal(np.sort(ours(array).indices), np.arange(COUNT))
    bins = {name: len(result) for name, result in results.items()}
    del results
    seconds = race(contenders, rounds=3)
    fastest = min(seconds[name] for name in peers)
    rows = [
        [name, bins[name], rate(COUNT, taken), f"{fastest / taken:.1f}x"] for name, taken in seconds.items()
    ]
    table(
        "best_fit_decreasing, 1M lengths",
        ["packer", "bins", "M lengths/s", "ratio to the fastest peer"],
        rows,
    )


def every_algorithm():
    lengths = -(-standard_lengths(COUNT) // 16) * 16
    rows = []
    for name in BUILT_IN:
        buffered = partial(pack_buffered, lengths[:SEGMENT], WIDTH, name, max_sequences_per_bin=CAP)
        seconds = race({size: partial(buffered, buffer_size=size) for size in (64, 256, 1024)})
        whole = race({name: partial(pack_lengths, lengths, WIDTH, name)}, rounds=3)[name]
        rows.append([name, *(rate(SEGMENT, taken) for taken in seconds.values()), rate(COUNT, whole)])
    header = ["algorithm", "buffer 64", "buffer 256", "buffer 1,024", "pack_lengths, 1M, no cap"]
    table("M samples/s on one core, standard workload", header, rows)


def tight_unpadded():
    rows = []
    for width, scale in ((4096, 1), (131_072, 1), (131_072, 32)):
        lengths = standard_lengths(SEGMENT) * scale - np.arange(SEGMENT) % scale
        buffered = partial(pack_buffered, lengths, width, "tight")
        seconds = race({size: partial(buffered, buffer_size=size) for size in (64, 256, 1024)})
        rows.append([width, round(lengths.mean()), *(rate(SEGMENT, taken) for taken in seconds.values())])
    header = ["width", "mean length", "buffer 64", "buffer 256", "buffer 1,024"]
    table("M samples/s of tight with multiple 1 and no cap", header, rows)


def main():
    best_fit()
    every_algorithm()
    tight_unpadded()


if __name__ == "__main__":
    main()
