"""Groups whose sequences form deep trees, and the checks that every way to batch them must pass."""

import itertools

import numpy as np
import pytest
import torch

from streampack import ShardWriter, varlen_attention


def random_group(rng, key, most=5, longest=9):
    """Each sequence branches off an earlier one. Some are equal, or another's start. Their masks differ."""
    rows = [rng.randint(1, 250, rng.randint(3, longest)).tolist()]
    for _ in range(rng.randint(1, most)):
        parent = rows[rng.randint(len(rows))]
        row = parent[: rng.randint(len(parent) + 1)] + rng.randint(1, 4, rng.randint(longest // 2)).tolist()
        rows.append(row if len(row) > 1 else parent)
    sequences = []
    for number, row in enumerate(rows):
        mask = (np.arange(len(row)) >= rng.randint(1, len(row))).astype(np.uint8)
        gain = rng.rand(len(row)).astype(np.float32) * mask
        sequences.append({"input_ids": row, "loss_mask": mask, "gain": gain, "reward": number / 2})
    return {"__key__": key, "sequences": sequences}


def write_groups(folder, count, seed=0, prefix="g", most=5, **options):
    """Returns each group's sequences by its key."""
    rng = np.random.RandomState(seed)
    records = [random_group(rng, f"{prefix}{number}", most) for number in range(count)]
    with ShardWriter(folder, max_shard_samples=15, **options) as writer:
        writer.write_all(records)
    return {record["__key__"]: record["sequences"] for record in records}


def labels_of(sequence):
    return [-100, *np.where(sequence.get("loss_mask", 1), sequence["input_ids"], -100).tolist()[1:]]


def groups_in(batch):
    """Each group's key, with its rows of `samples()`."""
    samples = batch.samples()
    rows = [
        {name: samples[name][at].tolist() for name in ("input_ids", "labels", "position_ids", "gain")}
        | {"reward": samples["reward"][at] if "reward" in samples.keys() else None}  # noqa: SIM118
        for at in range(len(batch.keys))
    ]
    runs = itertools.groupby(
        zip(batch.group_ids.tolist(), batch.keys, rows, strict=True), lambda each: each[:2]
    )
    return [(key, [row for _, _, row in run]) for (_, key), run in runs]


def assert_whole(delivered_rows, groups):
    """Each of the groups arrives once, with all its sequences in their order."""
    assert sorted(key for key, _ in delivered_rows) == sorted(groups)
    for key, rows in delivered_rows:
        for row, sequence in zip(rows, groups[key], strict=True):
            length = len(sequence["input_ids"])
            assert (row["input_ids"], row["labels"]) == (list(sequence["input_ids"]), labels_of(sequence))
            assert row["position_ids"] == list(range(length))
            assert row["gain"] == list(sequence.get("gain", [0] * length))
            assert row["reward"] == sequence.get("reward")


def tree_slots(rows):
    """The slow way: a slot for each distinct start with its next token, and one for each last token."""
    return len({tuple(row[: at + 1]) for row in rows for at in range(1, len(row))}) + len(rows)


def tiny_model(kind="llama", attention="sdpa", vocab_size=256, seed=0, **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {} if kind == "gpt2" else {"num_key_value_heads": 2, "head_dim": 8}
    marks = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocab_size, initializer_range=0.2, **sizes | marks | settings
    )
    name = varlen_attention() if attention == "varlen" else attention
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name).eval()


def logprobs_alone(model, ids):
    ids = torch.as_tensor(ids).long()
    output = model(input_ids=ids[None])
    logits = getattr(output, "logits", output)[0, :-1]
    return torch.cat([logits.new_zeros(1), logits.log_softmax(1).gather(1, ids[1:, None])[:, 0]])
