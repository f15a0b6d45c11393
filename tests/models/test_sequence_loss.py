"""Classification and reward heads against sequences run one by one. As a script, it is one of two ranks."""

import contextlib
import copy
import json
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from streampack import (
    MicroBatchSpec,
    PackedDataset,
    PackedLoader,
    ShardWriter,
    backward,
    model_loss,
    pack_batch,
    sequence_logits,
)
from streampack.errors import ConfigError, InputError
from tests.examples.launch import free_port, run_python
from tests.models.steps import flat, sgd, train
from tests.sharded import deepspeed_on_cpus, run_cases, whole_weights, zero_config
from tests.support import make_config

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")

TEXTS = [f"review {'very ' * (number % 4)}{number}" for number in range(7)]
PAIRS = [
    {"prompt": f"Question {number}?", "chosen": "Yes" + "!" * number, "rejected": "No.", "margin": number / 4}
    for number in range(5)
]
OWN_RECORDS = [{"input_ids": [5, 6, 7, 8][:length], "label": length % 2} for length in (2, 3, 4)]


def classifier(kind="llama", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {} if kind in ("gpt2", "bert") else {"num_key_value_heads": 2, "head_dim": 8}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=266, **sizes | settings)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()


def config_of(folder, records, share_prefix=False, batch_size=8, **prepare):
    path = folder / "data.jsonl"
    if not path.exists():
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return {
        "prepare": {"tokenizer": "bytes", **prepare},
        "data": {"sources": str(path)},
        "packing": {"max_input_seq_length": 64, "share_prefix": share_prefix},
        "loader": {"global_batch_size": batch_size},
        "mb_spec": {"max_tokens_per_mb": 64},
    }


def labelled(folder, name="label", label=lambda number: number % 2, **options):
    records = [{"text": text, name: label(number)} for number, text in enumerate(TEXTS)]
    return config_of(folder, records, keep=[name], **options)


def paired(folder, **options):
    return config_of(folder, PAIRS, side="both", keep=["margin"], **options)


def rows_of(batch):
    return [ids[None] for ids in batch.samples()["input_ids"].unbind()]


def alone(model, batch):
    return torch.cat([model(input_ids=ids).logits for ids in rows_of(batch)])


def gradients(model):
    taken = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return taken


def outcome(model, loss):
    if loss.requires_grad:
        loss.backward()
    return loss.detach(), gradients(model)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-5, rtol=1e-4)


def own_loss(model, batch, name):
    pairs = zip(rows_of(batch), batch.samples()[name].tolist(), strict=True)
    return torch.stack([model(input_ids=ids, labels=torch.tensor([label])).loss for ids, label in pairs])


def pair_loss(model, batch):
    scores = alone(model, batch)[:, 0]
    return -F.logsigmoid(scores[0::2] - scores[1::2] - batch.samples()["margin"][0::2].float()).mean()


def test_a_mean_that_goes_by_tokens_is_refused(tmp_path):
    config, model = labelled(tmp_path), classifier()
    config["loader"]["loss_mean"] = "sqrt"
    with pytest.raises(ConfigError, match="loss_mean"):
        backward(model, PackedLoader(config, model=model).peek())


@pytest.mark.parametrize("smooths", [True, False])
def test_the_trainer_refuses_a_loss_over_tokens(tmp_path, smooths):
    from streampack.integrations.trainer import PackedTrainer

    args = transformers.TrainingArguments(
        str(tmp_path / "run"), label_smoothing_factor=0.1 * smooths, report_to="none", use_cpu=True
    )
    loss, loader = None if smooths else lambda *_, **__: 0, PackedLoader(labelled(tmp_path))
    with pytest.raises(ConfigError, match="one result for each sequence"):
        PackedTrainer(classifier(), args, train_dataset=loader, compute_loss_func=loss).train()


