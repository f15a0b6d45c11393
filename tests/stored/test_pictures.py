"""Shards with pictures, and a state that was saved over them. Never change a file under `pictures`."""

import json
import shutil
from pathlib import Path

import pytest

from streampack import PackedLoader
from streampack.config.prepare import PrepareConfig
from streampack.records.tokenizers.tokenizer import tokenizer_of
from tests.media.pictures.processors import tiny_processor
from tests.support import make_config
from tests.write.support import convert, digests_in, files_of, problems_in

FOLDER = Path(__file__).parent / "pictures"


@pytest.fixture(autouse=True)
def _stored_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "pictures"))


def write(folder):
    tokenizer = tokenizer_of(PrepareConfig(processor=tiny_processor("idefics3")))
    convert("chats.jsonl", folder, tokenizer, processor=tokenizer.processor)


def open_loader():
    return PackedLoader(make_config("shards", 96))


def describe(batch):
    """The pictures are of one colour each, so their tiles do not depend on how Pillow scales."""
    inputs = batch.model_inputs()
    tiles = inputs["pixel_values"][0].mean((2, 3)).mul(100).round().tolist() if batch.num_pictures else []
    return [batch.keys, inputs["input_ids"].tolist(), inputs["labels"].tolist(), tiles]


def test_a_stored_state_resumes_to_the_stored_batches():
    stored, loader = json.loads(Path("cases.json").read_text()), open_loader()
    loader.load_state_dict(stored["state"])
    assert list(map(describe, loader)) == stored["after"]
    assert not problems_in("shards")


def test_the_same_records_give_the_same_samples_and_digests():
    write("again")
    assert files_of("again", "*.tar") == files_of("shards", "*.tar")
    assert digests_in("again") == digests_in("shards")
