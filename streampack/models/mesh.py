"""Reading a torch `DeviceMesh`, and checking that the ranks which must be fed alike are."""

import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from streampack.batch.data import BatchData
from streampack.batch.mesh import ROLES, Dimension, MeshPlace, Role
from streampack.errors import ConfigError

_GROUPS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # by name
_NAMES = (
    "Name each dimension in mesh_dim_names: dp, dp_replicate, dp_shard or fsdp if it divides the data, cp or "
    "sp if it divides each row, and tp or pp if its ranks get equal batches."
)
# The beginnings of the names of dimensions along which shards of one model may get different data.
_MAY_DIFFER = ("dp", "fsdp", "cp", "sp", "ep", "efsdp")


def read_mesh(mesh: Any) -> MeshPlace:
    """Return this rank's place in the mesh. No collective is called."""
    if isinstance(mesh, MeshPlace):  # another loader's
        return mesh
    if not isinstance(mesh, DeviceMesh):
        raise ConfigError(f"mesh is a {type(mesh).__name__}. Pass a torch DeviceMesh, from init_device_mesh.")
    if not (names := mesh.mesh_dim_names):
        raise ConfigError(f"The mesh's dimensions have no names. {_NAMES}")
    if unknown := [name for name in names if name not in ROLES]:
        raise ConfigError(
            f"The mesh has a dimension {unknown[0]!r}. {_NAMES} Or pass only some, as mesh['dp', 'cp']."
        )
    if (coordinate := mesh.get_coordinate()) is None:
        raise ConfigError(f"Rank {dist.get_rank()} is not in the mesh. Give each rank a mesh that it is in.")
    dimensions = []
    for name, rank, size in zip(names, coordinate, mesh.shape, strict=True):
        if size > 1:
            group = mesh.get_group(name)
            _GROUPS[group.group_name] = group
            # Parts are exchanged in the group's order, which need not be the mesh's.
            rank = group.rank() if ROLES[name] == "context" else rank
            dimensions.append(Dimension(ROLES[name], rank, size, group.group_name))
    if sum(each.role == "context" for each in dimensions) > 1:
        raise ConfigError("The mesh divides rows along both cp and sp. Make them one dimension, named cp.")
    return MeshPlace(tuple(dimensions), tuple(mesh.mesh.flatten()[:2].tolist()))


def groups_of(place: MeshPlace | None, *roles: Role) -> list[Any]:
    """Return the process groups of the dimensions that have these roles."""
    names = [each.group for each in (place.dimensions if place else ()) if each.role in roles]
    if any(name not in _GROUPS for name in names):
        raise ConfigError(
            "The process groups of this batch's mesh are gone, or belong to another process. Make the loader "
            "again, with the present mesh."
        )
    return [_GROUPS[name] for name in names]


def as_group(process_group: Any) -> Any:
    """Return the process group itself, or that of a mesh of data-parallel ranks such as `mesh["dp"]`."""
    if not isinstance(process_group, DeviceMesh):
        return process_group
    names = process_group.mesh_dim_names or ("dp",)
    if process_group.ndim > 1 or ROLES.get(names[0], "data") != "data":
        raise ConfigError(
            f"process_group is {process_group}, and not one dimension of data-parallel ranks. Pass "
            "mesh['dp'], or give the whole mesh to the loader as mesh=."
        )
    return process_group.get_group()


def tensor_parallel_groups(model: nn.Module) -> list[Any]:
    """Return the groups whose ranks each compute a part of the same pass, and so need equal batches."""
    # FSDP gathers its weights before it computes, so the dimensions that it shards over may have any name.
    gathered = {
        getattr(unit.mesh_info, name, None)
        for unit in fsdp_units(model)
        for name in ("shard_process_group", "replicate_process_group")
    }
    weights: Iterable[Any] = (weight for weight in model.parameters() if hasattr(weight, "device_mesh"))
    groups = (
        group
        for mesh in dict.fromkeys(weight.device_mesh for weight in weights)
        for name, group in zip(mesh.mesh_dim_names or [""] * mesh.ndim, mesh.get_all_groups(), strict=True)
        if group.size() > 1 and group not in gathered and not name.startswith(_MAY_DIFFER)
    )
    return list(dict.fromkeys(groups))


def fsdp_units(model: nn.Module) -> list[Any]:
    """Return FSDP2's groups of weights. It has setters but no getters for what is read from them."""
    units: list[Any] = []
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            units += filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])
    return units


def batch_digest(batch: BatchData) -> int:
    """Return a checksum of the batch's tokens and labels. It waits for their device."""
    digest = 0
    for tensor in (batch.input_ids, batch.labels):
        digest = zlib.crc32(tensor.cpu().contiguous().numpy().data, digest)
    return digest


def find_difference(value: Any, groups: Iterable[Any]) -> dict[int, Any]:
    """Return two ranks of one group whose values differ, with those values; or nothing. All call it."""
    found: dict[int, Any] = {}
    for group in groups:
        given: list[Any] = [None] * group.size()
        dist.all_gather_object(given, (value, found), group)
        ranks = dist.get_process_group_ranks(group)
        found = next((earlier for _, earlier in given if earlier), {})
        for rank, (other, _) in zip(ranks, given, strict=True):
            if not found and other != given[0][0]:
                found = {ranks[0]: given[0][0], rank: other}
    return found
