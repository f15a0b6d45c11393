"""Conversations with pictures, beside TRL's vision collator with the same processor.

Both sides end with a batch's float32 pixels in the consuming process. Streampack's tokenising was done when
the shards were written, and is not timed; TRL does it for each batch.
"""

import argparse
import functools
import io
import tempfile
import time

import datasets
import numpy as np
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from benchmarks.timing import race, table
from streampack import PackedLoader, ShardWriter

PROCESSOR = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES = [(480, 640), (640, 480), (427, 640), (512, 512), (360, 800)]
TRL_BATCH = 8
# The pictures' sides as a multiple of SIZES, the processor's long side, and how many samples are timed.
SETTINGS = [(6, 2048, 8), (6, 1024, 8), (6, 512, 8), (1, 2048, 8), (1, 512, 64)]


def photo(rng, scale):
    """Smooth noise with some grain, which takes about as many bytes as a photograph."""
    height, width = (scale * side for side in SIZES[rng.integers(len(SIZES))])
    coarse = Image.fromarray(rng.integers(0, 256, (height // 16, width // 16, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height))) + 4 * rng.standard_normal(
        (height, width, 1), np.float32
    )
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=85)
    return file.getvalue()


@functools.cache
def make_chats(count, scale):
    """A tenth have two pictures. Answers have a log-normal number of words, about 90 at the median."""
    rng, chats = np.random.default_rng(0), []
    for number in range(count):
        images = [photo(rng, scale) for _ in range(1 + (number % 10 == 9))]
        words = rng.choice(
            ["the", "red", "house", "is", "near", "a", "tree"], min(int(rng.lognormal(4.5, 1)) + 1, 900)
        )
        question = "Describe this."
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": " ".join(words)}]
        chats.append({"messages": turns, "images": images})
    return chats


def run_ours(loader):
    """Samples, tokens, slots and pixels."""
    loader.rewind()
    totals = np.zeros(4, np.int64)
    for batch in loader:
        pixels = batch.model_inputs()["pixel_values"]
        totals += len(batch.keys), batch.num_tokens, batch.input_ids.numel(), pixels.numel()
    return totals


def run_trl(loader):
    totals = np.zeros(4, np.int64)
    for batch in loader:
        mask, tiles = batch["attention_mask"], batch["pixel_attention_mask"][:, :, 0, 0].sum()
        totals += len(mask), int(mask.sum()), mask.numel(), int(tiles) * batch["pixel_values"][0, 0].numel()
    return totals


def compare(scale, side, count, workers, clock, rounds):
    processor = transformers.AutoProcessor.from_pretrained(PROCESSOR)
    processor.image_processor.size = {"longest_edge": side}
    chats = make_chats(count, scale)
    stored = [chat | {"images": [{"bytes": file} for file in chat["images"]]} for chat in chats]
    dataset = datasets.Dataset.from_list(stored).cast_column("images", datasets.List(datasets.Image()))
    collator = DataCollatorForVisionLanguageModeling(processor)
    theirs = DataLoader(
        dataset, TRL_BATCH, collate_fn=collator, num_workers=workers, persistent_workers=bool(workers)
    )
    with tempfile.TemporaryDirectory() as folder:
        with ShardWriter(folder, processor=processor, pictures_first=True) as writer:
            for chat in chats:
                writer.write(chat)
        config = {
            "data": {"sources": folder},
            "packing": {"max_input_seq_length": 4096},
            "loader": {"batch_size": 1, "num_workers": workers, "persistent_workers": bool(workers)},
        }
        with PackedLoader(config) as ours:
            contenders = {
                "ours": functools.partial(run_ours, ours),
                "TRL": functools.partial(run_trl, theirs),
            }
            totals = {name: run() for name, run in contenders.items()}
            assert (totals["ours"] == totals["TRL"])[[0, 1, 3]].all(), totals
            seconds = race(contenders, rounds, clock)
    rates = [f"{count / seconds[name]:.1f}" for name in contenders]
    fills = [f"{tokens / slots:.0%}" for _, tokens, slots, _ in totals.values()]
    return [f"{640 * scale:,}", side, workers, *rates, f"{seconds['TRL'] / seconds['ours']:.2f}x", *fills]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="without workers, for a busy machine")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    clock = time.process_time if args.cpu_time else time.perf_counter
    rows = [
        compare(*setting, workers, clock, args.rounds)
        for setting in SETTINGS
        for workers in ((0,) if args.cpu_time else (0, 2))
    ]
    header = [
        "file's side",
        "processor's side",
        "workers",
        "Streampack",
        "TRL",
        "ratio",
        "Streampack's fill",
        "TRL's fill",
    ]
    table("Samples a second, with SmolVLM-256M's processor", header, rows)


if __name__ == "__main__":
    main()
