"""Manifests and states with any content, and with their checksums put right."""

import copy
import json

import numpy as np
import pytest

from streampack import PackedLoader
from streampack.errors import ShardError, StateError, StreampackError
from streampack.formats.manifest import TokenizerInfo, _checksum
from tests.servers import FileServer
from tests.support import keys_of, make_config, make_samples, random_lengths, write_dataset, write_lengths

ODD = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**31,
    2**63,
    1.5,
    "",
    "x",
    "a\0",
    "0" * 300,
    "\ud800",
    [],
    [[]],
    [3],
    {},
    {"a": 1},
]
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def places_in(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree:
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places_in(tree[key])


def mutants(original, values):
    """Every value of the tree in turn is removed, or replaced by each of `values`."""
    for number in range(len(list(places_in(original)))):
        for value in [..., *values]:
            holder, key = list(places_in(tree := copy.deepcopy(original)))[number]
            if value is ...:
                del holder[key]
            else:
                holder[key] = value
            yield tree


def store(folder, body):
    (folder / "manifest.json").write_text(json.dumps(body | {"checksum": _checksum(body)}))


def manifest_of(folder):
    samples = [sample | {"gain": np.ones(len(sample["input_ids"]))} for sample in make_samples([4, 9, 6])]
    write_dataset(folder, [samples], tokenizer=TokenizerInfo("tiny", "f" * 32, 256, 0))
    body = json.loads((folder / "manifest.json").read_text())
    del body["checksum"]
    return body


def test_any_manifest_gives_the_samples_or_a_clear_error(tmp_path):
    body, refused = manifest_of(tmp_path), 0
    for mutant in mutants(body, ODD):
        store(tmp_path, mutant)
        try:
            assert sorted(keys_of(PackedLoader(make_config(tmp_path)))) == ["s0", "s1", "s2"], mutant
        except StreampackError:
            refused += 1
    assert refused > 300


@pytest.mark.parametrize("key", ["name", "digest", "index_digest"])
def test_a_remote_manifest_reaches_no_file_outside_its_folder_or_the_cache(tmp_path, cache_dir, key):
    pytest.importorskip("aiohttp")
    body, mine = manifest_of(tmp_path / "www/data"), tmp_path / "mine.index"
    mine.write_text("mine")
    with FileServer(tmp_path / "www") as server:
        for value in (str(tmp_path / "mine"), f"../../{tmp_path.name}/mine", "%2e%2e/a.tar", "..\\a.tar"):
            store(tmp_path / "www/data", body | {"shards": [body["shards"][0] | {key: value}]})
            with pytest.raises(ShardError, match=f"Manifest .* is damaged .*{key}"):
                PackedLoader(make_config(server.url + "/data"))
        assert all(path.startswith("/data/manifest") for path, _ in server.asked)
    assert mine.read_text() == "mine"


def test_any_state_is_resumed_or_refused(tmp_path):
    write_lengths(tmp_path, random_lengths(30))
    loader, refused = PackedLoader(make_config(tmp_path)), 0
    state = loader.state_dict()
    additions = {"settings": {}, "prepared": ["0" * 24 + "-0000" * 5], "fields": "unset"}
    extended = [
        state
        | {"data": state["data"] | {"fingerprint": f"{state['data']['fingerprint']} {json.dumps(each)}"}}
        for each in mutants(additions, [*ODD, "../" * 8 + "-0000" * 5])
    ]
    for mutant in [*mutants(state, ODD), *extended]:
        try:
            loader.load_state_dict(mutant)
            assert loader.peek().keys
        except StateError:
            refused += 1
    assert refused > 300
