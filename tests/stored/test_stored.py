"""What users stored must go on opening. Each folder here is one format version: never change it."""

import json
from pathlib import Path

import pytest

from streampack import PackedLoader
from streampack.shards.storage import Storage
from streampack.shards.verify import verify
from tests.support import make_config

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]*"))


def describe(batch):
    samples = batch.samples()
    tensors = batch.input_ids, batch.labels, batch.fields["advantage"], samples["reward"]
    return [batch.keys, *(tensor.tolist() for tensor in tensors), list(samples["txt"])]


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_state_resumes_a_stored_dataset_to_the_same_batches(folder):
    stored = json.loads((folder / "expected.json").read_text())
    loader = PackedLoader(make_config(folder / "data", 8, packing={"overlong": "split"}))
    loader.load_state_dict(stored["state"])
    assert [describe(batch) for _ in range(2) for batch in loader] == stored["batches"]
    assert [found.problems for found in verify(str(folder / "data"), Storage())] == [[], [], []]
