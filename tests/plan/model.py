"""Slow, obvious models of the read order, of rows, and of plan 1: Python lists, one sample at a time."""

import itertools
from fractions import Fraction

from streampack import load_config
from streampack.base.randomness import derive_key, draw, permutation
from streampack.packing.pack import pack_incrementally
from streampack.packing.registry import packer_names
from streampack.plan.mixed_orders import permuted
from tests.support import COMPRESSIONS, make_config, make_samples, write_dataset

BLOCK = 128


def shuffled(items, key):
    return [items[at] for at in permutation(len(items), key)]


def shard_order(samples, key):
    blocks = list(enumerate(samples[at : at + BLOCK] for at in range(0, len(samples), BLOCK)))
    return [
        s for number, block in shuffled(blocks, draw(key, 0)) for s in shuffled(block, draw(key, number + 1))
    ]


def one_pass(shards, data, source, number):
    if data.shuffle:
        key = derive_key(data.seed, "samples", source, number)
        shards = [shard_order(shard, draw(key, at)) for at, shard in enumerate(shards)]
        shards = shuffled(shards, derive_key(data.seed, "shards", source, number))
    waiting, seats = [list(shard) for shard in shards], [[] for _ in range(data.open_shards)]
    while waiting or any(seats):
        for seat in seats:
            if not seat and waiting:
                seat += waiting.pop(0)
            for _ in range(min(data.max_samples_per_sequence or 1, len(seat))):
                yield seat.pop(0)


def pieces_of(sample, packing):
    """(key, ids, mask) for each piece."""
    width, ids, mask = packing.max_input_seq_length, list(sample["input_ids"]), list(sample["loss_mask"])
    cuts = [
        (sample["__key__"], ids[at : at + width], mask[at : at + width]) for at in range(0, len(ids), width)
    ]
    if len(cuts) == 1 or packing.overlong == "split":
        return cuts
    return cuts[:1] if packing.overlong == "truncate" and any(cuts[0][2][1:]) else []


