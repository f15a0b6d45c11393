"""Concat-and-chunk, and the targets that a cut loses."""

import itertools
import random
import re
from collections import Counter

import numpy as np
import pytest
import torch

from streampack import PackedLoader, ShardWriter, load_config, model_loss, pack_stream
from streampack.errors import ConfigError
from streampack.plan import source as source_module
from streampack.report.report import make_report
from streampack.report.target import open_target
from streampack.report.text import render_text
from tests.groups import logprobs_alone, tiny_model, write_groups
from tests.plan.support import SPAN, config_of, restored, saved, write_source
from tests.support import assert_resumes, make_config, random_lengths, run_epoch


def wrapped(folder, width=32, loader=(), data=(), **packing):
    packing = {"algorithm": "wrapped", "overlong": "error"} | packing
    return config_of({"a": folder}, width, loader, packing, **dict(data))


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """Samples of up to 300 tokens, of which every third has no loss. Returns the folder and the masks."""
    folder, rng, masks = tmp_path_factory.mktemp("masked"), random.Random(0), []
    with ShardWriter(folder, max_shard_samples=30) as writer:
        for number in range(200):
            ids = number * SPAN + np.arange(rng.randint(1, rng.choice([20, 20, 300])))
            masks.append((ids + number) % 3 > 0)
            writer.write(
                {"__key__": f"n{number}", "input_ids": ids, "loss_mask": masks[-1], "number": number}
            )
    return folder, masks


def targets_of(batches):
    found = Counter()
    for batch in batches:
        own = batch.labels[batch.labels != -100].tolist()
        assert len(own) == batch.global_loss_tokens
        found.update(own)
    return found


def tokens_in(masks, first):
    """Those with a loss, from each sample's token `first` on."""
    return Counter(
        n * SPAN + t for n, mask in enumerate(masks) for t in np.flatnonzero(mask).tolist() if t >= first
    )


def test_rows_are_the_joined_samples_cut_in_order(tmp_path):
    with ShardWriter(tmp_path) as writer:
        for key, ids in {"a": [1, 2, 3], "b": [4, 5, 6, 7, 8, 9], "c": [10]}.items():
            writer.write({"__key__": key, "input_ids": ids})

    def rows(**packing):
        (batch,) = PackedLoader(wrapped(tmp_path, 4, {"batch_size": 3}, {"shuffle": False}, **packing))
        return batch.keys, *(
            each.tolist() for each in (batch.input_ids, batch.labels.clamp(min=0), batch.position_ids)
        )

    ids = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 0, 0]]
    assert rows() == (
        list("abbbc"),
        ids,
        [[0, 2, 3, 0], [0, 6, 7, 8], [0] * 4],
        [[0, 1, 2, 0], [0, 1, 2, 3], [0, 0, 1, 2]],
    )
    assert rows(document_masking=False) == (
        ["a b", "b", "b c"],
        ids,
        [[0, 2, 3, 4], [0, 6, 7, 8], [0, 10, 0, 0]],
        [[0, 1, 2, 3]] * 3,
    )
    assert rows(document_masking=False, overlap=1)[1] == [[1, 2, 3, 4], [4, 5, 6, 7], [7, 8, 9, 10]]


@pytest.mark.parametrize("length", [7, 8, 9])
def test_a_last_joined_row_comes_unless_it_holds_only_the_overlap(tmp_path, length):
    write_source(tmp_path, [length])
    batches = list(PackedLoader(wrapped(tmp_path, 4, {"batch_size": 1}, document_masking=False, overlap=1)))
    assert targets_of(batches) == Counter(range(1, length)) and len(batches) == 2 + (length > 7)


@pytest.mark.parametrize("multiple", [1, 4, 32])
@pytest.mark.parametrize("overlap", [0, 1])
@pytest.mark.parametrize("masking", [True, False])
def test_every_row_is_full_and_every_target_comes_once_or_is_counted(
    masked, monkeypatch, masking, overlap, multiple
):
    monkeypatch.setattr(source_module, "_SEGMENT_POSITIONS", (8, 24))
    packing = {"document_masking": masking, "overlap": overlap, "make_sequence_length_divisible_by": multiple}
    loader = PackedLoader(wrapped(masked[0], loader={"batch_size": 1}, **packing))
    batches, expected = list(loader), tokens_in(masked[1], first=masking)
    assert {int(batch.sequences.slots.sum()) for batch in batches[:-8]} == {32}
    assert sum(batch.sequences.slots.sum() < 32 for batch in batches) <= 1
    found = targets_of(batches)
    assert not found - expected and (expected - found).total() - loader.stats.lost_targets in (
        0,
        not masking and overlap,
    )
    assert (loader.stats.lost_targets == 0) == bool(overlap)


@pytest.mark.parametrize("overlap", [0, 1])
def test_split_counts_the_targets_that_it_loses_and_an_overlap_loses_none(masked, overlap):
    loader = PackedLoader(config := config_of({"a": masked[0]}, 32, packing={"overlap": overlap}))
    found, expected = targets_of(loader), tokens_in(masked[1], first=1)
    lost = (expected - found).total()
    assert not found - expected and lost == loader.stats.lost_targets == loader.stats.overlong.lost_targets
    assert (lost == 0) == bool(overlap) and loader.stats.overlong.lost_tokens == 0
    text = "\n".join(line.text for line in render_text(make_report(open_target(config))))
    assert (f"{lost} targets" in text) != bool(overlap)


