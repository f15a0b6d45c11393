"""Causal attention over runs of slots: one kernel call where a device has the kernel, else one for each run.

A run is a sample, or a branch of a tree. Its keys are its path: the slots that it shares, and then its own.
Tensors here are [slots, heads, head size], with all rows end to end.

The kernel is torch's FlashAttention, on CUDA in half precision, and is compared with sdpa at its first use.
Float32 and a kernel that is missing or fails get sdpa. `torch.compile` sees one operator.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import logging
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from streampack.base.arrays import offsets_of
from streampack.batch.tensors.spans import upload
from streampack.formats.samples.tree import list_paths
from streampack.models import flash

_log = logging.getLogger("streampack")
KERNEL_DEVICES = {"cuda"}
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Reach(NamedTuple):
    """What a query sees of its past: so many positions with its own, or its chunk. 0 is no bound."""

    window: int = 0
    chunk: int = 0


class Runs:
    """A pass's runs, and what its layers derive from them. Nothing here reads from the device.

    `table` is [2, runs + 1], on the host: each run's first slot and its number of shared tokens, and then the
    number of slots. A prompt of 3 tokens with two answers of 2 is [[0, 5, 7], [0, 3, 0]].
    """

    def __init__(self, table: Tensor) -> None:
        self.table = table
        self._plans: dict[Any, Any] = {}

    @classmethod
    def of(cls, starts: Any, shared: Any, slots: int) -> "Runs":
        return cls(torch.from_numpy(np.array([np.append(starts, slots), np.append(shared, 0)], np.int64)))

    def plan(self, kind: Any, reach: Reach, dtype: torch.dtype, device: torch.device) -> Any:
        if (key := (kind, reach, dtype, device)) not in self._plans:
            bounds, shared = self.table.numpy()
            if reach.chunk:
                bounds, shared = _cut_into_chunks(bounds, shared, reach.chunk)
            self._plans[key] = kind(bounds, shared[:-1], reach.window, dtype, device)
        return self._plans[key]


def _cut_into_chunks(bounds: np.ndarray, shared: np.ndarray, chunk: int) -> tuple[np.ndarray, np.ndarray]:
    if shared.any():
        if (shared[:-1] + np.diff(bounds)).max() > chunk:
            raise ValueError("chunked attention does not follow a tree that is longer than a chunk")
        return bounds, shared
    starts = [np.arange(start, end, chunk) for start, end in itertools.pairwise(bounds)]
    bounds = np.concatenate([*starts, bounds[-1:]])
    return bounds, np.zeros_like(bounds)


class _OneCall:
    """All runs in one call of the kernel. Each branch of a tree gets a copy of its path's keys."""

    def __init__(self, bounds: np.ndarray, shared: np.ndarray, window: int, _: Any, device: Any) -> None:
        sizes = np.diff(bounds)
        lengths = shared + sizes
        key_bounds, longest = offsets_of(lengths), int(lengths.max())
        self.index = None
        if shared.any():
            self.index = upload(list_paths(bounds[:-1].copy(), shared.copy(), lengths, key_bounds), device)
        of_queries, of_keys = (upload(each.astype(np.int32), device) for each in (bounds, key_bounds))
        keys_back = window - 1 if 0 < window < longest else -1
        self.sequences = flash.Sequences(of_queries, of_keys, int(sizes.max()), longest, keys_back)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        return self.forward(query, key, value, scale, dropout)[0]

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float
    ) -> tuple[Tensor, Tensor]:
        """Return the result, and the sums that `backward` needs."""
        given = _of_one_size(query, self._by_path(key), self._by_path(value))
        attended, sums = flash.forward(given[0], given[1], given[2], self.sequences, scale, dropout)
        return attended[..., : value.shape[2]], sums

    def backward(
        self, upstream: Tensor, given: list[Tensor], attended: Tensor, sums: Tensor, scale: float
    ) -> list[Tensor]:
        """Return the gradients of the queries, keys and values, without autograd."""
        upstream, attended, *padded = _of_one_size(
            upstream, attended, given[0], *map(self._by_path, given[1:])
        )
        gradients = flash.backward(upstream, padded, attended, sums, self.sequences, scale)
        gradients = [each[..., : like.shape[2]] for each, like in zip(gradients, given, strict=True)]
        if self.index is not None:
            for at in (1, 2):
                gradients[at] = given[at].new_zeros(given[at].shape).index_add_(0, self.index, gradients[at])
        return gradients

    def _by_path(self, tensor: Tensor) -> Tensor:
        return tensor if self.index is None else tensor.index_select(0, self.index)


