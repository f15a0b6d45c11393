"""The quick ways to a picture's pixels, beside Pillow and the image processors themselves."""

import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageOps

from streampack import PackedLoader, ShardWriter
from streampack.media.pictures.resampling import FILTERS, equals_pillow, image_of, planes_of, resized
from tests.media.pictures.processors import noise, tiny_processor
from tests.support import make_config

# The mean error in levels of 255, as docs/media.md states it.
OF_PHOTOS, OF_FINEST_DETAIL = 1.5, 7


@pytest.mark.parametrize("resample", FILTERS)
def test_resizing_equals_pillows_to_the_last_bit(resample):
    rng = np.random.default_rng(resample)
    for sides in [
        (1, 1, 5, 3),
        (7, 9, 1, 1),
        (50, 60, 50, 31),
        (50, 60, 77, 60),
        *rng.integers(4, 300, (40, 4)),
    ]:
        height, width, *size = map(int, sides)
        if not equals_pillow((height, width), size, resample):
            continue
        image = noise(height, width).point([0] * 100 + [255] * 156 + [*range(256)] * 2)
        for down, across in [(height, width), (height - 0.25, width - 0.875)]:
            ours = image_of(resized(planes_of(image), tuple(size), resample, (down, across)))
            assert ours == image.resize(size[::-1], resample, (0, 0, across, down)), sides


def detailed(height, width):
    """Small print, hairlines in colour, rings that get ever finer, and noise."""
    rows, columns = np.ogrid[:height, :width]
    rings = 127 + 127 * np.cos((rows**2 + columns**2) * np.pi / 2 / max(height, width))
    image = Image.fromarray(rings.astype(np.uint8)).convert("RGB")
    image.paste(noise(height // 2, width // 3), (0, height // 2))
    draw = ImageDraw.Draw(image)
    draw.rectangle((width // 2, 0, width, height), "white")
    for top in range(0, height // 2, 11):
        draw.text((width // 2, top), "Sphinx of black quartz, judge my vow. " * 4, "black")
    for left in range(width // 2, width, 7):
        draw.line((left, height // 2, left + 20, height), ("red", "blue")[left % 2])
    return image


def jpeg(image, mode="RGB", orientation=1, **options):
    (exif := Image.Exif())[0x0112] = orientation
    image.convert(mode).save(file := io.BytesIO(), "JPEG", quality=92, exif=exif, **options)
    return file.getvalue()


def processor_of(family):
    processor = tiny_processor(family)
    images = {
        "qwen2_vl": {"size": {"shortest_edge": 64, "longest_edge": 96 * 128}},
        "idefics3": {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}},
        "llava": {"size": {"shortest_edge": 96}, "crop_size": {"height": 96, "width": 96}},
        "gemma3": {"size": {"height": 96, "width": 96}},
    }[family]
    kind = getattr(transformers, type(processor.image_processor).__name__)
    return processor, images, kind(**processor.image_processor.to_dict() | images)


def errors(folder, family, files, **options):
    """For each file, how many levels each of the loader's values lies from the image processor's."""
    processor, settings, theirs = processor_of(family)
    with ShardWriter(str(folder), processor=processor, picture_settings=settings) as writer:
        for number, file in enumerate(files):
            writer.write({"__key__": str(number), "text": "<image>A picture", "image": file})
    config = make_config(folder, 1024, packing={"max_sequences_per_bin": 1})
    by_file = {}
    for batch in PackedLoader(config, **options):
        ours, file = batch.model_inputs(), files[number := int(batch.keys[0])]
        expected = theirs([ImageOps.exif_transpose(Image.open(io.BytesIO(file)))], return_tensors="pt")
        assert ours["pixel_values"].shape == expected["pixel_values"].shape
        assert family != "qwen2_vl" or torch.equal(ours["image_grid_thw"], expected["image_grid_thw"])
        by_file[number] = (
            (ours["pixel_values"] - expected["pixel_values"]).abs() * 255 * max(theirs.image_std)
        )
    return [by_file[number] for number in range(len(files))]


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "llava", "gemma3"])
def test_large_jpeg_files_stay_within_the_tolerance(tmp_path, family):
    """The first two sizes have just enough pixels for a half and for a quarter."""
    sizes = [(333, 443), (665, 887)]
    photos = [jpeg(noise(height // 16, width // 16).resize((width, height))) for height, width in sizes]
    files = [jpeg(detailed(*size)) for size in sizes]
    image = detailed(451, 611)
    files += [
        jpeg(image, progressive=True),
        jpeg(image, "L"),
        jpeg(image, "CMYK"),
        jpeg(image, subsampling=0),
    ]
    files += [jpeg(image, orientation=orientation) for orientation in range(2, 9)]
    means = [error.mean().item() for error in errors(tmp_path, family, photos + files)]
    assert min(means) > 0 and max(means[:2]) < OF_PHOTOS and max(means) < OF_FINEST_DETAIL, means


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "llava", "gemma3"])
def test_other_pictures_and_those_that_a_transform_sees_are_exact(tmp_path, family):
    detailed(601, 803).save(png := io.BytesIO(), "PNG")
    plain = errors(
        tmp_path / "plain", family, [png.getvalue(), jpeg(detailed(240, 320)), jpeg(noise(30, 20))]
    )
    seen = errors(tmp_path / "seen", family, [jpeg(detailed(601, 803))], transform=lambda sample: sample)
    assert not any(error.any() for error in plain + seen)
