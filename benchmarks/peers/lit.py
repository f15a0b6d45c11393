"""litData's TokensLoader: shuffled rows of a fixed length, ids only. It needs a copy in its own chunks."""

import functools

import torch
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache

from benchmarks.peers.child import serve


def _count(batches):
    """A model takes int64, which the other contenders give too."""
    return sum(batch.long().numel() for batch in batches)


def ways(work):
    cache = Cache(work.folder, chunk_bytes="64MB", item_loader=TokensLoader())
    for number, ids in enumerate(work.documents()):
        cache[number] = ids
    cache.done()
    cache.merge()

    def under(loader):
        dataset = StreamingDataset(work.folder, item_loader=TokensLoader(work.width), shuffle=True)
        return functools.partial(_count, loader(dataset, batch_size=work.batch_size))

    return {
        "its own loader": under(StreamingDataLoader),
        "torch's DataLoader": under(torch.utils.data.DataLoader),
    }


if __name__ == "__main__":
    serve(ways)
