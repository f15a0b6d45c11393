"""Large sources, which a large batch reads in chunks. Most tests shrink what counts as large."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
from typer.testing import CliRunner
from xxhash import xxh3_64_hexdigest

from streampack import PackedLoader, load_config
from streampack.base.randomness import permutation
from streampack.cli.main import app
from streampack.loader.feed.feed import open_planner
from streampack.plan.chunks import chunk_size, count_lanes
from streampack.plan.cutting import PassTotals
from streampack.plan.packs import HOMES
from streampack.plan.progress import Cursor
from streampack.plan.source import SourcePacker
from streampack.plan.stream import PackStream
from tests.plan.support import config_of, pieces_of, restored, saved, shrink_chunks, write_sparse

WIDTH = 8192


def stream_of(config, batch_size):
    return PackStream(open_planner(load_config(config)), batch_size=batch_size)


def orders_of(stream, position=64):
    return [source.pass_order for source in stream.progress_at(Cursor(0, position)).sources]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Five sparse token files with about 60 million tokens each, and one with a million."""
    root = tmp_path_factory.mktemp("large")
    for key, name in enumerate(("web/a", "web/b", "web/c", "code/a", "code/b", "notes/a")):
        shuffled = permutation(700 if name == "notes/a" else 40_000, key)
        write_sparse(root / name, 8 + shuffled % 700 * (1 + shuffled % 7) + 40_000 * (shuffled % 499 == 0))
    return root


@pytest.fixture
def small_chunks(monkeypatch):
    shrink_chunks(monkeypatch)


def test_a_pass_in_chunks_has_every_token_once_in_full_packs(large):
    stream = stream_of(config_of({"web": large / "web"}, WIDTH), 32)
    packs, catalog = stream.take(0, 0, 10**9), stream.planner.catalog
    assert orders_of(stream)[0].chunk
    for number, shard in enumerate(catalog.shards):
        pieces = packs.pieces[packs.pieces["shard"] == number]
        assert len(np.unique(pieces[["sample", "start"]])) == len(pieces)
        assert np.bincount(pieces["sample"], pieces["length"]).tolist() == shard.lengths()[0].tolist()
    assert catalog.totals.tokens / (len(packs) * WIDTH) > 0.99


