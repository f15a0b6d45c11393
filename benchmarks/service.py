"""The data worker on loopback: one trainer against webdataset, and 64 ranks while a worker is killed."""

import contextlib
import json
import logging
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from xxhash import xxh3_64

from benchmarks.timing import race, table
from benchmarks.workload import standard_config, webdataset_loader, write_standard
from streampack import MicroBatchSpec, PackedLoader, load_config
from streampack.loader.client.remote import RemoteFeed
from streampack.loader.feed.decode import Decoder
from streampack.loader.feed.feed import open_planner
from streampack.loader.feed.fetch import ShardFetcher
from streampack.loader.feed.schedule import Schedule
from streampack.plan.progress import Cursor
from streampack.plan.steps import RankLayout
from streampack.plan.stream import PackStream

RANKS, LANES, PASSES_PER_EPOCH, EPOCHS = 64, 8, 5, 10
START_SECONDS = 300


@contextlib.contextmanager
def worker(folder, config):
    """Yields the process and its URL."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path, log = Path(scratch, "config.json"), Path(scratch, "log")
        path.write_text(json.dumps(config))
        command = [sys.executable, "-m", "streampack", "serve", path, "--port", "0"]
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
            try:
                deadline = time.monotonic() + START_SECONDS
                while '"event": "ready"' not in (text := log.read_text()):
                    if process.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"The worker did not start:\n{text}")
                    time.sleep(0.05)
                yield psutil.Process(process.pid), json.loads(text.splitlines()[0])["url"]
            finally:
                process.kill()


class TimedFeed(RemoteFeed):
    """A rank without collation. It notes how long each request took, with queueing and failover."""

    def __init__(self, config, rank_layout, latencies):
        super().__init__(config, rank_layout, Decoder())
        self._latencies = latencies

    def _request(self, cursor, steps):
        began, call = time.perf_counter(), super()._request(cursor, steps)
        call.future.add_done_callback(lambda _: self._latencies.append(time.perf_counter() - began))
        return call


def consume(answers, on_answer=lambda: None):
    """The number of tokens, and a digest of them."""
    tokens, digest = 0, xxh3_64()
    for batches in answers:
        tokens += len(batches.tokens)
        digest.update(batches.tokens)
        on_answer()
    return tokens, digest.hexdigest()


def percentiles(latencies):
    return [f"{value * 1e3:.0f}" for value in np.percentile(latencies, [50, 99])]


def megabytes(process):
    return process.memory_info().rss >> 20


def one_trainer(folder, shards, tokens):
    config = standard_config(shards)
    with worker(folder, config) as (process, url):
        served = config | {"service": {"urls": url}}
        peer, here, there = (
            webdataset_loader(sorted(shards.glob("*.tar"))),
            *map(PackedLoader, (config, served)),
        )

        def epoch(counts):
            if (delivered := sum(counts)) != tokens:
                sys.exit(f"An epoch had {delivered} tokens, not {tokens}.")

        seconds = race(
            {
                "webdataset, in process": lambda: epoch(count for _, count in peer),
                "PackedLoader, in process": lambda: epoch(batch.num_tokens for batch in here),
                "PackedLoader, from one worker": lambda: epoch(batch.num_tokens for batch in there),
            },
            rounds=3,
        )
        base = seconds["webdataset, in process"]
        rows = [[name, f"{tokens / took / 1e6:.1f}", f"{base / took:.1f}"] for name, took in seconds.items()]
        table("One trainer", ["Loader", "M tokens/s", "Ratio to webdataset"], rows)

        latencies, alone = [], load_config(served, ["service.prefetch=1"])
        feed, before = TimedFeed(alone, RankLayout.of(alone, 0, 1), latencies), sum(process.cpu_times()[:2])
        total = sum(consume(feed.batches(Cursor(epoch, 0)))[0] for epoch in range(EPOCHS))
        rate = total / (sum(process.cpu_times()[:2]) - before)
        header = ["Requests", "Median ms", "p99 ms", "M tokens per CPU second of the worker", "Its MiB"]
        row = [len(latencies), *percentiles(latencies), f"{rate / 1e6:.0f}", megabytes(process)]
        table("One request at a time, each for two million tokens", header, [row])


def many_ranks(folder, shards, tokens):
    config = standard_config(shards, data={"lanes": LANES, "epoch_tokens": PASSES_PER_EPOCH * tokens})
    with worker(folder, config) as (victim, first), worker(folder, config) as (survivor, second):
        served, latencies, rows = load_config(config | {"service": {"urls": [first, second]}}), [], []
        rank_layouts = [RankLayout.of(served, rank, RANKS) for rank in range(RANKS)]
        feeds = [TimedFeed(served, rank_layout, latencies) for rank_layout in rank_layouts]
        once = threading.Lock()

        def kill_midway():
            if len(latencies) >= RANKS // 2 and once.acquire(blocking=False):
                victim.kill()

        def run(name, epochs):
            latencies.clear()
            began, memory = time.perf_counter(), []
            with ThreadPoolExecutor(RANKS) as pool:
                results = []
                for epoch in epochs:
                    streams = [feed.batches(Cursor(epoch, 0)) for feed in feeds]
                    results += pool.map(consume, streams, [kill_midway] * RANKS)
                    memory.append(megabytes(survivor))
            rate = sum(count for count, _ in results) / (time.perf_counter() - began)
            rows.append(
                [
                    name,
                    len(latencies),
                    *percentiles(latencies),
                    f"{rate / 1e6:.0f}",
                    " ".join(map(str, memory)),
                ]
            )
            return results

        digests = run("one epoch, in which one of two is killed", [0])
        moved = sum(feed.restarts > 0 for feed in feeds)
        run(f"{EPOCHS} more epochs, on the other", range(1, EPOCHS + 1))
    stream = PackStream(open_planner(served))
    tasks = (
        Schedule(stream, rank_layout, MicroBatchSpec()).tasks(Cursor(0, 0)) for rank_layout in rank_layouts
    )
    fetcher = ShardFetcher(stream.planner.catalog)
    if not moved or digests != [consume(map(fetcher.fetch, of_rank)) for of_rank in tasks]:
        sys.exit("No rank met the killed worker, or a rank's tokens differ from local ones.")
    header = ["Run", "Requests", "Median ms", "p99 ms", "M tokens/s", "MiB after each epoch"]
    table(f"{RANKS} ranks that ask as fast as they can", header, rows)
    print(f"\nNo errors. {moved} ranks failed over, and every rank's tokens in that epoch equal local ones.")


def main():
    logging.getLogger("streampack").setLevel(logging.ERROR)  # every rank would report the killed worker
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokens = write_standard(folder / "shards")
        one_trainer(folder, folder / "shards", tokens)
        many_ranks(folder, folder / "shards", tokens)


if __name__ == "__main__":
    main()
