"""What each of two ranks runs for sound, in the processes that the tests for pictures start."""

import copy

import torch
import torch.distributed as dist

import streampack
from tests.media.pictures.models import take_gradients
from tests.media.sounds.files import SOUND, chat, processor, saved, sweep, tiny_model, write
from tests.support import make_config


def check_ranks_without_a_sound(folder, wrap):
    records = [chat(audio=saved(sweep(0.5))), *(chat(question="Hello" * count) for count in (1, 2, 3))]
    folder = write(f"{folder}/sounds-{wrap.__name__}-{dist.get_rank()}", processor(), records)
    model, counts = copy.deepcopy(plain := tiny_model()), []
    wrapped, packing = wrap(model), {"max_sequences_per_bin": 1}
    loader = streampack.PackedLoader(make_config(folder, 128, packing=packing), model=wrapped)
    config = make_config(folder, 128, packing=packing, loader={"batch_size": 2})
    alone = streampack.PackedLoader(config, rank=0, world_size=1)
    for batch, whole in zip(loader, alone, strict=True):
        streampack.backward(wrapped, batch)
        streampack.model_loss(plain, whole).backward()
        actual = {
            name: getattr(each, "full_tensor", each.clone)() for name, each in take_gradients(model).items()
        }
        torch.testing.assert_close(actual, take_gradients(plain), atol=3e-5, rtol=1e-4)
        counts.append(int((whole.input_ids == SOUND).any(1).sum()))
    assert sorted(counts) == [0, 1]
