"""Phases, passes and what is selected."""

import itertools
import pickle
from collections import Counter

import pytest
from torch.utils.data import DataLoader

from streampack import PackedDataset, PackedLoader, load_config
from streampack.errors import ConfigError, StateError
from streampack.plan import counts as totals
from streampack.plan import stream
from tests.groups import groups_in, write_groups
from tests.plan.support import SPAN, config_of, pieces_of, restored, saved, without_course, write_source
from tests.support import assert_resumes, endlessly, keys_of, make_config, run_epoch

PHASES = [
    {"tokens": 2000, "weights": {"web": 1}},
    {"tokens": 3000, "weights": {"code": 1, "math": 1}, "max_input_seq_length": 128},
    {"tokens": 1500},
]


def counts_of(batches):
    return Counter(first // SPAN for batch in batches for _, first, _ in pieces_of(batch))


def test_each_phase_has_its_weights_and_width_for_its_tokens(weighted):
    loader = PackedLoader(config_of(weighted(web=1, code=1, math=0), loader={"batch_size": 1}, phases=PHASES))
    steps, tokens, found = len(loader), 0, [set(), set(), set()]
    assert loader.count_run_steps() == steps
    for step, batch in enumerate(loader, 1):
        found[(tokens >= 2000) + (tokens >= 5000)].add((int(batch.source_ids[0]), batch.input_ids.shape[1]))
        tokens += batch.num_tokens
        assert loader.count_run_steps(left=True) == steps - step
    assert found == [{(0, 64)}, {(1, 128), (2, 128)}, {(0, 64), (1, 64)}]
    assert step == steps and 6500 <= tokens < 6564
    assert [source.tokens for source in loader.stats.sources] == [2750, 2250, 1500]
    assert {source for batch in loader for source in batch.source_ids.tolist()} == {0, 1}  # the last goes on


@pytest.mark.parametrize("mode", [{}, {"tail": "drop"}, {"endless": True}])
def test_the_runs_steps_are_known_when_phases_cross_epochs(weighted, mode):
    config = config_of(weighted(web=1, code=1, math=0), loader=mode, phases=PHASES, epoch_tokens=1100)
    loader, steps = PackedLoader(config), 0
    expected = loader.count_run_steps()
    for _ in endlessly(loader):
        steps += 1
        if sum(own.tokens for own in loader.stats.consumed.values()) >= 6500:
            break
    assert steps == expected and loader.epoch >= 5


def test_a_step_that_spans_two_widths_has_the_wider_on_all_ranks_and_in_any_workers(weighted):
    config = config_of(weighted(web=1, code=1, math=0), loader={"batch_size": 3}, phases=PHASES)
    ranks = [PackedLoader(config, rank=rank, world_size=2) for rank in range(2)]
    widths = [{batch.input_ids.shape[1] for batch in step} for step in zip(*ranks, strict=True)]
    assert [own for own, _ in itertools.groupby(widths)] == [{64}, {128}, {64}]
    expected = run_epoch(PackedLoader(config))
    assert run_epoch(DataLoader(PackedDataset(config), batch_size=None, num_workers=2)) == expected
    assert run_epoch(PackedLoader(load_config(config, ["loader.num_workers=1"]))) == expected
    assert_resumes(lambda: PackedLoader(load_config(config, ["loader.batch_size=16"])))


@pytest.mark.slow
def test_truncated_groups_keep_the_cut_of_their_own_phase_in_a_step_with_two_widths(tmp_path):
    write_groups(tmp_path, 60)
    phases = [{"tokens": 200}, {"max_input_seq_length": 64}]

    def groups(size):
        config = config_of({"g": tmp_path}, 20, {"batch_size": size}, {"overlong": "truncate"}, phases=phases)
        return [group for batch in PackedLoader(config) for group in groups_in(batch)]

    assert groups(100) == groups(1) and len(groups(1)) > 50


def test_phases_to_come_may_be_edited_and_those_begun_may_not(weighted):
    def config(*phases):
        return config_of(weighted(web=1, code=1, math=0), phases=phases)

    loader = PackedLoader(config(*PHASES))
    keys_of(itertools.islice(loader, 10))
    longer = PHASES[1] | {"tokens": 4000}
    edited = config(PHASES[0], longer, {"tokens": 900, "weights": {"math": 1}}, {"tokens": 500})
    assert run_epoch(restored(edited, saved(loader))) == run_epoch(PackedLoader(edited))[10:]
    for phases in (
        (PHASES[0] | {"weights": {"code": 1}}, *PHASES[1:]),
        (PHASES[0], PHASES[1] | {"weights": {"code": 1}}),
        (PHASES[0], PHASES[1] | {"tokens": 10}, PHASES[2]),
    ):
        with pytest.raises(StateError, match="allow_changes"):
            restored(config(*phases), saved(loader))
    with pytest.raises(StateError, match=r"saved: the width is 128 in the state and 256 now\. To go on"):
        restored(config(PHASES[0], PHASES[1] | {"max_input_seq_length": 256}, *PHASES[2:]), saved(loader))


def test_passes_say_how_often_an_epoch_reads_each_source(corpus):
    folders, lengths = corpus
    sources = {
        "web": (folders["web"], {"passes": 0.5}),
        "code": folders["code"],
        "math": (folders["math"], {"passes": 3}),
    }
    loader = PackedLoader(config_of(sources))
    first = list(loader)
    assert abs(loader.stats.consumed["web"].passes - 0.5) < 0.01
    assert (
        2 in first[0].source_ids.tolist() + first[1].source_ids.tolist()
        and 2 in first[-2].source_ids.tolist() + first[-3].source_ids.tolist()
    )
    expected = {n: times for name, times in {"web": 1, "code": 2, "math": 6}.items() for n in lengths[name]}
    assert counts_of([*first, *loader]) == expected
    assert [own.passes for own in loader.stats.consumed.values()] == [1, 2, 6]
    assert loader.stats.as_dict()["tokens/math"] == 6 * sum(lengths["math"].values())
    assert pickle.loads(pickle.dumps(loader.stats)).consumed == loader.stats.consumed


def test_sources_with_weights_share_what_those_with_passes_leave(corpus, weighted):
    sources = weighted(web=3, code=1) | {"math": (corpus[0]["math"], {"passes": 2})}
    loader = PackedLoader(config_of(sources, epoch_tokens=10_000))
    keys_of(loader)
    math = 2 * sum(corpus[1]["math"].values())
    for share, own in zip(
        [0.75 * (10_000 - math), 0.25 * (10_000 - math), math], loader.stats.consumed.values(), strict=True
    ):
        assert abs(own.tokens - share) < 128


def test_after_max_passes_the_others_share_a_sources_part(corpus, weighted):
    sources = weighted(web=2, code=1) | {"math": (corpus[0]["math"], {"weight": 9, "max_passes": 2})}
    batches = list(itertools.islice(PackedLoader(config_of(sources, loader={"endless": True})), 80))
    assert {counts_of(batches)[n] for n in corpus[1]["math"]} == {2}
    late = Counter()
    for source, _, length in itertools.chain(*map(pieces_of, batches[20:])):
        late[source] += length
    assert set(late) == {0, 1} and abs(late[0] - 2 * late[1]) < 200


@pytest.mark.parametrize("endless", [False, True])
def test_a_run_ends_once_every_source_has_had_its_max_passes(corpus, endless):
    sources = {name: (corpus[0][name], {"weight": 1, "max_passes": 2}) for name in ("code", "math")}
    loader = PackedLoader(config_of(sources, loader={"endless": endless, "batch_size": 7}))
    steps = loader.count_run_steps()
    batches = [batch for _ in range(5) for batch in loader]
    assert (
        len(batches) == steps and set(counts_of(batches).values()) == {2} and len(counts_of(batches)) == 210
    )
    assert loader.peek() is None and not list(restored(loader.config, saved(loader)))
    with pytest.raises(ConfigError, match="the data ends"):
        loader.skip(1)


def test_a_phase_ends_early_once_its_sources_are_spent(corpus, weighted):
    sources = weighted(web=1) | {"math": (corpus[0]["math"], {"weight": 0, "max_passes": 1})}
    phases = [{"tokens": 10**6, "weights": {"math": 1}}, {"tokens": 1000}]
    loader = PackedLoader(config_of(sources, phases=phases))
    assert loader.count_run_steps() == len(list(loader))
    assert loader.stats.consumed["math"].passes == 1 and 1000 <= loader.stats.consumed["web"].tokens < 1064


def test_validation_reads_each_held_out_sample_once_and_training_never(corpus, weighted):
    settings = {"holdout": 0.2, "phases": PHASES, "epoch_tokens": 50_000}
    held = counts_of(
        loader := PackedLoader(config_of(weighted(web=9, code=1, math=0), split="validation", **settings))
    )
    trained = counts_of(PackedLoader(config_of(weighted(web=1, code=1, math=1), seed=5, **settings)))
    assert set(held.values()) == {1} and 90 < len(held) < 160 and counts_of(loader) == held
    assert sorted([*held, *trained]) == sorted(n for own in corpus[1].values() for n in own)


def test_a_walked_epoch_is_not_walked_again_by_another_loader(weighted, monkeypatch):
    monkeypatch.setattr(stream, "_WORTH_A_TABLE", 0)
    monkeypatch.setattr(totals, "_WORTH_STORING", (1, 1))
    first = PackedLoader(config := config_of(weighted(web=1, code=1), holdout=0.2))
    steps = len(run_epoch(first))
    assert len(PackedLoader(config_of(weighted(web=1, code=1), holdout=0.6))) < 0.6 * steps
    with monkeypatch.context() as patch:
        patch.setattr(stream.Planner, "advance", None)
        patch.setattr(totals.PieceTable, "totals_of", None)
        second = PackedLoader(config)
        assert len(second) == steps
    second.set_epoch(1)
    assert without_course(saved(second)) == without_course(saved(first))
    assert run_epoch(second) == run_epoch(first)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            {"phases": [{"tokens": 5, "weights": {"wbe": 1}}]},
            "names 'wbe', which is no source. Did you mean 'web'",
        ),
        ({"phases": [{}, {"tokens": 5}]}, "data.phases.0 has no tokens"),
        ({"phases": [{"token": 5}]}, "Did you mean 'tokens'"),
        ({"phases": [{"weights": {"web": 0}}]}, "none above 0"),
        ({"plan_version": 1}, "there is only one planner. Remove the key"),
        ({"holdout": 0.1, "split": "test"}, "makes train and validation"),
    ],
)
def test_wrong_settings_are_refused(weighted, data, message):
    with pytest.raises(ConfigError, match=message):
        PackedLoader(config_of(weighted(web=1), **data))


