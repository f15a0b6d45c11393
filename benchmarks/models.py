"""Every causal architecture of transformers, tiny, through the loader: python -m benchmarks.models [NAME]...

Each is probed as it is initialised. Its weights are then disturbed, as training would, so that any leak
shows. Micro-batches and a whole batch must give the loss and log-probs of the samples run one by one.
"""

import argparse
import collections
import logging
import sys
import tempfile
import warnings

import numpy as np
import torch
import transformers

import streampack
from benchmarks.timing import table
from benchmarks.tiny_models import ARCHITECTURES, tiny_model

LENGTHS = [23, 1, 7, 40, 12, 2, 31, 17, 9, 26, 5, 14]
TOLERANCE = 1e-3  # of a log-prob


def write_samples(folder):
    """A config for one batch of several rows, and its samples by key."""
    random, samples = np.random.RandomState(0), {}
    with streampack.ShardWriter(folder) as writer:
        for number, length in enumerate(LENGTHS):
            samples[str(number)] = ids = random.randint(5, 200, length)
            writer.write({"__key__": str(number), "input_ids": ids})
    packing = {"max_input_seq_length": 64, "make_sequence_length_divisible_by": 2}
    sections = {"packing": packing, "loader": {"batch_size": 4}, "mb_spec": {"max_tokens_per_mb": 96}}
    return {"data": {"sources": folder}} | sections, samples


def write_trees(folder):
    """As `write_samples`, for groups in which each sequence branches off the one before."""
    random, samples = np.random.RandomState(0), {}
    with streampack.ShardWriter(folder) as writer:
        for number, prompt in enumerate([23, 1, 7, 12, 2]):
            rows = [random.randint(5, 200, prompt + 9)]
            for kept in (prompt, prompt + 3, prompt + 1):
                rows.append(np.concatenate([rows[-1][:kept], random.randint(5, 200, 7)]))
            samples |= {f"{number}.{at}": ids for at, ids in enumerate(rows)}
            writer.write({"sequences": [{"input_ids": ids} for ids in rows]})
    packing = {"max_input_seq_length": 72, "make_sequence_length_divisible_by": 2, "share_prefix": True}
    sections = {"packing": packing, "loader": {"batch_size": 5}, "mb_spec": {"max_tokens_per_mb": 144}}
    return {"data": {"sources": folder}} | sections, samples


def logprobs_alone(model, ids):
    ids = torch.as_tensor(ids, device=next(model.parameters()).device)[None]
    logits = model(input_ids=ids, use_cache=False).logits[0, -ids.shape[1] : -1]
    return torch.nn.functional.pad(logits.float().log_softmax(1).gather(1, ids[0, 1:, None])[:, 0], (1, 0))


@torch.no_grad()
def disturb(model):
    random = torch.Generator().manual_seed(0)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.add_(torch.randn(weight.shape, generator=random).to(weight.device), alpha=0.05)


def largest_error(model, loader, samples):
    """Over every token's log-prob and the step's loss, for the whole batch and for its micro-batches."""
    alone = {tuple(ids.tolist()): logprobs_alone(model, ids) for ids in samples.values()}
    expected = -sum(row.sum() for row in alone.values()) / sum(len(ids) - 1 for ids in samples.values())
    (batch,), errors = loader, []
    for parts in ([batch], batch.micro_batches()):
        errors.append(sum(streampack.model_loss(model, part) for part in parts) - expected)
        for part in parts:
            rows = streampack.token_logprobs(model(**part.model_inputs(labels=False)).logits, part)
            given = (tuple(ids.tolist()) for ids in part.samples()["input_ids"].unbind())
            errors += [row - alone[ids] for ids, row in zip(given, rows.unbind(), strict=True)]
    return torch.stack([error.abs().max() for error in errors]).max().item()


def try_architecture(name, config, samples, attention, device="cpu"):
    """The form's name, or why there is none; and the largest error."""
    try:
        model = tiny_model(name, attention).to(device).eval()
        for ids in samples.values():
            assert logprobs_alone(model, ids).isfinite().all()
    except Exception as error:
        return f"does not run unpacked: {type(error).__name__} {str(error)[:150]}", None
    try:
        loader = streampack.PackedLoader(config, device, model=model)
    except streampack.StreampackError as error:
        return f"refused: {error}", None
    disturb(model)
    return loader.input_form.name, largest_error(model, loader, samples)


def quieten():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("streampack").setLevel(logging.ERROR)


def main(arguments=()):
    parser = argparse.ArgumentParser(description="Check every causal architecture against unpacked samples.")
    parser.add_argument("names", nargs="*", metavar="NAME", help="model types; by default, all")
    parser.add_argument("--varlen", action="store_true", help="with streampack.varlen_attention()")
    parser.add_argument("--trees", action="store_true", help="on groups with shared prefixes")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    options = parser.parse_args(arguments)
    quieten()
    attention = streampack.varlen_attention() if options.varlen else None
    groups, errors = collections.defaultdict(list), {}
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        config, samples = (write_trees if options.trees else write_samples)(f"{scratch}/shards")
        for name in options.names or ARCHITECTURES:
            outcome, error = try_architecture(name, config, samples, attention, options.device)
            print(name, outcome, "" if error is None else f"{error:.1e}", file=sys.stderr, flush=True)
            groups[outcome.partition(":")[0]].append(name)
            errors |= {} if error is None else {name: error}
    rows = [[outcome, len(names), ", ".join(names)] for outcome, names in sorted(groups.items())]
    table(f"Input forms in transformers {transformers.__version__}", ["form", "count", "architectures"], rows)
    wrong = [name for name, error in errors.items() if not error < TOLERANCE]
    print(f"\n{len(errors) - len(wrong)} of {len(errors)} equal their samples run one by one.", end=" ")
    print(f"Refused: {len(groups['refused'])}.")
    sys.exit(f"Wrong: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
