"""What each rank runs under context parallelism, and its truth from samples that are run one by one."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import ParallelismConfig
from tokenizers import Tokenizer, models
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import LlamaForSequenceClassification, PreTrainedTokenizerFast, TrainingArguments

import streampack
from benchmarks.models import disturb
from benchmarks.tiny_models import tiny_model
from streampack import PackedDataset, PackedLoader
from streampack.batch.means import EXPONENTS
from streampack.errors import ConfigError, InputError
from streampack.integrations._neftune import noise_hook
from streampack.integrations.attention import context_part
from streampack.integrations.loss import packed_loss
from streampack.integrations.trainer import PackedTrainer
from tests.media.pictures.models import tiny_vlm, write_samples
from tests.models import toys
from tests.models.test_trees import write_unranked_groups
from tests.service.workers import Worker, remote
from tests.sharded import whole_weights
from tests.support import make_config, write_lengths

WIDTH = 31  # which no number of ranks divides
ALONE = {"rank": 0, "world_size": 1}
SCALED_BY_SLOT = {"no_rope_layers": [0, 0], "floor_scale": 64, "attention_chunk_size": 4096}
SOURCE_WEIGHTS = [1, 2]
PASSES = {"mb_spec": {"max_tokens_per_mb": WIDTH}}
WEIGHTED = {"weighted": True, "mean": "sqrt"}


def write_data(folder):
    """Two steps of four packs, the last with filler. Some samples lie in every part of their row."""
    write_lengths(folder / "a", [31, 2, 20, 9, 1, 14])
    write_lengths(folder / "b", [25, 3, 30])
    write_unranked_groups(folder / "groups", 6)


def config_of(folder, weighted=False, mean="token", trees=False, **sections):
    loader = {"global_batch_size": 4, "loss_mean": mean}
    if trees:
        return make_config(folder / "groups", 47, packing={"share_prefix": True}, loader=loader, **sections)
    sources = [
        {"name": name, "path": str(folder / name), "loss_weight": weight if weighted else 1}
        for name, weight in zip("ab", SOURCE_WEIGHTS, strict=True)
    ]
    return make_config(sources, WIDTH, loader=loader, **sections)


def mesh_of(**sizes):
    sizes = sizes or {"cp": dist.get_world_size()}
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def small(architecture="llama", attention=None, **changes):
    model = tiny_model(architecture, attention, **{"num_hidden_layers": 2} | changes)
    with torch.no_grad():
        disturb(model)  # so that a token which misses its past shows
    return model.eval() if architecture == "gpt2" else model  # which has dropout


def cross_entropy(logits, targets, smoothing=0.0):
    return F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)


def one_by_one(model, config, token_loss=cross_entropy):
    """Each step's loss, and each source's plain mean over all steps. The steps' gradients add up."""
    config = streampack.load_config(config)
    exponent, losses, by_source = EXPONENTS[config.loader.loss_mean], [], [[], []]
    for batch in PackedLoader(config, **ALONE):
        losses.append(step_one_by_one(model, batch, config, exponent, token_loss, by_source))
    return losses, [torch.cat(each).mean().item() for each in by_source if each]


def step_one_by_one(model, batch, config, exponent, token_loss, by_source):
    samples, total, divisor = batch.samples(), 0, 0
    rows = zip(samples["input_ids"].unbind(), samples["labels"].unbind(), batch.source_ids, strict=True)
    for ids, labels, source in rows:
        if count := int((trains := labels[1:] >= 0).sum()):
            logits = model(input_ids=ids[None]).logits[0, :-1][trains]
            by_source[source].append(cross_entropy(logits, ids[1:][trains]).detach())
            weight = config.data.sources[source].loss_weight / count**exponent
            total += weight * token_loss(logits, ids[1:][trains]).sum()
            divisor += count ** (1 - exponent)
    (total / divisor).backward()
    return total.item() / divisor


def gradients(model):
    return [
        each.full_tensor() if hasattr(each, "full_tensor") else each
        for each in (weight.grad for weight in model.parameters())
    ]


def assert_same_gradients(model, truth):
    torch.testing.assert_close(gradients(model), gradients(truth), atol=2e-5, rtol=1e-4)


def checkpointed(model, mesh):
    model.gradient_checkpointing_enable()
    return model


def with_ddp(model, mesh):
    return DistributedDataParallel(checkpointed(model, mesh))


def with_fsdp(model, mesh):
    for part in [*model.model.layers, model]:
        fully_shard(part, mesh=mesh)
    return model


def with_tensor_parallelism(model, mesh):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    for layer in model.model.layers:
        parallelize_module(layer, mesh["tp"], plan | {"self_attn.o_proj": RowwiseParallel()})
    return model


