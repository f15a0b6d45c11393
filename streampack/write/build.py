"""The one path from examples to a published dataset, under both `streampack write` and `ShardWriter`."""

import copy
import dataclasses
import datetime
import decimal
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streampack.base.checks import FormatError
from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError, Option
from streampack.formats.columns import Scalar
from streampack.formats.keys import input_of
from streampack.formats.manifest import TokenizerInfo
from streampack.formats.samples.group import join_sequences, prompt_length
from streampack.formats.samples.record import Sample
from streampack.formats.samples.tokens import TokenRows
from streampack.formats.samples.weights import LOSS_WEIGHT
from streampack.formats.tokens.documents import FileDescription
from streampack.media.kinds import KINDS
from streampack.media.processor import ProcessorInfo
from streampack.records.shapes.answers import EQUAL_SIDES, MEDIA_OF_ONE_ANSWER
from streampack.records.shapes.content import (
    TOKEN_SHAPE,
    Answers,
    Conversation,
    Example,
    Tokens,
    ids_digest,
    row_digests,
    with_media,
)
from streampack.records.shapes.unused_keys import UnusedKeys
from streampack.records.shapes.values import snake_name
from streampack.records.tokenizers.dropped import LOST_REASONING, refusal
from streampack.records.tokenizers.tokenizer import Tokenizer, tokenizer_of
from streampack.storage.files import Storage
from streampack.write.media import checked_sample, measured
from streampack.write.part import Part, PartWriter, unwritable
from streampack.write.summary import Tally
from streampack.write.turns import Encoding, encode_turns
from streampack.write.unrendered import unrendered

# Enough work to keep the tokenizer's threads busy, and little enough to keep its memory small.
BATCH_EXAMPLES = 256
BATCH_SIZE = 1 << 20
_CHATS = (Conversation, Answers)
_ONE_START = np.zeros(1, np.int64)

Outcome = list[Sample] | InputError


