"""The mix of a step."""

from collections import Counter

import pytest

from streampack import PackedLoader
from streampack.report.step import describe_step
from streampack.report.subject import open_subject
from tests.plan.support import config_of, pieces_of
from tests.report.support import PHASES, report_of
from tests.support import make_config


def test_a_steps_names_and_mix_and_their_summary_are_the_batches(corpus):
    sources = [{"path": str(corpus[0][name]), "weight": own} for name, own in {"web": 3, "math": 1}.items()]
    sections = {"packing": {"overlong": "split"}, "loader": {"batch_size": 30, "tail": "drop"}}
    config = make_config(sources, 32, **sections)
    loader, target, shares, largest = PackedLoader(config), open_subject(config), [], []
    for number, batch in enumerate(loader):
        step, by_source, by_sample = describe_step(target, number, None)[0], Counter(), Counter()
        assert [record.id for record in step.records] == batch.sample_ids
        assert [own.source_name for own in step.records] == [
            loader.source_names[at] for at in batch.source_ids
        ]
        for name, (source, _, length) in zip(batch.sample_ids, pieces_of(batch), strict=True):
            by_source[source] += length
            by_sample[name] += length
        assert [own.tokens for own in step.mix.sources] == [by_source[0], by_source[1]]
        assert step.mix.sources[0].weight == pytest.approx(0.75, abs=0.01)
        assert step.mix.shards == len({name.partition("#")[0] for name in by_sample})
        assert by_sample[step.mix.largest_sample] == max(by_sample.values())
        shares.append(by_source[1] / batch.num_tokens)
        largest.append(max(by_sample.values()) / batch.num_tokens)
    mix = report_of(config).mix
    assert (mix.steps, mix.largest_share) == (len(shares), max(largest))
    assert (mix.sources[1].lowest, mix.sources[1].highest) == (min(shares), max(shares))


def test_a_steps_weights_follow_the_phases(weighted):
    target = open_subject(
        config_of(weighted(web=1, code=1, math=0), loader={"batch_size": 40}, phases=PHASES)
    )
    first, across = (describe_step(target, number, None)[0].mix.sources for number in (0, 1))
    assert [own.weight for own in first] == [1, 0, 0] and all(own.weight > 0.1 for own in across)
    assert [own.share for own in across] == pytest.approx([own.weight for own in across], abs=0.04)
