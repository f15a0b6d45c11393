"""Training on one GPU, beside padded batches and TRL's packing: python -m benchmarks.gpu [--tiny]

The model and the samples are random, so nothing is downloaded. Each contender trains a new stock model with
the shape of Llama 3.2 1B, bf16 weights and AdamW, on about the same tokens a step. `--tiny` does the same at
a size for a CPU, without the contenders that need a GPU.
"""

import argparse
import dataclasses
import functools
import gc
import itertools
import sys
import tempfile
import time

import datasets
import tokenizers
import torch
import transformers
import trl
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.microbatch import jagged_batch
from benchmarks.timing import race, standard_lengths, table
from benchmarks.training import own_backward, pad, random_samples, write_samples
from streampack import PackedLoader, backward, partition_tensor_dict
from streampack.models import flash
from streampack.models.attention import packed_attention
from streampack.models.varlen import has_kernel, without_cudnn
from streampack.packing.karmarkar_karp import balanced_partitions


@dataclasses.dataclass(frozen=True)
class Size:
    model: dict
    width: int  # of a row, and so of a packed pass
    rows: int  # of a step
    steps: int
    warm_up: int
    seconds: float = 30  # after which a contender's warm-up ends, and after which its timed steps do


def llama(vocabulary, hidden, intermediate, layers, heads, key_heads):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate}
    return sizes | {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }


FULL = Size(llama(128_256, 2048, 8192, 16, 32, 8), width=4096, rows=8, steps=12, warm_up=3)
TINY = Size(llama(64, 16, 16, 1, 2, 1), width=128, rows=2, steps=2, warm_up=1)
PADDED_ROWS = 4  # of a forward pass


def make_model(size, device):
    torch.manual_seed(0)
    settings = {"max_position_embeddings": size.width, "use_cache": False, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(**settings, **size.model)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=dtype)


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def moved(inputs, device):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}


def make_loader(folder, size, device=None, model=None):
    config = {"data": {"sources": folder}, "packing": {"max_input_seq_length": size.width}}
    config |= {"loader": {"batch_size": size.rows}, "mb_spec": {"max_tokens_per_mb": size.width}}
    return PackedLoader(config, device, model=model)


# A contender runs a step's passes, and then yields its real tokens.
def padded(model, samples, folder, size, *, grouped):
    lengths = [len(sample["input_ids"]) for sample in samples]
    count = max(1, round(size.rows * size.width * len(samples) / sum(lengths) / PADDED_ROWS)) * PADDED_ROWS
    order = list(range(len(samples)))
    if grouped:  # in stretches so short that the timed steps hold samples of every length
        random = torch.Generator().manual_seed(0)
        order = get_length_grouped_indices(lengths, count, mega_batch_mult=4, generator=random)
    for first in range(0, len(order), count):
        step = [samples[at] for at in order[first : first + count]]
        passes = (pad(step[at : at + PADDED_ROWS]) for at in range(0, len(step), PADDED_ROWS))
        tokens = sum(len(sample["input_ids"]) for sample in step)
        with without_cudnn(model.lm_head.weight):  # it would build a plan for each new width
            own_backward(model, (moved(inputs, model.device) for inputs in passes), tokens - len(step))
        yield tokens


def flash_attention(module, query, key, value, mask, *, sequences, scaling, **_):
    """Stands in for the package flash-attn, with torch's build of the same kernel."""
    tensors = (each[0].transpose(0, 1) for each in (query, key, value))
    return flash.forward(*tensors, sequences, scaling, 0.0)[0][None], None


def with_boundaries(inputs, device):
    positions = inputs["position_ids"][0]
    bounds = torch.cat([(positions == 0).nonzero()[:, 0], torch.tensor([len(positions)])]).int()
    longest, bounds = int(bounds.diff().max()), bounds.to(device)
    return inputs | {"sequences": flash.Sequences(bounds, bounds, longest, longest, -1)}


def trl_packing(model, samples, folder, size, *, attention):
    """The batches and the loss of `SFTTrainer(packing=True)`."""
    transformers.AttentionInterface.register("fused", flash_attention)
    model.set_attn_implementation(attention)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    dataset = datasets.Dataset.from_dict({"input_ids": [sample["input_ids"].tolist() for sample in samples]})
    settings = {"packing": True, "max_length": size.width, "per_device_train_batch_size": 1}
    settings |= {"bf16": False, "gradient_checkpointing": False, "use_cpu": model.device.type == "cpu"}
    arguments = trl.SFTConfig(f"{folder}-trl", report_to="none", **settings)
    trainer = trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    rows = iter(trainer.train_dataset.shuffle(seed=0))
    while step := list(itertools.islice(rows, size.rows)):
        passes = [trainer.data_collator([row]) for row in step]
        loss_tokens = sum(int((inputs["labels"] != -100).sum()) for inputs in passes)
        for inputs in passes:
            inputs = with_boundaries(inputs, model.device) if attention == "fused" else inputs
            trainer.compute_loss(
                model, moved(inputs, model.device), num_items_in_batch=loss_tokens
            ).backward()
        yield sum(len(row["input_ids"]) for row in step)


