"""Megatron files in place, beside megatron-core's GPTDataset, a bare numpy loader and a memory map.

megatron-core clashes with other packages. Put it into a folder of its own, and that on PYTHONPATH.
"""

import struct
import tempfile
import types
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import race, standard_lengths, table
from benchmarks.workload import BATCH, WIDTH
from streampack import PackedLoader, ShardWriter

VOCAB_SIZE = 128_000


def write_megatron(prefix, lengths):
    """Returns the tokens, mapped."""
    np.random.default_rng(0).integers(1, VOCAB_SIZE, lengths.sum(), np.int32).tofile(f"{prefix}.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(lengths), len(lengths) + 1)
    columns = lengths.astype(np.int32), 4 * (np.cumsum(lengths) - lengths), np.arange(len(lengths) + 1)
    Path(f"{prefix}.idx").write_bytes(header + b"".join(column.tobytes() for column in columns))
    return np.asarray(np.memmap(f"{prefix}.bin", np.int32, "r"))


def ours(source, **packing):
    data = {"plan_version": 2, "sources": [source]}
    config = {
        "data": data,
        "packing": {"max_input_seq_length": WIDTH, **packing},
        "loader": {"batch_size": BATCH},
    }
    loader = PackedLoader(config)
    return lambda: sum(batch.num_tokens for batch in loader)


def megatron(prefix, cache):
    """With no attention mask, and no resets at the ends of documents: its fastest."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    tokenizer = types.SimpleNamespace(
        eod=0, pad=-1, vocab_size=VOCAB_SIZE, unique_identifiers={"class": "none"}
    )
    off = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=WIDTH,
        blend=([str(prefix)], None),
        split="1,0,0",
        path_to_cache=str(cache),
        tokenizer=tokenizer,
        **dict.fromkeys(off, False),
    )
    dataset = BlendedMegatronDatasetBuilder(GPTDataset, [None, None, None], lambda: True, config).build()[0]
    loader = torch.utils.data.DataLoader(dataset, BATCH)
    return lambda: sum(batch["tokens"].numel() for batch in loader)


def bare_numpy(tokens, lengths):
    """Shuffled documents, joined and cut. It has no labels, positions or checks."""
    ends = np.cumsum(lengths)

    def run():
        order = np.random.default_rng().permutation(len(lengths))
        cuts = np.searchsorted(np.cumsum(lengths[order]), np.arange(0, len(tokens), BATCH * WIDTH))
        for own in np.split(order, cuts[1:]):
            spans = zip((ends[own] - lengths[own]).tolist(), ends[own].tolist(), strict=True)
            torch.from_numpy(np.concatenate([tokens[start:end] for start, end in spans], dtype=np.int64))

    return run


def windows(tokens):
    """Shuffled rows of a fixed length: the limit."""
    rows = tokens[: len(tokens) // WIDTH * WIDTH].reshape(-1, WIDTH)

    def run():
        order = np.random.default_rng().permutation(len(rows))
        for at in range(0, len(order), BATCH):
            torch.from_numpy(rows[order[at : at + BATCH]].astype(np.int64))

    return run


def measure(root, lengths):
    root.mkdir()
    tokens = write_megatron(root / "corpus", lengths)
    with ShardWriter(root / "tars", vocab_size=VOCAB_SIZE) as writer:
        for ids in np.split(tokens, np.cumsum(lengths)[:-1]):
            writer.write({"input_ids": ids})
    source = {"path": str(root / "corpus"), "vocab_size": VOCAB_SIZE}
    contenders = {
        "In place, `wrapped`, a row as one sequence": ours(
            source, algorithm="wrapped", document_masking=False, overlap=1
        ),
        "In place, whole documents packed": ours(source),
        "Tar shards, whole documents packed": ours(str(root / "tars")),
        "Bare numpy": bare_numpy(tokens, lengths),
        "Windows of a memory map": windows(tokens),
    }
    try:
        contenders["megatron-core"] = megatron(root / "corpus", root / "cache")
    except ImportError as error:
        print(f"megatron-core is left out: {error}")
    return {name: len(tokens) / seconds / 1e6 for name, seconds in race(contenders).items()}


def main():
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(action="ignore"):
        long = measure(Path(root, "long"), standard_lengths(40_000))
        short = measure(Path(root, "short"), np.random.default_rng(0).integers(30, 101, 300_000))
    rows = []
    for name in long:
        cells = [name]
        for rates in (long, short):
            peer = f"{rates[name] / rates['megatron-core']:.1f}" if "megatron-core" in rates else ""
            cells += [f"{rates[name]:.1f}", peer, f"{rates[name] / rates['Windows of a memory map']:.0%}"]
        rows.append(cells)
    columns = ["Ratio to megatron-core", "Share of the limit"]
    table("M tokens/s", ["Loader", "Long", *columns, "Short", *columns], rows)


if __name__ == "__main__":
    main()
