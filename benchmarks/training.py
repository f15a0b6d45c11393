"""One small model trained on real files, padded against packed: python -m benchmarks.training [DATA_FOLDER]

Every contender trains the same weights for one epoch on the same samples, with about the same tokens in a
step, and they take turns step by step. The padded ones hold their samples in memory, pad only to the longest
of a forward pass, and need no attention mask. No one has workers, so the wait is the whole cost of data.

Before that, it times the default `backward` on wide rows beside the model's own sdpa. That needs no files.
"""

import argparse
import dataclasses
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.timing import race, table
from streampack import PackedLoader, ShardWriter, StreampackError, backward, varlen_attention
from streampack.config.prepare import PrepareConfig
from streampack.storage.files import Storage
from streampack.write.build import Preparation
from streampack.write.job import write_dataset

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "sft"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, PACKS_A_STEP = 1024, 4
WIDE_ROW = 4096
ROWS = 8  # of a padded forward pass
VOCABULARY = 2048  # with the tokenizer's own, the output layer would be nearly all of so small a model


def packed_loader(folder, cap=WIDTH, model=None, **packing):
    packing |= {"max_input_seq_length": WIDTH}
    config = {"data": {"sources": folder}, "packing": packing, "loader": {"batch_size": PACKS_A_STEP}}
    return PackedLoader(config | {"mb_spec": {"max_tokens_per_mb": cap}}, model=model)


def is_readable(file, config):
    """The chat template may be unable to render most of a file, such as one of tool calls."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_dataset([file], folder, Preparation(config, Storage()))
    except StreampackError as error:
        print(f"{Path(file).name} is left out: {error}")
        return False
    return True


def choose_samples(data, tokenizer, count, scratch):
    """Random samples of the files that fit the width. Ids become ranks by frequency; rare ones share one."""
    config = PrepareConfig(tokenizer=tokenizer, side="chosen", on_error="skip", shuffle=True)
    files = [file for file in sorted(map(str, data.glob("*.json*"))) if is_readable(file, config)]
    info = write_dataset(files, scratch, Preparation(config, Storage())).manifest.info
    loader = packed_loader(scratch, packing_buffer_size=None, overlong="drop")
    rows = (row for batch in loader for row in batch.samples().unbind(0))
    pairs = [(row["input_ids"], row["labels"]) for row in itertools.islice(rows, count)]
    by_frequency = torch.cat([ids for ids, _ in pairs]).bincount().argsort(descending=True, stable=True)
    ranks = by_frequency.argsort().clamp(max=VOCABULARY - 1)
    print(
        f"{len(pairs):,} samples with {sum(len(ids) for ids, _ in pairs):,} tokens, drawn from the "
        f"{info['records']:,} records of {len(files)} files. Left out: {info['rejected']:,} "
        f"that cannot be rendered or read, and {loader.stats.overlong.dropped:,} over {WIDTH:,} tokens."
    )
    return [{"input_ids": ranks[ids], "labels": ranks[ids].where(labels >= 0, -100)} for ids, labels in pairs]


def make_model(attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=WIDTH, **sizes)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def pad(samples):
    return {
        name: pad_sequence([sample[name] for sample in samples], batch_first=True, padding_value=value)
        for name, value in (("input_ids", 0), ("labels", -100))
    } | {"use_cache": False}


def padded_steps(samples, order, passes_a_step):
    """For each step, the inputs of its forward passes and its loss tokens."""
    batches = iter(torch.utils.data.DataLoader(samples, ROWS, sampler=order, collate_fn=pad))
    while passes := list(itertools.islice(batches, passes_a_step)):
        yield passes, sum(int((inputs["labels"] != -100).sum()) for inputs in passes)


def packed_steps(loader):
    for batch in loader:
        yield [micro.model_inputs() for micro in batch.micro_batches()], batch.global_loss_tokens


@dataclasses.dataclass
class Run:
    model: torch.nn.Module
    steps: Iterator
    seconds: float = 0.0
    waited: float = 0.0
    loss_tokens: list[int] = dataclasses.field(default_factory=list)  # of each step
    slots: list[int] = dataclasses.field(default_factory=list)  # of each forward pass

    def __post_init__(self):
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-3, fused=True)

    def step(self):
        """Train one step, if there is one left."""
        began = time.perf_counter()
        passes, loss_tokens = next(self.steps, ([], 0))
        self.waited += time.perf_counter() - began
        own_backward(self.model, passes, loss_tokens)
        self.slots += [inputs["input_ids"].numel() for inputs in passes]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss_tokens += [loss_tokens] * bool(passes)
        self.seconds += time.perf_counter() - began
        return bool(passes)


def packed_run(folder, attention, cap):
    model = make_model(attention)
    return Run(model, packed_steps(packed_loader(folder, cap, model)))


def check_equal_gradients(folder, samples):
    """Packed and padded passes compute the same thing. This also warms up the loader and each model."""
    batch = next(iter(packed_loader(folder)))
    packed = [micro.model_inputs() for micro in batch.micro_batches()]
    padded = [pad([samples[int(key)]]) for key in batch.keys]
    gradients = []
    for attention, passes in (("sdpa", padded), ("sdpa", packed), (varlen_attention(), packed)):
        model = make_model(attention)
        own_backward(model, passes, batch.global_loss_tokens)
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
        torch.testing.assert_close(gradients[-1], gradients[0], rtol=1e-3, atol=1e-6)


def compare(folder, samples):
    lengths = [len(sample["input_ids"]) for sample in samples]
    passes = max(1, round(PACKS_A_STEP * WIDTH * len(samples) / sum(lengths) / ROWS))
    random = torch.Generator().manual_seed(0)
    shuffled = torch.utils.data.RandomSampler(samples, generator=random)
    # Trainer's grouping, in the stretches of 50 steps that it sorts once a dataset is large.
    grouped = get_length_grouped_indices(lengths, ROWS * passes, mega_batch_mult=50, generator=random)
    runs = {
        "padded, shuffled": Run(make_model("sdpa"), padded_steps(samples, shuffled, passes)),
        "padded, grouped by length": Run(make_model("sdpa"), padded_steps(samples, grouped, passes)),
        # Each with the cap that suits it: only a dense mask makes a wide row cost more.
        "packed, dense mask": packed_run(folder, "sdpa", WIDTH),
        "packed, variable-length attention": packed_run(folder, varlen_attention(), 2 * WIDTH),
    }
    running = list(runs.values())
    while running:
        running = [run for run in running if run.step()]
    trained = sum(int((sample["labels"] != -100).sum()) for sample in samples)
    assert all(sum(run.loss_tokens) == trained for run in runs.values())
    rows = [
        [
            name,
            f"{sum(lengths) / sum(run.slots):.1%}",
            f"{max(run.slots):,}",
            f"{min(run.loss_tokens[:-1] or run.loss_tokens):,} to {max(run.loss_tokens):,}",
            f"{sum(lengths) / run.seconds:,.0f}",
            f"{trained / run.seconds:,.0f}",
            f"{runs['padded, shuffled'].seconds / run.seconds:.2f}",
            f"{run.waited / run.seconds:.2%}",
        ]
        for name, run in runs.items()
    ]
    header = [
        "batches",
        "fill",
        "largest pass, slots",
        "loss tokens a step",
        "tokens/s",
        "loss tokens/s",
        "ratio",
        "waiting for data",
    ]
    size = runs["padded, shuffled"].model.num_parameters() / 1e6
    table(f"Training a Llama of {size:.1f} M parameters on the CPU", header, rows)


def random_samples(lengths, vocabulary):
    random = torch.Generator().manual_seed(0)
    drawn = (torch.randint(3, vocabulary, (length,), generator=random) for length in lengths.tolist())
    return [{"input_ids": ids, "labels": torch.cat([ids.new_full((1,), -100), ids[1:]])} for ids in drawn]


def write_samples(folder, samples):
    with ShardWriter(folder) as writer:
        writer.write_all({"__key__": str(number), **sample} for number, sample in enumerate(samples))
    return folder


def own_backward(model, passes, loss_tokens):
    """The passes with the model's own attention and loss."""
    for inputs in passes:
        model(**inputs, num_items_in_batch=loss_tokens).loss.backward()


