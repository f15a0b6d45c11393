"""From a picture's size to its text, and from its pixels to a family's model inputs."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streampack.errors import ConfigError, Option, require
from streampack.media.kind import (
    Arrays,
    Header,
    MediaExpander,
    MediaKind,
    MediaProcessor,
    PlacedSpans,
    Processed,
    Size,
)
from streampack.media.pictures.families import family_of
from streampack.media.pictures.family import PictureFamily, UnknownFamily
from streampack.media.pictures.opening import PictureError, Reduced, decode_reduced
from streampack.media.pictures.shortcuts import first_size
from streampack.media.processor import ProcessorParts

if TYPE_CHECKING:
    from PIL.Image import Image

PIXELS = "pixel_values"
_TRIAL_SIDE = 224


class PictureExpander(MediaExpander):
    def __init__(self, kind: MediaKind, parts: ProcessorParts) -> None:
        self.kind, self._parts, self._family = kind, parts, family_of(parts)
        self._family_class = type(self._family)  # a worker may not have registered it
        info = self._family.info
        self.family_name, self.recorded = info.family, info
        self.marker, self.wrappers = info.marker, self._family.wrappers or ("", "")
        self._try_settings()

    def __getstate__(self) -> dict[str, Any]:
        """An adapter that asks the processor itself would lose it on the way."""
        return {name: value for name, value in vars(self).items() if name != "_family"}

    @functools.cached_property
    def _family(self) -> PictureFamily:
        return self._family_class.of(self._parts)

    def _try_settings(self) -> None:
        """Settings that make no pixels would otherwise be found only once training starts."""
        from PIL import Image

        try:
            self._family.count(_TRIAL_SIDE, _TRIAL_SIDE)
            self._family.process(Image.new("RGB", (_TRIAL_SIDE, _TRIAL_SIDE)))
        except PictureError:  # it takes other sizes
            pass
        except Exception as error:  # transformers checks few of its settings
            raise ConfigError(
                f"{self._family.info.image_processor} cannot process a picture with these settings "
                f"({type(error).__name__}: {error}). Check the processor, and any "
                + Option("prepare.picture_settings")
                + "."
            ) from error

    def expand(self, header: Header) -> tuple[str, int]:
        return self._family.expand(*header.size), self._family.count(*header.size)


class Scaling(NamedTuple):
    """In float32, `(pixels / divisor - mean) / deviation` gives what the image processor would."""

    divisor: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray


class PictureProcessor(MediaProcessor):
    """With a `scaling`, pixels stay bytes: a quarter as much to hand over, and less work for a worker.

    A picture costs as many tokens as it has placeholders, and its grid is their rows and columns.
    """

    def __init__(self, kind: MediaKind, family: PictureFamily) -> None:
        self.kind, self.family, self.scaling = kind, family, _scaling(family)
        self.family_name, self.placeholder_id = family.name, family.info.placeholder_id
        self.is_thread_safe = family.is_built_in
        self.is_known = not isinstance(family, UnknownFamily)
        self.attends_both_ways, self.shields_encoder = family.attends_both_ways, family.shields_tower

    def __reduce__(self) -> tuple[object, ...]:
        return self.kind.processor, (self.family.info,)

    def decode(self, payload: bytes, size: Size) -> "Image | Reduced":
        family, reduced = self.family, None
        if family.is_built_in and (
            sides := first_size(family.info.image_processor, family.image_processor, *size)
        ):
            reduced = decode_reduced(payload, size, sides, family.image_processor.resample)
        return reduced or self.kind.decode(payload, size)

    def process(self, decoded: "Image | Reduced", stored_size: Size, places: np.ndarray) -> Processed:
        if isinstance(decoded, Reduced):
            arrays, size = self._arrays(decoded.image, do_resize=False), stored_size
        else:
            arrays, size = self._arrays(decoded), (decoded.height, decoded.width)
        expand = self.family.expand
        count = self.family.count_processed(arrays, *size)
        if count is None:
            if size != stored_size or not len(places):
                raise PictureError("has not the size that its placeholders were counted for")
        elif count != len(places):
            raise PictureError(f"fills {count} placeholders, but has {len(places)}")
        elif size != stored_size and expand(*size) != expand(*stored_size):  # they may name a tile's row
            raise PictureError(
                f"is {size[1]} by {size[0]} now, and so needs other tokens between its placeholders"
            )
        processed = self._processed(arrays, len(places))
        if any(processed.grid) and places[-1] - places[0] >= len(places):
            raise PictureError("has other tokens among its placeholders")
        return processed

    def split(self, arrays: Arrays, placeholders: int) -> list[Processed]:
        """Each of Idefics3's tiles is a span, since nothing says which picture it is of."""
        if arrays[PIXELS].dtype.kind != "f":
            raise PictureError("are not scaled. Give the floats that the processor makes")
        pictures = self.family.split(arrays)
        counts = [self.family.count_processed(each, *each[PIXELS].shape[-2:]) for each in pictures]
        return [
            self._processed(each, count or max(placeholders // len(pictures), 1))
            for each, count in zip(pictures, counts, strict=True)
        ]

    @functools.cached_property
    def examples(self) -> list[Processed]:
        """Two small pictures of noise, the one with fewer placeholders first."""
        pil, examples = require("PIL.Image", "images"), []
        for seed, (height, width) in enumerate(self.family.small_sizes()):
            image = pil.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8))
            arrays = self._arrays(image, **self.family.small_settings)
            if (count := self.family.count_processed(arrays, height, width)) is None:
                count = self.family.count(height, width)
            examples.append(self._processed(arrays, count))
        return sorted(examples, key=lambda picture: picture.placeholders)

    def _arrays(self, image: "Image", **settings: object) -> Arrays:
        if self.scaling:
            settings |= {"do_rescale": False, "do_normalize": False}
        try:
            arrays = self.family.process(image, **settings)
        except ValueError as error:
            raise PictureError(f"is refused by the image processor ({error})") from None
        if self.scaling:
            arrays[PIXELS] = arrays[PIXELS].astype(np.uint8, copy=False)
        return arrays

    def _processed(self, arrays: Arrays, placeholders: int) -> Processed:
        grid = self.family.grid(arrays) if self.family.has_grid_positions else (0, 0)
        return Processed(arrays, placeholders, cost=placeholders, grid=grid)

    def add_inputs(self, inputs: dict[str, Any], spans: PlacedSpans) -> None:
        family, tensors = self.family, dict(spans.tensors)
        if tensors and self.scaling and not tensors[PIXELS].is_floating_point():
            divisor, mean, deviation = map(spans.upload, self.scaling)
            tensors[PIXELS] = tensors[PIXELS].float().div_(divisor).sub_(mean).div_(deviation)
        inputs |= {
            name: tensor[None] if family.has_batch_axis else tensor for name, tensor in tensors.items()
        }
        if family.token_types:
            is_placeholder = spans.input_ids == self.placeholder_id
            inputs[family.token_types] = inputs.get(family.token_types, 0) + is_placeholder.long()
        if family.has_grid_positions:
            shifts = spans.upload(_position_shifts(spans))
            inputs["position_ids"] = inputs.get("position_ids", spans.positions) + shifts


