"""Write a dataset from Python, a record at a time."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from xxhash import xxh3_64_intdigest

from streampack.base.checks import FormatError
from streampack.config.prepare import prepare_config
from streampack.errors import ConfigError, InputError
from streampack.formats.keys import make_key
from streampack.formats.manifest import Manifest
from streampack.formats.samples.group import SEQUENCES, is_group
from streampack.formats.samples.record import KEY
from streampack.records.shapes.content import TOKEN_SHAPE, Example, Tokens
from streampack.records.shapes.digest import content_digest
from streampack.records.shapes.recognise import ShapeReader
from streampack.storage.files import Storage
from streampack.storage.urls import redact
from streampack.write import joining
from streampack.write.build import BATCH_EXAMPLES, BATCH_SIZE, PartBuilder, Preparation
from streampack.write.part import unwritable
from streampack.write.picture_files import PictureFiles
from streampack.write.publish import Written, publish
from streampack.write.staging import Staging
from streampack.write.summary import unused_lines

_PLAIN_KEYS = {KEY, "input_ids", "loss_mask"}


def _holds_ids(sequences: Any) -> bool:
    return isinstance(sequences, list | tuple) and any(
        hasattr(each, "keys") and "input_ids" in each for each in sequences
    )


class ShardWriter:
    """A context manager that writes indexed shards. The dataset appears when the block ends without an error.

    A record with `input_ids`, or with `sequences` that have them, keeps all its fields but those in
    `ignore`. Any other is tokenised as `streampack write` would, with that command's options.
    `manifest` then holds the counts.
    With `append`, the shards join the dataset that is in the folder, and the counts are those of the whole.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        tokenizer: Any = None,
        *,
        processor: Any = None,
        picture_settings: Mapping[str, Any] | None = None,
        picture_root: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
        fetch_pictures: bool = False,
        pictures_first: bool = False,
        chat_template: str | os.PathLike[str] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        special_text: str = "keep",
        train_on: str = "assistant",
        side: str | None = None,
        columns: Mapping[str, str] | None = None,
        keep: Sequence[str] = (),
        index_columns: Sequence[str] = (),
        ignore: Sequence[str] = (),
        per_sample: Sequence[str] = (),
        per_token: Sequence[str] = (),
        pad_values: Mapping[str, float] | None = None,
        vocab_size: int | None = None,
        max_shard_bytes: int = 256 << 20,
        max_shard_samples: int = 100_000,
        compress: str | None = None,
        overwrite: bool = False,
        append: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        config = prepare_config(
            tokenizer=tokenizer,
            processor=processor,
            picture_settings=picture_settings or {},
            picture_root=picture_root,
            fetch_pictures=fetch_pictures,
            pictures_first=pictures_first,
            chat_template=chat_template,
            template_variables=template_variables or {},
            special_text=special_text,
            train_on=train_on,
            side=side,
            columns=columns or {},
            keep=keep,
            index_columns=index_columns,
            ignore=ignore,
            per_sample=per_sample,
            per_token=per_token,
            pad_values=pad_values or {},
            vocab_size=vocab_size,
            max_shard_bytes=max_shard_bytes,
            max_shard_samples=max_shard_samples,
            compress=compress,
        )
        self._shapes = ShapeReader(config)
        self._preparation = Preparation(config, Storage(storage_options))
        self._pictures = self._preparation.processor and PictureFiles(config, self._preparation.storage)
        self._staging = Staging(folder, self._preparation.storage, overwrite=overwrite, append=append)
        try:
            self._earlier = self._join(self._staging.destination.base)
        except BaseException:
            self._staging.abandon()
            raise
        self._part = PartBuilder(self._preparation, self._staging.url, 0)
        self._records = self._key_digest = 0
        self.manifest: Manifest | None = None

    def _join(self, base: Manifest | None) -> list[str | None]:
        """The inputs of the dataset that this writer adds to."""
        preparation, folder = self._preparation, self._staging.folder
        if base:
            joining.check_options(base, preparation, redact(folder))
            self._shapes.picker.expect(base.columns)
        return joining.earlier_inputs(base, folder, preparation.storage)

    def write(self, record: Mapping[str, Any]) -> None:
        """Write one record. A bad one raises InputError, is counted as rejected, and harms nothing."""
        if not self._is_sample(record):
            self.write_all([record])
            return
        given, record = record, self._shapes.without_ignored(record)
        key, reader, picker = self._next_key(record.get(KEY)), self._shapes.tokens, self._shapes.picker
        is_plain = record.keys() <= _PLAIN_KEYS and not reader.needs_fields and not picker.names
        if is_plain and self._part.write_plain(key, record["input_ids"], record.get("loss_mask")):
            reader.accept([])
            return
        notes: set[str] = set()
        try:
            samples = reader.read(record, notes)
        except FormatError as error:
            raise unwritable(key, error) from None
        try:
            scalars = picker.pick(given)
        except InputError as error:
            raise InputError(f"Record {self._records}: {error}") from None
        tokens = Tokens(samples)
        example = Example(TOKEN_SHAPE, tokens, notes=notes, digest=content_digest(tokens), scalars=scalars)
        self._part.write(key, example, samples)
        reader.accept(samples)
        picker.accept(scalars)

    def _next_key(self, given: Any) -> str:
        self._records += 1
        if given is None:
            return make_key(len(self._earlier) + 1, self._records)
        key = str(given)
        self._key_digest += xxh3_64_intdigest(key.encode(errors="surrogatepass"))
        return key

    def write_all(self, records: Iterable[Mapping[str, Any]]) -> None:
        """Write many records, such as a Hugging Face dataset's rows, tokenising them on all cores.

        It stops at the first bad record, with those before it written.
        """
        batch: list[tuple[Any, Example]] = []
        size = 0
        for record in records:
            if self._is_sample(record):
                self._write_batch(batch)
                self.write(record)
                continue
            try:
                # These rows may have been through Arrow, which adds null keys.
                example = self._shapes.read(record, from_arrow=True)
                if self._pictures:
                    example.pictures = self._pictures.read(example.pictures)
            except (InputError, ConfigError) as error:
                self._write_batch(batch)
                self._records += 1
                raise type(error)(f"Record {self._records}: {error}") from None
            size = example.size() + (size if batch else 0)
            batch.append((record.get(KEY) if isinstance(record, Mapping) else None, example))
            if len(batch) >= BATCH_EXAMPLES or size >= BATCH_SIZE:
                self._write_batch(batch)
        self._write_batch(batch)

    def _is_sample(self, record: Any) -> bool:
        if not hasattr(record, "keys") or self._shapes.columns:
            return False
        return record.get("input_ids") is not None or (is_group(record) and _holds_ids(record[SEQUENCES]))

    def _write_batch(self, batch: list[tuple[Any, Example]]) -> None:
        outcomes = self._preparation.convert([example for _, example in batch])
        for (given, example), samples in zip(batch, outcomes, strict=True):
            key = self._next_key(given)
            if isinstance(samples, InputError):
                raise InputError(f"Record {self._records}: {samples}")
            self._part.write(key, example, samples)
        batch.clear()

    def close(self) -> Manifest:
        """Finish the dataset. What the command's summary would note comes as a warning."""
        if self.manifest is None:
            preparation, config = self._preparation, self._preparation.config
            try:
                written = Written(
                    [self._part.close(self._records)],
                    preparation.tokenizer_info,
                    config.index_columns,
                    config.per_token,
                    self._earlier,
                    key_digest=self._key_digest,
                )
                result = publish(written, self._staging, preparation.storage)
            except BaseException:
                self._staging.abandon()
                raise
            self.manifest, info = result.manifest, (result.added or result.manifest).info
            for note, count in info["notes"].items():
                warnings.warn(f"In {count:,} of {info['written']:,} samples, {note}.", stacklevel=2)
            for line in unused_lines(info):
                warnings.warn(f"Unused: {line}.", stacklevel=2)
            for remark in result.remarks + self._shapes.tokens.remarks():
                warnings.warn(f"{remark}.", stacklevel=2)
        return self.manifest

    def __repr__(self) -> str:
        tokenizer = self._preparation.tokenizer
        words = f", tokenizer {tokenizer.info.name!r}" if tokenizer else ""
        state = f"closed with {self.manifest.samples:,} samples" if self.manifest else "open"
        return f"ShardWriter({redact(self._staging.folder)!r}{words}, {self._records:,} records, {state})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        elif self.manifest is None:
            self._part.abort()
            self._staging.abandon()
