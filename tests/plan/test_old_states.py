"""States of plan 1, made by a slow model of it, resume with exactly their unread samples.

`tests/stored/test_resume.py` does the same with states that the releases saved.
"""

import hashlib
import itertools
import json
import random
from collections import Counter

import pytest

from streampack import PackedLoader, load_config
from streampack.catalog.opening import open_sources
from streampack.errors import StateError
from streampack.plan import old_states
from streampack.plan.planner import Planner
from streampack.plan.progress import Cursor
from streampack.plan.settings import first_settings
from tests.plan import model
from tests.support import keys_of, make_config, random_lengths, seeds, write_lengths


def old_state(config, epoch, position):
    settings = first_settings(config)
    settings |= {key: 16 for key, value in settings.items() if value == "auto"}
    settings["data.sources.weight"] = json.dumps([each.weight for each in config.data.sources if each.weight])
    data = {"fingerprint": old_states.old_fingerprint(open_sources(config))}
    return {
        "version": 1,
        "plan_version": 1,
        "epoch": epoch,
        "position": position,
        "data": data,
        "settings": settings,
    }


def counts_by_source(pieces, sources):
    """How often each piece of each source came, given as its key and its ids."""
    counts = [Counter() for _ in sources]
    for key, ids, *_ in pieces:
        counts[int(key.partition("-")[0])][key, tuple(ids)] += 1
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(20, usual=range(8)))
def test_a_converted_run_completes_every_pass_that_was_begun(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    segment_samples = rng.choice([7, 50, 65_536])
    monkeypatch.setattr(old_states, "_SEGMENT_SAMPLES", segment_samples)
    monkeypatch.setattr(old_states, "_WINDOW_SLOTS", 1)
    sources, config = model.random_run(tmp_path, rng)
    window, epoch = max(16, config.packing.packing_buffer_size or 1), rng.randrange(3)
    epochs = [model.old_epoch(sources, config, at, segment_samples, window) for at in range(epoch + 1)]
    position = rng.randrange(max(len(epochs[-1]), 1))
    read = [piece for pack in [*itertools.chain(*epochs[:-1]), *epochs[-1][:position]] for piece in pack]
    whole = [
        model.pieces_of(each, config.packing) for shards in sources for shard in shards for each in shard
    ]
    whole, counts = counts_by_source(itertools.chain(*whole), sources), counts_by_source(read, sources)

    state = old_state(config, epoch, position)
    begun = [max(each.values(), default=0) for each in counts]
    loader = PackedLoader(load_config(config, ["loader.endless=true", "loader.batch_size=1"]))
    loader.load_state_dict(state)
    for number, consumed in enumerate(loader.stats.consumed.values()):
        assert consumed.tokens == sum(len(ids) * count for (_, ids), count in counts[number].items())
    # Once a source has made up for what it owed, all its pieces have come equally often.
    has_evened_out = [False] * len(sources)
    totals, sizes = ([each.total() for each in side] for side in (counts, whole))
    for step in itertools.count():
        for number, (wanted, seen) in enumerate(zip(whole, counts, strict=True)):
            passes, rest = divmod(totals[number], sizes[number])
            if (
                not rest
                and passes >= begun[number]
                and seen == Counter({key: n * passes for key, n in wanted.items()})
            ):
                has_evened_out[number] = True
            assert has_evened_out[number] or passes < begun[number] + 2 + config.data.lanes
        if all(has_evened_out):
            break
        if step in (1, 5, 20):
            state, loader = json.loads(json.dumps(loader.state_dict())), PackedLoader(loader.config)
            loader.load_state_dict(state)
        if step in (0, 1, 5, 20):
            batches = iter(loader)
        batch = next(batches)
        pieces = zip(batch.keys, (ids.tolist() for ids in batch.samples()["input_ids"].unbind()), strict=True)
        for number, more in enumerate(counts_by_source(pieces, sources)):
            counts[number].update(more)
            totals[number] += more.total()


# The digests of two epochs of packs, as the releases delivered them. Old states are replayed through these
# packers, so never change them.
RELEASED = {
    "tight": "7f357d0d6c3a7af3",
    "best_fit_decreasing": "03c68e2bd7994744",
    "first_fit_decreasing": "791ca7c707ad4107",
    "first_fit_shuffle": "8692df17ede049e6",
    "modified_first_fit_decreasing": "791ca7c707ad4107",
    "greedy_knapsack": "01cacd484a8a9c54",
    "balanced_greedy_knapsack": "069db9b83701f4e7",
    "concatenative": "610dad68849429e8",
}


@pytest.mark.parametrize("algorithm", RELEASED)
def test_the_model_and_the_packers_give_the_packs_that_the_releases_gave(algorithm):
    lengths = [1 + number**2 * 7919 % 90 for number in range(1200)]
    samples = [
        {"__key__": f"0-{n}", "input_ids": [n] * size, "loss_mask": [1] * size}
        for n, size in enumerate(lengths)
    ]
    packing = {"packing_buffer_size": 24, "max_sequences_per_bin": 5, "make_sequence_length_divisible_by": 2}
    data = {"seed": 7, "max_samples_per_sequence": 4, "open_shards": 3}
    config = load_config(make_config("unused", 128, data=data, packing=packing | {"algorithm": algorithm}))
    shards, batches = [samples[at : at + 290] for at in range(0, 1200, 290)], []
    for epoch in range(2):
        rows = [
            [key for key, *_ in pack] for pack in model.old_epoch([shards], config, epoch, 65_536, 16_384)
        ]
        rows += [[]] * (-len(rows) % 16)
        batches += [rows[at : at + 16] for at in range(0, len(rows), 16)]
    assert hashlib.sha256(json.dumps(batches).encode()).hexdigest()[:16] == RELEASED[algorithm]


@pytest.fixture
def config(tmp_path):
    write_lengths(tmp_path / "a", random_lengths(200))
    write_lengths(tmp_path / "b", random_lengths(30))
    return load_config(make_config(tmp_path / "a"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.seed=1", r"data\.seed is 0 in the state and 1 now"),
        ("data.open_shards=3", r"data\.open_shards is 16 in the state and 3 now"),
        ("data.holdout=0.1", r"data\.holdout is set"),
        ("data.sources.0.max_passes=2", "a source has max_passes"),
        ("data.sources=b", "other data than these 3 shards of 30 samples"),
    ],
)
def test_a_change_is_refused_with_the_way_to_make_it(config, tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StateError, match=rf"{message}.*Resume it so, and save a new state"):
        PackedLoader(load_config(config, [change])).load_state_dict(
            old_state(config, 0, 3), allow_changes=True
        )


def test_a_converted_run_follows_changes(config, tmp_path):
    loader = PackedLoader(config)
    loader.load_state_dict(old_state(config, 0, 9))
    wider = PackedLoader(make_config([tmp_path / "a", tmp_path / "b"], 128))
    wider.load_state_dict(loader.state_dict(), allow_changes=True)
    unread = keys_of(loader)
    assert 100 < len(unread) < 200
    assert Counter(keys_of(wider)) == Counter(unread + [f"s{number}" for number in range(30)])


def test_a_position_past_the_epoch_and_malformed_settings_are_refused(config):
    with pytest.raises(StateError, match="Position 900 lies past the"):
        PackedLoader(config).load_state_dict(old_state(config, 0, 900))
    state = old_state(config, 0, 1)
    state["settings"]["data.open_shards"] = 0
    with pytest.raises(StateError, match=r"Pass what PackedLoader\.state_dict"):
        PackedLoader(config).load_state_dict(state)


def test_a_conversion_that_is_paused_keeps_its_work(config, monkeypatch):
    monkeypatch.setattr(old_states, "_SEGMENT_SAMPLES", 20)
    planner, state = Planner(config, open_sources(config)), old_state(config, 0, 30)
    run = old_states.PlanOneRun.of(Cursor(0, 30), state["data"]["fingerprint"], state["settings"])

    def pause():
        raise TimeoutError

    for _ in range(10):  # as many as there are segments
        with pytest.raises(TimeoutError):
            old_states.convert(planner, run, pause)
    assert old_states.convert(planner, run, pause) == old_states.convert(planner, run)
