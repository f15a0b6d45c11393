"""Two ranks with NCCL alone, which takes no tensor on the host. They share one card, as two machines."""

import copy
import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import TrainingArguments

import streampack
from streampack import MicroBatchSpec, PackedLoader
from streampack.integrations.grpo import PackedGRPOTrainer
from streampack.integrations.preference import PackedDPOTrainer
from streampack.integrations.trainer import PackedTrainer
from tests import context_parallel as split
from tests.cuda.support import DEVICE, ON_DEVICE, relative_error
from tests.examples import ranks as examples
from tests.groups import tiny_model
from tests.integrations import pairs, rollouts
from tests.integrations.training import planned_batches, train_one_by_one, updates_of, write_course
from tests.sharded import run_cases, whole_weights, zero_config

FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}


def check_backward(folder, wrap, sizes=None, precision=None):
    truth = split.small(num_key_value_heads=2)
    config = split.config_of(folder, **split.PASSES, **split.WEIGHTED)
    mesh = sizes and init_device_mesh(DEVICE, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    wrapped = wrap(model := copy.deepcopy(truth).to(DEVICE), mesh)
    with torch.autocast(DEVICE, precision, enabled=precision is not None):
        loader = PackedLoader(config, DEVICE, mesh=mesh, model=wrapped)
        losses = [streampack.backward(wrapped, batch).item() for batch in loader]
    assert losses == pytest.approx(split.one_by_one(truth, config)[0], 5e-3 if precision else 1e-5)
    assert relative_error(split.gradients(model), split.gradients(truth)) < (0.05 if precision else 1e-4)


def check_example(folder, name):
    config, accumulate = json.loads((folder / "config.json").read_text()), examples.RUNS[name][1]
    expected = train_one_by_one(updates_of(planned_batches(config), accumulate))
    for after in examples.STARTS[accumulate][:2]:
        outcome = examples.run(folder, name, after)
        if dist.get_rank() == 0:
            weights = {name: weight.cpu() for name, weight in outcome["weights"].items()}
            expected.assert_matches(outcome["losses"], weights, after)
        dist.barrier()


def check_trainer(folder, **arguments):
    """One step over the epoch's two batches, by SGD with a rate of 1."""
    model, truth, config = split.small(), split.small(), split.config_of(folder, **split.PASSES)
    (loss,), by_source = split.one_by_one(
        truth, streampack.load_config(config, ["loader.global_batch_size=8"])
    )
    torch.optim.SGD(truth.parameters(), lr=1).step()
    settings = pairs.SETTINGS | ON_DEVICE | {"gradient_accumulation_steps": 2} | arguments
    trainer = PackedTrainer(
        model, TrainingArguments(folder / "out", **settings), train_dataset=PackedLoader(config)
    )
    trainer.train()
    log = trainer.state.log_history[0]
    assert [log[name] for name in ("loss", "loss/a", "loss/b")] == pytest.approx([loss, *by_source], 1e-4)
    assert relative_error(whole_weights(model), whole_weights(truth)) < 1e-5


def check_lightning(folder):
    import lightning

    from streampack.integrations.lightning import PackedDataModule

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = split.small()

        def training_step(self, batch):
            return streampack.model_loss(self.model, batch) * self.trainer.world_size

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    module, truth, config = Module(), split.small(), split.config_of(folder)
    split.one_by_one(truth, streampack.load_config(config, ["loader.global_batch_size=8"]))
    torch.optim.SGD(truth.parameters(), lr=1).step()
    settings = {"accelerator": DEVICE, "devices": 1, "num_nodes": 2, "accumulate_grad_batches": 2}
    trainer = lightning.Trainer(
        max_steps=1, barebones=True, strategy="ddp", default_root_dir=folder, **settings
    )
    trainer.fit(module, datamodule=PackedDataModule(config))
    assert relative_error(whole_weights(module), whole_weights(truth)) < 1e-5


def check_pack_batch(folder):
    records = [{"input_ids": list(range(1, 9))}] * (1 + 5 * dist.get_rank())
    micros, _ = streampack.pack_batch(records, MicroBatchSpec(16), process_group=dist.group.WORLD)
    assert (len(micros), micros[0].global_loss_tokens) == (3, 7 * 7)


def check_dpo(folder, precompute=False, **arguments):
    args = TrainingArguments(str(folder / "dpo"), **pairs.SETTINGS | ON_DEVICE | arguments)
    options = {"train_dataset": pairs.pair_loader(folder / "pairs", batch_size=5)}
    trainer = PackedDPOTrainer(
        tiny_model(), tiny_model(seed=1), args, precompute_ref_log_probs=precompute, **options
    )
    trainer.train()
    assert relative_error(whole_weights(trainer.model), torch.load(folder / "dpo.pt")) < 1e-4


def check_grpo(folder, **arguments):
    from accelerate.state import AcceleratorState
    from trl import GRPOTrainer

    runs = []
    for kind in (PackedGRPOTrainer, GRPOTrainer):
        trainer = rollouts.make_trainer(kind, folder / "model", beta=0.1, **ON_DEVICE | arguments)
        runs.append(rollouts.train(trainer, is_sharded=bool(arguments)))
        AcceleratorState._reset_state(reset_partial_state=True)
    rollouts.assert_same(*runs)


HALF = {"precision": torch.bfloat16}
CASES = {
    "bare": partial(check_backward, wrap=split.checkpointed),
    "ddp": partial(check_backward, wrap=split.with_ddp, **HALF),
    "fsdp": partial(check_backward, wrap=split.with_plain_fsdp),
    "cp": partial(check_backward, wrap=split.checkpointed, sizes={"cp": 2}),
    "cp, fsdp": partial(check_backward, wrap=split.with_fsdp, sizes={"cp": 2}, **HALF),
    "tp": partial(check_backward, wrap=split.with_tensor_parallelism, sizes={"dp": 1, "tp": 2}, **HALF),
    "pack_batch": check_pack_batch,
    **{
        f"example {name}": partial(check_example, name=name)
        for name in ("ddp", "fsdp", "accelerate", "trainer", "trl")
    },
    "trainer, fsdp": partial(check_trainer, **FSDP),
    "dpo": check_dpo,
    "dpo, stored reference": partial(check_dpo, precompute=True),
    "dpo, fsdp": partial(check_dpo, **FSDP),
    "grpo": check_grpo,
    "grpo, fsdp": partial(check_grpo, **FSDP),
    "lightning": check_lightning,
    "trainer, zero-2": partial(check_trainer, deepspeed=zero_config(2)),
    "trainer, zero-3": partial(check_trainer, deepspeed=zero_config(3)),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, given = tmp_path_factory.mktemp("nccl"), pairs.make_pairs()
    split.write_data(folder)
    (folder / "config.json").write_text(json.dumps(write_course(folder / "course")))
    pairs.write_pairs(folder / "pairs", given)
    (trainer := pairs.trl_trainer(tiny_model(), tiny_model(seed=1), given, folder)).train()
    torch.save(whole_weights(trainer.model), folder / "dpo.pt")
    rollouts.save_model(folder / "model")
    return run_cases(folder, {name: partial(case, folder) for name, case in CASES.items()}, backend="nccl")


@pytest.mark.timeout(900)  # the first waits for all cases
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_what_one_gives(outcomes, case):
    assert outcomes[case].values() == [None, None]
