"""Records of token ids that bring their pictures in the stored form."""

import dataclasses

import numpy as np

from streampack.base.arrays import span_indices
from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array
from streampack.errors import Option
from streampack.formats.samples.record import Sample
from streampack.media.pictures.opening import PictureError, decode_picture
from streampack.media.pictures.stored import PICTURES, PICTURES_FILE, checked_table, picture_files
from streampack.media.processor_info import ProcessorInfo


def checked_sample(sample: Sample, processor: ProcessorInfo | None) -> Sample:
    """Return the sample with its table as it is stored, or a FormatError."""
    fields = dict(sample.fields)
    files, value = picture_files(fields), fields.pop(PICTURES, fields.pop(PICTURES_FILE, None))
    if processor is None:
        if files and value is not None:
            raise FormatError("it has pictures; name their processor with " + Option("prepare.processor"))
        return sample
    is_placeholder = sample.ids == processor.placeholder_id
    if not files and (value is None or (isinstance(value, list | tuple | np.ndarray) and not len(value))):
        check(not is_placeholder.any(), "its ids have placeholders of pictures, but it has no picture")
        return dataclasses.replace(sample, fields=fields)
    check(not sample.members, "a pair or group cannot hold pictures")
    table = checked_table(read_array(value) if isinstance(value, bytes) else value, files, len(sample.ids))
    inside = span_indices(table[:, 0], table[:, 1] - table[:, 0])
    is_filled = all(is_placeholder[start:end].any() for start, end in table[:, :2].tolist())
    check(
        is_filled and is_placeholder[inside].sum() == is_placeholder.sum(),
        f"the blocks in {PICTURES!r} do not match its placeholders, which have the id "
        f"{processor.placeholder_id}",
    )
    trained = is_placeholder if sample.mask is None else np.logical_and(is_placeholder, sample.mask)
    check(not trained[1:].any(), "a placeholder has a loss; give it a loss_mask that is 0 on pictures")
    for file, (height, width) in zip(files, table[:, 2:].tolist(), strict=True):
        check(isinstance(fields[file], bytes | bytearray), f"{file!r} must be the bytes of a picture's file")
        try:
            image = decode_picture(fields[file])
        except PictureError as error:
            raise FormatError(f"{file!r} {error}") from None
        check(
            (image.height, image.width) == (height, width),
            f"{file!r} is {image.height} high and {image.width} wide, but its row says {height} and {width}",
        )
    return dataclasses.replace(sample, fields=fields | {PICTURES: table})
