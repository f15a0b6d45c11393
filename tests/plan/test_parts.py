"""Neighbouring samples are planned and read from only their part of an index, with the same results."""

import numpy as np
import pytest

from streampack import PackedLoader, load_config
from streampack.catalog.opening import open_sources
from streampack.errors import ShardError
from streampack.plan import pieces
from streampack.plan.begun import rests
from streampack.plan.cutting import Cutter
from streampack.plan.order import ShardSamples
from streampack.plan.pieces import PieceTable
from tests.catalog.test_recipe import server_with
from tests.formats.tokens import writers
from tests.formats.tokens.writers import by_key, make_documents, overwrite, write_format, write_megatron
from tests.servers import FileServer
from tests.support import assert_delivers, make_config, make_samples, random_lengths, write_dataset

COUNT = 1700  # two shards


def write_with_empty_documents(folder):
    documents = [
        [] if at % 7 == 3 or 256 <= at < 512 else ids for at, ids in enumerate(make_documents(COUNT))
    ]
    return write_megatron(folder, documents), by_key("a", documents)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    names = ("megatron", "datatrove", "datatrove with losses")
    written = {name: write_format(name, folder / name, COUNT) for name in names}
    written["empty documents"] = write_with_empty_documents(folder / "empty")
    samples = make_samples(random_lengths(COUNT))
    write_dataset(folder / "tar", [samples[:1100], samples[1100:]])
    return written | {"tar": ({"path": folder / "tar"}, {each["__key__"]: each for each in samples})}


def table_of(source, width=12, **sections):
    config = load_config(make_config([source], width, **sections))
    return PieceTable(open_sources(config), config)


def runs_of(*spans):
    """Each span is a shard, its first sample and its end."""
    offsets = np.cumsum([0, *(end - first for _, first, end in spans)])
    samples = np.concatenate([np.arange(first, end) for _, first, end in spans])
    return ShardSamples(np.array([span[0] for span in spans]), offsets, samples)


def gathered(table, *spans):
    runs = runs_of(*spans)
    samples, lengths = table.gather(runs, np.random.RandomState(0).permutation(len(runs.samples)))
    return samples.offsets.tolist(), samples.pieces.tolist(), lengths.tolist()


SETTINGS = [
    ({}, {"packing": {"overlong": "split"}}),
    ({}, {"packing": {"overlong": "split", "overlap": 1, "make_sequence_length_divisible_by": 4}}),
    ({}, {"packing": {"overlong": "truncate", "max_sample_length": 6}}),
    ({"where": "loss_tokens > 3"}, {"packing": {"overlong": "drop"}, "data": {"holdout": 0.3}}),
    ({}, {"packing": {"algorithm": "wrapped"}, "data": {"holdout": 0.3, "holdout_by": "stored"}}),
    ({"name": "a"}, {"packing": {"overlong": "split"}, "data": {"exclude": ["a:300", "a:1030"]}}),
]


@pytest.mark.parametrize("name", ["megatron", "datatrove", "datatrove with losses", "empty documents", "tar"])
@pytest.mark.parametrize(("keys", "sections"), SETTINGS)
def test_a_part_has_the_pieces_that_the_whole_shard_has(sources, monkeypatch, name, keys, sections):
    if "exclude" in sections.get("data", {}) and name in ("tar", "empty documents"):
        sections = sections | {"data": {"exclude": ["s300", "s1130"] if name == "tar" else ["a:600"]}}

    def results():
        table, begun = table_of(sources[name][0] | keys, **sections), np.arange(290, 330)
        left = rests(table, 0, begun, begun % 3, 0 * begun)
        spans = [(0, 257, 600)], [(0, 0, 1)], [(0, 500, 512), (1, 0, 300)]
        return [gathered(table, *each) for each in spans], left.offsets.tolist(), left.pieces.tolist()

    whole = results()
    monkeypatch.setattr(pieces, "_FEW_SAMPLES", 0)
    monkeypatch.delattr(Cutter, "_load")
    assert results() == whole


@pytest.mark.parametrize("name", ["megatron", "datatrove with losses", "empty documents"])
def test_a_reader_finds_samples_from_their_blocks(sources, name):
    source, samples = sources[name]
    config = make_config([source], 256, data={"shuffle": False, "open_shards": 1}, loader={"batch_size": 8})
    assert_delivers(PackedLoader(config), samples)


def index_bytes(server):
    return sum(size for name, size in server.served if name.endswith((".idx", ".index")))


def test_a_node_fetches_the_lengths_that_it_plans_once(tmp_path):
    writers.write_index(tmp_path / "a.idx", [3] * 200_000)
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(2 * 3 * 200_000)
    with FileServer(tmp_path) as server:
        first, second = table_of(f"{server.url}/a.bin"), table_of(f"{server.url}/a.bin")
        server.served.clear()
        spans = [(shard, start, start + 700) for shard in range(8) for start in range(0, 3500, 700)]
        for some in (spans[::2], spans[1::2]):
            first.warm_runs(runs_of(span) for span in some)
        requests = len(server.served)
        assert all(gathered(second, span)[2] == [3] * 700 for span in spans)
    assert len(server.served) == requests == len(spans)
    assert 4 <= index_bytes(server) / (700 * len(spans)) < 5


def test_only_the_lengths_of_a_remote_tar_index_are_fetched_to_plan(sources):
    folder = sources["tar"][0]["path"]
    with FileServer(folder) as server:
        remote = gathered(table_of(server.url, 64), (0, 100, 800))
    assert remote == gathered(table_of(folder, 64), (0, 100, 800))
    assert 0 < index_bytes(server) < 4096 + 4 * 1100


@pytest.mark.parametrize("is_remote", [False, True])
def test_lengths_that_changed_places_are_noticed(tmp_path, monkeypatch, is_remote):
    monkeypatch.setattr(pieces, "_FEW_SAMPLES", 0)
    write_megatron(tmp_path, [[1] * (1 + at % 2) for at in range(1000)])
    with FileServer(tmp_path) as server:
        table = table_of(f"{server.url if is_remote else tmp_path}/a.bin")
        overwrite(tmp_path / "a.idx", 34 + 4 * 600, np.array([2, 1], "<i4").tobytes())
        with pytest.raises(ShardError, match=r"a\.idx has changed"):
            gathered(table, (0, 550, 700))


def test_damaged_lengths_in_the_cache_are_fetched_again(tmp_path, cache_dir):
    write_megatron(tmp_path, make_documents(1000))
    with FileServer(tmp_path) as server:
        expected = gathered(table := table_of(f"{server.url}/a.bin", 64), (0, 300, 700))
        (entry,) = (cache_dir / "blocks").glob("*-lengths-*")
        overwrite(entry, 4 * 400, b"\xff\xff\xff\x7f")
        assert gathered(table, (0, 300, 700)) == expected


def test_a_large_remote_list_of_ends_is_not_downloaded(tmp_path):
    np.arange(1, 200_001, dtype="<u8").tofile(tmp_path / "a.ds.index")
    np.ones(200_000, np.uint16).tofile(tmp_path / "a.ds")
    with server_with(tmp_path, {"ETag": '"1"'}) as server:
        for node in ("first", "second"):
            server.served.clear()
            storage = {"cache_dir": tmp_path / node, "plan_dir": tmp_path / "plans"}
            assert gathered(table_of(f"{server.url}/a.ds", storage=storage), (20, 0, 700))[2] == [1] * 700
    assert index_bytes(server) < (tmp_path / "a.ds.index").stat().st_size / 10
