"""One forward pass that scores a batch's tokens, in the cheapest way that the probe has found right.

The cheapest runs the output layer in chunks. The next asks the model for the logits of the trained slots
alone, which needs a pass of one row and `logits_to_keep`. It serves an output layer that has an adapter, is
quantised or is split, a model that is compiled whole, and one that does more to its logits than scale and cap
them. All logits are made for a model that has a user's forward hook, has a loss term that depends on them, or
was never probed. A user's own model gets chunks if `get_output_embeddings` returns its last `nn.Linear`.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from streampack.batch.form import InputForm
from streampack.batch.packed import PackedBatch
from streampack.batch.parts import input_shape
from streampack.batch.targets import TrainedTokens
from streampack.models.chunks import Request, TokenScores, score_logits
from streampack.models.head import HeadFacts, HeadPass, is_watched, label_inputs, plain_heads, stand_in_labels
from streampack.models.logprobs import after_prompts, score_slots
from streampack.models.record import heads_of, record_of
from streampack.models.runner import logits_of, loss_of
from streampack.models.sharding import whole

Listener = Callable[[nn.Module, torch.Tensor, TrainedTokens, PackedBatch], None]

_LISTENER: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("listener", default=None)
_IS_SCORING = contextvars.ContextVar("is_scoring", default=False)


@contextlib.contextmanager
def _set(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def reporting_to(listener: Listener) -> contextlib.AbstractContextManager[None]:
    """Inside, each pass tells the listener its model, its log-probs, their tokens and its batch."""
    return _set(_LISTENER, listener)


def is_scoring() -> bool:
    """Whether a `ScoringPass` has called the model that is running, whose logits may so be a stand-in."""
    return _IS_SCORING.get()


class Scored(NamedTuple):
    scores: TokenScores
    weighted_sum: Any  # of the log-probs, if the request has weights
    terms: torch.Tensor | None  # what the model adds to its loss, such as a router's term
    output: Any


class ScoringPass:
    """`batch` is arranged for the model, which gets its inputs in `form`, or else in the batch's own."""

    def __init__(
        self, model: nn.Module, batch: PackedBatch, tokens: TrainedTokens, form: InputForm | None = None
    ) -> None:
        self.model, self.batch, self.tokens, self._form = model, batch, tokens, form or batch.input_form
        look_up = _look_up
        if torch.compiler.is_compiling():
            look_up = torch.compiler.disable(_look_up)
        self._facts, self._heads, self._has_router = look_up(model, self._form)

    @property
    def needs_real_labels(self) -> bool:
        """Whether the model's loss may have further terms, which it gives only beside its full logits."""
        may_have_terms = self._form.loss != "other" and (self._facts.has_terms or self._has_router)
        return may_have_terms and not (self._heads and self._facts.gives_terms)

    def call(self, inputs: dict[str, Any]) -> Any:
        with _set(_IS_SCORING, True):
            return self.model(**inputs)

    def report(self, logprobs: torch.Tensor) -> None:
        if (listener := _LISTENER.get()) is not None:
            listener(self.model, logprobs.detach(), self.tokens, self.batch)

    def run(self, inputs: dict[str, Any], request: Request, *, with_terms: bool = False) -> Scored:
        """Call the model with these inputs."""
        if self._heads:
            result = self._in_chunks(inputs, request, with_terms and self._facts.gives_terms)
        else:
            result = self._from_logits(inputs, request)
        self.report(result.scores.logprobs)
        return result

    def _in_chunks(self, inputs: dict[str, Any], request: Request, with_terms: bool) -> Scored:
        (rows, width), extra, scaling = (
            input_shape(self.batch),
            self._form.extra_logits,
            self._facts.scaling,
        )
        assert scaling is not None
        if with_terms:
            labels = stand_in_labels(self.batch.device)
            inputs = inputs | label_inputs(self.model, self._form, labels, labels.new_ones(()))
        slots = after_prompts(self.tokens.slots, width, extra)
        head_pass = HeadPass(request, slots, (rows, width + extra), scaling)
        with head_pass.replacing(self._heads):
            output = self.call(inputs)
        return Scored(*head_pass.scores(logits_of(output)), loss_of(output) if with_terms else None, output)

    def _from_logits(self, inputs: dict[str, Any], request: Request) -> Scored:
        slots = self.tokens.slots
        # The number of trained tokens varies, so a static pass makes all its logits.
        if self._facts.selects and len(self.batch.input_ids) == 1 and not self.batch.mb_spec.static:
            # Not every layer takes an empty input, and a dummy batch needs a gradient too.
            output = self.call(inputs | {"logits_to_keep": slots if len(slots) else slots.new_zeros(1)})
            logits = whole(logits_of(output))
            scores = score_logits(logits, request, None if len(slots) else slots)
        else:
            output = self.call(inputs)
            scores = score_slots(logits_of(output), self.batch, slots, request, self._form)
        total = None if request.weights is None else (request.weights * scores.logprobs).sum()
        return Scored(scores, total, None, output)


def _look_up(model: nn.Module, form: InputForm) -> tuple[HeadFacts, list[nn.Linear], bool]:
    """The output layer, hooks and the router's setting are read anew: they may change after the probe."""
    if not isinstance(model, nn.Module):  # with probe=False, any function will do
        return HeadFacts(), [], False
    facts = heads_of(model).get(type(form), HeadFacts())
    if is_watched(model):
        facts = HeadFacts(has_terms=facts.has_terms)
    heads = plain_heads(model) if facts.scaling else []
    return facts, heads, bool(record_of(model).setting("output_router_logits"))
