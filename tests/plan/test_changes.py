"""What a changed run says, refuses and keeps."""

import itertools
import json
import random
import shutil

import pytest
import torch.distributed.checkpoint as checkpoint

from streampack import PackedLoader, ShardWriter, register_packer
from streampack.errors import ConfigError, StateError
from streampack.plan.course import MAX_STATE_BYTES
from tests.groups import assert_whole, groups_in, write_groups
from tests.plan.support import SPAN, config_of, pieces_of, restored, saved, without_course, write_source
from tests.support import assert_resumes, endlessly, keys_of, make_config, random_lengths, run_epoch


def after(config, steps):
    """The state after so many steps, and their keys."""
    loader = PackedLoader(config)
    keys = keys_of(itertools.islice(endlessly(loader), steps))
    return saved(loader), keys


def changed(config, state):
    loader = PackedLoader(config)
    loader.load_state_dict(state, allow_changes=True)
    return loader


@pytest.mark.slow
@pytest.mark.parametrize("loader", [{}, {"tail": "drop"}, {"num_workers": 2}])
def test_a_state_resumes_at_any_step(weighted, loader):
    config = config_of(
        weighted(web=3, code=1), loader=loader | {"batch_size": 16}, epoch_tokens=3000, lanes=2
    )
    assert_resumes(lambda: PackedLoader(config))


def test_a_changed_run_resumes_to_the_same_steps_on_any_world_size(weighted):
    loader = {"batch_size": None, "global_batch_size": 6}
    state, _ = after(config_of(weighted(web=3, code=1), loader=loader), 7)
    config = config_of(weighted(web=1, math=1), 128, loader, lanes=3)
    keys_of(itertools.islice(one := changed(config, state), 3))
    state = saved(one)
    ranks = [restored(config, state, rank=rank, world_size=3) for rank in range(3)]
    assert {len(rank) for rank in ranks} == {len(one)} and one.count_steps_left() > 3
    for whole, *parts in zip(one, *ranks, strict=True):
        assert sorted(whole.keys) == sorted(keys_of(parts))
        assert all(without_course(saved(rank)) == without_course(saved(one)) for rank in ranks)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda data, _: data["sources"][0].update(weight=0),
            "source web's weight is 3.0 in the state and 0.0",
        ),
        (lambda data, _: data["sources"].pop(), "source code is gone"),
        (lambda data, _: data["sources"].reverse(), "another order"),
        (lambda data, _: data["sources"][1].update(name="programs"), "source code is now called programs"),
        (lambda data, _: data["sources"][1].update(where="score > 2"), "source code's where is unset"),
        (lambda data, _: data["sources"][1].update(max_passes=2), "source code's max_passes is unset"),
        (lambda data, _: data.update(exclude="web/shard-000001.tar"), "source web's exclude is unset"),
        (lambda data, _: data.update(holdout=0.1), "source web's holdout is unset"),
        (lambda data, _: data.update(phases=[{"tokens": 100}, {}]), "data.phases differs within the"),
        (lambda _, packing: packing.update(max_input_seq_length=128), "is 64 in the state and 128 now"),
        (lambda _, packing: packing.update(algorithm="concatenative"), "packing.algorithm is 'tight'"),
    ],
)
def test_a_change_is_refused_without_the_flag_and_logged_with_it(weighted, caplog, edit, message):
    state, before = after(config := config_of(weighted(web=3, code=1)), 5)
    edit(config["data"], config["packing"])
    loader = PackedLoader(config)
    fresh = saved(loader)
    with pytest.raises(StateError, match=f"{message}.*allow_changes=True"):
        loader.load_state_dict(state)
    assert saved(loader) == fresh and not caplog.text
    loader.load_state_dict(state, allow_changes=True)
    assert message in caplog.text
    assert not set(before) & set(keys_of(itertools.islice(loader, 5)))


def test_other_weights_and_sources_leave_each_sources_own_packs_as_they_were(weighted):
    def packs_of_web(loader):
        rows = (row for batch in itertools.islice(endlessly(loader), 40) for row in batch.input_ids.tolist())
        return [row for row in rows if 0 < row[1] < 1000 * SPAN]

    alone = packs_of_web(PackedLoader(config_of(weighted(web=1))))
    first = PackedLoader(config_of(weighted(code=1, web=1)))
    state, _ = after(first.config, 40)
    both = packs_of_web(first) + packs_of_web(changed(config_of(weighted(math=3, web=1, code=1)), state))
    assert len(both) > 100 and both == alone[: len(both)]


