"""The formats can grow: old data opens, and what an old reader would misread is refused by it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch.distributed.checkpoint as checkpoint

from streampack import PackedLoader
from streampack.base.container import Container
from streampack.config.schema import PackingConfig
from streampack.errors import ShardError, StateError
from streampack.feed.protocol import stream_settings
from streampack.plan.plan import Plan
from streampack.shards.index import INDEX_FORMAT
from streampack.shards.manifest import TokenizerInfo, _checksum
from streampack.shards.reindex import reindex
from streampack.storage.files import Storage
from tests.shards.tars import token_members, write_tar
from tests.stored.cases import STEPS_AFTER, STEPS_BEFORE, open_case, take
from tests.stored.test_stored import RELEASE, stored
from tests.support import keys_of, make_config, make_samples, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "v1"))


class GrownPacking(PackingConfig):
    overlap: int = 0


def grown(**settings):
    """The blend's loader, in a release whose `packing` has one more key."""
    loader = open_case("blend")
    packing = GrownPacking(**loader.config.packing.model_dump(), **settings)
    loader.config = loader.config.model_copy(update={"packing": packing})
    return loader


def test_a_new_setting_at_its_default_changes_no_state_table_or_request():
    loader, released = grown(), open_case("blend")
    loader.load_state_dict(stored("blend")["state"])
    assert loader.state_dict() == stored("blend")["state"]
    assert stream_settings(loader.config) == stream_settings(released.config)
    assert Plan(loader.config).table_url(0) == Plan(released.config).table_url(0)


def test_a_new_setting_that_is_set_belongs_to_the_stream():
    loader = grown(overlap=1)
    state = json.loads(json.dumps(loader.state_dict()))
    assert state["version"] == 2
    loader.load_state_dict(state)
    with pytest.raises(StateError, match=r"packing\.overlap is unset in the state and 1 now"):
        loader.load_state_dict(stored("blend")["state"])
    with pytest.raises(StateError, match=r"packing\.overlap is 1 in the state and unset now"):
        grown().load_state_dict(state)
    assert stream_settings(loader.config)["packing.overlap"] == 1
    assert Plan(loader.config).table_url(0) != Plan(grown().config).table_url(0)


def test_distributed_checkpoints_load_whether_or_not_the_state_has_gained_content():
    loader = grown()
    checkpoint.load({"loader": loader}, checkpoint_id="distributed")
    assert take(loader, STEPS_AFTER) == stored("blend")["after"]
    with pytest.raises(StateError, match=r"packing\.overlap"):  # our own refusal, and not "Missing key"
        checkpoint.load({"loader": grown(overlap=1)}, checkpoint_id="distributed")
    saved, restored = grown(overlap=1), grown(overlap=1)
    take(saved, STEPS_BEFORE)
    checkpoint.save({"loader": saved}, checkpoint_id="grown")
    checkpoint.load({"loader": restored}, checkpoint_id="grown")
    assert take(restored, STEPS_AFTER) == stored("blend")["after"]


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        (' {"cursors": []}', "holds 'cursors'.*Upgrade"),
        (" [", "'fingerprint' is"),
        (' {"settings": 1}', "'fingerprint' is"),
    ],
)
def test_additions_to_a_state_that_are_not_understood_are_refused(addition, message):
    state = stored("blend")["state"] | {"version": 2}
    state["data"]["fingerprint"] += addition
    with pytest.raises(StateError, match=message):
        open_case("blend").load_state_dict(state)


def edit_manifest(folder, edit):
    path = Path(folder, "manifest.json")
    body = json.loads(path.read_text())
    del body["checksum"]
    edit(body)
    path.write_text(json.dumps(body | {"checksum": _checksum(body)}))
    return body


def edit_index(path, meta=None, **columns):
    old = Container.from_buffer(INDEX_FORMAT, Path(path).read_bytes())
    columns = {name: old.get(name, ndim=None) for name in old.names} | columns
    Path(path).write_bytes(b"".join(INDEX_FORMAT.encode(old.meta | (meta or {}), columns)))


def index(folder):
    (result,) = reindex(str(folder), Storage(), field_map={})
    return result


def test_indexing_keeps_what_a_manifest_holds_and_this_release_does_not_know(tmp_path):
    def add_keys(body):
        body["template"] = body["tokenizer"]["revision"] = body["fields"]["gain.npy"]["unit"] = "kept"
        body["shards"][0]["columns"] = ["score"]

    samples = [{"input_ids": [1, 2], "gain": [0.5, 0.5]}]
    folder = write_dataset(tmp_path / "new", [samples], tokenizer=TokenizerInfo("tiny", "f" * 32, 9))
    body = edit_manifest(folder, add_keys)
    index(folder)
    assert edit_manifest(folder, dict) == body
    assert len(keys_of(PackedLoader(make_config(folder)))) == 1


def test_indexing_keeps_the_unknown_columns_of_an_unchanged_shard_and_reports_those_of_a_changed_one(
    tmp_path,
):
    for name in "ab":
        write_tar(tmp_path / f"new/{name}.tar", token_members(make_samples([3, 4], name)))
    index(tmp_path / "new")
    for name in "ab":
        edit_index(tmp_path / f"new/{name}.tar.index", {"scored_by": "x"}, score=np.array([0.5, 0.25]))
    write_tar(tmp_path / "new/b.tar", token_members(make_samples([5], "b")))
    notes = index(tmp_path / "new").notes
    kept, changed = (
        Container.from_buffer(INDEX_FORMAT, (tmp_path / f"new/{name}.tar.index").read_bytes())
        for name in "ab"
    )
    assert (kept.meta["scored_by"], kept.get("score").tolist()) == ("x", [0.5, 0.25])
    assert "score" not in changed.names and "b.tar has changed, so 'scored_by', 'score'" in notes[0]
    assert sorted(keys_of(PackedLoader(make_config(tmp_path / "new")))) == ["a0", "a1", "b0"]


@pytest.mark.parametrize("where", ["manifest", "newer manifest", "index"])
def test_data_that_needs_a_later_release_is_neither_read_nor_rebuilt(where):
    if where == "index":
        edit_index("foreign/labelled.tar.index", {"requires": ["groups"]})
    else:
        changes = {"version": 2, "requires": ["groups"]} if where == "manifest" else {"version": 3}
        edit_manifest("plain", lambda body: body.update(changes))
    folder = Path("foreign" if where == "index" else "plain")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for use in (lambda: PackedLoader(make_config(folder)), lambda: index(folder)):
        with pytest.raises(ShardError, match=r"(requires 'groups'|version 3).*Upgrade Streampack"):
            use()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
