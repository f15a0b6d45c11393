"""The experiments that show whether a form keeps a model's samples and media apart, and what its loss is."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from streampack.base.arrays import make_table, offsets_of
from streampack.batch.collate import KeyedSample, assemble
from streampack.batch.compact import BatchShape
from streampack.batch.form import InputForm, LossKind
from streampack.batch.inputs import form_inputs
from streampack.batch.media import BatchMedia
from streampack.batch.micro.spec import MicroBatchSpec
from streampack.batch.packed import PackedBatch
from streampack.errors import ConfigError
from streampack.formats.samples.record import Sample
from streampack.formats.samples.tokens import IGNORE
from streampack.media.kind import MediaProcessor
from streampack.media.processed import ProcessedSpans
from streampack.models.runner import ModelFailure, ModelRunner, logits_of, loss_of
from streampack.models.sharding import whole
from streampack.models.traces import Layer, Trace, changes, leaps, stands_out, trace
from streampack.plan.packs import BRANCH

Packs = Sequence[Sequence[np.ndarray]]

_LENGTH = 5  # of each sample that is watched
_GROSS = 1e-3  # a relative change that no rounding in float32 gives
# In rounding steps. Passes of one shape round alike, and passes of different shapes do not.
_SAME_SHAPE, _OTHER_SHAPE, _BEYOND_DOUBT = 8, 16, 32
# For each sample of a row, which of a processor's two example spans it holds.
_Row = Sequence[tuple[int, ...]]
_WATCHED = ((0,), (1, 0))


def batch_of(
    packs: Packs, form: InputForm, device: torch.device, branches: np.ndarray | None = None
) -> PackedBatch:
    """Rows of these samples, as the model would get them from a loader."""
    keyed = [
        [KeyedSample("", Sample(ids.astype(np.int32), np.ones(len(ids), np.uint8))) for ids in pack]
        for pack in packs
    ]
    width = max(sum(map(len, pack)) for pack in packs) if branches is None else 1  # trees take what they need
    shape = BatchShape(width=width, multiple=1, batch_size=len(packs), pad_token_id=int(packs[0][0][0]))
    return assemble(keyed, shape, MicroBatchSpec(), form, branches).to(device).for_model()


def _medians(changed: Mapping[Layer, np.ndarray]) -> dict[Layer, float]:
    return {layer: float(np.median(change)) for layer, change in changed.items()}


class Trials:
    """Each check returns what is wrong, or None. It may also raise a ModelFailure.

    `bare` gives a single sample to the model in the plainest way, and what comes of that is the truth.
    """

    def __init__(self, runner: ModelRunner, bare: InputForm, ids: np.ndarray) -> None:
        self._runner, self.bare, self.extra_logits = runner, bare, 0
        self.media_settings: dict[str, Any] = {}
        rng = np.random.RandomState(0)  # a small vocabulary is shuffled anew, or samples would be alike
        rounds = [rng.permutation(ids) for _ in range(0, 8 * _LENGTH, len(ids))]
        drawn = np.concatenate(rounds)[: 8 * _LENGTH].reshape(8, _LENGTH)
        self._first, self._watched, self._others = drawn[0], list(drawn[1:4]), list(drawn[4:, :3])
        self._last, self.words = self._watched[-1], drawn.ravel()
        self.extra_logits = self._trace([[self._first]], bare, [0]).extra_logits
        self._alone = [self._trace([[sample]], bare, [0]) for sample in (self._first, self._last)]
        # Two long samples that differ only in the middle.
        self._long = [np.concatenate([self._first, other, self._last]) for other in self._others[:2]]
        self._one, self._other = (self._trace([[sample]], bare, [0], len(sample)) for sample in self._long)
        with runner.same_randomness():
            torch.rand(1, device=runner.device)  # so that dropout, if some stays on, falls elsewhere
            by_chance = _medians(changes(self._alone[0], self._trace([[self._first]], bare, [0])))
        by_shape = _medians(changes(self._alone[0], self._one.tokens(slice(_LENGTH))))
        self._noise = {layer: max(noise, by_chance.get(layer, 0)) for layer, noise in by_shape.items()}
        if self._one.step < 1e-6 and not any(by_chance.values()):
            self._heeds_length = max(by_shape.values()) > _GROSS
        else:
            self._heeds_length = leaps(by_shape, by_chance, self._one)

    def _trace(self, packs: Packs, form: InputForm, samples: list[int], length: int = _LENGTH) -> Trace:
        batch = batch_of(packs, form, self._runner.device)
        slots = (batch.sequences.start[samples, None] + np.arange(length)).ravel()
        return trace(self._runner, form_inputs(form, batch), slots, self.extra_logits)

    def check_causal(self) -> str | None:
        moved = _medians(changes(self._one.tokens(slice(_LENGTH)), self._other.tokens(slice(_LENGTH))))
        sees_ahead = stands_out(moved, {}, self._one, _BEYOND_DOUBT)
        if sees_ahead or self._heeds_length:
            self._noise = {}  # what was taken for noise is the model's way
            return "what it computes for a token depends on what follows it"
        return None

    def check_context(self) -> str | None:
        """A model whose layers start at zero shows no leak now, and may leak once it has trained."""
        moved = {layer: change[-_LENGTH:].max() for layer, change in changes(self._one, self._other).items()}
        if not stands_out(moved, {}, self._one, _SAME_SHAPE):
            return "its output does not depend on earlier tokens yet, so a leak could not be seen"
        return None

    def check_one_row(self, form: InputForm) -> str | None:
        """Short samples between the watched ones change places. The watched ones must not notice.

        Both rows hold the same tokens, so that experts get equally many and round alike. The first sample
        has nothing before it, so whatever moves it is noise.
        """
        traces = []
        for others in (self._others, self._others[1:] + self._others[:1]):
            between = [sample for pair in zip(others, self._watched, strict=False) for sample in pair]
            row = [self._first, *between, others[-1], self._first[:1]]
            traces.append(self._trace([row], form, [0, 2, 4, 6]))
        changed = {layer: change.reshape(-1, _LENGTH) for layer, change in changes(*traces).items()}
        # A leak shows at every boundary, and a token that rounding sends to another expert at one.
        moved = _medians({layer: by_sample[1:, :2].max(1) for layer, by_sample in changed.items()})
        noise = {layer: by_sample[0].max() for layer, by_sample in changed.items()}
        if stands_out(moved, noise, traces[0], _SAME_SHAPE):
            return "a sample changes the ones after it"
        ends = traces[0].tokens(slice(_LENGTH)), traces[0].tokens(slice(-_LENGTH, None))
        return self._unlike_alone(ends[0], 0) or self._unlike_alone(ends[1], 1)

    def _trace_trees(self, form: InputForm, trees: Packs, shared: Sequence[int], watched: list[int]) -> Trace:
        """A tree in each row, with its runs in the given order. Of `watched` runs, the first slots."""
        groups = np.repeat(np.arange(len(trees)), [len(tree) for tree in trees])
        branches = make_table(BRANCH, len(groups), group=groups, place=range(len(groups)), shared=shared)
        batch = batch_of(trees, form, self._runner.device, branches)
        slots = (batch.sequences.start[watched, None] + np.arange(_LENGTH)).ravel()
        return trace(self._runner, form_inputs(form, batch), slots, self.extra_logits)

    def check_tree(self, form: InputForm) -> str | None:
        """As `check_one_row`, for the answers to one prompt, of which some branch off another."""
        shallow = np.concatenate([self._first, self._watched[1]])
        fork, traces = shallow[: _LENGTH + 2], []
        deep, shared = np.concatenate([fork, self._last]), [0, *[_LENGTH - 1] * 2, *[len(fork) - 1] * 2]
        for one, other in (self._others[:2], self._others[1::-1]):
            starts = (self._first, self._watched[0]), (self._first, one), (shallow,), (fork, other), (deep,)
            traces.append(self._trace_trees(form, [list(map(np.concatenate, starts))], shared, [0, 2, 4]))
        changed = {layer: change.reshape(-1, _LENGTH) for layer, change in changes(*traces).items()}
        moved = {layer: by_run[1:, :2].max(1).min() for layer, by_run in changed.items()}
        noise = {layer: by_run[0].max() for layer, by_run in changed.items()}
        if stands_out(moved, noise, traces[0], _SAME_SHAPE):
            return "an answer changes the ones after it"
        second, third = (traces[0].tokens(slice(at * _LENGTH, (at + 1) * _LENGTH)) for at in (1, 2))
        return self._unlike_whole(second, shallow, shared[2]) or self._unlike_whole(third, deep, shared[4])

    def check_long_tree(self, form: InputForm, prompt: int, rows: int = 1) -> str | None:
        """In each row, two answers to a prompt of this length, such as one that passes a window."""
        start = np.resize(np.concatenate([self._long[0], *self._watched]), prompt)
        tree = [np.concatenate([start, answer]) for answer in (self._long[1], self._last)]
        traced = self._trace_trees(form, [tree] * rows, [0, prompt - 1] * rows, [2 * rows - 1])
        problem = self._unlike_whole(traced, tree[1], prompt - 1)
        return problem and f"after a prompt of {prompt:,} tokens, {problem}"

    def _unlike_whole(self, traced: Trace, sequence: np.ndarray, first: int) -> str | None:
        inputs = form_inputs(self.bare, batch_of([[sequence]], self.bare, self._runner.device))
        alone = trace(self._runner, inputs, first + np.arange(_LENGTH), self.extra_logits)
        return "an answer does not give what it gives alone" if self.differ(traced, alone) else None

    def differ(self, traced: Trace, alone: Trace) -> bool:
        """Whether the same tokens in passes of two shapes differ by more than this model's noise."""
        return stands_out(_medians(changes(traced, alone)), self._noise, traced, _OTHER_SHAPE)

    def check_rows(self, form: InputForm, least_tolerance: float = 0) -> str | None:
        """A batch of two rows, of which one has an empty end."""
        packs = [[self._others[0], self._first], [self._long[0][:6], self._last]]
        both = self._trace(packs, form, [1, 3])
        problems = [
            self._unlike_alone(both.tokens(slice(at * _LENGTH, (at + 1) * _LENGTH)), at, least_tolerance)
            for at in range(2)
        ]
        return problems[0] or problems[1]

    def check_padded(self, form: InputForm) -> str | None:
        """Padding on the right cannot reach a causal model's tokens, so only a gross change counts there."""
        return self.check_rows(form, max(self._one.tolerance(_BEYOND_DOUBT), _GROSS) if self._noise else 0)

    def check_wide_row(self, form: InputForm, reach: int) -> str | None:
        """A sample that lies across slot `reach` of its row."""
        before = np.resize(self._long[0], reach - 2)
        row = [*np.split(before, range(len(self._long[0]), len(before), len(self._long[0]))), self._last]
        problem = self._unlike_alone(self._trace([row], form, [len(row) - 1]), 1)
        return problem and f"past slot {reach:,} of a row, {problem}"

    def check_far_position(self, position: int) -> str | None:
        """A sample must not notice that a later token of its pass has this position."""
        batch = batch_of([[self._first, self._last[:1]]], InputForm(), self._runner.device)
        inputs, traces = form_inputs(InputForm(), batch), []
        for last in (position - 1, position):
            inputs["position_ids"][0, -1] = last
            traces.append(trace(self._runner, inputs, np.arange(_LENGTH), self.extra_logits))
        moved = {layer: change.max() for layer, change in changes(*traces).items()}
        has_moved = stands_out(moved, {}, traces[0], _SAME_SHAPE)
        return f"position {position:,} changes the other samples of its pass" if has_moved else None

    def _unlike_alone(self, traced: Trace, sample: int, least_tolerance: float = 0) -> str | None:
        moved = _medians(changes(traced, self._alone[sample]))
        if stands_out(moved, self._noise, traced, _OTHER_SHAPE, least_tolerance):
            return "a sample does not give what it gives alone"
        return None

    def loss_kind(self) -> tuple[LossKind, bool]:
        """What the model's own loss is, and whether it adds a term that the labels do not decide."""
        batch = batch_of([[self._long[0]]], self.bare, self._runner.device)
        inputs, count = form_inputs(self.bare, batch), len(self._long[0]) - 1
        scores = whole(logits_of(self._runner.run(inputs)))[0, self.extra_logits : -1].float()
        # The likeliest and the unlikeliest next tokens make two losses that lie far apart.
        targets = scores.argmax(1), scores.masked_fill(scores < -1e4, torch.inf).argmin(1)
        low, high = (F.cross_entropy(scores, target).item() for target in targets)

        def run(labels: torch.Tensor, **more: Any) -> tuple[float, Any]:
            try:
                output = self._runner.run(inputs | {"labels": labels[None]} | more)
            except ModelFailure:
                return np.nan, None
            return np.nan if (loss := loss_of(output)) is None else loss.item(), output

        likely, unlikely = (F.pad(target, (1, 0), value=IGNORE) for target in targets)
        (model_low, output), (model_high, _) = run(likely), run(unlikely)
        divided, _ = run(unlikely, num_items_in_batch=2 * count)
        added, rounding = model_high - high, self._one.tolerance(2) * high
        if not abs(model_low - low - added) <= max((high - low) / 8, rounding):
            return "other", False
        # Only a tuned prompt predicts a first token. Any other loss that heeds its label is unshifted.
        first_label, _ = run(torch.cat([unlikely[1:2], likely[1:]]))
        if not self.extra_logits and not abs(first_label - model_low) <= (high - low) / count / 4:
            return "other", False
        has_added = isinstance(getattr(output, "aux_loss", None), torch.Tensor) or abs(added) > rounding
        return "divided" if abs(divided - added - high / 2) < high / 8 else "mean", has_added

    def sized(self, form: InputForm) -> InputForm:
        """The form with what the trials have learnt of the model."""
        left_out = form.left_out | self._runner.left_out
        return self.for_media(dataclasses.replace(form, left_out=left_out, extra_logits=self.extra_logits))

    def for_media(self, form: InputForm) -> InputForm:
        return dataclasses.replace(form, media_settings=tuple(self.media_settings.items()))


