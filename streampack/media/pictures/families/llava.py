"""LLaVA: every picture is brought to one size, with a placeholder for each patch."""

from typing import Any

import numpy as np

from streampack.errors import ConfigError
from streampack.media.kind import Arrays
from streampack.media.pictures.families.family import PictureFamily
from streampack.media.pictures.parts import ProcessorParts


class LlavaFamily(PictureFamily):
    name = "llava"
    processors = ("LlavaProcessor",)

    @classmethod
    def read_options(cls, parts: ProcessorParts) -> dict[str, Any]:
        settings, images = parts.settings, parts.image_processor
        if not settings.get("patch_size"):
            raise ConfigError("This LLaVA processor has no patch_size. Set it to that of the vision tower.")
        size = images.crop_size if images.do_center_crop else images.size if images.do_resize else None
        if not (size and size.height and size.width):
            raise ConfigError("This LLaVA processor leaves pictures in many sizes. Set do_center_crop.")
        drops_one = settings.get("vision_feature_select_strategy") == "default"
        return {
            "patch_size": settings["patch_size"],
            "extra_tokens": settings.get("num_additional_image_tokens", 0) - drops_one,
            "sides": [size.height, size.width],
        }

    def count(self, height: int, width: int) -> int:
        return self._count(*self.options["sides"])

    def count_processed(self, arrays: Arrays, height: int, width: int) -> int:
        return self._count(*arrays["pixel_values"].shape[-2:])

    def by_channel(self, values: np.ndarray) -> np.ndarray:
        return values[:, None, None]

    def _count(self, height: int, width: int) -> int:
        patch = self.options["patch_size"]
        return (height // patch) * (width // patch) + self.options["extra_tokens"]
