"""Where the samples of some batches came from, and what each source gave to their steps."""

import dataclasses

import numpy as np

from streampack.base.arrays import offsets_of, run_sums
from streampack.base.checks import check
from streampack.base.container import Container
from streampack.base.tables import as_matrix, as_table, copy_table, make_table, row_type
from streampack.catalog.catalog import Catalog
from streampack.catalog.naming import sample_id
from streampack.plan.packs import Packs

# A sample's source, its shard's place among the `shards` of a `Provenance`, its number in that shard, and the
# first of its stored tokens that is delivered.
ORIGIN = row_type(np.int32, "source", "shard", "sample", "start")


def _distinct(numbers: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers that occur, and each one's place among them. A table is faster unless it is long."""
    if bound > 16 * len(numbers):
        return np.unique(numbers, return_inverse=True)
    occurs = np.zeros(bound, np.bool_)
    occurs[numbers] = True
    return np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[numbers]


@dataclasses.dataclass(frozen=True)
class Provenance:
    origins: np.ndarray  # a row of ORIGIN for each sample
    shards: list[str]  # the labels of those that are used
    source_loss_tokens: np.ndarray  # int64 [steps, sources], on all ranks

    @classmethod
    def of(cls, catalog: Catalog, pieces: np.ndarray, packs: Packs, step_size: int) -> "Provenance":
        """The provenance of one rank's `pieces`. `packs` are those of all ranks, step after step."""
        shards, sources = pieces["shard"].astype(np.intp), len(catalog.sources)
        used, places = _distinct(shards, len(catalog.shards))
        origins = make_table(
            ORIGIN,
            len(pieces),
            source=catalog.source_of[shards],
            shard=places,
            sample=pieces["sample"],
            start=pieces["start"],
        )
        counts = np.diff(packs.offsets[:-1:step_size], append=len(packs.pieces))
        if sources == 1:
            losses = run_sums(packs.pieces["loss"], offsets_of(counts))
        else:
            cells = np.repeat(np.arange(len(counts)) * sources, counts)
            cells += catalog.source_of[packs.pieces["shard"]]
            losses = np.bincount(cells, packs.pieces["loss"], len(counts) * sources).astype(np.int64)
        labels = [catalog.labels[shard] for shard in used.tolist()]
        return cls(origins, labels, losses.reshape(-1, sources))

    def part(self, samples: slice | np.ndarray, steps: slice) -> "Provenance":
        """The provenance of some samples and steps. It holds nothing of this one's memory."""
        return Provenance(
            copy_table(self.origins[samples]), self.shards, self.source_loss_tokens[steps].copy()
        )

    def sample_ids(self, samples: np.ndarray) -> list[str]:
        places = self.origins[samples][["shard", "sample"]].tolist()
        return [sample_id(self.shards[shard], sample) for shard, sample in places]

    def columns(self) -> dict[str, np.ndarray]:
        return {"origins": as_matrix(self.origins), "source_loss_tokens": self.source_loss_tokens}

    @classmethod
    def decode(cls, columns: Container, shards: list[str], samples: int, steps: int) -> "Provenance":
        origins = as_table(columns.get("origins", np.int32, 2), ORIGIN, "origins")
        losses = columns.get("source_loss_tokens", np.int64, 2)
        is_known = (origins["source"] < losses.shape[1]) & (origins["shard"] < len(shards))
        fits = (len(origins), len(losses)) == (samples, steps) and (as_matrix(origins) >= 0).all()
        check(fits and is_known.all(), "its origins do not fit")
        return cls(origins, shards, losses)
