"""Store states, and what was read before each, in a new folder: python -m tests.stored.record_resume FOLDER

Only public names are used, so that any release can record. A case that it refuses is named and left out.

Deliveries are counted in *units*, which are integers. A case's `unit` says what one is:

- `token`: a token id. No id occurs twice in such data, so it names a sample and a position in it.
- `target`: the same, but only where it has a loss, since an overlap delivers some tokens twice.
- `sequence`: a checksum of a sequence's tokens.
- `keyed`: a checksum of a sequence's key and tokens.

Each case is a file `cases/NAME.json`. Besides its `config` and `state`, it has `sources`, each with the units
of one `pass` and those that were `read`, as `encode` writes them. If it has `epochs`, it is a blend, which is
followed for at least that many, and `read` counts from the run's start. Otherwise all its data is listed as
one source, an epoch is one pass, and `read` counts from the epoch's start.
"""

import base64
import contextlib
import copy
import functools
import itertools
import json
import os
import shutil
import struct
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

from streampack import PackedLoader, ShardWriter, StreampackError
from tests.stored.cases import CONFIGS, RELEASE, STEPS_BEFORE, stored

NOTHING = np.zeros(0, np.int64)


def encode(units):
    """A multiset as text: the differences of its sorted members, as int64, in zlib and base64."""
    return base64.b64encode(zlib.compress(np.diff(np.sort(units), prepend=0).astype("<i8"), 9)).decode()


def decode(text):
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8").cumsum()