def test_a_source_that_lost_a_shard_is_refused_and_one_that_is_excluded_is_not_read(tmp_path):
    write_source(tmp_path / "a", random_lengths(60))
    state, before = after(config_of({"a": tmp_path / "a/shard-00000[012].tar"}), 2)
    with pytest.raises(StateError, match=r"no longer begins with the 3 shards.*data.exclude"):
        changed(config_of({"a": tmp_path / "a/shard-00000[02].tar"}), state)
    (tmp_path / "a/shard-000001.tar").write_bytes(b"ruined")
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    rest = keys_of(changed(config_of({"a": moved}, exclude="a/shard-000001.tar"), state))
    assert sorted(rest) == sorted({f"n{n}" for n in [*range(20), *range(40, 60)]} - set(before))


def test_appended_shards_come_in_the_open_pass_and_a_running_loader_keeps_its_snapshot(tmp_path):
    write_source(tmp_path, random_lengths(60))
    running = PackedLoader(config := config_of({"a": tmp_path}))
    before = keys_of(itertools.islice(running, 2))
    state = saved(running)
    write_source(tmp_path, random_lengths(30), 60, append=True)
    assert sorted(before + keys_of(running)) == sorted(f"n{n}" for n in range(60))
    loader = changed(config, state)
    assert len(loader) == 2 + len(rest := list(loader))
    assert sorted(before + keys_of(rest)) == sorted(keys_of(loader)) == sorted(f"n{n}" for n in range(90))


@pytest.mark.parametrize("endless", [False, True])
def test_shards_that_are_appended_to_a_spent_source_are_read_once(tmp_path, endless):
    config, state, keys = (
        config_of({"a": (tmp_path, {"max_passes": 1})}, loader={"endless": endless}),
        None,
        [],
    )
    for first in (0, 30, 60):
        write_source(tmp_path, random_lengths(30), first, append=True)
        loader = changed(config, state) if state else PackedLoader(config)
        keys += keys_of(loader) + keys_of(loader)
        state = saved(loader)
    assert sorted(keys) == sorted(f"n{n}" for n in range(90)) and loader.stats.consumed["a"].passes == 1


def test_a_narrower_filter_leaves_a_source_as_far_through_its_pass(corpus):
    state, _ = after(config_of({"web": corpus[0]["web"]}), 19)
    loader = changed(config_of({"web": (corpus[0]["web"], {"where": "score > 4"})}), state)
    assert 0.55 < loader.stats.consumed["web"].passes < 0.65


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_takes_changes_where_the_loader_allows_them(weighted, tmp_path):
    before = keys_of(itertools.islice(first := PackedLoader(config_of(weighted(web=1))), 9))
    checkpoint.save({"loader": first}, checkpoint_id=tmp_path)
    config = config_of(weighted(web=1, code=1))
    with pytest.raises(StateError, match="source code is new"):
        checkpoint.load({"loader": PackedLoader(config)}, checkpoint_id=tmp_path)
    checkpoint.load({"loader": (second := PackedLoader(config, allow_changes=True))}, checkpoint_id=tmp_path)
    assert not set(before) & set(keys_of(itertools.islice(second, 9)))


def test_a_packer_that_has_been_edited_is_a_change(corpus):
    step = [1]
    register_packer("edited")(lambda lengths, capacity: [[at] for at in range(len(lengths))][:: step[0]])
    config = config_of({"math": corpus[0]["math"]}, packing={"algorithm": "edited"})
    state, before = after(config, 3)
    step[0] = -1
    with pytest.raises(StateError, match="the packer makes other packs of source math"):
        restored(config, state)
    assert sorted(before + keys_of(changed(config, state))) == sorted(f"n{n}" for n in corpus[1]["math"])


