"""OLMo-core's NumpyFSLDataset: shuffled rows of a fixed length, ids only. It reads the `.bin` in place."""

import functools

import numpy as np
import torch
from olmo_core.data import DataCollator, NumpyFSLDataLoader, NumpyFSLDataset

from benchmarks.peers.child import serve


def _count(batches):
    return sum(batch["input_ids"].numel() for batch in batches)


def ways(work):
    dataset = NumpyFSLDataset(
        f"{work.prefix}.bin",
        sequence_length=work.width,
        pad_token_id=0,
        eos_token_id=0,
        vocab_size=work.vocab_size,
        dtype=np.uint32,
        include_instance_metadata=False,
    )
    dataset.work_dir = work.folder
    dataset.prepare()

    def own_loader(threads):
        loader = NumpyFSLDataLoader(
            dataset,
            global_batch_size=work.batch_size * work.width,
            collator=DataCollator(pad_token_id=0),
            work_dir=work.folder,
            num_threads=threads,
        )
        loader.reshuffle(in_memory=True)
        return _count(loader)

    plain = torch.utils.data.DataLoader(dataset, work.batch_size, shuffle=True)
    found = {f"its own loader, {count} threads": functools.partial(own_loader, count) for count in (0, 4)}
    return found | {"torch's DataLoader": lambda: _count(plain)}


if __name__ == "__main__":
    serve(ways)
