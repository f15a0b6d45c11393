"""Rollouts in memory, in every form that frameworks hold them."""

import itertools
import os
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from tensordict import NonTensorStack, TensorDict

from streampack import MicroBatchSpec, pack_batch, restore_order, token_logprobs
from streampack.errors import ConfigError, InputError, PackingError
from tests.groups import logprobs_alone, tiny_model, tree_slots
from tests.models import toys

PROMPT, RESPONSE = 9, 7  # the padded widths


def make_rollouts(groups=3, size=4, seed=0):
    rng, rollouts = np.random.RandomState(seed), []
    for _ in range(groups):
        prompt = rng.randint(1, 250, rng.randint(3, PROMPT + 1)).tolist()
        rollouts += [(prompt, rng.randint(1, 3, rng.randint(1, RESPONSE + 1)).tolist()) for _ in range(size)]
    return rollouts


def jagged(rows):
    return torch.nested.nested_tensor([torch.as_tensor(row) for row in rows], layout=torch.jagged)


def as_records(rollouts, olds, convert=list):
    return [
        {"input_ids": convert(prompt + response), "response_mask": convert([1] * len(response))}
        | {"old_log_probs": convert(old[len(prompt) :].tolist()), "reward": np.float32(at)}
        for at, ((prompt, response), old) in enumerate(zip(rollouts, olds, strict=True))
    ]


def as_jagged(rollouts, olds):
    ids = jagged([prompt + response for prompt, response in rollouts])
    masks = torch.cat(
        [torch.tensor([0] * len(prompt) + [1] * len(response)) for prompt, response in rollouts]
    )
    fields = {"loss_mask": masks, "old_log_probs": torch.cat(olds)}
    return {"input_ids": ids} | {
        name: torch.nested.nested_tensor_from_jagged(values, ids.offsets()) for name, values in fields.items()
    }


def as_jagged_responses(rollouts, olds):
    return {
        "input_ids": jagged([prompt + response for prompt, response in rollouts]),
        "response_mask": jagged([[1] * len(response) for _, response in rollouts]),
        "old_log_probs": jagged(
            [old[len(prompt) :] for (prompt, _), old in zip(rollouts, olds, strict=True)]
        ),
    }


def as_verl(rollouts, olds):
    prompts = torch.tensor([[0] * (PROMPT - len(prompt)) + prompt for prompt, _ in rollouts])
    responses = torch.tensor([response + [0] * (RESPONSE - len(response)) for _, response in rollouts])
    ids, old_log_probs = torch.cat([prompts, responses], 1), torch.zeros(responses.shape)
    old_log_probs[responses > 0] = torch.cat(
        [old[len(prompt) :] for (prompt, _), old in zip(rollouts, olds, strict=True)]
    )
    return {
        "prompts": prompts,
        "responses": responses,
        "input_ids": ids,
        "old_log_probs": old_log_probs,
        "attention_mask": (ids > 0).long(),
        "response_mask": (responses > 0).long(),
        "position_ids": ((ids > 0).cumsum(1) - 1).clamp(min=0),
    }


def as_areal(rollouts, olds):
    padded = {
        name: torch.nn.utils.rnn.pad_sequence(each.unbind(), True)
        for name, each in as_jagged(rollouts, olds).items()
    }
    return padded | {"attention_mask": padded["input_ids"] > 0}


def in_tensor_dict(make):
    def build(rollouts, olds):
        return TensorDict(
            make(rollouts, olds) | {"reward": torch.arange(len(rollouts)).float()}, batch_size=len(rollouts)
        )

    return build


FORMS = {
    "lists": as_records,
    "arrays": lambda *given: as_records(*given, np.array),
    "tensors": lambda *given: as_records(*given, torch.tensor),
    **{
        make.__name__[3:]: in_tensor_dict(make)
        for make in (as_jagged, as_jagged_responses, as_verl, as_areal)
    },
}
MODELS = {"trees": tiny_model, "unshared": toys.WithSeqIdx, "padded": toys.Convolution}


