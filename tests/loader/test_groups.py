"""A group is one sample to the plan, and whole sequences to the training loop."""

import itertools
import warnings

import numpy as np
import pytest
from torch.utils.data import DataLoader

from streampack import PackedDataset, PackedLoader, ShardWriter, pack_stream, show_samples
from streampack.cli.main import main
from streampack.errors import ConfigError, InputError
from tests.formats.tar.tars import flip_token
from tests.groups import assert_whole, groups_in, labels_of, tiny_model, tree_slots, write_groups
from tests.models import toys
from tests.support import assert_resumes, make_config, run_epoch, write_lengths

MODELS = {"none": lambda: None, "trees": tiny_model, "unshared": toys.WithSeqIdx, "padded": toys.Convolution}
each_form = pytest.mark.parametrize("form", MODELS)


def loader_for(sources, form, width=96, rank=0, world_size=1, transform=None, **sections):
    sections["packing"] = {"share_prefix": form != "none"} | sections.get("packing", {})
    config = make_config(sources, width, **sections)
    return PackedLoader(config, model=MODELS[form](), rank=rank, world_size=world_size, transform=transform)


@pytest.mark.slow
@each_form
@pytest.mark.parametrize("multiple", [1, 4])
def test_groups_stay_whole_in_batches_and_micro_batches_on_all_ranks(tmp_path, form, multiple):
    groups = write_groups(tmp_path / "groups", 40)
    groups |= {key: [each] for key, each in write_lengths(tmp_path / "plain", [3, 20, 1, 9] * 3).items()}
    sections = {
        "packing": {"make_sequence_length_divisible_by": multiple},
        "loader": {"batch_size": 2, "balance": "kk"},
        "mb_spec": {"max_tokens_per_mb": 100},
    }
    sources = [tmp_path / "groups", tmp_path / "plain"]
    ranks = [loader_for(sources, form, rank=rank, world_size=3, **sections) for rank in range(3)]
    whole, in_parts = [], []
    for step in zip(*ranks, strict=True):
        found = [group for batch in step for group in groups_in(batch)]
        losses = sum(label != -100 for _, rows in found for row in rows for label in row["labels"])
        totals = len(found), sum(len(rows) for _, rows in found), losses
        micros = [batch.micro_batches() for batch in step]
        assert len(set(map(len, micros))) == 1
        for part in itertools.chain(step, *micros):
            assert (part.global_groups, part.global_sequences, part.global_loss_tokens) == totals
            rows = [[row["input_ids"] for row in own] for _, own in groups_in(part)]
            laid = sum(map(tree_slots, rows)) if form == "trees" else sum(map(len, itertools.chain(*rows)))
            assert part.num_tokens == laid and part.is_tree == (form == "trees")
        for micro in itertools.chain(*micros):
            assert micro.input_ids.numel() <= 100 and micro.input_ids.shape[1] % multiple == 0
            in_parts += groups_in(micro)
        assert all(batch.input_ids.shape[1] == 96 for batch in step) or form in ("unshared", "padded")
        whole += found
    assert_whole(whole, groups)
    assert_whole(in_parts, groups)
    assert sum(loader.stats.loss_tokens for loader in ranks) == sum(
        label != -100 for own in groups.values() for each in own for label in labels_of(each)
    )


