"""The one place that opens a picture's bytes, so that writers and loaders agree on its size and its turn.

A format is known by the content, and a file is stored unchanged. A Pillow image is stored as PNG, so
`datasets.Image(decode=False)` keeps a dataset's smaller files.
"""

import contextlib
import io
import os
import threading
import warnings
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streampack.errors import require
from streampack.media.kind import MAX_SPANS, Header, MediaError, Size
from streampack.media.pictures.resampling import FILTERS, image_of, planes_of, resized

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
_TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels. Scale it down"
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
_SUBFILE_TYPE, _NO_PAGE = 254, 0b101  # TIFF's tag, and its bits for a thumbnail and for a mask
_BITS_PER_SAMPLE, _PHOTOMETRIC = 258, 262
_PNG = b"\x89PNG\r\n\x1a\n"
_MAX_METADATA = 1 << 20  # Pillow refuses a PNG in which one chunk unpacks to more
_SEVERAL_FRAMES = (b"II", b"MM", b"GIF", b"RIFF", _PNG)  # how the files that may have them begin
# A JPEG file is decoded at a half or a quarter if that leaves this many pixels for each new one, along both
# sides. With fewer, fine detail would be blurred. An eighth saves little more, and smears the colours.
_LEAST_SURPLUS, _MOST_REDUCTION = 1.7, 4
_QUIET = threading.Lock()  # `catch_warnings` changes the filters of all threads
os.register_at_fork(before=_QUIET.acquire, after_in_parent=_QUIET.release, after_in_child=_QUIET.release)