class MeanPooling(transformers.LlamaForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, **more):
        scores = self.score(self.model(input_ids, attention_mask=attention_mask, **more).last_hidden_state)
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        pooled = (scores * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return transformers.modeling_outputs.SequenceClassifierOutput(logits=pooled)


class MeanOverPadding(MeanPooling):
    def forward(self, input_ids, attention_mask=None, **more):
        return super().forward(input_ids, **more)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "is_padded"),
    [
        (classifier, False),
        (lambda: classifier("qwen3", pad_token_id=None, num_labels=1), False),
        (lambda: classifier("gpt2", pad_token_id=ord("3")), False),
        (lambda: with_lora(classifier("qwen2")), False),
        (lambda: classifier("bert"), True),
        (lambda: MeanPooling(classifier().config), True),
    ],
)
def test_each_sequence_gets_the_logits_that_it_gets_alone(tmp_path, make, is_padded):
    model = make()
    pad = model.config.pad_token_id
    batch = PackedLoader(labelled(tmp_path), model=model).peek()
    assert batch.input_form.is_padded == is_padded
    for each in (batch, *batch.micro_batches()):
        assert_same(sequence_logits(model, each), alone(model, each))
    assert model.config.pad_token_id == pad


@pytest.mark.parametrize("padded", [False, True])
def test_a_pad_token_that_ends_each_text_is_passed_over_as_the_model_does(tmp_path, padded):
    loader = PackedLoader(labelled(tmp_path))
    model = classifier(pad_token_id=int(rows_of(loader.peek())[0][0, -1]))
    loader.set_model(model, padded=padded)
    assert_same(sequence_logits(model, loader.peek()), alone(model, loader.peek()))


def test_models_that_cannot_take_the_rows_are_refused(tmp_path):
    packed = PackedLoader(labelled(tmp_path)).peek()
    for probe in (True, False):
        with pytest.raises(ConfigError, match="padded rows"):
            model_loss(classifier("bert"), packed, probe=probe)
    with pytest.raises(ConfigError, match="No input form is right"):
        PackedLoader(labelled(tmp_path), model=MeanOverPadding(classifier().config))


@pytest.mark.parametrize(
    ("name", "label", "settings"),
    [
        ("label", lambda number: number % 3, {"num_labels": 3}),
        ("labels", lambda number: number % 3, {"num_labels": 3, "kind": "bert"}),
        ("score", lambda number: number / 3, {"num_labels": 1}),
        ("label", lambda number: [number / 3, -1.0], {"problem_type": "regression"}),
        ("labels", lambda number: [float(number % 2), 1.0, 0.0], {"num_labels": 3}),
    ],
)
def test_labels_give_the_gradient_of_the_models_own_loss(tmp_path, name, label, settings):
    model, own = classifier(**settings), classifier(**settings)
    batch = PackedLoader(labelled(tmp_path, name, label), model=model).peek()
    assert batch.micro_batch_count > 1
    texts = [bytes(ids[0][ids[0] < 256].tolist()).decode() for ids in rows_of(batch)]
    labels = [torch.tensor([label(TEXTS.index(text))]) for text in texts]
    losses = [own(input_ids=ids, labels=each).loss for ids, each in zip(rows_of(batch), labels, strict=True)]
    assert_same(outcome(model, backward(model, batch)), outcome(own, sum(losses) / len(TEXTS)))
    assert model.config.problem_type == own.config.problem_type


def test_a_records_weight_multiplies_its_loss_and_names_are_classes(tmp_path):
    records = [{"text": "a", "label": "bad", "loss_weight": 3}, {"text": "bc", "label": "good"}]
    model = classifier(id2label={0: "bad", 1: "good"}, label2id={"bad": 0, "good": 1})
    batch = PackedLoader(config_of(tmp_path, records, keep=["label"]), model=model).peek()
    labels = torch.tensor([name == "good" for name in batch.samples()["label"].tolist()]).long()
    losses = F.cross_entropy(alone(model, batch), labels, reduction="none")
    assert_same(model_loss(model, batch), (losses * (3 - 2 * labels)).mean())