def documents(first, count, longest=20):
    """Token ids that count up from `first` through all the documents, which have 2 to `longest` each."""
    numbers = np.arange(count)
    ends = np.cumsum(2 + (numbers * 7 + numbers // 5) % (longest - 1))
    return np.split(first + np.arange(ends[-1]), ends[:-1])


def write_megatron(prefix, samples):
    lengths = np.array([len(each) for each in samples], "<i4")
    np.concatenate(samples).astype("<i4").tofile(f"{prefix}.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(samples), len(samples) + 1)
    starts, firsts = (np.cumsum(lengths) - lengths) * 4, np.arange(len(samples) + 1)
    tables = lengths.tobytes() + starts.astype("<i8").tobytes() + firsts.astype("<i8").tobytes()
    Path(f"{prefix}.idx").write_bytes(header + tables)


def write_pictures(folder):
    from tests.media.pictures.processors import encoded, noise, tiny_processor

    with ShardWriter(folder, processor=tiny_processor("llava"), compress="zstd") as writer:
        for number in range(48):
            count = number % 3
            question = {"role": "user", "content": "<image>" * count + f"Number {number}?"}
            record = {"messages": [question, {"role": "assistant", "content": "Yes" + "!" * (number % 7)}]}
            pictures = [encoded(noise(4, 4, number + at)) for at in range(count)]
            writer.write(record | ({"images": pictures} if count else {}))


def write_data(folder):
    folder.mkdir(parents=True)
    shapes = {"web": (240, 20, 70), "code": (90, 20, 50), "tiny": (13, 20, 50), "books": (60, 90, 25)}
    for place, (name, (count, longest, per_shard)) in enumerate(shapes.items()):
        options = {"max_shard_samples": per_shard, "index_columns": ["score"], "compress": "zstd"}
        with ShardWriter(folder / name, **options) as writer:
            for number, ids in enumerate(documents(1 + 10_000 * place, count, longest)):
                writer.write({"__key__": f"{name}{number}", "input_ids": ids, "score": number % 10})
    with ShardWriter(folder / "groups", vocab_size=256, max_shard_samples=40, compress="zstd") as writer:
        for number in range(70):
            prompt = [1 + number] * (2 + number % 5)
            answers = [[100 + side] * (1 + (number + side) % 4) for side in range(2 + (number % 4 == 0))]
            sequences = [
                {"input_ids": prompt + answer, "loss_mask": [0] * len(prompt) + [1] * len(answer)}
                for answer in answers
            ]
            writer.write(sequences[0] if number % 7 == 0 else {"sequences": sequences})
    write_pictures(folder / "pictures")
    write_megatron(folder / "megatron", documents(40_001, 150))
    np.concatenate([[*ids, 0] for ids in documents(50_001, 120)]).astype("<u2").tofile(folder / "flat.bin")
    texts = [{"text": f"Note {number}" + "." * (number % 13)} for number in range(120)]
    sums = [{"prompt": f"{number} + 1?", "completion": str(number + 1)} for number in range(100)]
    for name, records in {"notes": texts, "sums": sums}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))


def lay_out(data, folder):
    """Copy the data into a new folder, and add what is not stored with it."""
    shutil.copytree(data, folder)
    shutil.copytree(RELEASE, folder / "v1")
    write_megatron(folder / "large", documents(1, 150_000, 3))
    return folder


def make_case(sources, width=32, data=(), packing=(), batch_size=4, prepare=None, **further):
    config = {
        "data": {"sources": sources, **dict(data)},
        "packing": {"max_input_seq_length": width, **dict(packing)},
        "loader": {"batch_size": batch_size},
    }
    return {"config": config | ({"prepare": prepare} if prepare else {}), "unit": "token", **further}


def weighted(**weights):
    return [{"path": path, "weight": weight} for path, weight in weights.items()]


def list_cases():
    """A state is saved after `after` epochs, and 0.4 if that is unset. `earlier` is a run that it changes."""
    case, blend = make_case, functools.partial(make_case, epochs=6)
    two, three = weighted(web=0.6, code=0.4), weighted(web=0.5, code=0.3, tiny=0.2)
    split, wrapped, cut = {"overlong": "split"}, {"algorithm": "wrapped"}, {"overlong": "truncate"}
    shards = [f"{name}/shard-00000{at}.tar.zst" for name, at in [("web", 2), ("code", 0), ("web", 0)]]
    flat = {"path": "flat.bin", "dtype": "uint16", "eos_token_id": 0}
    raw = {"prepare": {"tokenizer": "bytes"}, "unit": "sequence"}
    small = {"batch_size": 2, "unit": "sequence"}
    under_both = {
        "folder": case("web"),
        "folders": case(["web", "code", "tiny"]),
        "folders-later-epoch": case(["code", "web"], after=1.7),
        "shards": case(shards),
        "path-twice-weighted": blend(weighted(code=0.7) + weighted(code=0.3)),
        "blend": blend(two),
        "blend-epoch-tokens": blend(two, data={"epoch_tokens": 1700}),
        "blend-repeated": blend(three),
        "blend-later-epoch": blend(three, after=2.6),
        "blend-epoch-end": blend(two, after=1),
        "blend-lanes": blend(three, data={"lanes": 2}),
        "blend-split": blend(weighted(books=0.7, code=0.3), packing=split),
        "folder-epoch-tokens": blend("web", data={"epoch_tokens": 1500}, after=1.5),
        "later-epoch": case("web", data={"seed": 7}, after=2.5),
        "epoch-end": case("web", after=1),
        "last-step": case("web", after=0.999),
        "start": case("web", after=0),
        "lanes": case("web", data={"lanes": 3}),
        "unshuffled": case("web", data={"shuffle": False}),
        "runs": case("web", data={"max_samples_per_sequence": 5, "open_shards": 2}),
        "split": case("books", packing=split),
        "truncate": case("books", packing=cut),
        "drop": case("books", packing={"overlong": "drop"}, batch_size=2),
        "packer": case("web", packing={"algorithm": "first_fit_decreasing", "packing_buffer_size": 20}),
        "unpacked": case("code", packing={"packing_buffer_size": None}),
        "capped": case("web", packing={"max_sequences_per_bin": 2, "make_sequence_length_divisible_by": 4}),
        "groups": case("groups", 48, **small),
        "groups-shared": case("groups", 32, packing={"share_prefix": True}, **small),
        "pictures": case("pictures", 128, **small),
        "pictures-capped": case("pictures", 192, packing={"max_images_per_bin": 2}, **small),
        "megatron": case("megatron"),
        "flat": case([flat]),
        "token-files-and-shards": case(["megatron", "code"]),
        "raw": case("notes.jsonl", 64, **raw),
        "raw-files": case(["notes.jsonl", "sums.jsonl"], 64, **raw),
        "second-rank": case("web", batch_size=2, ranks=2),
        "second-rank-blend": blend(two, batch_size=2, ranks=2),
        "large": case("large", 64, batch_size=256, after=0.6),
    }
    cases = {f"{name}.default": each for name, each in under_both.items()}
    for name, each in copy.deepcopy(under_both).items():
        each["config"]["data"]["plan_version"] = 2
        cases[f"{name}.plan2"] = each
    # Plan 2 would name these two after their absolute path, and refuse the state once the data has moved.
    for source, name in zip(
        cases["path-twice-weighted.plan2"]["config"]["data"]["sources"], "ab", strict=True
    ):
        source["name"] = name
    named = [{"name": "first", "path": "web"}, {"name": "second", "path": "code"}]
    phases = [{"tokens": 900}, {"tokens": 2100, "weights": {"web": 1, "code": 1}, "max_input_seq_length": 48}]
    second, holdout = {"plan_version": 2}, {"holdout": 0.2}
    return cases | {
        "folder.plan1": case("web", data={"plan_version": 1}),
        "folders-epoch-tokens.default": blend(["web", "code"], data={"epoch_tokens": 2100}, after=1.5),
        "large-lanes.default": case("large", 64, {"lanes": 2}, batch_size=256, after=1.3),
        "wrapped": case("books", packing=wrapped),
        "wrapped-overlap": case("books", packing=wrapped | {"overlap": 1}, unit="target"),
        "wrapped-unmasked": case("books", packing=wrapped | {"document_masking": False}),
        "wrapped-blend": blend(weighted(books=0.7, code=0.3), packing=wrapped),
        "split-overlap": case("books", packing=split | {"overlap": 1}, unit="target"),
        "holdout": case("web", data=holdout),
        "holdout-folders": case(["web", "code"], data=holdout),
        "holdout-blend": blend(two, data=holdout),
        "holdout-megatron": case("megatron", data=holdout),
        "holdout-flat": case([flat], data=holdout),
        "holdout-raw": case("sums.jsonl", 64, holdout, **raw),
        "where": case([{"path": "web", "where": "score >= 3 and length > 3"}]),
        "exclude": case(
            ["web", "code"], data={"exclude": [shards[0], "code7", "web/shard-000001.tar.zst#3"]}
        ),
        "phases-first": blend(two, data={"phases": phases}, after=0.2),
        "phases-second": blend(two, data={"phases": phases}, after=0.7),
        "named": case(named),
        "named-passes": case([named[0], named[1] | {"passes": 2}]),
        "named-blend": blend([each | {"weight": 1} for each in named]),
        "changed-sources": case(named, 48, earlier=case(named[:1])["config"]),
        "changed-width": case("books", 24, second, split, earlier=case("books", 40, second, split)["config"]),
        "changed-weights": blend(three, data=second, earlier=case(two, data=second)["config"]),
    }


@functools.cache
def tiny_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))