def test_no_target_is_lost_or_repeated_through_changes_of_width_and_algorithm(masked, monkeypatch):
    monkeypatch.setattr(source_module, "_SEGMENT_POSITIONS", (8, 24))
    rng, state, batches = random.Random(0), None, []
    while not (state and state["epoch"]):
        packing = {"algorithm": rng.choice(["wrapped", "tight"]), "overlap": 1}
        loader = PackedLoader(config_of({"a": masked[0]}, rng.choice([16, 40, 64]), packing=packing))
        if state:
            loader.load_state_dict(state, allow_changes=True)
        batches += itertools.islice(loader, rng.randint(1, 5))
        state = saved(loader)
    assert targets_of(batches) == tokens_in(masked[1], first=1)


@pytest.mark.parametrize("masking", [True, False])
def test_a_sample_whose_first_token_ends_a_row_is_kept_through_a_change_of_width(tmp_path, masking):
    write_source(tmp_path, [3, 6, 5])

    def config(width, **data):
        data = {"shuffle": False, **data}
        return wrapped(tmp_path, width, {"batch_size": 1}, data, overlap=1, document_masking=masking)

    first, changed = PackedLoader(config(4)), PackedLoader(config(8))
    expected, head = targets_of(PackedLoader(config(4))), next(iter(first))
    changed.load_state_dict(saved(first), allow_changes=True)
    assert targets_of([head, *changed]) == expected
    assert (
        targets_of(PackedLoader(config(4, phases=[{"tokens": 4}, {"max_input_seq_length": 8}]))) == expected
    )


def test_two_waiting_cuts_with_one_start_are_both_kept_through_changes_of_width(tmp_path):
    write_source(tmp_path, lengths := [2, 2, 17, 22, 3, 3])
    phases = [*({"tokens": 5, "max_input_seq_length": width} for width in [5, 4] * 6), {}]
    loader = PackedLoader(wrapped(tmp_path, 4, {"batch_size": 8}, {"phases": phases}, overlap=1))
    assert targets_of(loader) == tokens_in(map(np.ones, lengths), first=1)


def test_an_older_state_that_calls_such_a_sample_read_still_resumes(tmp_path):
    write_source(tmp_path, [3, 6, 5])
    loader = PackedLoader(config := wrapped(tmp_path, 4, {"batch_size": 1}, {"shuffle": False}, overlap=1))
    next(iter(loader))
    data = (state := saved(loader))["data"]
    older = '"cursor":"Y2BpAAIWRgYgZGRkOLrvz5xlb6ZsVWVkYGACYkYA"'
    data["fingerprint"], replaced = re.subn(r'"cursor":"[^"]+"', older, data["fingerprint"])
    assert replaced and run_epoch(restored(config, state)) == run_epoch(loader)


@pytest.mark.slow
def test_joined_rows_resume_and_are_the_same_from_workers_and_on_two_ranks(masked, monkeypatch):
    monkeypatch.setattr(source_module, "_SEGMENT_POSITIONS", (8, 24))
    config = wrapped(masked[0], 64, {"batch_size": 24}, document_masking=False, overlap=1)
    config["mb_spec"] = {"max_tokens_per_mb": 256}
    assert_resumes(lambda: PackedLoader(config))
    assert run_epoch(PackedLoader(load_config(config, ["loader.num_workers=1"]))) == run_epoch(
        PackedLoader(config)
    )
    for step in zip(*(PackedLoader(config, rank=rank, world_size=2) for rank in range(2)), strict=True):
        assert len({len(batch.micro_batches()) for batch in step}) == 1
        assert step[0].global_sequences == sum(len(batch.keys) for batch in step)
        for micro in step[0].micro_batches():
            assert micro.input_ids.numel() <= 256 and len(micro.source_ids) == len(micro.keys)
            for at, (keys, ids) in enumerate(zip(micro.keys, micro.sample_ids, strict=True)):
                assert [f"n{n}" for n in micro.samples()["number"][at]] == keys.split()
                assert len(ids.split()) == len(keys.split())


def test_a_joined_rows_loss_is_that_of_the_row_as_one_sequence(tmp_path):
    with ShardWriter(tmp_path) as writer:
        writer.write_all({"input_ids": range(1, 1 + length)} for length in random_lengths(12, 20))
    model = tiny_model()
    batch = PackedLoader(
        wrapped(tmp_path, document_masking=False, loader={"batch_size": 2}), model=model
    ).peek()
    expected = -torch.stack([logprobs_alone(model, row)[1:] for row in batch.input_ids]).mean()
    assert model_loss(model, batch).item() == pytest.approx(expected.item(), 1e-5)


def test_the_rows_of_books_are_spread_out_and_inspect_counts_the_steps(tmp_path):
    write_source(tmp_path, [900 + length for length in random_lengths(60, 90)])
    loader = PackedLoader(config := wrapped(tmp_path, loader={"batch_size": 128}))
    assert make_report(open_target(config), step=0).epoch.steps == len(loader)
    assert all(max(Counter(batch.keys).values()) <= 6 for batch in loader)


@pytest.mark.parametrize(
    ("packing", "message"),
    [
        ({"document_masking": False}, "needs packing.algorithm: wrapped"),
        ({"overlap": 1}, "needs packing.algorithm: wrapped or overlong: split"),
        ({"algorithm": "wrapped", "overlap": 2}, "less than or equal to 1"),
        ({"algorithm": "wrapped", "max_sequences_per_bin": 4}, "Leave out packing.max_sequences_per_bin"),
        ({"algorithm": "wrapped", "overlong": "drop"}, "Leave out packing.overlong"),
        ({"algorithm": "wrapped"}, "holds groups, which wrapped would cut apart"),
    ],
)
def test_what_wrapped_cannot_follow_is_refused(tmp_path, packing, message):
    write_groups(tmp_path, 3)
    with pytest.raises(ConfigError, match=message):
        PackedLoader(make_config(tmp_path, packing=packing))
    with pytest.raises(ConfigError, match="use PackedLoader or pack_dataset"):
        pack_stream([], 8, algorithm="wrapped")
