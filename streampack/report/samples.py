"""Samples as text, cut into stretches with and without loss. Only this part of a report reads shards."""

import dataclasses
import itertools

import numpy as np

from streampack.base.console import printable
from streampack.errors import ConfigError, MissingExtraError
from streampack.feed.compact import STEP, BatchShape, Dropped
from streampack.feed.fetch import ShardFetcher
from streampack.feed.schedule import Task
from streampack.plan.packs import Packs
from streampack.plan.stream import Cursor
from streampack.prepare.tokens.tokenizer import Tokenizer, load_tokenizer
from streampack.report.step import TracedSample, trace
from streampack.report.subject import Subject
from streampack.sources.catalog import Catalog

_CHARACTER_TOKENS = 4  # the most that one character takes


@dataclasses.dataclass(frozen=True)
class Stretch:
    text: str
    trained: bool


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
    if written and written.fingerprint != tokenizer.info.fingerprint:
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


def read_samples(subject: Subject, pieces: np.ndarray, tokenizer: Tokenizer | None) -> list[ShownSample]:
    """Through the loader's own fetcher, so these are the tokens that training gets."""
    shape = BatchShape(width=1, multiple=1, batch_size=1, pad_token_id=0)
    packs = Packs(np.array([0, len(pieces)]), pieces)
    fetcher = ShardFetcher(subject.catalog)
    try:
        fetched = fetcher.fetch(
            Task(shape, np.empty(0, STEP), packs, np.zeros(len(packs), np.int64), Cursor(0, 0), Dropped())
        )
    finally:
        fetcher.close()
    samples = []
    for record, span in zip(trace(subject, pieces), itertools.pairwise(fetched.token_offsets), strict=True):
        trained = fetched.mask[slice(*span)] != 0
        trained[:1] = False  # nothing predicts a sample's first token
        stretches = cut_stretches(fetched.tokens[slice(*span)], trained, tokenizer)
        samples.append(ShownSample(**vars(record), decoded=tokenizer is not None, stretches=stretches))
    return samples