@contextlib.contextmanager
def open_ranks(config, ranks=1, state=None, **options):
    """The loaders of all ranks of a job."""
    model = tiny_model() if config["packing"].get("share_prefix") else None
    with contextlib.ExitStack() as stack:
        loaders = [
            stack.enter_context(PackedLoader(config, rank=rank, world_size=ranks, model=model))
            for rank in range(ranks)
        ]
        for loader in loaders if state else []:
            loader.load_state_dict(json.loads(json.dumps(state)), **options)
        yield loaders


def count_sources(case):
    """Paths without weights count as one source."""
    sources = case["config"]["data"]["sources"]
    return len(sources) if "epochs" in case and isinstance(sources[0], dict) else 1


def units_of(batch, unit):
    """The batch's units, and for each the number of its sequence."""
    name = "labels" if unit == "target" else "input_ids"
    if not batch.num_tokens:
        return NOTHING, NOTHING
    if batch.is_tree:
        rows = batch.samples()[name]
        tokens, lengths = rows.values().numpy(), rows.offsets().diff().numpy()
    else:
        lengths, starts = batch.cu_seqlens.diff().numpy(), batch.cu_seqlens_padded[:-1].numpy()
        slots = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
        tokens, lengths = getattr(batch, name).flatten().numpy()[slots], lengths[lengths > 0]
    numbers = np.arange(len(lengths))
    if unit in ("token", "target"):  # 0 ends a document, and a label without a loss is negative
        return tokens[tokens > 0], np.repeat(numbers, lengths)[tokens > 0]
    keys = batch.keys if unit == "keyed" else [""] * len(lengths)
    content, bounds = (
        tokens.astype("<i8").tobytes(),
        itertools.pairwise([0, *(8 * lengths.cumsum()).tolist()]),
    )
    sums = [zlib.crc32(key.encode() + content[a:b]) for key, (a, b) in zip(keys, bounds, strict=True)]
    return np.array(sums, np.int64), numbers


def steps_of(loaders, case):
    """For each step without end: the units of each source on all ranks, and whether an epoch ended."""
    count = count_sources(case)
    while True:
        epoch, is_empty = loaders[0].epoch, True
        for batches in zip(*loaders, strict=True):
            found, is_empty = [[NOTHING] for _ in range(count)], False
            for batch in batches:
                units, numbers = units_of(batch, case["unit"])
                origins = batch.source_ids.numpy()[numbers] if count > 1 else np.zeros_like(numbers)
                for source, parts in enumerate(found):
                    parts.append(units[origins == source])
            yield [np.concatenate(parts) for parts in found], loaders[0].epoch != epoch
        assert not is_empty, f"Epoch {epoch} has no batch."


def for_epochs(steps, epochs=1):
    """The steps until so many epochs have ended."""
    for units, is_last in steps:
        yield units, is_last
        if not (epochs := epochs - is_last):
            return


def joined(steps, source=0):
    return np.concatenate([NOTHING, *(units[source] for units, _ in steps)])


def validation_set(case):
    config = copy.deepcopy(case["config"])
    config["data"]["split"] = "validation"
    if count_sources(case) > 1:
        config["data"]["sources"] = [each["path"] for each in config["data"]["sources"]]
    with open_ranks(config) as loaders:
        return joined(for_epochs(steps_of(loaders, {"config": config, "unit": case["unit"]})))


