"""A run's steps, phases and sources, as planned and as estimated."""

import itertools

import pytest

from streampack import PackedLoader
from streampack.report import sampling
from streampack.report.run import describe_run
from streampack.report.target import open_target
from tests.plan.support import config_of
from tests.report.support import PHASES, run_on
from tests.support import endlessly

RUNS = {
    "phases": (
        {"web": {"weight": 2}, "code": {"weight": 1}, "math": {"weight": 1, "max_passes": 1.5}},
        {"phases": PHASES},
    ),
    "passes in a late phase": (
        {"web": {"weight": 1}, "code": {"weight": 0}, "math": {"passes": 2}},
        {"phases": [PHASES[0], {"tokens": 9000}]},
    ),
    "caps": ({"code": {"weight": 1, "max_passes": 6}, "math": {"weight": 1, "max_passes": 3}}, {}),
    "no end": ({"code": {"weight": 1}, "math": {"passes": 0.5, "max_passes": 2}}, {}),
    "many epochs": (
        {"code": {"passes": 0.2}, "math": {"passes": 0.5, "max_passes": 20}, "web": {"weight": 1}},
        {"phases": [{"tokens": 150_000}], "epoch_tokens": 3000},
    ),
}


def config_for(corpus, name, **loader):
    sources, data = RUNS[name]
    return config_of(
        {source: (corpus[0][source], keys) for source, keys in sources.items()}, loader=loader, **data
    )


def run_of(config):
    target = open_target(config)
    return describe_run(
        target.stream, target.layout, sampling.SegmentSampler(target.stream.planner), target.start
    )


@pytest.mark.parametrize("mode", [{}, {"tail": "drop"}, {"endless": True}])
@pytest.mark.parametrize("name", ["phases", "caps"])
def test_a_short_runs_steps_and_sources_are_the_loaders(corpus, name, mode):
    loader = PackedLoader(config := config_for(corpus, name, **mode))
    run, last_steps, wide = run_of(config), {}, []
    assert run.steps == loader.count_run_steps() == sum(phase.steps for phase in run.phases)
    for step, batch in enumerate(itertools.islice(endlessly(loader), run.steps)):
        last_steps |= dict.fromkeys(batch.source_ids.tolist(), step)
        wide += [step] * (batch.input_ids.shape[1] == 128)
    assert run.has_an_end and not run.estimated
    assert [phase.first_step for phase in run.phases if phase.width == 128] == wide[:1]
    for number, source in enumerate(run.sources):
        consumed = loader.stats.consumed[source.name]  # with the rest of the last step
        assert source.tokens == pytest.approx(consumed.tokens, abs=3 * 64)
        if source.max_passes and "tail" not in mode:
            assert (source.last_step, source.passes) == (last_steps[number], consumed.passes)
        assert (source.last_step is None) == (source.max_passes is None)


@pytest.mark.parametrize("name", RUNS)
def test_a_forecast_is_near_the_run_that_is_planned(corpus, monkeypatch, name):
    exact = run_of(config := config_for(corpus, name))
    monkeypatch.setattr(sampling, "MAX_EXACT_PIECES", 0)
    estimate = run_of(config)
    assert estimate.estimated and not exact.estimated
    assert (estimate.has_an_end, estimate.epochs) == (exact.has_an_end, pytest.approx(exact.epochs, rel=0.03))
    assert estimate.steps == pytest.approx(exact.steps, rel=0.05, abs=1)
    for predicted, real in zip(estimate.phases, exact.phases, strict=True):
        assert predicted.first_step == pytest.approx(real.first_step, abs=1)
    for predicted, real in zip(estimate.sources, exact.sources, strict=True):
        assert predicted.tokens == pytest.approx(real.tokens, rel=0.03, abs=128)
        assert predicted.last_step == (real.last_step and pytest.approx(real.last_step, rel=0.05, abs=1))


def test_a_run_of_a_billion_epochs_is_forecast_and_says_so(weighted, tmp_path, capsys):
    sources = weighted(web=3, code=1)
    sources["code"][1]["max_passes"] = 10**8
    config = config_of(sources, epoch_tokens=10_000, phases=[{"tokens": 10**13}])
    output, run = run_on(config, tmp_path, capsys, "--epoch", 10**6), run_of(config)
    assert f"steps        about {run.steps:,}, in 1,000,000,000 epochs" in output
    assert (run.tokens, run.sources[1].passes) == (10**13, 10**8) and "reached in about step" in output
    assert len(run.stretches) < 200


def test_the_phases_are_listed_and_an_epoch_after_the_end_is_empty(corpus, tmp_path, capsys):
    output = " ".join(run_on(config := config_for(corpus, "phases"), tmp_path, capsys).split())
    phase = run_of(config).phases[1]
    assert f"1 6,000 128 {phase.first_step} {phase.steps} code 75.0%, math 25.0%" in output
    assert "data.phases.1.max_input_seq_length=" in output
    output = run_on(
        config_for(corpus, "caps"), tmp_path, capsys, "--epoch", 99, "--html", tmp_path / "a.html"
    )
    assert "packs        0" in output