class MediaTrials:
    """As `Trials`, for one kind. The truth is a sample alone, whose positions and mask the model makes."""

    def __init__(self, runner: ModelRunner, trials: Trials, processor: MediaProcessor) -> None:
        self._runner, self._trials, self._processor = runner, trials, processor
        self._placeholder = processor.placeholder_id
        self._text = trials.words[trials.words != self._placeholder]
        self._alone: list[Trace] = []
        for name in processor.model_settings:
            with contextlib.suppress(AttributeError):  # the trials then fail
                owner = runner if name == "dtype" else runner.config  # whose own may be out of date
                trials.media_settings[name] = operator.attrgetter(name)(owner)

    def check_placeholder(self) -> None:
        """Raise an error if the model's config names another placeholder than the data has."""
        kind = self._processor.kind
        expected = getattr(self._runner.config, kind.placeholder_setting, None)
        if expected not in (None, self._placeholder):
            raise ConfigError(
                f"The data's {kind.plural} have the placeholder id {self._placeholder:,}, but "
                f"{self._runner.name} has {kind.placeholder_setting} {expected:,}. Write the data with the "
                "model's own processor."
            )

    def check_alone(self) -> str | None:
        """Whether the model looks at the arrays at all. NaN shows even through a new projector of zeros."""
        for spans in _WATCHED:
            inputs, slots = self._inputs([[spans]], self._trials.bare)
            if self._trials.bare.is_padded:
                inputs.pop("position_ids", None)
            self._alone.append(trace(self._runner, inputs, slots[0], self._trials.extra_logits))
        spoiled = {
            name: torch.full_like(value, torch.nan)
            for name, value in inputs.items()
            if isinstance(value, torch.Tensor) and value.is_floating_point()
        }
        if spoiled and not logits_of(self._runner.run(inputs | spoiled)).isnan().any():
            return "it does not look at them"
        return None

    def check(self, form: InputForm) -> str | None:
        """Two rows, in which the watched samples have other samples and spans before them."""
        inputs, slots = self._inputs([[(), (1,), _WATCHED[0]], [(0,), _WATCHED[1]]], form)
        traced = trace(self._runner, inputs, np.append(slots[2], slots[4]), self._trials.extra_logits)
        parts = traced.tokens(slice(len(slots[2]))), traced.tokens(slice(len(slots[2]), None))
        if any(map(self._trials.differ, parts, self._alone)):
            return f"a sample with {self._processor.kind.plural} does not give what it gives alone"
        return None

    def check_tree(self, form: InputForm) -> str | None:
        """After another sample, a branch that shares its first span and has a second of its own."""
        shared = 3 + 2 + self._processor.examples[1].placeholders  # the text before that span, and the span
        branches = make_table(BRANCH, 3, group=[0, 1, 1], place=[0, 0, 1], shared=[0, 0, shared])
        inputs, slots = self._inputs([[(0,), (1,), _WATCHED[1]]], form, branches)
        if self._trials.differ(
            trace(self._runner, inputs, slots[2], self._trials.extra_logits), self._alone[1]
        ):
            return f"an answer after {self._processor.kind.plural} does not give what it gives alone"
        return None

    def _inputs(
        self, rows: Sequence[_Row], form: InputForm, branches: np.ndarray | None = None
    ) -> tuple[dict[str, Any], list[np.ndarray]]:
        """The model's arguments; and for each sample, the slots of its last span's start and after it."""
        examples, text = self._processor.examples, self._text

        def tokens(spans: tuple[int, ...]) -> np.ndarray:
            blocks = [[*[self._placeholder] * examples[at].placeholders, *text[-4:]] for at in spans]
            return np.array([*text[: 3 + 2 * sum(spans)], *itertools.chain(*blocks)])

        packs = [list(map(tokens, row)) for row in rows]
        samples = list(itertools.chain(*packs))
        is_placeholder = np.concatenate(samples) == self._placeholder
        firsts = np.flatnonzero(is_placeholder & ~np.roll(is_placeholder, 1)).tolist()
        held = [examples[at] for row in rows for spans in row for at in spans]
        offsets = offsets_of(np.array(list(map(len, samples))))
        media = BatchMedia.of(self._processor, ProcessedSpans.join(firsts, held), offsets)
        device = self._runner.device
        batch = dataclasses.replace(batch_of(packs, form, device, branches), media=(media,)).to(device)
        ends = (batch.sequences.start + batch.sequences.length - batch.sequences.shared).tolist()
        count = examples[0].placeholders
        watched = np.append(np.arange(min(count, 6)) - count - 4, np.arange(-4, 0))
        return form_inputs(self._trials.for_media(form), batch), [end + watched for end in ends]
