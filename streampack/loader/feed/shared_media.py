"""Completing fetched payloads from the files that samples share, so that batches carry all that they need."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from streampack.batch.compact import CompactBatches
from streampack.errors import ShardError
from streampack.formats.shared_media import EXTENSION, whole_payload
from streampack.formats.target import join_files
from streampack.media.kinds import KINDS
from streampack.storage.urls import split


def with_shared_media(
    batches: CompactBatches, shards: Sequence[Any], pieces: np.ndarray, skip: bool
) -> CompactBatches:
    """With `skip`, a payload that cannot be completed becomes empty, so that decoding skips its sample."""
    if batches.shape.processor is None:
        return batches
    files, damage = dict(batches.files), list(batches.damage)

    def whole(name: str, sample: int) -> bytes | None:
        if (stored := batches.file(name, sample)) is None or batches.skipped[sample]:
            return None
        shard = shards[pieces["shard"][sample]]
        try:
            return whole_payload(stored, split(shard.file.url)[0], shard.storage)
        except ShardError as error:
            damage.append(f"Shard {shard.name}, sample {batches.key(sample)!r}: {error}")
            if not skip:
                raise ShardError(f"{damage[-1]} To go on without it, set loader.on_error to skip.") from None
            return b""

    for name in (name for kind in KINDS for name in kind.payload_files(batches.files)):
        if name.endswith(f".{EXTENSION}"):
            files[name] = join_files([whole(name, sample) for sample in range(len(pieces))])
    return dataclasses.replace(batches, files=files, damage=damage)
