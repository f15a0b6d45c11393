"""Train a small transformers model on packed conversations, in one process.

python examples/train_sft.py data.sources=chats.jsonl prepare.tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct
"""

import time

import torch
from common import make_model, make_parser, parse

import streampack


def main(argv=None):
    args = parse(make_parser(__doc__), argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = make_model(args.vocab_size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    began = time.perf_counter()
    with streampack.PackedLoader(args.config, device=device, model=model) as loader:
        for _ in range(args.epochs):
            for batch in loader:
                loss = streampack.backward(model, batch)
                optimizer.step()
                optimizer.zero_grad()
                print(f"step {loader.stats.batches} loss {loss:.6f}", flush=True)
        stats, seconds = loader.stats, time.perf_counter() - began
    print(
        f"{stats.samples:,} samples, fill {stats.fill:.1%}, {stats.tokens / seconds:,.0f} tokens a second, "
        f"{stats.wait_seconds / seconds:.1%} of the time waiting for data"
    )
    return model


if __name__ == "__main__":
    main()
