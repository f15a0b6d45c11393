"""Variable-length attention over trees: one sdpa call for each run, with the keys of its whole path."""

import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from streampack.batch.packed import PackedBatch


def tree_mask(batch: PackedBatch, window: int | None) -> torch.Tensor:
    """Stands in for a mask: [rows, 1, 2, width], the positions and the window.

    Transformers hands any 4-D tensor on to the attention. Any other attention fails on this one.
    """
    positions = batch.position_ids
    return torch.stack([positions, torch.full_like(positions, window or 0)], 1)[:, None]


def is_tree_mask(mask: Any) -> bool:
    return isinstance(mask, torch.Tensor) and mask.dtype == torch.int64 and mask.shape[1:3] == (1, 2)


class _Runs:
    """Each run's queries, keys and mask.

    The slots are cut into segments wherever a run starts or a later one branches off. A run's path lists the
    segments of its keys, and `spare` is the number of dummy queries that let it use a plain causal mask.
    """

    def __init__(self, mask: torch.Tensor, dtype: torch.dtype) -> None:
        positions, windows = mask[:, 0].transpose(0, 1).flatten(1).cpu().numpy()
        starts = np.flatnonzero(np.diff(positions, prepend=0) != 1).tolist()
        ends, paths, cuts = [*starts[1:], len(positions)], [], {len(positions)}
        path: list[tuple[int, int]] = []
        for start, end, shared in zip(starts, ends, positions[starts].tolist(), strict=True):
            path = [*_first_slots(path, shared), (start, end)]
            paths.append(path)
            cuts.update(itertools.chain(*path))
        number_of = {slot: number for number, slot in enumerate(sorted(cuts))}
        self.segments = np.diff(sorted(cuts)).tolist()
        self.sizes = [end - start for start, end in zip(starts, ends, strict=True)]
        self.paths = [[at for a, b in path for at in range(number_of[a], number_of[b])] for path in paths]
        shapes = list(zip(self.sizes, positions[starts].tolist(), strict=True))
        masks = {shape: _run_mask(*shape, int(windows[0]), dtype, mask.device) for shape in set(shapes)}
        self.masks = [masks[shape] for shape in shapes]
        self.spare = [shared if masks[size, shared] is None else 0 for size, shared in shapes]


def _first_slots(path: list[tuple[int, int]], count: int) -> list[tuple[int, int]]:
    kept = []
    for start, end in path:
        if count > 0:
            kept.append((start, min(end, start + count)))
        count -= end - start
    return kept


def _run_mask(size: int, shared: int, window: int, dtype: torch.dtype, device: torch.device) -> Any:
    """None for a causal one, which is cheaper even with spare queries if the run is most of its path."""
    if shared < size and not 0 < window < shared + size:
        return None
    lowest = torch.full((size, shared + size), torch.finfo(dtype).min, dtype=dtype, device=device)
    mask = lowest.triu(shared + 1) + lowest.tril(shared - window) if window else lowest.triu_(shared + 1)
    return mask[None, None]


@torch.compiler.disable  # the sizes differ in every pass
def attend_to_trees(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, options: Any
) -> torch.Tensor:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if options.get("position_bias") is not None:
        raise ValueError("a position bias goes by slots, and so does not follow a tree")
    known = vars(mask).setdefault("_runs", {})  # all layers get the same tensor
    runs = known.get(query.dtype) or known.setdefault(query.dtype, _Runs(mask, query.dtype))
    queries, keys, values = (
        tensor.transpose(1, 2).flatten(0, 1).unsqueeze(0).split(sizes, 1)
        for tensor, sizes in ((query, runs.sizes), (key, runs.segments), (value, runs.segments))
    )
    options, attended = options | {"is_causal": True}, []
    for own, path, own_mask, spare in zip(queries, runs.paths, runs.masks, runs.spare, strict=True):
        own = F.pad(own, (0, 0, 0, 0, spare, 0)) if spare else own
        joined = (
            parts[path[0]] if len(path) == 1 else torch.cat([parts[at] for at in path], 1)
            for parts in (keys, values)
        )
        own_query, own_key, own_value = (part.transpose(1, 2) for part in (own, *joined))
        result = sdpa_attention_forward(module, own_query, own_key, own_value, own_mask, **options)[0]
        attended.append(result[:, spare:] if spare else result)
    return torch.cat(attended, 1)[0].unflatten(0, (len(query), -1))
