"""What each of two ranks runs: the Trainer, through steps in which one rank or both have no picture."""

import sys
from pathlib import Path

import torch
from transformers import TrainingArguments

from examples.common import make_optimizer
from streampack import PackedLoader
from streampack.integrations.trainer import PackedTrainer
from tests.media.pictures.models import tiny_vlm
from tests.support import make_config

FAMILY = "qwen2_vl"


def config_in(folder, micro_batches=1):
    sections = {"packing": {"max_sequences_per_bin": 2}, "mb_spec": {"n_mbs": micro_batches}}
    return make_config(folder / "data", 64, loader={"global_batch_size": 2}, **sections)


def main(folder):
    args = TrainingArguments(
        str(folder),
        num_train_epochs=1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,  # so that a rank which skips the vision tower fails
        ddp_timeout=200,
    )
    results = []
    for micro_batches in (1, 2):
        model, loader = tiny_vlm(FAMILY), PackedLoader(config_in(folder, micro_batches))
        PackedTrainer(model, args, train_dataset=loader, optimizers=(make_optimizer(model), None)).train()
        results.append(model.state_dict())
    torch.save(results, folder / f"rank-{args.process_index}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
