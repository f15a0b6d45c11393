"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: a picture keeps its shape, and its placeholders form a grid."""

import numpy as np

from streampack.media.kind import Arrays
from streampack.media.pictures.families.family import PictureFamily
from streampack.media.pictures.opening import PictureError

MAX_RATIO = 200


class QwenFamily(PictureFamily):
    name = "qwen_vl"
    processors = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
    marker = "<|image_pad|>"
    wrappers = ("<|vision_start|>", "<|vision_end|>")
    token_types = "mm_token_type_ids"
    has_grid_positions = True
    shields_tower = True

    def count(self, height: int, width: int) -> int:
        processor = self.image_processor
        if not processor.do_resize:
            cell = processor.patch_size * processor.merge_size
            if height % cell or width % cell:
                raise PictureError(f"is {width} by {height}, but without do_resize {cell} must divide both")
            return height * width // cell**2
        if max(height, width) > MAX_RATIO * min(height, width):
            raise PictureError(f"is {width} by {height}: Qwen takes sides of at most {MAX_RATIO} to 1")
        return int(processor.get_number_of_image_patches(height, width, {})) // processor.merge_size**2

    def count_processed(self, arrays: Arrays, height: int, width: int) -> int:
        rows, columns = self.grid(arrays)
        return rows * columns

    def grid(self, arrays: Arrays) -> tuple[int, int]:
        _, rows, columns = (arrays["image_grid_thw"][0] // self.image_processor.merge_size).tolist()
        return rows, columns

    def by_channel(self, values: np.ndarray) -> np.ndarray:
        return values.repeat(self.image_processor.temporal_patch_size * self.image_processor.patch_size**2)

    def small_sizes(self) -> list[tuple[int, int]]:
        cell = self.image_processor.patch_size * self.image_processor.merge_size
        return [(2 * cell, 3 * cell), (4 * cell, 2 * cell)]
