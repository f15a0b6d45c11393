"""One pass over the indexes of token files serves all later starts, on all nodes, until a file changes."""

import gc
import os
import threading

import pytest

from streampack import PackedLoader, load_config
from streampack.catalog import summaries as all_sources
from streampack.catalog.opening import open_sources
from streampack.catalog.summaries import summarise_sources
from streampack.formats.tokens import source as token_source
from streampack.formats.tokens import summaries
from streampack.formats.tokens.documents import ScannedIndex
from streampack.formats.tokens.token_file import TokenFile
from tests.formats.tokens.writers import (
    FORMATS,
    by_key,
    make_documents,
    overwrite,
    write_format,
    write_megatron,
)
from tests.servers import FileServer
from tests.support import assert_delivers, make_config, run_epoch, write_lengths


@pytest.fixture
def summarised(monkeypatch):
    """The names of the files that have been summarised, as often as they were."""
    names, summarise = [], TokenFile.summarise

    def noting(file):
        names.append(os.path.basename(file.data.url))
        return summarise(file)

    monkeypatch.setattr(TokenFile, "summarise", noting)
    return names


def write_files(folder, names, seed=0):
    samples = {}
    for name in names:
        write_megatron(folder, documents := make_documents(9, seed=seed + ord(name)), name=name)
        samples |= by_key(name, documents)
    return samples


def on_node(sources, tmp_path, node):
    storage = {"cache_dir": tmp_path / node, "plan_dir": tmp_path / "plans"}
    return load_config(make_config(sources, storage=storage))


@pytest.mark.parametrize("name", FORMATS)
def test_another_node_starts_from_what_was_made_for_the_cluster(tmp_path, monkeypatch, name):
    source, samples = write_format(name, tmp_path / "data")
    alone = PackedLoader(make_config([source]))
    assert summarise_sources(on_node([source], tmp_path, "first")) == 1
    monkeypatch.delattr(TokenFile, "summarise")
    monkeypatch.delattr(ScannedIndex, "_scan_into")
    loader = PackedLoader(on_node([source], tmp_path, "second"))
    assert loader.state_dict() == alone.state_dict()
    assert_delivers(loader, samples)


def test_a_start_only_asks_for_the_versions_of_remote_files_that_have_a_summary(tmp_path):
    for name in "ab":
        write_megatron(tmp_path / "data", make_documents(100), name=name)
    with FileServer(tmp_path / "data") as server:
        sources = [f"{server.url}/{{a,b}}.bin"]
        assert summarise_sources(on_node(sources, tmp_path, "first")) == 2
        server.served.clear()
        assert open_sources(on_node(sources, tmp_path, "second")).totals.samples == 200
    assert sorted(name for name, _ in server.served) == ["a.bin", "a.idx", "b.bin", "b.idx"]


def test_only_new_and_replaced_files_are_read_again(tmp_path, summarised):
    samples, config = write_files(tmp_path, "abc"), make_config(tmp_path)
    assert run_epoch(PackedLoader(config)) == run_epoch(PackedLoader(config))
    before = (tmp_path / "b.idx").stat()
    samples |= write_files(tmp_path, "bd", seed=1)
    os.utime(tmp_path / "b.idx", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_delivers(PackedLoader(config), samples)
    assert summarised == ["a.bin", "b.bin", "c.bin", "b.bin", "d.bin"]


def test_a_damaged_summary_is_made_again(tmp_path, cache_dir):
    samples = write_files(tmp_path, "a")
    PackedLoader(make_config(tmp_path))
    (stored,) = (cache_dir / "token-summaries").iterdir()
    overwrite(stored, stored.stat().st_size - 16, b"damage")
    assert_delivers(PackedLoader(make_config(tmp_path)), samples)


def test_a_summary_that_one_node_has_is_given_to_the_cluster(tmp_path, summarised):
    write_files(tmp_path / "data", "a")
    open_sources(load_config(make_config(tmp_path / "data", storage={"cache_dir": tmp_path / "first"})))
    assert summarise_sources(on_node(tmp_path / "data", tmp_path, "first")) == 0
    open_sources(on_node(tmp_path / "data", tmp_path, "second"))
    assert summarised == ["a.bin"]


def test_ranks_that_start_together_share_the_work(tmp_path, monkeypatch, summarised):
    monkeypatch.setattr(summaries, "_WORTH_SHARING", 0)
    monkeypatch.setattr(summaries, "_BATCH_FILES", 1)
    write_files(tmp_path, "ab")
    both_work, summarise = threading.Barrier(2, timeout=60), summaries.summarise
    monkeypatch.setattr(summaries, "summarise", lambda files: (both_work.wait(), summarise(files))[1])
    ranks = [threading.Thread(target=open_sources, args=(load_config(make_config(tmp_path)),)) for _ in "01"]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, ranks))
    assert sorted(summarised) == ["a.bin", "b.bin"]


def test_sources_that_are_opened_together_say_it_once_too(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(token_source, "_LONG_SECONDS", 1e-9)
    write_files(tmp_path, names := "abcdefghi")
    all_work, summarise = threading.Barrier(len(names), timeout=60), summaries.summarise
    monkeypatch.setattr(summaries, "summarise", lambda files: (all_work.wait(), summarise(files))[1])
    with FileServer(tmp_path) as server:
        open_sources(load_config(make_config([f"{server.url}/{name}.bin" for name in names])))
    assert capsys.readouterr().err.count("streampack plan") == 1


def test_a_slow_start_says_once_what_is_faster(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(token_source, "_LONG_SECONDS", 1e-9)
    for name in "ab":
        write_files(tmp_path / name, name)
    for _ in range(2):
        PackedLoader(make_config([tmp_path / "a", tmp_path / "b"]))
    assert capsys.readouterr().err.count("streampack plan") == 1


@pytest.mark.slow
def test_processes_summarise_the_token_files_among_other_sources(tmp_path, monkeypatch, summarised):
    monkeypatch.setattr(all_sources, "_WORTH_PROCESSES", 0)
    samples = write_files(tmp_path / "one", "ab") | write_files(tmp_path / "two", "c")
    samples |= write_lengths(tmp_path / "tar", [3, 4])
    sources = [tmp_path / name for name in ("one", "tar", "two")]
    assert summarise_sources(on_node(sources, tmp_path, "first"), processes=2) == 3
    assert_delivers(PackedLoader(on_node(sources, tmp_path, "second")), samples)
    assert not summarised


@pytest.mark.parametrize("is_remote", [False, True])
def test_many_sources_keep_their_order_however_they_are_opened(tmp_path, is_remote):
    for count in range(1, 13):
        write_megatron(tmp_path, make_documents(count), name=f"n{count}")
    with FileServer(tmp_path) as server:
        paths = [f"{server.url if is_remote else tmp_path}/n{count}.bin" for count in range(1, 13)]
        catalog = open_sources(load_config(make_config(paths)))
    assert [shard.summary.samples for shard in catalog.shards] == list(range(1, 13))
    assert gc.isenabled()
