"""Hugging Face's Trainer, alone or under torchrun.

python examples/train_trainer.py --out runs/trainer [--resume runs/trainer/checkpoint-100]
"""

import torch
from common import make_model, make_optimizer, make_trainer_parser, parse
from transformers import TrainingArguments

import streampack
from streampack.integrations.trainer import PackedTrainer


def main(argv=None):
    args = parse(make_trainer_parser(__doc__), argv)
    model = make_model(args.vocab_size)
    settings = TrainingArguments(
        args.out,
        num_train_epochs=args.epochs,
        gradient_accumulation_steps=2,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=args.save_every,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    with streampack.PackedLoader(args.config) as loader:
        trainer = PackedTrainer(
            model, settings, train_dataset=loader, optimizers=(make_optimizer(model), None)
        )
        trainer.train(resume_from_checkpoint=args.resume)
    return trainer


if __name__ == "__main__":
    main()