def packed(model, samples, folder, size, *, own_attention):
    with make_loader(folder, size, model.device, model) as loader:
        for batch in loader:
            if own_attention:
                passes = (micro.model_inputs() for micro in batch.micro_batches())
                own_backward(model, passes, batch.global_loss_tokens)
            else:
                backward(model, batch)
            yield batch.num_tokens


CONTENDERS = {
    "streampack.backward": functools.partial(packed, own_attention=False),
    "packed, with the model's own sdpa and loss": functools.partial(packed, own_attention=True),
    "TRL's packing, with sdpa": functools.partial(trl_packing, attention="sdpa"),
    "padded, shuffled": functools.partial(padded, grouped=False),
    "padded, grouped by length": functools.partial(padded, grouped=True),
}
ON_A_GPU_ONLY = {
    "TRL's packing, with FlashAttention 2": functools.partial(trl_packing, attention="fused"),
    "TRL's packing, with FlexAttention": functools.partial(trl_packing, attention="flex_attention"),
}


def train(contender, samples, folder, size, device):
    """The timed steps, their real tokens a second, and the peak of all steps' memory."""
    model = make_model(size, device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    steps = contender(model, samples, folder, size)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    for count in (size.warm_up, size.steps):
        began, tokens = now(device), []
        for step_tokens in itertools.islice(steps, count):
            optimizer.step()
            optimizer.zero_grad()
            tokens.append(step_tokens)
            if time.perf_counter() - began > size.seconds:
                break
        seconds = now(device) - began
    steps.close()
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise RuntimeError("The weights are not finite.")
    peak = (
        f"{torch.cuda.max_memory_allocated(device) / 2**30:.1f}" if device.type == "cuda" else "not measured"
    )
    return [len(tokens), f"{sum(tokens) / seconds:,.0f}", peak]


def training_rows(samples, folder, size, device):
    for name, contender in (CONTENDERS | (ON_A_GPU_ONLY if device.type == "cuda" else {})).items():
        try:
            figures = train(contender, samples, folder, size, device)
        except torch.OutOfMemoryError:
            figures = [0, "", "out of memory"]
        print(f"{name}: {figures}", file=sys.stderr, flush=True)  # so that a later error loses no figure
        yield [name, *figures]
        gc.collect()
        torch.cuda.empty_cache()


def batch_rows(folder, size, device):
    with make_loader(folder, size) as loader:
        batch = next(iter(loader))
    batch = batch.pin_memory() if device.type == "cuda" else batch
    on_device, lengths = batch.to(device), standard_lengths(8 * size.rows).clip(max=size.width)
    jagged, parts = jagged_batch(lengths.tolist()).to(device), balanced_partitions(lengths, 8).tolist()
    work = {
        f"move a batch of {batch.input_ids.numel():,} slots": lambda: batch.to(device, non_blocking=True),
        f"cut it into {batch.micro_batch_count} micro-batches": on_device.micro_batches,
        f"partition {len(lengths)} rows of 6 jagged fields in 8": lambda: partition_tensor_dict(
            jagged, parts
        ),
    }
    return [[name, f"{1000 * seconds:.2f}"] for name, seconds in race(work, 21, lambda: now(device)).items()]


def describe_model(size, device):
    model = make_model(size, device)
    heads = model.config.num_attention_heads, *[model.config.num_key_value_heads] * 2
    tensors = [
        torch.empty(1, count, model.config.head_dim, dtype=model.dtype, device=device) for count in heads
    ]
    with packed_attention(model) as is_proven:
        calls = "one kernel call a layer" if has_kernel(*tensors) else "a call of sdpa for each sample"
    attention = calls if is_proven else "the model's own sdpa"
    return f"A Llama of {model.num_parameters() / 1e6:,.1f} M parameters. Under backward it gets {attention}."


def main(arguments=()):
    parser = argparse.ArgumentParser(description="Train on one GPU, beside padded batches and TRL's packing.")
    parser.add_argument(
        "--tiny", action="store_true", help="a size that shows only that it runs, on a CPU too"
    )
    size = TINY if parser.parse_args(arguments).tiny else FULL
    if size is FULL and not torch.cuda.is_available():
        sys.exit(
            "torch sees no CUDA device. To try the benchmark on a CPU, pass --tiny (make gpu ARGS=--tiny)."
        )
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(
        f"On {card}: "
        + ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, transformers, trl))
    )
    print(describe_model(size, device), flush=True)
    # The standard workload has 6 samples in a row of 4,096, so this is more than the steps take.
    lengths = standard_lengths(10 * size.rows * (size.warm_up + size.steps)) * size.width // 4096
    samples = random_samples(lengths.clip(min=2), size.model["vocab_size"])
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_samples(f"{scratch}/shards", samples)
        table(f"A batch on {card}", ["work", "ms"], batch_rows(folder, size, device))
        header = ["batches", "timed steps", "real tokens/s", "peak memory, GiB"]
        rows = list(training_rows(samples, folder, size, device))
        table(f"Training on {card}, in steps of {size.rows} rows of {size.width:,}", header, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
