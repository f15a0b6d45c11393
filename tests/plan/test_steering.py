"""Weights that are set while a run goes on."""

import itertools
import json
import multiprocessing
from collections import Counter

import pytest
import torch

from streampack import PackedLoader
from streampack.errors import ConfigError
from tests.plan.support import config_of, pieces_of, restored, saved, write_source
from tests.service.workers import remote
from tests.support import endlessly, snapshot

SCRIPT = {3: {"web": 1, "math": 3}, 4: {"code": 0.3, "web": 0.1}, 9: None, 12: {"math": 1, "code": 2}}


def take(loader, steps):
    return list(itertools.islice(endlessly(loader), steps))


def shares(batches):
    tokens = Counter()
    for source, _, length in itertools.chain(*map(pieces_of, batches)):
        tokens[source] += length
    return [tokens[source] / tokens.total() for source in range(3)]


def follow_script(loader, first=0, stop=20):
    """Each step's batch, and the state after the weights that follow it."""
    trace = []
    for step, batch in zip(range(first, stop), endlessly(loader), strict=False):
        if step in SCRIPT:
            loader.set_weights(SCRIPT[step])
        trace.append((snapshot(batch), saved(loader)))
    return trace


def test_the_next_step_is_that_of_a_resume_under_those_weights(weighted):
    loader = PackedLoader(config_of(weighted(web=1, code=1, math=1), loader={"batch_size": 8}))
    loop = iter(loader)
    next(loop)
    rebuilt = PackedLoader(config_of(weighted(web=1, code=2, math=5), loader={"batch_size": 8}))
    rebuilt.load_state_dict(saved(loader), allow_changes=True)
    loader.set_weights({"web": 1, "code": torch.tensor(2.0), "math": 5})
    assert loader.count_steps_left() == rebuilt.count_steps_left()
    batches = list(loop)
    assert list(map(snapshot, batches)) == list(map(snapshot, rebuilt))
    assert shares(batches[:1]) == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.13)


def test_a_state_resumes_with_the_weights_under_the_same_config(weighted):
    config = config_of(weighted(web=1, code=1, math=1), epoch_tokens=2000)
    trace = follow_script(PackedLoader(config))
    for step in (2, 3, 4, 7, 9, 12, 15):
        assert follow_script(restored(config, trace[step][1]), step + 1) == trace[step + 1 :]


@pytest.mark.slow
def test_workers_stay_and_give_the_same_as_data_workers(weighted, start):
    config = config_of(weighted(web=1, code=1, math=1), epoch_tokens=2000)
    trace = follow_script(PackedLoader(config))
    with PackedLoader(remote(config, start(config).ready())) as served:
        assert follow_script(served) == trace
        with pytest.raises(ConfigError, match="no weight above 0"):
            served.set_weights({"web": 0})
    with PackedLoader(config | {"loader": {"batch_size": 4, "num_workers": 2}}) as pooled:
        assert follow_script(pooled) == trace
        workers = set()
        for batch in itertools.islice(pooled, 3):
            workers.add(frozenset(child.pid for child in multiprocessing.active_children()))
            pooled.set_weights({"web": 1, "code": batch.num_tokens})
        assert len(workers) == 1


def test_a_small_weight_holds_when_it_is_set_at_every_step_and_the_state_stays_small(weighted):
    loader = PackedLoader(config_of(weighted(web=1, code=1, math=1), loader={"batch_size": 1}))
    batches, sizes = [], []
    for step in range(100):
        loader.set_weights({"web": 0.9 + step / 1e6, "math": 0.1})
        batches += take(loader, 1)
        sizes.append(len(json.dumps(loader.state_dict())))
    assert shares(batches) == pytest.approx([0.9, 0, 0.1], abs=0.02) and max(sizes) < sizes[0] + 3000
    firsts = [first for batch in batches for _, first, _ in pieces_of(batch)]
    assert len(set(firsts)) == len(firsts)


def test_weights_take_the_place_of_passes_and_the_epoch_keeps_its_tokens(corpus):
    folders, lengths = corpus
    loader = PackedLoader(config_of(folders | {"code": (folders["code"], {"max_passes": 1})}))
    before = take(loader, 10)
    loader.set_weights({"code": 9, "math": 1})
    after = list(loader)
    total = sum(sum(each.values()) for each in lengths.values())
    assert 0 <= sum(batch.num_tokens for batch in before + after) - total < 64
    assert shares(after)[0] == 0 and loader.stats.consumed["code"].passes == 1
    with pytest.raises(ConfigError, match="code had max_passes already"):
        loader.set_weights({"code": 1})
    assert shares(take(loader, 2)) == [0, 0, 1]
    loader.set_weights(None)
    assert shares(take(loader, 5))[0] > 0.5


def test_weights_hold_until_a_phase_has_its_own(weighted):
    phases = [{"tokens": 500}, {"tokens": 500}, {"tokens": 500, "weights": {"code": 1}}, {"tokens": 500}]
    config = config_of(weighted(web=1, code=0, math=0), loader={"batch_size": 1}, phases=phases)
    loader = PackedLoader(config)
    loader.set_weights({"math": 1})
    sources = [int(batch.source_ids[0]) for batch in loader]
    assert [source for source, _ in itertools.groupby(sources)] == [2, 1, 0] and sources.index(1) > 15
    loader = PackedLoader(config)
    loader.set_weights({"math": 1})
    loader.skip(sources.index(1))  # the phase has ended, and the next has given nothing
    loader.set_weights({"web": 1})
    assert {int(batch.source_ids[0]) for batch in restored(config, saved(loader))} == {0}


def test_an_edited_mix_takes_over_and_other_changes_keep_the_weights(weighted, caplog):
    loader = PackedLoader(config_of(weighted(web=1, code=1, math=1)))
    take(loader, 2)
    loader.set_weights({"math": 1})
    wider = restored(config_of(weighted(math=1, web=1, code=1), 128), saved(loader), allow_changes=True)
    assert shares(take(wider, 2)) == [1, 0, 0] and "set_weights" not in caplog.text
    edited = restored(config_of(weighted(web=1, code=0, math=0)), saved(loader), allow_changes=True)
    assert shares(take(edited, 2)) == [1, 0, 0] and "those from set_weights" in caplog.text


def test_weights_from_the_start_outlast_a_trainers_options(weighted):
    loader = PackedLoader(config_of(weighted(web=1, code=1, math=1)))
    loader.set_weights({"code": 1})
    loader.set_options(batch_size=2)
    take(loader, 2)
    loader.rewind()
    assert shares(take(loader, 2)) == [0, 1, 0]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"wep": 1}, "'wep', which is no source. Did you mean"),
        ({"web": -1}, "finite number, 0 or more"),
        ({"web": float("nan")}, "finite number"),
        ({"web": "1"}, "finite number"),
        ({"web": torch.ones(2)}, "finite number"),
        ({}, "no weight above 0"),
        ([1, 2], "Pass a dict"),
        ({"long": 1}, "1 of 1 samples are"),
    ],
)
def test_wrong_weights_are_refused_and_the_loop_goes_on(weighted, tmp_path, weights, message):
    write_source(tmp_path, [100])
    config = config_of(weighted(web=1) | {"long": (tmp_path, {"weight": 0})}, packing={"overlong": "error"})
    loader = PackedLoader(config)
    loop = iter(loader)
    next(loop)
    with pytest.raises(ConfigError, match=message):
        loader.set_weights(weights)
    assert snapshot(next(loop)) == snapshot(take(PackedLoader(config), 2)[1])
