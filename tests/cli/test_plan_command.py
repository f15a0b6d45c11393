"""`streampack plan` under plan 2."""

import pytest

from streampack import PackedLoader
from streampack.plan import stream
from streampack.plan.planner import Planner
from tests.plan.support import config_of, write_source
from tests.report.support import run_on
from tests.support import random_lengths


@pytest.fixture
def sources(tmp_path):
    write_source(tmp_path / "data", random_lengths(100), per_shard=100)
    return lambda **keys: {
        name: (tmp_path / "data", {"weight": n, **keys}) for name, n in (("a", 3), ("b", 1))
    }


def test_it_stores_tables_that_a_loader_uses(sources, tmp_path, capsys, monkeypatch):
    config = config_of(sources(), loader={"batch_size": 2}) | {
        "storage": {"plan_dir": str(tmp_path / "plans")}
    }
    loader = PackedLoader(config, rank=0, world_size=3)
    steps = [loader.count_steps(epoch) for epoch in (1, 2)]
    arguments = ["--first-epoch", 1, "--epochs", 2, "--world-size", 3]
    lines = run_on(config, tmp_path, capsys, *arguments, command="plan").splitlines()
    assert all(f" {count} steps. Table: " in line for count, line in zip(steps, lines, strict=False))
    assert sorted(map(str, tmp_path.glob("plans/*"))) == [line.split("Table: ")[1] for line in lines[:2]]
    loader.set_epoch(3)
    for line, (name, own) in zip(lines[3:], loader.stats.consumed.items(), strict=True):
        assert line.startswith(f"{name}: {own.tokens:,} tokens (") and line.endswith(
            f"{own.passes:.2f} passes."
        )
    assert "has no end" in lines[2]
    monkeypatch.setattr(stream, "_WORTH_A_TABLE", 0)
    monkeypatch.setattr(Planner, "advance", None)
    assert PackedLoader(config, rank=0, world_size=3).count_steps(2) == steps[1]


@pytest.mark.parametrize(("keys", "data"), [({"max_passes": 2}, {}), ({}, {"phases": [{"tokens": 5000}]})])
def test_it_counts_the_steps_of_a_run_that_has_an_end(sources, tmp_path, capsys, keys, data):
    config = config_of(sources(**keys), **data)
    output = run_on(config, tmp_path, capsys, "--epochs", 4, command="plan")
    assert f"The run: {PackedLoader(config).count_run_steps()} steps" in output
    assert output.count("Table: ") == 4 and ("(50.0%), 2.00 passes" in output) == bool(keys)
