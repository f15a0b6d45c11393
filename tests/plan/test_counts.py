"""What takes a pass over a source's indexes is counted once, and a refusal does not wait for one."""

import pytest

from streampack import load_config
from streampack.errors import ConfigError
from streampack.loader.feed.feed import open_planner
from streampack.plan import counts, policy
from streampack.plan.cutting import Cutter
from tests.formats.tokens.writers import write_megatron
from tests.support import make_config

LENGTHS = {"a": [3, 20] * 1100, "b": [5, 20, 7] * 400}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(counts, "_WORTH_STORING", (1, 1))
    sources = [
        write_megatron(tmp_path / name, [[1] * length for length in lengths]) | {"where": "length < 9"}
        for name, lengths in LENGTHS.items()
    ]
    return load_config(make_config(sources, 16))


def totals_of(planner):
    return [tuple(packer.totals_per_pass) for packer in planner.phases[0].packers]


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_later_start_reads_no_index_of_filtered_sources(config, monkeypatch, processes):
    assert totals_of(open_planner(config, processes=processes)) == [(1100, 3300), (800, 4800)]
    monkeypatch.delattr(Cutter, "_totals_of_shard")
    assert totals_of(open_planner(config)) == [(1100, 3300), (800, 4800)]


def test_a_later_start_does_not_look_again_for_overlong_samples_that_a_filter_leaves(config, monkeypatch):
    open_planner(config)
    monkeypatch.delattr(Cutter, "_load")
    open_planner(config)


def test_large_data_is_refused_by_its_longest_sample_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "_MOST_COUNTED", 2000)
    monkeypatch.delattr(counts.SourceCounts, "_get")
    source = write_megatron(tmp_path, [[1] * (30 if at == 1500 else 20) for at in range(2500)])
    with pytest.raises(ConfigError, match=r"Some samples are longer .* The longest is 'a:1500'.* 30 tokens"):
        open_planner(load_config(make_config([source], 16)))