def test_groups_stay_whole_and_turns_come_once_through_changes_of_width(tmp_path):
    groups = write_groups(tmp_path / "groups", 60)
    turns = [{"role": role, "content": "x" * 9} for role in ["user", "assistant"] * 4]
    with ShardWriter(tmp_path / "chats", "bytes", train_on="each") as writer:
        writer.write_all({"messages": turns} for _ in range(12))

    def through_changes(name, widths):
        state, batches = None, []
        for width in itertools.cycle(widths):
            config = config_of({name: tmp_path / name}, width, {"batch_size": 2})
            loader = changed(config, state) if state else PackedLoader(config)
            batches.append(next(iter(loader)))
            if (state := saved(loader))["epoch"]:
                return batches

    assert_whole(
        [group for batch in through_changes("groups", [64, 96]) for group in groups_in(batch)], groups
    )
    whole = list(PackedLoader(config_of({"chats": tmp_path / "chats"}, 256)))
    cut = through_changes("chats", [48, 256, 100])
    assert set(keys_of(cut)) == set(keys_of(whole)) and len(keys_of(whole)) == 48
    assert sum(batch.num_tokens for batch in cut) == sum(batch.num_tokens for batch in whole)


@pytest.mark.slow
def test_a_state_stays_small_however_often_books_and_filters_change(tmp_path):
    rng = random.Random(0)
    lengths = [rng.randint(400, 999) if rng.random() < 0.1 else rng.randint(2, 40) for _ in range(3000)]
    write_source(tmp_path, lengths, per_shard=500)
    state, sizes, tokens = None, [], []
    for _ in range(40):
        own = {"where": f"score != {rng.randrange(10)} or length > 100"}
        config = config_of({"a": (tmp_path, own)}, rng.randint(30, 90), {"batch_size": 16})
        loader = changed(config, state) if state else PackedLoader(config)
        for _, first, length in pieces_of(next(iter(loader))):
            tokens += range(first, first + length)
        sizes.append(len(json.dumps(state := saved(loader))))
    assert max(sizes) < 2048 + 1024 + MAX_STATE_BYTES and len(set(tokens)) == len(tokens)


def test_a_damaged_run_is_refused_or_read_within_its_shards(weighted):
    state, _ = after(config := config_of(weighted(web=3, code=1), lanes=2), 5)
    text, rng, loader, refused = state["data"]["fingerprint"], random.Random(0), PackedLoader(config), 0
    for _ in range(300):
        at = rng.randrange(text.index(" "), len(text))
        state["data"]["fingerprint"] = text[:at] + rng.choice('A9z/"}') + text[at + 1 :]
        try:
            loader.load_state_dict(state, allow_changes=True)
            assert all(0 < length <= 40 for *_, length in pieces_of(loader.peek()))
        except StateError:
            refused += 1
    assert refused > 200


@pytest.mark.slow
@pytest.mark.parametrize("mode", [{}, {"tail": "drop"}, {"endless": True}])
def test_a_skip_lands_where_reading_would_and_reads_nothing(tmp_path, mode):
    write_source(tmp_path, random_lengths(70))
    config = make_config(tmp_path, loader={"batch_size": 3} | mode)
    reader, states = PackedLoader(config), []
    for _ in itertools.islice(endlessly(reader), 20):
        states.append(saved(reader))
    for shard in tmp_path.glob("*.tar"):
        shard.write_bytes(b"ruined")
    for steps, state in enumerate(states, 1):
        loader = PackedLoader(config)
        loader.skip(steps // 2)
        loader.skip(steps=steps - steps // 2)
        assert without_course(saved(loader)) == without_course(state) and loader.stats.skipped_steps == steps
    assert states[-1]["epoch"] > 1
    with pytest.raises(ConfigError, match="an integer of at least 0"):
        loader.skip(-1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_running_loop_goes_on_after_a_skip(weighted, workers):
    config = config_of(weighted(web=1, code=1), loader={"num_workers": workers})
    with PackedLoader(config) as loader:
        whole, keys = [step[0] for step in run_epoch(loader)], []
        loader.rewind()
        for batch in loader:
            keys.append(batch.keys)
            for _ in range(2 * (len(keys) == 3)):
                loader.skip(2)
            loader.skip(1000 * (len(keys) == 5))
    assert keys == whole[:3] + whole[7:9] and loader.epoch > 1
