"""Small real datasets, and the checks that every kind of loader must pass."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest

from streampack.config.prepare import PrepareConfig
from streampack.formats.samples.reader import RecordReader
from streampack.storage.files import Storage
from streampack.write.part import PartWriter
from streampack.write.staging import Staging

LARGE_FRAMES = "large frames"  # zstd frames of 128 samples, as released shards have them
COMPRESSIONS = [None, "zstd", LARGE_FRAMES]


def make_samples(lengths, prefix="s", seed=0):
    """Samples with distinct keys, random tokens above 0, and a loss on their last two thirds."""
    rng = np.random.RandomState(seed)
    return [
        {
            "__key__": f"{prefix}{number}",
            "input_ids": rng.randint(1, 250, length).astype(np.int32),
            "loss_mask": (np.arange(length) >= length // 3).astype(np.uint8),
        }
        for number, length in enumerate(lengths)
    ]


def random_lengths(count, longest=30, seed=0):
    return np.random.RandomState(seed).randint(1, longest + 1, count).tolist()


def write_dataset(folder, shards, *, storage=None, tokenizer=None, overwrite=False, **options):
    """One shard for each list of samples. Returns the folder. `compress` may also be LARGE_FRAMES."""
    if options.get("compress") == LARGE_FRAMES:
        with (
            mock.patch("streampack.write.part.frame_ends", lambda ends, _: [*ends[127:-1:128], ends[-1]]),
            mock.patch("streampack.formats.tar.indexer.SMALL_FRAME_BYTES", 0),
        ):
            options |= {"storage": storage, "tokenizer": tokenizer, "compress": "zstd"}
            return write_dataset(folder, shards, overwrite=overwrite, **options)
    storage = storage or Storage()
    staging = Staging(str(folder), storage, overwrite=overwrite)
    config, parts = PrepareConfig(**options), []
    reader = RecordReader(config.per_token, config.per_sample, config.pad_values)
    for number, samples in enumerate(shards):
        writer = PartWriter(staging.url, number, storage, config)
        for at, record in enumerate(samples):
            reader.accept(found := reader.read(record, set()))
            writer.write(record.get("__key__", f"{number}-{at:09d}" if number else f"{at:09d}"), found)
        parts.append(writer.close())
    staging.publish(parts, tokenizer=tokenizer, info={})
    return folder


def write_lengths(folder, lengths, per_shard=10, **options):
    """A dataset with these sample lengths. Returns its samples by key."""
    samples = make_samples(lengths)
    write_dataset(
        folder, [samples[at : at + per_shard] for at in range(0, len(samples), per_shard)], **options
    )
    return {sample["__key__"]: sample for sample in samples}


def make_config(sources, width=64, **sections):
    """A config dict, where each keyword is a section's further settings."""
    sources = sources if isinstance(sources, list) else str(sources)
    base = {"data": {"sources": sources}, "packing": {"max_input_seq_length": width}}
    return {name: base.get(name, {}) | sections.get(name, {}) for name in base | sections}


def snapshot(batch):
    """Everything that a batch delivers, comparable with ==."""
    tensors = [batch.input_ids, batch.labels, batch.position_ids, batch.cu_seqlens, batch.cu_seqlens_padded]
    tensors += (
        [batch.samples()[name].values() for name in batch.fields] if batch.is_tree else batch.fields.values()
    )
    return (
        batch.keys,
        [tensor.tolist() for tensor in tensors],
        (batch.max_seqlen, batch.num_tokens, batch.global_loss_tokens, batch.micro_batch_count),
    )


def run_epoch(loader):
    return [snapshot(batch) for batch in loader]


def keys_of(loader):
    return [key for batch in loader for key in batch.keys]


def pack_keys(batch):
    """The keys in each row."""
    width = batch.input_ids.shape[1]
    rows = [[] for _ in batch.input_ids]
    real = batch.cu_seqlens.diff() > 0
    for start, key in zip(batch.cu_seqlens_padded[:-1][real].tolist(), batch.keys, strict=True):
        rows[start // width].append(key)
    return rows


def expected_labels(sample):
    labels = np.where(sample.get("loss_mask", 1), sample["input_ids"], -100).tolist()
    return [-100, *labels[1:]]


def assert_delivers(batches, samples):
    """Each of the samples, given by key, arrives exactly once with its own tokens, labels and positions."""
    seen = []
    for batch in batches:
        ids, labels, positions = (t.flatten() for t in (batch.input_ids, batch.labels, batch.position_ids))
        lengths = batch.cu_seqlens.diff()
        starts = batch.cu_seqlens_padded[:-1][lengths > 0].tolist()
        trained = 0
        for key, start, length in zip(batch.keys, starts, lengths[lengths > 0].tolist(), strict=True):
            span, expected = slice(start, start + length), expected_labels(samples[key])
            assert ids[span].tolist() == list(samples[key]["input_ids"])
            assert labels[span].tolist() == expected
            assert positions[span].tolist() == list(range(length))
            trained += sum(label != -100 for label in expected)
            seen.append(key)
        assert int((labels != -100).sum()) == trained
    assert sorted(seen) == sorted(samples)


def endlessly(loader):
    while True:
        yield from loader


def assert_resumes(make_loader, make_other=None, steps=None):
    """A state saved at any step of the first epoch, or before it, continues the unbroken stream.

    The stream is followed for two more epochs. `make_other` makes the loaders that are restored, and
    `steps` stands for the length of an epoch where the loader has none.
    """
    with make_loader() as loader:
        steps = steps or len(loader)
        states, stream = [loader.state_dict()], []
        for batch in itertools.islice(endlessly(loader), 3 * steps):
            stream.append(snapshot(batch))
            states.append(loader.state_dict())
    assert stream[:steps] != stream[steps : 2 * steps] or not loader.config.data.shuffle
    for step, state in enumerate(states[: steps + 1]):
        with (make_other or make_loader)() as first, (make_other or make_loader)() as second:
            first.load_state_dict(json.loads(json.dumps(state)))
            assert first.state_dict() == state
            second.load_state_dict(first.state_dict())
            rest = itertools.islice(endlessly(second), len(stream) - step)
            assert [snapshot(batch) for batch in rest] == stream[step:]
            assert second.state_dict() == states[-1]


def seeds(count, usual):
    """For `parametrize`: so many seeds, of which only the `usual` ones run outside `make long`."""
    return [seed if seed in usual else pytest.param(seed, marks=pytest.mark.long) for seed in range(count)]
