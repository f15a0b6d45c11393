"""The four ways in which a token record reaches a batch."""

import json

import numpy as np

from streampack import PackedLoader, ShardWriter, pack_stream
from streampack.cli.main import app
from streampack.formats.tar.reindex import reindex
from streampack.storage.files import Storage
from tests.formats.tar.tars import npy, write_tar
from tests.support import make_config

WIDTH = 32


def load(folder, **sections):
    return list(PackedLoader(make_config(folder, WIDTH, **sections)))


def through_command(folder, records, per_token=()):
    (folder / "in.jsonl").write_text(
        "".join(json.dumps(each, default=np.ndarray.tolist) + "\n" for each in records)
    )
    arguments = ["write", str(folder / "in.jsonl"), "--out", str(folder / "out"), "--max-shard-samples", "2"]
    app(
        [*arguments, "--processes", "1", *(f"--per-token={name}" for name in per_token)],
        standalone_mode=False,
    )
    return load(folder / "out")


def through_writer(folder, records, per_token=()):
    with ShardWriter(folder, per_token=per_token) as writer:
        writer.write_all(records)
    return load(folder)


def through_stream(folder, records, per_token=()):
    return list(pack_stream(records, WIDTH, per_token=per_token, batch_size=8))


def _as_npy(value):
    array = np.asarray(value)
    return npy(array, np.float32 if array.dtype == np.float64 else array.dtype)


def npy_members(records):
    return [
        (f"r{at}.{name}.npy", _as_npy(value))
        for at, record in enumerate(records)
        for name, value in record.items()
    ]


def json_members(records):
    return [
        (f"r{at}.json", json.dumps(record, default=np.ndarray.tolist).encode())
        for at, record in enumerate(records)
    ]


def _through_foreign(folder, members, per_token):
    write_tar(folder / "a.tar", members)
    if per_token:
        reindex(str(folder), Storage(), field_map={}, per_token=per_token)
    return load(folder)


def through_foreign_npy(folder, records, per_token=()):
    return _through_foreign(folder, npy_members(records), per_token)


def through_foreign_json(folder, records, per_token=()):
    return _through_foreign(folder, json_members(records), per_token)


WRITERS = [through_command, through_writer, through_stream]
DOORS = [*WRITERS, through_foreign_npy, through_foreign_json]


def delivered(batches):
    """Each sample's ids, labels and per-token fields, sorted. Positions and counts are checked on the way."""
    found = []
    for batch in batches:
        assert batch.global_loss_tokens == (batch.labels != -100).sum()
        samples = batch.samples()
        for at in range(len(samples)):
            row = {name: samples[name][at].tolist() for name in ("input_ids", "labels", *batch.fields)}
            assert samples["position_ids"][at].tolist() == list(range(len(row["input_ids"])))
            row.pop("stored_position_ids", None)
            found.append(row)
    return sorted(found, key=lambda row: row["input_ids"])