def _of_one_size(*tensors: Tensor) -> list[Tensor]:
    """Pad the heads to one size that is a multiple of 8, as the kernel needs. Zeros change no score."""
    size = -(-max(each.shape[2] for each in tensors) // 8) * 8
    return [
        each.contiguous() if each.shape[2] == size else F.pad(each, (0, size - each.shape[2]))
        for each in tensors
    ]


class _CallForEachRun:
    """Each run's queries, keys and mask, for sdpa.

    The slots are cut into segments wherever a run starts or a later one branches off. A run's path lists the
    segments of its keys, and `spare` is the number of dummy queries that let it use a plain causal mask.
    """

    def __init__(self, bounds: np.ndarray, shared: np.ndarray, window: int, dtype: Any, device: Any) -> None:
        paths, cuts = [], set[int]()
        path: list[tuple[int, int]] = []
        for span, count in zip(itertools.pairwise(bounds.tolist()), shared.tolist(), strict=True):
            path = [*_first_slots(path, count), span]
            paths.append(path)
            cuts.update(itertools.chain(*path))
        number_of = {slot: number for number, slot in enumerate(sorted(cuts))}
        self.segments, self.sizes = np.diff(sorted(cuts)).tolist(), np.diff(bounds).tolist()
        self.paths = [[at for a, b in path for at in range(number_of[a], number_of[b])] for path in paths]
        shapes = list(zip(self.sizes, shared.tolist(), strict=True))
        masks = {shape: _run_mask(*shape, window, dtype, device) for shape in set(shapes)}
        self.masks = [masks[shape] for shape in shapes]
        self.spare = [count if masks[size, count] is None else 0 for size, count in shapes]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        # Where the keys are grouped, sdpa's kernels for CUDA take no mask and no float32.
        if (groups := query.shape[1] // key.shape[1]) > 1 and not query.is_cpu:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        options: Any = {"scale": scale, "dropout_p": dropout, "enable_gqa": key.shape[1] != query.shape[1]}
        keys, values, attended = key.split(self.segments), value.split(self.segments), []
        runs = zip(query.split(self.sizes), self.paths, self.masks, self.spare, strict=True)
        with without_cudnn(query):
            for queries, path, mask, spare in runs:
                queries = F.pad(queries, (0, 0, 0, 0, spare, 0)) if spare else queries
                joined = (
                    parts[path[0]] if len(path) == 1 else torch.cat([parts[at] for at in path])
                    for parts in (keys, values)
                )
                q, k, v = (part.unsqueeze(0).transpose(1, 2) for part in (queries, *joined))
                result = F.scaled_dot_product_attention(
                    q, k, v, attn_mask=mask, is_causal=mask is None, **options
                )
                result = result.transpose(1, 2).squeeze(0)
                attended.append(result[spare:] if spare else result)
        return torch.cat(attended)


def without_cudnn(query: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Leave cuDNN out of sdpa: it builds a plan for each new shape, and runs have hundreds of shapes."""
    return sdpa_kernel(_WITHOUT_CUDNN) if query.is_cuda else contextlib.nullcontext()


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


def attend(
    query: Tensor, key: Tensor, value: Tensor, runs: Runs, reach: Reach, scale: float | None, dropout: float
) -> Tensor:
    """Return what sdpa gives each run's queries on its path alone."""
    kind, scale = query.device.type, query.shape[2] ** -0.5 if scale is None else scale
    if kind != "meta" and torch.is_autocast_enabled(kind) and query.dtype != torch.float64:
        query, key, value = (each.to(torch.get_autocast_dtype(kind)) for each in (query, key, value))
    if not torch.compiler.is_compiling():
        return _attend(query, key, value, runs, reach, scale, dropout)
    if dropout:  # the operator's backward pass would draw anew
        return torch.compiler.disable(_attend)(query, key, value, runs, reach, scale, dropout)
    return _operator(query, key, value, runs.table, reach.window, reach.chunk, scale)[0]


def _attend(
    query: Tensor, key: Tensor, value: Tensor, runs: Runs, reach: Reach, scale: float, dropout: float
) -> Tensor:
    return _plan(query, key, value, runs, reach)(query, key, value, scale, dropout)


def _plan(query: Tensor, key: Tensor, value: Tensor, runs: Runs, reach: Reach) -> Any:
    kind = _OneCall if has_kernel(query, key, value) else _CallForEachRun
    return runs.plan(kind, reach, query.dtype, query.device)


def has_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether torch's kernel takes such tensors, and has been seen to be right for them on their device."""
    if query.device.type not in KERNEL_DEVICES or query.dtype not in (torch.float16, torch.bfloat16):
        return False
    return kernel_works(query.device, query.dtype, *(tuple(each.shape[1:]) for each in (query, key, value)))


@functools.cache
def kernel_works(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> bool:
    # A new thread has none of the caller's grad mode, autocast or checkpointing hooks.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            problem = thread.submit(_compare_with_sdpa, device, dtype, shapes).result()
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:  # such as on an older card
            problem = f"raises {type(error).__name__} ({str(error).partition(chr(10))[0][:200]})"
    if problem:
        _log.warning(
            "On %s, torch's FlashAttention %s. Each sample gets a call of sdpa instead.", device, problem
        )
    return not problem


def _compare_with_sdpa(device: torch.device, dtype: torch.dtype, shapes: Any) -> str | None:
    """Results, and gradients with and without autograd, for runs that pass the kernel's blocks of 128."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # of this thread, or pinning would take memory on the first card
    runs, generator = Runs.of([0, 1, 151, 156, 296], [0, 0, 140, 9, 0], 300), torch.Generator().manual_seed(0)
    shapes = [*shapes, (shapes[0][0], shapes[2][1])]
    drawn = (torch.randn(300, *shape, generator=generator, device="cpu") for shape in shapes)
    *tensors, upstream = (each.to(device, dtype) for each in drawn)
    scale = 0.7 * shapes[0][1] ** -0.5
    for reach in (Reach(), Reach(window=4)):
        results = []
        for kind, precision in ((_OneCall, dtype), (_CallForEachRun, torch.float32)):
            given = [each.to(precision).detach().requires_grad_() for each in tensors]
            attended = runs.plan(kind, reach, precision, device)(*given, scale, 0.0)
            results.append([attended, *torch.autograd.grad(attended, given, upstream.to(precision))])
        actual, expected = results
        plan = runs.plan(_OneCall, reach, dtype, device)
        if not _are_close(actual, expected):
            return "does not give what sdpa gives"
        gradients = plan.backward(upstream, tensors, *plan.forward(*tensors, scale, 0.0), scale)
        if not _are_close(gradients, expected[1:]):
            return "does not give sdpa's gradients in a compiled model"
    return None


def _are_close(all_actual: list[Tensor], all_expected: list[Tensor]) -> bool:
    for actual, expected in zip(all_actual, all_expected, strict=True):
        errors, sizes = (each.flatten(1).norm(dim=1) for each in (actual - expected, expected))
        if not (errors <= 0.04 * (sizes + sizes.median())).all():
            return False
    return True


# The compiler sees one operator, whose table is data, so no graph depends on the samples' lengths.
@torch.library.custom_op("streampack::attend", mutates_args=())
def _operator(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor, window: int, chunk: int, scale: float
) -> tuple[Tensor, Tensor]:
    plan = _plan(query, key, value, _runs_of(table.numpy().tobytes()), Reach(window, chunk))
    if isinstance(plan, _OneCall):
        attended, sums = plan.forward(query, key, value, scale, 0.0)
        return attended.contiguous(), sums.contiguous()
    return plan(query, key, value, scale, 0.0).contiguous(), _like_sums(query).zero_()


@torch.library.custom_op("streampack::attend_backward", mutates_args=())
def _operator_backward(
    upstream: Tensor,
    given: list[Tensor],
    attended: Tensor,
    sums: Tensor,
    table: Tensor,
    window: int,
    chunk: int,
    scale: float,
) -> list[Tensor]:
    plan = _plan(given[0], given[1], given[2], _runs_of(table.numpy().tobytes()), Reach(window, chunk))
    if isinstance(plan, _OneCall):
        return [each.contiguous() for each in plan.backward(upstream, given, attended, sums, scale)]
    # sdpa does not hand out what its own backward pass needs, so it attends again. An operator runs with
    # autograd switched off, and no public call switches it on.
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        given = [each.detach().requires_grad_() for each in given]
        return [each.contiguous() for each in torch.autograd.grad(plan(*given, scale, 0.0), given, upstream)]


@functools.lru_cache(maxsize=1)  # all layers of a pass have one table
def _runs_of(table: bytes) -> Runs:
    return Runs(torch.frombuffer(bytearray(table), dtype=torch.int64).view(2, -1))


def _like_sums(query: Tensor) -> Tensor:
    return query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def _save_arguments(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.options = inputs[4:]


def _gradients(ctx: Any, upstream: Tensor, _: Tensor) -> Any:
    saved = ctx.saved_tensors
    return *_operator_backward(upstream, list(saved[:3]), *saved[3:], *ctx.options), None, None, None, None


_operator.register_fake(
    lambda query, key, value, *_: (query.new_empty(*query.shape[:2], value.shape[2]), _like_sums(query))
)
_operator_backward.register_fake(lambda _, given, *__: [each.new_empty(each.shape) for each in given])
_operator.register_autograd(_gradients, setup_context=_save_arguments)
