"""Ranks that read over HTTP while everything goes wrong, against a run in which nothing does.

python -m tests.loader.chaos SECONDS [SEED]
"""

import contextlib
import itertools
import json
import logging
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from streampack import PackedLoader
from streampack.catalog import lazy, units
from streampack.loader.feed import schedule
from tests.catalog.raw_text import documents, put
from tests.servers import FileServer
from tests.support import LARGE_FRAMES, make_config, make_samples, pack_keys, random_lengths, write_dataset

FAULTS = [(429, "1"), 429, 503, "reset", "drop", "short", "flip", "stall"]
GLOBAL_BATCH = 12
LAZY = {"tokenizer": "bytes", "lazy": True}


class ChaosServer(FileServer):
    """It spoils one request in five, but none more than three times in a row, which could be damage."""

    def __init__(self, folder, seed):
        super().__init__(folder)
        self.rng, self.spoilt, self.counts = random.Random(seed), Counter(), Counter()

    def fault_for(self, path, span):
        fault = self.rng.choice(FAULTS) if self.rng.random() < 0.2 else None
        if self.spoilt[path, span] == 3 or (fault == "stall" and path.suffix == ".json"):
            fault = None  # an address that is silent at start-up is taken for a wrong one
        if fault == "flip" and path.parent.name == "raw":
            fault = None  # a user's own file has no checksum that would show it
        self.spoilt[path, span] = self.spoilt[path, span] + 1 if fault else 0
        self.counts[f"answers: {fault or 'sound'}"] += 1
        return fault


def add_noise(sample):
    return sample | {"input_ids": sample["input_ids"] + np.random.randint(5, size=len(sample["input_ids"]))}


def open_loader(root, rank=0, world_size=1, storage=None, **settings):
    sources = [{"path": f"{root}/plain", "weight": 2}, {"path": f"{root}/zstd", "weight": 1}]
    sources += [{"path": f"{root}/solid", "weight": 1}]
    sources += [{"path": f"{root}/raw/{{a.jsonl,b.jsonl.gz}}", "weight": 1, "prepare": LAZY}]
    settings |= {"global_batch_size": GLOBAL_BATCH, "endless": True, "on_error": "skip"}
    config = make_config(sources, 256, loader=settings, storage=storage or {}, packing={"overlong": "split"})
    return PackedLoader(config, rank=rank, world_size=world_size, transform=add_noise)


def rows_of(batch):
    tensors = zip(pack_keys(batch), batch.input_ids, batch.labels, batch.position_ids, strict=True)
    return [
        (keys, batch.global_loss_tokens, *(xxh3_64_hexdigest(row.numpy().tobytes()) for row in rows))
        for keys, *rows in tensors
    ]


def without_course(state):
    """The course says on how many ranks each step was taken."""
    fingerprint, _, additions = state["data"]["fingerprint"].partition(" ")
    return state | {
        "data": state["data"] | {"fingerprint": [fingerprint, json.loads(additions) | {"course": None}]}
    }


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
    for name, compress in (("plain", None), ("zstd", "zstd"), ("solid", LARGE_FRAMES)):
        shards = [make_samples(random_lengths(300, 300, at), f"{name}{at}-", at) for at in range(4)]
        write_dataset(folder / name, shards, compress=compress)
    units._HEAD_BYTES, units._UNITS_A_FILE, units.SMALL_BYTES, lazy.SMALL_BYTES = 2048, 5, 4096, 4096
    for name in ("a.jsonl", "b.jsonl.gz"):
        put(folder / "raw" / name, documents(name, 400, 120))
    calm = open_loader(folder, storage={"cache_dir": folder / "calm"})
    rng, counts = random.Random(seed), Counter()
    expected, state, world_size, end = iter(calm), calm.state_dict(), 1, time.monotonic() + seconds
    with open_loader(folder, storage={"cache_dir": folder / "calm"}) as other:  # ranks inherit the kernels
        list(itertools.islice(other, 10))
        other.load_state_dict(other.state_dict())
        other.peek()
    with ChaosServer(folder, seed) as server:
        while counts["resumes"] < 2 or time.monotonic() < end:
            world_size = rng.choice([size for size in (1, 2, 3, 4) if size != world_size])
            caches = [folder / f"node{rng.randrange(3)}" for _ in range(world_size)]
            steps = rng.randrange(20, 60)
            shutil.rmtree(rng.choice(caches) / "prepared", ignore_errors=True)  # as on a new node
            for thread in threading.enumerate():  # ranks are forks, and must not inherit a lock that is held
                if thread.name.startswith("streampack-prepare"):
                    calm.feed._planner.catalog.lazy[0].stop()
                    thread.join()
            results = run_ranks(server.url, caches, state, steps, rng)
            for step in range(steps):
                got = sorted(row for rows, _, _ in results for row in rows[step])  # ranks share by cost
                wanted = sorted(rows_of(next(expected)))
                assert got == wanted, f"Step {step} on {world_size} ranks has {got}, and not {wanted}."
            state = results[0][1]
            assert all(own == state for _, own, _ in results)
            assert without_course(state) == without_course(calm.state_dict())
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
