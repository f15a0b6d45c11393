import functools

import numpy as np
import pytest
import torch
import webdataset

from streampack import PackedLoader, pack_stream
from streampack.errors import ConfigError, InputError
from streampack.plan.overlong import OverlongCounts
from tests.support import assert_delivers, make_config, make_samples, random_lengths, run_epoch, write_lengths


@pytest.mark.parametrize("algorithm", ["tight", "balanced_greedy_knapsack"])
def test_a_stream_packs_as_the_loader_does(tmp_path, algorithm):
    samples = write_lengths(tmp_path, random_lengths(200, 90), 200)
    packing = {
        "algorithm": algorithm,
        "packing_buffer_size": 9,
        "overlong": "split",
        "make_sequence_length_divisible_by": 4,
    }
    config = make_config(tmp_path, data={"shuffle": False}, packing=packing, mb_spec={"n_mbs": 2})
    loader, stream = PackedLoader(config), pack_stream(samples.values(), config)
    assert run_epoch(stream) == run_epoch(loader)
    assert stream.overlong == loader.stats.overlong != OverlongCounts()


@pytest.mark.parametrize("workers", [0, 2])
def test_it_is_a_webdataset_stage_after_a_pipe_and_a_change_of_length(tmp_path, workers):
    samples = write_lengths(tmp_path, random_lengths(40))

    def double(sample):
        return sample | {
            name: np.tile(sample[name], 2) for name in sample if name.startswith(("input", "loss"))
        }

    pipeline = webdataset.WebDataset(f"pipe:cat {tmp_path}/shard-00000{{0..3}}.tar", shardshuffle=False)
    pipeline = (
        pipeline.decode()
        .map(double)
        .compose(functools.partial(pack_stream, max_input_seq_length=64, batch_size=3))
    )
    batches = torch.utils.data.DataLoader(pipeline, batch_size=None, num_workers=workers)
    assert_delivers(batches, {key: double(sample) for key, sample in samples.items()})


def test_undecoded_samples_are_read_too(tmp_path):
    samples = write_lengths(tmp_path, random_lengths(10))
    assert_delivers(
        pack_stream(webdataset.WebDataset(str(tmp_path / "shard-000000.tar"), shardshuffle=False), 64),
        samples,
    )


def test_no_more_samples_are_drawn_than_the_buffer_holds():
    drawn, delivered = [], 0
    source = (drawn.append(sample) or sample for sample in make_samples(random_lengths(200)))
    for batch in pack_stream(source, 64, packing_buffer_size=5):
        assert len(drawn) - delivered <= 5
        delivered += len(batch.keys)
    assert delivered == 200


def test_fields_travel_and_a_reused_array_does_no_harm():
    def source():
        ids = np.empty(2, np.int32)
        for number in range(3):
            ids[:] = number
            yield {"input_ids": ids, "labels": [-100, number], "value": [0.5, number], "name": f"n{number}"}

    (batch,) = pack_stream(source(), 6, algorithm="concatenative")
    assert (batch.labels.tolist(), batch.keys) == ([[-100, 0, -100, 1, -100, 2]], ["0", "1", "2"])
    assert batch.fields["value"].tolist() == [[0.5, 0, 0.5, 1, 0.5, 2]]
    assert list(batch.samples()["name"]) == ["n0", "n1", "n2"]


def test_losses_are_counted_and_mistakes_are_named():
    samples = make_samples([9, 3])
    with pytest.raises(ConfigError, match=r"Sample 's0', of 9 tokens, is longer.*'split'"):
        list(pack_stream(samples, 8))
    with pytest.warns(UserWarning, match="dropped=1.*lost_tokens=9"):
        assert [batch.keys for batch in pack_stream(samples, 8, overlong="drop")] == [["s1"]]
    with pytest.raises(ConfigError, match="Did you mean 'packing_buffer_size'"):
        pack_stream(samples, 8, buffer_size=4)
    with pytest.raises(InputError, match="Sample '0' cannot be packed: it has no input_ids"):
        list(pack_stream([{"text": "a"}], 8))


def test_a_global_batch_size_is_not_passed_over_in_silence():
    config = {"packing": {"max_input_seq_length": 2}, "loader": {"global_batch_size": 4}}
    with pytest.warns(UserWarning, match="Set loader.batch_size"):
        assert len(next(pack_stream([{"input_ids": [1, 2]}] * 4, config)).input_ids) == 1
