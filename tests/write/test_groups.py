"""Pairs, lists of completions and groups of token records, from files to shards."""

import json
import random
import shutil

import numpy as np
import pytest
import webdataset

from streampack import PackedLoader, ShardWriter, show_samples
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError, StreampackError
from streampack.formats.samples.folded import GROUP_FILE
from streampack.formats.tar.reindex import reindex
from streampack.formats.verify import verify
from streampack.storage.files import Storage
from streampack.write.build import Preparation
from streampack.write.job import write_dataset
from tests.formats.tar.tars import write_tar
from tests.formats.tar.test_fuzz_text import ODD, mutants
from tests.groups import assert_whole, groups_in, write_groups
from tests.support import make_config


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def write(folder, records, **options):
    (folder / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    config = PrepareConfig(**{"tokenizer": "bytes", "side": "both"} | options)
    write_dataset([str(folder / "in.jsonl")], folder / "out", Preparation(config, Storage()))
    return folder / "out"


def shown(shards):
    return [
        str(each).replace("<|end|>", "|").replace("<|user|>", "U:").replace("<|assistant|>", "A:")
        for each in show_samples(shards, 9)
    ]


SHORT = ["U:Q|A:[[good|]]", "U:Q|A:[[bad|]]"]
LONG = ["U:P|A:old|U:Q|A:[[good|]]", "U:P|A:old|U:Q|A:[[bad|]]"]
HISTORY = [user("P"), bot("old"), user("Q")]
TRANSCRIPT = "\n\nHuman: P\n\nAssistant: old\n\nHuman: Q\n\nAssistant: "
PAIRS = [
    ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, SHORT),
    ({"question": "Q", "chosen_response": "good", "rejected_response": "bad"}, SHORT),
    ({"instruction": "Q", "output": "good", "rejected_response": "bad"}, SHORT),
    ({"prompt": HISTORY, "chosen": [bot("good")], "rejected": [bot("bad")]}, LONG),
    ({"prompt": "Q", "chosen": [*HISTORY, bot("good")], "rejected": [*HISTORY, bot("bad")]}, LONG),
    ({"chosen_messages": [*HISTORY, bot("good")], "rejected_messages": [*HISTORY, bot("bad")]}, LONG),
    (
        {
            "input": {"messages": HISTORY},
            "preferred_output": [bot("good")],
            "non_preferred_output": [bot("bad")],
        },
        LONG,
    ),
    ({"messages": [*HISTORY, bot("good")], "rejected_response": "bad"}, LONG),
    ({"conversations": HISTORY, "chosen": bot("good"), "rejected": bot("bad")}, LONG),
    ({"chosen": TRANSCRIPT + "good", "rejected": TRANSCRIPT + "bad"}, LONG),
    ({"chosen": "It is good", "rejected": "It is bad"}, ["It is[[ good|]]", "It is[[ bad|]]"]),
    (
        {
            "context": HISTORY,
            "completions": [
                {"rank": 1, "completion": [bot("bad")]},
                {"rank": 0, "completion": [bot("good")]},
            ],
        },
        LONG,
    ),
    ({"prompt": "Q", "completions": ["good", "bad"], "rewards": [1, 0]}, SHORT),
]


@pytest.mark.slow
@pytest.mark.parametrize(("record", "expected"), PAIRS)
def test_every_preference_shape_gives_one_pair_with_loss_after_its_prompt(tmp_path, record, expected):
    shards = write(tmp_path, [record])
    assert shown(shards) == expected
    with ShardWriter(tmp_path / "own", "bytes", side="both") as writer:
        writer.write(record)
    assert writer.manifest.samples == 1 and shown(tmp_path / "own") == shown(shards)
    config = make_config(tmp_path / "in.jsonl", 256, prepare={"tokenizer": "bytes", "side": "both"})
    assert PackedLoader(config).peek().group_ids.tolist() == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["orca_openai_dpo.jsonl", "dpo_content_parts.jsonl"])
