"""The compose file's trainer: one epoch of a bigram model, on batches from the data workers."""

import sys

import torch

from streampack import PackedLoader

VOCABULARY = 512  # the demo's tokens are bytes and a few markers

model = torch.nn.Embedding(VOCABULARY, VOCABULARY)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
with PackedLoader(sys.argv[1]) as loader:
    steps = len(loader)
    for step, batch in enumerate(loader, 1):
        logits, labels = model(batch.input_ids[:, :-1]), batch.labels[:, 1:]
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 1 or step == steps:
            print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)
    print(f"{loader.stats.tokens:,} tokens; a worker was set aside {loader.stats.worker_restarts} times")
