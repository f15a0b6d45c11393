"""The input form under context parallelism, and the trial that shows a model to be right in it.

The model is right if its tokens meet only in transformers' attention, which then is ours, and if it places
them by their positions alone. The trial exchanges nothing, since the ranks' weights may still differ.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from streampack.batch.data import BatchData
from streampack.batch.form import InputForm
from streampack.batch.inputs import model_positions, separators
from streampack.batch.parts import own_part
from streampack.errors import ConfigError
from streampack.formats.samples.tokens import IGNORE
from streampack.models.attention import attend_in_layer, varlen_attention
from streampack.models.attention_proof import Proof, prove
from streampack.models.exchange import SplitRuns
from streampack.models.mesh import groups_of
from streampack.models.routers import keep_masking_backbone
from streampack.models.runner import ModelRunner, loss_of, owners_of_config
from streampack.models.sharding import whole
from streampack.models.traces import changes, stands_out, trace
from streampack.models.varlen import Reach, Runs, attend

_WIDTH, _CUTS = 10, (4, 6, 7)  # of the trial's sample
_ROUNDING_STEPS = 16
# Runs a check on all ranks together, and returns what is wrong on any.
Judge = Callable[..., str | None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitForm(InputForm):
    """Each context-parallel rank gets its part of every row."""

    name: ClassVar[str] = "parts of packed rows"
    takes_parts: ClassVar[bool] = True

    proof: Proof = dataclasses.field(hash=False, repr=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitTreeForm(SplitForm):
    name: ClassVar[str] = "parts of packed rows of trees"
    takes_trees: ClassVar[bool] = True


@separators.register
def _with_split_runs(form: SplitForm, batch: BatchData) -> dict[str, Any]:
    table, (rows, width) = batch.sequences.in_slot_order(), batch.input_ids.shape
    runs: Any = Runs.of(table["start"], table["shared"], rows * width)
    torch._dynamo.maybe_mark_dynamic(runs.table, 1)
    if groups := groups_of(form.mesh, "context"):
        runs = SplitRuns(runs, width, groups[0])
    return form.proof.inputs(runs, batch.device) | {
        "input_ids": own_part(batch, batch.input_ids, batch.context.pads["input_ids"]),
        "position_ids": own_part(
            batch, model_positions(form, batch, width if batch.tree else batch.max_seqlen)
        ),
    }


def split_form(
    runner: ModelRunner, form: InputForm, words: np.ndarray, groups: Sequence[Any], judge: Judge
) -> InputForm:
    """From a model's form for whole rows, that for their parts. The model keeps our attention afterwards."""

    def refuse(problem: str) -> ConfigError:
        return ConfigError(
            f"{runner.name} cannot take context parallelism: {problem}. Give the loader a mesh without cp. "
            "For attention code of your own, leave the model out, and see "
            "streampack.integrations.attention.context_part."
        )

    if runner.head is not None:
        raise refuse("its head reads whole samples")
    if form.is_padded:
        raise refuse(f"it needs {form}")
    if form.extra_logits:
        raise refuse("it would put its tuned prompt before each part")
    if not any(getattr(each, "_supports_sdpa", False) for each in owners_of_config(runner.model)):
        raise refuse("it is no transformers model that supports sdpa")
    config, trial = runner.config.get_text_config(), _SplitTrial(runner, words)
    before, problem = config._attn_implementation, judge(trial.take_own)
    try:
        config._attn_implementation = varlen_attention()
        keep_masking_backbone(runner.model)
        if not problem and (proof := prove(runner, attend_in_layer, groups)) is not None:
            problem = judge(trial.check_parts, proof)
        else:
            problem = problem or "its attention is more than causal or sliding sdpa over packed positions"
        if problem:
            raise refuse(problem)
    except BaseException:
        config._attn_implementation = before
        raise
    assert proof
    settings = {each.name: getattr(form, each.name) for each in dataclasses.fields(InputForm)}
    settings["takes_shifted_labels"] = form.loss != "other" and not judge(trial.check_shifted_labels)
    settings["reason"] = "its tokens meet only in attention, where the ranks exchange heads for tokens"
    return (SplitTreeForm if form.takes_trees else SplitForm)(proof=proof, **settings)


class _RecordedRuns(SplitRuns):
    """Stands in for a rank that has a row's first tokens, with what a pass over the whole row has left."""

    def __init__(self) -> None:
        self.runs, self.calls = Runs.of([0], [0], _WIDTH), 0
        self.recorded: list[list[Tensor]] = []

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scale: float | None, dropout: float
    ) -> Tensor:
        given, cut = [query[0], key[0], value[0]], _WIDTH - query.shape[1]
        if cut:
            earlier = self.recorded[self.calls % len(self.recorded)]
            given = [torch.cat([first[:cut], own]) for first, own in zip(earlier, given, strict=True)]
            self.calls += 1
        else:
            self.recorded.append(given)
        return attend(given[0], given[1], given[2], self.runs, reach, scale, dropout)[None, cut:].contiguous()


class _SplitTrial:
    """Each check returns what is wrong, or None. It may also raise a ModelFailure."""

    def __init__(self, runner: ModelRunner, words: np.ndarray) -> None:
        self._runner, self._ids = runner, torch.from_numpy(words[None, :_WIDTH]).to(runner.device)

    def _inputs(self, cut: int) -> dict[str, Any]:
        positions = torch.arange(cut, _WIDTH, device=self._ids.device)[None]
        return {"input_ids": self._ids[:, cut:], "position_ids": positions, "use_cache": False}

    def take_own(self) -> None:
        self._own = trace(self._runner, self._inputs(0), np.array(_CUTS))

    def check_parts(self, proof: Proof) -> str | None:
        """A part's first token is the one that misses most if anything else carries the past."""
        runs: Any = _RecordedRuns()
        separating, by_cut = proof.inputs(runs, self._ids.device), []
        self._runner.run(self._inputs(0) | separating)
        for number, cut in enumerate(_CUTS):
            part = trace(self._runner, self._inputs(cut) | separating, np.zeros(1, np.int64))
            by_cut.append(changes(self._own.tokens(slice(number, number + 1)), part))
        # The median passes over a token that rounding sends to another expert.
        moved = {layer: float(np.median([each.get(layer, [0.0]) for each in by_cut])) for layer in by_cut[0]}
        if not runs.recorded or stands_out(moved, {}, self._own, _ROUNDING_STEPS):
            return (
                "a part of a row gets other results than the whole, as through a convolution or a recurrence"
            )
        return None

    def check_shifted_labels(self) -> str | None:
        """Whether its own loss follows `shift_labels`, and so is the same for any `labels` beside them."""
        losses = [
            loss_of(self._runner.run(self._inputs(0) | {"labels": labels, "shift_labels": self._ids}))
            for labels in (self._ids, torch.full_like(self._ids, IGNORE))
        ]
        one, other = losses
        is_same = one is not None and other is not None and torch.isclose(whole(one), whole(other))
        return None if is_same and "shift_labels" not in self._runner.left_out else "it shifts labels itself"
