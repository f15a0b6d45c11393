"""Seeded mutations of token files. STREAMPACK_FUZZ sets the number of rounds.

The kernels run as Python here, where numpy checks their bounds, unless NUMBA_BOUNDSCHECK has numba do so.
"""

import os
import random

import numpy as np
import pytest

from streampack.catalog.opening import open_sources
from streampack.config.load import load_config
from streampack.errors import StreampackError
from streampack.formats.listing import all_token_files
from streampack.formats.resolve import Resolver
from streampack.formats.shard import Wanted
from streampack.formats.target import Target
from streampack.formats.tokens import sample_reader as token_reader
from streampack.formats.tokens.documents import FileDescription
from streampack.formats.verify import index_file, verify_file
from streampack.storage.files import Storage
from tests.formats.tokens.writers import FORMATS, write_format
from tests.support import make_config

ROUNDS = int(os.environ.get("STREAMPACK_FUZZ", "25"))


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 3])):
        at = rng.randrange(min(len(data), rng.choice([40, 400, 1 << 20])) or 1)
        kind = rng.randrange(6)
        if kind == 0:
            del data[at:]
        elif kind == 1:
            data[at : at + 4] = rng.choice([bytes(4), b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0\0\0\x80"])
        else:
            data[at : at + 1] = bytes([rng.randrange(rng.choice([8, 256]))])
    return data


def read_every_sample(config):
    for shard in open_sources(config).shards:
        lengths, losses = shard.lengths()
        rows = np.arange(len(lengths))
        target = Target(np.zeros_like(lengths), lengths, {}, np.int32, skip=False)
        shard.new_reader(salvage=False).read_into(Wanted(shard, rows, rows), target)
        assert 0 <= target.tokens.min() <= target.tokens.max() <= shard.summary.max_token_id
        target.mask[target.cuts["place"]] = 0
        assert target.mask.sum() == losses.sum() == shard.summary.loss_tokens


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is read in place")
@pytest.mark.parametrize("name", FORMATS)
def test_a_mutated_file_is_refused_or_read_within_bounds(tmp_path, name, monkeypatch):
    for kernel in (
        () if os.environ.get("NUMBA_BOUNDSCHECK") else ("read_ids", "apply_edges", "append_numbers")
    ):
        monkeypatch.setattr(token_reader, kernel, getattr(token_reader, kernel).py_func)
    source, _ = write_format(name, tmp_path, 9, longest=8)
    config, rng, refused = load_config(make_config([source])), random.Random(name), 0
    (url,) = all_token_files(Resolver(storage := Storage()).resolve(source["path"]))
    said = FileDescription(source.get("dtype"), source.get("eos_token_id"))
    if name == "datatrove":
        index_file(storage, said, False, url)
    originals = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    for number in range(ROUNDS):
        path = rng.choice(list(originals))
        path.write_bytes(mutated(originals[path], rng))
        os.utime(path, (number, number))
        try:
            read_every_sample(config)
        except StreampackError:
            refused += 1
            assert verify_file(storage, said, url).problems or not verify_file(storage, said, url).tokens
        path.write_bytes(originals[path])
    assert refused
    read_every_sample(config)
