"""Even steps: costs, the deal, and the forecast of what is lost."""

import itertools

import numpy as np
import pytest

from streampack import PackedLoader, load_config
from streampack.loader.feed.feed import open_planner
from streampack.loader.feed.schedule import Schedule, micro_batch_spec
from streampack.plan.costs import CostModel
from streampack.plan.dealing import deal, lost_share
from streampack.plan.packs import HOMES
from streampack.plan.progress import Cursor
from streampack.plan.steps import RankLayout
from streampack.plan.stream import PackStream
from streampack.report.report import make_report
from streampack.report.target import open_target
from tests.plan.support import shrink_chunks, write_sparse
from tests.support import keys_of, make_config, pack_keys, write_lengths

COST = {"token": 40, "attention": 1}


def schedule_of(config, ranks):
    config = load_config(config)
    layout = RankLayout.of(config, 0, ranks)
    stream = PackStream(open_planner(config), batch_size=layout.global_batch_size)
    return Schedule(stream, layout, micro_batch_spec(config))


def test_a_cost_counts_tokens_attention_windows_and_a_shared_start_once():
    whole = np.array([0, 2])
    assert CostModel(10).of_runs(whole, np.array([10, 30])).tolist() == [40 + 100]
    assert CostModel(0, 5, 10).of_runs(whole, np.array([10, 30])).tolist() == [40 + (100 + 500) // 5]
    assert CostModel(10).of_runs(whole, np.array([30, 30]), np.array([0, 20])).tolist() == [40 + 90 + 50]
    assert (
        CostModel.of(4.5e10, 786_432, 0, None) == CostModel.of(4.5e-5, 786_432e-15, 0, None) == (57_220, 0, 0)
    )


def test_any_deal_seats_every_pack_once_and_depends_on_its_step_alone():
    rng = np.random.default_rng(0)
    for ranks, size, count in itertools.product((1, 3, 20), (1, 2, 5, 40), (1, 2, 3, 40)):
        passes = np.arange(min(count, size) + 1) * size // min(count, size)
        costs = rng.integers(0, rng.choice([1, 3, 10**12]), (3, ranks * size))
        homes = rng.integers(-1, rng.choice([0, 1, ranks]), costs.shape)
        seats = deal(costs, homes, ranks, passes)
        assert (np.sort(seats.reshape(3, -1)) == np.arange(ranks * size)).all()
        assert np.array_equal(seats[2:], deal(costs[2:], homes[2:], ranks, passes))


@pytest.mark.parametrize("passes", [[0, 2], [0, 1, 2]])
def test_packs_stay_at_home_while_little_is_lost_and_overflow_stays_in_its_node(passes):
    homes = np.repeat(np.arange(16), 2)
    homes[[0, 30]] = 7, 8
    seats = deal(1000 + np.arange(32)[None] % 7, homes[None], 16, np.array(passes))[0]
    away = homes[seats] != np.arange(16)[:, None]
    assert away.sum() == 2
    assert (homes[seats] // 8 == np.arange(16)[:, None] // 8).all()


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    """Web pages, code and books."""
    folder, sources = tmp_path_factory.mktemp("mix"), []
    shapes = [(400_000, 6.3, 1.2, 0.55), (60_000, 7.5, 1.6, 0.25), (4000, 11.2, 0.8, 0.2)]
    for number, (count, mean, deviation, weight) in enumerate(shapes):
        lengths = np.random.default_rng(number).lognormal(mean, deviation, count).clip(8, 10**6)
        write_sparse(folder / str(number), lengths.astype(np.int64))
        sources.append({"path": str(folder / str(number)), "weight": weight})
    return sources


def mix_config(mix, width, packs, cap=True, **loader):
    sections = {"packing": {"overlong": "split"}, "mb_spec": {"max_tokens_per_mb": width if cap else None}}
    return make_config(mix, width, loader={"batch_size": packs, **loader}, **sections)


def lost_by_llama(planned, passes):
    return lost_share(
        CostModel(57_220).of_runs(planned.packs.offsets, planned.packs.pieces["length"])[planned.assigned],
        passes,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("width", "undealt", "most"), [(32_768, 0.18, 0.04), (131_072, 0.45, 0.1)])
def test_long_context_loses_little(mix, width, undealt, most):
    steps = [
        schedule_of(mix_config(mix, width, 8, **loader), 64).plan(Cursor(0, 0), 6)
        for loader in ({"balance": "none"}, {})
    ]
    assert np.array_equal(steps[0].packs.pieces, steps[1].packs.pieces)
    assert lost_by_llama(steps[0], np.arange(9)) > undealt
    assert lost_by_llama(steps[1], np.arange(9)) <= most


@pytest.mark.slow
@pytest.mark.parametrize("cap", [True, False])
def test_three_quarters_of_the_packs_of_a_mix_stay_at_home(mix, cap):
    planned = schedule_of(mix_config(mix, 8192, 2, cap), 16).plan(Cursor(0, 0), 100)
    assert (planned.packs.homes[planned.assigned] * 16 // HOMES == np.arange(16)[:, None]).mean() > 0.75
    assert lost_by_llama(planned, np.arange(3) if cap else np.array([0, 2])) < 0.03


@pytest.mark.slow
def test_the_forecast_is_the_loss_and_its_remedies_hold(mix):
    waiting = make_report(open_target(mix_config(mix, 32_768, 2), world_size=8), thorough=False).waiting
    planned = schedule_of(mix_config(mix, 32_768, 2), 8).plan(Cursor(0, 0), waiting.steps)
    assert waiting.lost == pytest.approx(lost_by_llama(planned, np.arange(3)), abs=0.02)
    remedies = {remedy.change: remedy.lost for remedy in waiting.remedies}
    larger = schedule_of(mix_config(mix, 32_768, 8), 8).plan(Cursor(0, 0), 4)
    assert remedies["loader.batch_size: 8"] == pytest.approx(lost_by_llama(larger, np.arange(9)), abs=0.02)
    assert remedies["packing.max_sample_length: 8192, with overlong: split"] < waiting.lost / 2


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("skewed"), np.random.default_rng(0)
    write_lengths(
        folder, np.where(rng.random(900) < 0.05, 60, rng.integers(2, 12, 900)).tolist(), per_shard=100
    )
    return folder


def loaders(config, ranks):
    return [PackedLoader(config, rank=rank, world_size=ranks) for rank in range(ranks)]


def lost_in_passes(config, ranks):
    def cost(micro):
        return (40 * micro.sequences.length + micro.sequences.length**2).sum()

    *steps, _ = zip(*loaders(config, ranks), strict=True)
    costs = [np.array([list(map(cost, batch.micro_batches())) for batch in step]) for step in steps]
    return 1 - sum(step.sum() for step in costs) / ranks / sum(step.max(0).sum() for step in costs)


@pytest.mark.parametrize("cap", [None, 60, 64, 128])
def test_real_micro_batches_are_even(skewed, cap):
    def lost(balance, algorithm):
        loader = {"batch_size": 8, "cost": COST, "balance": balance}
        mb_spec = {"max_tokens_per_mb": cap, "packing_algorithm": algorithm}
        return lost_in_passes(make_config(skewed, loader=loader, mb_spec=mb_spec), 4)

    assert lost("auto", "auto") < 0.7 * lost("none", "ffd")


@pytest.mark.parametrize("lanes", [1, 2, 8])
def test_the_deal_changes_no_step_and_keeps_lanes_apart(skewed, lanes):
    def packs(balance):
        loader = {"batch_size": 4, "cost": COST, "balance": balance}
        config = make_config(skewed, data={"lanes": lanes}, loader=loader, mb_spec={"n_mbs": 4})
        return [list(map(pack_keys, step)) for step in zip(*loaders(config, 4), strict=True)]

    dealt, plain, peers = packs("auto"), packs("none"), max(4 // lanes, 1)
    assert dealt != plain
    for one, other, first in [
        (*pair, at) for pair in zip(dealt, plain, strict=True) for at in range(0, 4, peers)
    ]:
        together = [sorted(itertools.chain(*step[first : first + peers])) for step in (one, other)]
        assert together[0] == together[1]


@pytest.mark.parametrize("balance", ["auto", "none"])
def test_ranks_with_homes_get_every_sample_once(skewed, monkeypatch, balance):
    shrink_chunks(monkeypatch)
    config = make_config(skewed, loader={"batch_size": 2, "cost": COST, "balance": balance})
    planned = schedule_of(config, 4).plan(Cursor(0, 0), 8)
    assert (planned.packs.homes[planned.assigned] * 4 // HOMES == np.arange(4)[:, None]).mean() > 0.5
    keys = [key for loader in loaders(config, 4) for key in keys_of(loader)]
    assert len(keys) == len(set(keys)) == 900