@pytest.mark.parametrize("batch_size", [16, 48])
def test_a_step_draws_on_many_chunks_and_most_packs_have_a_seat_at_home(large, batch_size):
    weights = {"web": (large / "web", {"weight": 2}), "code": (large / "code", {"weight": 1})}
    chunks = stream_of(config_of(weights, WIDTH), batch_size).take(0, 0, 100 * batch_size).chunks
    steps, ranks = chunks.reshape(-1, batch_size), batch_size // 2
    assert all(len(np.unique(step[["shard", "sample"]])) == batch_size for step in steps)
    assert len(np.unique(chunks[["shard", "sample"]])) >= 100
    assert len(np.unique(chunks)) == len(np.unique(chunks[["shard", "sample"]]))  # a chunk has one home
    seated = [np.minimum(np.bincount(step["home"].astype(int) * ranks // HOMES), 2).sum() for step in steps]
    assert np.mean(seated) > 0.85 * batch_size


def test_small_batches_small_sources_and_chosen_orders_have_no_chunks(large):
    sources = {"web": large / "web", "notes": (large / "notes", {"passes": 50})}
    assert [bool(order.chunk) for order in orders_of(stream_of(config_of(sources, WIDTH), 16))] == [
        True,
        False,
    ]
    for data, size in [({}, 15), ({"lanes": 2}, 16), ({"shuffle": False}, 16), ({"open_shards": 2}, 16)]:
        assert not any(order.chunk for order in orders_of(stream_of(config_of(sources, WIDTH, **data), size)))


def test_a_narrow_selection_gets_longer_chunks_and_keeps_its_fill(large):
    stream = stream_of(config_of({"web": (large / "web", {"where": "length < 600"})}, WIDTH), 16)
    packs = stream.take(0, 0, 10**9)
    assert orders_of(stream)[0].chunk > 5000
    assert packs.pieces["length"].sum() / (len(packs) * WIDTH) > 0.99


def test_shares_hold_in_every_step_and_equal_weights_come_in_no_burst(corpus, small_chunks):
    folders = corpus[0]
    sources = {"web": (folders["web"], {"weight": 60})}
    sources |= {f"code{number}": (folders["code"], {"weight": 1}) for number in range(60)}
    loader = PackedLoader(config_of(sources, loader={"batch_size": 16, "endless": True}))
    tokens = Counter()
    for batch in itertools.islice(loader, 40):
        step = Counter()
        for source, _, length in pieces_of(batch):
            step[source] += length
        tokens += step
        assert abs(step[0] - step.total() / 2) <= 4 * 64
        assert abs(tokens[0] - tokens.total() / 2) <= 6 * 64  # a burst of the others would be 30
        assert all(abs(tokens[number] - tokens.total() / 120) <= 1.1 * 64 for number in range(1, 61))


def steps_of(config, world_size, state=None):
    loaders = [PackedLoader(config, rank=rank, world_size=world_size) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return [sorted(itertools.chain(*map(pieces_of, step))) for step in zip(*loaders, strict=True)]


@pytest.mark.parametrize("packing", [{}, {"algorithm": "wrapped"}, {"algorithm": "first_fit_decreasing"}])
def test_steps_are_the_same_on_any_world_size_and_after_any_resume(weighted, small_chunks, packing):
    loader = {"batch_size": None, "global_batch_size": 6}
    config = config_of(weighted(web=3, code=1, math=1), loader=loader, packing=packing)
    steps = steps_of(config, 1)
    assert steps_of(config, 3) == steps
    loader = PackedLoader(config)
    assert len(loader) == len(steps)
    for step in random.Random(0).sample(range(1, len(steps)), 3):
        loader.rewind()
        loader.skip(step)
        assert steps_of(config, 2, saved(loader)) == steps[step:]


@pytest.mark.parametrize("batch_size", [1, 9])
def test_a_resume_with_another_batch_size_has_exactly_the_unread_samples(corpus, small_chunks, batch_size):
    folders, lengths = corpus
    loader = PackedLoader(config_of({"web": folders["web"]}))
    read = [piece for batch in itertools.islice(loader, 7) for piece in pieces_of(batch)]
    assert '"batch_size":4' in saved(loader)["data"]["fingerprint"]
    other = restored(config_of({"web": folders["web"]}, loader={"batch_size": batch_size}), saved(loader))
    rest, again = ([piece for batch in other for piece in pieces_of(batch)] for _ in range(2))
    assert sorted(read + rest) == sorted(again) == [(0, 1000 * n, size) for n, size in lengths["web"].items()]


def test_the_order_of_chunks_is_pinned(large):
    """Saved states name their unread samples by it."""
    sources = {"web": (large / "web", {"weight": 2}), "code": (large / "code", {"weight": 1})}
    pieces = stream_of(config_of(sources, WIDTH), 16).take(0, 0, 2000).pieces
    assert xxh3_64_hexdigest(pieces.tobytes()) == "a5221fe6d6dc6547"


def test_the_plan_command_counts_chunks_once_for_every_batch_size(large, tmp_path, monkeypatch):
    config = config_of({"web": large / "web"}, WIDTH, epoch_tokens=10**13) | {
        "storage": {"plan_dir": str(tmp_path)}
    }
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    assert "Give --world-size" in CliRunner().invoke(app, ["plan", str(file)]).output
    monkeypatch.delattr(SourcePacker, "count_chunks")
    steps = len(PackedLoader(config, rank=0, world_size=8))
    assert 1 < steps * 32 * WIDTH / 10**13 < 1.01
    assert f"{steps:,} steps" in CliRunner().invoke(app, ["plan", str(file), "--world-size", "8"]).output


def test_a_source_whose_weight_grows_is_read_from_more_chunks(weighted, corpus, small_chunks):
    loader = PackedLoader(config_of(weighted(web=1, code=99), loader={"batch_size": 16}, epoch_tokens=10**6))
    read = [piece for batch in itertools.islice(loader, 20) for piece in pieces_of(batch) if not piece[0]]
    loader.set_weights({"web": 1})
    loader = restored(loader.config, saved(loader))
    steps = [pieces_of(batch) for batch in itertools.islice(loader, 10)]
    assert len({first // 1000 // 10 for _, first, _ in steps[0]}) >= 12  # a chunk has ten samples
    whole = sorted((0, 1000 * number, size) for number, size in corpus[1]["web"].items())
    counts = Counter(read + list(itertools.chain(*steps)))
    assert read and sorted(counts) == whole and set(counts.values()) == {1, 2}


@pytest.mark.parametrize("width", [64, 8192])
def test_the_open_chunks_of_short_documents_hold_few_enough_samples(width):
    given = PassTotals(samples=10**10, tokens=16 * 10**10)
    size = chunk_size(given.samples, given, width)
    assert 16 * size >= 128 * width
    assert count_lanes(given.samples // size, given.samples, 4096, 4096) * size < 10**7
