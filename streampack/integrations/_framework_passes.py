"""A loader's steps, one pass at a time, for a framework that asks for equal micro-batches by itself."""

import collections
import json
from collections.abc import Iterator
from typing import NamedTuple

import torch

from streampack.batch.packed import PackedBatch
from streampack.batch.parts import next_token_labels
from streampack.batch.ranking import refuse_ranked_answers
from streampack.batch.weights import describe_weighting
from streampack.errors import ConfigError, StateError
from streampack.integrations._framework_config import inputs_per_row
from streampack.loader.loader import PackedLoader
from streampack.media.kinds import processors_for


class Rows(NamedTuple):
    """Each tensor is [rows, inputs in a row]."""

    tokens: torch.Tensor  # 0 in padding
    targets: torch.Tensor  # already shifted, and -100 where there is none
    is_real: torch.Tensor  # false in padding, in filler and in skipped samples
    is_start: torch.Tensor  # of a sequence or of a row


def positions_from(is_start: torch.Tensor) -> torch.Tensor:
    """Count along the last dimension from each start: [1, 0, 0, 1, 0] gives [0, 1, 2, 0, 1]."""
    slots = torch.arange(is_start.shape[-1], device=is_start.device)
    return slots - slots.where(is_start, 0).cummax(-1).values


class FrameworkPasses:
    """Iterates over the passes of a loader whose config comes from `with_steps`.

    The frameworks take the plain mean over tokens and have no place for media, so all else is refused.
    """

    def __init__(self, loader: PackedLoader, framework: str, vocab_size: int | None) -> None:
        self.loader, self._framework, self._vocab_size = loader, framework, vocab_size
        if media := processors_for(loader.feed.shape.processor):
            held = " and ".join(processor.kind.plural for processor in media)
            raise ConfigError(
                f"The data holds {held}, which the text models of {framework} would not get. Train on it "
                "with PackedTrainer or streampack.backward."
            )
        self._steps: Iterator[PackedBatch] | None = None
        self._left: collections.deque[Rows] = collections.deque()  # of the current step

    def __iter__(self) -> Iterator[Rows]:
        return self

    def __next__(self) -> Rows:
        if not self._left:
            if not self.loader.next_step:
                self.loader.number_steps(1)  # as the frameworks log them
            self._steps = self._steps or iter(self.loader)
            self._left.extend(self._cut(next(self._steps)))
        return self._left.popleft()

    @property
    def is_between_steps(self) -> bool:
        return not self._left

    def set_step_size(self, rows: int) -> None:
        """Go on with so many rows in a step, on all ranks together. Call it between steps."""
        if rows != self.loader.layout.global_batch_size:
            self.loader.set_options(global_batch_size=rows, batch_size=None)
            self._steps = None

    def save(self) -> str:
        """Return the state as one string, since checkpoint libraries demand the same keys in every state."""
        if self._left:
            raise StateError(
                f"The state was asked for while {len(self._left)} micro-batches of the loader's step were "
                f"unread, and would be lost. Save between steps, and give the loader the size of "
                f"{self._framework}'s step as loader.global_batch_size."
            )
        return json.dumps(self.loader.state_dict())

    def restore(self, state: str) -> None:
        self.loader.load_state_dict(json.loads(state))
        self._steps = None
        self._left.clear()

    def _cut(self, batch: PackedBatch) -> Iterator[Rows]:
        refuse_ranked_answers(batch)
        if weighting := describe_weighting(batch):
            raise ConfigError(
                f"{weighting}, but the loss of {self._framework} is the plain mean over tokens. Leave that "
                "out, or train with PackedTrainer or streampack.backward."
            )
        is_real, is_start = torch.zeros(2, *batch.input_ids.shape, dtype=torch.bool, device=batch.device)
        is_real.view(-1)[torch.from_numpy(batch.sequences.token_slots())] = True
        is_start.view(-1)[torch.tensor(batch.sequences.real().start, device=batch.device)] = True
        is_start[:, 0] = True
        tokens = batch.input_ids.where(is_real, 0)
        self._check_ids(tokens)
        config = self.loader.config
        inputs, rows = inputs_per_row(config), (config.mb_spec.max_tokens_per_mb or 0) // tokens.shape[1]
        whole = Rows(tokens, next_token_labels(batch), is_real, is_start)
        return map(Rows, *(tensor[:, :inputs].contiguous().split(rows) for tensor in whole))

    def _check_ids(self, tokens: torch.Tensor) -> None:
        """An embedding that is divided among ranks takes an id that none of them holds for zeros."""
        if self._vocab_size is not None and (highest := int(tokens.max())) >= self._vocab_size:
            raise ConfigError(
                f"The data has the token id {highest:,}, but {self._framework} was given a vocabulary of "
                f"{self._vocab_size:,} ids. Use the tokenizer that wrote the data, and a model of its size."
            )