class Preparation:
    """A config with its tokenizer loaded. It is picklable, and goes to each worker once."""

    def __init__(
        self,
        config: PrepareConfig,
        storage: Storage,
        tokenizer: Tokenizer | None = None,
        token_file_options: FileDescription | None = None,
    ) -> None:
        """`token_file_options` describes the inputs that are token files."""
        self.token_file_options = token_file_options or FileDescription()
        tokenizer = tokenizer or tokenizer_of(config)
        self.processor: ProcessorInfo | None = tokenizer.processor if tokenizer else config.processor
        vocab_size = config.vocab_size or (tokenizer.info.vocab_size if tokenizer else None)
        self.config = config.model_copy(
            update={"tokenizer": None, "processor": self.processor, "vocab_size": vocab_size}
        )
        self.storage, self.tokenizer = storage, tokenizer

    def under(self, config: PrepareConfig) -> "Preparation":
        """Return a copy for a change of its config that leaves the tokenizer as it is."""
        changed = copy.copy(self)
        changed.config = config
        return changed

    @property
    def tokenizer_info(self) -> TokenizerInfo | None:
        return self.tokenizer.info if self.tokenizer else None

    def rules(self) -> str:
        """Return all that decides a part's bytes, besides its examples."""
        names = (
            "vocab_size",
            "max_shard_bytes",
            "max_shard_samples",
            "compress",
            "pad_values",
            "on_error",
            "train_on",
            "allow_dropping",
            "index_columns",
            "side",
            "ignore",
            "fim_rate",
            "fim_spm_rate",
            "fim_tokens",
            "seed",
        )
        tokenizer = self.tokenizer and (self.tokenizer.info, self.tokenizer.rules)
        return repr([*(getattr(self.config, name) for name in names), tokenizer, self.processor])

    def convert(self, examples: Sequence[Example]) -> list[Outcome]:
        """Return, for each example, its samples, or the reason why it has none."""
        checked = [measured(example, self.processor) for example in examples]
        outcomes = iter(self._convert([each for each in checked if isinstance(each, Example)]))
        return [next(outcomes) if isinstance(each, Example) else each for each in checked]

    def _convert(self, examples: Sequence[Example]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        is_ignored = UnusedKeys(set(map(snake_name, self.config.ignore))).is_ignored
        for example, results in zip(examples, self._encode(examples), strict=True):
            samples = [_as_sample(each, example) for each in results if isinstance(each, dict)]
            if len(samples) < len(results):
                outcomes.append(next(each for each in results if isinstance(each, InputError)))
                continue
            error = refusal(example, self.config.allow_dropping)
            if error is None and self.tokenizer and isinstance(example.content, _CHATS):
                error = unrendered(example, samples, self.tokenizer, is_ignored)
            if error:
                outcomes.append(error)
                continue
            if isinstance(example.content, Tokens):
                samples = example.content.samples
            # A group holds only its prompt's media, so turns with media stay samples of their own.
            elif isinstance(example.content, Answers) or (len(samples) > 1 and not example.media):
                size = len(example.content.values) if isinstance(example.content, Answers) else len(samples)
                groups = [_grouped(example, samples[at : at + size]) for at in range(0, len(samples), size)]
                if error := next((group for group in groups if isinstance(group, InputError)), None):
                    outcomes.append(error)
                    continue
                samples = [group for group in groups if isinstance(group, Sample)]
            if example.extras:
                extras = _stored(example.extras)
                samples = [dataclasses.replace(sample, fields=sample.fields | extras) for sample in samples]
            outcomes.append(samples)
        return outcomes

    def _encode(self, examples: Sequence[Example]) -> list[list[Encoding]]:
        """Return the sequences of each example: one, or its answers, or its turns. Token ids have none."""
        first = next((each for each in examples if not isinstance(each.content, Tokens)), None)
        if first is None:
            return [[] for _ in examples]
        if self.tokenizer is None:
            raise ConfigError(
                f"Records of the shape {first.shape!r} need a tokenizer. Pass "
                + Option("prepare.tokenizer")
                + " with a model's name or folder, or 'bytes' for the built-in one."
            )
        sequences = list(map(self._whole_sequences, examples))
        encoded = iter(self.tokenizer.encode([each for of_example in sequences for each in of_example]))
        results = [[next(encoded) for _ in of_example] for of_example in sequences]
        by_turn = [at for at, example in enumerate(examples) if self._goes_by_turn(example)]
        turns = encode_turns(self.tokenizer, [examples[at] for at in by_turn], BATCH_SIZE)
        for at, of_example in zip(by_turn, turns, strict=True):
            results[at] = of_example
        return results

    def _whole_sequences(self, example: Example) -> list[Example]:
        """Return what is tokenised first for an example. All share its notes."""
        content = example.content
        if isinstance(content, Answers):
            return [dataclasses.replace(example, content=each) for each in content.contents]
        is_split = self.config.train_on == "each" and isinstance(content, Conversation)
        return [] if is_split or isinstance(content, Tokens) else [example]

    def _goes_by_turn(self, example: Example) -> bool:
        """A chat does if that was asked for, or if as a whole it has lost the reasoning of an answer."""
        train_on = self.config.train_on
        return isinstance(example.content, Conversation) and (
            train_on == "each"
            or (
                LOST_REASONING in example.notes
                and train_on != "all"
                and "reasoning" not in self.config.allow_dropping
            )
        )


def _as_sample(encoded: dict[str, np.ndarray], example: Example) -> Sample:
    sample = Sample(encoded["input_ids"], encoded.get("loss_mask"))
    if LOSS_WEIGHT in encoded:
        sample.fields[LOSS_WEIGHT], sample.per_token = encoded[LOSS_WEIGHT], (LOSS_WEIGHT,)
    for kind in KINDS if example.media else ():
        if (table := encoded.get(kind.plural)) is not None:
            sample.fields[kind.plural] = table
            for number, item in enumerate(example.media_of(kind)[: len(table)]):
                assert item.header is not None
                sample.fields[kind.payload_file(number, item.header.extension)] = item.data
    return sample


def _grouped(example: Example, sequences: list[Sample]) -> Sample | InputError:
    """Return the answers to one prompt, or else the turns of one chat."""
    answers = example.content if isinstance(example.content, Answers) else None
    media: dict[str, Any] = {}
    for sequence in sequences if example.media else ():  # all have the same files
        media = {name: sequence.fields.pop(name) for name in list(sequence.fields) if name != LOSS_WEIGHT}
    if answers:
        if answers.is_pair and np.array_equal(sequences[0].ids, sequences[1].ids):
            return InputError(EQUAL_SIDES)
        if not all(each.mask is None or each.mask[1:].any() for each in sequences):
            return InputError("one of its answers has no token with a loss. Remove the record.")
        for sequence, values in zip(sequences, answers.values, strict=True):
            if sequence.per_token and LOSS_WEIGHT in values:
                return InputError(
                    f"an answer has a {LOSS_WEIGHT}, and its message has a weight too. Keep one."
                )
            sequence.fields |= values
    try:
        group = join_sequences(sequences, are_turns=answers is None)
    except FormatError as error:
        return InputError(f"{error}. Split the record.")
    if ends := [media[kind.plural][-1, 1] for kind in KINDS if kind.plural in media]:
        if max(ends) > prompt_length(group.ids, group.mask, [len(each.ids) for each in sequences]):
            return InputError(MEDIA_OF_ONE_ANSWER)
        group.fields |= media
    return group


def _stored(extras: Mapping[str, Any]) -> dict[str, Any]:
    """Bytes become files of their own, and all else goes into the sample's JSON."""
    stored: dict[str, Any] = {}
    for name, value in extras.items():
        if isinstance(value, bytes):
            stored[name] = value
        else:
            is_text = isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID)
            stored.setdefault("json", {})[name] = str(value) if is_text else value
    return stored


