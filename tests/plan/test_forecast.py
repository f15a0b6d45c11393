"""The forecast against the planner that it mirrors."""

import itertools
import random
from collections import defaultdict

import numpy as np
import pytest

from streampack import load_config
from streampack.catalog.opening import open_sources
from streampack.plan.forecast import (
    RunInterval,
    exhausted_sources,
    forecast,
    planned_intervals,
    until_run_end,
)
from streampack.plan.planner import Planner
from streampack.plan.stream import PackStream
from tests.plan.support import config_of

WIDTH = 16
EPOCHS = 4


def planner_of(folders, sources, **data):
    sources = {name: (folders[name], keys) for name, keys in sources.items()}
    config = load_config(config_of(sources, WIDTH, **data))
    return Planner(config, open_sources(config))


def random_planner(folders, seed):
    rng, sources, data = random.Random(seed), {}, {"seed": seed}
    for name in rng.sample(sorted(folders), rng.randint(1, 3)):
        if rng.random() < 0.6:
            sources[name] = {"weight": rng.choice([0.5, 1, 2, 7])}
        else:
            sources[name] = {"passes": rng.choice([0.1, 0.5, 1, 2] if name == "math" else [0.1, 0.25])}
        if rng.random() < 0.4:
            sources[name]["max_passes"] = rng.choice([0.3, 1, 1.5, 4])
    if rng.random() < 0.5:
        data["epoch_tokens"] = rng.randint(6000, 9000)
    if rng.random() < 0.6:
        data["phases"] = [{"tokens": rng.randint(3000, 9000)} for _ in range(rng.randint(2, 3))]
        for phase in data["phases"]:
            if rng.random() < 0.5:
                names = rng.sample(sorted(sources), rng.randint(1, len(sources)))
                phase["weights"] = {name: rng.randint(1, 4) for name in names}
            if rng.random() < 0.3:
                phase["max_input_seq_length"] = 2 * WIDTH
        if rng.random() < 0.3:
            del data["phases"][-1]["tokens"]
    return planner_of(folders, sources, lanes=rng.choice([1, 3]), **data)


def advanced(planner, progress):
    """The planner's own account, a few packs at a time."""
    while not planner.is_over(progress):
        planned = planner.advance(progress, 50)
        if len(planned):
            yield RunInterval(progress, planned.after)
        progress = planned.after


def before_epoch(intervals, epoch):
    return list(itertools.takewhile(lambda interval: interval.epoch < epoch, intervals))


def assert_alike(predicted, real, tolerance):
    """Each source gives the same tokens in each epoch and phase."""
    differences = defaultdict(float)
    for sign, intervals in ((1, predicted), (-1, real)):
        for interval in intervals:
            differences[interval.epoch, interval.phase] += sign * interval.tokens
    assert {place: tokens for place, tokens in differences.items() if abs(tokens).max() > tolerance} == {}


@pytest.mark.parametrize("seed", range(30))
def test_a_forecast_is_what_the_planner_takes_but_for_the_sizes_of_packs(corpus, seed):
    planner = random_planner(corpus[0], seed)
    real = before_epoch(advanced(planner, planner.start), EPOCHS)
    pack = max(planner.config.widths)
    assert_alike(before_epoch(forecast(planner, planner.start), EPOCHS), real, 2 * EPOCHS * pack)
    for at in random.Random(seed).choices(range(len(real)), k=3):
        stop = real[at].epoch + 1
        assert_alike(
            before_epoch(forecast(planner, real[at].before), stop), before_epoch(real[at:], stop), 2 * pack
        )


def test_epochs_that_are_forecast_together_add_up_to_the_planners(corpus):
    sources = {"web": {"weight": 1}, "code": {"passes": 0.2}, "math": {"passes": 0.5, "max_passes": 30}}
    planner = planner_of(corpus[0], sources, epoch_tokens=3000, phases=[{"tokens": 300_000}])
    predicted = until_run_end(planner, forecast(planner, planner.start))
    real = until_run_end(planner, planned_intervals(PackStream(planner), planner.start, 1000))
    assert len(predicted) < len(real) / 2 and sum(interval.epochs > 1 for interval in predicted) > 1
    assert predicted[-1].after.cursor.epoch == pytest.approx(real[-1].epoch, abs=1)
    assert sum(part.tokens for part in predicted) == pytest.approx(
        sum(part.tokens for part in real), rel=0.01
    )
    assert (
        exhausted_sources(planner, predicted[-1].after) == exhausted_sources(planner, real[-1].after) == {2}
    )


def test_planned_intervals_end_where_a_source_is_exhausted_and_where_the_run_does(corpus):
    sources = {"code": {"weight": 1, "max_passes": 1}, "math": {"weight": 1, "max_passes": 1}}
    stream = PackStream(planner := planner_of(corpus[0], sources))
    both, rest = planned_intervals(stream, planner.start, 10_000)
    assert planner.has_end and both.packs + rest.packs == stream.count_packs(0)
    assert (both.tokens + rest.tokens).tolist() == [sum(corpus[1][name].values()) for name in sources]
    last_pack = stream.take(0, both.packs - 1, both.packs)
    assert rest.tokens[1] == 0 and np.all(planner.catalog.source_of[last_pack.pieces["shard"]] == 1)


def test_a_forecast_from_the_very_end_of_a_last_pass_ends(corpus):
    stream = PackStream(planner_of(corpus[0], {"math": {"weight": 1, "max_passes": 1}}))
    assert list(forecast(stream.planner, stream.progress_at(stream.end()))) == []