def wide_row(folder, median, width=WIDE_ROW):
    """One stock model and one batch, with no `mb_spec`. Both ways must give one gradient."""
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.8, 4 * width // median).clip(4, width)
    write_samples(folder, random_samples(lengths.astype(int), VOCABULARY))
    config = {"data": {"sources": folder}, "packing": {"max_input_seq_length": width}}
    model, gradients = make_model("sdpa"), {}
    with PackedLoader(config | {"loader": {"batch_size": 2}}, model=model) as loader:
        batch = next(iter(loader))

    def step(name, run):
        model.zero_grad()
        run()
        gradients[name] = torch.cat([weight.grad.flatten() for weight in model.parameters()])

    def own():
        own_backward(model, [batch.model_inputs()], batch.global_loss_tokens)

    contenders = {
        "own": lambda: step("own", own),
        "ours": lambda: step("ours", lambda: backward(model, batch)),
    }
    seconds = race(contenders, rounds=2)
    torch.testing.assert_close(gradients["ours"], gradients["own"], rtol=1e-3, atol=1e-6)
    speeds = [f"{batch.num_tokens / seconds[name]:,.0f}" for name in contenders]
    return [median, len(batch.keys), *speeds, f"{seconds['own'] / seconds['ours']:.1f}"]


def compare_wide_rows():
    with tempfile.TemporaryDirectory() as scratch:
        rows = [wide_row(f"{scratch}/{median}", median) for median in (64, 256)]
    header = ["median length", "samples", "own sdpa, tokens/s", "streampack.backward, tokens/s", "ratio"]
    table(f"Forward and backward passes of a stock Llama on two rows of {WIDE_ROW:,}", header, rows)


def main(arguments=()):
    parser = argparse.ArgumentParser(description="Train one small model, padded against packed.")
    parser.add_argument("data", nargs="?", type=Path, default=DATA, help="a folder of JSON or JSONL files")
    parser.add_argument("--samples", type=int, default=800)
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--only-wide-rows", action="store_true", help="leave out the epoch on real files")
    options = parser.parse_args(arguments)
    if options.samples < 1:
        parser.error("--samples must be 1 or more")
    compare_wide_rows()
    if options.only_wide_rows:
        return
    if not any(options.data.glob("*.json*")):
        sys.exit(f"{options.data} is absent or holds no JSON or JSONL file. Name a folder of conversations.")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            samples = choose_samples(options.data, options.tokenizer, options.samples, f"{scratch}/all")
        except StreampackError as error:
            sys.exit(f"error: {error}")
        folder = write_samples(f"{scratch}/chosen", samples)
        check_equal_gradients(folder, samples)
        compare(folder, samples)


if __name__ == "__main__":
    main(sys.argv[1:])
