import itertools

import pytest

from streampack import PackedLoader, load_config
from streampack.errors import ConfigError
from streampack.report.step import describe_step
from streampack.report.subject import open_subject
from tests.support import endlessly, make_config, pack_keys, random_lengths, write_lengths


@pytest.mark.parametrize(
    "setting",
    ["loader.tail=pad", "loader.tail=drop", "loader.endless=true", "loader.balance=kk", "data.lanes=4"],
)
@pytest.mark.parametrize("epoch", [None, 2])
def test_a_step_names_what_each_rank_receives(tmp_path, setting, epoch):
    write_lengths(tmp_path, random_lengths(47, 80))
    overrides = ["loader.batch_size=3", "packing.overlong=split", setting]
    target = open_subject(str(tmp_path), overrides, 64, world_size=2)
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
    target = open_subject(str(tmp_path), width=64)
    step = describe_step(target, 12, None)[0]
    assert (step.epoch, step.first_pack) == (2, 2)
    with pytest.raises(ConfigError, match="epoch 1 has 5 steps"):
        describe_step(target, 5, 1)
    with pytest.raises(ConfigError, match="over 1,000 epochs on"):
        describe_step(target, 10**30, None)
    with pytest.raises(ConfigError, match="give --width"):
        describe_step(open_subject(str(tmp_path)), 0, None)
