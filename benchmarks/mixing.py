"""The planner's speed, the mix of its steps, and resuming a very large run."""

import functools
import json
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from benchmarks import workload
from benchmarks.scale import SHARD_SAMPLES, link_dataset, open_stream
from benchmarks.timing import standard_lengths, table
from streampack import PackedLoader, ShardWriter, load_config
from streampack.plan.progress import Cursor
from streampack.plan.steps import RankLayout, plan_steps

ROUNDS = 9


def write(folder, lengths, shards=1):
    if not folder.exists():
        with ShardWriter(
            folder, max_shard_samples=-(-len(lengths) // shards), max_shard_bytes=1 << 40
        ) as writer:
            for number, length in enumerate(lengths):
                writer.write({"input_ids": np.full(length, number % 50_000, np.uint16)})
    return str(folder)


def plain(sources, width=4096, **data):
    return {
        "data": {"sources": sources, **data},
        "packing": {"max_input_seq_length": width, "overlong": "split"},
        "loader": {"batch_size": workload.BATCH},
    }


def rates(configs):
    """M tokens a second of processor time under each config: the median of epochs that take turns."""
    loaders, rounds = [PackedLoader(config) for config in configs], []
    for _ in range(ROUNDS + 1):
        rounds.append([])
        for loader in loaders:
            start = time.process_time()
            tokens = sum(batch.num_tokens for batch in loader)
            rounds[-1].append(tokens / (time.process_time() - start) / 1e6)
    return np.median(rounds[1:], axis=0)


def speed(root):
    for shards in (8, 200):
        if not (root / f"standard-{shards}").exists():
            workload.write_standard(root / f"standard-{shards}", shards=shards)
    rng = np.random.default_rng(0)
    short = write(root / "short", rng.integers(30, 101, 300_000), 8)
    parts = np.split(standard_lengths(40_000), 200)
    many = [{"path": write(root / f"source-{n}", own), "weight": 1 + n % 7} for n, own in enumerate(parts)]

    cases = {
        "The standard workload": workload.standard_config(root / "standard-8"),
        "The same in 200 shards": workload.standard_config(root / "standard-200"),
        "300,000 short documents": plain(short),
        "200 weighted sources": plain(many),
    }
    rows = [[name, f"{rate:.0f}"] for name, rate in zip(cases, rates(cases.values()), strict=True)]
    table("For each second of processor time", ["Data", "M tokens"], rows)


def steps_of(config, size, count):
    stream = open_stream(load_config(config))
    packs = plan_steps(stream, RankLayout(0, 1, size, endless=True), Cursor(0, 0), count).packs
    return stream.planner.catalog, [packs.cut(at, at + size).pieces for at in range(0, len(packs), size)]


def mix(root):
    rng = np.random.default_rng(0)
    web = write(root / "web", standard_lengths(60_000), 200)
    books = write(root / "books", rng.integers(85_000, 255_000, 200), 4)
    tiny = write(root / "tiny", rng.integers(30, 101, 600_000), 8)
    blend = [{"path": web, "weight": 0.85}, {"path": books, "weight": 0.15}]

    def share_of_books():
        catalog, steps = steps_of(plain(blend), 1024, 100)
        shares = [np.average(catalog.source_of[own["shard"]], weights=own["length"]) for own in steps]
        return f"{min(shares):.1%} to {max(shares):.1%}"

    def largest_book(sources):
        steps = steps_of(plain(sources), 128, 800)[1]
        sums = (np.bincount(own["shard"] * 400 + own["sample"], own["length"]) for own in steps)
        return f"{max(own.max() / own.sum() for own in sums):.1%}"

    def shards():
        return min(len(np.unique(own["shard"])) for own in steps_of(plain(web), 1024, 30)[1])

    folders = [write(root / f"small-{n}", own) for n, own in enumerate(np.split(standard_lengths(3000), 30))]

    def fill(sources, width):
        stream = open_stream(load_config(plain(sources, width)))
        return f"{stream.planner.catalog.totals.tokens / stream.count_packs(0) / width:.1%}"

    cases = {
        "A 15% source of books, in steps of 1,024 packs": share_of_books,
        "The largest part of a 128-pack step that is one book": functools.partial(largest_book, blend),
        "The same with books alone": functools.partial(largest_book, books),
        "The fewest of 200 shards in a step of 4 M tokens": shards,
        "Fill at width 131,072 with 65-token documents": functools.partial(fill, tiny, 131_072),
        "Fill at width 32,768 with 30 folders of 100 samples": functools.partial(fill, folders, 32_768),
    }
    table("The mix", ["Case", "Result"], [[name, case()] for name, case in cases.items()])


def resume(root):
    if not (root / "huge").exists():
        workload.write_standard(root / "seed", workload.SHARDS * SHARD_SAMPLES)
        link_dataset(root / "seed", root / "huge", 10_000)
    rows = []
    for name, data in {"All": {}, "With a holdout": {"holdout": 0.01}}.items():

        def config(width, folder, data=data):
            return plain([{"name": "huge", "path": str(root / "huge")}], width, **data) | {
                "storage": {"plan_dir": str(root / folder)}
            }

        loader, start = PackedLoader(config(4096, f"plans-{time.time()}")), time.perf_counter()
        steps = len(loader)
        row = [name, f"{time.perf_counter() - start:.1f}"]
        loader.skip(steps * 9 // 10)
        state = loader.state_dict()
        for width in (4096, 8192):
            start = time.perf_counter()
            loader = PackedLoader(config(width, f"none-{time.time()}"))
            loader.load_state_dict(state, allow_changes=True)
            next(iter(loader))
            row.append(f"{time.perf_counter() - start:.1f}")
        rows.append([*row, f"{len(json.dumps(state)):,}"])
    header = ["Samples", "`len`, s", "Resume at 90%, s", "At twice the width, s", "State, bytes"]
    table("100 million samples in 10,000 shards, with no table", header, rows)


def main():
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(action="ignore"):
        for part in (speed, mix, resume):
            part(Path(root))


if __name__ == "__main__":
    main()
