"""Write a dataset from Python, a record at a time."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from streampack.errors import ConfigError, InputError
from streampack.prepare.convert import BATCH_EXAMPLES, BATCH_SIZE, Tally, make_samples
from streampack.prepare.keys import make_key
from streampack.prepare.records.content import Example
from streampack.prepare.records.shapes import ShapeReader
from streampack.prepare.tokens.hf_tokenizer import TemplateOptions
from streampack.prepare.tokens.tokenizer import load_tokenizer
from streampack.sample.record import to_numpy
from streampack.shards.manifest import Manifest
from streampack.shards.write.part import PartWriter, ShardOptions
from streampack.shards.write.staging import Staging
from streampack.storage.files import Storage


class ShardWriter:
    """A context manager that writes indexed shards. The dataset appears when the block ends without an error.

    A record with `input_ids` is stored as it is, with all its fields. Any other is tokenised as
    `streampack write` would, and the options are that command's. `manifest` then holds the counts.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        tokenizer: Any = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        special_text: str = "keep",
        train_on: str = "assistant",
        side: str | None = None,
        columns: Mapping[str, str] | None = None,
        keep: Sequence[str] = (),
        per_sample: Sequence[str] = (),
        pad_values: Mapping[str, float] | None = None,
        vocab_size: int | None = None,
        max_shard_bytes: int = ShardOptions.max_shard_bytes,
        max_shard_samples: int = ShardOptions.max_shard_samples,
        compress: str | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._shapes = ShapeReader(dict(columns or {}), side, train_on, _names(keep))
        template = TemplateOptions(chat_template, template_variables or {}, special_text)
        self._tokenizer = None if tokenizer is None else load_tokenizer(tokenizer, template)
        options = ShardOptions(
            vocab_size=self._tokenizer.info.vocab_size
            if self._tokenizer and vocab_size is None
            else vocab_size,
            max_shard_bytes=max_shard_bytes,
            max_shard_samples=max_shard_samples,
            compress=compress,
            per_sample=_names(per_sample),
            pad_values=pad_values or {},
        )
        storage = Storage(storage_options)
        self._staging = Staging(folder, storage, overwrite=overwrite)
        self._part = PartWriter(self._staging.url, 0, storage, options)
        self._tally = Tally()
        self._records = self._token_records = 0
        self.manifest: Manifest | None = None

    def write(self, record: Mapping[str, Any]) -> None:
        """Write one record. A bad one raises InputError, is counted as rejected, and harms nothing."""
        if not self._is_sample(record):
            self.write_all([record])
            return
        self._records += 1
        if record.get("assistant_masks") is not None and not np.any(to_numpy(record["assistant_masks"])):
            raise InputError(
                f"Record {self._records}: its assistant_masks are all 0, as transformers makes them when a "
                "template has no generation markers. Write the messages themselves, with a tokenizer."
            )
        self._part.write(record, make_key(1, self._records))
        self._token_records += 1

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
            except (InputError, ConfigError) as error:
                self._write_batch(batch)
                self._records += 1
                raise type(error)(f"Record {self._records}: {error}") from None
            size = example.size() + (size if batch else 0)
            batch.append((record.get("__key__"), example))
            if len(batch) >= BATCH_EXAMPLES or size >= BATCH_SIZE:
                self._write_batch(batch)
        self._write_batch(batch)

    def _is_sample(self, record: Any) -> bool:
        return hasattr(record, "keys") and record.get("input_ids") is not None and not self._shapes.columns

    def _write_batch(self, batch: list[tuple[Any, Example]]) -> None:
        samples = make_samples([example for _, example in batch], self._tokenizer)
        for (key, example), sample in zip(batch, samples, strict=True):
            self._records += 1
            if isinstance(sample, InputError):
                raise InputError(f"Record {self._records}: {sample}")
            self._part.write({**sample, "__key__": make_key(1, self._records) if key is None else key})
            self._tally.count(example)
        batch.clear()

    def close(self) -> Manifest:
        """Finish the dataset. What the command's summary would note comes as a warning."""
        if self.manifest is None:
            tally = self._tally
            tally.written += self._token_records
            tally.shapes += {"token ids": self._token_records}
            tally.rejected, self._token_records = self._records - tally.written, 0
            try:
                tokenizer = self._tokenizer.info if self._tokenizer else None
                self.manifest = self._staging.publish(
                    [self._part.close()], tokenizer=tokenizer, info=tally.as_info()
                )
            except BaseException:
                self._staging.abandon()
                raise
            for note, count in self.manifest.info["notes"].items():
                warnings.warn(f"In {count:,} of {tally.written:,} samples, {note}.", stacklevel=2)
        return self.manifest

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        elif self.manifest is None:
            self._part.abort()
            self._staging.abandon()


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
