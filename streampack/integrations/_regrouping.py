"""Dealing the rows of TRL's accumulated batches anew, so that the answers to a prompt meet in one batch."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from streampack.batch.rollout_media import content_key

Batch = dict[str, Any]
# TRL's inputs with a row for each answer. It cuts those of the answer's tokens to each batch's own width.
_OF_ROWS = ("prompt_ids", "prompt_mask", "advantages")
_OF_TOKENS = (
    "completion_ids",
    "completion_mask",
    "tool_mask",
    "old_per_token_logps",
    "ref_per_token_logps",
    "sampling_per_token_logps",
)
KNOWN_INPUTS = frozenset({*_OF_ROWS, *_OF_TOKENS, "images", "num_items_in_batch"})


class Regrouping:
    """As many batches as were given, of the same size, whose log-probs can be handed back to the given ones.

    Batches with the prompts [a, b] and [b, a] become [a, a] and [b, b].
    """

    def __init__(self, given: Sequence[Batch]) -> None:
        self._given, self._size = given, len(given[0]["prompt_ids"])
        self._width = max(map(_answer_width, given))
        self._rows = {name: torch.cat([each[name] for each in given]) for name in _OF_ROWS}
        for name in filter(given[0].__contains__, _OF_TOKENS):
            self._rows[name] = torch.cat([self._widened(each[name]) for each in given])
        self._images = [row for each in given for row in each.get("images") or [None] * self._size]
        self._order = _order_by_prompt(self._rows["prompt_ids"], self._images)
        self._scores: list[torch.Tensor] = []

    def _widened(self, values: torch.Tensor) -> torch.Tensor:
        return F.pad(values, (0, self._width - values.shape[-1]))

    def next_batch(self) -> Batch:
        """Return the first batch that has no scores yet."""
        rows = self._order.split(self._size)[len(self._scores)]
        batch = self._given[0] | {name: values[rows] for name, values in self._rows.items()}
        if "images" in batch:
            batch["images"] = [self._images[row] for row in rows.tolist()]
        width = max(int(batch["completion_mask"].sum(1).max()), 1)
        return batch | {name: batch[name][:, :width] for name in _OF_TOKENS if name in batch}

    def add_scores(self, logprobs: torch.Tensor, entropies: torch.Tensor) -> None:
        self._scores.append(self._widened(torch.stack([logprobs, entropies]).detach()))

    @property
    def is_scored(self) -> bool:
        return len(self._scores) == len(self._given)

    def given_batches(self) -> Iterator[tuple[Batch, torch.Tensor, torch.Tensor]]:
        """Yield each batch as it was given, with its log-probs and its entropies."""
        scores = torch.cat(self._scores, 1)[:, self._order.argsort()]
        for batch, (logprobs, entropies) in zip(self._given, scores.split(self._size, 1), strict=True):
            yield batch, logprobs[:, : _answer_width(batch)], entropies[:, : _answer_width(batch)]


def _answer_width(batch: Batch) -> int:
    return int(batch["completion_ids"].shape[1])


def _order_by_prompt(prompt_ids: torch.Tensor, images: list[Any]) -> torch.Tensor:
    """Larger groups come first, so that a part of a group does not push whole ones over a batch's end."""
    groups = collections.defaultdict(list)
    for row, prompt in enumerate(prompt_ids.cpu().numpy()):
        groups[prompt.tobytes(), content_key(images[row])].append(row)
    order = [row for rows in sorted(groups.values(), key=len, reverse=True) for row in rows]
    return torch.tensor(order, device=prompt_ids.device)
