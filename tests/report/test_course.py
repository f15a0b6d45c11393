"""A checkpoint tells what each earlier step held."""

import itertools
import json
import shutil

import pytest
import yaml

from streampack import PackedLoader
from streampack.errors import ConfigError, StateError
from streampack.report.course import walk_course
from streampack.report.step import describe_step, trace_pieces
from streampack.report.target import open_target
from tests.plan.support import config_of, saved, shrink_chunks, without_course, write_source
from tests.report.support import run_on
from tests.support import endlessly, random_lengths


class Run:
    """Real ranks, and each step's sample ids by rank."""

    def __init__(self, folder):
        self.steps, self.ranks, self.file = [], [], folder / "state.json"

    def resume(self, config, world_size=1):
        state, self.config = self.ranks and saved(self.ranks[0]), config
        self.ranks = [PackedLoader(config, rank=rank, world_size=world_size) for rank in range(world_size)]
        return self.call("load_state_dict", state, allow_changes=True) if state else self

    def call(self, name, *arguments, **keywords):
        for rank in self.ranks:
            getattr(rank, name)(*arguments, **keywords)
        return self

    def train(self, steps):
        together = itertools.islice(zip(*map(endlessly, self.ranks), strict=True), steps)
        self.steps += [[batch.sample_ids for batch in batches] for batches in together]
        return self

    def target(self, **options):
        self.file.write_text(json.dumps(saved(self.ranks[-1])))
        return open_target(self.config, state=self.file, **options)


def ids_by_rank(step):
    (batch,) = step.batches
    return [[each.id for each in trace_pieces(batch.target, packs.pieces)] for packs in batch.by_rank]


def listed(target, number):
    records = describe_step(target, number, None)[0].records
    return [[each.id for each in own] for _, own in itertools.groupby(records, lambda each: each.rank)]


@pytest.mark.parametrize("options", [{}, {"tail": "drop"}, {"endless": True, "balance": "kk"}])
def test_every_step_is_found_through_every_kind_of_change(weighted, tmp_path, capsys, options):
    write_source(tmp_path / "new", random_lengths(40), 5000)
    grown = weighted(web=1) | {"new": (tmp_path / "new", {"weight": 2})}
    phases = [{"tokens": 9000}, {"global_batch_size": 6, "max_input_seq_length": 96}]

    def config(sources, width=64, batch_size=2, **data):
        return config_of(sources, width, options | {"batch_size": batch_size}, epoch_tokens=1500, **data)

    run = Run(tmp_path).resume(config(weighted(web=1, code=1)), 2).train(8)
    run.call("skip", 3).train(2).call("set_weights", {"web": 1, "code": 4}).train(3)
    run.resume(run.config, 3).train(3).resume(run.config, 3).train(1)
    run.resume(config(grown, 48, 3, exclude="web/shard-000001.tar")).call("set_weights", {"new": 1}).train(4)
    write_source(tmp_path / "new", random_lengths(40), 6000, append=True)
    run.resume(config(grown, seed=3, phases=phases), 2).train(3)
    run.call("set_epoch", run.ranks[0].epoch + 1).train(12)
    trained, target = len(run.steps), run.target()
    steps = list(itertools.islice(walk_course(target), trained + 4))
    run.train(4)
    assert list(map(ids_by_rank, steps)) == run.steps
    assert [(step.number, step.is_past) for step in steps] == [(n, n < trained) for n in range(trained + 4)]
    for number in range(0, trained + 4, 3):
        assert listed(target, number) == [ids for ids in run.steps[number] if ids]
    output = run_on(run.config, tmp_path, capsys, "--state", run.file, "--step", 11, "--show", 1, "--json")
    report = json.loads(output)
    assert [each["id"] for each in report["step"]["records"]] == [*itertools.chain(*run.steps[11])]
    assert report["samples"][0]["id"] == run.steps[11][0][0] and report["state"]["next_step"] == trained


