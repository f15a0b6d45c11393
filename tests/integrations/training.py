"""A small dataset that holds every awkward step, and the plain loop that all trainers must equal."""

import dataclasses
import functools
import os

import numpy as np
import torch
import torch.nn.functional as F

from examples.common import make_model, make_optimizer
from streampack import PackedLoader, load_config
from tests.support import expected_labels, make_config, make_samples, random_lengths, write_dataset

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

VOCAB_SIZE = 256
EPOCHS = 3


def _make_samples():
    samples = make_samples(random_lengths(20, longest=24))
    for sample in samples[::2]:
        sample["loss_mask"] = np.zeros_like(sample["loss_mask"])
    return {sample["__key__"]: sample for sample in samples}


SAMPLES = _make_samples()


def write_course(folder):
    """A config with epochs of 5, 6 and 5 steps, filler, and steps without a loss token, also in pairs."""
    samples = list(SAMPLES.values())
    write_dataset(folder, [samples[:10], samples[10:]])
    for seed in range(1000):
        config = make_config(
            folder,
            width=32,
            data={"seed": seed},
            packing={"algorithm": "concatenative", "make_sequence_length_divisible_by": 2},
            loader={"global_batch_size": 2},
            mb_spec={"max_tokens_per_mb": 24, "n_mbs": 2},
        )
        with PackedLoader(config) as loader:
            epochs = [[batch.keys for batch in loader] for _ in range(EPOCHS)]
        if (
            [len(batches) for batches in epochs] == [5, 6, 5]
            and loader.stats.filler_packs
            and 0 in map(count_loss_tokens, updates_of(epochs, 2)[1:-1])
        ):
            return config
    raise AssertionError("no seed gives the awkward steps")


def planned_batches(config, epochs=EPOCHS):
    """For each epoch, the keys of each step's global batch."""
    with PackedLoader(load_config(config, ["loader.endless=false"]), rank=0, world_size=1) as loader:
        return [[batch.keys for batch in loader] for _ in range(epochs)]


def updates_of(epochs, accumulate=1):
    """The keys of each optimizer step. An epoch's last takes the batches that are left."""
    return [
        [key for keys in batches[at : at + accumulate] for key in keys]
        for batches in epochs
        for at in range(0, len(batches), accumulate)
    ]


def count_loss_tokens(keys):
    return sum(label != -100 for key in keys for label in expected_labels(SAMPLES[key]))


def summed_loss(model, sample):
    """Of one sample, run alone."""
    logits = model(input_ids=torch.tensor(sample["input_ids"]).long()[None]).logits[
        0, -len(sample["input_ids"]) :
    ]
    return F.cross_entropy(logits[:-1], torch.tensor(expected_labels(sample))[1:], reduction="sum")


def mean_loss(model, keys):
    return sum(summed_loss(model, SAMPLES[key]) for key in keys) / max(count_loss_tokens(keys), 1)


@dataclasses.dataclass(frozen=True)
class Run:
    losses: list
    weights: dict

    def assert_matches(self, losses, weights, after=0):
        """`losses` are those of the steps that follow step `after`."""
        np.testing.assert_allclose(losses, self.losses[after:], atol=2e-5, equal_nan=False)
        torch.testing.assert_close(dict(weights), self.weights, atol=2e-5, rtol=0)


def train_one_by_one(updates, decay=False):
    """No packing, no micro-batches and no ranks. SGD, unlike Adam, shows a loss of the wrong scale."""
    return _train_one_by_one(tuple(map(tuple, updates)), decay)


@functools.cache
def _train_one_by_one(updates, decay):
    return train_model_one_by_one(make_model(VOCAB_SIZE), updates, decay)


def train_model_one_by_one(model, updates, decay=False):
    optimizer, losses = make_optimizer(model), []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - decay * step / len(updates))
    for keys in updates:
        loss = mean_loss(model, keys)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return Run(losses, dict(model.state_dict()))


def logged_losses(trainer, after=0):
    """From a Hugging Face trainer, whose history includes that of its checkpoint."""
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][after:]
