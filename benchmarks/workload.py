"""The standard workload, and the peers set up to do the same work on it."""

import numpy as np
import torch
import webdataset

from benchmarks.timing import standard_lengths
from streampack import ShardWriter

WIDTH, BUFFER, CAP, MULTIPLE, IN_A_ROW, BATCH, SHARDS = 4096, 64, 16, 16, 16, 8, 8


def write_standard(folder, samples=40_000, shards=SHARDS, **options):
    """Write the standard shards, and return their number of tokens."""
    rng, lengths = np.random.default_rng(1), standard_lengths(samples)
    limits = {"max_shard_samples": -(-samples // shards), "max_shard_bytes": 1 << 40}
    with ShardWriter(folder, **limits, **options) as writer:
        for length in lengths:
            mask = (np.arange(length) >= length // 3).astype(np.uint8)
            writer.write({"input_ids": rng.integers(0, 128_000, length, np.int32), "loss_mask": mask})
    return int(lengths.sum())


def standard_config(sources, **sections):
    base = {
        "data": {"sources": str(sources), "max_samples_per_sequence": IN_A_ROW},
        "packing": {
            "max_input_seq_length": WIDTH,
            "packing_buffer_size": BUFFER,
            "max_sequences_per_bin": CAP,
            "make_sequence_length_divisible_by": MULTIPLE,
        },
        "loader": {"batch_size": BATCH},
    }
    return {name: base.get(name, {}) | sections.get(name, {}) for name in base | sections}


def decode(sample):
    """Views of the stored arrays, without numpy's slow header parser."""
    ids, mask = sample["input_ids.npy"], sample["loss_mask.npy"]
    return np.frombuffer(ids, np.int32, offset=10 + ids[8]), np.frombuffer(
        mask, np.uint8, offset=10 + mask[8]
    )


def first_fit_decreasing(samples):
    packs, room = [], []
    for sample in sorted(samples, key=lambda sample: -len(sample[0])):
        size = -(-len(sample[0]) // MULTIPLE) * MULTIPLE
        for at, free in enumerate(room):
            if size <= free and len(packs[at]) < CAP:
                packs[at].append(sample)
                room[at] -= size
                break
        else:
            packs.append([sample])
            room.append(WIDTH - size)
    return packs


_POSITIONS = np.arange(WIDTH)


def collate(packs):
    """Ids, labels and positions as one int64 tensor, which crosses from a worker fastest; and real tokens."""
    rows = np.zeros((3, len(packs), WIDTH), np.int64)
    rows[1] = -100
    tokens = 0
    for (ids, labels, positions), pack in zip(rows.swapaxes(0, 1), packs, strict=True):
        at = 0
        for sample, mask in pack:
            end = at + len(sample)
            ids[at:end] = sample
            np.copyto(labels[at + 1 : end], sample[1:], where=mask[1:].view(bool))
            positions[at:end] = _POSITIONS[: len(sample)]
            tokens += len(sample)
            at = -(-end // MULTIPLE) * MULTIPLE
    return torch.from_numpy(rows), tokens


def _pack(buffers):
    for samples in buffers:
        yield from first_fit_decreasing(samples)


def webdataset_loader(urls, workers=0):
    """Yields (tensor, real tokens)."""
    pipeline = webdataset.DataPipeline(
        webdataset.SimpleShardList([str(url) for url in urls]),
        webdataset.split_by_worker,
        webdataset.tarfile_to_samples(),
        webdataset.map(decode),
        webdataset.batched(BUFFER, collation_fn=list),
        _pack,
        webdataset.batched(BATCH, collation_fn=collate),
    )
    if not workers:
        return pipeline
    return torch.utils.data.DataLoader(
        pipeline, batch_size=None, num_workers=workers, persistent_workers=True
    )