@pytest.fixture(scope="module")
def models():
    return {name: make() for name, make in MODELS.items()}


def forward(model, micro):
    output = model(**micro.model_inputs(labels=False))
    return token_logprobs(getattr(output, "logits", output), micro)


@pytest.mark.slow
@pytest.mark.parametrize("cap", [16, 60])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("form", FORMS)
def test_new_log_probs_line_up_with_the_old_ones(models, form, kind, cap):
    model, rollouts = models[kind], make_rollouts()
    olds = [logprobs_alone(model, prompt + response).detach() for prompt, response in rollouts]
    given = FORMS[form](rollouts, olds)
    micros, indices = pack_batch(given, MicroBatchSpec(cap), group_size=4, share_prefix=True, model=model)
    outputs = [forward(model, micro) for micro in micros]
    for micro, rows, output in zip(micros, indices, outputs, strict=True):
        samples = micro.samples()
        assert micro.input_ids.numel() <= cap and micro.is_tree == (kind == "trees")
        assert (micro.global_groups, micro.global_sequences) == (3, 12)
        assert micro.global_loss_tokens == sum(len(response) for _, response in rollouts)
        assert samples["reward"].tolist() == rows and micro.group_ids.tolist() == [row // 4 for row in rows]
        labels = [[-100] * len(rollouts[row][0]) + rollouts[row][1] for row in rows]
        assert [row.tolist() for row in samples["labels"].unbind()] == labels
        assert ((output - samples["old_log_probs"]) * (samples["labels"] != -100)).values().abs().max() < 1e-4
    new = restore_order(outputs, indices)
    if isinstance(given, list):
        torch.testing.assert_close(new.values(), torch.cat(olds), atol=1e-4, rtol=0)
    else:
        gap = new - given["old_log_probs"]
        assert (gap.values() if gap.is_nested else gap).abs().max() < 1e-4
        assert restore_order(outputs, indices, like="input_ids").shape == given["input_ids"].shape
    (new.values() if new.is_nested else new).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert restore_order([micro.group_ids for micro in micros], indices).tolist() == [
        row // 4 for row in range(12)
    ]


@pytest.mark.parametrize("grouping", ["size", "uid", "none"])
def test_common_prefixes_are_found_and_groups_that_fit_stay_whole(models, grouping):
    rows = [prompt + response for prompt, response in make_rollouts(8)]
    order = list(range(32)) if grouping == "size" else np.random.RandomState(0).permutation(32).tolist()
    given = {"input_ids": jagged([rows[at] for at in order])}
    if grouping == "uid":
        given = TensorDict(given | {"uid": NonTensorStack(*(f"u{at // 4}" for at in order))}, batch_size=32)
    size = 4 if grouping == "size" else None
    micros, indices = pack_batch(given, MicroBatchSpec(60), size, True, models["trees"])
    assert sum(micro.num_tokens for micro in micros) == sum(
        tree_slots(rows[at : at + 4]) for at in range(0, 32, 4)
    )
    assert sum(len({order[row] // 4 for row in members}) for members in indices) == 8
    assert micros[0].global_groups == (32 if grouping == "none" else 8)
    assert max(micro.num_tokens for micro in micros) - min(micro.num_tokens for micro in micros) < 20
    for micro in micros:  # cutting again keeps trees whole
        again = micro.micro_batches(MicroBatchSpec(n_mbs=3))
        actual = [row.tolist() for part in again if part.keys for row in part.samples()["input_ids"].unbind()]
        assert sorted(actual) == sorted(rows[order[int(key)]] for key in micro.keys)


def test_a_group_that_is_too_large_is_spread_evenly(models):
    records = [{"input_ids": [7] * 20 + [10 + at] * 4} for at in range(9)]
    micros, indices = pack_batch(records, MicroBatchSpec(41), 9, True, models["trees"])
    assert [micro.num_tokens for micro in micros] == [34] * 3 and sorted(itertools.chain(*indices)) == list(
        range(9)
    )


def test_a_model_is_probed_once_and_results_are_on_the_inputs_device():
    model, records = toys.WithSeqIdx(), [{"input_ids": [1, 2, 3], "gain": [0.5] * 3}]
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        calls.clear()
        (micro, spare), indices = pack_batch(records, MicroBatchSpec(8, n_mbs=2), model=model)
    assert not calls and indices == [[0], []] and not spare.keys
    assert micro.fields["gain"].tolist() == [[0.5] * 3] and micro.model_inputs()["labels"].tolist() == [
        [-100, 2, 3]
    ]


PADDED = {"input_ids": torch.tensor([[1, 2, 3, 0]]), "attention_mask": torch.tensor([[1, 1, 1, 0]])}


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([], {}, "there are none"),
        ([{"input_ids": [1, 2]}, {"text": "a"}], {}, "input_ids must be one row of numbers in every rollout"),
        ([{"input_ids": [1, -2]}], {}, "has id -2"),
        ([{"input_ids": [1, 2]}] * 3, {"group_size": 2}, "must divide"),
        ([{"input_ids": [1] * 9}], {}, "max_tokens_per_mb"),
        ([{"input_ids": [1, 2]}], {"share_prefix": True}, "Pass model="),
        (
            [{"input_ids": [1, 2], "old_log_probs": [0.1] * 3}],
            {},
            "in rollout 0, 'old_log_probs' has more values",
        ),
        (
            [{"input_ids": [1, 2], "gain": [1] * size} for size in (2, 2, 3)],
            {},
            "in rollout 2, 'gain' has no value",
        ),
        ([{"input_ids": [1, 2], "labels": [2, -100]}], {}, "unshifted"),
        ([{"input_ids": [1, 2], "position_ids": [4, 5]}], {}, "position_ids do not count"),
        ([{"input_ids": [1, 2]}], {"per_token": "gain"}, "which they do not have"),
        (PADDED | {"attention_mask": torch.tensor([[1, 0, 1, 0]])}, {}, "a 0 between real tokens"),
        (PADDED | {"response_mask": torch.tensor([[1, 1]])}, {}, "lies on padding"),
        (
            PADDED | {"loss_mask": torch.tensor([[0, 1, 1, 0]]), "old_log_probs": torch.ones(1, 2)},
            {},
            "lies on padding",
        ),
    ],
)
def test_bad_rollouts_are_refused(given, options, message):
    with pytest.raises((InputError, ConfigError, PackingError), match=message):
        pack_batch(given, MicroBatchSpec(8), **options)


def on_two_ranks(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model, spec = tiny_model(), MicroBatchSpec(30)
    records = [
        {"input_ids": prompt + response} for prompt, response in make_rollouts(1 + 4 * rank, seed=rank)
    ]
    micros, indices = pack_batch(records, spec, 4, True, model, dist.group.WORLD)
    facts = [None, None]
    dist.all_gather_object(facts, (len(micros), sum(len(each["input_ids"]) - 1 for each in records)))
    assert facts[0][0] == facts[1][0] > 2 and (rank or not micros[-1].keys)
    assert {(each.global_groups, each.global_sequences, each.global_loss_tokens) for each in micros} == {
        (6, 24, facts[0][1] + facts[1][1])
    }
    new = restore_order([forward(model, micro) for micro in micros], indices)
    torch.testing.assert_close(
        new.values(), torch.cat([logprobs_alone(model, each["input_ids"]) for each in records])
    )
    with pytest.raises(
        InputError if rank else PackingError, match="must divide" if rank else "Rank 1 cannot"
    ):
        pack_batch(records[rank:], spec, 4, process_group=dist.group.WORLD)


def test_ranks_get_equal_counts_and_common_totals_or_all_raise(tmp_path):
    pytest.importorskip("transformers")
    torch.multiprocessing.start_processes(on_two_ranks, (tmp_path,), 2, start_method="fork")
