"""Token records with pictures, for tests that need shards and no real processor."""

import io

import numpy as np
from PIL import Image

from streampack.media.processor import ProcessorInfo

PLACEHOLDER = 250
INFO = ProcessorInfo(
    family="llava",
    image_processor="CLIPImageProcessor",
    settings={"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}},
    marker="<image>",
    placeholder_id=PLACEHOLDER,
    options={"patch_size": 4, "extra_tokens": 0, "sides": [8, 8]},
)


def png(height=3, width=5, shade=0):
    file = io.BytesIO()
    Image.new("RGB", (width, height), (shade % 256, 0, 0)).save(file, "PNG")
    return file.getvalue()


def picture_record(length, blocks=()):
    """A picture for each (start, end). The other tokens count up from 1, and all of them train."""
    ids, record = np.arange(length) % (PLACEHOLDER - 1) + 1, {}
    for number, (start, end) in enumerate(blocks):
        ids[start:end] = PLACEHOLDER
        record[f"picture.{number}.png"] = png(shade=number)
    if blocks:
        record["pictures"] = [[start, end, 3, 5] for start, end in blocks]
    return {"input_ids": ids, "loss_mask": ids != PLACEHOLDER, **record}
