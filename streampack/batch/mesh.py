"""A rank's place in a device mesh, as plain data that travels with its batches."""

import dataclasses
import math
from typing import Literal, NamedTuple

# Ranks along a dimension get different samples, parts of the same rows, or equal batches.
Role = Literal["data", "context", "tensor", "pipeline"]
ROLES: dict[str, Role] = {
    "dp": "data",
    "dp_replicate": "data",
    "dp_shard": "data",
    "fsdp": "data",
    "cp": "context",
    "sp": "context",
    "tp": "tensor",
    "pp": "pipeline",
}


class Dimension(NamedTuple):
    role: Role
    rank: int
    size: int
    group: str  # the name of its process group


@dataclasses.dataclass(frozen=True)
class MeshPlace:
    """The mesh's dimensions that have several ranks, in its order, and its ranks' numbers in the job."""

    dimensions: tuple[Dimension, ...]
    members: tuple[int, ...]  # the first two, which tell the meshes of one job apart

    def size(self, role: Role) -> int:
        return math.prod(each.size for each in self.dimensions if each.role == role)

    def rank(self, role: Role) -> int:
        """Return this rank's number among those that differ only in dimensions of this role."""
        rank = 0
        for each in self.dimensions:
            if each.role == role:
                rank = rank * each.size + each.rank
        return rank