def _position_shifts(spans: PlacedSpans) -> np.ndarray:
    """What makes plain positions four planes: those themselves, then time, height and width.

    A grid of 2 x 2 at position 1 takes as many positions as its longer side, so that [0, 1, 2, 3, 4, 5]
    becomes [0, 1, 1, 1, 1, 3] in time, [0, 1, 1, 2, 2, 3] in height and [0, 1, 2, 1, 2, 3] in width.
    """
    shifts = np.zeros((4, spans.input_ids.numel()), np.int64)
    columns_of_spans = spans.firsts, spans.placeholders, spans.grids, spans.sequence_ends
    for first, count, (rows, columns), end in zip(*(each.tolist() for each in columns_of_spans), strict=True):
        cells = np.arange(count)
        shifts[1:, first : first + count] += np.stack([0 * cells, *divmod(cells, columns)]) - cells
        shifts[1:, first + count : end] += max(rows, columns) - count
    return shifts.reshape(4, *spans.input_ids.shape)


def _scaling(family: PictureFamily) -> Scaling | None:
    """None unless it equals the image processor to the last bit, on every value of a byte."""
    processor = family.image_processor
    if family.by_channel(np.zeros(3)) is None or processor.backend != "pil":
        return None
    if not (processor.do_rescale and processor.do_normalize):
        return None
    steps = (1 / processor.rescale_factor, processor.image_mean, processor.image_std)
    divisor, mean, deviation = (np.full(3, step, np.float32)[:, None, None] for step in steps)
    levels = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    theirs = processor.normalize(
        processor.rescale(levels, processor.rescale_factor), processor.image_mean, processor.image_std
    )
    if not np.array_equal((levels / divisor - mean) / deviation, theirs):
        return None
    return Scaling(*(np.array(family.by_channel(step.ravel())) for step in (divisor, mean, deviation)))
