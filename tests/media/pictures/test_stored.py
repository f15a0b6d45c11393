"""Shards keep their pictures' places and their processor, whatever is done to them."""

import json
from itertools import pairwise

import numpy as np
import pytest

from streampack import Config, ShardWriter
from streampack.catalog.opening import open_sources
from streampack.errors import ConfigError, InputError, ShardError
from streampack.formats.tar.reindex import reindex
from streampack.formats.verify import verify
from streampack.media.kinds import PICTURE_KIND
from streampack.storage.files import Storage
from tests.media.pictures.records import INFO, PLACEHOLDER, picture_record, png

BLOCKS = [[(1, 5)], [], [(0, 4), (4, 8), (9, 13)], [], [(9, 13)]]
OTHER = INFO.model_copy(update={"options": INFO.options | {"patch_size": 2}})


def write(folder, blocks=BLOCKS, processor=INFO, length=13, **options):
    with ShardWriter(folder, processor=processor, max_shard_samples=3, **options) as writer:
        writer.write_all(picture_record(length, own) for own in blocks)
    return folder


def opened(*folders):
    data = {"sources": list(map(str, folders))}
    return open_sources(Config(data=data, packing={"max_input_seq_length": 32}))


def blocks_of(catalog):
    found = []
    for shard in catalog.shards:
        offsets, rows = (
            shard.spans(PICTURE_KIND) if shard.summary.pictures else ([0] * (shard.summary.samples + 1), [])
        )
        found += [[tuple(row) for row in rows[a:b]] for a, b in pairwise(offsets)]
    return found


@pytest.mark.parametrize("compress", [None, "zstd"])
def test_places_and_processor_outlast_appending_and_indexing(tmp_path, compress):
    write(tmp_path, [[]], compress=compress)
    assert json.loads((tmp_path / "manifest.json").read_text()).get("processor") is None
    write(tmp_path, compress=compress, append=True, length=14)
    write(tmp_path, [[]], processor=None, append=True, length=15)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    reindex(str(tmp_path), Storage(), field_map={})
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert json.loads(before["manifest.json"])["requires"] == ["pictures"]
    catalog = opened(tmp_path)
    assert (catalog.processor, sum(map(len, blocks_of(catalog)))) == (INFO, 5)
    assert [shard.summary.max_pictures for shard in catalog.shards] == [None, 3, 1, None]
    assert blocks_of(catalog) == [[], *BLOCKS, []]
    assert (catalog.fields["pictures.npy"].kind, catalog.fields["picture.2.png"].kind) == ("sample", "bytes")
    assert not any(found.problems for found in verify(str(tmp_path), Storage()))


def test_a_table_as_long_as_the_tokens_is_not_per_token(tmp_path):
    catalog = opened(write(tmp_path, [[(0, 1)]], length=1))
    assert catalog.fields["pictures.npy"].kind == "sample"


def test_text_blends_with_pictures_but_another_processor_does_not(tmp_path):
    one, text = write(tmp_path / "one"), write(tmp_path / "text", [[]], None)
    assert opened(text).processor is None and opened(text, one).processor == INFO
    with pytest.raises(ConfigError, match="different processors: patch_size is 4 in one and 2"):
        opened(one, write(tmp_path / "other", processor=OTHER))
    with pytest.raises(ConfigError, match="another processor: patch_size"):
        write(one, processor=OTHER, append=True)
    with ShardWriter(tmp_path / "own") as writer:
        writer.write({"input_ids": [1, 2, 3], "pictures": np.arange(2)})
    assert opened(tmp_path / "own").processor is None
    with pytest.raises(ConfigError, match=r"a field pictures\.npy of its own"):
        opened(one, tmp_path / "own")


def test_pictures_without_their_manifest_are_never_read_as_text(tmp_path):
    (write(tmp_path) / "manifest.json").unlink()
    for _ in range(2):
        with pytest.raises(ShardError, match="names their processor"):
            opened(tmp_path)
        reindex(str(tmp_path), Storage(), field_map={})


def test_a_record_whose_pictures_do_not_fit_is_refused(tmp_path):
    good = picture_record(9, [(1, 5)])
    faults = [
        ({"pictures": None}, "must have a row"),
        ({"pictures": [[1, 12, 3, 5]]}, "beyond its 9 tokens"),
        ({"pictures": [[1, 4, 3, 5]]}, "do not match its placeholders"),
        ({"pictures": [[1, 5, 5, 3]]}, "is 3 high and 5 wide"),
        ({"picture.2.png": png()}, "not numbered"),
        ({"picture.0.png": png()[:45]}, "is damaged"),
        ({"loss_mask": None}, "a placeholder has a loss"),
        ({"attention_mask": [0] + [1] * 8}, "padding or packing"),
    ]
    with ShardWriter(tmp_path / "a", processor=INFO) as writer:
        for change, message in faults:
            with pytest.raises(InputError, match=message):
                writer.write(good | change)
        with pytest.raises(InputError, match="it has no picture"):
            writer.write({"input_ids": np.array([1, PLACEHOLDER])})
        writer.write(good)
    assert (writer.manifest.samples, writer.manifest.span_count(PICTURE_KIND)) == (1, 1)
    with pytest.raises(InputError, match="name their processor"):
        write(tmp_path / "b", processor=None)
