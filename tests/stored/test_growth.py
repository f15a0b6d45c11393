"""The formats can grow: old data opens, and what an old reader would misread is refused by it."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch.distributed.checkpoint as checkpoint

from streampack import PackedLoader
from streampack.base.container import Container
from streampack.config.schema import PackingConfig
from streampack.errors import ConfigError, ShardError, StateError
from streampack.formats.manifest import TokenizerInfo, _checksum
from streampack.formats.tar.index import INDEX_FORMAT
from streampack.formats.tar.reindex import reindex
from streampack.formats.verify import verify
from streampack.loader.feed.protocol import stream_settings
from streampack.plan.plan import Plan
from streampack.storage.files import Storage
from tests.formats.samples.doors import delivered, through_foreign_npy, through_writer
from tests.formats.tar.tars import token_members, write_tar
from tests.models import toys
from tests.service.workers import remote
from tests.stored.cases import CONFIGS, RELEASE, STEPS_AFTER, STEPS_BEFORE, open_case, stored, take
from tests.support import keys_of, make_config, make_samples, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class GrownPacking(PackingConfig):
    stride: int = 0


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
    loader = grown(stride=1)
    state = json.loads(json.dumps(loader.state_dict()))
    assert state["version"] == 2
    loader.load_state_dict(state)
    with pytest.raises(StateError, match=r"packing\.stride is unset in the state and 1 now"):
        loader.load_state_dict(stored("blend")["state"])
    with pytest.raises(StateError, match=r"packing\.stride is 1 in the state and unset now"):
        grown().load_state_dict(state)
    assert stream_settings(loader.config)["packing.stride"] == 1
    assert Plan(loader.config).table_url(0) != Plan(grown().config).table_url(0)


def test_distributed_checkpoints_load_whether_or_not_the_state_has_gained_content():
    loader = grown()
    checkpoint.load({"loader": loader}, checkpoint_id="distributed")
    assert take(loader, STEPS_AFTER) == stored("blend")["after"]
    with pytest.raises(StateError, match=r"packing\.stride"):  # our own refusal, and not "Missing key"
        checkpoint.load({"loader": grown(stride=1)}, checkpoint_id="distributed")
    saved, restored = grown(stride=1), grown(stride=1)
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
        edit_index("foreign/labelled.tar.index", {"requires": ["novelty"]})
    else:
        changes = {"version": 2, "requires": ["novelty"]} if where == "manifest" else {"version": 3}
        edit_manifest("plain", lambda body: body.update(changes))
    folder = Path("foreign" if where == "index" else "plain")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for use in (lambda: PackedLoader(make_config(folder)), lambda: index(folder)):
        with pytest.raises(ShardError, match=r"(requires 'novelty'|version 3).*Upgrade Streampack"):
            use()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:Every token has a loss")
def test_an_index_of_the_release_keeps_its_meaning_with_a_warning_until_it_is_rebuilt(workers):
    for shard in ("padded", "others"):
        config = make_config(f"foreign/{shard}.tar", loader={"num_workers": workers})
        with pytest.warns(
            UserWarning, match="indexed by an earlier release.*run `streampack index .*foreign`"
        ):
            assert len(keys_of(PackedLoader(config))) == 5
    assert [note.split()[0] for note in index("foreign").notes] == ["others.tar", "padded.tar"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Shards in")
        rows = delivered(PackedLoader(make_config("foreign", loader={"num_workers": workers})))
    assert len(rows) == 20 and not any(0 in row["input_ids"] for row in rows)
    assert not any(found.problems for found in verify("foreign", Storage()))


@pytest.fixture(scope="module")
def release_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", "2e5ffc0", "streampack"], cwd=RELEASE.parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("the release is not in this checkout's git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def release(release_folder):
    """Runs Python code under the released package, and returns what it prints."""

    def run(code, *arguments):
        environment = os.environ | {"PYTHONPATH": str(release_folder)}
        done = subprocess.run(
            [sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


RELEASED_TRAINER = """
import json, sys, streampack, streampack.shards.catalog
for config, state in map(json.loads, sys.argv[1:]):
    try:
        loader = streampack.PackedLoader(config)
        state and loader.load_state_dict(state)
        print(json.dumps([batch.input_ids.tolist() for batch in loader]))
    except streampack.StreampackError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:In . of . samples")
def test_the_release_reads_what_it_can_refuses_the_rest_and_trains_from_a_new_worker(release, start):
    padded = [{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}]
    through_writer(Path("written"), padded)
    through_foreign_npy(Path("padded"), padded)
    through_writer(Path("mixed"), [{"input_ids": [1], "x": [0]}, {"input_ids": [2], "x": [0.5]}])
    padded_config = make_config("padded", 2)
    runs = [
        (make_config("written", 2), PackedLoader(make_config("written", 2)).state_dict()),
        (remote(padded_config, start(padded_config).ready()), None),
        (padded_config, None),
        (make_config("mixed"), None),
        (CONFIGS["blend"], grown(stride=1).state_dict()),
    ]
    results = [json.loads(line) for line in release(RELEASED_TRAINER, *map(json.dumps, runs))]
    assert results[:2] == [[[[5, 6]]]] * 2 and len(results) == 5
    assert all("version 2" in message for message in results[2:])


@pytest.mark.slow
def test_a_new_trainer_with_a_model_trains_from_a_released_worker(release_folder, start):
    worker = start(CONFIGS["plain"], env={"PYTHONPATH": str(release_folder)}).ready()
    with pytest.warns(UserWarning, match="not compared with the model. Upgrade them"):
        loader = PackedLoader(remote(CONFIGS["plain"], worker), model=toys.WithSeqIdx())
    with loader:
        assert take(loader, STEPS_BEFORE) == stored("plain")["before"] and not loader.stats.worker_restarts
        with pytest.warns(UserWarning), pytest.raises(ConfigError, match=r"needs padded rows.*Upgrade"):
            loader.set_model(toys.Convolution())