def test_without_its_log_a_state_gives_what_it_can_and_says_what_it_lacks(weighted, tmp_path):
    storage = {"storage": {"course_dir": str(tmp_path / "log")}}
    first = config_of(weighted(web=1, code=1)) | storage
    run = Run(tmp_path).resume(first, 2).train(3).call("set_weights", {"code": 1}).call("skip", 2).train(3)
    target = run.target()
    shutil.rmtree(tmp_path / "log")
    assert [listed(target, number) for number in range(6)] == run.steps
    target = run.resume(config_of(weighted(web=1, math=1), 32) | storage).train(3).target()
    for file in (tmp_path / "log").glob("*.config.json"):
        file.unlink()
    assert listed(target, 7) == run.steps[7]
    with pytest.raises(StateError, match=r"lacks the config that the run had from step 0 on.*--earlier"):
        listed(target, 1)
    shutil.rmtree(tmp_path / "log")
    (tmp_path / "first.yaml").write_text(yaml.safe_dump(first))
    target = open_target(run.config, state=run.file, earlier=[str(tmp_path / "first.yaml")])
    assert [listed(target, number) for number in range(9)] == run.steps


def test_a_run_that_is_steered_at_every_step_keeps_its_early_course_in_the_log(weighted, tmp_path):
    run = Run(tmp_path).resume(config_of(weighted(web=1, code=1)) | {"storage": {"course_dir": tmp_path}})
    for step in range(50):
        run.call("set_weights", {"web": 1 + step % 7, "code": 3.3}).train(1)
    target = run.target()
    assert list(map(ids_by_rank, walk_course(target, 0, 49))) == run.steps
    for file in tmp_path.glob("*.entries.json"):
        file.write_text(file.read_text().replace("3.3", "3.4"))
    with pytest.raises(StateError, match=r"holds its course from step \d+ on.*entries.json.*course_dir"):
        listed(target, 3)


def test_ranks_are_named_as_the_runs_own_costs_and_passes_dealt_them(weighted, tmp_path):
    config = config_of(weighted(web=1, code=1))
    cost = {"batch_size": 4, "cost": {"token": 1, "attention": 1}}
    run = Run(tmp_path).resume(config | {"loader": cost, "mb_spec": {"max_tokens_per_mb": 64}}, 3).train(3)
    target = run.resume(config, 3).train(2).target()
    assert list(map(ids_by_rank, walk_course(target, 0, 4))) == run.steps
    assert Run(tmp_path).resume(config, 3).train(3).steps != run.steps[:3]


def test_chunks_are_followed_through_sizes_weights_and_another_batch_size(weighted, tmp_path, monkeypatch):
    shrink_chunks(monkeypatch)
    phases = [{"tokens": 900, "global_batch_size": 2}, {"tokens": 3000}, {"max_input_seq_length": 128}]
    config = config_of(weighted(web=1, code=1), phases=phases)
    run = Run(tmp_path).resume(config).train(9).call("set_weights", {"web": 3, "code": 1}).train(2)
    target = run.resume(config, 2).train(9).target()
    assert list(map(ids_by_rank, walk_course(target, 0, 19))) == run.steps
    ids = [each for step in run.steps for rank in step for each in rank]
    assert len(set(ids)) == len(ids) and target.stream.origin.sources[0].pass_order.chunk
    assert target.stream.origin.phase == 2


def test_a_loop_may_number_its_accumulated_steps(weighted, tmp_path):
    loader, steps = PackedLoader(config := config_of(weighted(web=1), epoch_tokens=1700)), [None]
    loader.number_steps(1, accumulate=3)
    for batches in (list(loader) for _ in range(3)):
        assert len(batches) % 3
        windows = [batches[at : at + 3] for at in range(0, len(batches), 3)]
        steps += [[each for batch in window for each in batch.sample_ids] for window in windows]
    (file := tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    target = open_target(config, state=file)
    assert [listed(target, number)[0] for number in range(1, len(steps))] == steps[1:]
    assert loader.next_step == len(steps)
    with pytest.raises(ConfigError, match="no such step"):
        listed(target, 0)


def test_a_state_without_a_course_is_numbered_from_there_and_says_so(weighted, tmp_path, capsys):
    run = Run(tmp_path).resume(config_of(weighted(web=1, code=1))).train(5)
    state, run.steps = without_course(saved(run.ranks[0])), []
    run.call("load_state_dict", state).call("skip", 1).train(2).call("set_weights", {"web": 1}).train(2)
    assert list(map(ids_by_rank, walk_course(run.target(), 0, 3))) == run.steps
    assert "does not know its step" in run_on(run.config, tmp_path, capsys, "--state", run.file, "--step", 1)
