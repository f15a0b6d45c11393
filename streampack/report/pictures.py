"""The pictures of a shown sample: their places, and small copies for the page."""

import base64
import io
from typing import NamedTuple

from streampack.base.npy import read_array
from streampack.batch.compact import CompactBatches
from streampack.errors import MissingExtraError
from streampack.formats.samples.pictures import PICTURES_FILE, checked_table, picture_files
from streampack.media.pictures.opening import PictureError, decode_picture

_PREVIEW_SIDE = 384


class ShownPicture(NamedTuple):
    number: int  # in its sample, from 1
    start: int  # in the piece
    end: int
    height: int
    width: int
    file: bytes

    def __str__(self) -> str:
        return f"<picture {self.number}: {self.width} x {self.height}, {self.end - self.start:,} tokens>"


def pictures_of(fetched: CompactBatches, piece: int, start: int) -> list[ShownPicture]:
    """Those that lie in a fetched piece, which begins at `start` in its sample."""
    stored = fetched.file(PICTURES_FILE, piece) if PICTURES_FILE in fetched.files else None
    if stored is None:
        return []
    files = {name: data for name in picture_files(fetched.files) if (data := fetched.file(name, piece))}
    rows = checked_table(read_array(stored), list(files), 1 << 31).tolist()
    return [
        ShownPicture(number, first - start, end - start, height, width, data)
        for number, ((first, end, height, width), data) in enumerate(
            zip(rows, files.values(), strict=True), 1
        )
        if start <= first and end <= start + fetched.lengths[piece]
    ]


def preview(file: bytes) -> str:
    """An `img` that is drawn anew from the pixels, so that no byte of the file reaches a browser."""
    try:
        image = decode_picture(file)
    except PictureError:
        return "<i>This picture cannot be decoded.</i>"
    except MissingExtraError:
        return "<i>To show pictures, install the images extra.</i>"
    image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    image.save(saved := io.BytesIO(), "JPEG", quality=85)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(saved.getvalue()).decode()}">'
