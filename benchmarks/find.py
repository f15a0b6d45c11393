"""How fast and how right `streampack find` is: python -m benchmarks.find [MILLIONS OF TOKENS]

The text is the standard library's docstrings, under GPT-2's tokenizer. Modules take turns to give the data
and the evaluation items, and some of those are planted in the data, as they are or changed.
"""

import ast
import json
import os
import random
import re
import resource
import sys
import sysconfig
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from benchmarks.timing import standard_lengths, table
from streampack import ShardWriter, find

MODEL, ITEMS, PLANTED = "openai-community/gpt2", 10_000, 200
TASK = "Read the following passage with care, and then say which module of the library it describes.\n"
CHANGES = {
    "As it is": lambda words: words,
    "In capitals, with other spacing": lambda words: [f"{word.upper()} " for word in words],
    "The first 60%": lambda words: words[: len(words) * 6 // 10],
    "Every 15th word changed": lambda words: replaced(words, 15),
    "Every 8th word changed": lambda words: replaced(words, 8),
    "Every 4th word changed": lambda words: replaced(words, 4),
}


def replaced(words, period):
    return [word if (at + 1) % period else "thing" for at, word in enumerate(words)]


def docstrings():
    """Those of the data's modules, and those of the items' modules."""
    sides = [{}, {}]
    for number, path in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                sides[number % 2][text] = None
    return [list(side) for side in sides]


def write_items(path, texts):
    path.write_text("".join(json.dumps({"question": TASK + text}) + "\n" for text in texts))
    return path


def runs_of_words(text, length):
    words = re.findall(r"[a-z0-9]+", text.lower())
    return {tuple(words[at : at + length]) for at in range(len(words) - length + 1)}


def accuracy(root, tokenizer, data, others):
    rng, items = random.Random(0), [text for text in others if len(text.split()) >= 20]
    planted = [
        f"{rng.choice(data)[:40]} {' '.join(change(text.split()))}"
        for change in CHANGES.values()
        for text in rng.sample(items, PLANTED)
    ]
    with ShardWriter(root / "real", tokenizer) as writer:
        writer.write_all({"text": text} for text in [*planted, *(TASK + text for text in data)])
    found = find(root / "real", against=write_items(root / "real.jsonl", items), tokenizer=tokenizer, show=0)
    hits = np.array([int(each.rpartition("#")[2]) for each in found.ids])
    counts = np.bincount(hits // PLANTED, minlength=len(CHANGES))
    rows = [[name, PLANTED, count] for name, count in zip(CHANGES, counts, strict=False)]
    # The modules do share some sentences. A hit is false unless it has eight words in a row of an item.
    known = set().union(*(runs_of_words(text, 8) for text in items))
    unplanted = [data[at - len(planted)] for at in hits if at >= len(planted)]
    false = sum(known.isdisjoint(runs_of_words(text, 8)) for text in unplanted)
    rows += [
        ["Not planted, with the items' template", len(data), f"{len(unplanted)}, of which {false} false"]
    ]
    table(f"Hits against {len(items):,} real items", ["Samples", "Number", "Found"], rows)


def write_corpus(folder, tokenizer, data, millions):
    """Samples of runs of 32 tokens of real text. The shards after the first few million are hard links."""
    rng, ids = np.random.default_rng(0), np.array(tokenizer("\n".join(data), verbose=False)["input_ids"])
    with ShardWriter(folder / "0", vocab_size=len(tokenizer)) as writer:
        for length in (lengths := standard_lengths(30_000)):
            starts = rng.integers(0, len(ids) - 32, -(-length // 32))
            writer.write({"input_ids": ids[np.add.outer(starts, np.arange(32)).ravel()[:length]]})
    for number in range(1, copies := max(round(millions * 1e6 / lengths.sum()), 1)):
        (folder / str(number)).mkdir()
        for file in (folder / "0").iterdir():
            if file.is_file():
                os.link(file, folder / str(number) / file.name)
    sources = [{"name": f"s{at}", "path": str(folder / str(at)), "weight": 1} for at in range(copies)]
    return {"data": {"sources": sources}, "packing": {"max_input_seq_length": 4096}}


def speed(root, tokenizer, data, others, millions):
    config, rng, words = (
        write_corpus(root, tokenizer, data, millions),
        random.Random(0),
        " ".join(others).split(),
    )
    texts = (
        " ".join(word for at in rng.sample(range(len(words)), 12) for word in words[at : at + 5])
        for _ in range(ITEMS)
    )
    queries = {
        f"Against {ITEMS:,} items of 60 words": {"against": write_items(root / "eval.jsonl", texts)},
        "A text": {"text": "Which river runs through Zurich?"},
        "Duplicates": {"duplicates": True},
    }
    rows = []
    for name, query in queries.items():
        find(root / "0", **query, tokenizer=tokenizer, show=0)  # it compiles the kernels
        began, before = time.perf_counter(), time.process_time()
        tokens = find(config, **query, tokenizer=tokenizer, show=0).searched_tokens / 1e6
        seconds, cpu = time.perf_counter() - began, time.process_time() - before
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        rows.append([name, f"{seconds:.1f}", f"{tokens / seconds:,.0f}", f"{tokens / cpu:,.0f}", f"{peak:,}"])
    header = ["Search", "Seconds", "M tokens a second", "M a CPU second", "Peak MiB of the process"]
    table(f"Whole searches of {tokens:,.0f} M tokens", header, rows)


def main(millions=1000):
    warnings.simplefilter("ignore")
    tokenizer, (data, others) = AutoTokenizer.from_pretrained(MODEL), docstrings()
    with tempfile.TemporaryDirectory() as name:
        accuracy(Path(name), tokenizer, data, others)
        speed(Path(name), tokenizer, data, others, millions)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
