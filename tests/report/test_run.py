"""A run's epochs, phases and sources, as walked and as forecast."""

import itertools
from collections import Counter

import pytest

from streampack import PackedLoader, load_config
from streampack.plan import source as source_module
from streampack.report import sampling
from streampack.report.run import describe_run
from streampack.report.subject import open_subject
from tests.plan.support import config_of, pieces_of, write_source
from tests.report.support import PHASES, report_of, run_on
from tests.support import endlessly, random_lengths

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
    return config_of({own: (corpus[0][own], keys) for own, keys in sources.items()}, loader=loader, **data)


def run_of(config):
    target = open_subject(config)
    return describe_run(
        target.stream, target.layout, sampling.SegmentSampler(target.stream.plan), target.start
    )


@pytest.mark.parametrize("epoch", [0, 2])
def test_an_epochs_figures_are_what_all_ranks_receive(weighted, epoch):
    packing = {"make_sequence_length_divisible_by": 4}
    config = config_of(weighted(web=1, code=2, math=2), 32, packing=packing, lanes=2)
    found, tokens, ranks = report_of(config, 3, epoch=epoch).epoch, Counter(), []
    for rank in range(3):
        loader = PackedLoader(config, rank=rank, world_size=3)
        loader.set_epoch(epoch)
        for source, _, length in itertools.chain(*map(pieces_of, loader)):
            tokens[loader.source_names[source]] += length
        ranks.append(loader.stats)
    assert not found.estimated and found.steps == ranks[0].batches
    for name in ("samples", "tokens", "loss_tokens", "filler_packs"):
        assert getattr(found, name) == sum(getattr(stats, name) for stats in ranks)
    assert found.fill == found.tokens / (sum(stats.slots for stats in ranks) - 32 * found.filler_packs)
    assert {share.name: share.tokens for share in found.sources} == tokens


def test_alternatives_and_lifted_limits_are_what_loaders_with_those_settings_give(corpus):
    packing = {"algorithm": "concatenative", "max_sequences_per_bin": 4}
    config = config_of(corpus[0], packing=packing, loader={"batch_size": 1})
    found = report_of(config, epoch=1).epoch
    assert {other.buffer_size for other in found.alternatives} == {64, 256, 1024, 4096, "auto"}
    for other in found.alternatives[::3]:
        changes = [f"packing.algorithm={other.algorithm}", f"packing.packing_buffer_size={other.buffer_size}"]
        assert other.steps == PackedLoader(load_config(config, changes)).count_steps(1)
    for limit in found.limits:
        lifted = load_config(config, [f"{key}={value or 'null'}" for key, value in limit.changes.items()])
        assert limit.fill == found.tokens / (PackedLoader(lifted).count_steps(1) * lifted.widths[0])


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
def test_a_forecast_is_near_the_run_that_is_walked(corpus, monkeypatch, name):
    walked = run_of(config := config_for(corpus, name))
    monkeypatch.setattr(sampling, "MAX_EXACT_PIECES", 0)
    told = run_of(config)
    assert told.estimated and not walked.estimated
    assert (told.has_an_end, told.epochs) == (walked.has_an_end, pytest.approx(walked.epochs, rel=0.03))
    assert told.steps == pytest.approx(walked.steps, rel=0.05, abs=1)
    for ours, real in zip(told.phases, walked.phases, strict=True):
        assert ours.first_step == pytest.approx(real.first_step, abs=1)
    for ours, real in zip(told.sources, walked.sources, strict=True):
        assert ours.tokens == pytest.approx(real.tokens, rel=0.03, abs=128)
        assert ours.last_step == (real.last_step and pytest.approx(real.last_step, rel=0.05, abs=1))


def test_a_run_of_a_billion_epochs_is_forecast_and_says_so(weighted, tmp_path, capsys):
    sources = weighted(web=3, code=1)
    sources["code"][1]["max_passes"] = 10**8
    config = config_of(sources, epoch_tokens=10_000, phases=[{"tokens": 10**13}])
    output, run = run_on(config, tmp_path, capsys, "--epoch", 10**6), run_of(config)
    assert f"steps        about {run.steps:,}, in 1,000,000,000 epochs" in output
    assert (run.tokens, run.sources[1].passes) == (10**13, 10**8) and "reached in about step" in output
    assert len(run.stretches) < 200


@pytest.mark.parametrize("lanes", [1, 3])
def test_an_epoch_that_is_estimated_from_some_segments_is_near_the_real_one(corpus, monkeypatch, lanes):
    monkeypatch.setattr(source_module, "_SEGMENT_POSITIONS", (20, 20))
    config = config_of({"web": (corpus[0]["web"], {"passes": 3}), "code": corpus[0]["code"]}, lanes=lanes)
    real = report_of(config).epoch
    monkeypatch.setattr(sampling, "MAX_EXACT_PIECES", 0)
    monkeypatch.setattr(sampling, "MAX_SAMPLED_PIECES", 200)
    report = report_of(config)
    assert report.epoch.estimated and report.epoch.segments_packed < 16 < report.epoch.segments
    assert report.epoch.sources == real.sources and report.mix.are_first
    assert report.epoch.packs == pytest.approx(real.packs, rel=0.05)


def test_the_phases_are_listed_and_an_epoch_after_the_end_is_empty(corpus, tmp_path, capsys):
    output = " ".join(run_on(config := config_for(corpus, "phases"), tmp_path, capsys).split())
    phase = run_of(config).phases[1]
    assert f"1 6,000 128 {phase.first_step} {phase.steps} code 75.0%, math 25.0%" in output
    assert "data.phases.1.max_input_seq_length=" in output
    output = run_on(
        config_for(corpus, "caps"), tmp_path, capsys, "--epoch", 99, "--html", tmp_path / "a.html"
    )
    assert "packs        0" in output


def test_the_cost_of_packing_sources_apart_is_shown_where_it_matters(tmp_path, capsys):
    write_source(tmp_path / "short", [8] * 60)
    write_source(tmp_path / "long", [56] * 60)
    write_source(tmp_path / "mixed", random_lengths(200, 40))
    config = config_of(
        {name: tmp_path / name for name in ("short", "long")}, packing={"max_sequences_per_bin": 2}
    )
    found = report_of(config).epoch
    assert (found.packs, found.together.packs, found.together.fill) == (90, 60, 1.0)
    assert "takes 50.0% more packs" in run_on(config, tmp_path, capsys)
    assert report_of(config_of(dict.fromkeys("ab", tmp_path / "mixed"))).epoch.together is None
