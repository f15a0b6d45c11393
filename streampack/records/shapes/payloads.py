"""The ways in which a record gives a picture: its bytes, a data URL, a Pillow image, a path or an address."""

import base64
import io
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from streampack.errors import InputError
from streampack.media.pictures.opening import MAX_PIXELS, ORIENTATION
from streampack.records.checks import as_text, kind_of, listed, quote
from streampack.records.shapes.content import GivenPicture
from streampack.records.shapes.values import filled
from streampack.storage.urls import redact

MAX_PICTURE_BYTES = 64 << 20
# Where Hugging Face and the chat APIs keep a picture in an object. Its content goes before its name.
_ENCODED = ("bytes", "data", "base64")
SOURCE_KEYS = (*_ENCODED, "source", "image", "image_url", "inline_data", "file_data", "url", "path")
_INNER_KEYS = (*SOURCE_KEYS, "file_uri", "fileuri")
_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
_MAX_ADDRESS = 4096


def as_picture(value: Any, number: int, notes: set[str]) -> GivenPicture:
    """`number` counts a record's pictures from 1."""
    name = f"picture {number}"
    while isinstance(value, Mapping):
        keys = filled(value)
        if (key := next((key for key in _INNER_KEYS if not _is_blank(keys.get(key, ""))), None)) is None:
            raise InputError(f"{name} has neither 'bytes', 'path' nor 'url', but {listed(keys)}. Add one.")
        value = keys[key]
        if key in _ENCODED and isinstance(value, str) and not _DATA_URL.match(value):
            value = _from_base64(value, name)
    if isinstance(value, str | os.PathLike):
        text = as_text(os.fspath(value), name).strip()
        if not (match := _DATA_URL.match(text)):
            return _by_address(text, name)
        payload = unquote_to_bytes(text[match.end() :])
        value = _from_base64(payload, name) if match[1].lower().endswith("base64") else payload
    elif hasattr(value, "getexif"):
        value = _saved(value, name)
        notes.add("a Pillow image was stored as PNG; its file's bytes or path would take less room")
    if not isinstance(value, bytes | bytearray):
        raise InputError(f"{name} is {kind_of(value)}. Give a path, a data URL or the bytes of its file.")
    check_size(len(value), name)
    return GivenPicture(name, bytes(value))


def check_size(size: int, name: str) -> None:
    if size > MAX_PICTURE_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_PICTURE_BYTES >> 20} MiB. Scale it down.")


def _is_blank(value: Any) -> bool:
    return isinstance(value, str | bytes) and not value


def _by_address(text: str, name: str) -> GivenPicture:
    if not 0 < len(text) <= _MAX_ADDRESS or "\0" in text:
        raise InputError(
            f"{name} is {quote(text)}, which is no path. If it is base64, put 'data:image/jpeg;base64,' "
            "before it."
        )
    return GivenPicture(f"{name} ({redact(text)[:200]!r})", b"", text)


def _from_base64(text: str | bytes, name: str) -> bytes:
    """Decode base64 in either alphabet, with or without line breaks and padding."""
    try:
        data = b"".join((text.encode("ascii") if isinstance(text, str) else text).split()).rstrip(b"=")
        return base64.b64decode(data + b"=" * (-len(data) % 4), b"-_", validate=True)
    except ValueError:
        raise InputError(f"{name} is not valid base64. Encode its file again.") from None


def _saved(image: Any, name: str) -> bytes:
    """Return the picture as a file, without loss, and with any EXIF turn still to be made."""
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.")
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
        raise InputError(f"{name} cannot be saved as PNG ({error}). Give an RGB image.") from None
    return file.getvalue()