@pytest.mark.parametrize("policy", ["truncate", "drop", "split"])
def test_a_sources_share_counts_the_tokens_that_it_delivers(corpus, policy):
    sources = {"code": (corpus[0]["code"], {"where": "score < 7"})}
    loader = PackedLoader(config_of(sources, 16, packing={"overlong": policy}))
    assert loader.stats.sources[0].tokens == sum(batch.num_tokens for batch in loader)


def test_overlong_samples_are_refused_only_in_the_phases_that_would_read_them(corpus, tmp_path):
    write_source(tmp_path, [100] * 5)
    sources, packing = {"web": corpus[0]["web"], "long": tmp_path}, {"overlong": "error"}
    wide = {"tokens": 500, "max_input_seq_length": 128}
    assert keys_of(PackedLoader(config_of(sources, packing=packing, phases=[PHASES[0], wide])))
    with pytest.raises(ConfigError, match=r"5 of 405 samples.*longer than"):
        PackedLoader(config_of(sources, packing=packing, phases=[wide, {"tokens": 500}]))


def test_a_weighted_source_with_nothing_selected_is_refused(corpus, weighted):
    sources = weighted(web=1) | {"code": (corpus[0]["code"], {"weight": 1, "where": "score > 99"})}
    with pytest.raises(ConfigError, match="Source code has a weight, but no samples"):
        PackedLoader(config_of(sources))
    with pytest.raises(ConfigError, match="The run has no end"):
        PackedLoader(make_config(corpus[0]["web"])).count_run_steps()


def test_a_fraction_of_a_pass_counts_from_where_a_weighted_source_stood(corpus):
    first = PackedLoader(config_of({"web": (corpus[0]["web"], {"weight": 1})}, epoch_tokens=7000))
    list(first)
    later = PackedLoader(config_of({"web": (corpus[0]["web"], {"passes": 0.1})}))
    later.load_state_dict(first.state_dict(), allow_changes=True)
    size = sum(corpus[1]["web"].values())
    assert later.stats.consumed["web"].passes > 0.8
    assert all(abs(sum(batch.num_tokens for batch in later) - size / 10) < 64 for _ in range(4))
