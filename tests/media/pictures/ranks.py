"""What each of two ranks runs: steps in which a rank, or a pass, has no picture or no sound."""

import copy
import datetime
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from streampack import PackedLoader, model_loss
from tests.media.pictures.models import one_by_one, take_gradients, tiny_vlm
from tests.media.sounds.ranks import check_ranks_without_a_sound
from tests.support import make_config


def shard(model):
    """The vision tower's blocks gather their weights by themselves, and so need every rank."""
    for part in model.modules():
        if type(part).__name__.endswith(("Layer", "Block")):
            fully_shard(part)
    return fully_shard(model)


def main(folder):
    for family in ("qwen2_vl", "idefics3"):
        plain = tiny_vlm(family)
        for wrap, cuts in ((DistributedDataParallel, 1), (shard, 2)):
            model = copy.deepcopy(plain)
            wrapped = wrap(model)
            config = make_config(
                f"{folder}/{family}", 64, packing={"max_sequences_per_bin": 2}, mb_spec={"n_mbs": cuts}
            )
            pictures = []
            for batch in PackedLoader(config, model=wrapped):
                for part in batch.micro_batches() if cuts > 1 else [batch]:
                    (model_loss(wrapped, part) * 2).backward()
                both = [None, None]
                dist.all_gather_object(both, (batch.keys, batch.num_pictures))
                pictures.append(sorted(count for _, count in both))
                actual = take_gradients(model)
                if wrap is shard:
                    actual = {name: gradient.full_tensor() for name, gradient in actual.items()}
                expected = one_by_one(plain, family, both[0][0] + both[1][0])[1]
                torch.testing.assert_close(actual, expected, atol=3e-5, rtol=1e-4)
            assert sorted(pictures) == [[0, 0], [0, 1]]
    for wrap in (DistributedDataParallel, shard):
        check_ranks_without_a_sound(folder, wrap)
    print("all held", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=200))
    main(sys.argv[1])
    dist.destroy_process_group()