def test_records_in_memory_train_too():
    model = classifier()
    (micro,), _ = pack_batch(OWN_RECORDS, MicroBatchSpec(max_tokens_per_mb=64), model=model)
    assert_same(model_loss(model, micro), own_loss(model, micro, "label").mean())


@pytest.mark.slow
@pytest.mark.parametrize("share_prefix", [False, True])
def test_pairs_give_the_bradley_terry_gradient(tmp_path, share_prefix):
    model = with_lora(classifier(num_labels=1))
    batch = PackedLoader(paired(tmp_path, share_prefix=share_prefix), model=model).peek()
    assert batch.is_tree == share_prefix
    assert_same(outcome(model, backward(model, batch)), outcome(model, pair_loss(model, batch)))


@pytest.mark.parametrize("name", ["label", "score"])
def test_a_field_of_a_whole_pair_rates_neither_answer_in_a_datasets_batch(tmp_path, name):
    with ShardWriter(tmp_path) as writer:
        writer.write({"sequences": [{"input_ids": [5, 6]}, {"input_ids": [5, 7]}], name: 1})
    model, (batch,) = classifier(num_labels=1), PackedDataset(make_config(tmp_path, 8))
    chosen, rejected = alone(model, batch)[:, 0]
    assert_same(model_loss(model, batch), -F.logsigmoid(chosen - rejected))


def test_two_scored_answers_are_learnt_only_once_the_user_has_chosen_how(tmp_path):
    records = [{"prompt": "Name a tree.", "completions": ["Ivy.", "Oak."], "scores": [0.5, 2.0]}]
    model = classifier(num_labels=1)
    batch = PackedLoader(config_of(tmp_path, records, share_prefix=True), model=model).peek()
    with pytest.raises(ConfigError, match='problem_type="regression"'):
        model_loss(model, batch)
    model.config.problem_type = "regression"
    assert_same(model_loss(model, batch), own_loss(model, batch, "score").mean())


