import numpy as np
import pytest

from streampack import PackedLoader, ShardWriter
from streampack.report import dataset as dataset_module
from streampack.report.dataset import describe_dataset
from streampack.report.target import open_target
from tests.report.support import run_on
from tests.support import make_config, make_samples, random_lengths, write_dataset, write_lengths


def describe(folder, width=None, *overrides):
    return describe_dataset(open_target(str(folder), overrides, width))


@pytest.mark.parametrize("width", [None, 77])
def test_totals_and_lengths_are_those_that_a_loader_delivers(tmp_path, width):
    write_lengths(tmp_path, random_lengths(203, 300), per_shard=40)
    batches = list(PackedLoader(make_config(tmp_path, 300, packing={"packing_buffer_size": None})))
    lengths = np.array([batch.num_tokens for batch in batches])
    losses = np.array([int((batch.labels != -100).sum()) for batch in batches])
    dataset = describe(tmp_path, width)
    assert (dataset.shards, dataset.samples) == (6, 203)
    assert (dataset.tokens, dataset.loss_tokens) == (lengths.sum(), losses.sum())
    assert dataset.bytes == sum(path.stat().st_size for path in tmp_path.glob("*.tar"))
    spread = dataset.lengths
    expected = np.percentile(lengths, [50, 90, 99, 100], method="inverted_cdf").tolist()
    assert [spread.median, spread.p90, spread.p99, spread.longest] == expected
    assert spread.without_loss == (losses == 0).sum() > 0 and not spread.estimated
    assert sum(bar.samples for bar in spread.histogram) == 203
    for bar in spread.histogram:
        assert bar.samples == ((bar.shortest <= lengths) & (lengths <= bar.longest)).sum()
        assert not bar.shortest <= (width or 0) < bar.longest


@pytest.mark.parametrize("policy", ["truncate", "split", "drop"])
def test_overlong_counts_are_the_loaders(tmp_path, policy):
    write_lengths(tmp_path, lengths := random_lengths(80, 200))
    loader = PackedLoader(make_config(tmp_path, 40, packing={"overlong": policy}))
    delivered = sum(batch.num_tokens for batch in loader)
    counts = describe(tmp_path, 40, f"packing.overlong={policy}").overlong
    assert counts == loader.stats.overlong and counts.samples == sum(length > 40 for length in lengths)
    assert counts.lost_tokens == sum(lengths) - delivered


def test_samples_that_energon_excludes_are_not_counted(tmp_path):
    write_lengths(tmp_path, [5, 90, 7])
    (tmp_path / ".nv-meta").mkdir()
    (tmp_path / ".nv-meta/split.yaml").write_text(
        "split_parts: {train: [shard-000000.tar]}\nexclude: [shard-000000.tar/s1]"
    )
    dataset = describe(tmp_path, 64)
    assert (dataset.samples, dataset.tokens, dataset.lengths.longest, dataset.overlong.samples) == (
        2,
        12,
        7,
        0,
    )


def test_an_estimate_weighs_shards_by_size_and_misses_no_rare_overlong_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_module, "MAX_EXACT_SHARDS", 16)
    monkeypatch.setattr(dataset_module, "SAMPLED_SHARDS", 16)
    shards = [[10] * 60] * 10 + [[50] * 4] * 50 + [[500]]
    write_dataset(tmp_path, [make_samples(lengths, f"{at}-") for at, lengths in enumerate(shards)])
    dataset = describe(tmp_path, 64)
    assert dataset.lengths.estimated and dataset.lengths.indexes_read <= 17
    assert (dataset.samples, dataset.tokens, dataset.overlong.samples) == (801, 16_500, 1)
    assert [bar.samples for bar in dataset.lengths.histogram if bar.samples] == [600, 200, 1]


def test_a_group_that_fits_by_sharing_its_prefix_is_not_drawn_as_too_long(tmp_path, capsys):
    with ShardWriter(tmp_path / "pair") as writer:
        writer.write({"sequences": [{"input_ids": [*range(40), last]} for last in (1, 2)]})
    for shares, marks in ((True, 0), (False, 1)):
        config = make_config(tmp_path / "pair", 64, packing={"share_prefix": shares})
        assert run_on(config, tmp_path, capsys).count("# over-long") == marks
