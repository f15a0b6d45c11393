"""Finding this process's place among the data-parallel ranks. No collective is ever called."""

import os
from typing import Any, NamedTuple

import torch.distributed as dist

from streampack.batch.mesh import MeshPlace
from streampack.errors import ConfigError
from streampack.models.mesh import groups_of, read_mesh


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class Place(NamedTuple):
    rank: int
    world_size: int
    is_given: bool = False  # by the user, and not found out
    mesh: MeshPlace | None = None

    def check(self) -> None:
        """Refuse a place that was found before the default process group was made, and is not its own."""
        if self.is_given or not has_group() or self[:2] == (now := (dist.get_rank(), dist.get_world_size())):
            return
        raise ConfigError(
            f"This loader was made as rank {self.rank} of {self.world_size}, before the process group in "
            f"which this process is rank {now[0]} of {now[1]}. Ranks would train on the same samples. Make "
            "the loader after torch.distributed.init_process_group, in each process. If this rank is meant "
            "to read all the data, pass rank=0, world_size=1."
        )


def find_place(rank: int | None, world_size: int | None, process_group: Any, mesh: Any = None) -> Place:
    """From the arguments, else the default process group, else torchrun's variables, else 0 of 1."""
    if mesh is not None:
        if rank is not None or world_size is not None or process_group is not None:
            raise ConfigError("mesh says where each rank is. Leave out rank, world_size and process_group.")
        place = read_mesh(mesh)
        return Place(place.rank("data"), place.size("data"), is_given=True, mesh=place)
    if rank is not None or world_size is not None:
        if rank is None or world_size is None or process_group is not None:
            raise ConfigError("Pass both rank and world_size, or process_group alone, or none of them.")
        return Place(int(rank), int(world_size), is_given=True)
    if process_group is not None or has_group():
        return Place(
            dist.get_rank(process_group), dist.get_world_size(process_group), process_group is not None
        )
    variables = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if variables[1] in (None, "", "1"):
        return Place(0, 1)
    if not all(value and value.isdigit() for value in variables):
        raise ConfigError(
            "RANK is {!r} and WORLD_SIZE is {!r}, so this process's rank is unknown. Make the loader after "
            "the process group, or pass rank and world_size.".format(*variables)
        )
    return Place(int(variables[0] or 0), int(variables[1] or 1))


def groups_of_all(place: Place, process_group: Any) -> list[Any]:
    """The process groups whose members all fit a loader like this one to the same model, where known."""
    if place.mesh is not None:
        return groups_of(place.mesh, "data", "context", "tensor")  # a pipeline's stages are other models
    if process_group is not None:
        return [process_group]
    is_whole = place.world_size > 1 and has_group() and dist.get_world_size() == place.world_size
    return [dist.group.WORLD] if is_whole else []
