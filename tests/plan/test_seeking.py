"""A run that is moved on by its tables of chunks, beside the same run walked pack by pack."""

import random

import pytest

from streampack import load_config
from streampack.errors import StateError
from streampack.loader.feed.feed import open_planner
from streampack.plan import seeking, stream
from streampack.plan.chunk_tables import all_chunked, store_table, stored_table
from streampack.plan.progress import Cursor
from streampack.plan.source import SourcePacker
from streampack.plan.stream import PackStream
from tests.plan.support import config_of, shrink_chunks


@pytest.fixture(autouse=True)
def short_strides(monkeypatch):
    shrink_chunks(monkeypatch)
    monkeypatch.setattr(stream, "_STRIDE_PACKS", (5, 5))
    monkeypatch.setattr(stream, "_STRIDE_STEPS", 1)
    monkeypatch.setattr(seeking, "_WORTH_SEEKING", 1)


def open_stream(config, folder, origin=None, *, walks=False):
    opened = PackStream(open_planner(load_config(config | {"storage": {"plan_dir": folder}})), origin, 4)
    opened.stores_tables = False
    if walks:
        opened._sought = lambda at, *_, **__: at
    return opened


def random_config(rng, folders):
    by_weight = rng.random() < 0.7
    sources = {
        name: (
            folder,
            ({"weight": rng.choice([0.1, 1, 3])} if by_weight else {"passes": rng.choice([1, 2.5, 6])})
            | ({"max_passes": rng.choice([1.5, 4])} if rng.random() < 0.3 else {})
            | ({"where": f"score >= {rng.choice([2, 8])}"} if rng.random() < 0.3 else {}),
        )
        for name, folder in folders.items()
    }
    phases = [{"tokens": 25_000, "max_input_seq_length": 32}, {"tokens": 30_000}]
    length = rng.choice([{"epoch_tokens": 60_000}, {"phases": phases}, {}]) if by_weight else {}
    packing = rng.choice([{}, {"max_sequences_per_bin": 2}, {"algorithm": "wrapped", "overlap": 1}])
    return config_of(sources, packing=packing, seed=rng.randrange(99), **length)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_seek_arrives_where_a_walk_does_also_after_changes(corpus, tmp_path, seed):
    rng, origin, counted = random.Random(seed), None, False
    for _ in range(3):
        config = random_config(rng, corpus[0])
        try:
            walked = open_stream(config, tmp_path, origin, walks=True)
        except StateError:  # a wider `where` with no pass left
            continue
        sought, (epoch, first) = open_stream(config, tmp_path, origin), walked.origin.cursor
        packs = walked.count_packs(epoch)
        assert sought.count_packs(epoch) == packs
        assert sought.saved_at(Cursor(epoch + 1, 0)) == walked.saved_at(Cursor(epoch + 1, 0))
        assert sought.end() == walked.end()
        if packs > first:
            cursor, sought = Cursor(epoch, rng.randrange(first, packs)), open_stream(config, tmp_path, origin)
            origin = walked.saved_at(cursor)
            assert sought.saved_at(cursor) == origin
        counted = counted or any(tmp_path.glob("*.chunks"))
    assert counted


def test_a_long_run_is_counted_with_few_chunks_packed(weighted, tmp_path, monkeypatch):
    config, packed, pack = config_of(weighted(web=3, code=1), epoch_tokens=10**12), [], SourcePacker.pack
    monkeypatch.setattr(SourcePacker, "pack", lambda *arguments: packed.append(1) or pack(*arguments))
    opened = open_stream(config, tmp_path)
    assert 10**12 / 64 < opened.count_packs(0) < 10**12 / 48
    assert len(packed) < 200
    run = opened.saved_at(Cursor(1, 0))
    assert 0 <= run.tokens[0] - 10**12 < 64
    assert abs(run.sources["code"].tokens - 10**12 / 4) <= 2 * 64


def test_a_damaged_table_is_counted_again_and_a_false_one_is_refused(weighted, tmp_path):
    config = config_of(weighted(web=1), epoch_tokens=10**6)
    packs, (file,) = open_stream(config, tmp_path).count_packs(0), tmp_path.glob("*.chunks")
    file.write_bytes(file.read_bytes()[:-3] + b"xyz")
    opened = open_stream(config, tmp_path)
    assert opened.count_packs(0) == packs
    table = stored_table(opened.planner, chunked := all_chunked(opened.planner)[0])
    store_table(opened.planner, chunked, table._replace(tokens=table.tokens + 1))
    with pytest.raises(StateError, match=f"{file.name} counts other packs.*Delete"):
        open_stream(config, tmp_path).count_packs(0)
