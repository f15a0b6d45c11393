"""Accelerate needs no adapter: the loader shards itself, and is saved as any stateful object is.

torchrun --nproc-per-node 2 examples/train_accelerate.py --out runs/acc [--resume runs/acc/step-100]
"""

from pathlib import Path

import torch
from accelerate import Accelerator
from common import make_model, make_optimizer, make_trainer_parser, parse

import streampack


def main(argv=None):
    args = parse(make_trainer_parser(__doc__), argv)
    # Micro-batches accumulate the gradients, so gradient_accumulation_steps stays 1.
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = make_model(args.vocab_size)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    loader = accelerator.prepare(streampack.PackedLoader(args.config, accelerator.device, model=model))
    accelerator.register_for_checkpointing(loader)
    step = 0
    if args.resume:
        accelerator.load_state(args.resume)
        step = int(Path(args.resume).name.removeprefix("step-"))

    with loader:
        while loader.epoch < args.epochs:
            for batch in loader:
                loss = streampack.backward(model, batch, scaler=accelerator.scaler)
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                accelerator.print(f"step {step} loss {loss:.6f}", flush=True)
                if step % args.save_every == 0:
                    accelerator.save_state(f"{args.out}/step-{step}")
    return model


if __name__ == "__main__":
    main()
