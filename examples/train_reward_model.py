"""A reward model on packed pairs: one score for each sequence. It makes up its own data."""

import random
import tempfile

import torch
import torch.nn.functional as F
from common import make_model

import streampack


def write_pairs(folder):
    rng = random.Random(0)
    with streampack.ShardWriter(folder, "bytes", side="both") as writer:
        for _ in range(256):
            a, b = rng.randrange(100), rng.randrange(100)
            writer.write(
                {"prompt": f"What is {a} + {b}?", "chosen": f"It is {a + b}.", "rejected": "No idea."}
            )


def main(argv=None):
    """Returns each step's share of pairs in which the chosen side scores higher."""
    accuracies = []
    with tempfile.TemporaryDirectory() as folder:
        write_pairs(folder)
        config = {
            "data": {"sources": folder},
            "packing": {"max_input_seq_length": 256, "share_prefix": True},
            "loader": {"batch_size": 2},
            "mb_spec": {"max_tokens_per_mb": 256},
        }
        model = make_model(266)
        head = torch.nn.Linear(model.config.hidden_size, 1)
        optimizer = torch.optim.Adam([*model.model.parameters(), *head.parameters()], lr=3e-3)
        for batch in streampack.PackedLoader(config, model=model):
            wins = 0
            for micro in batch.micro_batches():
                hidden = model.model(**micro.model_inputs(labels=False)).last_hidden_state
                rows = micro.by_sample(head(hidden)[..., 0])
                scores = rows.values()[rows.offsets()[1:] - 1]  # at each sequence's last token
                margins = scores[0::2] - scores[1::2]  # a pair's chosen row is first
                (-F.logsigmoid(margins).sum() / micro.global_groups).backward()
                wins += int((margins > 0).sum())
            optimizer.step()
            optimizer.zero_grad()
            accuracies.append(wins / batch.global_groups)
            print(f"step {len(accuracies)} accuracy {accuracies[-1]:.2f}")
    return accuracies


if __name__ == "__main__":
    main()
