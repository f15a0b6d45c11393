"""What a report says of selections."""

import shutil

import numpy as np
import pytest

from streampack import PackedLoader, show_samples
from streampack.errors import ConfigError
from streampack.report import dataset as dataset_module
from streampack.report.dataset import describe_dataset
from streampack.report.target import open_target
from tests.groups import groups_in, write_groups
from tests.plan.support import SPAN, config_of, pieces_of, write_source
from tests.report.support import report_of, run_on

pytestmark = pytest.mark.filterwarnings("ignore:Samples are shown as token ids")


@pytest.fixture
def narrowed(corpus, tmp_path):
    """Makes a config with all three kinds of selection. The files of its excluded shard are gone."""
    shutil.copytree(corpus[0]["web"], tmp_path / "web")
    for path in tmp_path.glob("web/shard-000002.tar*"):
        path.unlink()
    sources = {"web": (tmp_path / "web", {"where": "score >= 3"}), "code": corpus[0]["code"]}
    exclude = ["web/shard-000002.tar", "code/shard-000000.tar#7"]
    return lambda **data: config_of(sources, 32, holdout=0.2, exclude=exclude, **data)


@pytest.mark.parametrize("split", ["train", "validation"])
def test_totals_and_shown_samples_are_those_that_a_loader_delivers(corpus, narrowed, split):
    loader = PackedLoader(config := narrowed(split=split))
    batches, report = list(loader), report_of(config)
    numbers = {first // SPAN for batch in batches for _, first, _ in pieces_of(batch)}
    for source in report.dataset.sources:
        stored = corpus[1][source.name]
        lengths = [length for number, length in stored.items() if number in numbers]
        assert (source.samples, source.tokens, source.loss_tokens) == (
            len(lengths),
            sum(lengths),
            sum(lengths) - len(lengths),
        )
        assert source.left_out_samples == len(stored) - len(lengths) > 0
        assert source.left_out_tokens == sum(stored.values()) - sum(lengths)
    assert sum(bar.samples for bar in report.dataset.lengths.histogram) == len(numbers)
    assert report.dataset.overlong == loader.stats.overlong and report.dataset.overlong.samples
    assert (report.epoch.steps, report.epoch.tokens) == (len(batches), report.dataset.tokens)
    ids = {name for batch in batches for name in batch.sample_ids}
    for pick in ("first", "random", "longest"):
        assert sorted(sample.id for sample in show_samples(config, 999, pick=pick)) == sorted(ids)


def test_the_page_and_the_text_say_what_is_left_out(narrowed, tmp_path, capsys):
    output = run_on(narrowed(), tmp_path, capsys, "--html", tmp_path / "a.html")
    left_out = report_of(narrowed()).dataset.left_out_samples
    assert f"left out     {left_out} samples" in output and "tokens left out" in output
    assert f"<dt>left out</dt><dd>{left_out} samples" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("n0", "No selected sample has the key 'n0'.*leaves out"),
        ("web/shard-000002.tar#5", "not selected"),
        ("code/shard-000000.tar#7", "not selected"),
        ("code/shard-000000.tar#50", "has 50, numbered from 0"),
    ],
)
def test_a_sample_that_is_not_read_is_not_shown(narrowed, key, message):
    with pytest.raises(ConfigError, match=message):
        show_samples(narrowed(), keys=key)


def test_a_key_finds_all_that_have_it_and_an_id_finds_one(corpus):
    config = config_of({"a": corpus[0]["math"], "b": corpus[0]["math"]})
    matches = [(sample.source_name, sample.id) for sample in show_samples(config, keys="n2053")]
    assert matches == [("a", "a/shard-000001.tar#3"), ("b", "b/shard-000001.tar#3")]
    shown = show_samples(config, keys=[matches[1][1], "n2000"])
    assert [(sample.source_name, sample.key) for sample in shown] == [
        ("b", "n2053"),
        ("a", "n2000"),
        ("b", "n2000"),
    ]


def test_only_selected_samples_are_refused_for_their_length(corpus):
    def notes(where):
        sources = {"math": (corpus[0]["math"], {"where": where})}
        return report_of(config_of(sources, 32, packing={"overlong": "error"}), step=0, overview=False).notes

    assert notes("length <= 32") == [] and "would not start" in notes("length > 3")[0]


def test_only_selected_groups_are_counted(tmp_path):
    write_groups(tmp_path, 20)
    config = config_of({"g": tmp_path}, 96, packing={"overlong": "truncate"}, holdout=0.5)
    groups = [group for batch in PackedLoader(config) for group in groups_in(batch)]
    assert describe_dataset(open_target(config)).groups.groups == len(groups) < 20


def test_a_large_selection_is_judged_by_some_shards_of_each_source(tmp_path, monkeypatch):
    for name, value in {"MAX_EXACT_SHARDS": 8, "SAMPLED_SHARDS": 8, "MIN_SAMPLED_SHARDS": 4}.items():
        monkeypatch.setattr(dataset_module, name, value)
    write_source(tmp_path, np.full(200, 5), per_shard=10)
    sources = {name: (tmp_path, {"where": f"score < {n}"}) for name, n in {"few": 2, "most": 9}.items()}
    dataset = describe_dataset(open_target(config_of(sources | {"all": tmp_path})))
    assert dataset.estimated and dataset.lengths.indexes_read == 16
    assert [(source.samples, source.left_out_tokens) for source in dataset.sources] == [
        (40, 800),
        (180, 100),
        (200, 0),
    ]
