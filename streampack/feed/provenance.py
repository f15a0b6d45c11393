"""Where the samples of some batches came from, and what each source gave to their steps."""

import dataclasses
from typing import Any

import numpy as np

from streampack.base.checks import check
from streampack.base.container import Container
from streampack.base.tables import as_matrix, as_table, row_type

# A sample's source, its shard's place among the `shards` of a `Provenance`, and its number in that shard.
ORIGIN = row_type(np.int32, "source", "shard", "sample")


def sample_id(shard: str, sample: int) -> str:
    return f"{shard}#{sample}"


@dataclasses.dataclass(frozen=True)
class Provenance:
    origins: np.ndarray  # a row of ORIGIN for each sample
    shards: list[str]  # the labels of those that are used
    source_loss_tokens: np.ndarray  # int64 [steps, sources], on all ranks

    def part(self, samples: slice | np.ndarray, steps: slice) -> "Provenance":
        """It holds nothing of this one's memory."""
        return Provenance(self.origins[samples].copy(), self.shards, self.source_loss_tokens[steps].copy())

    def sample_ids(self, samples: np.ndarray) -> list[str]:
        found = self.origins[samples][["shard", "sample"]].tolist()
        return [sample_id(self.shards[shard], sample) for shard, sample in found]

    def columns(self) -> dict[str, np.ndarray]:
        return {"origins": as_matrix(self.origins), "source_loss_tokens": self.source_loss_tokens}

    @classmethod
    def decode(cls, columns: Container, shards: Any, samples: int, steps: int) -> "Provenance":
        origins = as_table(columns.get("origins", np.int32, 2), ORIGIN, "origins")
        losses = columns.get("source_loss_tokens", np.int64, 2)
        is_known = (origins["source"] < losses.shape[1]) & (origins["shard"] < len(shards))
        fits = (len(origins), len(losses)) == (samples, steps) and (as_matrix(origins) >= 0).all()
        check(fits and is_known.all(), "its origins do not fit")
        return cls(origins, shards, losses)
