"""Finding this process's place among the data-parallel ranks. No collective is ever called."""

import os
from typing import Any

import torch.distributed as dist

from streampack.errors import ConfigError


def find_rank(rank: int | None, world_size: int | None, process_group: Any) -> tuple[int, int]:
    """From the arguments, else the default process group, else torchrun's variables, else 0 of 1."""
    if rank is not None or world_size is not None:
        if rank is None or world_size is None or process_group is not None:
            raise ConfigError("Pass both rank and world_size, or process_group alone, or none of them.")
        return int(rank), int(world_size)
    if process_group is not None or (dist.is_available() and dist.is_initialized()):
        return dist.get_rank(process_group), dist.get_world_size(process_group)
    variables = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if variables[1] in (None, "", "1"):
        return 0, 1
    if not all(value and value.isdigit() for value in variables):
        raise ConfigError(
            "RANK is {!r} and WORLD_SIZE is {!r}, so this process's rank is unknown. Make the loader after "
            "the process group, or pass rank and world_size.".format(*variables)
        )
    return int(variables[0] or 0), int(variables[1] or 1)


def group_of_all(world_size: int, process_group: Any) -> Any:
    """The process group whose members all make a loader like this one, if that is known."""
    if process_group is not None or world_size == 1:
        return process_group
    is_whole = dist.is_available() and dist.is_initialized() and dist.get_world_size() == world_size
    return dist.group.WORLD if is_whole else None
