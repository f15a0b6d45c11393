"""Idefics3 and SmolVLM: a picture becomes square tiles, and one more tile that shows all of it."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from streampack.media.kind import Arrays
from streampack.media.pictures.families.family import PictureFamily
from streampack.media.pictures.parts import ProcessorParts

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_SIDE = 4096
FENCE, WHOLE = "<fake_token_around_image>", "<global-img>"


class Idefics3Family(PictureFamily):
    name = "idefics3"
    processors = ("Idefics3Processor", "SmolVLMProcessor")
    has_batch_axis = True
    shields_tower = True
    small_settings: ClassVar = {"do_resize": False, "do_image_splitting": False}

    @classmethod
    def read_options(cls, parts: ProcessorParts) -> dict[str, Any]:
        return {"image_seq_len": parts.settings.get("image_seq_len", 169)}

    def count(self, height: int, width: int) -> int:
        return (math.prod(self._tiles(height, width)) + 1) * self.options["image_seq_len"]

    def expand(self, height: int, width: int) -> str:
        rows, columns = self._tiles(height, width)
        tile = self.info.marker * self.options["image_seq_len"]
        lines = [
            "".join(f"{FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        return "\n".join([*lines, *[""] * bool(rows), f"{FENCE}{WHOLE}{tile}{FENCE}"])

    def process(self, image: "Image", **settings: Any) -> Arrays:
        # All tiles are whole squares, so padding would only add a mask of ones.
        (tiles,) = self.image_processor([[image]], do_pad=False, **settings)["pixel_values"]
        return {"pixel_values": np.stack(tiles)}

    def count_processed(self, arrays: Arrays, height: int, width: int) -> int:
        return len(arrays["pixel_values"]) * self.options["image_seq_len"]

    def by_channel(self, values: np.ndarray) -> np.ndarray:
        return values[:, None, None]

    def _tiles(self, height: int, width: int) -> tuple[int, int]:
        """Rows and columns, or zeros for a picture of one tile.

        The processor's own count is wrong where a tile's side does not divide the longest edge. To round as
        its resizing does, this divides by the same floats.
        """
        processor = self.image_processor
        if not processor.do_image_splitting:
            return 0, 0
        size, side = processor.size, processor.max_image_size["longest_edge"]
        if processor.do_resize and size.longest_edge:
            scaled = _with_long_side(height, width, size.longest_edge)
            short = int(width < height)
            scaled[short] = max(scaled[short] + scaled[short] % 2, 1)
            height, width = scaled
            if max(scaled) > MAX_SIDE:
                height, width = (max(each, 1) for each in _with_long_side(height, width, MAX_SIDE))
        elif processor.do_resize:
            height, width = size.height, size.width
        long = math.ceil(max(height, width) / side) * side
        rows, columns = (math.ceil(each / side) for each in _with_long_side(height, width, long))
        return (rows, columns) if rows * columns > 1 else (0, 0)


def _with_long_side(height: int, width: int, side: int) -> list[int]:
    ratio = width / height
    return [int(side / ratio), side] if width >= height else [side, int(side * ratio)]
