"""Makes the files beside it with their formats' own writers.

They were made with megatron-core 0.16.1, datatrove 0.10.1 and datasets 5.2.0. The first two are no
dependencies of the project: install them into a folder of their own, and put that on PYTHONPATH.
"""

from pathlib import Path

import numpy as np

HERE = Path(__file__).parent


def documents(top):
    """Twelve documents of 2 to 24 ids below `top`. Each ends in 1."""
    return [
        [(number * 7919 + at * 104729) % (top - 2) + 2 for at in range(number * 5 % 23 + 1)] + [1]
        for number in range(12)
    ]


def mask_of(ids):
    return [int(at >= len(ids) // 2) for at in range(len(ids))]


def write_megatron():
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    (HERE / "megatron").mkdir()
    narrow = IndexedDatasetBuilder(str(HERE / "megatron/narrow.bin"), np.uint16)
    for ids in documents(50_000):
        narrow.add_item(torch.tensor(ids))
        narrow.end_document()
    narrow.finalize(str(HERE / "megatron/narrow.idx"))
    sentences = IndexedDatasetBuilder(str(HERE / "megatron/sentences.bin"), np.int32)
    for ids in documents(150_000):
        sentences.add_document(ids, [1, len(ids) - 2, 1])
    sentences.add_document([], [])
    sentences.finalize(str(HERE / "megatron/sentences.idx"))


def write_datatrove():
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    for name, top, width in (("plain", 50_000, 2), ("masked", 150_000, 4)):
        file = TokenizedFile(
            str(HERE / "datatrove"),
            f"{name}.ds",
            save_loss_metadata=name == "masked",
            tokenizer_name_or_path="tiny",
            save_final_metadata=True,
            token_size=width,
        )
        for ids in documents(top):
            file.write(ids, np.array(mask_of(ids)))
        file.close()


def write_datasets():
    from datasets import Dataset, DatasetDict

    rows = [
        {
            "input_ids": [*ids, 0, 0],
            "attention_mask": [1] * len(ids) + [0, 0],
            "labels": [*np.where(mask_of(ids), ids, -100).tolist(), -100, -100],
        }
        for ids in documents(50_000)
    ]
    splits = DatasetDict(train=Dataset.from_list(rows), test=Dataset.from_list(rows[:2]))
    splits.save_to_disk(HERE / "datasets", num_shards={"train": 2, "test": 1})


if __name__ == "__main__":
    write_megatron()
    write_datatrove()
    write_datasets()
