"""Paths without names: they are packed together, may move, and never start again."""

import itertools
import json
import random
import shutil
from collections import Counter

import pytest

from streampack import PackedLoader
from streampack.errors import StateError
from streampack.plan.saved import MOST_SAVED_PATHS
from tests.plan.support import SPAN, pieces_of, restored, saved, write_source
from tests.support import make_config, random_lengths, run_epoch, write_lengths

PATHS = ["web/train", "code/train", "math", "chat"]


@pytest.fixture(autouse=True)
def lengths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {
        path: write_source(path, random_lengths(40 + 30 * at, 50, at), 1000 * at, per_shard=25)
        for at, path in enumerate(PATHS)
    }


def config_of(sources, **data):
    return make_config(sources, 32, data=data, packing={"overlong": "split"}, loader={"batch_size": 2})


def tokens_of(batches):
    return Counter(
        token
        for batch in batches
        for _, first, size in pieces_of(batch)
        for token in range(first, first + size)
    )


def all_tokens(lengths, *paths):
    return Counter(n * SPAN + at for path in paths for n, size in lengths[path].items() for at in range(size))


def run(*configs, steps=12):
    """The tokens of some steps under each config, and of the rest of the epoch under the last."""
    state, seen = None, Counter()
    for number, config in enumerate(configs):
        loader = restored(config, state, allow_changes=True) if state else PackedLoader(config)
        seen += tokens_of(itertools.islice(loader, steps if number < len(configs) - 1 else None))
        state = saved(loader)
    return seen


