"""Per-sample files turned into values by webdataset's safe decoders, and the user's transform."""

import dataclasses
import gzip
import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from streampack.base.checks import FormatError, check
from streampack.base.npy import read_array
from streampack.config.schema import Config
from streampack.errors import ConfigError, InputError, StreampackError, require
from streampack.feed.compact import CompactBatches
from streampack.feed.pictures import TaskPictures
from streampack.feed.seeding import borrowed_generators, seed_generators
from streampack.process.waiting import beat
from streampack.sample.fields import holds, widened
from streampack.sample.folded import GROUP_FILE
from streampack.sample.pictures import PICTURES_FILE, picture_files
from streampack.sample.record import KEY, RESERVED, number_rows
from streampack.sample.stored import parse_json
from streampack.sample.tokens import check_ids, read_token_row, to_numpy
from streampack.shards.tar.headers import MAX_SAMPLE_BYTES

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]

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
_TAKEN = {"input_ids", "labels", "loss_mask", KEY, *RESERVED}


def field_name(file: str) -> str:
    """What batches call the field that is stored in files with this ending."""
    name = file.removesuffix(".npy")
    return f"stored_{name}" if name in _TAKEN else name


@dataclasses.dataclass(frozen=True)
class Decoder:
    images: str | None = None
    transform: Transform | None = None
    seed: int = 0  # of the transform's random numbers
    skip: bool = False  # a sample whose pictures cannot be used

    @classmethod
    def of(cls, config: Config, transform: Transform | None) -> "Decoder":
        return cls(config.loader.decode_images, transform, config.data.seed, config.loader.on_error == "skip")

    def __post_init__(self) -> None:
        if self.images is not None:
            from webdataset.autodecode import imagespecs

            require("PIL", "images")
            if self.images not in imagespecs:
                raise ConfigError(
                    f"loader.decode_images is {self.images!r}. Choose from {', '.join(imagespecs)}."
                )

    def value(self, file: str, data: bytes) -> Any:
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
                taken = _TAKEN | set(map(field_name, batches.shape.fields))
                for name, inner in value.items():
                    if not (holds_ids and name in hidden):
                        values[f"stored_{name}" if name in taken else name] = inner
            elif file == GROUP_FILE:
                taken = _TAKEN | set(map(field_name, batches.per_token))
                values |= {f"stored_{name}" if name in taken else name: own for name, own in value.items()}
            else:
                values[field_name(file)] = value
        return values

    def __call__(self, batches: CompactBatches) -> CompactBatches:
        """The batches with their values decoded, their samples transformed and their pictures processed."""
        if batches.shape.processor is None:
            return self._changed(self._with_values(batches, {KEY}))
        pictures = TaskPictures(batches, self.skip)
        batches = self._with_values(batches, {KEY, PICTURES_FILE, *picture_files(batches.files)})
        if self.transform:
            pictures.take_back(batches := self._changed(pictures.shown(batches)))
        return pictures.processed(batches)

    def _with_values(self, batches: CompactBatches, left_out: set[str]) -> CompactBatches:
        files = [file for file in batches.files if file not in left_out]
        if not files and self.transform is None:
            return batches
        values = [{} if bad else self._values(batches, files, at) for at, bad in enumerate(batches.skipped)]
        return dataclasses.replace(batches, values=values)

    def _changed(self, batches: CompactBatches) -> CompactBatches:
        if self.transform is None:
            return batches
        with borrowed_generators():
            return _transformed(batches, self.transform, self.seed)


def _transformed(batches: CompactBatches, transform: Transform, seed: int) -> CompactBatches:
    assert batches.values is not None and batches.epochs is not None
    epochs = np.repeat(batches.epochs, np.diff(batches.pack_offsets)).tolist()
    files = {field_name(file): file for file in batches.per_token}
    arrays = {"input_ids": batches.tokens.astype(np.int32), "loss_mask": batches.mask.copy()}
    arrays |= {name: batches.per_token[file].copy() for name, file in files.items()}
    pack_starts = set(batches.pack_offsets.tolist())
    for sample in np.flatnonzero(~batches.skipped & (batches.lengths > 0)).tolist():
        span, key = slice(*batches.token_offsets[sample : sample + 2]), batches.key(sample)
        before = {name: values[span] for name, values in arrays.items()}
        given = {
            KEY: key,
            **{name: values.copy() for name, values in before.items()},
            **batches.values[sample],
        }
        seed_generators(seed, epochs[sample], key, before["input_ids"])
        after = _call(transform, given)
        beat()
        first_target = 0 if batches.shape.is_joined and sample not in pack_starts else 1
        arrays["input_ids"][span], arrays["loss_mask"][span] = _checked_tokens(
            after, before, key, first_target
        )
        for name in files:
            arrays[name] = _with_rows(arrays[name], span, after[name], name, key)
        batches.values[sample] = {
            name: value for name, value in after.items() if name not in _TAKEN and name not in arrays
        }
    per_token = {file: arrays[name] for name, file in files.items()}
    fields = batches.shape.fields | {
        file: batches.shape.fields[file].model_copy(update={"dtype": values.dtype.name})
        for file, values in per_token.items()
    }
    return dataclasses.replace(
        batches,
        shape=batches.shape.model_copy(update={"fields": fields}),
        tokens=arrays["input_ids"],
        mask=arrays["loss_mask"],
        per_token=per_token,
    )


def _call(transform: Transform, sample: dict[str, Any]) -> Any:
    key = sample[KEY]
    try:
        return transform(sample)
    except StreampackError:
        raise
    except Exception as error:
        raise InputError(
            f"The transform failed on sample {key!r}: {type(error).__name__}: {error}"
        ) from error


def _checked_tokens(
    after: Any, before: Mapping[str, np.ndarray], key: str, first_target: int
) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the mask that the transform returned. No token before `first_target` is predicted."""
    try:
        check(isinstance(after, Mapping), f"it returned {type(after).__name__}, not the sample's dict")
        for name, values in before.items():
            found = np.shape(to_numpy(after[name])) if name in after else "nothing"
            check(found == values.shape, f"it made {name} {found} from {values.shape}")
        row = read_token_row(after)
        check_ids(row.ids)
        mask = row.trained()
        assert mask is not None
        losses = [int(each[first_target:].sum()) for each in (before["loss_mask"], mask)]
        check(losses[0] == losses[1], "it changed the number of loss tokens from {} to {}".format(*losses))
    except FormatError as error:
        raise InputError(
            f"The transform must keep a sample's length and its number of loss tokens, since steps are "
            f"planned from those, but on sample {key!r} {error}. For such transforms use pack_stream."
        ) from None
    return row.ids, mask


def _with_rows(values: np.ndarray, span: slice, returned: Any, name: str, key: str) -> np.ndarray:
    """The field with one sample's new rows, in a wider type if those need it."""
    try:
        if (rows := number_rows(to_numpy(returned))) is None:
            raise FormatError(f"{name!r} no longer holds numbers")
        dtype = values.dtype
        if rows.dtype.kind == "f" and dtype.kind != "f":  # even whole ones, so that all batches agree
            dtype = np.dtype(np.float32)
        if dtype != values.dtype or not holds(dtype, rows):
            values = values.astype(widened(name, dtype, rows, values))
    except FormatError as error:
        raise InputError(f"The transform's result for sample {key!r} cannot be used: {error}.") from None
    values[span] = rows
    return values
