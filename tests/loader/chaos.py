"""Ranks that read over HTTP while everything goes wrong, against a run in which nothing does.

python -m tests.loader.chaos SECONDS [SEED]
"""

import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from streampack import PackedLoader
from streampack.loader.feed import schedule
from tests.servers import FileServer
from tests.support import make_config, make_samples, pack_keys, random_lengths, write_dataset

FAULTS = [(429, "1"), 429, 503, "reset", "drop", "short", "flip", "stall"]
GLOBAL_BATCH = 12


class ChaosServer(FileServer):
    """It spoils one request in five, but none more than three times in a row, which could be damage."""

    def __init__(self, folder, seed):
        super().__init__(folder)
        self.rng, self.spoilt, self.counts = random.Random(seed), Counter(), Counter()

    def fault_for(self, path, span):
        fault = self.rng.choice(FAULTS) if self.rng.random() < 0.2 else None
        if self.spoilt[path, span] == 3 or (fault == "stall" and path.suffix == ".json"):
            fault = None  # an address that is silent at start-up is taken for a wrong one
        self.spoilt[path, span] = self.spoilt[path, span] + 1 if fault else 0
        self.counts[f"answers: {fault or 'sound'}"] += 1
        return fault


def add_noise(sample):
    return sample | {"input_ids": sample["input_ids"] + np.random.randint(5, size=len(sample["input_ids"]))}


def open_loader(root, rank=0, world_size=1, storage=None, **settings):
    sources = [{"path": f"{root}/plain", "weight": 2}, {"path": f"{root}/zstd", "weight": 1}]
    settings |= {"global_batch_size": GLOBAL_BATCH, "endless": True, "on_error": "skip"}
    config = make_config(sources, 256, loader=settings, storage=storage or {}, packing={"overlong": "split"})
    return PackedLoader(config, rank=rank, world_size=world_size, transform=add_noise)


def rows_of(batch):
    tensors = zip(pack_keys(batch), batch.input_ids, batch.labels, batch.position_ids, strict=True)
    return [
        (keys, batch.global_loss_tokens, *(xxh3_64_hexdigest(row.numpy().tobytes()) for row in rows))
        for keys, *rows in tensors
    ]


def train(url, cache, rank, world_size, state, steps, seed):
    rng, counts, received = random.Random(seed), Counter(), []
    storage = {"timeout": 1, "cache_dir": cache, "cache_size": "1MB"}
    settings = {"num_workers": rng.randrange(3), "worker_timeout": 3, "max_worker_restarts": 1000}
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda _: None
    with open_loader(url, rank, world_size, storage, **settings) as loader:
        loader.load_state_dict(state)
        while len(received) < steps:
            batches = iter(loader)
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.choice([0.01, 0.1, 1, 8]) * rng.uniform(0.1, 1))
                while len(received) < steps:
                    received.extend(itertools.islice(batches, 1))  # no interrupt comes between the two
                    if rng.random() < 0.04 and (workers := multiprocessing.active_children()):
                        harm = rng.choice([signal.SIGKILL, signal.SIGSTOP])
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(rng.choice(workers).pid, harm)
                        counts[f"workers: {harm.name}"] += 1
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                counts["interrupts"] += 1
        counts["workers replaced"] = loader.stats.worker_restarts
        return [rows_of(batch) for batch in received], loader.state_dict(), counts


def report(pipe, *arguments):
    try:
        pipe.send(train(*arguments))
    except BaseException:
        pipe.send(traceback.format_exc())


def run_ranks(url, caches, state, steps, rng):
    context, ranks = multiprocessing.get_context("fork"), []
    for rank, cache in enumerate(caches):
        ours, theirs = context.Pipe(duplex=False)
        arguments = theirs, url, cache, rank, len(caches), state, steps, rng.random()
        ranks.append((context.Process(target=report, args=arguments), ours))
        ranks[-1][0].start()
        theirs.close()
    try:
        results = [pipe.recv() if pipe.poll(240) else "it hangs" for _, pipe in ranks]
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()
    assert not [print(result) for result in results if isinstance(result, str)]
    return results


def run(folder, seconds, seed):
    """At least two rounds, each a resume on another number of ranks. Returns what happened, by kind."""
    schedule._TASK_SLOTS = 4096
    for name, compress in (("plain", None), ("zstd", "zstd")):
        shards = [make_samples(random_lengths(300, 300, at), f"{name}{at}-", at) for at in range(4)]
        write_dataset(folder / name, shards, compress=compress)
    calm, rng, counts = open_loader(folder), random.Random(seed), Counter()
    expected, state, world_size, end = iter(calm), calm.state_dict(), 1, time.monotonic() + seconds
    calm.peek()  # ranks inherit the compiled kernels
    with ChaosServer(folder, seed) as server:
        while counts["resumes"] < 2 or time.monotonic() < end:
            world_size = rng.choice([size for size in (1, 2, 3, 4) if size != world_size])
            caches = [folder / f"node{rng.randrange(3)}" for _ in range(world_size)]
            steps = rng.randrange(20, 60)
            results = run_ranks(server.url, caches, state, steps, rng)
            for step in range(steps):
                assert [row for rows, _, _ in results for row in rows[step]] == rows_of(next(expected))
            state = results[0][1]
            assert all(own == calm.state_dict() for _, own, _ in results)
            counts += sum((own for _, _, own in results), Counter(resumes=1, steps=steps))
        return counts + server.counts + Counter(epochs=calm.epoch)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        totals = run(Path(scratch), float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
    print(
        "Every batch was that of the calm run.",
        *(f"{n:8,} {kind}" for kind, n in sorted(totals.items())),
        sep="\n",
    )
