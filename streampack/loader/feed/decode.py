"""What is done to fetched samples: their files are decoded, then come the transform and the media."""

import dataclasses
import gzip
import io
from typing import Any

from streampack.base.checks import check
from streampack.base.npy import read_array
from streampack.base.waiting import beat
from streampack.batch.compact import BATCH_NAMES, CompactBatches, field_name
from streampack.config.schema import Config
from streampack.errors import ConfigError, InputError, require
from streampack.formats.samples.folded import GROUP_FILE
from streampack.formats.samples.record import KEY
from streampack.formats.samples.stored import parse_json
from streampack.formats.samples.weights import WEIGHT_NAMES, is_weight
from streampack.formats.tar.headers import MAX_SAMPLE_BYTES
from streampack.loader.feed.media import TaskMedia
from streampack.loader.feed.transform import Transform, transformed

# Never pyd, pkl, pickle or pth: those run code, and so stay bytes.
_SAFE = {
    "txt",
    "text",
    "transcript",
    "cls",
    "cls2",
    "index",
    "inx",
    "id",
    "npz",
    "mp",
    "msg",
    "cbor",
    "ten",
    "tb",
}


@dataclasses.dataclass(frozen=True)
class Decoder:
    """It runs in the loader's workers, if there are any, and never on a data worker."""

    images: str | None = None  # `loader.decode_images`
    transform: Transform | None = None
    seed: int = 0  # of the transform's random numbers
    skip: bool = False  # a sample whose media cannot be used
    timeout: float | None = None  # for a decoder of media that shows no progress

    @classmethod
    def of(cls, config: Config, transform: Transform | None) -> "Decoder":
        loader = config.loader
        return cls(
            loader.decode_images,
            transform,
            config.data.seed,
            loader.on_error == "skip",
            loader.worker_timeout,
        )

    def __post_init__(self) -> None:
        if self.images is not None:
            from webdataset.autodecode import imagespecs

            require("PIL", "images")
            if self.images not in imagespecs:
                raise ConfigError(
                    f"loader.decode_images is {self.images!r}. Choose from {', '.join(imagespecs)}."
                )

    def value(self, file: str, data: bytes) -> Any:
        """A file's value, by its extension. What no safe decoder takes stays bytes."""
        stem, _, extension = file.rpartition(".")
        if extension == "gz":
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_SAMPLE_BYTES + 1)
            check(len(data) <= MAX_SAMPLE_BYTES, "it unzips to over 1 GiB")
            return self.value(stem, data)
        if extension in ("json", "jsn"):
            return parse_json(data)
        if extension == "npy":
            return read_array(data).copy()
        if extension not in _SAFE and self.images is None:
            return data
        from webdataset import autodecode

        if extension in _SAFE:
            return autodecode.decoders[extension](data)
        image = autodecode.imagehandler(self.images)(file, data)
        return data if image is None else image

    def _values(self, batches: CompactBatches, files: list[str], sample: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        beat()
        for file in files:
            if (data := batches.file(file, sample)) is None:
                continue
            try:
                value = self.value(file, data)
            except Exception as error:  # each decoder has errors of its own
                raise InputError(
                    f"Sample {batches.key(sample)!r}: its {file!r} cannot be decoded ({error}). "
                    "Mend it, install the library that its format needs, or store it under another extension."
                ) from None
            if file == "json" and isinstance(value, dict):
                hidden = batches.shape.token_names
                holds_ids = "input_ids" in value or not set(hidden).isdisjoint(
                    value.keys() - {"labels", "loss_mask"}
                )
                taken = BATCH_NAMES | set(map(field_name, batches.shape.fields))
                for name, inner in value.items():
                    if not (holds_ids and name in hidden):
                        values[f"stored_{name}" if name in taken else name] = inner
            elif file == GROUP_FILE:
                taken = BATCH_NAMES | set(map(field_name, batches.per_token))
                own = {f"stored_{name}" if name in taken else name: inner for name, inner in value.items()}
                for name in WEIGHT_NAMES:
                    if is_weight(own.get(name)) and is_weight(values.get(name)):  # the group has one too
                        own[name] *= values[name]
                values |= own
            else:
                values[field_name(file)] = value
        return values

    def __call__(self, batches: CompactBatches) -> CompactBatches:
        """The batches with their values decoded, their samples transformed and their media processed."""
        if batches.shape.processor is None:
            batches = self._with_values(batches, {KEY})
            return batches if self.transform is None else transformed(batches, self.transform, self.seed)
        media = TaskMedia(batches, self.skip, self.timeout)
        batches = self._with_values(batches, {KEY, *media.files})
        if self.transform is not None:
            batches = transformed(media.for_transform(batches), self.transform, self.seed)
            media.take_back(batches)
        return media.processed(batches)

    def _with_values(self, batches: CompactBatches, left_out: set[str]) -> CompactBatches:
        files = [file for file in batches.files if file not in left_out]
        if not files and self.transform is None:
            return batches
        values = [{} if bad else self._values(batches, files, at) for at, bad in enumerate(batches.skipped)]
        return dataclasses.replace(batches, values=values)