class Tally:
    """How often each unit of a blend's source has been delivered."""

    def __init__(self, units, read):
        self.units, self.counts = units, np.zeros(len(units), np.int64)
        self.add(read)

    def add(self, units):
        places = np.searchsorted(self.units, units).clip(max=len(self.units) - 1)
        assert np.array_equal(self.units[places], units), "A source delivered what it does not hold."
        self.counts += np.bincount(places, minlength=len(self.units))

    def is_in_turn(self, begun):
        """Whether no unit has come in a further pass while another is still owed from an earlier one."""
        return self.counts.max() <= max(begun, self.counts.min() + 1)


def describe_blend(before, after, source):
    """`begun` counts the passes that may be under way at the state.

    A source is `interleaved` if the release delivers some of a pass before the end of the last. Then all the
    passes that the state's epoch reads from count as begun.
    """
    whole, read = np.unique(joined(before + after, source)), joined(before, source)
    tally, is_interleaved = Tally(whole, read), False
    begun = int(tally.counts.max())
    for units, _ in after:
        tally.add(units[source])
        is_interleaved |= not tally.is_in_turn(begun)
    assert tally.counts.min() > 1, "Too few epochs were read to know a whole pass."
    if is_interleaved and before and not before[-1][1]:
        begun = int(Tally(whole, joined([*before, *for_epochs(after)], source)).counts.max())
    return {"pass": encode(whole), "read": encode(read), "begun": begun, "interleaved": is_interleaved}


def record(case):
    case, before, state = dict(case), [], None
    config, ranks, after = case["config"], case.pop("ranks", 1), case.pop("after", 0.4)
    if earlier := case.pop("earlier", None):
        with open_ranks(earlier) as loaders:
            before += itertools.islice(steps_of(loaders, case), len(loaders[0]) // 4)
            state, after = loaders[0].state_dict(), 0.2
    with open_ranks(config, ranks, state, allow_changes=True) as loaders:
        counts = [loaders[0].count_steps(epoch) for epoch in range(int(after) + 1)]
        count = case.pop("steps", sum(counts[:-1]) + int(counts[-1] * (after % 1)))
        steps = steps_of(loaders, case)
        before += itertools.islice(steps, count)
        case["state"] = loaders[-1].state_dict()
        if "epochs" in case:
            later = list(for_epochs(steps, 2 * case["epochs"]))
            case["sources"] = [describe_blend(before, later, at) for at in range(count_sources(case))]
    if "epochs" not in case:
        start = max((at + 1 for at, (_, is_last) in enumerate(before) if is_last), default=0)
        with open_ranks(config) as loaders:
            whole = joined(for_epochs(steps_of(loaders, case)))
        case["sources"] = [{"pass": encode(whole), "read": encode(joined(before[start:]))}]
    if "holdout" in config["data"]:
        case["validation"] = encode(validation_set(case))
    return case


def record_first_release(name):
    """Its state, with what its steps read. None from a release that no longer takes the same steps."""
    further = {"blend": {"epochs": 6}, "table": {"epochs": 2}, "lanes": {"ranks": 2}}.get(name, {})
    config, state = CONFIGS[name], stored(name)["state"]
    with open_ranks(config, further.get("ranks", 1)) as loaders:
        keys = [batch.keys for batch in itertools.islice(loaders[-1], STEPS_BEFORE)]
    if keys != [line.split()[:-1] for line in stored(name)["before"]]:
        return None
    case = {"config": config, "folder": "v1", "unit": "keyed"} | further
    if name != "table":
        return record(case | {"steps": STEPS_BEFORE}) | {"state": state}
    with open_ranks(config) as loaders:
        before = list(itertools.islice(steps_of(loaders, case), STEPS_BEFORE))
    case["config"] = config | {"loader": {"batch_size": 2048}}  # an epoch has over 30,000 packs
    with open_ranks(case["config"], state=state) as loaders:
        later = list(for_epochs(steps_of(loaders, case), 2))
    return case | {"state": state, "sources": [describe_blend(before, later, 0)]}


def main(folder):
    folder = Path(folder).resolve()
    write_data(folder / "data")
    (folder / "cases").mkdir()

    def save(name, recorder, argument):
        try:
            case = recorder(argument)
        except StreampackError as error:
            print(f"{name} is refused: {error}")
            return
        if case:
            (folder / f"cases/{name}.json").write_text(json.dumps(case, indent=1) + "\n")

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["STREAMPACK_CACHE"] = f"{scratch}/cache"
        os.chdir(lay_out(folder / "data", Path(scratch, "data")))
        for name, case in list_cases().items():
            save(name, record, case)
        os.chdir("v1")
        for name in CONFIGS:
            save(f"v1-{name}", record_first_release, name)
        os.chdir(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
