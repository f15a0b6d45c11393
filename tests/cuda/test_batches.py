"""Batches on the device equal those on the host, and are cut there without waiting."""

import itertools

import pytest
import torch
from tensordict import TensorDict

from streampack import MicroBatchSpec, PackedLoader, pack_batch, partition_tensor_dict, restore_order
from streampack.batch.data import all_tensors
from tests.batch.micro.support import every_kind
from tests.batch.tensors.test_partition import LENGTHS, assert_like_lists
from tests.cuda.support import DEVICE, never_waiting
from tests.groups import logprobs_alone, tiny_model, write_groups
from tests.loader.test_pack_batch import FORMS, forward, make_rollouts
from tests.support import assert_resumes, make_config, random_lengths, snapshot, write_lengths


@pytest.fixture
def shards(tmp_path):
    write_lengths(tmp_path / "shards", random_lengths(300), 70)
    return tmp_path / "shards"


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("layout", ["samples", "static", "trees"])
def test_batches_equal_those_on_the_host_and_are_cut_without_waiting(tmp_path, shards, layout, workers):
    sections = {"loader": {"batch_size": 2, "num_workers": workers}, "mb_spec": {"n_mbs": 3}}
    model = None
    if layout == "static":
        sections["mb_spec"] = {"max_tokens_per_mb": 64, "static": True}
    if layout == "trees":
        write_groups(shards := tmp_path / "groups", 40)
        sections["packing"], model = {"share_prefix": True}, tiny_model()
    config = make_config(shards, **sections)
    with PackedLoader(config, DEVICE, model=model) as loader, PackedLoader(config, model=model) as plain:
        for batch, expected in zip(loader, plain, strict=True):
            with never_waiting():
                micros = batch.micro_batches()
                for micro in micros:
                    micro.loss_targets(), micro.model_inputs(labels=False)
            assert {each.device.type for part in micros for each in all_tensors(part)} == {DEVICE}
            assert loader.state_dict() == plain.state_dict()
            assert list(map(snapshot, [batch, *micros])) == list(
                map(snapshot, [expected, *expected.micro_batches()])
            )


def test_a_batch_is_not_overwritten_while_a_slow_step_has_yet_to_read_it(shards):
    config, copies = make_config(shards, loader={"batch_size": 2}), []
    expected = [batch.input_ids for batch in PackedLoader(config)]
    for batch in PackedLoader(config, DEVICE):
        torch.cuda._sleep(20_000_000)  # cycles, in which the host runs many batches ahead
        copies.append(batch.input_ids.clone())
    assert len(copies) > 30 and torch.equal(torch.cat(copies).cpu(), torch.cat(expected))


def test_the_batch_that_is_copied_ahead_is_not_in_the_state(shards):
    config = make_config(shards, loader={"batch_size": 16})
    assert_resumes(lambda: PackedLoader(config, DEVICE))


def test_skips_and_new_weights_discard_the_batch_that_is_copied_ahead(tmp_path, shards):
    write_lengths(tmp_path / "other", random_lengths(200, seed=1), 70)
    sources = [{"name": name, "path": str(tmp_path / name), "weight": 1} for name in ("shards", "other")]

    def run(device):
        with PackedLoader(make_config(sources, loader={"batch_size": 2, "endless": True}), device) as loader:
            for step, batch in enumerate(itertools.islice(loader, 12)):
                yield snapshot(batch), loader.state_dict()
                if step == 2:
                    loader.skip(2)
                if step == 6:
                    loader.set_weights({"shards": 9, "other": 1})

    assert list(run(DEVICE)) == list(run(None))


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_indices_and_fields_may_be_on_different_devices(device):
    on_gpu = torch.tensor([4, 0], device=DEVICE)
    assert_like_lists(every_kind(LENGTHS, device), [on_gpu, [1, 2], torch.tensor([3]), []])
    assert_like_lists(every_kind(LENGTHS, device), [on_gpu])


def test_dense_fields_are_partitioned_without_waiting():
    batch = TensorDict(a=torch.arange(5, device=DEVICE), batch_size=[5])
    partitions = [torch.tensor([4, 0], device=DEVICE), [1, 2], torch.tensor([3])]
    with never_waiting():
        parts = partition_tensor_dict(batch, partitions)
    assert [part["a"].tolist() for part in parts] == [[4, 0], [1, 2], [3]]


@pytest.mark.parametrize("form", ["jagged", "verl"])
def test_rollouts_on_the_device_stay_there(form):
    model, rollouts = tiny_model(), make_rollouts()
    given = FORMS[form](rollouts, [logprobs_alone(model, a + b).detach() for a, b in rollouts]).to(DEVICE)
    micros, indices = pack_batch(given, MicroBatchSpec(40), 4, True, model.to(DEVICE))
    gap = restore_order([forward(model, micro) for micro in micros], indices) - given["old_log_probs"]
    assert gap.device.type == DEVICE and (gap.values() if gap.is_nested else gap).abs().max() < 1e-3
