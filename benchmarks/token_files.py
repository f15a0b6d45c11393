"""What a rank's start costs on many token files: python -m benchmarks.token_files [FILES]

The files are hard links to one sparse Megatron pair of 2,000 documents, in ten sources.
"""

import os
import struct
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import standard_lengths, table
from streampack import load_config
from streampack.catalog.summaries import summarise_sources
from streampack.loader.feed.feed import open_planner

SOURCES, DOCUMENTS = 10, 2000


def write_sources(root, files):
    lengths = standard_lengths(DOCUMENTS)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, DOCUMENTS, DOCUMENTS + 1)
    columns = lengths.astype(np.int32), 4 * (np.cumsum(lengths) - lengths), np.arange(DOCUMENTS + 1)
    folders = [root / f"source{number}" for number in range(SOURCES)]
    for folder in folders:
        folder.mkdir()
        (folder / "0.idx").write_bytes(header + b"".join(column.tobytes() for column in columns))
        with open(folder / "0.bin", "wb") as file:
            file.truncate(4 * lengths.sum())
        for number in range(1, files // SOURCES):
            for ending in ("bin", "idx"):
                os.link(folder / f"0.{ending}", folder / f"{number}.{ending}")
    return [{"name": folder.name, "path": str(folder), "weight": 1} for folder in folders]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def main(files=50_000):
    with tempfile.TemporaryDirectory() as name:
        sources = write_sources(root := Path(name), files)

        def on_node(node):
            storage = {"cache_dir": str(root / node), "plan_dir": str(root / "plans")}
            packing = {"max_input_seq_length": 8192, "overlong": "split"}
            return load_config({"data": {"sources": sources}, "packing": packing, "storage": storage})

        began = time.perf_counter()
        summarise_sources(on_node("first"), os.cpu_count())
        rows = [["The summary, once for the cluster, on all cores", f"{time.perf_counter() - began:.1f}", ""]]
        began, before = time.perf_counter(), bytes_read()
        open_planner(on_node("second"))
        seconds, read = time.perf_counter() - began, bytes_read() - before
        rows.append(["Opening and planning on a new node", f"{seconds:.1f}", f"{read / 1e6:.1f}"])
    table(f"{files:,} token files", ["Work", "Seconds", "MB read"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