def test_the_pairs_of_real_files_are_their_two_sides(shared, tmp_path, build_tokenizer, name):
    def rows(side):
        config = PrepareConfig(tokenizer=build_tokenizer(), side=side, on_error="skip")
        write_dataset([str(shared / "data/sft" / name)], tmp_path / side, Preparation(config, Storage()))
        found = {}
        for batch in PackedLoader(make_config(tmp_path / side, 1 << 15)):
            for key, row in zip(batch.keys, batch.samples()["input_ids"].unbind(), strict=True):
                found.setdefault(key, []).append(row.tolist())
        return found

    chosen, rejected = rows("chosen"), rows("rejected")
    expected = {
        key: chosen[key] + rejected[key]
        for key in chosen.keys() & rejected.keys()
        if chosen[key] != rejected[key]
    }
    assert rows("both") == expected and len(expected) >= 9


def test_completions_keep_their_rewards_and_need_no_side(tmp_path):
    completions = [
        {"text": "a", "reward": 0.5, "model": "x"},
        {"text": "a", "reward": 2},
        {"text": "c", "reward": -1},
    ]
    shards = write(tmp_path, [{"prompt": "Q", "completions": completions, "id": 7}], side=None)
    samples = PackedLoader(make_config(shards)).peek().samples()
    assert (samples["reward"].tolist(), samples["id"].tolist()) == ([0.5, 2, -1], [7] * 3)
    assert list(samples["model"]) == ["x", None, None]
    shutil.rmtree(shards)
    assert shown(write(tmp_path, [{"prompt": "Q", "completions": completions}], side="rejected")) == [
        "U:Q|A:[[c|]]"
    ]


TOKENS = {"input_ids": [1, 2]}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "same", "rejected": "same"}, "sides are equal"),
        ({"chosen": "same", "rejected": "same"}, "sides are equal"),
        ({"prompt": "Q", "completions": ["a", "a"], "ranks": [0, 1]}, "sides are equal"),
        ({"prompt": "Q", "chosen": "a", "rejected": " "}, "empty"),
        ({"chosen": HISTORY[:2], "rejected": [*HISTORY, bot("a")]}, "chosen side has no answer"),
        ({"chosen": "It is", "rejected": "It"}, "rejected side has no answer"),
        ({"prompt": "Q", "completion": "a"}, "no rejected answer"),
        ({"prompt": "Q", "completions": ["a", ""]}, "completion 2.*empty"),
        ({"prompt": "Q", "completions": ["a", "b"], "rewards": [1]}, "1 rewards for 2 completions"),
        ({"prompt": "Q", "completions": ["a", "b"], "rewards": [1, None]}, "reward of completion 2"),
        (
            {"prompt": "Q", "completions": [{"text": "a", "reward": 1}, {"text": "b"}]},
            "reward of completion 2",
        ),
        ({"prompt": "Q", "completions": ["a", "b"], "labels": [True, False]}, "steps of one solution"),
        ({"sequences": [TOKENS] * 2, "rewards": [1, 2, 3]}, "3 rewards for 2 sequences"),
        ({"sequences": [TOKENS, {"input_ids": []}]}, "in sequence 2, input_ids is empty"),
        ({"sequences": [TOKENS, TOKENS | {"loss_mask": [0, 0]}]}, "sequence 2, it has no token with a loss"),
        ({"sequences": [TOKENS, TOKENS | {"gain": [1, 2]}]}, "only some of its sequences"),
        ({"sequences": [TOKENS], "loss_mask": [0, 1]}, "give each sequence its own"),
        ({"sequences": "none"}, "sequences"),
    ],
)
def test_a_bad_group_is_named_with_its_place(tmp_path, record, message):
    with pytest.raises(InputError, match=rf"in\.jsonl, line 2.*{message}"):
        write(tmp_path, [PAIRS[0][0], record])


