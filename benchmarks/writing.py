"""Writing shards: token ids beside `webdataset.TarWriter`, and text beside bare `encode_batch`.

Each side starts with its tokenizer loaded. Ours also reads the file, renders chats, finds their labels,
indexes and checksums. `encode_batch_fast` leaves out the offsets that labels need.
"""

import copy
import json
import os
import shutil
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
import webdataset
from transformers import AutoTokenizer

from benchmarks.timing import race, standard_lengths, table
from streampack import ShardWriter
from streampack.config.prepare import PrepareConfig
from streampack.records.tokenizers.tokenizer import load_tokenizer
from streampack.storage.files import Storage
from streampack.write.build import Preparation
from streampack.write.job import write_dataset

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKEN_SAMPLES = 10_000
TEXT_CHARACTERS, TEXT_ROUNDS = 4_000_000, 5
BATCH = 1024
POOL_COPIES = 12


def token_ids(folder):
    rng = np.random.default_rng(0)
    samples = [
        {
            "input_ids": rng.integers(0, 100_000, length, np.int32),
            "loss_mask": (np.arange(length) >= length // 3).astype(np.uint8),
        }
        for length in standard_lengths(TOKEN_SAMPLES)
    ]

    def ours():
        with ShardWriter(folder / "ours") as writer:
            for sample in samples:
                writer.write(sample)
        shutil.rmtree(folder / "ours")

    def theirs():
        # mtime=0 spares it a PAX header on every member.
        with webdataset.TarWriter(str(folder / "theirs.tar"), mtime=0) as writer:
            for number, sample in enumerate(samples):
                files = {"input_ids.npy": sample["input_ids"], "loss_mask.npy": sample["loss_mask"]}
                writer.write({"__key__": f"{number:09d}", **files})
        (folder / "theirs.tar").unlink()

    seconds = race({"ShardWriter": ours, "webdataset.TarWriter": theirs}, rounds=11)
    tokens = sum(len(sample["input_ids"]) for sample in samples)
    rows = [
        (name, f"{tokens / taken / 1e6:.1f}", f"{seconds['webdataset.TarWriter'] / taken:.1f}x")
        for name, taken in seconds.items()
    ]
    table(f"Writing token ids, {len(samples):,} samples", ("Writer", "M tokens/s", "Ratio"), rows)


def parquet_to_shards(folder):
    """Ids follow Zipf's law. Lists of 64-bit integers are what `datasets` saves unless it is told a type."""
    lengths = standard_lengths(3 * TOKEN_SAMPLES)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    ids = np.random.default_rng(0).zipf(1.2, offsets[-1]) % 50_000
    mask = np.concatenate([np.arange(length) >= length // 3 for length in lengths])
    path, rows = folder / "tokens.parquet", []

    def ours():
        write_dataset([str(path)], str(folder / "out"), Preparation(PrepareConfig(), Storage()))
        shutil.rmtree(folder / "out")

    def bare():
        for _ in pyarrow.parquet.ParquetFile(path).iter_batches(256, use_threads=False):
            pass

    for name, types in (("int32 and int8", (np.int32, np.int8)), ("int64", (np.int64, np.int64))):
        columns = [
            pyarrow.ListArray.from_arrays(offsets, values.astype(kind))
            for values, kind in zip((ids, mask), types, strict=True)
        ]
        pyarrow.parquet.write_table(
            pyarrow.table(columns, ["input_ids", "loss_mask"]), path, row_group_size=1000
        )
        seconds = race({"ours": ours, "bare": bare}, clock=time.process_time)
        rows.append(
            (name, f"{len(ids) / seconds['ours'] / 1e6:.1f}", f"{seconds['bare'] / seconds['ours']:.0%}")
        )
    table(
        "Parquet to shards", ("Ids and mask as", "M tokens a CPU-second", "Of only decoding the file"), rows
    )


def documents(scale):
    """The standard library's source, cut to the standard workload's lengths times `scale` in characters."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text("utf-8") for file in files)[:TEXT_CHARACTERS]
    ends = np.cumsum(scale * standard_lengths(TEXT_CHARACTERS // 100)).tolist()
    pieces = (text[start:end] for start, end in zip([0, *ends], ends, strict=False))
    return [
        piece for piece in pieces if piece[: len(piece) // 2].strip() and piece[len(piece) // 2 :].strip()
    ]


def as_chat(text):
    half = len(text) // 2
    return [{"role": "user", "content": text[:half]}, {"role": "assistant", "content": text[half:]}]


def text_to_shards(folder):
    reference, tokenizer = AutoTokenizer.from_pretrained(MODEL), load_tokenizer(MODEL)
    workloads = {}
    for size, texts in (("", documents(4)), ("short ", documents(1))):
        chats = list(map(as_chat, texts))
        rendered = reference.apply_chat_template(chats, tokenize=False)
        workloads[f"{size}text"] = [{"text": text} for text in texts], texts
        workloads[f"{size}chats"] = [{"messages": chat} for chat in chats], rendered
    rows = []
    for name, (records, rendered) in workloads.items():
        path = folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))

        unused = [copy.deepcopy(tokenizer) for _ in range(TEXT_ROUNDS + 2)]  # so that none knows a word yet

        def ours(path=path, unused=unused):
            unused.insert(0, unused.pop())  # it is freed later, off the clock
            report = write_dataset(
                [str(path)], str(folder / "out"), Preparation(PrepareConfig(), Storage(), unused[0])
            )
            shutil.rmtree(folder / "out")
            return report

        def bare(method, rendered=rendered):
            for start in range(0, len(rendered), BATCH):
                method(rendered[start : start + BATCH], add_special_tokens=False)

        backend = reference.backend_tokenizer
        contenders = {
            "ours": ours,
            "bare": lambda backend=backend: bare(backend.encode_batch),
            "fast": lambda backend=backend: bare(backend.encode_batch_fast),
        }
        seconds = race(contenders, rounds=TEXT_ROUNDS)
        tokens = ours().manifest.tokens
        shares = (f"{seconds[peer] / seconds['ours']:.0%}" for peer in ("bare", "fast"))
        rows.append((name, tokens // len(records), f"{tokens / seconds['ours'] / 1e6:.2f}", *shares))
    header = ("JSONL of", "Tokens a record", "M tokens/s", "Of encode_batch", "Of encode_batch_fast")
    table(f"Text to shards with {MODEL}", header, rows)


def chats_on_a_pool(folder):
    """Several parts, with a process for each core. Their start-up counts, and each side runs once."""
    reference, tokenizer = AutoTokenizer.from_pretrained(MODEL), load_tokenizer(MODEL)
    chats = list(map(as_chat, documents(1)))
    rendered = reference.apply_chat_template(chats, tokenize=False) * POOL_COPIES
    (path := folder / "many.jsonl").write_text(
        "".join(json.dumps({"messages": chat}) + "\n" for chat in chats) * POOL_COPIES
    )
    began = time.perf_counter()
    for start in range(0, len(rendered), BATCH):
        reference.backend_tokenizer.encode_batch(rendered[start : start + BATCH], add_special_tokens=False)
    bare, began = time.perf_counter() - began, time.perf_counter()
    preparation = Preparation(PrepareConfig(), Storage(), tokenizer)
    tokens = write_dataset(
        [str(path)], str(folder / "out"), preparation, processes=os.cpu_count()
    ).manifest.tokens
    ours = time.perf_counter() - began
    row = f"{len(rendered):,}", f"{tokens / ours / 1e6:.2f}", f"{bare / ours:.0%}"
    table("Short chats to shards on the process pool", ("Records", "M tokens/s", "Of encode_batch"), [row])


def main():
    with tempfile.TemporaryDirectory() as folder:
        token_ids(Path(folder))
        parquet_to_shards(Path(folder))
        text_to_shards(Path(folder))
        chats_on_a_pool(Path(folder))


if __name__ == "__main__":
    main()