@pytest.mark.parametrize(
    ("record", "keep", "message"),
    [
        ({"text": "a", "label": 1}, [], r"prepare\.keep.*label"),
        ({"text": "a", "label": 2}, ["label"], "from 0 to 1"),
        ({"text": "a", "label": -100}, ["label"], "from 0 to 1"),
        ({"text": "a", "score": 0.5}, ["score"], "whole number"),
        ({"text": "a", "label": "good"}, ["label"], "label2id"),
        ({"text": "a", "label": [1, 0, 1]}, ["label"], "a list of 2 numbers"),
        ({"text": "a", "label": 1, "score": 0}, ["label", "score"], "fields="),
        ({"input_ids": [5, 6], "label": [0, 1]}, ["label"], "per_sample"),
        ({"prompt": "a", "completions": ["b", "c"]}, [], "num_labels=1"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*label")
def test_a_wrong_label_is_refused_with_its_mend(tmp_path, record, keep, message):
    batch = PackedLoader(config_of(tmp_path, [record], keep=keep)).peek()
    with pytest.raises((ConfigError, InputError), match=message):
        model_loss(classifier(), batch, probe=False)


def arguments(kind, folder, **more):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    plain = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1, "logging_steps": 1}
    return kind(str(folder / "out"), **quiet | plain | more)


def train_one_step(model, folder, config):
    from streampack.integrations.trainer import PackedTrainer

    args = arguments(transformers.TrainingArguments, folder, gradient_accumulation_steps=4)
    trainer = PackedTrainer(
        model, args, train_dataset=PackedLoader(config), eval_dataset=PackedLoader(config)
    )
    return trainer.evaluate()["eval_loss"], trainer.train().training_loss


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*eval_dataset")
def test_the_trainer_takes_the_step_of_trls_reward_trainer(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    model = classifier(num_labels=1)
    theirs, batch = copy.deepcopy(model), PackedLoader(paired(tmp_path)).peek()
    rows = [ids[0].tolist() for ids in rows_of(batch)]
    margins = batch.samples()["margin"][0::2].tolist()
    pairs = datasets.Dataset.from_dict(
        {"chosen_ids": rows[0::2], "rejected_ids": rows[1::2], "margin": margins}
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    args = arguments(trl.RewardConfig, tmp_path, per_device_train_batch_size=len(PAIRS))
    expected = trl.RewardTrainer(theirs, args, train_dataset=pairs, processing_class=tokenizer).train()
    losses = train_one_step(model, tmp_path, paired(tmp_path, share_prefix=True, batch_size=1))
    assert_same(losses, (expected.training_loss,) * 2)
    assert_same(model.state_dict(), theirs.state_dict())


def on_two_ranks(folder):
    config, model = labelled(folder), classifier()
    loss = backward(model, PackedLoader(config, model=model).peek())
    yield "bare", outcome(model, loss)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    records = OWN_RECORDS[1:] if torch.distributed.get_rank() else OWN_RECORDS[:1]
    micros, _ = pack_batch(records, MicroBatchSpec(max_tokens_per_mb=64), model=wrapped)
    yield "own batches", outcome(model, backward(wrapped, micros))
    model = classifier()
    yield "trainer", (train_one_step(model, folder, labelled(folder, batch_size=2)), model.state_dict())


@pytest.mark.slow
@pytest.mark.long
def test_two_ranks_train_as_on_sequences_run_one_by_one(tmp_path):
    model, batch = classifier(), PackedLoader(labelled(tmp_path)).peek()
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    run_python(*launcher, "-m", "tests.models.test_sequence_loss", tmp_path)
    loss, grads = outcome(model, own_loss(model, batch, "label").mean())
    stepped = {name: weight - 0.1 * grads[name] for name, weight in model.state_dict().items()}
    (joined,), _ = pack_batch(OWN_RECORDS, MicroBatchSpec(max_tokens_per_mb=64))
    single = outcome(model, own_loss(model, joined, "label").mean())
    for rank in range(2):
        results = torch.load(tmp_path / f"rank-{rank}.pt")
        assert_same(results["bare"], (loss, grads))
        assert_same(results["own batches"], single)
        assert_same(results["trainer"], ((loss.item(),) * 2, stepped))


def sharded_step(folder, stage):
    """Under a stage of ZeRO, or else under FSDP2."""
    model = classifier()
    optimizer = None
    with deepspeed_on_cpus() if stage else contextlib.nullcontext():
        if stage:
            import deepspeed

            settings = zero_config(stage) | {
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": 1,
            }
            wrapped = optimizer = deepspeed.initialize(model=model, optimizer=sgd(model), config=settings)[0]
        else:
            from torch.distributed.fsdp import fully_shard

            mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
            wrapped = [fully_shard(module, mesh=mesh) for module in (*model.model.layers, model)][-1]
        loader = PackedLoader(labelled(folder), model=wrapped)
        assert not loader.input_form.is_padded
        return train(wrapped, loader, optimizer), whole_weights(wrapped)


@pytest.mark.slow
@pytest.mark.sharded
def test_a_sharded_head_trains_as_on_sequences_run_one_by_one(tmp_path):
    model, batch = classifier(), PackedLoader(labelled(tmp_path)).peek()
    (loss := own_loss(model, batch, "label").mean()).backward()
    sgd(model).step()
    outcomes = run_cases(tmp_path, {stage: partial(sharded_step, tmp_path, stage) for stage in (None, 3)})
    for each in outcomes.values():
        for result in each.values():
            assert_same(tuple(result), ([loss.item()], flat(model)))


if __name__ == "__main__":
    root = Path(sys.argv[1])
    torch.save(dict(on_two_ranks(root)), root / f"rank-{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
