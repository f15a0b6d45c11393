"""The experiments that show whether a form gives a model its pictures rightly."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from streampack.base.arrays import offsets_of
from streampack.batch.form import InputForm
from streampack.batch.pictures import BatchPictures
from streampack.errors import ConfigError
from streampack.media.pictures.processed import ProcessedPictures
from streampack.media.pictures.processing import PictureProcessor
from streampack.models.bench import Bench, logits_of
from streampack.models.traces import Trace, trace
from streampack.models.trials import Trials, batch_of

# For each sample, which of the two example pictures it holds.
_Row = Sequence[tuple[int, ...]]
_WATCHED = ((0,), (1, 0))


class PictureTrials:
    """As `Trials`. The truth is a sample alone, whose positions and mask the model makes by itself."""

    def __init__(self, bench: Bench, trials: Trials, processor: PictureProcessor) -> None:
        self._bench, self._trials, self._processor = bench, trials, processor
        self._placeholder = processor.family.info.placeholder_id
        self._text = trials.words[trials.words != self._placeholder]
        self._alone: list[Trace] = []

    def check_placeholder(self) -> None:
        own = getattr(self._bench.config, "image_token_id", None)
        if own not in (None, self._placeholder):
            raise ConfigError(
                f"The data's pictures have the placeholder id {self._placeholder:,}, but {self._bench.name} "
                f"has image_token_id {own:,}. Write the data with the model's own processor."
            )

    def check_alone(self) -> str | None:
        """Whether the model looks at pixels at all. NaN shows even through a new projector of zeros."""
        for pictures in _WATCHED:
            inputs, slots = self._inputs([[pictures]], self._trials.bare)
            if self._trials.bare.is_padded:
                inputs.pop("position_ids", None)
            self._alone.append(trace(self._bench, inputs, slots[0], self._trials.extra_logits))
        spoiled = {
            name: torch.full_like(value, torch.nan)
            for name, value in inputs.items()
            if isinstance(value, torch.Tensor) and value.is_floating_point()
        }
        if spoiled and not logits_of(self._bench.run(inputs | spoiled)).isnan().any():
            return "it does not look at them"
        return None

    def check(self, form: InputForm) -> str | None:
        """Two rows, in which the watched samples have other samples and pictures before them."""
        inputs, slots = self._inputs([[(), (1,), _WATCHED[0]], [(0,), _WATCHED[1]]], form)
        found = trace(self._bench, inputs, np.append(slots[2], slots[4]), self._trials.extra_logits)
        parts = found.tokens(slice(len(slots[2]))), found.tokens(slice(len(slots[2]), None))
        if any(map(self._trials.differ, parts, self._alone)):
            return "a sample with pictures does not give what it gives alone"
        return None

    def _inputs(self, rows: Sequence[_Row], form: InputForm) -> tuple[dict[str, Any], list[np.ndarray]]:
        """The model's arguments; and for each sample, the slots of its last picture's start and after it."""
        examples, text = self._processor.examples, self._text

        def tokens(pictures: tuple[int, ...]) -> np.ndarray:
            blocks = [[*[self._placeholder] * examples[at].placeholders, *text[-4:]] for at in pictures]
            return np.array([*text[: 3 + 2 * sum(pictures)], *itertools.chain(*blocks)])

        packs = [list(map(tokens, row)) for row in rows]
        samples = list(itertools.chain(*packs))
        is_placeholder = np.concatenate(samples) == self._placeholder
        firsts = np.flatnonzero(is_placeholder & ~np.roll(is_placeholder, 1)).tolist()
        held = [examples[at] for row in rows for pictures in row for at in pictures]
        offsets = offsets_of(np.array(list(map(len, samples))))
        pictures = BatchPictures.of(self._processor, ProcessedPictures.join(firsts, held), offsets)
        batch = batch_of(packs, form, self._bench.device)._changed(_pictures=pictures).to(self._bench.device)
        ends = (batch.sequences.start + batch.sequences.length).tolist()
        count = examples[0].placeholders
        watched = np.append(np.arange(min(count, 6)) - count - 4, np.arange(-4, 0))
        return form.arguments(batch), [end + watched for end in ends]
