"""A picture's header and its pixels agree with each other, and with transformers."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin
from transformers.image_transforms import convert_to_rgb

from streampack.media.pictures.opening import EXTENSIONS, PictureError, decode_picture, read_header
from tests.media.pictures.processors import encoded, noise


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_turn_is_applied_once(format):
    for orientation in range(1, 10):
        data = encoded(noise(6, 20), format, orientation)
        image = decode_picture(data)
        assert read_header(data)[:2] == (EXTENSIONS[format], (image.height, image.width))
        assert image.size == ((6, 20) if 5 <= orientation <= 8 else (20, 6))
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert np.array_equal(ImageOps.exif_transpose(image), expected)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
def test_every_mode_becomes_the_rgb_of_transformers(mode):
    image = noise(5, 7).convert(mode)
    if "A" in mode:
        image.putalpha(noise(5, 7, 1).convert("L"))
    data = encoded(image, "JPEG" if mode == "CMYK" else "PNG")
    expected = convert_to_rgb(Image.open(io.BytesIO(data)), return_numpy=True)
    assert np.array_equal(decode_picture(data), expected)


@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_a_huge_picture_is_refused_by_its_header(side):
    data = encoded(noise(2, 2))
    chunk = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    data = data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]
    for read in (read_header, decode_picture):
        with pytest.raises(PictureError, match="limit of 80,000,000 pixels"):
            read(data)


def test_what_is_no_usable_picture_is_refused():
    cases = {
        b"": "none of the formats",
        encoded(noise(4, 4), "PPM"): "none of the formats",
        encoded(noise(64, 64), "JPEG")[:-900]: "is damaged",
        encoded(Image.new("I;16", (4, 4), 4095)): "nearly black",
        encoded(Image.new("F", (4, 4)), "TIFF"): "8 bits",
    }
    for data, message in cases.items():
        with pytest.raises(PictureError, match=message):
            decode_picture(data)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bits_of_grey_are_scaled_to_8(format):
    levels = np.array([[0, 257, 100 * 257, 65535]], np.uint16)
    pixels = np.asarray(decode_picture(encoded(Image.fromarray(levels), format)))
    assert pixels.tolist() == [[[level] * 3 for level in (0, 1, 100, 255)]]


def test_metadata_that_cannot_be_read_does_not_harm_the_pixels():
    image, xmp = noise(6, 20), PngImagePlugin.PngInfo()
    xmp.add_itxt("XML:com.adobe.xmp", "x" * (2 << 20), zip=True)
    junk = {"exif": b"Exif\0\0left by an editor"}
    for format, options in [("PNG", junk), ("WEBP", junk | {"lossless": True}), ("PNG", {"pnginfo": xmp})]:
        image.save(file := io.BytesIO(), format, **options)
        assert read_header(file.getvalue()).size == (6, 20)
        assert np.array_equal(decode_picture(file.getvalue()), image)
    with pytest.raises(PictureError, match="is damaged"):
        decode_picture(file.getvalue()[:-200])
