"""Running a family's image processor, with the last steps left to the device."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streampack.errors import require
from streampack.formats.processor_info import ProcessorInfo
from streampack.media.pictures.families.family import PictureFamily
from streampack.media.pictures.families.registry import open_family
from streampack.media.pictures.opening import PictureError
from streampack.media.pictures.processed import PIXELS, Processed

if TYPE_CHECKING:
    from PIL.Image import Image


class Scaling(NamedTuple):
    """In float32, `(pixels / divisor - mean) / deviation` gives what the image processor would."""

    divisor: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray


class PictureProcessor:
    """With a `scaling`, pixels stay bytes: a quarter as much to hand over, and less work for a worker."""

    def __init__(self, family: PictureFamily) -> None:
        self.family, self.scaling = family, _scaling(family)

    def __reduce__(self) -> tuple[object, ...]:
        return processor_for, (self.family.info,)

    def __call__(self, image: "Image", **settings: object) -> Processed:
        """Its placeholders are -1 if only the model can count them."""
        family = self.family
        if self.scaling:
            settings |= {"do_rescale": False, "do_normalize": False}
        try:
            arrays = family.process(image, **settings)
        except ValueError as error:
            raise PictureError(f"is refused by the image processor ({error})") from None
        if self.scaling:
            arrays[PIXELS] = arrays[PIXELS].astype(np.uint8, copy=False)
        count = family.count_processed(arrays, image.height, image.width)
        grid = family.grid(arrays) if family.has_grid_positions else (0, 0)
        return Processed(arrays, -1 if count is None else count, grid)

    @functools.cached_property
    def examples(self) -> list[Processed]:
        """Two small pictures of noise, the one with fewer placeholders first."""
        pil, found = require("PIL.Image", "images"), []
        for seed, (height, width) in enumerate(self.family.small_sizes()):
            image = pil.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8))
            found.append(self(image, **self.family.small_settings))
            if found[-1].placeholders < 0:
                found[-1] = found[-1]._replace(placeholders=self.family.count(height, width))
        return sorted(found, key=lambda picture: picture.placeholders)


def processor_for(info: ProcessorInfo) -> PictureProcessor:
    return _processor_for(info.model_dump_json())


@functools.lru_cache(16)
def _processor_for(info: str) -> PictureProcessor:
    return PictureProcessor(open_family(ProcessorInfo.model_validate_json(info)))


def _scaling(family: PictureFamily) -> Scaling | None:
    """None unless it equals the image processor to the last bit, on every value of a byte."""
    own = family.image_processor
    if family.by_channel(np.zeros(3)) is None or own.backend != "pil":
        return None
    if not (own.do_rescale and own.do_normalize):
        return None
    steps = (1 / own.rescale_factor, own.image_mean, own.image_std)
    divisor, mean, deviation = (np.full(3, step, np.float32)[:, None, None] for step in steps)
    levels = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    theirs = own.normalize(own.rescale(levels, own.rescale_factor), own.image_mean, own.image_std)
    if not np.array_equal((levels / divisor - mean) / deviation, theirs):
        return None
    return Scaling(*(np.array(family.by_channel(step.ravel())) for step in (divisor, mean, deviation)))
