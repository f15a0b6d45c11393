"""Choosing a model's input form by trying the forms on it, from the cheapest on.

A probe takes 20 to 30 forward passes of at most 33 tokens. If rows are wider than the model's
`max_position_embeddings` or `attention_chunk_size`, it adds one pass that is wider than that. Float32 weights
with flash attention are probed under bf16 autocast.
"""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from streampack.batch.form import InputForm
from streampack.batch.inputs import form_inputs
from streampack.batch.mesh import MeshPlace
from streampack.config.schema import Config
from streampack.errors import ConfigError
from streampack.media.kind import MediaProcessor
from streampack.models.forms import MaskForm, PaddedForm, PlanesForm, TreeForm, TwoWayForm, TwoWayTreeForm
from streampack.models.head_trial import HeadTrial
from streampack.models.pooling import SequenceHead
from streampack.models.pooling_trial import PoolingTrial
from streampack.models.record import heads_of, remember_form
from streampack.models.rotary import RotaryLimit, rotary_limit
from streampack.models.runner import ModelFailure, ModelRunner, UnrunnableModelError
from streampack.models.sharding import on_any_rank, shard_groups
from streampack.models.traces import ordinary_ids, table_sizes
from streampack.models.trials import MediaTrials, Trials, batch_of

_log = logging.getLogger("streampack")
_COMMON_IDS = 20_000  # the last ids of a vocabulary are often untrained
_NO_MASK = frozenset({"attention_mask"})
# Settings that bound what a token sees, which an explicit mask would overrule.
WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
# Settings past which a model may treat a row differently, however short its samples are.
_ROW_LIMITS = ("max_position_embeddings", "max_seq_len")
# Settings that count a row's slots, and not a sample's positions.
_SLOT_LIMITS = ("attention_chunk_size", "floor_scale")


class RowSizes(NamedTuple):
    """The sizes, in slots, that the model will meet."""

    longest: int  # sample
    usual_row: int
    widest_row: int

    @classmethod
    def of(cls, config: Config, batch_size: int, longest: int | None = None) -> "RowSizes":
        width, cap = max(config.widths), config.mb_spec.max_tokens_per_mb
        widest = min(cap or batch_size * width, batch_size * width)
        return cls(longest or width, widest if cap else width, max(widest, width))


@dataclasses.dataclass(frozen=True)
class ProbeResult:
    """What the probe has found."""

    name: str
    form: InputForm
    token_ids: int | None  # the rows of the embedding
    rotary: RotaryLimit | None = None  # if that is what bounds the form's positions

    def check_token_id(self, token_id: int, owner: str, hint: str = "") -> None:
        if self.token_ids is not None and token_id >= self.token_ids:
            raise ConfigError(
                f"{owner} has the token id {token_id:,}, but {self.name} has embeddings for "
                f"{self.token_ids:,} ids. Use the model's own tokenizer, or call "
                f"model.resize_token_embeddings.{hint}"
            )

    def check_pad(self, token_id: int) -> None:
        if self.token_ids is not None and token_id >= self.token_ids:
            raise ConfigError(
                f"Rows are padded with the token id {token_id:,}, but {self.name} has embeddings for "
                f"{self.token_ids:,} ids. Set packing.pad_token_id to one of them."
            )

    def holds(self, slots: int) -> bool:
        return self.form.max_positions is None or slots <= self.form.max_positions

    def check_length(self, slots: int, owner: str) -> None:
        if self.rotary and not self.holds(slots):
            raise ConfigError(
                f"{owner} takes {slots:,} positions. Past {self.rotary.positions:,}, {self.name} rescales "
                "the rotary positions of a whole pass, so a long sample would change those beside it. Lower "
                "packing.max_input_seq_length to that, and set packing.overlong to truncate, split or drop. "
                f"Or give all samples one scale: load the model with {self.rotary.remedy}."
            )
        if not self.holds(slots):
            raise ConfigError(
                f"{owner} takes {slots:,} positions, but {self.name} has learned "
                f"{self.form.max_positions:,}. Lower packing.max_input_seq_length to that, and set "
                "packing.overlong to truncate, split or drop."
            )