class PartBuilder:
    """Writes one part's records, and counts them."""

    def __init__(self, preparation: Preparation, staging_url: str, number: int) -> None:
        self._writer = PartWriter(staging_url, number, preparation.storage, preparation.config)
        self._tally, self._config = Tally(), preparation.config
        self._processor = preparation.processor

    def write(self, key: str, example: Example, samples: list[Sample]) -> None:
        """An InputError leaves the part as it was."""
        if isinstance(example.content, Tokens) and (self._processor or samples[0].fields):
            try:
                samples = [checked_sample(sample, self._processor) for sample in samples]
            except FormatError as error:
                raise unwritable(key, error) from None
        self._writer.write(key, samples)
        digest = example.digest
        if self._processor:  # the last sample of a record has all of its media
            fields = samples[-1].fields
            digest = with_media(
                digest, [fields[name] for kind in KINDS for name in kind.payload_files(fields)]
            )
        self._writer.annotate([digest] * len(samples), [example.scalars] * len(samples))
        self._tally.count(example)
        # The rejected sides of a file are another input than its chosen ones.
        self._tally.contents[input_of(key)] += digest + (self._config.side == "rejected")
        for sample in samples:
            self._tally.count_samples(key, _ONE_START, len(sample.ids), sample.mask)

    def write_plain(self, key: str, ids: Any, mask: Any) -> bool:
        """Write as `PartWriter.write_plain` does, and count the record. It is not for `index_columns`."""
        if written := not self._processor and self._writer.write_plain(key, ids, mask):
            self._writer.annotate([digest := ids_digest(ids)])
            self._tally.contents[""] += digest
            self._tally.written += 1
            self._tally.shapes[TOKEN_SHAPE] += 1
        return written

    def write_rows(
        self, keys: list[str], rows: TokenRows, unused: Mapping[str, str], scalars: list[tuple[Scalar, ...]]
    ) -> bool:
        """Write as `PartWriter.write_rows` does, and count the records."""
        if written := not self._processor and self._writer.write_rows(keys, rows):
            self._writer.annotate(digests := row_digests(rows), scalars)
            self._tally.contents[input_of(keys[0])] += sum(digests)
            self._tally.written += len(keys)
            self._tally.shapes[TOKEN_SHAPE] += len(keys)
            self._tally.count_unused(unused, len(keys))
            self._tally.count_samples(keys[0], rows.bounds[:-1], len(rows.ids), rows.mask)
        return written

    def close(self, records: int, **info: Any) -> Part:
        """Those of the `records` that were not written count as rejected."""
        self._tally.rejected = records - self._tally.written
        self._tally.forget_unused(map(snake_name, self._config.index_columns))
        return self._writer.close(self._tally.as_info() | info, self._processor)

    def abort(self) -> None:
        self._writer.abort()
