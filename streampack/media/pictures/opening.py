"""The one place that opens a picture's bytes, so that writers and loaders agree on its size and its turn."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from streampack.errors import require
from streampack.media.kind import Header, MediaError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
# By Pillow's name. Its other decoders are never tried: some of them start programs.
EXTENSIONS = {"JPEG": "jpg", "PNG": "png", "WEBP": "webp", "GIF": "gif", "BMP": "bmp", "TIFF": "tiff"}

ORIENTATION = 0x0112  # its tag in EXIF
# What undoes each EXIF orientation. From 5 on, the sides are swapped.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class PictureError(MediaError):
    """A picture cannot be used. The message continues a sentence that names the picture."""


def read_header(data: bytes) -> Header:
    """Its sides are those after the EXIF turn. Only `decode_picture` finds damage in its pixels."""
    with _opened(data) as image:
        width, height = image.size
        if _orientation(image) >= 5:
            width, height = height, width
        # Cameras write JPEG files with a second view, which Pillow calls MPO.
        return Header(EXTENSIONS.get(image.format or "", "jpg"), (height, width))


def decode_picture(data: bytes) -> "Image":
    """The first frame, upright and in RGB. What is transparent lies on white, as a viewer shows it."""
    pil = require("PIL.Image", "images")
    with _opened(data) as image:
        orientation = _orientation(image)
        image.load()
        if "A" in image.getbands() or image.info.get("transparency") is not None:
            image = pil.alpha_composite(pil.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode != "RGB":
            image = image.convert("RGB")
        if orientation in _TURNS:
            image = image.transpose(pil.Transpose[_TURNS[orientation]])
        image.info = {}  # so that nothing turns it again
        return image


def save_picture(image: Any) -> bytes:
    """The picture as a file, without loss, and with any EXIF turn still to be made."""
    if image.width * image.height > MAX_PIXELS:
        raise PictureError(f"has more than the limit of {MAX_PIXELS:,} pixels. Scale it down")
    file, options = io.BytesIO(), {}
    try:
        image.load()
        exif = image.getexif()
        if ORIENTATION in exif:
            options["exif"] = kept = type(exif)()
            kept[ORIENTATION] = exif[ORIENTATION]
        is_foreign = image.mode in ("CMYK", "YCbCr", "HSV")
        (image.convert("RGB") if is_foreign else image).save(file, "PNG", compress_level=1, **options)
    except (OSError, ValueError, SyntaxError) as error:
        raise PictureError(f"cannot be saved as PNG ({error}). Give an RGB image") from None
    return file.getvalue()


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    pil = require("PIL.Image", "images")
    too_large = f"more than the limit of {MAX_PIXELS:,} pixels. Scale it down"
    try:
        with warnings.catch_warnings(action="ignore", category=pil.DecompressionBombWarning):
            image = pil.open(io.BytesIO(data), formats=list(EXTENSIONS))
        if image.width * image.height > MAX_PIXELS:
            raise PictureError(f"is {image.width:,} by {image.height:,}, {too_large}")
        if image.mode[0] in "IF":
            raise PictureError("has more than 8 bits of grey, which would be clipped. Convert it to 8 bits")
        yield image
    except (PictureError, MemoryError):
        raise
    except pil.DecompressionBombError:
        raise PictureError(f"has {too_large}") from None
    except pil.UnidentifiedImageError:
        raise PictureError(f"is damaged, or in none of the formats {', '.join(EXTENSIONS)}") from None
    except Exception as error:  # the decoders raise errors of many kinds
        raise PictureError(f"is damaged ({error})") from None


def _orientation(image: "Image") -> int:
    if image.format == "TIFF":  # Pillow turns these by itself
        return 1
    orientation = image.getexif().get(ORIENTATION)
    return int(orientation) if orientation in _TURNS else 1