def epoch_samples(sources, config, epoch):
    """For each source, the samples of this epoch, each as its pieces."""
    data = config.data

    def endless(source):
        for number in itertools.count():
            yield from (pieces_of(s, config.packing) for s in one_pass(sources[source], data, source, number))

    def size(pieces):
        return sum(len(ids) for _, ids, _ in pieces)

    if len(sources) == 1 and data.epoch_tokens is None:
        count = sum(map(len, sources[0]))
        return [list(itertools.islice(endless(0), epoch * count, (epoch + 1) * count))]
    total = data.epoch_tokens or sum(
        size(pieces_of(s, config.packing)) for shards in sources for shard in shards for s in shard
    )
    weights, chosen = [int(source.weight or 1) for source in data.sources], []
    for source, weight in enumerate(weights):
        quota, before, taken = max(1, total * weight // sum(weights)), 0, []
        for pieces in endless(source):
            if before >= (epoch + 1) * quota:
                break
            if before >= epoch * quota:
                taken.append(pieces)
            before += size(pieces)
        chosen.append(taken)
    return chosen


def old_epoch(sources, config, epoch, segment_samples, window):
    """The packs of an epoch, as plan 1 delivered them."""
    data, packing = config.data, config.packing
    chosen, multiple = epoch_samples(sources, config, epoch), packing.make_sequence_length_divisible_by
    segments = max(1, (sum(map(len, chosen)) + segment_samples // 2) // segment_samples)
    packs = []
    for segment in range(segments):
        due = []
        for samples in chosen:
            first, end = ((len(samples) * at + segments // 2) // segments for at in (segment, segment + 1))
            due += [((at + 0.5) / (end - first), pieces) for at, pieces in enumerate(samples[first:end])]
        packs += pack_incrementally(
            [piece for _, pieces in sorted(due, key=lambda pair: pair[0]) for piece in pieces],
            lambda piece: -(-len(piece[1]) // multiple) * multiple,
            packing.max_input_seq_length,
            packing.algorithm,
            buffer_size=packing.packing_buffer_size or 1,
            max_sequences_per_bin=packing.max_sequences_per_bin,
            seed=derive_key(data.seed, "packer", epoch * data.shuffle, segment),
        )
    lanes, rest = [], iter(packs)
    for lane in range(data.lanes):
        own = list(itertools.islice(rest, len(range(lane, len(packs), data.lanes))))
        windows = [own[at : at + window] for at in range(0, len(own), window)]
        if data.shuffle:
            windows = [
                shuffled(w, derive_key(data.seed, "packs", epoch, lane, n)) for n, w in enumerate(windows)
            ]
        lanes.append([pack for packs_in_window in windows for pack in packs_in_window])
    return [lanes[position % data.lanes][position // data.lanes] for position in range(len(packs))]


def chunk_pass(samples, config, name, number, seats, *, chunk_packs, min_lanes):
    """One pass's packs over a source that is read in chunks. No sample is over-long."""
    seed, width, tokens = config.data.seed, config.widths[0], sum(len(s["input_ids"]) for s in samples)
    size = -(-len(samples) // (tokens // (chunk_packs * width)))
    chunks = []
    for at, first in enumerate(range(0, len(samples), size)):
        key = draw(derive_key(seed, f"chunks {name}"), at)
        order = shuffled(samples[first : first + size], key)
        packs = pack_incrementally(
            order, lambda s: len(s["input_ids"]), width, "tight", buffer_size=64, seed=key
        )
        chunks.append(list(packs))
    key, short = derive_key(seed, f"source {name}", number, 0), chunks.pop()
    chunks = [chunks[at] for at in permuted(0, len(chunks), len(chunks), key)]
    chunks.insert(draw(key, 2) % (len(chunks) + 1), short)
    wanted = seats * -(-min_lanes // config.loader.global_batch_size)
    count = -(-len(chunks) // max(len(chunks) // wanted, 1))
    bounds = itertools.pairwise(len(chunks) * lane // count for lane in range(count + 1))
    lanes = [list(itertools.chain(*chunks[first:end])) for first, end in bounds]
    return [pack for packs in itertools.zip_longest(*lanes) for pack in packs if pack]


def chunk_run(sources, config, **sizes):
    """The packs of named sources without end, each from the source that is due first."""
    weights = [Fraction(source.weight) for source in config.data.sources]
    shares = [weight / sum(weights) for weight in weights]

    def endless(name, share):
        seats = -(-share * config.loader.global_batch_size // 1)
        for number in itertools.count():
            yield from chunk_pass(sources[name], config, name, number, seats, **sizes)

    streams = list(map(endless, sources, shares))
    given = [config.widths[0] * Fraction((at + 1) * 40503 % 65536, 65536) for at in range(len(shares))]
    while True:
        at = min(range(len(shares)), key=lambda at: given[at] // shares[at])
        yield (pack := next(streams[at]))
        given[at] += sum(len(sample["input_ids"]) for sample in pack)


def rows_of(pack, packing):
    """Ids and labels of one row."""
    ids, labels = [], []
    for _, tokens, mask in pack:
        padding = -len(tokens) % packing.make_sequence_length_divisible_by
        ids += tokens + [0] * padding
        labels += [
            token if trains and at else -100
            for at, (token, trains) in enumerate(zip(tokens, mask, strict=True))
        ]
        labels += [-100] * padding
    tail = packing.max_input_seq_length - len(ids)
    return ids + [0] * tail, labels + [-100] * tail


def random_run(folder, rng):
    """Write some sources. Returns the samples of each one's shards, and a config for them."""
    overlong, sources = rng.choice(["error", "truncate", "split", "drop"]), []
    for source in range(rng.choice([1, 1, 2, 3])):
        longest = 32 if overlong == "error" else 110
        sizes = [rng.choice([1, 2, 9, 30, 30, 140]) for _ in range(rng.randint(1, 5))]
        lengths = [
            [5] + [rng.randint(1, rng.choice([8, longest])) for _ in range(size - 1)] for size in sizes
        ]
        sources.append([make_samples(shard, f"{source}-{at}-") for at, shard in enumerate(lengths)])
        write_dataset(folder / str(source), sources[-1], compress=rng.choice(COMPRESSIONS))
    config = load_config(
        make_config(
            [{"path": folder / str(at), "weight": rng.randint(1, 4)} for at in range(len(sources))],
            32,
            data={
                "max_samples_per_sequence": rng.choice([None, 1, 4, 1000]),
                "shuffle": rng.random() < 0.7,
                "seed": rng.randrange(1000),
                "open_shards": rng.choice([1, 2, 16]),
                "lanes": rng.choice([1, 1, 3, 8]),
                "epoch_tokens": rng.choice([None, None, 10, 3000]),
            },
            packing={
                "algorithm": rng.choice(packer_names()[:8]),
                "packing_buffer_size": rng.choice([None, 3, 20]),
                "max_sequences_per_bin": rng.choice([None, 2, 5]),
                "make_sequence_length_divisible_by": rng.choice([1, 4]),
                "overlong": overlong,
            },
            loader={"batch_size": rng.randint(1, 4)},
        )
    )
    return sources, config
