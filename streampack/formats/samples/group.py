"""Groups: samples of several sequences, such as a preference pair or the answers to one prompt."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.checks import FormatError, check
from streampack.errors import Option
from streampack.formats.samples.fields import pad_array, widened
from streampack.formats.samples.masks import FIELD_MASKS
from streampack.formats.samples.record import (
    NOT_FIELDS,
    FieldRules,
    Members,
    Sample,
    read_record,
)
from streampack.formats.samples.tokens import ROLE_NAMES, to_numpy
from streampack.formats.samples.weights import LOSS_WEIGHT, absent_value, check_weight

SEQUENCES = "sequences"
MAX_SEQUENCES, MAX_GROUP_TOKENS = 1 << 16, 1 << 28
# Lists with a number for each sequence, and what a sequence calls its own.
SCORES = {"rewards": "reward", "scores": "score", "ranks": "rank"}


def is_group(record: Any) -> bool:
    return hasattr(record, "get") and record.get("input_ids") is None and record.get(SEQUENCES) is not None


def add_scores(values: list[dict[str, Any]], columns: dict[str, Any], noun: str) -> None:
    """Move the lists of SCORES from a group's columns to its sequences' values, and check all scores."""
    for name, singular in SCORES.items():
        if (scores := to_numpy(columns.pop(name, None))) is not None:
            scores = scores.tolist() if isinstance(scores, np.ndarray) else scores
            count = len(scores) if isinstance(scores, list | tuple) else "no list of"
            check(count == len(values), f"it has {count} {name} for {len(values)} {noun}s")
            for each, score in zip(values, scores, strict=True):
                check(
                    each.setdefault(singular, score) is score or each[singular] == score,
                    f"it has two different {name} for one {noun}",
                )
        if any(singular in each for each in values):
            for number, each in enumerate(values, 1):
                score = each.get(singular)
                is_number = isinstance(score, Real) and math.isfinite(score)
                check(is_number, f"the {singular} of {noun} {number} is {score!r:.40}, and not a number")


def join_sequences(
    sequences: Sequence[Sample], pads: Mapping[str, float] | None = None, *, are_turns: bool = False
) -> Sample:
    """A sequence that lacks one of the others' per-token fields gets its pad value."""
    lengths = [len(each.ids) for each in sequences]
    check(
        len(lengths) <= MAX_SEQUENCES and sum(lengths) <= MAX_GROUP_TOKENS,
        f"a group holds at most {MAX_SEQUENCES:,} sequences and {MAX_GROUP_TOKENS:,} tokens",
    )
    masks = [np.ones(len(each.ids), np.uint8) if each.mask is None else each.mask for each in sequences]
    mask = np.concatenate(masks, dtype=np.uint8, casting="unsafe")
    mask[offsets_of(np.array(lengths))[:-1]] = 0  # nothing predicts a first token
    names = tuple(dict.fromkeys(name for each in sequences for name in each.per_token))
    fields = {name: _joined(name, sequences, (pads or {}).get(name, 0)) for name in names}
    values = [
        {name: value for name, value in each.fields.items() if name not in names and value is not None}
        for each in sequences
    ]
    ids = np.concatenate([each.ids for each in sequences], dtype=np.int32, casting="unsafe")
    return Sample(ids, mask, fields, names, Members(lengths, values, are_turns))


def prompt_length(ids: np.ndarray, mask: np.ndarray | None, lengths: Sequence[int]) -> int:
    """Return how many first tokens are the same in all of a group's sequences, and have a loss in none.

    A group's spans of media lie among those, and its one table of them holds for each of its sequences.
    """
    places = offsets_of(np.array(lengths))[:-1, None] + np.arange(min(lengths))
    is_own = (ids[places] != ids[places[0]]) | (True if mask is None else mask[places] != 0)
    return int(np.append(is_own.any(0), True).argmax())


def _joined(name: str, sequences: Sequence[Sample], pad: float) -> np.ndarray:
    given = [each.fields[name] for each in sequences if name in each.per_token]
    check(len({rows.shape[1:] for rows in given}) == 1, f"its sequences give {name!r} different shapes")
    dtype = widened(name, given[0].dtype, *given, pad_array(pad))
    absent = absent_value(name, pad)
    arrays = [
        each.fields[name] if name in each.per_token else np.full((len(each.ids), *given[0].shape[1:]), absent)
        for each in sequences
    ]
    return np.concatenate(arrays, dtype=dtype, casting="unsafe")


def read_group(record: Mapping[str, Any], rules: FieldRules, notes: set[str]) -> Sample:
    """Return a record of `sequences`, each of which is a record of token ids.

    Its other fields belong to all.
    """
    given = record[SEQUENCES]
    check(isinstance(given, list | tuple) and given, f"its {SEQUENCES} must be a list of token records")
    for name in (*ROLE_NAMES, *FIELD_MASKS, *rules.per_token):
        check(record.get(name) is None, f"its {name!r} stands beside {SEQUENCES}; give each sequence its own")
    sequences = [_read_sequence(each, number, rules, notes) for number, each in enumerate(given, 1)]
    optional = {*rules.per_token, *FIELD_MASKS, LOSS_WEIGHT}
    for name in {name for each in sequences for name in each.per_token} - optional:
        if not all(name in each.per_token for each in sequences):
            raise FormatError(
                f"only some of its sequences have a value of {name!r} for each token; to pad it, pass "
                + Option("prepare.per_token", [name])
                + ", and if it is no per-token field, "
                + Option("prepare.per_sample", [name])
            )
    group = join_sequences(sequences, rules.pads)
    assert group.members
    shared = {name: to_numpy(value) for name, value in record.items() if name not in {*NOT_FIELDS, SEQUENCES}}
    add_scores(group.members.values, shared, "sequence")
    check_weight(shared)
    if both := shared.keys() & group.fields.keys():
        raise FormatError(f"{min(both)!r} is a field of the group and of its sequences; keep one")
    group.fields |= shared
    return group


def _read_sequence(record: Any, number: int, rules: FieldRules, notes: set[str]) -> Sample:
    try:
        sample, *others = read_record(record, rules, notes)
        check(not others, "it is a packed row of several samples")
        check(
            len(sample.ids) > 1 and (sample.mask is None or sample.mask[1:].any()),
            "it has no token with a loss",
        )
    except FormatError as error:
        raise FormatError(f"in sequence {number}, " + str(error)) from None
    if np.array_equal(sample.fields.get("position_ids", ()), np.arange(len(sample.ids))):
        del sample.fields["position_ids"]
        sample.per_token = tuple(name for name in sample.per_token if name != "position_ids")
    check("position_ids" not in sample.per_token, "batches make their own 'position_ids'; rename this field")
    return sample
