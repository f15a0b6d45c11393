"""Gemma 3: every picture has the same number of placeholders, which all see each other."""

from typing import TYPE_CHECKING, Any

import numpy as np

from streampack.errors import ConfigError, Option
from streampack.media.kind import Arrays
from streampack.media.pictures.families.family import PictureFamily
from streampack.media.pictures.parts import ProcessorParts

if TYPE_CHECKING:
    from PIL.Image import Image


class Gemma3Family(PictureFamily):
    name = "gemma3"
    processors = ("Gemma3Processor",)
    token_types = "token_type_ids"
    attends_both_ways = True

    @classmethod
    def read_options(cls, parts: ProcessorParts) -> dict[str, Any]:
        if parts.image_processor.do_pan_and_scan:
            raise ConfigError(
                "Gemma 3's pan-and-scan is not supported, so pictures would get no crops. Set "
                + Option("prepare.picture_settings", {"do_pan_and_scan": False})
                + "."
            )
        return {
            "marker": parts.tokenizer.boi_token,
            "placeholder": parts.tokenizer.image_token,
            "closer": parts.tokenizer.eoi_token,
            "image_seq_length": parts.settings.get("image_seq_length", 256),
        }

    def count(self, height: int, width: int) -> int:
        return self.options["image_seq_length"]

    def expand(self, height: int, width: int) -> str:
        placeholders = self.options["placeholder"] * self.count(height, width)
        return f"\n\n{self.info.marker}{placeholders}{self.options['closer']}\n\n"

    def process(self, image: "Image", **settings: Any) -> Arrays:
        return {"pixel_values": super().process(image, **settings)["pixel_values"]}

    def by_channel(self, values: np.ndarray) -> np.ndarray:
        return values[:, None, None]
