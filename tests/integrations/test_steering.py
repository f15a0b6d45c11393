"""The trainers with set weights and with phases' batch sizes, and the numbers of their steps."""

import itertools
import json

import lightning
import pytest
import torch
from transformers import TrainerCallback

from streampack import PackedLoader
from streampack.errors import ConfigError
from streampack.integrations.lightning import PackedDataModule
from streampack.integrations.trainer import PackedTrainer
from streampack.report.course import walk_course
from streampack.report.step import describe_step, trace_pieces
from streampack.report.target import open_target
from tests.integrations.test_changing_runs import blend, sources  # noqa: F401
from tests.integrations.test_lightning import fit, saver
from tests.plan.support import restored
from tests.support import endlessly

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]
WARM_UP = [{"tokens": 150, "global_batch_size": 1}, {}]


class Recording(PackedTrainer):
    steps: dict

    def training_step(self, model, inputs, *args):
        self.steps.setdefault(self.state.global_step + 1, []).extend(inputs["packed_batch"].keys)
        return super().training_step(model, inputs, *args)


class AfterSteps(TrainerCallback):
    def __init__(self, actions):
        self.actions = actions

    def on_step_end(self, args, state, control, **_):
        self.actions.get(state.global_step, lambda: None)()


def test_inspect_finds_a_trainers_steps_through_accumulation_and_changes(make_trainer, sources, tmp_path):  # noqa: F811
    steps = {}

    def train(config, checkpoint=None, **settings):
        loader = PackedLoader(config)
        actions = {2: lambda: loader.set_weights({"a": 1, "b": 5}), 4: lambda: loader.skip(1)}
        options = {"train_dataset": loader, "allow_changes": True, "callbacks": [AfterSteps(actions)]}
        trainer = make_trainer(Recording, options=options, save_strategy="steps", save_steps=6, **settings)
        trainer.steps = steps
        trainer.train(checkpoint and str(tmp_path / checkpoint))

    first = blend(sources, loader={"batch_size": None}, epoch_tokens=330, phases=WARM_UP)
    train(first, max_steps=6, gradient_accumulation_steps=3, per_device_train_batch_size=2)
    second = blend(sources, "ac", {"batch_size": None}, epoch_tokens=400, phases=WARM_UP)
    train(second, "checkpoint-6", max_steps=12, gradient_accumulation_steps=2, per_device_train_batch_size=3)
    target = open_target(
        second | {"storage": {"cache_dir": tmp_path / "other"}}, state=tmp_path / "checkpoint-12"
    )
    assert {
        n: [each.key for each in describe_step(target, n, None)[0].records] for n in range(1, 13)
    } == steps
    assert target.checkpoint.epoch > 3


def test_a_trainer_finishes_an_epoch_that_new_weights_have_lengthened(make_trainer, sources):  # noqa: F811
    config = blend(sources, epoch_tokens=500)
    config["packing"]["max_sequences_per_bin"] = 1
    config["data"]["sources"][0] |= {"where": "length > 24", "weight": 99}
    config["data"]["sources"][1] |= {"where": "length < 16"}
    loader, plain = PackedLoader(config), PackedLoader(config)
    before, callback = len(loader), AfterSteps({2: lambda: loader.set_weights({"b": 1})})
    trainer = make_trainer(
        Recording, options={"train_dataset": loader, "callbacks": [callback]}, max_steps=16
    )
    trainer.steps = {}
    trainer.train()
    expected = list(itertools.islice(plain, 4))
    plain.set_weights({"b": 1})
    assert len(plain) > before + 4 and loader.epoch == 1
    expected += itertools.islice(endlessly(plain), loader.stats.batches - 4)
    assert [*itertools.chain(*trainer.steps.values())] == [key for batch in expected for key in batch.keys]


def test_a_trainer_takes_the_phases_batch_sizes(make_trainer, sources):  # noqa: F811
    phases = [{"tokens": 100, "global_batch_size": 1}, {"tokens": 300, "global_batch_size": 3}]
    loader = PackedLoader(config := blend(sources, loader={"batch_size": None}, phases=phases))
    trainer = make_trainer(Recording, options={"train_dataset": loader}, gradient_accumulation_steps=1)
    trainer.steps = {}
    trainer.train()
    assert list(trainer.steps.values()) == [batch.keys for batch in PackedLoader(config)]
    assert trainer.state.global_step == trainer.state.max_steps
    with pytest.raises(ConfigError, match="each phase has its own"):
        make_trainer(options={"train_dataset": loader}, per_device_train_batch_size=2).train()


@pytest.mark.parametrize(("accumulate", "first_steered"), [(1, 3), (2, 4)])
def test_lightning_takes_new_weights_from_its_next_step(sources, tmp_path, accumulate, first_steered):  # noqa: F811
    class Steering(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.accumulate_grad_batches = accumulate  # as its scheduler does, after a batch was read

        def on_train_batch_end(self, trainer, module, output, batch, number):
            if (trainer.current_epoch, number) == (0, 2):
                trainer.datamodule.loader.set_weights({"b": 1})

    config = blend(sources, epoch_tokens=350, phases=WARM_UP)
    callbacks = [Steering(), saver(tmp_path, every_n_train_steps=1)]
    module, plain = fit(PackedDataModule(config), saver=callbacks, max_epochs=2), PackedLoader(config)
    expected = list(itertools.islice(plain, first_steered))
    plain.set_weights({"b": 1})
    assert module.keys == [batch.keys for batch in [*expected, *plain, *plain]]

    def state_after(steps):
        return torch.load(tmp_path / f"{steps}.ckpt", weights_only=False)["PackedDataModule"]

    resumed = restored(config, state_after(first_steered // accumulate))
    assert resumed.peek().keys == module.keys[first_steered]
    last = module.places[-1][2]
    (file := tmp_path / "state.json").write_text(json.dumps(state_after(last + 1)))
    assert [
        (step.number, [each.key for each in trace_pieces(batch.target, batch.by_rank[0].pieces)])
        for step in walk_course(open_target(config, state=file), 0, last)
        for batch in step.batches
    ] == [(place[2], keys) for place, keys in zip(module.places, module.keys, strict=True)]
