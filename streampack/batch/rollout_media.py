"""The media of rollouts: a processor's results, as verl holds them, or the items themselves, as TRL does."""

import dataclasses
import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from streampack.base.arrays import span_indices
from streampack.base.checks import FormatError, check
from streampack.batch.media import BatchMedia
from streampack.formats.samples.media_fields import holds_media, is_media_name
from streampack.formats.samples.packed_rows import POSITIONS
from streampack.media.kind import MediaError, MediaProcessor, Processed
from streampack.media.kinds import KINDS, plurals
from streampack.media.processed import ProcessedSpans, digest_of

_ITEM_NAMES = frozenset(name for kind in KINDS for name in kind.columns)
# What frameworks keep beside a processor's results, and batches work out for themselves.
_DERIVED = ("images_seqlens", "num_images", "num_crops", "pixel_attention_mask")
_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class GivenMedia(NamedTuple):
    """Each value is under the last part of its name, such as `pixel_values` or `images`."""

    by_rollout: list[dict[str, Any]]
    of_all: dict[str, Any]  # a processor's results for all the rollouts together


def rollout_processors(config: Any, own: Any = None) -> tuple[MediaProcessor, ...]:
    """Return a processor for each kind that a model's rollouts may hold. `own` is that of transformers."""
    return tuple(processor for kind in KINDS if (processor := kind.rollout_processor(config, own)))


def content_key(items: Any) -> int:
    """Return a number that is the same for copies of some pictures, paths or arrays."""
    return digest_of(pickle.dumps(items))


def has_planes(fields: Mapping[str, Any]) -> bool:
    """Whether the rollouts have positions for time, height and width, which batches make for themselves."""
    given = fields.get(POSITIONS, ())
    if isinstance(given, torch.Tensor):
        return given.ndim == 3
    return bool(len(given)) and all(np.ndim(row) == 2 for row in given)


def take_media(fields: dict[str, Any]) -> GivenMedia:
    """Take the media out of the rollouts' fields."""
    count = len(fields.get("input_ids", ()))
    given = GivenMedia([{} for _ in range(count)], {})
    for name in [name for name in fields if is_media_name(name) or name in _DERIVED]:
        if not holds_media(name, fields[name]):
            continue
        column, leaf = fields.pop(name), name.rpartition(".")[2]
        if leaf not in _ITEM_NAMES and (isinstance(column, torch.Tensor) or len(column) != count):
            given.of_all[leaf] = column
            continue
        check(len(column) == count, f"{name!r} has {len(column)} rows, and input_ids has {count}")
        for own, value in zip(given.by_rollout, column, strict=True):
            own.update(value if isinstance(value, Mapping) else {leaf: value})
    for values in (given.of_all, *given.by_rollout):
        for name in [name for name in values if name in (*_DERIVED, *_OF_TEXT)]:
            del values[name]
        for name in [name for name, value in values.items() if not holds_media(name, value)]:
            del values[name]
    return given


