"""The one place that decides what is fetched from remote storage: a piece's own bytes, or its neighbours too.

Neighbours come in few requests and stay in the node's cache, but are wasted unless the node trains on them.
No batch depends on what is decided here.

Even exact fetches take zstd shards by whole frames, and token files with checksums by whole blocks. A node
that reads little of a source fetches only the lengths and sizes of a tar's index, which are 2 to 16 bytes a
sample, and the checksums that it needs. Otherwise, and for shards that are solid or have further fields, it
fetches all 60 to 80.
"""

import itertools
import logging
import os
import weakref

import numpy as np

from streampack.base.arrays import make_table, offsets_of, run_sums
from streampack.catalog.catalog import Catalog
from streampack.config.schema import Config
from streampack.formats.shard import FETCH
from streampack.formats.tar.index import BLOCK_SAMPLES
from streampack.plan.packs import HOMES, Packs
from streampack.plan.planner import Planner
from streampack.plan.steps import RankLayout

logger = logging.getLogger("streampack")

_MIN_READS = 0.4  # of each byte of a run, on average, for the run to be fetched whole
_SPARSE_READS = 0.15  # of each sample, on average, below which whole indexes would add much to the bytes
_MIN_RUN_BYTES = 512 << 10
_SMALL_SOURCE_BYTES = 1 << 30  # it is fetched in large blocks, although their samples' turns lie far apart


def node_share(world_size: int) -> float:
    """Return the share of all packs that go to ranks with this node's cache, going by torchrun or Slurm."""
    here, everywhere, nodes = (
        int(value) if (value := os.environ.get(name, "")).isdecimal() else 0
        for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE", "SLURM_NNODES")
    )
    return max(1 / world_size, here / everywhere if here and everywhere else 1 / (nodes or world_size))


