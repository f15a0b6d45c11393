"""The demo's training loop."""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from streampack.cli.demo.dataset import WIDTH
from streampack.cli.demo.model import TinyModel
from streampack.loader.loader import PackedLoader
from streampack.records.tokenizers.byte_tokenizer import ByteTokenizer


class TrainingStep(NamedTuple):
    loss: float
    tokens: int
    seconds: float  # waiting for the batch included


def open_loader(url: str) -> PackedLoader:
    config = {
        "data": {"sources": url, "max_samples_per_sequence": 16},
        "packing": {"max_input_seq_length": WIDTH},
        "loader": {"batch_size": 4, "endless": True},
        "mb_spec": {"max_tokens_per_mb": 2 * WIDTH},
    }
    return PackedLoader(config, rank=0, world_size=1)


def train(loader: PackedLoader, steps: int) -> Iterator[TrainingStep]:
    torch.set_num_threads(1)  # the model is too small to gain from more, and busy cores would stall them
    torch.manual_seed(0)
    model = TinyModel(ByteTokenizer.info.vocab_size, WIDTH)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    began = time.perf_counter()
    for batch in itertools.islice(loader, steps):
        total = 0.0
        for micro in batch.micro_batches():
            loss = model(micro) / batch.global_loss_tokens
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        yield TrainingStep(total, batch.num_tokens, time.perf_counter() - began)
        began = time.perf_counter()
