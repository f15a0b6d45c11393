"""A group as it is stored. Of each array, a sequence leaves out the start that the one before it has too.

The sequences lie end to end, sorted by their tokens. The member GROUP_FILE says how to undo this. It has the
sequences' `lengths` and `fields` in the user's order, the stored `order`, the rows `left_out` of each array,
and whether the sequences are `turns` of one chat.
"""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from streampack.base.arrays import make_table, offsets_of, row_type
from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array
from streampack.formats.samples.group import MAX_GROUP_TOKENS, MAX_SEQUENCES
from streampack.formats.samples.record import Members, Sample
from streampack.formats.samples.tree import outside_spans, sort_sequences
from streampack.media.kinds import KINDS

GROUP_FILE = "streampack_group.json"
# What an index says of a sequence: its tokens; its place in sorted order, and the tokens that it has in
# common with the one before it there; its first token with a loss; and whether it is a turn of a chat.
MEMBER = row_type(np.int32, "length", "place", "common", "first_loss", "is_turn")
_MAX_BYTES = 1 << 30
_Size = Annotated[int, Field(ge=0, le=MAX_GROUP_TOKENS)]


class Folding(BaseModel):
    """The content of GROUP_FILE. `order` and the lists in `left_out` follow the stored order."""

    lengths: Annotated[list[_Size], Field(min_length=1, max_length=MAX_SEQUENCES)]
    order: list[_Size]
    left_out: dict[str, list[_Size]]  # by array
    fields: list[dict[str, Any]]
    turns: bool

    @property
    def members(self) -> Members:
        return Members(self.lengths, self.fields, self.turns)

    def table(self, mask: np.ndarray) -> np.ndarray:
        """Return rows of MEMBER."""
        table = make_table(MEMBER, len(self.lengths), length=self.lengths, is_turn=self.turns)
        table["place"][self.order], table["common"][self.order] = (
            range(len(table)),
            self.left_out["input_ids"],
        )
        table["first_loss"] = [sequence.argmax() for sequence in np.split(mask, np.cumsum(self.lengths)[:-1])]
        return table


def fold(group: Sample) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the content of GROUP_FILE, and the arrays to store by name."""
    assert group.members and group.mask is not None
    lengths = np.array(group.members.lengths)
    bounds = offsets_of(lengths)
    order, _ = sort_sequences(group.ids.astype(np.int32), bounds[:-1], lengths, np.array([0, len(lengths)]))
    arrays = {"input_ids": group.ids, "loss_mask": group.mask} | {n: group.fields[n] for n in group.per_token}
    kinds = [kind for kind in KINDS if kind.payload_files(group.fields) and kind.plural in group.fields]
    spans = sorted(row[:2] for kind in kinds for row in np.asarray(group.fields[kind.plural]).tolist())
    stored, left_out = {}, {}
    for name, values in arrays.items():
        parts = [values[bounds[number] : bounds[number + 1]] for number in order]
        left_out[name] = [0, *map(_common_rows, parts, parts[1:])]
        if name == "input_ids" and spans:  # the index takes its trees from these
            left_out[name] = outside_spans(np.array(left_out[name]), np.array(spans)).tolist()
        stored[name] = np.concatenate([part[skip:] for part, skip in zip(parts, left_out[name], strict=True)])
    shape = {"lengths": lengths.tolist(), "order": order.tolist(), "left_out": left_out}
    return shape | {"fields": group.members.values, "turns": group.members.are_turns}, stored


def _common_rows(one: np.ndarray, other: np.ndarray) -> int:
    most = min(len(one), len(other))
    differs = (one[:most] != other[:most]).reshape(most, -1).any(1)
    return int(differs.argmax()) if differs.any() else most


def unfold(described: Any, files: Mapping[str, bytes]) -> tuple[Folding, dict[str, np.ndarray]]:
    """Return each array with all sequences whole and end to end, or a FormatError."""
    try:
        folding = Folding.model_validate(described, strict=True)
    except ValidationError as error:
        raise FormatError(
            "its {0} is malformed: {loc}: {msg}".format(GROUP_FILE, **error.errors()[0])
        ) from None
    lengths, order = folding.lengths, folding.order
    is_sound = sorted(order) == list(range(len(lengths))) and len(folding.fields) == len(lengths)
    check(is_sound and min(lengths) and sum(lengths) <= MAX_GROUP_TOKENS, f"its {GROUP_FILE} is malformed")
    check({"input_ids", "loss_mask"} <= folding.left_out.keys(), f"its {GROUP_FILE} names no ids or no mask")
    bounds, arrays = offsets_of(np.array(lengths)).tolist(), {}
    for name, skips in folding.left_out.items():
        check(f"{name}.npy" in files, f"it has no {name}.npy, which its {GROUP_FILE} names")
        stored, problem = read_array(files[f"{name}.npy"]), f"its {name}.npy does not fit its {GROUP_FILE}"
        check(stored.ndim and len(skips) == len(order) and len(stored) == bounds[-1] - sum(skips), problem)
        check(stored[:1].nbytes * bounds[-1] <= _MAX_BYTES, f"its {name} is over 1 GiB")
        whole = arrays[name] = np.empty((bounds[-1], *stored.shape[1:]), stored.dtype)
        before, at = whole[:0], 0
        for number, skip in zip(order, skips, strict=True):
            sequence = whole[bounds[number] : bounds[number + 1]]
            check(
                skip <= min(len(before), len(sequence)) and at + len(sequence) - skip <= len(stored), problem
            )
            sequence[:skip], sequence[skip:] = before[:skip], stored[at : at + len(sequence) - skip]
            before, at = sequence, at + len(sequence) - skip
    check(not arrays["loss_mask"][bounds[:-1]].any(), "the first token of one of its sequences has a loss")
    return folding, arrays
