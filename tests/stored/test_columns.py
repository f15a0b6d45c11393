"""Sidecars in version 1. Never change a file under `columns`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from streampack.errors import InputError
from tests.write.support import column_in, convert, digests_in, files_of, problems_in, shards_in

FOLDER = Path(__file__).parent / "columns"
OPTIONS = {
    "index_columns": ["score", "lang", "year", "safe"],
    "side": "chosen",
    "compress": "zstd",
    "max_shard_samples": 2,
}


@pytest.fixture(autouse=True)
def _stored_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "columns"))


def test_stored_sidecars_give_the_stored_values_and_digests():
    assert {name: column_in("shards", name) for name in shards_in("shards")[0].column_names} == {
        "lang": ["en", "é", None, None],
        "narrow": [None, None, np.float32(0.7), None],
        "safe": [True, False, None, True],
        "score": [0.7, 1, None, None],
        "year": [2020, None, -1, 5],
    }
    assert digests_in("shards") == [
        0x2B25246EF540B89D,
        0x2F8F3A89D87B81A5,
        0xC65CB9621F305EDC,
        0x99B5086078B207B8,
    ]
    assert [shard.column_digest("year") for shard in shards_in("shards")] == [
        "7499d233f9d64fef",
        "ef590cc29dd4c9f2",
    ]
    assert not problems_in("shards")


def test_the_same_records_still_give_the_same_sidecars():
    convert("records.jsonl", "new", **OPTIONS)
    names = files_of("new", "*.columns").keys()  # a sidecar is named by a digest of its content
    assert len(names) == 2 and names < files_of("shards", "*.columns").keys()


def test_an_append_knows_the_stored_input():
    with pytest.raises(InputError, match="already holds the records of"):
        convert(shutil.copy("records.jsonl", "copy.jsonl"), "shards", append=True, **OPTIONS)