def probe(
    model: Any,
    sizes: RowSizes,
    groups: Sequence[Any] = (),
    *,
    padded: bool = False,
    trees: bool = False,
    media: Sequence[MediaProcessor] = (),
    mesh: MeshPlace | None = None,
) -> ProbeResult:
    """The cheapest form in which the model gives each sample what it gives that sample alone.

    All ranks of `groups` must call it, and they get one answer. With `padded`, no packed form is tried.
    With `trees`, the form takes those if the model is right on them.
    With `media`, it must be right on the spans of each of those processors.
    In a `mesh` that divides rows, the form is that for their parts.
    """
    probed = search(model, sizes, groups, padded=padded, trees=trees, media=media, mesh=mesh)
    remember_form(model, probed.form, media)
    _log.log(
        logging.WARNING if probed.form.is_padded or trees != probed.form.takes_trees else logging.INFO,
        "%s gets %s.",
        probed.name,
        probed.form,
    )
    return probed


def search(
    model: Any,
    sizes: RowSizes,
    groups: Sequence[Any] = (),
    *,
    padded: bool,
    trees: bool,
    media: Sequence[MediaProcessor],
    mesh: MeshPlace | None,
) -> ProbeResult:
    """As `probe`, for a caller that does not go on to make batches in the form that is found."""
    runner = ModelRunner(model)
    groups = [*shard_groups(runner.model), *groups]
    low_ids = ordinary_ids(runner, 32).numpy()[[1, 0, 2, 0, 1]]
    plain = {"input_ids": torch.from_numpy(low_ids)[None].to(runner.device), "use_cache": False}
    is_split = mesh is not None and mesh.size("context") > 1
    if is_split and media:
        raise ConfigError(
            f"The data holds {media[0].kind.plural}, which context parallelism would cut apart. Give the "
            "loader a mesh without cp."
        )
    with runner.untouched(plain):
        searching = _Search(runner, sizes, groups)
        probed = searching.run(low_ids, padded, trees, media)
        form = searching.split(probed.form) if is_split else probed.form
    return dataclasses.replace(probed, form=dataclasses.replace(form, mesh=mesh))


