"""The bytes that a token takes in shards: python -m benchmarks.sizes"""

import itertools
import tempfile
from pathlib import Path

import numpy as np

from streampack import ShardWriter

VOCABULARY, TOKENS = 50_257, 2_000_000
LENGTHS = {"30 to 100": (30, 100), "300 to 1,000": (300, 1_000), "3,000 to 10,000": (3_000, 10_000)}


def bytes_a_token(low, high, **options):
    """Of the tars, and of all other files. The ids are random, which is the worst case for zstd."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with ShardWriter(folder, vocab_size=VOCABULARY, **options) as writer:
            for number, length in enumerate(rng.integers(low, high + 1, 2 * TOKENS // (low + high))):
                writer.write({"input_ids": rng.integers(0, VOCABULARY, length), "id": f"document-{number}"})
        whole = sum(file.stat().st_size for file in Path(folder).iterdir())
    tars = sum(shard.size for shard in writer.manifest.shards)
    return tars / writer.manifest.tokens, (whole - tars) / writer.manifest.tokens


if __name__ == "__main__":
    print("| Tokens a document | Plain | Plain, with `id` | zstd | zstd, with `id` | Index and sidecar |")
    print("|---|---|---|---|---|---|")
    for name, (low, high) in LENGTHS.items():
        sizes = [
            bytes_a_token(low, high, compress=compress, ignore=ignore)
            for compress, ignore in itertools.product((None, "zstd"), ("id", ()))
        ]
        print(f"| {name} |", *(f"{tars:.1f} |" for tars, _ in sizes), f"{sizes[0][1]:.2f} |")
