"""Pictures as a kind of media."""

import base64
import contextlib
import functools
import io
from typing import TYPE_CHECKING, Any

from streampack.config.prepare import PrepareConfig
from streampack.errors import MissingExtraError
from streampack.media.kind import Cap, Header, MediaKind, Size, Source, Stored
from streampack.media.pictures.families import family_of, info_for_model, open_family
from streampack.media.pictures.opening import (
    EXTENSIONS,
    PictureError,
    decode_picture,
    read_header,
    save_picture,
    split_pages,
)
from streampack.media.pictures.processing import PictureExpander, PictureProcessor
from streampack.media.processor import (
    ProcessorInfo,
    ProcessorParts,
    build_image_processor,
    describe_image_processor,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_PREVIEW_SIDE = 384


class PictureKind(MediaKind):
    """A picture's size is its height and its width, after the turn that its EXIF asks for."""

    noun = "picture"
    plural = "pictures"
    decoded_form = "RGB images"
    size_names = ("height", "width")
    size_words = ("high", "wide")
    record_name = "image"
    address_tag = "img"
    extensions = ("jpeg", "tif", *EXTENSIONS.values())
    max_bytes = 64 << 20
    mark = "\uffff"
    model_class = "AutoModelForImageTextToText"
    placeholder_setting = "image_token_id"
    cap = Cap("max_images_per_bin", "picture")

    def recognises(self, value: Any) -> bool:
        if isinstance(value, bytes):
            with contextlib.suppress(PictureError):
                return bool(read_header(value))
        return hasattr(value, "getexif")

    def as_payload(self, value: Any, notes: set[str]) -> Any:
        if hasattr(value, "getexif"):
            value = save_picture(value)
            notes.add("a Pillow image was stored as PNG; its file's bytes or path would take less room")
        return value

    def store(self, source: Source, info: ProcessorInfo, notes: set[str]) -> list[Stored]:
        return [Stored(page, self.measure(page)) for page in split_pages(source.data, notes)]

    def measure(self, payload: bytes) -> Header:
        header = read_header(payload)
        decode_picture(payload)  # nothing else shows that its end is missing
        return header

    def expander(self, parts: ProcessorParts, config: PrepareConfig) -> PictureExpander | None:
        return None if parts.image_processor is None else PictureExpander(self, parts)

    def placeholder_id(self, info: ProcessorInfo) -> int | None:
        return info.placeholder_id if info.family else None

    def family_name(self, info: ProcessorInfo) -> str:
        return info.family

    def recorded(self, info: ProcessorInfo) -> ProcessorInfo:
        return info.without_others()

    def adopt_settings(self, processor: Any, info: ProcessorInfo) -> None:
        wanted, own = (info.image_processor, info.settings), getattr(processor, "image_processor", None)
        if own is not None and describe_image_processor(own) != wanted:
            processor.image_processor = build_image_processor(*wanted)

    def save_settings(self, folder: str, info: ProcessorInfo) -> None:
        build_image_processor(info.image_processor, info.settings).save_pretrained(folder)

    def describe(self, size: Size) -> str:
        height, width = size
        return f"{width} x {height}"

    def preview(self, payload: bytes) -> str:
        try:
            image = decode_picture(payload)
        except PictureError:
            return "<i>This picture cannot be decoded.</i>"
        except MissingExtraError:
            return "<i>To show pictures, install the images extra.</i>"
        image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
        image.save(saved := io.BytesIO(), "JPEG", quality=85)
        return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(saved.getvalue()).decode()}">'

    def decode(self, payload: bytes, size: Size) -> "Image":
        image, (height, width) = decode_picture(payload), size
        if (image.height, image.width) != size:
            raise PictureError(f"is {image.width} by {image.height}, but was written as {width} by {height}")
        return image

    def is_decoded(self, value: Any) -> bool:
        return getattr(value, "mode", None) == "RGB"

    def sets_positions(self, argument: str) -> bool:
        return argument.endswith("grid_thw")

    def processor(self, info: ProcessorInfo) -> PictureProcessor | None:
        return _open_processor(self.recorded(info).model_dump_json()) if info.family else None

    def rollout_processor(self, config: Any, own: Any) -> PictureProcessor | None:
        info = (
            info_for_model(config) if getattr(own, "image_processor", None) is None else family_of(own).info
        )
        return None if info is None else self.processor(info)

    def run_processor(self, own: Any, items: list[Any]) -> dict[str, Any]:
        try:
            return dict(own.image_processor(items, return_tensors="pt"))
        except (ValueError, TypeError, OSError) as error:
            raise PictureError(f"are refused by the image processor ({error})") from None


PICTURE_KIND = PictureKind()


@functools.lru_cache(16)
def _open_processor(info: str) -> PictureProcessor:
    return PictureProcessor(PICTURE_KIND, open_family(ProcessorInfo.model_validate_json(info)))
