"""Pictures as a kind of media."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from streampack.media.kind import MediaKind, Size
from streampack.media.pictures.families import open_family
from streampack.media.pictures.opening import PictureError, decode_picture
from streampack.media.pictures.processing import PictureProcessor
from streampack.media.pictures.stored import PICTURES, PICTURES_FILE, checked_table, picture_files
from streampack.media.processor import ProcessorInfo

if TYPE_CHECKING:
    from PIL.Image import Image


class PictureKind(MediaKind):
    """A picture's size is its height and its width, after the turn that its EXIF asks for."""

    noun = "picture"
    plural = PICTURES
    decoded_form = "RGB images"
    table_file = PICTURES_FILE
    model_class = "AutoModelForImageTextToText"
    placeholder_setting = "image_token_id"

    def payload_files(self, names: Iterable[Any]) -> list[str]:
        return picture_files(names)

    def checked_table(self, value: Any, files: list[str], length: int) -> np.ndarray:
        return checked_table(value, files, length)

    def decode(self, payload: bytes, size: Size) -> "Image":
        image, (height, width) = decode_picture(payload), size
        if (image.height, image.width) != size:
            raise PictureError(f"is {image.width} by {image.height}, but was written as {width} by {height}")
        return image

    def is_decoded(self, value: Any) -> bool:
        return getattr(value, "mode", None) == "RGB"

    def sets_positions(self, argument: str) -> bool:
        return argument.endswith("grid_thw")

    def processor(self, info: ProcessorInfo) -> PictureProcessor:
        return _open_processor(info.model_dump_json())


PICTURE_KIND = PictureKind()


@functools.lru_cache(16)
def _open_processor(info: str) -> PictureProcessor:
    return PictureProcessor(PICTURE_KIND, open_family(ProcessorInfo.model_validate_json(info)))
