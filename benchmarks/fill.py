"""How full each algorithm's packs are: on the standard workload, and on real files against a lower bound."""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.timing import standard_lengths, table
from streampack.packing.pack import pack_buffered
from streampack.packing.registry import BUILT_IN

WIDTH, CAP, MULTIPLE = 4096, 16, 16
BUFFERS = (8, 16, 32, 64, 128, 256, 512, 1024)
REAL_FILES = Path(__file__).resolve().parents[2] / "shared" / "data" / "sft"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def padded(lengths):
    return -(-np.asarray(lengths) // MULTIPLE) * MULTIPLE


def strings(value):
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from strings(child)
    elif isinstance(value, str):
        yield value


def real_lengths(folder):
    """For each file, the token count of all the text in each record, cut to the width and padded."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    files = {}
    for path in sorted(folder.glob("*.json*")):
        text = path.read_text(encoding="utf-8-sig")
        records = json.loads(text) if path.suffix == ".json" else map(json.loads, text.strip().split("\n"))
        encodings = tokenizer.encode_batch(["\n".join(strings(record)) for record in records])
        files[path.name] = padded([min(len(encoding), WIDTH) for encoding in encodings])
    return files


def lower_bound(lengths):
    return max(-(-int(lengths.sum()) // WIDTH), -(-len(lengths) // CAP))


def sharper_bound(lengths):
    """A sample of the full width shares its pack with no other."""
    return int((lengths == WIDTH).sum()) + lower_bound(lengths[lengths < WIDTH])


def packs(lengths, algorithm, buffer_size):
    return len(pack_buffered(lengths, WIDTH, algorithm, buffer_size=buffer_size, max_sequences_per_bin=CAP))


def plot(fills, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.hashsalt": "fill", "svg.fonttype": "none"})
    figure, axes = plt.subplots(figsize=(8.5, 4), layout="constrained")
    for (algorithm, row), marker in zip(fills.items(), "osD^v<>x", strict=True):
        axes.plot(BUFFERS, row, marker=marker, label=algorithm, linewidth=3 if algorithm == "tight" else 1)
    axes.set_xscale("log", base=2)
    axes.set_xticks(BUFFERS, map(str, BUFFERS))
    axes.set(xlabel="packing_buffer_size", ylabel="slots filled (%)")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="draw fill against buffer size into this SVG file")
    parser.add_argument("--data", type=Path, default=REAL_FILES, help="a folder of JSON and JSONL records")
    options = parser.parse_args(arguments)

    lengths = padded(standard_lengths(65_536))
    fills = {
        algorithm: [100 * lengths.sum() / WIDTH / packs(lengths, algorithm, size) for size in BUFFERS]
        for algorithm in BUILT_IN
    }
    rows = [[algorithm, *(f"{fill:.2f}" for fill in row)] for algorithm, row in fills.items()]
    table("Slots filled (%) by buffer size, standard workload", ["algorithm", *BUFFERS], rows)
    if options.plot:
        plot(fills, options.plot)

    if not any(options.data.glob("*.json*")):
        print(f"\nNo JSON files in {options.data}, so no figures for real files. Name a folder with --data.")
        return
    files = list(real_lengths(options.data).values())
    mixed = np.random.default_rng(0).permutation(np.concatenate(files))
    cases = {"mixed": [mixed], "each file alone": files}
    columns = [(name, size) for name in cases for size in (64, 1024)]
    bounds = {"lower bound": lower_bound, "the same, full-width samples apart": sharper_bound}
    rows = [
        [label, *(sum(map(bound, cases[name])) for name, _ in columns)] for label, bound in bounds.items()
    ]
    for algorithm in BUILT_IN:
        counts = [sum(packs(part, algorithm, size) for part in cases[name]) for name, size in columns]
        rows.append([algorithm, *counts])
    header = ["algorithm", *(f"{name}, buffer {size}" for name, size in columns)]
    table(f"Packs for {len(mixed):,} real samples in {len(files)} files", header, rows)


if __name__ == "__main__":
    main(None)
