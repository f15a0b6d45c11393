"""What travels with the tokens: further per-token fields, per-sample values and media."""

import gzip
import io
import os
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from streampack import PackedDataset, PackedLoader
from streampack.errors import InputError, ShardError
from tests.support import make_config, make_samples, random_lengths, write_dataset


def rich_samples():
    samples = make_samples([4, *random_lengths(40, 40)])
    for number, sample in enumerate(samples):
        ids = sample["input_ids"]
        sample |= {"advantage": ids / np.float32(8), "grid": np.stack([ids, ids + 1, ids + 2], 1)}
        sample |= {
            "reward": number / 10,
            "tags": ["x"] * (number % 3),
            "embedding": np.full(2, number),
            "wav": bytes([number]) * number,
        }
        if number % 2:
            sample["txt"] = f"é{number}".encode()
    return samples


@pytest.mark.parametrize("kind", ["in process", "workers", "dataset"])
def test_every_field_stays_with_its_sample(tmp_path, kind):
    samples = rich_samples()
    write_dataset(tmp_path, [samples], max_shard_samples=15, pad_values={"advantage": -1.0}, compress="zstd")
    config = make_config(
        tmp_path,
        32,
        packing={"overlong": "split", "make_sequence_length_divisible_by": 4},
        loader={"batch_size": 3, "num_workers": 2 * (kind == "workers")},
        mb_spec={"n_mbs": 2},
    )
    loader = (
        DataLoader(PackedDataset(config), batch_size=None, num_workers=2)
        if kind == "dataset"
        else PackedLoader(config)
    )
    tokens = 0
    for batch in loader:
        assert torch.equal(
            batch.fields["advantage"], torch.where(batch.input_ids > 0, batch.input_ids / 8, -1)
        )
        for part in (batch, *batch.micro_batches()):
            actual = part.samples()
            for at, key in enumerate(part.keys):
                number, ids = int(key[1:]), actual["input_ids"][at]
                assert torch.equal(actual["advantage"][at], ids / 8)
                assert actual["grid"][at].tolist() == [
                    [token, token + 1, token + 2] for token in ids.tolist()
                ]
                assert (actual["reward"][at].item(), actual["tags"][at]) == (
                    number / 10,
                    samples[number]["tags"],
                )
                assert (actual["embedding"][at].tolist(), actual["wav"][at]) == (
                    [number] * 2,
                    samples[number]["wav"],
                )
                assert not number % 2 or actual["txt"][at] == f"é{number}"
                tokens += len(ids)
    assert tokens == 2 * sum(len(sample["input_ids"]) for sample in samples)


def test_a_source_without_a_field_gets_its_pad_and_another_type_is_refused(tmp_path):
    write_dataset(tmp_path / "a", [[{"input_ids": [1, 2], "value": [0.5, 0.5]}]], pad_values={"value": 9})
    write_dataset(tmp_path / "b", [[{"input_ids": [3, 4]}]])
    write_dataset(tmp_path / "c", [[{"input_ids": [3, 4], "value": [1, 2]}]])
    (batch,) = PackedLoader(make_config([tmp_path / "a", tmp_path / "b"], 4))
    assert dict(zip(batch.input_ids[0].tolist(), batch.fields["value"][0].tolist(), strict=True)) == {
        1: 0.5,
        2: 0.5,
        3: 9,
        4: 9,
    }
    with pytest.raises(ShardError, match=r"'value\.npy' is per token \(float32.* but per token \(int64"):
        PackedLoader(make_config([tmp_path / "a", tmp_path / "c"]))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_safe_decoders_run_and_pickles_stay_bytes(tmp_path, monkeypatch):
    image_module = pytest.importorskip("PIL.Image")
    monkeypatch.chdir(tmp_path)
    image, trap = io.BytesIO(), pickle.dumps(Trap())
    image_module.new("RGB", (3, 2), (255, 0, 0)).save(image, "png")
    files = {
        "png": image.getvalue(),
        "cls": b"7",
        "txt.gz": gzip.compress(b"hi"),
        "pkl": trap,
        "pth": trap,
        "pyd.gz": gzip.compress(trap),
    }
    write_dataset(tmp_path, [[{"input_ids": [1], **files}]])
    for images in (None, "torchrgb8"):
        (batch,) = PackedLoader(make_config(tmp_path, loader={"decode_images": images, "num_workers": 1}))
        actual = batch.samples()
        assert [actual[name][0] for name in ("cls", "txt.gz", "pkl", "pth", "pyd.gz")] == [
            7,
            "hi",
            trap,
            trap,
            trap,
        ]
        assert actual["png"][0].shape == (3, 2, 3) if images else actual["png"][0] == files["png"]
    assert not (tmp_path / "unpickled").exists()


def test_a_file_that_cannot_be_decoded_names_its_sample(tmp_path):
    write_dataset(tmp_path, [[{"__key__": "a", "input_ids": [1], "txt": b"\xff"}]])
    with pytest.raises(InputError, match="Sample 'a': its 'txt' cannot be decoded"):
        list(PackedLoader(make_config(tmp_path)))


def _shift(sample):
    worker = torch.utils.data.get_worker_info()
    return sample | {
        "input_ids": sample["input_ids"] + 100_000,
        "advantage": -sample["advantage"],
        "worker": worker.id,
    }


def test_a_transform_runs_in_workers_and_reaches_ids_labels_and_fields(tmp_path):
    write_dataset(tmp_path, [rich_samples()])
    config = make_config(tmp_path, loader={"num_workers": 1})
    for batch, plain in zip(PackedLoader(config, transform=_shift), PackedLoader(config), strict=True):
        assert torch.equal(batch.labels, torch.where(plain.labels == -100, -100, plain.labels + 100_000))
        assert torch.equal(batch.fields["advantage"], -plain.fields["advantage"])
        assert set(batch.samples()["worker"].tolist()) == {0}


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (
            lambda sample: sample | {"input_ids": sample["input_ids"][1:]},
            r"made input_ids \(2,\) from \(3,\)",
        ),
        (lambda sample: sample | {"loss_mask": [0, 0, 1]}, "loss tokens from 2 to 1"),
        (lambda sample: None, "returned NoneType"),
        (lambda sample: sample["absent"], "KeyError"),
    ],
)
def test_a_transform_that_breaks_the_plan_is_refused(tmp_path, transform, message):
    write_dataset(tmp_path, [[{"__key__": "a", "input_ids": [1, 2, 3]}]])
    with pytest.raises(InputError, match=f"sample 'a'.*{message}"):
        list(PackedLoader(make_config(tmp_path, loader={"num_workers": 1}), transform=transform))


def test_in_a_joined_row_a_transform_must_keep_the_loss_on_a_samples_first_token(tmp_path):
    write_dataset(tmp_path, [[{"input_ids": [1, 2]}, {"input_ids": [3, 4]}]])
    packing = {"algorithm": "wrapped", "document_masking": False}
    config = make_config(tmp_path, 4, data={"shuffle": False}, packing=packing)

    def without_loss_on(token):
        loader = PackedLoader(
            config, transform=lambda given: given | {"loss_mask": given["input_ids"] != token}
        )
        return loader.peek()

    assert without_loss_on(1).labels.tolist() == [[-100, 2, 3, 4]]
    with pytest.raises(InputError, match="number of loss tokens from 2 to 1"):
        without_loss_on(3)
