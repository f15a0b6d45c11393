"""Pre-training loaders side by side, and each as a share of fixed windows from a memory map.

`python -m benchmarks.peers` makes the environments of megatron-core, OLMo-core and litData.
"""

import struct
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks import workload
from benchmarks.peers.running import running_peers
from benchmarks.timing import race, standard_lengths, table
from benchmarks.workload import BATCH, WIDTH
from streampack import PackedLoader, ShardWriter

VOCAB_SIZE, LIMIT = 128_000, "Windows of a memory map"
VOCAB_SIZES, TYPE_CODES = {np.int32: VOCAB_SIZE, np.uint16: 50_257}, {np.int32: 4, np.uint16: 8}
PEER = "megatron-core"
JOINED, PACKED = "In place, `wrapped`, a row as one sequence", "In place, whole documents packed"


def write_megatron(prefix, lengths, dtype=np.int32):
    """Returns the tokens, mapped."""
    np.random.default_rng(0).integers(1, VOCAB_SIZES[dtype], lengths.sum(), dtype).tofile(f"{prefix}.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, TYPE_CODES[dtype], len(lengths), len(lengths) + 1)
    offsets = np.dtype(dtype).itemsize * (np.cumsum(lengths) - lengths)
    columns = lengths.astype(np.int32), offsets, np.arange(len(lengths) + 1)
    Path(f"{prefix}.idx").write_bytes(header + b"".join(column.tobytes() for column in columns))
    return np.asarray(np.memmap(f"{prefix}.bin", dtype, "r"))


def config_of(source, **packing):
    return {
        "data": {"sources": [source]},
        "packing": {"max_input_seq_length": WIDTH, **packing},
        "loader": {"batch_size": BATCH},
    }


def ours(config):
    loader = PackedLoader(config)
    return lambda: sum(batch.num_tokens for batch in loader)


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


def rates_of(contenders, tokens):
    return {name: tokens / seconds / 1e6 for name, seconds in race(contenders, rounds=9).items()}


def documents(root, lengths):
    root.mkdir()
    tokens = write_megatron(root / "corpus", lengths)
    with ShardWriter(root / "tars", vocab_size=VOCAB_SIZE) as writer:
        for ids in np.split(tokens, np.cumsum(lengths)[:-1]):
            writer.write({"input_ids": ids})
    source = {"path": str(root / "corpus"), "vocab_size": VOCAB_SIZE}
    joined = config_of(source, algorithm="wrapped", document_masking=False, overlap=1)
    contenders = {
        JOINED: ours(joined),
        PACKED: ours(config_of(source)),
        "Tar shards, whole documents packed": ours(config_of(str(root / "tars"))),
        "Bare numpy": bare_numpy(tokens, lengths),
        LIMIT: windows(tokens),
    }
    with running_peers(root / "corpus", root / "peers", WIDTH, BATCH, VOCAB_SIZE) as peers:
        return rates_of(contenders | peers, len(tokens))


def narrow_ids(root, lengths):
    """Ids of two bytes. Only Megatron's own loader is asked, since the other peers' scripts take int32."""
    root.mkdir()
    tokens, vocab_size = write_megatron(root / "corpus", lengths, np.uint16), VOCAB_SIZES[np.uint16]
    source = {"path": str(root / "corpus"), "vocab_size": vocab_size}
    contenders = {
        JOINED: ours(config_of(source, algorithm="wrapped", document_masking=False, overlap=1)),
        PACKED: ours(config_of(source, overlong="split")),
        LIMIT: windows(tokens),
    }
    with running_peers(root / "corpus", root / "peers", WIDTH, BATCH, vocab_size, [PEER], 2) as peers:
        return rates_of(contenders | peers, len(tokens))


def standard(root):
    tokens = workload.write_standard(root / "tar")
    workload.write_standard(root / "zstd", compress="zstd")
    peer = workload.webdataset_loader(sorted(root.glob("tar/*.tar")))
    contenders = {
        "Tar shards": ours(workload.standard_config(root / "tar")),
        "`.tar.zst`": ours(workload.standard_config(root / "zstd")),
        "webdataset": lambda: sum(count for _, count in peer),
        LIMIT: windows(write_megatron(root / "corpus", standard_lengths(40_000))),
    }
    return rates_of(contenders, tokens)


def cells(rates, name, peer):
    ratio = f"{rates[name] / rates[peer]:.1f}" if peer in rates else ""
    return [f"{rates[name]:.1f}", ratio, f"{rates[name] / rates[LIMIT]:.1%}"]


def main():
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(action="ignore"):
        long = documents(Path(root, "long"), standard_lengths(40_000))
        short = documents(Path(root, "short"), np.random.default_rng(0).integers(30, 101, 300_000))
        web = np.clip(np.random.default_rng(0).lognormal(6.6, 1.2, 12_000), 8, 100_000).astype(np.int64)
        narrow = (
            narrow_ids(Path(root, "narrow"), standard_lengths(40_000)),
            narrow_ids(Path(root, "web"), web),
        )
        masked = standard(Path(root))
    peer, share = PEER, "Share of the limit"
    rows = [[name, *cells(long, name, peer), *cells(short, name, peer)] for name in long]
    table("M tokens/s", ["Loader", "Long", f"Ratio to {peer}", share, "Short", "Ratio", "Share"], rows)
    rows = [[name, *cells(narrow[0], name, peer), *cells(narrow[1], name, peer)] for name in narrow[0]]
    header = ["Loader", "Long", f"Ratio to {peer}", share, "1,500 tokens on average", "Ratio", "Share"]
    table("M tokens/s, with ids of two bytes", header, rows)
    rows = [[name, *cells(masked, name, "webdataset")] for name in masked]
    table("The standard workload", ["Loader", "M tokens/s", "Ratio to webdataset", share], rows)


if __name__ == "__main__":
    main()
