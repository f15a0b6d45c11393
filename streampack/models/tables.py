"""The sizes of a model's tables of tokens and of positions, found by watching what it looks up."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from streampack.models.bench import Bench


class _Lookup(NamedTuple):
    rows: int
    indices: list[int]


class _Lookups(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[_Lookup] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.embedding and len(args) > 1:
            self.seen.append(_Lookup(len(args[1]), args[0].flatten().tolist()))
        return func(*args, **(kwargs or {}))


def table_sizes(bench: Bench, one_sample: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """The number of token ids and of learned positions; None where the model has no such table.

    The sample's ids must not rise by one, since that is how a lookup of positions is told.
    """
    ids = one_sample["input_ids"].flatten().tolist()
    with _Lookups() as lookups:
        bench.run(one_sample)
    tokens = next((seen.rows for seen in lookups.seen if seen.indices == ids), bench.setting("vocab_size"))
    # A table may start at an offset, and prompt tuning takes its first positions.
    positions = [
        rows - indices[-len(ids)]
        for rows, indices in lookups.seen
        if len(indices) >= len(ids)
        and indices == list(range(indices[0], indices[0] + len(indices)))
        and indices[-1] < rows - 1  # a table that is read to its end holds a prompt, not positions
    ]
    return tokens, min(positions, default=None)


def ordinary_ids(bench: Bench, limit: int) -> torch.Tensor:
    """The ids below `limit` to which the config gives no special meaning, such as a picture's place."""
    special = {0, 1, 2}
    for config in (bench.config, bench.config.get_text_config()) if bench.config is not None else ():
        for name, value in vars(config).items():
            if name.endswith(("_token_id", "_token_index")) and isinstance(value, int | list | tuple):
                special.update([value] if isinstance(value, int) else value)
    return torch.tensor([token for token in range(limit) if token not in special], device="cpu")
