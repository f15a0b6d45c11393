"""Compile what a worker runs, by sending its engine requests for each kind of data and packer."""

import io
import itertools
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from streampack import ShardWriter, load_config
from streampack.loader.feed import protocol
from streampack.media.processor import ProcessorInfo
from streampack.packing.registry import BUILT_IN
from streampack.service.engine import Engine
from streampack.service.limits import Limits

WIDTH, LENGTHS = 64, [*range(2, 80), 400]
NARROW, WIDE = 100, 100_000  # ids that fit into 16 bits, and ids that do not
PROCESSOR = ProcessorInfo(family="llava", image_processor="None", settings={}, marker="?", placeholder_id=1)
LIMITS = Limits(1, 1, max_batch_tokens=1 << 20, max_buffer_mb=1, client_timeout=1, drain_timeout=1)
# What trainers may ask for, on top of a plain request.
REQUEST_OPTIONS = [
    {},
    {"balance": "kk", "on_error": "skip", "mb_spec": {"max_tokens_per_mb": 4 * WIDTH}},
    {"endless": True, "layout": "padded", "mb_spec": {"max_tokens_per_mb": 4 * WIDTH, "n_mbs": 2}},
    {"layout": "unshared", "mb_spec": {"max_tokens_per_mb": 4 * WIDTH, "packing_algorithm": "kk"}},
    {"mb_spec": {"max_tokens_per_mb": 4 * WIDTH, "n_mbs": 3, "packing_algorithm": "ffd"}},
]


def plain(length, top_id):
    ids = np.full(length, top_id, np.int32)
    return {"input_ids": ids, "loss_mask": np.arange(length) % 2, "weights": ids / 2, "n": length % 3}


def bare(length, top_id):
    """Samples with no further fields are read by kernels of their own."""
    return {"input_ids": [top_id] * length, "loss_mask": np.arange(length) % 2}


def group(length, top_id):
    return {"sequences": [{"input_ids": [top_id] * (length // 2) + [last]} for last in (2, 3)]}


def pictured(length, top_id):
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "PNG")
    record = {"input_ids": [1, 1] + [top_id] * length, "loss_mask": [0, 0] + [1] * length}
    return record | {"pictures": [[0, 2, 1, 1]], "picture.0.png": file.getvalue()}


def write(folder, make_record, top_id, lengths=LENGTHS, shard_samples=20, **options):
    with ShardWriter(folder, max_shard_samples=shard_samples, **options) as writer:
        for length in lengths:
            writer.write(make_record(length, top_id))
    return str(folder)


def token_files(root):
    """Of each width, for batches of either width. OLMo's have a loss mask."""
    ids = np.concatenate([[2] * length + [1] for length in LENGTHS])
    for dtype, top_id in itertools.product(("uint8", "uint16", "uint32", "uint64"), (NARROW, WIDE)):
        path = root / f"token_ids_{dtype}_{top_id}.npy"
        ids.astype(dtype).tofile(path)
        (ids > 1).tofile(root / f"labels_mask_{dtype}_{top_id}.npy")
        yield {"path": str(path), "dtype": dtype, "eos_token_id": 1, "vocab_size": top_id}


def serve(sources, data=(), batch_size=4, **packing):
    for lanes in ({}, {"lanes": 2}):
        config = load_config(
            {
                "data": {"sources": sources, **lanes, **dict(data)},
                "packing": {"max_input_seq_length": WIDTH, "overlong": "split"} | packing,
                "storage": {"cache_dir": tempfile.mkdtemp()},
            }
        )
        engine = Engine(config, LIMITS)
        engine.warm_up()
        stream = {"fingerprint": engine.facts.fingerprint, "settings": {}}
        request = stream | {
            "rank": 0,
            "world_size": 2,
            "batch_size": batch_size,
            "epoch": 1,
            "position": 0,
            "steps": 4,
        }
        request |= {"tail": "pad", "endless": False, "balance": "none", "on_error": "error", "mb_spec": {}}
        request["pad_token_id"] = None
        never = math.inf  # as the time of arrival, so that planning has no deadline
        for options in REQUEST_OPTIONS:
            engine.batches(protocol.BatchRequest(**request | options), never)
        engine.count(protocol.CountRequest(**stream, epoch=0), never)
        engine.overlong(protocol.Request(**stream), never)
        engine.demands(protocol.Request(**stream), never)
        engine.progress(protocol.ProgressRequest(**stream, epoch=0, position=3), never)


def warm(root):
    narrow = write(root / "narrow", plain, NARROW, index_columns=["n"])
    wide = write(root / "wide", plain, WIDE, index_columns=["n"], compress="zstd")
    both = [{"path": narrow, "weight": 1}, {"path": wide, "weight": 2}]
    for algorithm, size in itertools.product(BUILT_IN, (8, 256)):
        serve(narrow, algorithm=algorithm, packing_buffer_size=size)
    serve(narrow, overlong="truncate", packing_buffer_size=None, data={"shuffle": False})
    serve(both, data={"max_samples_per_sequence": 4})
    phases = [{"tokens": 500, "weights": {"narrow": 1}}, {"max_input_seq_length": 2 * WIDTH}]
    serve([both[0] | {"where": "n > 0"}, both[1]], {"phases": phases, "holdout": 0.1}, overlap=1)
    serve(both, algorithm="wrapped", overlap=1, document_masking=False)
    for source in token_files(root):
        serve([source], algorithm="wrapped")
        serve([source, wide])  # narrow ids in a batch of wide ones
    with ShardWriter(root / "large") as writer:  # too small for chunks, but it takes the kernels that they do
        for length in range(4000, 6000):
            writer.write({"input_ids": np.full(length, NARROW, np.int32)})
    for algorithm in ("tight", "wrapped"):
        serve(str(root / "large"), batch_size=8, algorithm=algorithm)
    for compress in (None, "zstd"):
        remote = write(f"memory://warm-{compress}", bare, NARROW, LENGTHS * 15, 2000, compress=compress)
        for where in ("length < 16", None):  # with parts of its index, and with all of it
            serve([{"path": remote, "where": where}])
        for top_id in (NARROW, WIDE):
            serve(write(root / f"bare-{top_id}-{compress}", bare, top_id, compress=compress))
    for top_id in (NARROW, WIDE):
        groups = write(root / f"groups-{top_id}", group, top_id)
        for share in (False, True):
            serve(groups, overlong="truncate", share_prefix=share)
        pictures = write(root / f"pictures-{top_id}", pictured, top_id, processor=PROCESSOR)
        for algorithm in ("tight", "first_fit_decreasing"):
            serve(pictures, algorithm=algorithm, max_images_per_bin=2)
    for index in root.glob("*/*.index"):  # as in other programs' shards
        index.unlink()
        (index.parent / "manifest.json").unlink(missing_ok=True)
    serve([narrow, wide])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        warm(Path(tempfile.tempdir))
    if "torch" in sys.modules:
        sys.exit("Serving imported torch.")
