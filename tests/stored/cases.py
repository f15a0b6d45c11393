"""The stored cases, and how their batches are written down. Only public names are used here."""

import hashlib
import itertools
import json
from pathlib import Path

from streampack import PackedLoader
from tests.support import endlessly, make_config

RELEASE = Path(__file__).parent / "v1"
STEPS_BEFORE, STEPS_AFTER = 3, 14

# Paths are relative to a version's folder.
CONFIGS = {
    "plain": make_config("plain", 48, loader={"batch_size": 2}, mb_spec={"max_tokens_per_mb": 48}),
    "blend": make_config(
        [{"path": "plain", "weight": 0.7}, {"path": "compressed", "weight": 0.3}],
        16,
        data={"seed": 5, "max_samples_per_sequence": 3},
        packing={"overlong": "split", "make_sequence_length_divisible_by": 2, "max_sequences_per_bin": 3},
        loader={"batch_size": 3},
    ),
    "lanes": make_config("plain", 32, data={"lanes": 3}, loader={"batch_size": 2}),
    "foreign": make_config("foreign", 16, loader={"batch_size": 2}),
    "table": make_config(
        "compressed",
        64,
        data={"epoch_tokens": 2_000_000, "lanes": 2},
        storage={"plan_dir": "tables"},
    ),
}


def stored(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def describe(batch):
    """A batch's keys, and a digest of all else that it delivers."""
    tensors = [batch.input_ids, batch.labels, batch.position_ids, batch.cu_seqlens, batch.cu_seqlens_padded]
    content = {
        "tensors": [tensor.tolist() for tensor in tensors],
        "fields": {name: [str(field.dtype), field.tolist()] for name, field in batch.fields.items()},
        "values": sorted(set(batch.samples().keys())),
        "counts": [batch.max_seqlen, batch.num_tokens, batch.global_loss_tokens],
        "micro_batches": [micro.keys for micro in batch.micro_batches()],
    }
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
    return f"{' '.join(batch.keys)} {digest}"


def take(loader, steps):
    return [describe(batch) for batch in itertools.islice(endlessly(loader), steps)]


def open_case(name):
    """The lanes case is the second of two ranks."""
    place = {"rank": 1, "world_size": 2} if name == "lanes" else {}
    return PackedLoader(CONFIGS[name], **place)


def train(loader, folder, steps, checkpoint=None):
    """Run a `PackedTrainer` up to a step, saving at each. Returns the tokens of each forward pass."""
    from transformers import TrainingArguments

    from examples.common import make_model
    from streampack.integrations.trainer import PackedTrainer

    model, seen = make_model(256), []
    model.register_forward_pre_hook(
        lambda module, args, kwargs: seen.append(kwargs["input_ids"].tolist()) if module.training else None,
        with_kwargs=True,
    )
    if checkpoint:
        model.save_pretrained(checkpoint)  # the weights are no format of ours, so they are not stored
    arguments = TrainingArguments(folder, max_steps=steps, save_steps=1, use_cpu=True, report_to="none")
    PackedTrainer(model, arguments, train_dataset=loader).train(resume_from_checkpoint=checkpoint)
    return [json.dumps(rows) for rows in seen]
