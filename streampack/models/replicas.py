"""The copies of a model on the data-parallel ranks: which ranks hold them, and what adds their gradients."""

import atexit
import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from streampack.batch.mesh import MeshPlace
from streampack.errors import ConfigError
from streampack.models.mesh import as_group, fsdp_units, groups_of

_Context = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclasses.dataclass
class Replicas:
    """The ranks that train one model on different data.

    Attributes:
        groups: A sum over each of these in turn is the sum over the ranks. Hybrid sharding has two.
        divisor: What the sum of the ranks' gradients is divided by.
        unwrapped: The weights whose gradients no wrapper reduces.
        no_sync: Inside, a pass keeps its gradients to this rank, if that takes no more memory.
    """

    groups: Sequence[Any]
    divisor: float
    unwrapped: list[nn.Parameter] = dataclasses.field(default_factory=list)
    no_sync: _Context = contextlib.nullcontext

    @property
    def size(self) -> int:
        return _count_ranks(self.groups)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Adds up the ranks' tensors, in place."""
        for group in self.groups:
            dist.all_reduce(tensor, group=group)
        return tensor

    @torch.no_grad()
    def reduce_unwrapped(self, device: torch.device) -> None:
        """Does what a wrapper would. A weight that no rank has used keeps its gradient of None."""
        if not (weights := [weight for weight in self.unwrapped if weight.requires_grad]):
            return
        users = self.sum(torch.tensor([int(weight.grad is not None) for weight in weights], device=device))
        for weight, count in zip(weights, users.tolist(), strict=True):
            if count:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
                self.sum(local_part(weight.grad).div_(self.divisor))


def loaded_class(module: str, name: str) -> Any:
    """The class, for `isinstance`. Nothing is imported: until its module is, the class has no instance."""
    return getattr(sys.modules.get(module), name, ())


def is_distributed_tensor(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, loaded_class("torch.distributed.tensor", "DTensor"))


def local_part(tensor: Any) -> torch.Tensor:
    """This rank's values, in the tensor's own memory."""
    return tensor.detach().to_local() if is_distributed_tensor(tensor) else tensor.detach()


def find_engine(model: nn.Module) -> Any:
    """The model's DeepSpeed engine, or None."""
    return next(iter(_modules_of(model, loaded_class("deepspeed", "DeepSpeedEngine"))), None)


def loses_offloaded_gradients(deepspeed: Any, zero_stage: int) -> bool:
    """Whether, with `offload_optimizer`, this DeepSpeed keeps the gradients of only one of several passes."""
    return zero_stage in (1, 2) and (deepspeed.__version_major__, deepspeed.__version_minor__) < (0, 19)


def find_replicas(
    model: nn.Module, world_size: int, process_group: Any, mesh: MeshPlace | None = None
) -> Replicas:
    """`world_size` ranks divide the data. It refuses a model that is spread over its ranks in another way."""
    process_group, parts = as_group(process_group), mesh.size("context") if mesh else 1
    if _modules_of(model, nn.DataParallel):
        raise ConfigError("DataParallel would cut packed rows apart. Use one process for each GPU instead.")
    replicas = _of_deepspeed(model) or _of_fsdp(model) or _of_fully_shard(model) or _of_ddp(model)
    if replicas is None:
        if mesh is not None and process_group is None:
            groups = groups_of(mesh, "data", "context")
        else:
            groups = _groups_of_bare_model(model, world_size, process_group)
        replicas = Replicas(groups, _count_ranks(groups), list(model.parameters()))
    elif process_group is not None and dist.get_world_size(process_group) != replicas.size:
        raise ConfigError(
            f"process_group has {dist.get_world_size(process_group)} ranks, but the model's wrapper reduces "
            f"gradients over {replicas.size}. Leave process_group out."
        )
    if parts > 1 and replicas.size != world_size * parts:
        raise ConfigError(
            f"{world_size} data-parallel times {parts} context-parallel ranks share a step, but the model's "
            f"gradients are reduced over {replicas.size}. Wrap or shard it over all of them, as with "
            "fully_shard(model, mesh=mesh['dp', 'cp']), and leave process_group out."
        )
    if world_size * parts not in (1, replicas.size):
        raise ConfigError(
            f"The batch is one of {world_size} ranks' parts of a step, but the model's gradients are reduced "
            f"over {replicas.size}. Give the loader the mesh, or the rank and world_size of the "
            "data-parallel ranks alone."
        )
    _check_unwrapped(replicas)
    if replicas.size == 1:
        replicas.unwrapped = []
    return replicas


def copy_from_first_rank(tensors: Iterable[torch.Tensor], groups: Sequence[Any]) -> None:
    """Gives every rank the first rank's values, as DDP does with the weights when it is made."""
    parts = [local_part(tensor) for tensor in tensors]
    own = [(tuple(part.shape), str(part.dtype)) for part in parts]
    for group in groups:
        layouts: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(layouts, own, group)
        if any(layout != own for layout in layouts):
            raise ConfigError(
                "The ranks' models have weights of different shapes or types, so they are no copies of one "
                "model. Give every data-parallel rank the same model."
            )
        for part in parts:
            dist.broadcast(part.as_subclass(torch.Tensor), group=group, group_src=0)


def _count_ranks(groups: Iterable[Any]) -> int:
    return math.prod(map(dist.get_world_size, groups))


def _modules_of(model: nn.Module, kind: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, kind)]


