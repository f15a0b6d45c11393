"""Cases in version 2 of the state, the manifest and the index. Never change a file under `v2`."""

import json
import shutil
from pathlib import Path

import pytest

from streampack import PackedLoader
from streampack.catalog.recipe import RULES
from streampack.formats.verify import verify
from streampack.storage.files import Storage
from tests.stored.cases import STEPS_AFTER, take

FOLDER = Path(__file__).parent / "v2"
CASES = json.loads((FOLDER / "cases.json").read_text())


@pytest.fixture
def stored_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "v2"))


@pytest.mark.parametrize("name", CASES)
def test_a_stored_state_resumes_to_the_stored_batches(stored_folder, name):
    with PackedLoader(CASES[name]["config"]) as loader:
        loader.load_state_dict(CASES[name]["state"])
        assert take(loader, STEPS_AFTER) == CASES[name]["after"]


@pytest.mark.parametrize("name", ["padded", "mixed"])
def test_stored_shards_pass_verification(stored_folder, name):
    assert json.loads(Path(name, "manifest.json").read_text())["version"] == 2
    findings = list(verify(name, Storage()))
    assert sum(found.samples for found in findings) and not any(found.problems for found in findings)


def test_the_writer_makes_the_same_shards_until_its_rules_are_raised(stored_folder):
    """Otherwise a cache would serve old shards under a key that new ones get too."""
    shutil.rmtree("cache")
    fingerprint = PackedLoader(CASES["raw"]["config"]).state_dict()["data"]["fingerprint"].split()[0]
    stored = CASES["raw"]["state"]["data"]["fingerprint"].split()[0]
    # 2 changed only `train_on: each`, and 3 only added sidecars.
    assert {1: stored, 2: stored, 3: stored}[RULES] == fingerprint
