"""Every trainer learns from pictures as a loop over single samples does."""

import lightning
import pytest
import torch

from examples.common import make_optimizer
from streampack import PackedLoader, model_loss
from streampack.errors import StateError
from streampack.integrations.lightning import PackedDataModule
from streampack.integrations.sft_trainer import PackedSFTTrainer
from streampack.integrations.trainer import PackedTrainer
from tests.examples.launch import free_port, run_python
from tests.integrations import picture_ranks
from tests.media.pictures.models import one_by_one, tiny_vlm, write_samples
from tests.media.pictures.processors import tiny_processor
from tests.support import make_config

pytestmark = pytest.mark.slow


def course(family, folder):
    """A config, and the weights after its first epoch."""
    config = make_config(
        write_samples(folder / "data", family), 96, loader={"batch_size": 1}, mb_spec={"n_mbs": 2}
    )
    return config, weights_after_an_epoch(family, config)


def weights_after_an_epoch(family, config, has_blanks=False):
    """In a step of text alone, momentum moves the vision tower only if a blank picture has run it."""
    model = tiny_vlm(family)
    optimizer = make_optimizer(model)
    for batch in PackedLoader(config):
        gradients = one_by_one(model, family, batch.keys)[1]
        for name, weight in model.named_parameters():
            weight.grad = gradients[name] if has_blanks or gradients[name].any() else None
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.filterwarnings("error:The samples have the fields")
@pytest.mark.parametrize(
    ("kind", "family"),
    [(PackedTrainer, "llava"), *((PackedSFTTrainer, each) for each in ("qwen2_5_vl", "idefics3", "gemma3"))],
)
def test_trainers_train_and_resume(kind, family, make_trainer, tmp_path):
    config, expected = course(family, tmp_path)
    settings = {"num_train_epochs": 1, "gradient_accumulation_steps": 1, "lr_scheduler_type": "constant"}
    for checkpoint in (None, str(tmp_path / "checkpoint-1")):
        options = {"train_dataset": PackedLoader(config), "eval_dataset": PackedLoader(config)}
        options["processing_class"] = (
            tiny_processor(family) if family != "qwen2_5_vl" else tiny_processor(family).tokenizer
        )
        model = tiny_vlm(family)
        trainer = make_trainer(
            kind, model=model, options=options, save_strategy="steps", save_steps=1, **settings
        )
        trainer.train(checkpoint)
        assert trainer.state.global_step > 1 and not trainer.train_dataset.input_form.is_padded
        torch.testing.assert_close(model.state_dict(), expected, atol=1e-4, rtol=0)
    assert 0 < trainer.evaluate()["eval_loss"] < 8
    last = tmp_path / f"checkpoint-{trainer.state.global_step}"
    torch.testing.assert_close(type(model).from_pretrained(last).state_dict(), model.state_dict())
    if kind is PackedTrainer:
        model.save_pretrained(last, state_dict=dict(list(model.state_dict().items())[1:]))
        with pytest.raises(StateError, match="has no weight"):
            trainer.train(str(last))


@pytest.mark.long
def test_the_trainer_learns_the_same_on_two_ranks_of_which_one_has_no_picture(tmp_path):
    write_samples(tmp_path / "data", picture_ranks.FAMILY, [0, 1, 4, 7, 9, 12])
    config = picture_ranks.config_in(tmp_path)
    steps = zip(*(PackedLoader(config, rank=rank, world_size=2) for rank in range(2)), strict=True)
    assert sorted(sorted(batch.num_pictures for batch in step) for step in steps) == [[0, 0], [0, 1]]
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"
    script = "-m", picture_ranks.__name__, tmp_path
    run_python(*torchrun, "--master-port", free_port(), *script, GLOO_SOCKET_IFNAME="lo")
    expected = weights_after_an_epoch(picture_ranks.FAMILY, config, has_blanks=True)
    for rank in range(2):
        saved = torch.load(tmp_path / f"rank-{rank}.pt")
        torch.testing.assert_close(saved, [expected, expected], atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightning_trains(tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny_vlm("gemma3")

        def training_step(self, batch):
            assert not batch.input_form.is_padded
            return sum(model_loss(self.model, micro) for micro in batch.micro_batches())

        def configure_optimizers(self):
            return make_optimizer(self.model)

    (config, expected), module = course("gemma3", tmp_path), Module()
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(
        module, datamodule=PackedDataModule(config)
    )
    torch.testing.assert_close(module.model.state_dict(), expected, atol=1e-4, rtol=0)