class _Search:
    """Every verdict is shared among the ranks, so that those of a sharded model run the same passes."""

    # `_start` sets these.
    _trials: Trials
    _ids: np.ndarray
    _token_ids: int | None
    _positions: int | None

    def __init__(self, runner: ModelRunner, sizes: RowSizes, groups: Sequence[Any]) -> None:
        self._runner, self._sizes, self._groups = runner, sizes, groups
        self._cause: BaseException | None = None

    def _problem(self, check: Callable[..., str | None], *arguments: Any) -> str | None:
        try:
            problem = check(*arguments)
        except ModelFailure as failure:
            problem, self._cause = str(failure), failure.__cause__
        if self._on_any_rank(problem is not None):
            return problem or "it fails on another rank"
        return problem

    def _on_any_rank(self, flag: bool) -> bool:
        return on_any_rank(flag, self._groups, self._runner.device)

    def run(
        self, low_ids: np.ndarray, padded: bool, trees: bool, media: Sequence[MediaProcessor]
    ) -> ProbeResult:
        name = self._runner.name
        # A model of one's own may insist on the packed arguments, even for a single sample.
        problem = self._problem(self._start, PaddedForm(left_out=_NO_MASK), low_ids)
        cause, head = self._cause, self._runner.head
        if problem and head and not media and not self._problem(self._measure, PaddedForm(), low_ids):
            form: InputForm = PaddedForm(reason="its head reads a whole row")
            return ProbeResult(name, self._pooling_form(head, form), self._token_ids)
        if problem and self._problem(self._start, InputForm(), low_ids):
            raise UnrunnableModelError(
                f"{name} cannot be probed: given the input_ids of one sample, {problem}. Pass a causal "
                "language model that is on its device and has its weights."
            ) from cause
        rotary = self._bound_by_rotary_scaling()
        if reason := self._problem(self._trials.check_causal):
            reason += " (it is not causal)"
        elif padded:
            reason = "they were asked for"
        else:
            reason = self._problem(self._trials.check_context)
        form = self._padded_form(reason) if reason else self._cheapest_form()
        of_media = [self._start_media(processor) for processor in media]
        if media:
            form = self._media_form(form, media, of_media)
        if trees and not form.is_padded:
            form = self._tree_form(form, of_media)
        if head:
            form = self._pooling_form(head, self._trials.sized(form))
            return ProbeResult(name, form, self._token_ids, rotary)
        loss, has_added_loss = self._trials.loss_kind()
        form = dataclasses.replace(self._trials.sized(form), loss=loss, has_added_loss=has_added_loss)
        form = dataclasses.replace(form, max_positions=self._positions)
        rows = batch_of([[self._trials.words[:5]], [self._trials.words[5:9]]], form, self._runner.device)
        heads_of(self._runner.model)[type(form)] = HeadTrial(self._runner, rows, self._on_any_rank).run()
        return ProbeResult(name, form, self._token_ids, rotary)

    def split(self, whole: InputForm) -> InputForm:
        """From the form that `run` has found, the one for parts of rows."""
        from streampack.models.split import split_form  # this loads torch's compiler, which takes a second

        form = split_form(self._runner, whole, np.resize(self._ids, 32), self._groups, self._problem)
        heads = heads_of(self._runner.model)
        heads[type(form)] = heads[type(whole)]
        return form

    def _bound_by_rotary_scaling(self) -> RotaryLimit | None:
        """Keep all positions below the one at which the model rescales, as if it had learned no more."""
        rotary = rotary_limit(self._runner.config)
        if rotary is None or rotary.positions > (self._positions or rotary.positions):
            return None
        # The config may have been edited after the model had read it.
        if rotary.is_waived and not self._problem(self._trials.check_far_position, rotary.positions):
            return None
        self._positions = rotary.positions
        return rotary

    def _measure(self, bare: InputForm, low_ids: np.ndarray) -> None:
        runner = self._runner
        inputs = form_inputs(bare, batch_of([[low_ids]], bare, runner.device))
        self._token_ids, self._positions = table_sizes(runner, inputs)
        self._ids = ordinary_ids(runner, min(self._token_ids or 32, _COMMON_IDS)).numpy()

    def _start(self, bare: InputForm, low_ids: np.ndarray) -> None:
        self._measure(bare, low_ids)
        self._trials = Trials(self._runner, bare, self._ids)

    def _pooling_form(self, head: SequenceHead, form: InputForm) -> InputForm:
        """From the form for a model's tokens, one in which each sequence gets its own logits."""
        trial = PoolingTrial(self._runner, head, self._ids)
        if not form.is_padded and (problem := self._problem(trial.check_last_token, form)):
            form = PaddedForm(reason=problem)
        if form.is_padded and (problem := self._problem(trial.check_rows, form)):
            has_pad = head.pad_token_id is not None
            remedy = "Feed it one sample at a time" if has_pad else "Set model.config.pad_token_id"
            raise ConfigError(
                f"No input form is right for {head.name}. It needs {form}, and in those {problem}. {remedy}."
            ) from self._cause
        left_out = form.left_out | self._runner.left_out
        return dataclasses.replace(form, loss="other", left_out=left_out, max_positions=self._positions)

    def _cheapest_form(self) -> InputForm:
        forms = [InputForm(), PlanesForm()]
        windows = [
            size for name in WINDOWS if isinstance(size := self._runner.setting(name), int) and size > 0
        ]
        is_flash = "flash" in str(self._runner.setting("_attn_implementation"))
        if not is_flash and all(size >= self._sizes.longest for size in windows):
            forms.append(MaskForm(dtype=self._runner.dtype))
        reason = "its samples stay apart in them"
        for form in forms:
            form = dataclasses.replace(form, max_positions=self._positions)
            problem = self._problem(self._trials.check_one_row, form)
            if not problem and (reach := self._reach()):
                problem = self._problem(self._trials.check_wide_row, form, reach)
            if not problem:
                one_row = self._problem(self._trials.check_rows, form) is not None
                return dataclasses.replace(form, reason=reason, one_row=one_row)
            if type(form) is InputForm:
                reason = f"in plain packed rows {problem}"
        return self._padded_form(reason)

    def _media_form(
        self, form: InputForm, media: Sequence[MediaProcessor], trials: Sequence[MediaTrials]
    ) -> InputForm:
        """From the form for text, one that is right for every kind of media too."""
        two_way = [processor.kind for processor in media if processor.attends_both_ways]
        is_shielded = all(processor.shields_encoder for processor in media)
        if two_way and not form.is_padded:
            form = TwoWayForm(
                reason=f"a {two_way[0].noun}'s tokens see each other",
                media=two_way[0].plural,
                dtype=self._runner.dtype,
                windows=self._windows()[1],
            )
        elif not (is_shielded or form.is_padded) and self._runner.has_flash_attention:
            form = form.without_boundaries()
        for trial in trials:
            if not form.is_padded and (problem := self._problem(trial.check, form)):
                form = self._padded_form(f"in {form.name} {problem}")
        for processor, trial in zip(media, trials, strict=True):
            if form.is_padded and (problem := self._problem(trial.check, form)):
                raise ConfigError(
                    f"No input form is right for {self._runner.name} with {processor.kind.plural} of the "
                    f"family {processor.family_name!r}: even in padded rows {problem}. It needs an adapter "
                    "of its own: see streampack.register_family."
                ) from self._cause
        return form

    def _start_media(self, processor: MediaProcessor) -> MediaTrials:
        """The trials for one kind. It is an error if the model cannot take even one sample of it."""
        kind, trials = processor.kind, MediaTrials(self._runner, self._trials, processor)
        trials.check_placeholder()
        self._cause = None
        if problem := self._problem(trials.check_alone):
            is_whole = hasattr(self._runner.config, kind.placeholder_setting)
            if is_whole and self._cause and self._runner.has_flash_attention:
                remedy = 'Flash attention may be the cause: load the model with attn_implementation="sdpa".'
            else:
                remedy = (
                    f"Load the whole model, as {kind.model_class} does, and write the data with its own "
                    "processor."
                )
            raise ConfigError(
                f"{self._runner.name} cannot take the data's {kind.plural}, which are for the family "
                f"{processor.family_name!r}: {problem}. {remedy}"
            ) from self._cause
        return trials

    def _windows(self) -> tuple[int | None, tuple[tuple[str, int | None], ...]]:
        """The sliding window if samples can pass it; and each kind of layer with its own."""
        runner, window = self._runner, self._runner.setting("sliding_window")
        window = window if isinstance(window, int) and 0 < window < self._sizes.longest else None
        kinds = sorted(set(runner.setting("layer_types") or ["sliding_attention"])) if window else [""]
        return window, tuple((kind, window if kind == "sliding_attention" else None) for kind in kinds)

    def _tree_form(self, unshared: InputForm, of_media: Sequence[MediaTrials]) -> InputForm:
        runner, trials = self._runner, self._trials
        attention, (window, windows) = runner.setting("_attn_implementation"), self._windows()
        form = TreeForm(
            dtype=runner.dtype, attention=attention, windows=windows, max_positions=self._positions
        )
        if isinstance(unshared, TwoWayForm):
            form = TwoWayTreeForm(
                media=unshared.media, dtype=runner.dtype, windows=windows, max_positions=self._positions
            )
        by_slot = [name for name in WINDOWS[1:] if 0 < (runner.setting(name) or 0) < self._sizes.widest_row]
        problem = f"its {by_slot[0]} goes by slots" if by_slot else None
        if "flash" in str(attention):
            problem = f"{attention} takes no mask"
        problem = problem or self._problem(trials.check_tree, form)
        if not problem and window and (prompt := min(window * 3 // 2, (self._positions or 1 << 30) - 16)) > 1:
            problem = self._problem(trials.check_long_tree, form, prompt)
        if not problem and (reach := self._reach()):
            problem = self._problem(trials.check_wide_row, form, reach)
        for trial in of_media:
            problem = problem or self._problem(trial.check_tree, form)
        if problem:
            return dataclasses.replace(unshared, reason=f"it cannot share prefixes: in a tree {problem}")
        one_row = self._problem(trials.check_long_tree, form, 5, 2) is not None
        return dataclasses.replace(form, reason="its answers stay apart in them", one_row=one_row)

    def _reach(self) -> int:
        """The last slot of our rows at which the model's settings say that something changes; or 0."""
        widths = dict.fromkeys(_ROW_LIMITS, self._sizes.usual_row)
        widths |= dict.fromkeys(_SLOT_LIMITS, self._sizes.widest_row)
        limits = [(self._runner.setting(name), width) for name, width in widths.items()]
        return max((size for size, width in limits if isinstance(size, int) and 2 < size < width), default=0)

    def _padded_form(self, reason: str) -> InputForm:
        for form in (PaddedForm(reason=reason), PaddedForm(reason=reason, left_out=_NO_MASK)):
            if not (problem := self._problem(self._trials.check_padded, form)):
                return form
        raise ConfigError(
            f"No input form is right for {self._runner.name}. It needs padded rows, because {reason}, and in "
            f"those {problem}. Feed it one sample at a time, from batch.samples()."
        ) from self._cause
