"""A run that moves its weights toward the sources on which it has the most left to learn.

python examples/train_steering.py --out runs/steering

It also runs under torchrun. Halfway, it goes on from its saved state in a new loader.
"""

import argparse
import itertools
import json
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist

import streampack
from streampack.integrations.loss import packed_loss

VOCAB_SIZE, STEPS, STEER_EVERY = 64, 40, 5
TOKENS = {"easy": range(4), "hard": range(4, VOCAB_SIZE)}  # each source counts through its own, in a circle


class Bigram(torch.nn.Embedding):
    """The smallest language model: a token's embedding is the logits of the next."""

    def forward(self, input_ids, **_):
        return super().forward(input_ids)


def write_sources(out):
    rng = random.Random(0)
    for name, tokens in TOKENS.items():
        with streampack.ShardWriter(out / name) as writer:
            for _ in range(400):
                first = rng.randrange(len(tokens))
                ids = itertools.islice(itertools.cycle(tokens), first, first + rng.randint(5, 60))
                writer.write({"input_ids": list(ids)})


def train(loader, model, optimizer, steps):
    for batch in itertools.islice(loader, steps):
        logits = model(**batch.model_inputs(labels=False))
        losses = streampack.loss_by_source(logits, batch)
        packed_loss(logits, batch).loss.backward()
        if dist.is_initialized():  # all ranks must set the same weights
            for summed in (losses, model.weight.grad):
                dist.all_reduce(summed)
        optimizer.step()
        optimizer.zero_grad()
        if loader.next_step % STEER_EVERY == 0:
            # Put your own rule here. A floor keeps each source in each step, so that its loss stays known.
            weights = 0.25 + 0.5 * losses / losses.sum()
            loader.set_weights(dict(zip(loader.source_names, weights.tolist(), strict=True)))
            share = batch.global_source_loss_tokens[1] / batch.global_loss_tokens
            if loader.rank == 0:
                print(f"step {loader.next_step - 1}: hard had {share:.2f}, and now weighs {weights[1]:.2f}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, type=Path, help="a new folder for the data")
    out = parser.parse_args(argv).out
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    if not dist.is_initialized() or dist.get_rank() == 0:
        write_sources(out)
    if dist.is_initialized():
        dist.barrier()
    config = {
        "data": {"sources": [{"name": name, "path": out / name, "weight": 1} for name in TOKENS]},
        "packing": {"max_input_seq_length": 64},
        "loader": {"global_batch_size": 16, "endless": True},
    }
    torch.manual_seed(0)
    model = Bigram(VOCAB_SIZE, VOCAB_SIZE)
    optimizer = torch.optim.SGD(model.parameters(), lr=10)
    with streampack.PackedLoader(config, model=model) as loader:
        train(loader, model, optimizer, STEPS // 2)
        state = json.dumps(loader.state_dict())
    with streampack.PackedLoader(config, model=model) as loader:
        loader.load_state_dict(json.loads(state))  # the weights come with it
        train(loader, model, optimizer, STEPS // 2)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