def _on_host(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = (value.values() if value.is_nested else value).detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()
    array = np.asarray(value)
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


@dataclasses.dataclass
class RolloutMedia:
    """What the batches get, and what keeps rollouts with different media from sharing them."""

    media: tuple[BatchMedia, ...]
    keys: np.ndarray  # the ids, with a number for each distinct item in place of its placeholders
    spans: np.ndarray  # sorted rows of start and end, among those


class _Placer:
    """Finds the spans of one kind among the rollouts' ids. Equal items become one object."""

    def __init__(self, processor: MediaProcessor, own: Any, ids: np.ndarray, offsets: np.ndarray) -> None:
        self._processor, self._own, self._offsets = processor, own, offsets
        self._names = list(processor.examples[0].arrays)
        self.places = np.flatnonzero(ids == processor.placeholder_id)
        self._by_digest: dict[int, Processed] = {}
        self._known: dict[Hashable, list[tuple[Processed, int]]] = {}

    def spans(self, given: GivenMedia) -> list[tuple[Processed, int]]:
        """Return each span with its digest, in the order of the tokens. What it uses leaves `given`."""
        counts, kind = np.diff(np.searchsorted(self.places, self._offsets)), self._processor.kind
        if given.of_all.keys() & self._names:
            for values in given.by_rollout:
                for name in kind.columns:
                    values.pop(name, None)
            spans = self._take(given.of_all, len(self.places), "")
            ends = np.cumsum([0, *(span.placeholders for span, _ in spans)])
            check(
                np.isin(np.cumsum(counts), ends).all(), f"their {kind.plural} do not fit their placeholders"
            )
            return spans
        rows = enumerate(zip(given.by_rollout, counts.tolist(), strict=True))
        return [
            span for at, (values, count) in rows for span in self._take(values, count, f"in rollout {at}, ")
        ]

    def _take(self, values: dict[str, Any], placeholders: int, where: str) -> list[tuple[Processed, int]]:
        kind = self._processor.kind
        items = [values.pop(name) for name in kind.columns if name in values]
        inputs = {name: values.pop(name) for name in self._names if name in values}
        try:
            spans = (
                self._spans_of(inputs, items[0] if items else None, placeholders) if inputs or items else []
            )
        except MediaError as error:
            raise FormatError(f"{where}the {kind.plural} {error}") from None
        filled = sum(span.placeholders for span, _ in spans)
        check(
            filled == placeholders,
            f"{where}the {kind.plural} fill {filled:,} placeholders, but input_ids has {placeholders:,}. "
            "Give the ids as the processor expands them, and cut none off",
        )
        return spans

    def _spans_of(self, inputs: dict[str, Any], items: Any, placeholders: int) -> list[tuple[Processed, int]]:
        key = (placeholders, *map(id, inputs.values())) if inputs else content_key(items)
        if key not in self._known:
            if not inputs and self._own is None:
                raise MediaError("are not processed yet. Pass the model's processor as processor=")
            if not inputs:
                listed = list(items) if isinstance(items, list | tuple) else [items]
                inputs = self._processor.kind.run_processor(self._own, listed)
            if missing := [name for name in self._names if name not in inputs]:
                raise MediaError(f"lack {missing[0]!r}")
            arrays = {name: _on_host(inputs[name]) for name in self._names}
            self._known[key] = list(map(self._distinct, self._processor.split(arrays, placeholders)))
        return self._known[key]

    def _distinct(self, span: Processed) -> tuple[Processed, int]:
        digest = digest_of(*span.arrays.values())
        return self._by_digest.setdefault(digest, span), digest


def place_media(
    given: GivenMedia, processors: Sequence[MediaProcessor], own: Any, ids: np.ndarray, offsets: np.ndarray
) -> RolloutMedia:
    """Give each placeholder its item, or raise a FormatError. `own` is the user's processor, or None."""
    keys, media, extents, numbers = ids.astype(np.int32), [], [], dict[int, int]()
    held = [given.of_all, *given.by_rollout]  # so that no object's id is used again
    given = GivenMedia(list(map(dict, held[1:])), dict(held[0]))
    for processor in processors:
        placer = _Placer(processor, own, ids, offsets)
        spans, digests = map(list, zip(*found, strict=True)) if (found := placer.spans(given)) else ([], [])
        counts = np.array([span.placeholders for span in spans], np.int64)
        starts, ends = placer.places[counts.cumsum() - counts], placer.places[counts.cumsum() - 1] + 1
        check(
            np.array_equal(span_indices(starts, counts), placer.places),
            f"other tokens lie among the placeholders of a {processor.kind.noun}",
        )
        marks = [-1 - numbers.setdefault(digest, len(numbers)) for digest in digests]
        keys[placer.places] = np.repeat(marks, counts)
        extents.append(np.stack([starts, ends], 1))
        media.append(BatchMedia.of(processor, ProcessedSpans.join(starts.tolist(), spans, digests), offsets))
    if left := [name for values in (given.of_all, *given.by_rollout) for name in values]:
        raise FormatError(
            f"the model would not get their {left[0]!r}, since only "
            f"{plurals(processor.kind for processor in processors)} are delivered. To hand all media to the "
            "model yourself, name their fields in per_sample"
        )
    joined = np.concatenate(extents)
    return RolloutMedia(tuple(media), keys, joined[np.argsort(joined[:, 0])])