def with_plain_fsdp(model, mesh):
    return with_fsdp(model, None)


def check_backward(folder, model=(), sizes=(), wrap=checkpointed, is_probed=True, as_dataset=False, **data):
    """The losses and gradients are those of the samples alone, and the model sees only its part."""
    model, config, mesh = small(**dict(model)), config_of(folder, **data), mesh_of(**dict(sizes))
    truth, widths = copy.deepcopy(model), []
    if data.get("trees"):  # whose packs are others than those of unshared groups
        batches = PackedLoader(config, **ALONE, model=copy.deepcopy(model))
        expected = [step_one_by_one(truth, each, batches.config, 0, cross_entropy, [[]]) for each in batches]
    else:
        expected = one_by_one(truth, config)[0]
    wrapped = wrap(model, mesh)
    loader = (PackedDataset if as_dataset else PackedLoader)(
        config, mesh=mesh, model=wrapped if is_probed else None
    )
    assert loader.input_form.takes_trees == bool(data.get("trees"))
    if is_probed:
        model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: widths.append(ids[0].shape[1]))
    batches = DataLoader(loader, batch_size=None, num_workers=1) if as_dataset else loader
    assert [streampack.backward(wrapped, batch).item() for batch in batches] == pytest.approx(expected, 1e-5)
    assert_same_gradients(model, truth)
    assert max(widths, default=0) <= -(-config["packing"]["max_input_seq_length"] // mesh["cp"].size())


def check_compiled(folder):
    """With fixed shapes, nothing is compiled after the first pass."""
    model, graphs = small(num_hidden_layers=1), []
    config = config_of(folder, mb_spec={"max_tokens_per_mb": WIDTH, "static": True})
    truth = copy.deepcopy(model)
    one_by_one(truth, config)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for batch in PackedLoader(config, mesh=mesh_of(), model=compiled):
        streampack.backward(compiled, batch)
    assert len(graphs) == 1, len(graphs)
    assert_same_gradients(model, truth)


def check_data_worker(folder):
    config, url = config_of(folder), [None]
    model, truth = small(), small()
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 0:
            worker = Worker(folder / "worker", config)
            stack.enter_context(worker.process)
            stack.callback(worker.process.kill)
            url = [worker.ready().url]
        dist.broadcast_object_list(url, 0)
        with PackedLoader(remote(config, *url), mesh=mesh_of(), model=model) as loader:
            losses = [streampack.backward(model, batch).item() for batch in loader]
        dist.barrier()
    assert losses == pytest.approx(one_by_one(truth, config)[0], 1e-5)
    assert_same_gradients(model, truth)


def check_noise(folder):
    """NEFTune's noise on a part is bounded by each sample's whole length."""
    batch, embeddings = PackedLoader(config_of(folder), mesh=mesh_of()).peek(), torch.nn.Embedding(1, 1)
    embeddings.neftune_noise_alpha = 100
    part = context_part(batch)
    noise = noise_hook(lambda: batch)(embeddings, None, torch.zeros(*part.input_ids.shape, 10_000))
    lengths = batch.cu_seqlens.diff().repeat_interleave(batch.cu_seqlens_padded.diff()).view(4, WIDTH)
    bounds = F.pad(lengths.rsqrt().where(lengths > 0, 0), (0, 1)).chunk(2, 1)[dist.get_rank()]
    torch.testing.assert_close(noise.abs().amax(2), bounds, atol=0, rtol=0.01)


def check_refused_data(folder):
    pictures = folder / f"pictures-{dist.get_rank()}"
    with pytest.raises(ConfigError, match="pictures, which context parallelism would cut apart"):
        PackedLoader(
            make_config(write_samples(pictures, "llava"), 128), mesh=mesh_of(), model=tiny_vlm("llava")
        )
    with pytest.raises(ConfigError, match="its head reads whole samples"):
        PackedLoader(config_of(folder), mesh=mesh_of(), model=LlamaForSequenceClassification(small().config))


class Overriding(PackedTrainer):
    def compute_loss(self, *given, **options):
        return super().compute_loss(*given, **options)


def trainer_of(kind):
    """Its class, that of its arguments, and what else it needs. TRL is slow to import."""
    if kind != "sft":
        return {"plain": PackedTrainer, "subclass": Overriding}[kind], TrainingArguments, {}
    from trl import SFTConfig

    from streampack.integrations.sft_trainer import PackedSFTTrainer

    words = Tokenizer(models.WordLevel({"end": 0}, unk_token="end"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
    return PackedSFTTrainer, SFTConfig, {"processing_class": tokenizer}


def check_trainer(
    folder, kind="plain", sizes=(), by_arguments=False, stand_ins=contextlib.nullcontext, arguments=(), **data
):
    """An evaluation, and one step over the epoch's two batches, by SGD with a rate of 1."""
    trainer_class, arguments_class, more = trainer_of(kind)
    settings = dict(arguments)
    model, config = small(), config_of(folder, **PASSES, **data)
    truth, smoothing = copy.deepcopy(model), settings.get("label_smoothing_factor", 0)
    whole = streampack.load_config(config, ["loader.global_batch_size=8"])
    (loss,), by_source = one_by_one(truth, whole, functools.partial(cross_entropy, smoothing=smoothing))
    torch.optim.SGD(truth.parameters(), lr=1).step()
    settings |= {"max_steps": 1, "gradient_accumulation_steps": 2, "logging_steps": 1, "bf16": False}
    settings |= {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "save_strategy": "no"}
    settings |= {"report_to": "none", "ddp_backend": "gloo", "include_num_input_tokens_seen": "non_padding"}
    if by_arguments:
        settings["parallelism_config"] = ParallelismConfig(**dict(sizes))
    with stand_ins():
        args = arguments_class(str(folder / "out"), **{"use_cpu": True} | settings)
        loader = PackedLoader(config, mesh=None if by_arguments else mesh_of(**dict(sizes)))
        trainer = trainer_class(model, args, train_dataset=loader, eval_dataset=PackedLoader(config), **more)
        trainer.train()
        weights = whole_weights(model)
        evaluated = trainer.evaluate()
    log, tokens = trainer.state.log_history[0], sum(each.num_tokens for each in PackedLoader(whole, **ALONE))
    assert [log[name] for name in ("loss", "loss/a", "loss/b")] == pytest.approx([loss, *by_source], 1e-4)
    assert log["num_input_tokens_seen"] == log.get("num_tokens", tokens) == tokens
    torch.testing.assert_close(weights, whole_weights(truth), atol=2e-5, rtol=0)
    (loss,), by_source = one_by_one(truth, whole, functools.partial(cross_entropy, smoothing=smoothing))
    losses = [evaluated[name] for name in ("eval_loss", "eval_loss/a", "eval_loss/b")]
    assert losses == pytest.approx([loss, *by_source], 1e-4)
    assert all(each.input_form.takes_parts for each in (loader, trainer.eval_dataset))


def check_refused_trainers(folder):
    from streampack.integrations.preference import PackedDPOTrainer

    with streampack.ShardWriter(pairs := folder / f"pairs-{dist.get_rank()}") as writer:
        answers = [{"input_ids": [5, 6, last], "loss_mask": [0, 1, 1]} for last in (7, 8)]
        writer.write({"sequences": answers})
    args = TrainingArguments(str(folder / "out"), max_steps=1, use_cpu=True, ddp_backend="gloo")
    for kind, config, mesh, more, message in [
        (
            PackedTrainer,
            config_of(folder),
            mesh_of(),
            {"compute_loss_func": print},
            "miss the token after it",
        ),
        (PackedTrainer, config_of(folder), mesh_of(tp=2), {}, "Trainer averages gradients over 2"),
        (PackedDPOTrainer, make_config(pairs), mesh_of(), {}, "needs whole samples"),
    ]:
        with pytest.raises(ConfigError, match=message):
            kind(small(), args=args, train_dataset=PackedLoader(config, mesh=mesh), **more).train()


def check_lightning(folder):
    import lightning

    from streampack.integrations.lightning import PackedDataModule

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = small()

        def training_step(self, batch):
            return streampack.model_loss(self.model, batch) * self.trainer.world_size

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    module, truth, config = Module(), small(), config_of(folder)
    one_by_one(truth, streampack.load_config(config, ["loader.global_batch_size=8"]))
    torch.optim.SGD(truth.parameters(), lr=1).step()
    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2}
    trainer = lightning.Trainer(max_steps=1, barebones=True, default_root_dir=folder, **settings)
    trainer.fit(module, datamodule=(data := PackedDataModule(config, cp_size=2)))
    assert data.loader.input_form.takes_parts
    torch.testing.assert_close(whole_weights(module), whole_weights(truth), atol=2e-5, rtol=0)


def check_own_loop(folder):
    """The shares of all ranks add up, by each of the ways to a loss."""
    model, config, mesh = checkpointed(small(), None), config_of(folder, **PASSES), mesh_of()
    truth = copy.deepcopy(model)
    expected, by_source = one_by_one(truth, config)
    totals, sums, counts = [], 0, 0
    for batch in PackedLoader(config, mesh=mesh, model=model):
        totals.append(torch.zeros(4))
        for micro in batch.micro_batches():
            (share := streampack.model_loss(model, micro)).backward()
            inputs, part = micro.model_inputs(), context_part(micro)
            with torch.no_grad():
                output = model(**inputs, num_items_in_batch=micro.global_loss_tokens)
            slots, targets, weights = micro.loss_targets()
            logits = output.logits.flatten(0, 1)
            by_targets = (weights * cross_entropy(logits[slots], targets)).sum()
            by_part = (part.weights.flatten() * cross_entropy(logits, part.targets.flatten())).sum()
            assert torch.equal(part.input_ids, inputs["input_ids"])
            totals[-1] += torch.stack([share.detach(), output.loss, by_targets, by_part])
            sums += streampack.loss_by_source(output.logits, micro) * micro.global_source_loss_tokens
        counts += batch.global_source_loss_tokens
    for tensor in (*totals, sums, *gradients(model)):
        dist.all_reduce(tensor)
    torch.testing.assert_close(torch.stack(totals), torch.tensor(expected)[:, None].expand(-1, 4))
    assert (sums / counts).tolist() == pytest.approx(by_source, 1e-5)
    assert_same_gradients(model, truth)


def check_router(folder, sees_logits):
    """With routers that give every expert the same, their term is 2 on any part, and a step has it once."""
    losses = []
    for weight in (0.0, 1.0):
        model = small("mixtral", output_router_logits=True, router_aux_loss_coef=weight)
        for layer in model.model.layers:
            layer.mlp.gate.weight.data.zero_()
        if sees_logits:  # then the term comes from the model's own loss
            model.lm_head.register_forward_hook(lambda *_: None)
        config = config_of(folder, **WEIGHTED, **PASSES)
        losses.append(
            [streampack.backward(model, each).item() for each in PackedLoader(config, mesh=mesh_of())]
        )
    expected = one_by_one(model, config)[0]
    assert losses == [pytest.approx(expected, 1e-5), pytest.approx([each + 2 for each in expected], 1e-5)]


def check_refused_models(folder):
    config, mesh = config_of(folder), mesh_of()
    hybrid = small("lfm2", layer_types=["conv", "full_attention"])
    for model, problem in [
        (hybrid, "it needs padded rows"),
        (toys.WithSeqIdx(), "no transformers model"),
        (small("gemma2", "eager"), "that supports sdpa"),
        (small("llama4_text", **SCALED_BY_SLOT), "past slot 64 of a row"),
        (with_shifted_tokens(small()), "a part of a row gets other results"),
    ]:
        attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
        with pytest.raises(ConfigError, match=f"cannot take context parallelism: .*{problem}"):
            PackedLoader(config, mesh=mesh, model=model)
        assert attention is None or model.config._attn_implementation == attention
    with pytest.raises(ConfigError, match="cannot take context parallelism"):
        streampack.backward(hybrid, PackedLoader(config, mesh=mesh).peek())


def with_shifted_tokens(model):
    """Each token gets a little of the one before it in its sample, which packed rows allow."""

    def shift(_, arguments, inputs):
        hidden, follows = arguments[0], inputs["position_ids"][..., None] > 0
        return (hidden + F.pad(hidden, (0, 0, 1, -1)) * follows,), inputs

    model.model.layers[1].register_forward_pre_hook(shift, with_kwargs=True)
    return model


def check_refused_uses(folder):
    config, mesh, model = config_of(folder), mesh_of(), small()
    with pytest.raises(ConfigError, match="Pass model= to the loader"):
        PackedLoader(config, mesh=mesh).peek().model_inputs()
    batch = PackedLoader(config, mesh=mesh, model=model).peek()
    for use in (
        lambda: streampack.model_logprobs(model, batch),
        lambda: streampack.token_logprobs(torch.zeros(4, 16, 256), batch),
        lambda: packed_loss(torch.zeros(4, 16, 256), batch),
    ):
        with pytest.raises(ConfigError, match="needs whole samples"):
            use()
    with pytest.raises(InputError, match="parts would not see each other"):
        model(**batch.model_inputs() | {"attention_mask": None})
    alone = DistributedDataParallel(model, process_group=mesh_of(dp=1, cp=2)["dp"].get_group())
    with pytest.raises(ConfigError, match="gradients are reduced over 1"):
        streampack.backward(alone, batch)
    reseeded = PackedLoader(config_of(folder, data={"seed": dist.get_rank()}), mesh=mesh)
    with pytest.raises(ConfigError, match="need equal batches, but theirs differ"):
        streampack.backward(small(), reseeded.peek())