def _weights_outside(model: nn.Module, inside: Iterable[Any]) -> list[nn.Parameter]:
    known = set(map(id, inside))
    return [weight for weight in model.parameters() if id(weight) not in known]


@contextlib.contextmanager
def _all_of(contexts: Iterable[_Context]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        yield


def _of_deepspeed(model: nn.Module) -> Replicas | None:
    if (engine := find_engine(model)) is None:
        return None
    if engine.pipeline_parallelism or engine.sequence_parallel_size > 1:
        raise ConfigError(
            "DeepSpeed's pipeline and sequence parallelism cut a batch in ways of their own, which do not "
            "keep packed samples apart. Turn them off."
        )
    groups = [engine.data_parallel_group]
    return Replicas(groups, _count_ranks(groups))


def _of_ddp(model: nn.Module) -> Replicas | None:
    if not (wrappers := _modules_of(model, DistributedDataParallel)):
        return None
    groups = [wrappers[0].process_group]
    unwrapped = _weights_outside(model, (weight for each in wrappers for weight in each.parameters()))
    # A static graph is recorded in the first backward pass, which fails if that does not sync.
    held = [each.no_sync for each in wrappers if not each.static_graph]
    return Replicas(groups, _count_ranks(groups), unwrapped, lambda: _all_of(held))


def _of_fsdp(model: nn.Module) -> Replicas | None:
    """FSDP's first version. Its `no_sync` keeps whole gradients, so it is used only if nothing is sharded."""
    kind = loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel")
    if not (wrappers := _modules_of(model, kind)):
        return None
    root = wrappers[0]
    groups = [root.process_group]
    if "HYBRID" in root.sharding_strategy.name:
        groups.append(root._inter_node_pg)
    unwrapped = [weight for weight in model.parameters() if not getattr(weight, "_fsdp_flattened", False)]
    is_whole = all(each.sharding_strategy.name == "NO_SHARD" for each in wrappers)
    no_sync = root.no_sync if is_whole else contextlib.nullcontext
    return Replicas(groups, _count_ranks(groups), unwrapped, no_sync)


def _of_fully_shard(model: nn.Module) -> Replicas | None:
    if not (units := fsdp_units(model)):
        return None

    def reduced_over(unit: Any) -> list[Any]:
        names = "shard_process_group", "replicate_process_group"
        return [getattr(unit.mesh_info, name) for name in names if hasattr(unit.mesh_info, name)]

    divisors = {unit.gradient_divide_factor or _count_ranks(reduced_over(unit)) for unit in units}
    if len(divisors) > 1:
        raise ConfigError(
            f"FSDP divides the gradients of the model's parts by different numbers, {sorted(divisors)}. Call "
            "set_gradient_divide_factor with one number on all of them."
        )
    weights = (weight for unit in units for weight in unit.fsdp_params)
    forms = (
        getattr(weight, name, None) for weight in weights for name in ("sharded_param", "_unsharded_param")
    )

    @contextlib.contextmanager
    def without_all_reduce() -> Iterator[None]:
        """Each pass scatters its gradients, or they would stay whole. Only the replicas' sum can wait."""
        held = [unit for unit in units if len(reduced_over(unit)) == 2 and unit.all_reduce_grads]
        try:
            for unit in held:
                unit.all_reduce_grads = False
            yield
        finally:
            for unit in held:
                unit.all_reduce_grads = True

    groups = max(map(reduced_over, units), key=_count_ranks)
    return Replicas(groups, divisors.pop(), _weights_outside(model, forms), without_all_reduce)


def _groups_of_bare_model(model: nn.Module, world_size: int, process_group: Any) -> list[Any]:
    if process_group is not None:
        return [process_group]
    if world_size == 1:
        return []
    if not dist.is_initialized():
        if os.environ.get("WORLD_SIZE") != str(world_size) or "MASTER_ADDR" not in os.environ:
            raise ConfigError(
                f"The batch is one of {world_size} ranks' parts of a step, but no process group connects "
                "those ranks. Launch with torchrun, or call torch.distributed.init_process_group. To add up "
                "the ranks' gradients yourself, use streampack.model_loss."
            )
        dist.init_process_group(dist.get_default_backend_for_device(next(model.parameters()).device))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    if dist.get_world_size() != world_size:
        raise ConfigError(
            f"The batch is one of {world_size} ranks' parts of a step, and the job has "
            f"{dist.get_world_size()} ranks. Pass those that share the step as process_group=."
        )
    return [dist.group.WORLD]


def _check_unwrapped(replicas: Replicas) -> None:
    marks = "ds_id", "_hp_mapping", "param_idx_in_group", "_fsdp_flattened"  # of DeepSpeed, and of FSDP
    if any(hasattr(weight, mark) for weight in replicas.unwrapped for mark in marks):
        raise ConfigError(
            "DeepSpeed or FSDP has this model's weights, but model is the module inside their wrapper. Pass "
            "the engine or the wrapper."
        )
    data_ranks = {rank for group in replicas.groups for rank in dist.get_process_group_ranks(group)}
    weights: Iterable[Any] = filter(is_distributed_tensor, replicas.unwrapped)
    for mesh in {weight.device_mesh for weight in weights}:
        if len(shared := data_ranks.intersection(mesh.mesh.flatten().tolist())) > 1:
            raise ConfigError(
                f"The ranks {sorted(shared)} each hold a part of the model, as under tensor parallelism, so "
                "they need equal batches. Give the loader the whole DeviceMesh as mesh=, with that dimension "
                "named tp."
            )
