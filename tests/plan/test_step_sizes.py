"""Phases with batch sizes of their own."""

import itertools

import pytest

from streampack import PackedDataset, PackedLoader
from streampack.errors import ConfigError
from tests.plan.support import config_of, pieces_of, restored, saved
from tests.report.support import report_of, run_on
from tests.service.workers import remote
from tests.support import endlessly, snapshot

PHASES = [
    {"tokens": 700, "global_batch_size": 2},
    {"tokens": 2500},
    {"tokens": 3000, "global_batch_size": 4, "max_input_seq_length": 128},
    {"tokens": 1500, "global_batch_size": 2, "max_input_seq_length": 128},
]


@pytest.fixture
def sized(weighted):
    def make(loader=(), phases=PHASES, **data):
        section = {"batch_size": None, "global_batch_size": 8, **dict(loader)}
        return config_of(weighted(web=2, code=1), loader=section, phases=phases, **data)

    return make


def contents(ranks, steps):
    together = itertools.islice(zip(*map(endlessly, ranks), strict=True), steps)
    return [sorted(itertools.chain(*map(pieces_of, batches))) for batches in together]


def test_each_phase_has_its_size_and_no_step_mixes_widths(sized):
    loader = PackedLoader(sized())
    steps, batches = (len(loader), loader.count_run_steps()), list(loader)
    shapes = [shape for shape, _ in itertools.groupby(batch.input_ids.shape for batch in batches)]
    assert shapes == [(2, 64), (8, 64), (4, 128), (2, 128)] and steps == (len(batches),) * 2
    assert min(batch.num_tokens / batch.input_ids.numel() for batch in batches[:-1]) > 0.9
    dataset = PackedDataset(sized())
    assert len(dataset) == len(batches) and list(map(snapshot, dataset)) == list(map(snapshot, batches))


@pytest.mark.parametrize("options", [{}, {"tail": "drop"}, {"endless": True}])
@pytest.mark.parametrize("epoch_tokens", [None, 1100])
def test_counts_skips_and_resumes_on_other_ranks_follow_the_sizes(sized, options, epoch_tokens):
    config = sized(options, epoch_tokens=epoch_tokens)
    loader, whole, states, epochs = PackedLoader(config), [], [], []
    total = loader.count_run_steps()
    for _ in range(total + 2):
        states.append(saved(loader))
        whole += contents([loader], 1)
    assert report_of(config).run.steps == total
    for step in range(1, total, 5):
        ranks = [restored(config, states[step], rank=rank, world_size=2) for rank in range(2)]
        assert (ranks[0].count_run_steps(), ranks[0].count_run_steps(left=True)) == (total, total - step)
        assert contents(ranks, 5)[: total - step] == whole[step : min(step + 5, total)]
        (skipper := PackedLoader(config)).skip(step)
        assert contents([skipper], 1) == [whole[step]]
    if not options.get("endless"):
        loader = PackedLoader(config)
        epochs = [(len(loader), len(list(loader))) for _ in range(8 if epoch_tokens else 1)]
        assert all(counted == real for counted, real in epochs)
        assert epoch_tokens or epochs[0][0] == total


def test_a_resume_under_another_batch_size_still_fills_the_step_at_a_change_of_width(sized):
    (loader := PackedLoader(sized())).skip(7)
    batches = list(restored(sized({"global_batch_size": 7}), saved(loader)))
    assert batches[0].input_ids.shape == (7, 64)
    assert min(batch.num_tokens / batch.input_ids.numel() for batch in batches[:-1]) > 0.9


@pytest.mark.slow
def test_workers_and_data_workers_give_the_same(sized, start):
    def trace(config):
        with PackedLoader(config, rank=1, world_size=2) as loader:
            counts = len(loader), loader.count_run_steps()
            loader.skip(1)
            return counts, [(snapshot(batch), saved(loader)) for batch in loader]

    served = remote(sized(), start(sized({"global_batch_size": 3})).ready())
    assert trace(sized()) == trace(sized({"num_workers": 2})) == trace(served)


def test_the_forecast_has_each_phases_steps(sized, tmp_path, capsys):
    shapes = [batch.input_ids.shape for batch in PackedLoader(sized())]
    report = report_of(sized(), world_size=2)
    assert [(phase.global_batch_size, phase.steps) for phase in report.run.phases] == [
        (shape[0], pytest.approx(len(list(steps)), abs=1)) for shape, steps in itertools.groupby(shapes)
    ]
    assert report.epoch.steps == report.run.steps == len(shapes)
    assert "of 1 to 4 packs on each of 2 ranks" in run_on(sized(), tmp_path, capsys, "--world-size", 2)
    assert f"packs, {len(shapes)} steps" in run_on(sized(), tmp_path, capsys, command="plan")


def test_sizes_that_cannot_be_are_refused(sized):
    with pytest.raises(ConfigError, match=r"phases.0.global_batch_size \(2\) must be a multiple"):
        PackedLoader(sized(), rank=0, world_size=4)
    with pytest.raises(ConfigError, match="a batch size that differs"):
        PackedLoader(sized(phases=PHASES[:2]) | {"mb_spec": {"static": True}})
