"""Lightning, alone or under DDP. `streampack.backward` runs the micro-batches and adds up the ranks.

Under Lightning's FSDP or DeepSpeed, loop over `batch.micro_batches()` instead, and call `manual_backward`
with each one's `streampack.model_loss` times the number of ranks.

torchrun --nproc-per-node 2 examples/train_lightning.py --out runs/lit [--resume runs/lit/step-100.ckpt]
"""

import os

import lightning
from common import make_model, make_optimizer, make_trainer_parser, parse
from lightning.pytorch.callbacks import ModelCheckpoint

import streampack
from streampack.integrations.lightning import PackedDataModule


class LanguageModel(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.automatic_optimization = False

    def training_step(self, batch):
        loss = streampack.backward(self.model, batch, scaler=self.trainer.scaler)
        optimizer = self.optimizers()
        optimizer.step()
        optimizer.zero_grad()
        self.print(f"step {self.global_step} loss {loss:.6f}")

    def configure_optimizers(self):
        return make_optimizer(self.model)


def main(argv=None):
    args = parse(make_trainer_parser(__doc__), argv)
    module = LanguageModel(make_model(args.vocab_size))
    saver = ModelCheckpoint(
        args.out,
        "step-{step}",
        every_n_train_steps=args.save_every,
        save_top_k=-1,
        auto_insert_metric_name=False,
    )
    trainer = lightning.Trainer(
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_epochs=args.epochs,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, datamodule=PackedDataModule(args.config, model=module.model), ckpt_path=args.resume)
    return module.model


if __name__ == "__main__":
    main()
