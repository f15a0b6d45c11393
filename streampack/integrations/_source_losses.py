"""Each source's loss between two logs of a trainer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from streampack.batch.packed import PackedBatch
from streampack.batch.parts import input_shape
from streampack.batch.targets import TrainedTokens, list_trained_tokens
from streampack.errors import StreampackError, warn
from streampack.models.chunks import Request
from streampack.models.logprobs import score_slots
from streampack.models.loss import losses_and_tokens, sums_by_source
from streampack.models.passes import is_scoring, reporting_to
from streampack.models.runner import logits_of, unwrap


@torch.no_grad()
def _logprobs_in(output: Any, tokens: TrainedTokens, micro: PackedBatch) -> torch.Tensor:
    fused = getattr(output, "log_probs", None)  # TRL's head makes no logits
    (rows, width), unscored = input_shape(micro), int(micro.input_form.context_size == 1)  # a row's last slot
    if isinstance(fused, torch.Tensor) and fused.shape == (rows, width - unscored):
        return F.pad(fused.detach(), (0, unscored)).flatten().to(micro.device)[tokens.slots]
    return score_slots(logits_of(output), micro, tokens.slots, Request(tokens.targets)).logprobs


class SourceLosses:
    """Running sums of each source's loss. It does nothing for fewer than two sources."""

    def __init__(self, names: list[str]) -> None:
        self._names = names if len(names) > 1 else []
        self._sums: torch.Tensor | None = None  # [sources, 2]: losses, and what they are a sum over

    def __bool__(self) -> bool:
        return bool(self._names)

    def add(self, sums: torch.Tensor) -> None:
        self._sums = sums if self._sums is None else self._sums + sums

    def add_items(self, losses: torch.Tensor, micro: PackedBatch, rows: Any = slice(None)) -> None:
        """Add the losses of whole sequences or pairs, which are those of these `rows` of `samples()`."""
        if self:
            counted = torch.stack([losses, torch.ones_like(losses)], 1).float()
            self.add(sums_by_source(counted, micro.source_ids[rows], micro))

    @contextlib.contextmanager
    def watching(self, model: torch.nn.Module, micro: PackedBatch) -> Iterator[None]:
        """Takes the cross-entropy from the model's first pass, whatever loss the trainer makes of it."""

        def take_scores(scored: torch.nn.Module, logprobs: torch.Tensor, *rest: Any) -> None:
            if any(module is unwrap(scored) for module in model.modules()):  # and not a teacher
                hook.close()
                self.add(losses_and_tokens(logprobs, *rest))

        def take(_: Any, __: Any, output: Any) -> None:
            if is_scoring():  # then the output holds no real logits
                return
            hook.close()
            tokens = list_trained_tokens(micro)
            try:
                self.add(losses_and_tokens(_logprobs_in(output, tokens, micro), tokens, micro))
            except StreampackError as error:
                warn(f"No loss by source is logged: {error} Set source_losses=False.", stacklevel=2)

        with contextlib.ExitStack() as hook:
            if self:
                hook.enter_context(model.register_forward_hook(take))
                hook.enter_context(reporting_to(take_scores))
            yield

    def take(
        self, key: str, device: torch.device, add_ranks: Callable[[torch.Tensor], Any]
    ) -> dict[str, float]:
        """Means over all ranks since they were last taken, of the sources that came. All ranks call it."""
        if not self:
            return {}
        local, self._sums = self._sums, None
        sums = add_ranks(
            torch.zeros(len(self._names), 2, device=device) if local is None else local.to(device)
        )
        pairs = zip(self._names, sums.tolist(), strict=True)
        return {f"{key}/{name}": loss / count for name, (loss, count) in pairs if count}
