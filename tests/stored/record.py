"""Store a release's cases in a new folder: python -m tests.stored.record FOLDER"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from streampack import ShardWriter
from tests.formats.tar.tars import npy, write_tar
from tests.stored.cases import CONFIGS, STEPS_AFTER, STEPS_BEFORE, open_case, take, train
from tests.stored.surface import list_surface
from tests.support import make_samples, random_lengths


def write_own_shards(folder):
    for name, options in {"plain": {"max_shard_samples": 14}, "compressed": {"compress": "zstd"}}.items():
        with ShardWriter(folder / name, vocab_size=256, pad_values={"weight": -1}, **options) as writer:
            for number, sample in enumerate(make_samples(random_lengths(24, seed=len(name)), name[0])):
                weight = (sample["input_ids"] / 4).astype(np.float32)
                writer.write(sample | {"weight": weight, "reward": number / 2})


def write_foreign_shards(folder):
    """Labels; padding and a mask in JSON; and verl's and TRL's columns."""
    labelled, padded, others = [], [], []
    for number in range(5):
        ids = list(range(1, 5 + number))
        labelled += [
            (f"labelled{number}.input_ids.npy", npy(ids, np.int64)),
            (f"labelled{number}.labels.npy", npy([-100, -100, *ids[2:]], np.int64)),
        ]
        record = {"input_ids": [0, 0, *ids], "attention_mask": [0, 0] + [1] * len(ids), "id": number}
        padded.append((f"padded{number}.json", json.dumps(record).encode()))
        others += [
            (f"other{number}.input_ids.npy", npy(ids)),
            (f"other{number}.response_mask.npy", npy([0, 0] + [1] * (len(ids) - 2))),
            (f"other{number}.seq_lengths.npy", npy([2, len(ids) - 2])),
        ]
    for name, members in {"labelled": labelled, "padded": padded, "others": others}.items():
        write_tar(folder / f"foreign/{name}.tar", members)


def save(path, content):
    Path(path).write_text(json.dumps(content, indent=1) + "\n")


def record_loaders():
    for name in CONFIGS:
        with open_case(name) as loader:
            before = take(loader, STEPS_BEFORE)
            state = loader.state_dict()
            save(f"{name}.json", {"before": before, "state": state, "after": take(loader, STEPS_AFTER)})


def record_distributed_checkpoint():
    import torch.distributed.checkpoint as checkpoint

    with open_case("blend") as loader:
        take(loader, STEPS_BEFORE)
        checkpoint.save({"loader": loader}, checkpoint_id="distributed")


def record_trainer_checkpoint(scratch):
    with open_case("plain") as loader:
        train(loader, scratch / "first", 2)
        Path("trainer").mkdir()
        for name in ("streampack_state.json", "trainer_state.json"):
            shutil.copy(scratch / "first/checkpoint-2" / name, "trainer")
        save("trainer.json", train(loader, scratch / "second", 4, str(scratch / "first/checkpoint-2")))


def main(folder):
    folder = Path(folder).resolve()
    write_own_shards(folder)
    write_foreign_shards(folder)
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["STREAMPACK_CACHE"] = str(scratch / "cache")
        record_loaders()
        record_distributed_checkpoint()
        record_trainer_checkpoint(scratch)
        Path("surface.txt").write_text("\n".join(list_surface(scratch / "shards")) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
