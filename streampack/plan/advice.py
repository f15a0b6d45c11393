"""Plan 1 must keep its batches, so where they are poor it says what would mend them."""

import warnings

import numpy as np

from streampack.catalog.catalog import Catalog
from streampack.config.schema import Config
from streampack.plan.packs import Packs

_CURE = "Set data.plan_version: 2 for a new run"
_MANY_SHARDS, _MANY_PIECES = 8, 32  # for each open one; of one sample
_POOR_FILL, _POOR_FILL_UNDER_A_CAP = 0.8, 0.5


def warn_of_a_poor_mix(config: Config, catalog: Catalog) -> None:
    data, packing = config.data, config.packing
    if not data.shuffle:
        return
    source = max(catalog.sources, key=lambda source: len(source.shards))
    if "open_shards" not in data.model_fields_set and len(source.shards) >= _MANY_SHARDS * int(
        data.open_shards
    ):
        warnings.warn(
            f"A step draws on only {data.open_shards} of its {len(source.shards):,} shards, which mixes "
            f"poorly if shards differ in topic. {_CURE}; or set data.open_shards, which also ends this "
            "warning.",
            stacklevel=2,
        )
    pieces = catalog.totals.max_length // packing.max_input_seq_length
    if packing.overlong == "split" and pieces >= _MANY_PIECES:
        warnings.warn(
            f"Up to {pieces:,} pieces of one sample come close together, so a step may be mostly one "
            f"document, and far from the sources' weights. {_CURE}: it spreads them out.",
            stacklevel=2,
        )


def warn_of_a_poor_fill(config: Config, packs: Packs) -> None:
    """Of a segment whose packs are closed by their number of samples. Its last may be nearly empty anyway."""
    packing = config.packing
    buffer, cap = int(packing.packing_buffer_size or 1), packing.max_sequences_per_bin
    if len(packs) < 4 or (most := min(buffer, cap or buffer)) == 1:
        return
    fill = packs.pieces["slots"].sum(dtype=np.int64) / (len(packs) * packing.max_input_seq_length)
    if np.median(np.diff(packs.offsets)) < most or fill >= (
        _POOR_FILL_UNDER_A_CAP if most == cap else _POOR_FILL
    ):
        return
    key = config.key("packing.max_sequences_per_bin" if most == cap else "packing.packing_buffer_size")
    other = "" if most == cap else f" Or s{_CURE[1:]}, whose default buffer grows with the width."
    warnings.warn(
        f"Packs are {fill:.0%} full, since {key} lets one hold only {most} samples. Raise it.{other}",
        stacklevel=2,
    )
