"""Raw Parquet text, tokenised as it is read: python -m benchmarks.raw_text [MEGABYTES [TIMEOUT]]

Every contender shuffles, tokenises on the same two cores, and gives full rows as tensors. Each runs in a
fresh fork with an empty cache. The clock starts where a training script has imported torch and transformers,
so it includes importing the loader and loading the tokenizer. The medians count.
"""

import compileall
import importlib.util
import itertools
import multiprocessing
import os
import random
import signal
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, GPT2Tokenizer  # noqa: F401 (a script with a model has imported it)

from benchmarks.timing import standard_lengths, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, ROWS, FILES, CORES = 2048, 8, 4, 2
STARTS, WHOLE_RUNS = 11, 3  # of each contender, in turn; the first starts go on for two epochs
SECOND_EPOCH_SECONDS = 2  # a peer tokenises all again, so the start of it tells its speed
MEGABYTES = float(sys.argv[1]) if sys.argv[1:] else 20
TIMEOUT = float(sys.argv[2]) if sys.argv[2:] else 45  # seconds for each fork


def write_text(folder, megabytes):
    """Write source code, none of it twice, in documents of the standard workload's lengths."""
    import pyarrow.parquet

    paths = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    paths = [path for path in paths if "site-packages" not in path.parts]
    paths += sorted(Path(torch.__file__).parent.rglob("*.py"))
    random.Random(0).shuffle(paths)
    text, size = "", int(megabytes * 10**6)
    while paths and len(text) < size:
        text += paths.pop().read_text("utf-8", "ignore")
    ends = np.cumsum(standard_lengths(size // 1000) * 4)
    edges = [0, *ends[ends < min(len(text), size)].tolist()]
    texts = [each for start, end in itertools.pairwise(edges) if (each := text[start:end]).strip()]
    folder.mkdir()
    for number in range(FILES):
        own = texts[len(texts) * number // FILES : len(texts) * (number + 1) // FILES]
        pyarrow.parquet.write_table(pyarrow.table({"text": own}), folder / f"{number}.parquet", 1000)
    return edges[-1] / 1e6


def save_tokenizer(folder):
    """The contenders load it from a folder, so that none waits for the Hub."""
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def with_streampack(streampack, folder, tokenizer):
    config = {
        "prepare": {"tokenizer": tokenizer, "lazy": True},
        "data": {"sources": str(folder)},
        "packing": {"max_input_seq_length": WIDTH, "algorithm": "wrapped"},
        "loader": {"batch_size": ROWS},
        "storage": {"cache_dir": tempfile.mkdtemp(dir=folder.parent)},
    }
    loader = streampack.PackedLoader(config)
    return lambda: (batch.input_ids for batch in loader)


def with_zephon(zephon, folder, tokenizer):
    """A thread for each core, since it turns the tokenizer's own off."""
    data = zephon.Dataset.from_path("text", str(folder))

    def epoch():
        source = zephon.StaticMixtureWorkSource([data], {"text": 1.0}, 128, shuffle_within_shard=True)
        pipeline = (
            zephon.Pipeline(source)
            .tokenize(
                tokenizer_id=tokenizer,
                field="text",
                add_attention_mask=False,
                special_tokens="eos",
                parallelism=CORES,
            )
            .pack_flat(WIDTH, algorithm="wrap")
            .batch(ROWS)
            .options(runner="threads")
        )
        return (batch.to_training()["input_ids"] for batch in pipeline)

    return epoch


def with_datasets(datasets, folder, tokenizer):
    """One process, in which the tokenizer uses both cores and finds no offsets. No token is dropped."""
    loaded = AutoTokenizer.from_pretrained(tokenizer)
    encode, end = loaded.backend_tokenizer.encode_batch_fast, [loaded.eos_token_id]
    stream = datasets.load_dataset("parquet", data_dir=str(folder), split="train", streaming=True)

    def epoch():
        left = np.empty(0, np.int64)
        for texts in stream.shuffle(seed=0).iter(256):
            encodings = encode(texts["text"], add_special_tokens=False)
            ids = np.concatenate([left, *(np.array(each.ids + end, np.int64) for each in encodings)])
            full, left = np.split(ids, [len(ids) - len(ids) % (ROWS * WIDTH)])
            yield from torch.from_numpy(full).view(-1, ROWS, WIDTH)

    return epoch


CONTENDERS = {"streampack": with_streampack, "datasets": with_datasets, "zephon": with_zephon}


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def measure(name, folder, epochs):
    """Return the seconds to the first batch; with `epochs`, also each epoch's speed and the tokens.

    Times and speeds are pairs: by the wall clock, and by CPU time.
    """
    began = clocks()
    epoch = CONTENDERS[name](importlib.import_module(name), folder, str(folder.parent / "tokenizer"))
    first = next(batches := epoch())
    seconds = clocks() - began
    assert first.numel() == ROWS * WIDTH, first.shape
    if not epochs:
        return (seconds,)
    tokens = first.numel() + sum(ids.numel() for ids in batches)
    first_speed = tokens / (clocks() - began)
    batches = epoch()
    if name != "streampack":  # a peer's start would count for too much
        next(batches)
    began, again = clocks(), 0
    for ids in batches:
        again += ids.numel()
        if time.perf_counter() - began[0] > SECOND_EPOCH_SECONDS:
            break
    return seconds, first_speed / 1e6, again / (clocks() - began) / 1e6, tokens


def in_a_fork(function, *arguments, timeout=TIMEOUT):
    """Return what the function does, or None if it fails or takes too long."""
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe(duplex=False)

    def run():
        os.setpgid(0, 0)
        there.send(function(*arguments))

    process = context.Process(target=run)
    process.start()
    os.setpgid(process.pid, process.pid)
    there.close()
    try:
        return here.recv() if here.poll(timeout) else None
    except EOFError:
        return None
    finally:
        os.killpg(process.pid, signal.SIGKILL)  # it may still be reading ahead
        process.join()


def shown(pair):
    return "{:.2f} ({:.2f})".format(*pair)


def compare(root, megabytes):
    megabytes, rows = in_a_fork(write_text, root / "text", megabytes), []
    runs = {name: [] for name in CONTENDERS if importlib.util.find_spec(name)}
    for number, name in itertools.product(range(STARTS), runs):
        runs[name].append(in_a_fork(measure, name, root / "text", number < WHOLE_RUNS))
    for name in CONTENDERS:
        if name not in runs:
            rows.append((name, "not installed", "", "", ""))
        elif None in runs[name]:
            rows.append((name, f"failed, or took over {TIMEOUT:.0f} s", "", "", ""))
        else:
            _, first, second, tokens = zip(*runs[name][:WHOLE_RUNS], strict=True)
            figures = [run[0] for run in runs[name]], first, second
            rows.append((name, *(shown(np.median(each, 0)) for each in figures), f"{tokens[0]:,}"))
    title = f"{megabytes:.0f} MB of Python's and torch's source code as Parquet, with {MODEL}'s tokenizer"
    header = "Loader", "First batch, s", "First epoch, M tokens/s", "Second epoch, M tokens/s", "Tokens"
    table(title, header, rows)
    print("\nFigures in brackets go by CPU time.")


def start_on_more(root):
    """The files are hard links to one of 25 MB."""
    in_a_fork(repeat_text, root / "text", seed := root / "seed.parquet")
    (folder := root / "large").mkdir()
    rows, count = [], 0
    for label, size in (("100 MB", 10**8), ("100 GB", 10**11)):
        while count * seed.stat().st_size < size:
            os.link(seed, folder / f"{(count := count + 1)}.parquet")
        (seconds,) = in_a_fork(measure, "streampack", folder, False) or [None]
        rows.append((f"{label} in {count:,} files", "failed" if seconds is None else shown(seconds)))
    table("Streampack's first batch", ("Parquet", "Seconds"), rows)


def repeat_text(folder, path):
    import pyarrow.parquet

    copies = -(-25 * 10**6 // sum(each.stat().st_size for each in folder.iterdir()))
    text = pyarrow.concat_tables([pyarrow.parquet.read_table(folder)] * copies)
    pyarrow.parquet.write_table(text, path, 1000)


def main(root, megabytes):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    package = Path(importlib.util.find_spec("streampack").origin).parent
    compileall.compile_dir(package, quiet=1)  # as pip has done for the peers
    in_a_fork(save_tokenizer, root / "tokenizer", timeout=300)
    in_a_fork(write_text, root / "small", 4)
    in_a_fork(measure, "streampack", root / "small", True, timeout=300)  # a machine compiles the kernels once
    compare(root, megabytes)
    start_on_more(root)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), MEGABYTES)