def test_the_layout_of_a_tree(tmp_path):
    with ShardWriter(tmp_path) as writer:
        sides = [[1, 2, 3, 6], [1, 2, 3, 4, 5]]
        writer.write({"sequences": [{"input_ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in sides]})
    (batch,) = loader_for(tmp_path, "trees", 8)
    assert batch.input_ids.tolist() == [[1, 2, 3, 4, 5, 3, 6, 0]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, 4, 2, 3, 4]]
    assert batch.labels.tolist() == [[-100, -100, -100, 4, 5, -100, 6, -100]]
    assert [row.tolist() for row in batch.samples()["input_ids"]] == sides
    assert (batch.sequences.start.tolist(), batch.sequences.shared.tolist()) == ([5, 0], [2, 0])
    assert (batch.cu_seqlens_padded.tolist(), batch.num_tokens, batch.group_ids.tolist()) == (
        [0, 5, 8],
        7,
        [0, 0],
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", ["none", "trees"])
def test_a_blend_of_groups_resumes_and_is_the_same_through_any_workers(tmp_path, start, form):
    write_groups(tmp_path / "a", 8, compress="zstd")
    write_groups(tmp_path / "b", 5, 1, "b")
    sources = [{"path": str(tmp_path / "a"), "weight": 2}, {"path": str(tmp_path / "b"), "weight": 1}]
    sections = {"packing": {"share_prefix": form == "trees"}, "mb_spec": {"max_tokens_per_mb": 96}}
    config, model = make_config(sources, 96, **sections), MODELS[form]()

    def trace(batches):
        return [
            (groups_in(each), each.input_ids.tolist(), each.global_sequences, each.micro_batch_count)
            for each in batches
        ]

    expected = trace(PackedLoader(config, model=model))
    with PackedLoader(config | {"loader": {"num_workers": 2}}, model=model) as loader:
        assert trace(loader) == expected
    assert trace(DataLoader(PackedDataset(config, model=model), batch_size=None, num_workers=2)) == expected
    remote = config | {"service": {"urls": start(config).ready().url}}
    for own in (model, toys.WithSeqIdx(), toys.Convolution()):
        assert trace(PackedLoader(remote, model=own)) == trace(PackedLoader(config, model=own))
    assert_resumes(lambda: PackedLoader(config, model=model))


@each_form
def test_a_damaged_group_is_skipped_whole(tmp_path, form):
    groups = write_groups(tmp_path, 12)
    sections = {"loader": {"on_error": "skip", "batch_size": 2}, "mb_spec": {"max_tokens_per_mb": 96}}
    counts = [batch.micro_batch_count for batch in loader_for(tmp_path, form, **sections)]
    flip_token(tmp_path / "shard-000000.tar", "g3")
    with pytest.warns(UserWarning, match="g3"):
        micros = [batch.micro_batches() for batch in loader_for(tmp_path, form, **sections)]
    del groups["g3"]
    assert_whole([group for micro in itertools.chain(*micros) for group in groups_in(micro)], groups)
    assert list(map(len, micros)) == counts


@pytest.mark.slow
@pytest.mark.parametrize("form", ["none", "trees"])
@pytest.mark.parametrize("width", [9, 14, 20])
def test_truncate_cuts_answers_as_little_as_it_can_and_leaves_each_its_loss(tmp_path, form, width):
    def size(sequences):
        rows = [each["input_ids"] for each in sequences]
        return tree_slots(rows) if form == "trees" else sum(map(len, rows))

    def cut(sequences, most):
        ends = [each["loss_mask"].argmax() + most for each in sequences]
        return [
            each | {name: each[name][:end] for name in ("input_ids", "loss_mask", "gain")}
            for each, end in zip(sequences, ends, strict=True)
        ]

    groups, expected = write_groups(tmp_path, 60, most=2), {}
    for key, sequences in groups.items():
        if fitting := [most for most in range(1, 30) if size(cut(sequences, most)) <= width]:
            expected[key] = cut(sequences, max(fitting))
    loader = loader_for(tmp_path, form, width, packing={"overlong": "truncate"})
    assert_whole([group for batch in loader for group in groups_in(batch)], expected)
    counts, long = loader.stats.overlong, [key for key in groups if size(groups[key]) > width]
    assert (counts.samples, counts.dropped) == (len(long), len(groups) - len(expected))
    before, after = (
        sum(len(each["input_ids"]) for own in some.values() for each in own) for some in (groups, expected)
    )
    assert counts.lost_tokens == before - after


def test_an_over_long_group_is_refused_or_dropped_but_never_split(tmp_path):
    groups = write_groups(tmp_path, 30)
    for policy, message in (("error", "sequences count together"), ("split", "Group 'g.*never split")):
        with pytest.raises(ConfigError, match=message):
            loader_for(tmp_path, "none", 20, packing={"overlong": policy})
    short = {key: own for key, own in groups.items() if sum(len(each["input_ids"]) for each in own) <= 20}
    loader = loader_for(tmp_path, "none", 20, packing={"overlong": "drop"})
    assert_whole([group for batch in loader for group in groups_in(batch)], short)
    assert 0 < loader.stats.overlong.dropped == 30 - len(short)


def test_a_cap_that_holds_a_tree_but_not_its_sequences_is_refused_for_a_model_without_trees(tmp_path):
    with ShardWriter(tmp_path) as writer:
        writer.write({"sequences": [{"input_ids": [7] * 10 + [last]} for last in (1, 2, 3)]})
    assert len(run_epoch(loader_for(tmp_path, "trees", 16, mb_spec={"max_tokens_per_mb": 16}))) == 1
    with pytest.raises(ConfigError, match=r"33 tokens in this model's unshared rows"):
        loader_for(tmp_path, "unshared", 16, mb_spec={"max_tokens_per_mb": 16})
    assert loader_for(tmp_path, "unshared", 16).peek().input_ids.shape == (1, 33)


def test_trees_need_a_model(tmp_path):
    write_groups(tmp_path, 3)
    config = make_config(tmp_path, 96, packing={"share_prefix": True})
    for start in (
        lambda: list(PackedLoader(config)),
        PackedLoader(config).peek,
        lambda: PackedDataset(config),
    ):
        with pytest.raises(ConfigError, match="Pass model="):
            start()
    with pytest.raises(InputError, match="pack_batch"):
        list(pack_stream([{"sequences": [{"input_ids": [1, 2]}]}], 8))


def test_a_transform_gets_each_sequence_and_may_not_break_a_tree(tmp_path):
    groups = write_groups(tmp_path, 10)
    doubled = {key: [each | {"gain": 2 * each["gain"]} for each in own] for key, own in groups.items()}
    loader = loader_for(tmp_path, "trees", transform=lambda each: each | {"gain": 2 * each["gain"]})
    assert_whole([group for batch in loader for group in groups_in(batch)], doubled)
    with pytest.raises(InputError, match="no longer begin alike"):
        list(
            loader_for(
                tmp_path,
                "trees",
                transform=lambda each: each | {"input_ids": each["input_ids"] * 0 + int(each["reward"] * 2)},
            )
        )


def test_a_trees_field_exists_by_slot_only_where_its_sequences_agree(tmp_path):
    with ShardWriter(tmp_path) as writer:
        rows = [{"input_ids": [1, 2, last], "same": [5, 6, last], "other": [last] * 3} for last in (3, 4)]
        writer.write({"sequences": rows})
    batch = loader_for(tmp_path, "trees", 6).peek().to("cpu")
    assert batch.fields["same"].tolist() == [[5, 6, 3, 6, 4, 0]] and batch.field_names == ["other", "same"]
    with pytest.raises(InputError, match=r"samples\(\)\['other'\]"):
        batch.model_inputs(["other"], labels=False)


@pytest.mark.parametrize(("form", "width", "groups"), [("none", 64, 3), ("trees", 64, 1), ("trees", 30, 3)])
def test_a_chats_turns_share_their_history_if_they_fit_and_are_otherwise_apart(tmp_path, form, width, groups):
    messages = [
        {"role": role, "content": f"{role[0]}{turn}x"} for turn in range(3) for role in ("user", "assistant")
    ]
    with ShardWriter(tmp_path, "bytes", train_on="each") as writer:
        writer.write({"__key__": "chat", "messages": messages})
    config = make_config(tmp_path, width, packing={"share_prefix": form == "trees"}, loader={"batch_size": 3})
    (batch,) = PackedLoader(config, model=tiny_model(vocab_size=300))
    rows = dict(zip(batch.keys, batch.samples()["labels"].unbind(), strict=True))
    assert {key: (len(row), int((row != -100).sum())) for key, row in rows.items()} == {
        f"chat#{turn}": (10 * turn, 4) for turn in (1, 2, 3)
    }
    assert (batch.global_groups, batch.num_tokens) == (groups, 32 if groups == 1 else 60)
    assert batch.labels_suffice and int((batch.labels != -100).sum()) == 12


def test_inspect_shows_groups_and_what_sharing_would_save(tmp_path, capsys):
    groups = write_groups(tmp_path, 20)
    rows = [[each["input_ids"] for each in own] for own in groups.values()]
    saved = sum(map(len, itertools.chain(*rows))) - sum(map(tree_slots, rows))
    for more in (
        ["--width", "96", "--step", "0", "--show", "2"],
        ["--width", "10", "--html", str(tmp_path / "a.html")],
        [],
    ):
        with pytest.raises(SystemExit) as ended:
            main(["inspect", str(tmp_path), *more])
        assert ended.value.code == 0
    text = " ".join(capsys.readouterr().out.split())
    assert f"20, with {sum(map(len, rows))} sequences; packing.share_prefix would save {saved} tokens" in text
    with warnings.catch_warnings(action="ignore"):
        shown = show_samples(tmp_path, keys="g4")
    assert [" ".join(part.text for part in each.stretches) for each in shown] == [
        " ".join(map(str, row)) for row in rows[4]
    ]
    assert np.sum([each.loss_tokens for each in shown]) == sum(
        each["loss_mask"].sum() for each in groups["g4"]
    )
