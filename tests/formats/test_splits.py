"""Held-out files never reach the training data without a word."""

import pytest
from datasets import Dataset, DatasetDict

from streampack.errors import InputError, Option
from tests.write.support import convert, energon_folder, samples_in, save, shown


def texts(inputs, out, **options):
    result = convert(inputs, out, overwrite=True, **options)
    found = [shown(sample).strip("«»").removesuffix("<|end|>") for sample in samples_in(out).values()]
    return found, " ".join(result.remarks)


def folder_of(root, *names):
    for name in names:
        save(root / name, [{"text": name}])
    return root


def test_declared_splits_give_train_unless_another_is_named(tmp_path):
    splits = {name: Dataset.from_dict({"text": [name]}) for name in ("train", "test", "extra")}
    DatasetDict(splits).save_to_disk(tmp_path / "saved")
    found, remarks = texts(tmp_path / "saved", tmp_path / "out")
    assert (
        found == ["train"] and "only the split train is read, and 2 files of others (extra, test)" in remarks
    )
    assert texts(tmp_path / "saved", tmp_path / "out", split="extra")[0] == ["extra"]
    assert texts(tmp_path / "saved", tmp_path / "out", split="all")[0] == ["extra", "test", "train"]
    hub = folder_of(tmp_path / "hub", "data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl")
    assert texts(hub, tmp_path / "out")[0] == ["data/train-00000-of-00001.jsonl"]


@pytest.mark.parametrize(
    "names",
    [("train.jsonl", "dev.jsonl"), ("train/a.jsonl", "val/a.jsonl"), ("x_train.jsonl", "x-valid.jsonl")],
)
def test_where_only_names_suggest_splits_the_user_chooses(tmp_path, names):
    folder = folder_of(tmp_path / "in", *names)
    with pytest.raises(InputError, match="holds the splits") as error:
        texts(folder, tmp_path / "out")
    assert error.value.options == (Option("prepare.split", "train"), Option("prepare.split", "all"))
    assert texts(folder, tmp_path / "out", split="train")[0] == [names[0]]
    assert texts(folder, tmp_path / "out", split="validation")[0] == [names[1]]
    with pytest.raises(InputError, match="has no split 'test'"):
        texts(folder, tmp_path / "out", split="test")
    found, remarks = texts(folder / "**/*.jsonl", tmp_path / "out")
    assert len(found) == 2 and "which are merged" in remarks
    assert texts(folder / "**/*.jsonl", tmp_path / "out", split="train")[0] == [names[0]]


def test_other_folders_are_read_whole(tmp_path):
    assert texts(folder_of(tmp_path / "a", "latest.jsonl", "trains.jsonl"), tmp_path / "out") == (
        ["latest.jsonl", "trains.jsonl"],
        "",
    )
    assert texts(folder_of(tmp_path / "b", "test.jsonl"), tmp_path / "out") == (["test.jsonl"], "")
    found, remarks = texts(folder_of(tmp_path / "c", "chats.jsonl", "test.jsonl"), tmp_path / "out")
    assert len(found) == 2 and "named as test data" in remarks


@pytest.mark.parametrize("name", ["split.yaml", "split.json"])
def test_energons_splits_and_exclusions_are_kept(tmp_path, name):
    folder = energon_folder(tmp_path / "in", name)
    found, remarks = texts(folder, tmp_path / "out")
    assert found == ["0a", "1a", "1b"] and "without the 1 samples that it excludes" in remarks
    assert texts(folder, tmp_path / "out", split="val")[0] == ["2a", "2b"]
