"""Work that reaches every kernel, in each width of integer that it takes. Run, it prints what came out."""

import gc
import hashlib
import importlib
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet

import streampack
from streampack import MicroBatchSpec, PackedLoader, ShardWriter
from streampack.base.jit import python
from streampack.batch.micro.cutters import Units, cutter_for
from streampack.cli.main import main
from streampack.formats.samples.tree import subtree_ends
from streampack.models.forms import TreeForm
from streampack.packing.buffer import pack_buffered
from streampack.packing.built_in import BUILT_IN
from streampack.packing.picture_cap import PictureCap
from tests.formats.tokens import writers
from tests.groups import write_groups
from tests.support import make_config, make_samples, random_lengths, snapshot


def run(*arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as end:
        assert not end.code


def load(source, width=64, **sections):
    batches = list(PackedLoader(make_config(source, width, **sections), rank=1, world_size=2))
    micros = [micro for batch in batches[:3] for micro in batch.micro_batches()]
    return [list(map(snapshot, [*batches, *micros])), batches[0].samples()["input_ids"].values().tolist()]


def files(folder):
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(folder.glob("*.tar*"))]


def write_foreign(folder, samples):
    """As webdataset writes: with pax headers, and labels in place of a mask."""
    import webdataset

    folder.mkdir()
    with webdataset.TarWriter(str(folder / "a.tar")) as writer:
        for sample, dtype in zip(samples, [np.int64, np.int32] * len(samples), strict=False):
            ids = sample["input_ids"].astype(dtype)
            labels = np.where(sample["loss_mask"], ids, -100)
            writer.write({"__key__": sample["__key__"] * 40, "input_ids.npy": ids, "labels.npy": labels})
    run("index", folder)


def shards(root):
    samples, found = make_samples([*random_lengths(150, 90), 9000]), {}
    split = {"overlong": "split", "make_sequence_length_divisible_by": 4}
    for name, scale, compress in [("narrow", 1, None), ("wide", 8_000_000, "zstd")]:
        with ShardWriter(root / name, compress=compress, max_shard_samples=80) as writer:
            for sample in samples:
                writer.write(sample | {"input_ids": sample["input_ids"] * scale})
        found[name] = files(root / name), load(root / name, packing=split, loader={"batch_size": 3})
    with ShardWriter(root / "fields") as writer:
        for sample in samples[:20]:
            writer.write(sample | {"weight": sample["input_ids"] / 2, "score": 1})
    ids = [(sample["input_ids"] * (1 + at % 2 * 1000)).tolist() for at, sample in enumerate(samples)]
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": ids}), root / "ids.parquet")
    run("write", root / "ids.parquet", "--out", root / "parquet")
    write_foreign(root / "foreign", samples[:30])
    blend = [{"path": str(root / name), "weight": 1} for name in ("narrow", "parquet")]
    second = {"plan_version": 2, "lanes": 2}
    steps = {"loader": {"batch_size": 4, "balance": "kk"}, "mb_spec": {"max_tokens_per_mb": 100}}
    return found | {
        "parquet": files(root / "parquet"),
        "fields": load(root / "fields", 128),
        "foreign": load(root / "foreign", 128),
        "blend": load(blend, data=second, packing=split, **steps),
        "wrapped": load(blend, data=second, packing={"algorithm": "wrapped", "overlap": 1}),
    }


def token_files(root):
    documents, found = writers.make_documents(120), {}
    for dtype in ("uint8", "int16", "int32", "int64"):
        (root / dtype).mkdir()
        writers.write_megatron(root / dtype, documents, dtype)
        found[dtype] = load(root / dtype)
    (root / "masked").mkdir()
    writers.write_datatrove(root / "masked", documents, masked=True)
    return found | {"masked": load(root / "masked")}


def groups(root):
    write_groups(root / "groups", 20)
    rng = np.random.RandomState(0)
    rollouts = [{"input_ids": rng.randint(1, 3, 9), "loss_mask": np.arange(9) > 4} for _ in range(8)]
    micros, _ = streampack.pack_batch(rollouts, MicroBatchSpec(40), group_size=4)
    parts = streampack.partition_tensor_dict(micros[0].samples(), [[2, 0], [1]])
    loader = PackedLoader(make_config(root / "groups", packing={"share_prefix": True}))
    loader.input_form = TreeForm(reason="no model looks")
    return {
        "groups": load(root / "groups"),
        "parts": [part["input_ids"].values().tolist() for part in parts],
        "rollouts": list(map(snapshot, micros)),
        "trees": [(snapshot(batch), batch.sequences.token_slots().tolist()) for batch in loader],
        "subtrees": subtree_ends(np.array([0, 5, 8]), np.array([0, 2, 1]), 12).tolist(),
    }


def packers():
    found = {}
    for capacity, cap in [(100, None), (9000, 4)]:
        lengths = np.random.RandomState(0).randint(0, capacity + 1, 200) // (1 + np.arange(200) % 5)
        for name in BUILT_IN:
            whole = streampack.pack_lengths(lengths, capacity, name, cap)
            buffered = pack_buffered(lengths, capacity, name, buffer_size=32, max_sequences_per_bin=cap)
            found[f"{name} {capacity}"] = whole.tolist(), buffered.tolist()
        for name in ("kk", "ffd"):
            spec = MicroBatchSpec(2 * capacity, n_mbs=40, packing_algorithm=name)
            found[f"{name} {capacity}"] = streampack.allocate_micro_batches(lengths, spec).tolist()
        full = MicroBatchSpec(capacity, n_mbs=1, packing_algorithm="kk")
        found[f"full {capacity}"] = streampack.allocate_micro_batches(lengths, full).tolist()
        bins, pictures = streampack.pack_lengths(lengths, capacity), PictureCap(np.arange(200) % 3, 3)
        found[f"pictures {capacity}"] = pictures.refilled(bins, lengths, capacity, cap or 99, 16).tolist()
        padded = cutter_for(MicroBatchSpec(2 * capacity), True, capacity)
        found[f"padded {capacity}"] = padded.count(Units.single(lengths), np.array([0, 50, 200])).tolist()
    return found


def tour(root):
    root.mkdir()
    with warnings.catch_warnings(action="ignore"):
        found = shards(root) | token_files(root) | groups(root) | packers()
    return {name: hashlib.sha256(json.dumps(value).encode()).hexdigest() for name, value in found.items()}


def kernels_left_out():
    root = Path(streampack.__file__).parents[1]
    for path in root.glob("streampack/**/*.py"):
        if "kernel\ndef " in path.read_text():
            importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
    kernels = [each for each in gc.get_objects() if type(each) is type(subtree_ends)]
    assert not any(each.signatures for each in kernels)
    return sorted(each.__name__ for each in kernels if id(each) not in python._versions)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps([tour(Path(sys.argv[1])), kernels_left_out()]))