def test_small_folders_fill_wide_rows_together(tmp_path):
    folders = [f"small/{number}" for number in range(30)]
    for number, folder in enumerate(folders):
        write_lengths(tmp_path / folder, random_lengths(100, 60, number), 100)
    loader = PackedLoader(make_config(folders, 4096))
    sizes = [batch.num_tokens for batch in loader]
    assert loader.source_names == ["0+29 more"] and len(sizes) == -(-sum(sizes) // 4096)


def test_a_long_list_of_shards_has_a_small_state_and_can_only_grow():
    write_source("many", [9] * 1004, per_shard=2)
    shards = [f"many/shard-{number:06d}.tar" for number in range(502)]
    loader = PackedLoader(config_of(shards[:500]))
    seen, state = tokens_of(itertools.islice(loader, 50)), saved(loader)
    assert len(json.dumps(state)) < 1500 and MOST_SAVED_PATHS < 500
    for sources in (shards, "many"):
        rest = tokens_of(restored(config_of(sources), state, allow_changes=True))
        assert set((seen + rest).values()) == {1} and len(seen + rest) == 9 * 1004
    with pytest.raises(StateError, match=r"no longer lists the 500 shards.*data\.exclude"):
        restored(config_of(shards[1:500]), state, allow_changes=True)


def test_only_neighbouring_bare_paths_are_pooled():
    named = {"path": "math", "name": "sums"}
    assert PackedLoader(config_of([*PATHS[:2], named, "chat"])).source_names == [
        "web/train+code/train",
        "sums",
        "chat",
    ]
    phases = [{"weights": {"math": 1, "chat": 2}}]
    assert PackedLoader(config_of(PATHS[2:], phases=phases)).source_names == ["math", "chat"]


@pytest.mark.parametrize("weights", [None, (1, 3, 2)])
def test_data_that_was_moved_resumes_to_the_same_batches(weights):
    for path, copy in {"web/train": "moved/a", "math": "moved/b"}.items():
        shutil.copytree(path, copy)

    def config(paths):
        if weights:
            paths = [
                {"path": path, "weight": each} for path, each in zip([*paths, paths[0]], weights, strict=True)
            ]
        return config_of(paths)

    loader, there = PackedLoader(config(["web/train", "math"])), config(["moved/a", "moved/b"])
    assert run_epoch(PackedLoader(there)) == run_epoch(loader)
    next(iter(loader))
    moved = restored(there, saved(loader))
    assert [run_epoch(moved) for _ in range(3)] == [run_epoch(loader) for _ in range(3)]


@pytest.mark.parametrize(
    "later",
    [
        [PATHS[:3]],
        [PATHS[2::-1]],
        [[{"path": path, "name": f"n{at}"} for at, path in enumerate(PATHS[:2])]],
        [["code/train"], ["chat", "code/train", "web/train"]],
        [["math"], ["web/train", "math"], PATHS],
        [["*/train"], PATHS[:2]],
    ],
)
def test_paths_of_a_pool_may_come_go_part_and_change_places(lengths, later):
    shutil.move("code", "xcode")  # so that the glob lists it second
    later = json.loads(json.dumps([PATHS[:2], *later]).replace("code/", "xcode/"))
    paths = [each if isinstance(each, str) else each["path"] for each in later[-1]]
    assert run(*map(config_of, later)) == all_tokens(lengths, *(path.removeprefix("x") for path in paths))


def test_a_path_in_the_middle_of_a_pool_may_grow(lengths):
    loader = PackedLoader(config_of(PATHS[:3]))
    seen = tokens_of(itertools.islice(loader, 20))
    lengths["code/train"] |= write_source("code/train", [20] * 30, 9000, per_shard=25, append=True)
    with pytest.raises(StateError, match=r"no longer read together.*code/train has 2 more shards"):
        restored(loader.config, saved(loader))
    rest = tokens_of(restored(loader.config, saved(loader), allow_changes=True))
    assert seen + rest == all_tokens(lengths, *PATHS[:3])


def test_a_parent_folder_may_be_divided_into_weighted_sources(lengths):
    shutil.copytree("math", "both/a")
    shutil.copytree("chat", "both/b")
    loader = PackedLoader(config_of("both"))
    seen = tokens_of(itertools.islice(loader, 30))
    sources = [{"path": f"both/{name}", "weight": 1, "max_passes": 1} for name in "ab"]
    loader = restored(config_of(sources), saved(loader), allow_changes=True)
    seen += tokens_of(itertools.chain(*(list(loader) for _ in range(3))))
    assert seen == all_tokens(lengths, "math", "chat")


@pytest.mark.parametrize(
    "configs",
    [
        [{"sources": ["web/train"]}, {"sources": PATHS[:2], "holdout": 0.01}],
        [{"sources": PATHS[:2]}, {"sources": ["web/train"], "exclude": "shard-000000.tar#3"}],
        [{"sources": ["math"]}, {"sources": [{"path": "math", "name": "sums", "where": "score > 0"}]}],
    ],
)
def test_a_new_automatic_name_with_another_change_repeats_nothing(configs):
    assert set(run(*(config_of(**config) for config in configs)).values()) == {1}


def test_shards_that_were_rewritten_or_hidden_in_another_path_are_refused():
    loader = PackedLoader(config_of(["web/train", "math"]))
    next(iter(loader))
    write_source("math", [7] * 50, overwrite=True)
    with pytest.raises(StateError, match="Source math no longer begins with the 4 shards"):
        restored(config_of(["web/train", "chat", "math"]), saved(loader), allow_changes=True)
    shutil.copytree("web/train", "both/a")
    shutil.copytree("chat", "both/b")
    loader = PackedLoader(config_of([{"path": "both/a", "passes": 1}, {"path": "both/b", "passes": 1}]))
    with pytest.raises(StateError, match="Source both holds the shards that the state knows as source b"):
        restored(config_of("both"), saved(loader), allow_changes=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_lists_of_paths_deliver_each_token_once_in_a_pass(lengths, seed):
    rng = random.Random(seed)
    shutil.move("code/train", "code/python")  # a new `train` in place of the old would be refused
    paths = [path.replace("code/train", "code/python") for path in PATHS]
    lists = [rng.sample(paths, rng.randint(2, 4)) for _ in range(4)] + [rng.sample(paths, 4)]
    configs = [config_of(paths, lanes=rng.choice([1, 3]), seed=rng.randrange(3)) for paths in lists]
    for config in configs:
        config["packing"] |= {
            "max_input_seq_length": rng.choice([8, 32]),
            "algorithm": rng.choice(["tight", "wrapped"]),
        }
    assert run(*configs, steps=rng.randint(1, 7)) == all_tokens(lengths, *PATHS)
