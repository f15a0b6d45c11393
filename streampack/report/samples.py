"""Samples as text, cut into stretches with and without loss. Only this part of a report reads shards."""

import dataclasses
import itertools

import numpy as np

from streampack.base.console import printable
from streampack.batch.compact import STEP, BatchShape, Dropped
from streampack.catalog.catalog import Catalog
from streampack.errors import ConfigError, MissingExtraError
from streampack.formats.samples.pictures import PICTURES_FILE, picture_files
from streampack.loader.feed.fetch import ShardFetcher
from streampack.loader.feed.schedule import Task
from streampack.plan.cursor import Cursor
from streampack.plan.packs import Packs
from streampack.records.tokenizers.tokenizer import Tokenizer, load_tokenizer
from streampack.report.pictures import ShownPicture, pictures_of
from streampack.report.step import TracedSample, trace
from streampack.report.subject import Subject

_CHARACTER_TOKENS = 4  # the most that one character takes


@dataclasses.dataclass(frozen=True)
class Stretch:
    text: str
    trained: bool


@dataclasses.dataclass(frozen=True)
class PictureStretch(Stretch):
    """A picture's whole block of tokens. Its text only describes it."""

    height: int
    width: int
    tokens: int
    file: bytes = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class ShownSample(TracedSample):
    decoded: bool  # if not, the text is token ids
    stretches: list[Stretch]

    def __str__(self) -> str:
        """The text, with its trained stretches in double brackets."""
        return printable(
            "".join(f"[[{each.text}]]" if each.trained else each.text for each in self.stretches)
        )


def _fitting_tokenizer(catalog: Catalog, name: str) -> Tokenizer:
    tokenizer, written = load_tokenizer(name), catalog.tokenizer
    # A processor may change its tokenizer's rules as it loads it. Decoding needs only the same vocabulary.
    if (
        written
        and written.fingerprint != tokenizer.info.fingerprint
        and not (written.vocabulary and written.vocabulary == tokenizer.info.vocabulary)
    ):
        raise ConfigError(
            f"The tokenizer {name!r} has another vocabulary than the one that wrote the shards. "
            f"Name {written.name!r} as it was then."
        )
    if catalog.known_max_token_id >= tokenizer.info.vocab_size:
        raise ConfigError(
            f"The tokenizer {name!r} has {tokenizer.info.vocab_size:,} tokens, but the shards hold id "
            f"{catalog.known_max_token_id:,}. Name the one that wrote them."
        )
    return tokenizer


def find_tokenizer(catalog: Catalog, name: str | None) -> tuple[Tokenizer | None, list[str]]:
    """The named tokenizer, or else the manifest's if it can be had; and notes that say why there is none."""
    if name is not None:
        return _fitting_tokenizer(catalog, name), []
    try:
        if catalog.tokenizer:
            return _fitting_tokenizer(catalog, catalog.tokenizer.name), []
        reason = "The shards name no tokenizer."
    except (ConfigError, MissingExtraError) as error:
        reason = str(error)
    return None, [f"Samples are shown as token ids; --tokenizer NAME decodes them. {reason}"]


def cut_stretches(ids: np.ndarray, trained: np.ndarray, tokenizer: Tokenizer | None) -> list[Stretch]:
    """A character whose tokens lie on both sides of a cut goes with its last token."""
    cuts = [0, *(np.flatnonzero(trained[1:] != trained[:-1]) + 1).tolist(), len(ids)]
    spans = [(start, end) for start, end in itertools.pairwise(cuts) if end > start]
    if tokenizer is None:
        return [Stretch(" ".join(map(str, ids[a:b].tolist())), bool(trained[a])) for a, b in spans]
    stretches, context, start = [], 0, 0
    for first, end in spans:
        if end < len(ids):
            ends = range(end, max(end - _CHARACTER_TOKENS, start - 1), -1)
            end = next((at for at in ends if not tokenizer.decode(ids[start:at]).endswith("\ufffd")), end)
        if end > start:
            # Decoded after the stretch before it, because some tokenizers drop a leading space.
            before, both = tokenizer.decode(ids[context:start]), tokenizer.decode(ids[context:end])
            text = both[len(before) :] if both.startswith(before) else tokenizer.decode(ids[start:end])
            stretches.append(Stretch(text, bool(trained[first])))
            context, start = start, end
    return stretches


def _stretches(
    ids: np.ndarray, trained: np.ndarray, pictures: list[ShownPicture], tokenizer: Tokenizer | None
) -> list[Stretch]:
    stretches, done = list[Stretch](), 0
    for each in pictures:
        stretches += cut_stretches(ids[done : each.start], trained[done : each.start], tokenizer)
        has_loss, size = bool(trained[each.start : each.end].any()), each.end - each.start
        stretches.append(PictureStretch(str(each), has_loss, each.height, each.width, size, each.file))
        done = each.end
    return stretches + cut_stretches(ids[done:], trained[done:], tokenizer)


def read_samples(subject: Subject, pieces: np.ndarray, tokenizer: Tokenizer | None) -> list[ShownSample]:
    """Through the loader's own fetcher, so these are the tokens that training gets."""
    catalog = subject.catalog
    names = [PICTURES_FILE, *picture_files(catalog.fields)] if catalog.processor else []
    fields = {name: catalog.fields[name] for name in names}
    shape = BatchShape(width=1, multiple=1, batch_size=1, pad_token_id=0, fields=fields)
    packs = Packs(np.array([0, len(pieces)]), pieces)
    fetcher = ShardFetcher(catalog)
    try:
        fetched = fetcher.fetch(
            Task(shape, np.empty(0, STEP), packs, np.zeros(len(packs), np.int64), Cursor(0, 0), Dropped())
        )
    finally:
        fetcher.close()
    samples = []
    for at, record in enumerate(trace(subject, pieces)):
        span = slice(*fetched.token_offsets[at : at + 2])
        trained = fetched.mask[span] != 0
        trained[:1] = False  # nothing predicts a sample's first token
        stretches = _stretches(
            fetched.tokens[span], trained, pictures_of(fetched, at, record.start), tokenizer
        )
        samples.append(ShownSample(**vars(record), decoded=tokenizer is not None, stretches=stretches))
    return samples
