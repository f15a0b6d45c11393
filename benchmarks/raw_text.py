"""Raw Parquet text, tokenised as it is read: python -m benchmarks.raw_text [MEGABYTES]

Every contender shuffles, tokenises with all cores, and gives full rows as tensors. Each runs in a fresh fork,
with its libraries imported and an empty cache. The clock starts before it loads the tokenizer.
"""

import importlib.util
import itertools
import multiprocessing
import os
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
import torch
from transformers import AutoTokenizer, GPT2TokenizerFast  # noqa: F401 (so that no contender imports it)

from benchmarks.timing import standard_lengths, table
from streampack import PackedLoader

MODEL = "openai-community/gpt2"
WIDTH, ROWS, FILES, CORES = 2048, 8, 4, len(os.sched_getaffinity(0))
SECOND_EPOCH_SECONDS = 2  # a peer tokenises all again, so the start of it tells its speed


def write_text(folder, megabytes, files):
    """Documents of the standard workload's lengths, in words drawn from the standard library's prose."""
    source = Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py").read_text("utf-8")
    words = np.array([word for word in source.split() if word.isalpha()], object)
    rng, size = np.random.default_rng(0), megabytes * 10**6 // files
    folder.mkdir()
    for number in range(files):
        counts = standard_lengths(size // 3700, number)
        texts = [" ".join(part) for part in np.split(rng.choice(words, counts.sum()), counts.cumsum()[:-1])]
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), folder / f"{number}.parquet", 1000)


def ours(folder, cache):
    config = {
        "prepare": {"tokenizer": MODEL, "lazy": True},
        "data": {"sources": str(folder)},
        "packing": {"max_input_seq_length": WIDTH, "algorithm": "wrapped"},
        "loader": {"batch_size": ROWS},
        "storage": {"cache_dir": cache},
    }
    loader = PackedLoader(config)
    return lambda: (batch.input_ids for batch in loader)


def with_zephon(folder, _):
    import zephon

    def epoch():
        data = zephon.Dataset.from_path("text", str(folder))
        source = zephon.StaticMixtureWorkSource([data], {"text": 1.0}, 1024, shuffle_within_shard=True)
        pipeline = (
            zephon.Pipeline(source)
            .tokenize(
                tokenizer_id=MODEL,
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


def with_datasets(folder, _):
    """One process, in which the tokenizer uses all cores."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def rows_of(texts):
        encoded = tokenizer.backend_tokenizer.encode_batch_fast(texts["text"], add_special_tokens=False)
        ids = np.concatenate([[*each.ids, tokenizer.eos_token_id] for each in encoded])
        return {"ids": list(ids[: len(ids) // WIDTH * WIDTH].reshape(-1, WIDTH))}

    stream = datasets.load_dataset("parquet", data_dir=str(folder), split="train", streaming=True)
    rows = stream.shuffle(seed=0).map(rows_of, batched=True, batch_size=256, remove_columns=["text"])
    return lambda: (torch.from_numpy(np.stack(batch["ids"])) for batch in rows.iter(ROWS))


def measure(contender, folder, epochs):
    """Return the seconds to the first batch, and the tokens a second of each epoch."""
    cache = tempfile.mkdtemp(dir=folder.parent)
    began = time.perf_counter()
    epoch = contender(folder, cache)
    tokens = next(batches := epoch()).numel()
    figures = [time.perf_counter() - began]
    if epochs:
        tokens += sum(ids.numel() for ids in batches)
        figures.append(tokens / (time.perf_counter() - began))
        batches = epoch()
        if contender is not ours:  # its start would count for too much
            next(batches)
        began = time.perf_counter()
        in_time = itertools.takewhile(lambda _: time.perf_counter() < began + SECOND_EPOCH_SECONDS, batches)
        tokens = sum(ids.numel() for ids in in_time)
        figures.append(tokens / (time.perf_counter() - began))
    return figures


def in_a_fork(*arguments):
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe(duplex=False)
    process = context.Process(target=lambda: there.send(measure(*arguments)))
    process.start()
    there.close()
    try:
        return here.recv()
    finally:
        process.kill()  # it may still be reading ahead
        process.join()


def main(root, megabytes):
    contenders = {"Streampack": ours, "datasets, streaming": with_datasets}
    if importlib.util.find_spec("zephon"):
        import zephon  # noqa: F401

        contenders["Zephon"] = with_zephon
    else:
        print("Zephon is left out. Install it with: pip install zephon")
    write_text(root / "text", megabytes, FILES)
    in_a_fork(ours, root / "text", False)  # it compiles the kernels, once for a machine
    rows = []
    for name, contender in contenders.items():
        first, *rates = in_a_fork(contender, root / "text", True)
        rows.append((name, f"{first:.2f}", *(f"{rate / 1e6:.2f}" for rate in rates)))
    header = "Loader", "First batch, s", "First epoch, M tokens/s", "Second epoch, M tokens/s"
    table(f"{megabytes} MB of Parquet text", header, rows)

    write_text(large := root / "large", 100, 1)
    rows = [("100 MB in one file", f"{in_a_fork(ours, large, False)[0]:.2f}")]
    for number in range(1, count := 10**11 // (large / "0.parquet").stat().st_size):
        os.link(large / "0.parquet", large / f"{number}.parquet")
    rows.append((f"100 GB in {count:,} files", f"{in_a_fork(ours, large, False)[0]:.2f}"))
    table("Streampack's first batch", ("Text", "Seconds"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 64)