class Reduced(NamedTuple):
    """A picture that has the size to which its image processor would first bring it."""

    image: "Image"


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
        image.load()
        orientation = _orientation(image)
        if image.mode[0] == "I":
            image = _in_8_bits(image)
        if "A" in image.getbands() or image.info.get("transparency") is not None:
            image = pil.alpha_composite(pil.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode != "RGB":
            image = image.convert("RGB")
        if orientation in _TURNS:
            image = image.transpose(pil.Transpose[_TURNS[orientation]])
        image.info = {}  # so that nothing turns it again
        return image


def decode_reduced(data: bytes, size: Size, new_size: tuple[int, int], resample: Any) -> Reduced | None:
    """A JPEG file of this upright size, resized from a part of its detail. None if it has none to spare."""
    surplus = min(old / new for old, new in zip(size, new_size, strict=True)) / _LEAST_SURPLUS
    if surplus < 2 or not data.startswith(b"\xff\xd8") or resample not in FILTERS:
        return None
    pil = require("PIL.Image", "images")
    with _opened(data) as image:
        step = -1 if (orientation := _orientation(image)) >= 5 else 1
        if (image.height, image.width)[::step] != size:
            return None
        reduction = _MOST_REDUCTION if surplus >= _MOST_REDUCTION else 2
        drafted = image.draft(None, (image.width // reduction, image.height // reduction))
        *_, across, down = drafted[1] if drafted else image.size
        planes = planes_of(image if image.mode == "RGB" else image.convert("RGB"))
        one, other = new_size[::step]
        image = image_of(resized(planes, (one, other), int(resample), (down, across)))
        return Reduced(
            image.transpose(pil.Transpose[_TURNS[orientation]]) if orientation in _TURNS else image
        )


def _in_8_bits(image: "Image") -> "Image":
    """Scale the file's whole range, as a viewer does, so that all pictures keep their relative brightness."""
    pil, tags, levels = require("PIL.Image", "images"), getattr(image, "tag_v2", {}), np.asarray(image)
    white, brightest = (1 << tags.get(_BITS_PER_SAMPLE, (16,))[0]) - 1, int(levels.max())
    if 0 < brightest <= white >> 4:
        raise PictureError(
            f"has 16 bits of grey, but no level above {brightest:,} of {white:,}, so it would be nearly "
            "black. Convert it to 8 bits, with the range that you want"
        )
    grey = ((levels.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == 0:  # 0 is white, which Pillow undoes only for 8 bits
        grey = 255 - grey
    if (clear := image.info.get("transparency")) is not None:
        grey[levels == clear] = 255
    return pil.fromarray(grey)


def split_pages(data: bytes, notes: set[str]) -> list[bytes]:
    """Each page of a TIFF as a file of its own. Any other file is one picture, and stays as it is."""
    if not data.startswith(_SEVERAL_FRAMES):
        return [data]
    with _opened(data) as image:
        if not getattr(image, "is_animated", False):
            return [data]
        if image.format != "TIFF":
            notes.add("only the first frame of an animation was used")
            return [data]
        tiff: Any = image
        frames = []
        for frame in range(tiff.n_frames):
            tiff.seek(frame)
            if not frame or not tiff.tag_v2.get(_SUBFILE_TYPE, 0) & _NO_PAGE:
                frames.append(frame)
        if len(frames) == 1:
            return [data]
        if len(frames) > MAX_SPANS:
            raise PictureError(f"has {len(frames):,} pages, and the limit is {MAX_SPANS}. Split it")
        notes.add("a TIFF with several pages gave a picture for each")
        pages = []
        for frame in frames:
            tiff.seek(frame)
            _check(tiff)
            tiff.load()
            page = _in_8_bits(tiff) if tiff.mode[0] == "I" else tiff.copy()
            page.info = {}  # Pillow has turned it, and nothing may do so again
            pages.append(save_picture(page))
        return pages


def save_picture(image: Any) -> bytes:
    """The picture as a file, without loss, and with any EXIF turn still to be made."""
    if image.width * image.height > MAX_PIXELS:
        raise PictureError(f"has {_TOO_LARGE}")
    file, options = io.BytesIO(), {}
    try:
        image.load()
        if (orientation := _exif_orientation(image)) is not None:
            options["exif"] = kept = require("PIL.Image", "images").Exif()
            kept[ORIENTATION] = orientation
        is_foreign = image.mode in ("CMYK", "YCbCr", "HSV")
        (image.convert("RGB") if is_foreign else image).save(file, "PNG", compress_level=1, **options)
    except (OSError, ValueError, SyntaxError) as error:
        raise PictureError(f"cannot be saved as PNG ({error}). Give an RGB image") from None
    return file.getvalue()


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    pil = require("PIL.Image", "images")
    try:
        with _QUIET, warnings.catch_warnings(action="ignore", category=pil.DecompressionBombWarning):
            image = pil.open(io.BytesIO(_without_large_metadata(data)), formats=list(EXTENSIONS))
        _check(image)
        yield image
    except (PictureError, MemoryError):
        raise
    except pil.DecompressionBombError:
        raise PictureError(f"has {_TOO_LARGE}") from None
    except pil.UnidentifiedImageError:
        raise PictureError(f"is damaged, or in none of the formats {', '.join(EXTENSIONS)}") from None
    except Exception as error:  # the decoders raise errors of many kinds
        raise PictureError(f"is damaged ({error})") from None


def _check(image: "Image") -> None:
    if image.width * image.height > MAX_PIXELS:
        raise PictureError(f"is {image.width:,} by {image.height:,}, {_TOO_LARGE}")
    # Older versions of Pillow open a PNG of 16 bits as 32-bit numbers.
    if image.mode == "F" or (image.mode == "I" and image.format != "PNG"):
        raise PictureError(
            "has grey levels with no known range, which would be clipped. Convert it to 8 bits"
        )


def _without_large_metadata(data: bytes) -> bytes:
    """Leave out a PNG's compressed texts and colour profile where Pillow would refuse the file for them."""
    if not data.startswith(_PNG):
        return data
    kept, start, position = [], 0, len(_PNG)
    while position + 12 <= len(data):
        end = position + 12 + int.from_bytes(data[position : position + 4], "big")
        name = data[position + 4 : position + 8]
        if name in (b"zTXt", b"iCCP", b"iTXt") and _unpacks_too_far(name, data[position + 8 : end - 4]):
            kept.append(data[start:position])
            start = end
        position = end
    return b"".join([*kept, data[start:]]) if kept else data


def _unpacks_too_far(name: bytes, body: bytes) -> bool:
    rest = body.partition(b"\0")[2][1:]  # after the keyword and one byte: a method, or iTXt's flag
    if name == b"iTXt":  # a method, a language and a translated keyword follow
        rest = rest[1:].split(b"\0", 2)[-1]
    try:
        return len(zlib.decompressobj().decompress(rest, _MAX_METADATA)) == _MAX_METADATA
    except zlib.error:
        return False


def _exif_orientation(image: "Image") -> Any:
    """EXIF that cannot be parsed asks for no turn, as in a viewer. Only loading judges the pixels."""
    with contextlib.suppress(Exception), _QUIET, warnings.catch_warnings(action="ignore"):
        return image.getexif().get(ORIENTATION)
    return None


def _orientation(image: "Image") -> int:
    if image.format == "TIFF":  # Pillow turns these by itself
        return 1
    orientation = _exif_orientation(image)
    return int(orientation) if orientation in _TURNS else 1
