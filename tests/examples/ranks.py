"""What each rank of test_ranks runs: every trainer's example, whole and resumed, in one launch."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from streampack import PackedLoader
from tests.examples.launch import call_example, printed_losses
from tests.integrations.training import EPOCHS, VOCAB_SIZE, logged_losses

# The example and its flags, the batches in a step, and its checkpoints' names.
RUNS = {
    "ddp": (["train_torchrun"], 1, "step-{}"),
    "fsdp": (["train_torchrun", "--fsdp"], 1, "step-{}"),
    "accelerate": (["train_accelerate"], 1, "step-{}"),
    "trainer": (["train_trainer"], 2, "checkpoint-{}"),
    "trl": (["train_trl"], 2, "checkpoint-{}"),
    "lightning": (["train_lightning"], 1, "step-{}.ckpt"),
}
# By the batches in a step: the start, the end of the first epoch, and the inside of the second.
STARTS = {1: (0, 5, 8), 2: (0, 3, 4)}


def run(folder, name, after):
    """The losses and the weights of a run from the checkpoint of step `after`."""
    command, accumulate, checkpoint = RUNS[name]
    config, out = folder / "config.json", folder / name
    flags = ["--config", config, "--vocab-size", VOCAB_SIZE, "--epochs", EPOCHS, "--out", out]
    flags += ["--resume", out / checkpoint.format(after)] if after else ["--save-every", 1]
    result, printed = call_example(*command, *flags)
    if accumulate == 1:
        outcome, model = {"losses": printed_losses(printed)}, result
    else:
        outcome, model = {"losses": logged_losses(result, after)}, result.model
        outcome["eval_loss"] = result.evaluate(PackedLoader(config))["eval_loss"]
    return outcome | {"weights": get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))}


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    dist.init_process_group("gloo")
    for name, (_, accumulate, _) in RUNS.items():
        for after in STARTS[accumulate]:
            results[name, after] = run(folder, name, after)
            AcceleratorState._reset_state(reset_partial_state=True)
            dist.barrier()
    torch.save(results, folder / f"rank-{dist.get_rank()}.pt")
    dist.destroy_process_group()