def _cached_and_small(sizes: np.ndarray, catalog: Catalog, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Return for each source, by its remote bytes, whether it stays in the cache, and is small too."""
    order = np.argsort(sizes, kind="stable")
    stays_cached = np.empty(len(order), bool)
    stays_cached[order] = np.cumsum(sizes[order]) <= catalog.storage.cache.size // 2
    return stays_cached, stays_cached & (sizes <= _SMALL_SOURCE_BYTES) & (config.data.lanes == 1)


def _remote_sizes(catalog: Catalog) -> np.ndarray:
    return np.array([shard.summary.size * shard.is_remote for shard in catalog.shards], np.int64)


def _shard_bounds(catalog: Catalog) -> np.ndarray:
    return offsets_of(np.array([len(source.shards) for source in catalog.sources]))


def densely_read_shards(catalog: Catalog, config: Config, share: float) -> set[str]:
    """Return the digests of the shards whose whole indexes are fetched at once, which saves requests.

    They are those of small sources, on a node that has a large `share` of all packs. The plan may need the
    lengths of a large source long before its samples.
    """
    if share < _SPARSE_READS or not catalog.is_remote:
        return set()
    sizes = run_sums(_remote_sizes(catalog), _shard_bounds(catalog))
    is_small = _cached_and_small(sizes, catalog, config)[1][catalog.source_of]
    return {shard.summary.digest for shard in itertools.compress(catalog.shards, is_small)}


class _Sources:
    """How large a planner's sources are, and how much of them is read."""

    def __init__(self, planner: Planner) -> None:
        catalog = planner.catalog
        counts = [(shard.summary.samples, shard.summary.tokens) for shard in catalog.shards]
        self.samples, tokens = np.array(counts, np.int64).T
        self.samples_before = offsets_of(self.samples)
        sizes, bounds = _remote_sizes(catalog), _shard_bounds(catalog)
        source_sizes, shares = run_sums(sizes, bounds), planner.shares()
        self.passes = np.array([share.passes for share in shares])  # in an epoch
        stored = np.maximum(run_sums(tokens, bounds), 1)
        self.selected = np.array(
            [
                share.tokens / share.passes / total if share.passes else 1.0
                for share, total in zip(shares, stored, strict=True)
            ]
        )
        # The bytes of exact ranges for each byte that is trained on. Only token files say `checked_bytes`.
        checked = [
            getattr(catalog.shards[source.shards[0]], "checked_bytes", 0) for source in catalog.sources
        ]
        reads = np.maximum(run_sums(self.samples, bounds), stored // max(planner.config.widths))
        self.exact_cost = 1 + np.array(checked) * reads / np.maximum(source_sizes, 1)
        self.stays_cached, is_small = _cached_and_small(source_sizes, catalog, planner.config)
        # Outside chunks, a run is some of the blocks that the order shuffles, or else a whole shard.
        blocks = np.maximum(_MIN_RUN_BYTES * self.samples // np.maximum(sizes * BLOCK_SAMPLES, 1), 1)
        self.run_samples = np.where(is_small[catalog.source_of], self.samples, blocks * BLOCK_SAMPLES)


_known: weakref.WeakKeyDictionary[Planner, _Sources] = weakref.WeakKeyDictionary()


def _hint_at_solid_shards(catalog: Catalog) -> None:
    sizes = _remote_sizes(catalog) * [shard.is_solid for shard in catalog.shards]
    if sizes.sum() > _SMALL_SOURCE_BYTES:
        logger.warning(
            "Every node will download nearly all of %s GB of shards, such as %s, since they are compressed "
            "in large pieces. For each to download only its part, write the data again with `streampack "
            "write --compress zstd`, or set data.lanes to the number of nodes.",
            f"{sizes.sum() / 1e9:,.0f}",
            catalog.shards[sizes.argmax()].name,
        )


def plan_fetches(
    planner: Planner, packs: Packs, layout: RankLayout, epoch: int, share: float
) -> np.ndarray | None:
    """Return a row of FETCH for each piece of one rank's packs, if storage is slow. `share` is its node's.

    A chunk is kept on its home rank, which reads most of it, and nowhere else. Other runs are kept if the
    node reads enough of their source, in all passes up to this epoch's end. Where a selection leaves little
    of a source, nothing of it is kept.
    """
    pieces = packs.pieces
    columns = {name: pieces[name] for name in ("shard", "sample", "start", "length")}
    if not planner.catalog.is_remote:
        return make_table(FETCH, len(pieces), **columns) if planner.catalog.has_solid_shards else None
    if (sources := _known.get(planner)) is None:
        sources = _known[planner] = _Sources(planner)
        is_wasteful = planner.catalog.has_solid_shards and planner.config.data.lanes == 1
        if is_wasteful and layout.rank == 0 and share < _SPARSE_READS:
            _hint_at_solid_shards(planner.catalog)
    shard, sample, source = pieces["shard"], pieces["sample"], planner.catalog.source_of[pieces["shard"]]
    first = sample - sample % sources.run_samples[shard]
    end = first + sources.run_samples[shard]
    shares = np.full(len(pieces), share := min(share * planner.config.data.lanes, 1.0))
    in_chunk = np.zeros(len(pieces), bool)
    if packs.chunks is not None:
        chunks = np.repeat(packs.chunks, np.diff(packs.offsets))
        begins = sources.samples_before[chunks["shard"]] + chunks["sample"] - sources.samples_before[shard]
        ends = begins + chunks["samples"]
        in_chunk = (chunks["home"] >= 0) & (begins <= sample) & (sample < ends)
        is_home = chunks["home"].astype(np.int64) * layout.world_size // HOMES == layout.rank
        first, end = np.where(in_chunk, np.maximum(begins, 0), first), np.where(in_chunk, ends, end)
        shares = np.where(in_chunk, is_home, shares)
    passes = np.where(sources.stays_cached, np.maximum(sources.passes * (epoch + 1), 1), 1)
    is_kept = shares * (sources.selected * sources.exact_cost * passes)[source] >= _MIN_READS
    has_run = is_kept | in_chunk  # a chunk may be in the cache for another rank's sake
    first = np.where(has_run, first, sample)
    end = np.where(has_run, np.minimum(end, sources.samples[shard]), sample + 1)
    is_sparse = share * (sources.selected * passes)[source] < _SPARSE_READS
    return make_table(
        FETCH, len(pieces), **columns, first=first, end=end, is_kept=is_kept, is_sparse=is_sparse
    )
