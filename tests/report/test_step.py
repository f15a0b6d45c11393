import itertools
from collections import Counter

import pytest

from streampack import PackedLoader, load_config
from streampack.errors import ConfigError
from streampack.report.step import describe_step
from streampack.report.target import open_target
from tests.plan.support import config_of, pieces_of
from tests.report.support import PHASES, report_of
from tests.support import endlessly, make_config, pack_keys, random_lengths, write_lengths


@pytest.mark.parametrize(
    "setting",
    ["loader.tail=pad", "loader.tail=drop", "loader.endless=true", "loader.balance=kk", "data.lanes=4"],
)
@pytest.mark.parametrize("epoch", [None, 2])
def test_a_step_names_what_each_rank_receives(tmp_path, setting, epoch):
    write_lengths(tmp_path, random_lengths(47, 80))
    overrides = ["loader.batch_size=3", "packing.overlong=split", setting]
    target = open_target(str(tmp_path), overrides, 64, world_size=2)
    loaders = [
        PackedLoader(load_config(make_config(tmp_path), overrides), rank=r, world_size=2) for r in (0, 1)
    ]
    for loader in loaders:
        loader.set_epoch(epoch or 0)
    count = 20 if epoch is None else loaders[0].count_steps(epoch)
    for number, batches in enumerate(itertools.islice(zip(*map(endlessly, loaders), strict=True), count)):
        records = describe_step(target, number, epoch)[0].records
        assert [(record.rank, record.pack, record.key) for record in records] == [
            (rank, pack, key)
            for rank, batch in enumerate(batches)
            for pack, keys in enumerate(pack_keys(batch))
            for key in keys
        ]
        assert sum(record.tokens for record in records) == sum(batch.num_tokens for batch in batches)
        assert sum(record.loss_tokens for record in records) == batches[0].global_loss_tokens
    assert loaders[0].epoch >= 3


def test_a_step_that_does_not_exist_is_refused(tmp_path):
    write_lengths(tmp_path, [64] * 5)
    target = open_target(str(tmp_path), width=64)
    step = describe_step(target, 12, None)[0]
    assert (step.epoch, step.first_pack) == (2, 2)
    with pytest.raises(ConfigError, match="epoch 1 has 5 steps"):
        describe_step(target, 5, 1)
    with pytest.raises(ConfigError, match="over 1,000 epochs on"):
        describe_step(target, 10**30, None)
    with pytest.raises(ConfigError, match="give --width"):
        describe_step(open_target(str(tmp_path)), 0, None)


def test_a_steps_names_and_mix_and_their_summary_are_the_batches(corpus):
    sources = [
        {"path": str(corpus[0][name]), "weight": weight} for name, weight in {"web": 3, "math": 1}.items()
    ]
    sections = {"packing": {"overlong": "split"}, "loader": {"batch_size": 30, "tail": "drop"}}
    config = make_config(sources, 32, **sections)
    loader, target, shares, largest = PackedLoader(config), open_target(config), [], []
    for number, batch in enumerate(loader):
        step, by_source, by_sample = describe_step(target, number, None)[0], Counter(), Counter()
        assert [record.id for record in step.records] == batch.sample_ids
        assert [record.source_name for record in step.records] == [
            loader.source_names[at] for at in batch.source_ids
        ]
        for name, (source, _, length) in zip(batch.sample_ids, pieces_of(batch), strict=True):
            by_source[source] += length
            by_sample[name] += length
        assert [source.tokens for source in step.mix.sources] == [by_source[0], by_source[1]]
        assert step.mix.sources[0].weight == pytest.approx(0.75, abs=0.01)
        assert step.mix.shards == len({name.partition("#")[0] for name in by_sample})
        assert by_sample[step.mix.largest_sample] == max(by_sample.values())
        shares.append(by_source[1] / batch.num_tokens)
        largest.append(max(by_sample.values()) / batch.num_tokens)
    mix = report_of(config).mix
    assert (mix.steps, mix.largest_share) == (len(shares), max(largest))
    assert (mix.sources[1].lowest, mix.sources[1].highest) == (min(shares), max(shares))


def test_a_steps_weights_follow_the_phases(weighted):
    target = open_target(config_of(weighted(web=1, code=1, math=0), loader={"batch_size": 40}, phases=PHASES))
    first, across = (describe_step(target, number, None)[0].mix.sources for number in (0, 1))
    assert [source.weight for source in first] == [1, 0, 0] and all(source.weight > 0.1 for source in across)
    assert [source.share for source in across] == pytest.approx(
        [source.weight for source in across], abs=0.04
    )
