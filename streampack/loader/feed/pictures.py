"""From the picture files of fetched samples to what their family's models take."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from streampack.base.arrays import run_sums
from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array
from streampack.base.waiting import beat
from streampack.batch.compact import CompactBatches
from streampack.errors import InputError
from streampack.formats.samples.pictures import PICTURES, PICTURES_FILE, checked_table, picture_files
from streampack.media.pictures.opening import PictureError, decode_picture
from streampack.media.pictures.processed import Processed, ProcessedPictures
from streampack.media.pictures.processing import processor_for

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_DAMAGE = 8  # messages for one task


@dataclasses.dataclass
class _Picture:
    number: int
    block: slice  # of the task's tokens
    size: tuple[int, int]
    data: bytes
    image: Any = None  # set only where a transform is to see it

    def decoded(self) -> "Image":
        image = decode_picture(self.data)
        if (image.height, image.width) != self.size:
            raise PictureError(
                f"is {image.width} by {image.height}, but was written as {self.size[1]} by {self.size[0]}"
            )
        return image


class TaskPictures:
    """Decodes and processes the pictures of some batches. With `skip`, a sample that fails is skipped.

    Around a transform, call `shown` and then `take_back`. Call `processed` last.
    """

    def __init__(self, batches: CompactBatches, skip: bool) -> None:
        assert batches.shape.processor
        self._processor, self._skip = processor_for(batches.shape.processor), skip
        self._files = picture_files(batches.files)
        self._stored = batches
        self._skipped, self._damage = batches.skipped.copy(), list(batches.damage)
        self._by_sample: dict[int, list[_Picture]] = {}
        if PICTURES_FILE in batches.files:
            for sample in np.flatnonzero(batches.files[PICTURES_FILE][0]["size"] >= 0).tolist():
                try:
                    self._by_sample[sample] = [] if self._skipped[sample] else list(self._of_piece(sample))
                except FormatError as error:
                    self._fail(sample, str(error))

    def _of_piece(self, sample: int) -> Iterator[_Picture]:
        """Those whose blocks lie in the part of the sample that was fetched."""
        batches = self._stored
        assert batches.provenance
        files = [name for name in self._files if batches.files[name][0]["size"][sample] >= 0]
        table = checked_table(read_array(batches.file(PICTURES_FILE, sample) or b""), files, 1 << 31)
        first = int(batches.provenance.origins["start"][sample])
        last, shift = first + int(batches.lengths[sample]), int(batches.token_offsets[sample]) - first
        for number, (start, end, height, width) in enumerate(table.tolist()):
            if start < last and end > first:
                check(first <= start and end <= last, f"it was cut in the middle of picture {number}")
                data = batches.file(files[number], sample) or b""
                yield _Picture(number, slice(start + shift, end + shift), (height, width), data)

    def _fail(self, sample: int, problem: str, cure: str = "Write the data again") -> None:
        """An error; or the sample is skipped, with the other sequences of its group."""
        if self._skipped[sample]:
            return
        problem, branches = f"Sample {self._stored.key(sample)!r}: {problem}.", self._stored.branches
        if not self._skip:
            raise InputError(f"{problem} {cure}, or set loader.on_error to skip.") from None
        groups = np.arange(len(self._skipped)) if branches is None else branches["group"]
        for member in np.flatnonzero(groups == groups[sample]).tolist():
            self._skipped[member] = True
            self._by_sample.pop(member, None)
        self._damage = [*self._damage, problem][:_MAX_DAMAGE]

    def _marked(self, batches: CompactBatches, **changes: Any) -> CompactBatches:
        return dataclasses.replace(batches, skipped=self._skipped, damage=self._damage, **changes)

    def shown(self, batches: CompactBatches) -> CompactBatches:
        """With each sample's decoded pictures among its values, for a transform to change."""
        assert batches.values is not None
        for sample, pictures in list(self._by_sample.items()):
            try:
                for picture in pictures:
                    picture.image = picture.decoded()
                    beat()
            except PictureError as error:
                self._fail(sample, f"picture {picture.number} {error}")
        for sample, values in enumerate(batches.values):
            if PICTURES in values:
                values[f"stored_{PICTURES}"] = values[PICTURES]
            values[PICTURES] = [picture.image for picture in self._by_sample.get(sample, ())]
        return self._marked(batches)

    def take_back(self, batches: CompactBatches) -> None:
        """The pictures that the transform has returned."""
        assert batches.values is not None
        for sample, values in enumerate(batches.values):
            pictures, images = self._by_sample.get(sample, []), values.pop(PICTURES, [])
            modes = [getattr(each, "mode", None) for each in images] if isinstance(images, list) else None
            if modes != ["RGB"] * len(pictures):
                raise InputError(
                    f"The transform must keep {PICTURES!r} a list of as many RGB images as it was given, "
                    f"but did not on sample {batches.key(sample)!r}."
                )
            for picture, image in zip(pictures, images, strict=True):
                picture.image = image

    def processed(self, batches: CompactBatches) -> CompactBatches:
        """The batches with their pictures, each of which has just the placeholders that it fills."""
        is_placeholder = batches.tokens == np.int64(self._processor.family.info.placeholder_id)
        strays = run_sums(is_placeholder, batches.token_offsets)
        for sample, pictures in self._by_sample.items():
            strays[sample] -= sum(np.count_nonzero(is_placeholder[picture.block]) for picture in pictures)
        for sample in np.flatnonzero(strays > 0).tolist():
            self._fail(
                sample,
                f"it has the id {self._processor.family.info.placeholder_id} of a picture's placeholder, "
                "where it has no picture",
                "Remove that token from its text",
            )
        placed: list[tuple[int, Processed]] = []
        for sample, pictures in list(self._by_sample.items()):
            own = []
            try:
                for picture in pictures:
                    own.append(self._placed(picture, is_placeholder))
                    beat()
            except PictureError as error:
                changed = "Let the transform keep its size" if picture.image else "Write the data again"
                self._fail(sample, f"picture {picture.number} {error}", changed)
            else:
                placed += own
        joined = ProcessedPictures.join([token for token, _ in placed], [picture for _, picture in placed])
        gone = {PICTURES_FILE, *self._files}
        files = {name: data for name, data in batches.files.items() if name not in gone}
        fields = {name: field for name, field in batches.shape.fields.items() if name not in gone}
        shape = batches.shape.model_copy(update={"fields": fields})
        return self._marked(batches, pictures=joined, files=files, shape=shape)

    def _placed(self, picture: _Picture, is_placeholder: np.ndarray) -> tuple[int, Processed]:
        """The place of its first placeholder among the task's tokens, and its pixels."""
        image = picture.image or picture.decoded()
        found, places = self._processor(image), np.flatnonzero(is_placeholder[picture.block])
        size, expand = (image.height, image.width), self._processor.family.expand
        if found.placeholders < 0:
            if size != picture.size or not len(places):
                raise PictureError("has not the size that its placeholders were counted for")
        elif found.placeholders != len(places):
            raise PictureError(f"fills {found.placeholders} placeholders, but has {len(places)}")
        elif size != picture.size and expand(*size) != expand(*picture.size):  # they may name a tile's row
            raise PictureError(
                f"is {image.width} by {image.height} now, and so needs other tokens between its placeholders"
            )
        if any(found.grid) and places[-1] - places[0] >= len(places):
            raise PictureError("has other tokens among its placeholders")
        return picture.block.start + int(places[0]), found._replace(placeholders=len(places))
