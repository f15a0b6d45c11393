"""The trainers with phases, changes on resume, and the loss of each source."""

import itertools

import lightning
import pytest
import torch
from transformers import TrainingArguments

from examples.common import make_model
from streampack import PackedLoader, ShardWriter, loss_by_source
from streampack.errors import StateError
from streampack.integrations.lightning import PackedDataModule
from streampack.integrations.preference import PackedDPOTrainer
from streampack.integrations.sft_trainer import PackedSFTTrainer
from streampack.integrations.trainer import PackedTrainer
from tests.groups import logprobs_alone
from tests.integrations.test_lightning import Recorder
from tests.integrations.training import VOCAB_SIZE
from tests.plan.support import config_of
from tests.support import keys_of, make_config, make_samples, random_lengths, write_dataset

PHASES = [{"tokens": 300, "weights": {"a": 1}}, {"tokens": 500, "max_input_seq_length": 64}]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {}
    for name in "abc":
        samples = make_samples(random_lengths(60, seed=ord(name)), name)
        samples = [sample | {"input_ids": sample["input_ids"] % VOCAB_SIZE} for sample in samples]
        folders[name] = write_dataset(tmp_path_factory.mktemp(name), [samples])
    return folders


def blend(sources, names="ab", loader=(), **data):
    own = {name: (sources[name], {"weight": 1}) for name in names}
    return config_of(own, 32, {"batch_size": 2, **dict(loader)}, **data) | {"mb_spec": {"n_mbs": 2}}


def by_hand(model, batches):
    """Each source's mean loss, from its samples run one by one."""
    losses = {}
    for batch in batches:
        rows = batch.samples()
        for at, key in enumerate(batch.keys):
            own = -logprobs_alone(model, rows["input_ids"][at])[rows["labels"][at] != -100]
            losses.setdefault(key[0], []).append(own.detach())
    return {name: pytest.approx(torch.cat(own).mean().item(), 1e-4) for name, own in losses.items()}


@pytest.mark.parametrize("kind", [PackedTrainer, PackedSFTTrainer])
def test_the_logs_have_each_sources_loss(make_trainer, sources, kind):
    config, held = blend(sources, holdout=0.3), blend(sources, holdout=0.3, split="validation")
    loaders = {"train_dataset": PackedLoader(config), "eval_dataset": PackedLoader(held)}
    trainer = make_trainer(kind, options=loaders, max_steps=1)
    trainer.train()
    first, evaluated = trainer.state.log_history[0], trainer.evaluate()
    assert {name: first[f"loss/{name}"] for name in "ab"} == by_hand(
        make_model(VOCAB_SIZE), itertools.islice(PackedLoader(config), 2)
    )
    assert {name: evaluated[f"eval_loss/{name}"] for name in "ab"} == by_hand(
        trainer.model, PackedLoader(held)
    )


def test_a_resumed_run_logs_the_sources_that_it_kept_apart(make_trainer, sources, tmp_path):
    def make(paths, steps):
        loader = PackedLoader(make_config(paths, 32, loader={"batch_size": 2}))
        options = {"train_dataset": loader, "allow_changes": True}
        return make_trainer(options=options, max_steps=steps, save_strategy="steps", save_steps=1)

    (first := make([{"path": sources[name], "weight": 1} for name in "ab"], 1)).train()
    second = make([sources[name] for name in "ab"], 2)
    assert len(second.train_dataset.source_names) == 1
    second.train(str(tmp_path / "checkpoint-1"))
    logged = {key for key in second.state.log_history[1] if key.startswith("loss/")}
    assert logged == {f"loss/{name}" for name in first.train_dataset.source_names}


def test_shares_of_each_sources_loss_add_up_over_micro_batches(sources):
    model, batch = make_model(VOCAB_SIZE), PackedLoader(blend(sources, loader={"batch_size": 5})).peek()
    shares = [
        loss_by_source(model(**micro.model_inputs(labels=False)).logits, micro)
        for micro in batch.micro_batches()
    ]
    assert dict(zip("ab", sum(shares).tolist(), strict=True)) == by_hand(model, [batch])


@pytest.mark.parametrize("endless", [False, True])
def test_training_ends_with_the_last_phase_and_resumes_under_changes_only_if_allowed(
    make_trainer, sources, tmp_path, endless
):
    def make(names, **options):
        loader = PackedLoader(blend(sources, names, {"endless": endless}, phases=PHASES))
        return make_trainer(
            options={"train_dataset": loader} | options,
            gradient_accumulation_steps=1,
            save_strategy="steps",
            save_steps=7,
            max_steps=loader.count_run_steps() if endless else -1,
        )

    (first := make("ab")).train()
    assert first.state.global_step == first.train_dataset.count_run_steps() > 8
    with pytest.raises(StateError, match=r"source c is new.*allow_changes=True"):
        make("abc").train(str(tmp_path / "checkpoint-7"))
    (second := make("abc", allow_changes=True)).train(str(tmp_path / "checkpoint-7"))
    consumed = second.train_dataset.stats.consumed
    assert consumed["c"].tokens and abs(sum(own.tokens for own in consumed.values()) - 800) < 128
    assert second.state.global_step == second.state.max_steps


@pytest.mark.parametrize("endless", [False, True])
def test_training_stops_when_the_data_is_spent(make_trainer, sources, endless):
    loader = PackedLoader(config_of({"a": (sources["a"], {"max_passes": 1})}, 128, {"endless": endless}))
    with pytest.warns(UserWarning, match="every source has had its max_passes"):
        make_trainer(options={"train_dataset": loader}, max_steps=50).train()
    assert loader.stats.samples == 60


def test_the_dpo_trainer_logs_each_sources_loss_with_a_stored_reference_across_phases(tmp_path):
    for name in "ab":
        with ShardWriter(tmp_path / name) as writer:
            for n in range(8):
                writer.write({"sequences": [{"input_ids": [1, n + 2, ord(name) % 9, end]} for end in (3, 4)]})
    phases = [{"tokens": 32}, {"tokens": 96, "max_input_seq_length": 16}]
    loader = PackedLoader(config_of({name: tmp_path / name for name in "ab"}, 8, phases=phases))
    args = TrainingArguments(
        str(tmp_path), use_cpu=True, logging_steps=1, report_to="none", learning_rate=0.01
    )
    trainer = PackedDPOTrainer(
        make_model(VOCAB_SIZE), args, train_dataset=loader, precompute_ref_log_probs=True
    )
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert logs[0]["loss/a"] == pytest.approx(0.6931, abs=1e-3) and logs[1]["loss/a"] != logs[1]["loss/b"]
    assert (logs[1]["loss/a"] + logs[1]["loss/b"]) / 2 == pytest.approx(logs[1]["loss"], abs=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightning_resumes_under_changes_only_if_allowed(sources, tmp_path):
    def fit(names, steps, checkpoint=None, **options):
        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        trainer, module = lightning.Trainer(accelerator="cpu", max_steps=steps, **quiet), Recorder()
        trainer.fit(
            module, datamodule=PackedDataModule(blend(sources, names), **options), ckpt_path=checkpoint
        )
        trainer.save_checkpoint(tmp_path / f"{names}.ckpt")
        return [key for keys in module.keys for key in keys]

    before = fit("ab", 4)
    assert before == keys_of(itertools.islice(PackedLoader(blend(sources)), 4))
    with pytest.raises(StateError, match="allow_changes=True"):
        fit("ac", 8, tmp_path / "ab.ckpt")
    after = fit("ac", 8, tmp_path / "ab.ckpt", allow_changes=True)
    assert {key[0] for key in after} == {"a", "c"} and not set(before) & set(after)
