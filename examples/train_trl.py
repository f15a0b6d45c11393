"""TRL's SFTTrainer, alone or under torchrun.

python examples/train_trl.py --out runs/trl [--resume runs/trl/checkpoint-100]
"""

import torch
from common import make_model, make_optimizer, make_trainer_parser, parse
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig

import streampack
from streampack.integrations.sft_trainer import PackedSFTTrainer


def main(argv=None):
    args = parse(make_trainer_parser(__doc__), argv)
    model = make_model(args.vocab_size)
    # TRL saves a tokenizer with the model, and encodes nothing with it here. Pass your model's own.
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel({"<end>": 0}, "<end>")), eos_token="<end>"
    )
    settings = SFTConfig(
        args.out,
        num_train_epochs=args.epochs,
        gradient_accumulation_steps=2,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=args.save_every,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to="none",
    )
    with streampack.PackedLoader(args.config) as loader:
        trainer = PackedSFTTrainer(
            model,
            settings,
            train_dataset=loader,
            processing_class=tokenizer,
            optimizers=(make_optimizer(model), None),
        )
        trainer.train(resume_from_checkpoint=args.resume)
    return trainer


if __name__ == "__main__":
    main()