def test_a_group_cannot_train_on_its_prompt(tmp_path):
    with pytest.raises(ConfigError, match="only the answers get loss"):
        write(tmp_path, [PAIRS[0][0]], train_on="all")


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_groups_of_token_records_come_from_files_too(tmp_path, ending):
    groups = write_groups(tmp_path / "own", 5)
    records = json.loads(
        json.dumps([{"sequences": own} for own in groups.values()], default=np.ndarray.tolist)
    )
    path = tmp_path / f"in.{ending}"
    if ending == "parquet":
        pytest.importorskip("pyarrow.parquet").write_table(
            pytest.importorskip("pyarrow").Table.from_pylist(records), path
        )
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    write_dataset([str(path)], tmp_path / "out", Preparation(PrepareConfig(), Storage()))
    found = sorted(
        (group for batch in PackedLoader(make_config(tmp_path / "out", 96)) for group in groups_in(batch)),
        key=lambda each: each[0],
    )
    assert_whole([(key, rows) for key, (_, rows) in zip(groups, found, strict=True)], groups)


def test_response_only_fields_and_fields_of_the_whole_group(tmp_path):
    sequences = [
        {
            "input_ids": [0, 1, 2, 3],
            "attention_mask": [0, 1, 1, 1],
            "response_mask": [1],
            "gain": [0.5],
            "top": [[1, 2]],
        },
        {"input_ids": [1, 2, 4, 5], "response_mask": [1, 1], "gain": [1, 2]},
    ]
    with ShardWriter(tmp_path, per_token=["gain", "top"], pad_values={"gain": -1}) as writer:
        writer.write({"sequences": sequences, "rewards": [3, 4], "txt": b"note", "task": "sum"})
    samples = PackedLoader(make_config(tmp_path)).peek().samples()
    assert samples["gain"].values().tolist() == [-1, -1, 0.5, -1, -1, 1, 2]
    assert samples["top"].values()[:, 1].tolist() == [0, 0, 2, 0, 0, 0, 0]
    assert (samples["reward"].tolist(), list(samples["txt"]), list(samples["task"])) == (
        [3, 4],
        ["note"] * 2,
        ["sum"] * 2,
    )


def test_the_prefix_is_stored_once_and_stock_webdataset_reads_it(tmp_path):
    prompt, zeros = list(range(2000)), [0] * 2000
    sequences = [
        {"input_ids": [*prompt, at], "loss_mask": [*zeros, 1], "gain": [*zeros, 0.5]} for at in range(8)
    ]
    with ShardWriter(tmp_path) as writer:
        writer.write({"sequences": sequences})
    (sample,) = webdataset.WebDataset(str(tmp_path / "shard-000000.tar"), shardshuffle=False).decode()
    assert [len(sample[f"{name}.npy"]) for name in ("input_ids", "loss_mask", "gain")] == [2008, 2001, 2001]
    assert "groups" in writer.manifest.requires and writer.manifest.tokens == 8 * 2001


def test_a_bare_tar_of_groups_is_indexed_to_the_same_data(tmp_path):
    groups = write_groups(tmp_path, 20)
    state = PackedLoader(make_config(tmp_path, 96)).state_dict()
    for path in (*tmp_path.glob("*.index"), tmp_path / "manifest.json"):
        path.unlink()
    assert_whole(
        [group for batch in PackedLoader(make_config(tmp_path, 96)) for group in groups_in(batch)], groups
    )
    reindex(str(tmp_path), Storage(), field_map={})
    assert PackedLoader(make_config(tmp_path, 96)).state_dict() == state
    assert not any(found.problems for found in verify(str(tmp_path), Storage()))


@pytest.mark.slow
def test_any_description_of_a_group_gives_batches_or_a_clear_error(tmp_path):
    write_groups(tmp_path / "own", 1)
    (sample,) = webdataset.WebDataset(str(tmp_path / "own/shard-000000.tar"), shardshuffle=False)
    arrays = [(f"a.{name}", data) for name, data in sample.items() if name.endswith(".npy")]
    candidates, refused = list(mutants(json.loads(sample[GROUP_FILE]), ODD)), 0
    for number, mutant in enumerate(random.Random(0).sample(candidates, 200)):
        path = write_tar(
            tmp_path / f"{number}/a.tar", [*arrays, (f"a.{GROUP_FILE}", json.dumps(mutant).encode())]
        )
        try:
            assert PackedLoader(make_config(path, 96)).peek().samples()["input_ids"].shape[0] > 1
        except StreampackError:
            refused += 1
    assert 100 < refused < 200
