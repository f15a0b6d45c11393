"""What one node of many fetches from object storage in an epoch, with default settings and an empty cache.

A node is one rank with 2 packs a step, and no sample is read twice. Another node has summarised the token
files in `storage.plan_dir`, whose bytes count as fetched. A sample's stored bytes include its tar and numpy
headers and their padding; a cut counts its share of them. Ids are random, so zstd saves less than on text.
Name rows by their numbers to run only those.
"""

import functools
import itertools
import os
import shutil
import struct
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks.server import distant_server
from benchmarks.timing import table
from streampack import PackedLoader, ShardWriter, load_config
from streampack.base.container import Container
from streampack.catalog.opening import open_sources
from streampack.formats.manifest import MANIFEST_NAME, decode_manifest
from streampack.formats.tar.index import INDEX_FORMAT, read_header

WIDTH, PACKS, DOCUMENTS, DELAY = 8192, 2, 16_000, 0.002  # documents in each file
LENGTHS = np.clip(np.random.default_rng(0).lognormal(6.6, 1.2, DOCUMENTS), 8, 100_000).astype(np.int64)
KINDS = {"Megatron, 2-byte ids": 2, "Megatron, 4-byte ids": 4, "Tar shards, 4-byte ids": 4}
KINDS |= {"Tar shards in zstd, 2-byte ids": 2, "Tar shards in zstd, 4-byte ids": 4}
CLUSTERS = [(16, 1, 24), (64, 100, 1)]  # nodes, sources, and the files of each


def write_megatron(folder, files, width, first):
    """Sparse files, which differ in their first ids. Returns the pattern that names them."""
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8 if width == 2 else 4, DOCUMENTS, DOCUMENTS + 1)
    columns = LENGTHS.astype("<i4"), width * (LENGTHS.cumsum() - LENGTHS), np.arange(DOCUMENTS + 1)
    for number in range(files):
        (folder / f"{number}.idx").write_bytes(header + b"".join(column.tobytes() for column in columns))
        with (folder / f"{number}.bin").open("wb") as file:
            file.write(struct.pack("<i", first + number))
            file.truncate(width * int(LENGTHS.sum()))
    return f"/{{0..{files - 1}}}.bin" if files > 1 else "/0.bin"


def link_shards(folder, files, seed, first, width, compress):
    """Hard links to one real shard. Each gets a digest of its own, so that the cache keeps them apart."""
    if not seed.exists():
        words, random = 50_000 if width == 2 else 128_000, np.random.default_rng(0)
        limits = {"max_shard_bytes": 1 << 40, "max_shard_samples": DOCUMENTS}
        with ShardWriter(seed, vocab_size=words, compress=compress, **limits) as writer:
            writer.write_all({"input_ids": random.integers(words, size=length)} for length in LENGTHS)
    manifest, entries = decode_manifest((seed / MANIFEST_NAME).read_bytes(), "seed"), []
    (entry,) = manifest.shards
    index = Container.from_buffer(INDEX_FORMAT, (seed / f"{entry.name}.index").read_bytes())
    columns = {name: index.get(name, ndim=None) for name in index.names}
    for number in range(files):
        name = f"shard-{number:06d}.{entry.name.partition('.')[2]}"
        digest = f"{first + number:0{len(entry.digest)}x}"
        meta = index.meta | {"summary": index.meta["summary"] | {"digest": digest}}
        (folder / f"{name}.index").write_bytes(data := b"".join(INDEX_FORMAT.encode(meta, columns)))
        os.link(seed / entry.name, folder / name)
        changes = {"name": name, "digest": digest, "index_digest": read_header(data)[1], "sidecar": None}
        entries.append(entry.model_copy(update=changes))
    (folder / MANIFEST_NAME).write_bytes(manifest.model_copy(update={"shards": tuple(entries)}).encode())
    return ""


@functools.cache
def bytes_a_token(seed):
    """What each sample of the shard takes in it, by key."""
    (path,) = seed.glob("*.index")
    index = Container.from_buffer(INDEX_FORMAT, path.read_bytes())
    keys, offsets = index.get("keys").tobytes(), index.get("key_offsets")
    names = (keys[start:end].decode() for start, end in itertools.pairwise(offsets))
    compression = index.meta["summary"]["size"] / index.meta["end"]
    return dict(zip(names, compression * index.get("sizes") / index.get("lengths"), strict=True))


def stored_bytes(batch, seed):
    samples = zip(batch.keys, batch.cu_seqlens.diff().tolist(), strict=False)
    return sum(bytes_a_token(seed)[key] * tokens for key, tokens in samples)


def measure(root, kind, nodes, sources, files):
    data, seed, width, paths = root / "data", root / kind, KINDS[kind], []
    for number in range(sources):
        (folder := data / str(number)).mkdir(parents=True)
        if kind.startswith("Tar"):
            compress = "zstd" if "zstd" in kind else None
            paths.append(link_shards(folder, files, seed, number * files, width, compress))
        else:
            paths.append(write_megatron(folder, files, width, number * files))
    with distant_server(data, DELAY) as (url, counts):
        config = {
            "data": {
                "sources": [
                    {"name": f"s{number}", "path": f"{url}/{number}{path}", "weight": 1}
                    for number, path in enumerate(paths)
                ]
            },
            "packing": {"max_input_seq_length": WIDTH, "overlong": "split"},
            "loader": {"batch_size": PACKS},
            "storage": {"cache_dir": root / "cache", "plan_dir": root / "plans"},
        }
        open_sources(load_config(config))
        shutil.rmtree(root / "cache", ignore_errors=True)
        counts[:] = 0, 0, 0, sum(path.stat().st_size for path in root.glob("plans/**/*") if path.is_file())
        with PackedLoader(config, rank=nodes // 2, world_size=nodes) as loader:
            tokens, stored = [], 0.0
            for batch in loader:
                tokens.append(batch.num_tokens)
                stored += stored_bytes(batch, seed) if kind.startswith("Tar") else tokens[-1] * width
        data_requests, data_bytes, other_requests, other_bytes = counts[:]
    for folder in (data, root / "cache", root / "plans"):
        shutil.rmtree(folder, ignore_errors=True)
    trained = sum(tokens) * width
    fetched = data_bytes + other_bytes
    ratios = (f"{ratio:.2f}" for ratio in (fetched / stored, fetched / trained, other_bytes / trained))
    requests = (
        f"{count / len(tokens) / PACKS:.2f}" for count in (data_requests + other_requests, other_requests)
    )
    return [kind, nodes, sources, f"{trained / 1e6:.0f}", *ratios, *requests]


def main(chosen):
    warnings.simplefilter("ignore")
    cases = [(kind, *cluster) for cluster in CLUSTERS for kind in KINDS]
    with tempfile.TemporaryDirectory() as root:
        header = ["Data", "Nodes", "Sources", "Trained, MB", "Fetched / stored", "Fetched / tokens"]
        table(
            "One node's epoch",
            [*header, "Of that, indexes", "Requests a pack", "Of those, indexes"],
            [measure(Path(root), *cases[number]) for number in chosen or range(len(cases))],
        )


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]])
