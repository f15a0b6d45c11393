"""Data workers follow a changed run, and hold nothing of it."""

import itertools

import pytest

from streampack import PackedLoader
from streampack.errors import ConfigError, StateError
from tests.groups import write_groups
from tests.plan.support import config_of, restored, saved
from tests.service.workers import remote
from tests.stored.record_resume import lay_out, open_ranks, steps_of
from tests.stored.test_resume import CASES, FOLDER, check
from tests.support import endlessly, snapshot


def trace(loader, steps):
    batches = itertools.islice(endlessly(loader), steps)
    return [(snapshot(b), b.sample_ids, b.global_source_loss_tokens.tolist(), saved(loader)) for b in batches]


@pytest.mark.slow
def test_a_changed_run_with_phases_and_groups_is_the_same_from_data_workers(
    corpus, weighted, start, tmp_path
):
    write_groups(tmp_path / "groups", 40)
    phases = [{"tokens": 2500, "weights": {"web": 1}}, {"tokens": 3000, "max_input_seq_length": 128}]
    sources = {
        "web": (corpus[0]["web"], {"weight": 2, "where": "score > 1", "max_passes": 2}),
        "groups": (tmp_path / "groups", {"weight": 1, "max_passes": 6}),
    }
    config = config_of(sources, phases=phases, holdout=0.1, exclude="web/shard-000002.tar", lanes=2)
    workers = [start(config), start(config)]
    trace(old := PackedLoader(config_of(weighted(code=1, web=1), 32)), 9)
    bare = remote(config, *(worker.ready() for worker in workers))
    del bare["data"]["holdout"], bare["data"]["exclude"]
    with PackedLoader(config) as local, PackedLoader(bare) as served:
        assert served.source_names == ["web", "groups"] and trace(served, 3) == trace(local, 3)
        with pytest.raises(StateError, match=r"source groups is new.*allow_changes"):
            served.load_state_dict(saved(old))
        for loader in (local, served):
            loader.load_state_dict(saved(old), allow_changes=True)
            loader.skip(2)
        assert (len(served), served.count_run_steps()) == (len(local), local.count_run_steps())
        assert trace(served, 5) == trace(local, 5)
        workers[0].kill()
        assert trace(served, 12) == trace(local, 12) and served.epoch == 1
        assert served.stats.consumed == local.stats.consumed

    endless = {"loader": {"batch_size": 5, "endless": True}, "service": remote(config, workers[1])["service"]}
    with restored(config | endless, saved(local)) as served:  # it names the sources, and runs to their end
        local = restored(config | {"loader": endless["loader"]}, saved(local))
        assert list(map(snapshot, served)) == list(map(snapshot, local)) and saved(served) == saved(local)
        with pytest.raises(StateError, match="no longer begins with"):
            served.load_state_dict(
                saved(PackedLoader(config_of({"web": corpus[0]["code"]}))), allow_changes=True
            )
    with pytest.raises(ConfigError, match=r"data\.phases is .* in the trainer"):
        PackedLoader(remote(config_of(sources, lanes=2), workers[1]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["folders.default", "blend-lanes.default", "large.default", "folders.plan2"])
def test_a_stored_state_resumes_through_a_data_worker_with_its_unread_samples(
    name, start, tmp_path, monkeypatch
):
    """A default case is of the earlier planner. The other lists apart the paths that a worker pools."""
    case = CASES[name]
    monkeypatch.chdir(lay_out(FOLDER / "data", tmp_path / "moved"))
    config = remote(case["config"], start(case["config"]).ready())
    with open_ranks(config, 2, case["state"]) as loaders, restored(case["config"], case["state"]) as local:
        assert (saved(loaders[0]), loaders[0].source_names) == (saved(local), local.source_names)
        assert loaders[0].stats.sources == local.stats.sources
        check(case, steps_of(loaders, case))
