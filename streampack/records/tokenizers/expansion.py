"""A model's processor: loading it, and expanding the markers of media into their tokens with it."""

import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, InputError, StreampackError
from streampack.media.kind import Header, MediaError, MediaExpander, MediaKind, Size
from streampack.media.kinds import KINDS
from streampack.media.processor import ProcessorInfo, ProcessorParts
from streampack.records.checks import load_fault
from streampack.records.shapes.content import GivenMedia
from streampack.records.tokenizers.encoder import Encoded
from streampack.records.tokenizers.template import MediaMarker, Span

_MOST_SIZES = 1 << 12
_ONE_AT_A_TIME = threading.Lock()  # neither a processor nor transformers' lazy imports are safe in threads


def load_processor(config: PrepareConfig) -> tuple[str, ProcessorParts]:
    """Return a processor's name and parts, from a name, a folder or an object."""
    source: Any = config.processor
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        parts = _by_name(name)
    else:
        parts = source if isinstance(source, ProcessorParts) else ProcessorParts.of(source)
        name = getattr(parts.tokenizer, "name_or_path", "") or "unnamed"
    return name, parts.adjusted(config)


def _by_name(name: str) -> ProcessorParts:
    try:
        return ProcessorParts.load(name, trust_remote_code=False)
    except StreampackError:
        raise
    except Exception as error:  # the hub, the files and the converters each raise kinds of their own
        raise ConfigError(
            f"The processor {name!r} cannot be loaded: {load_fault(name, error)} Give a vision-language "
            "model's name on the Hugging Face Hub, or a folder that holds its processor."
        ) from (None if "://" in name else error)  # the Hub's client quotes a URL with its secrets


def open_expanders(
    parts: ProcessorParts, config: PrepareConfig
) -> tuple[ProcessorInfo, list["SpanExpander"]]:
    """Return what shards record of the processor, and an expander for each kind that it takes."""
    expanders = [expander for kind in KINDS if (expander := kind.expander(parts, config))]
    if (info := ProcessorInfo.joined(each.recorded for each in expanders)) is None:
        raise ConfigError(
            f"No family of models is known for {parts.kind}, and it needs an adapter. Write one, and name it "
            "with streampack.register_family (see docs/media.md)."
        )
    return info, [SpanExpander(each, info, parts.tokenizer) for each in expanders]


class ExpandedItem(NamedTuple):
    kind: MediaKind
    span: Span  # in the expanded text
    placeholders: int
    size: Size


class SpanExpander:
    """For one kind of media. It is picklable, as the tokenizer that holds it is."""

    def __init__(self, expander: MediaExpander, info: ProcessorInfo, tokenizer: Any) -> None:
        self.kind, self._expander = expander.kind, expander
        self.marker = MediaMarker(self.kind, expander.marker, *expander.wrappers)
        self._placeholder_id = self.kind.placeholder_id(info)
        self._placeholder = tokenizer.convert_ids_to_tokens(self._placeholder_id)
        self.tokens = (self.marker.token, self._placeholder)
        self._known: dict[Header, tuple[str, int]] = {}

    def _expansion(self, header: Header, name: str) -> tuple[str, int]:
        with _ONE_AT_A_TIME:
            if header not in self._known:
                if len(self._known) > _MOST_SIZES:
                    self._known.clear()
                try:
                    self._known[header] = self._expander.expand(header)
                except MediaError as error:
                    raise InputError(f"{name} {error}.") from None
            return self._known[header]

    def expand(
        self, text: str, items: Sequence[GivenMedia]
    ) -> tuple[str, list[ExpandedItem], Callable[[Span], Span]]:
        """Return the text as the processor tokenises it, the items in that, and where an old span lies."""
        markers = self.marker.find(text)
        self.marker.check_count(len(markers), len(items))
        pieces, expanded, done, growth = [], [], 0, [0]
        for (start, end), item in zip(markers, items, strict=True):
            assert item.header is not None
            expansion, count = self._expansion(item.header, item.name)
            marked = text[start:end]
            whole = self.marker.spelt(self.kind.mark)
            is_replaced = self._expander.replaces_wrappers and marked == whole
            block = expansion if is_replaced else marked.replace(self.marker.token, expansion, 1)
            pieces += [text[done:start], block]
            # Line breaks around a span may share a token with their neighbours, so they are not part of it.
            first = start + growth[-1] + len(block) - len(block.lstrip())
            expanded.append(
                ExpandedItem(self.kind, (first, first + len(block.strip())), count, item.header.size)
            )
            growth.append(growth[-1] + len(block) - (end - start))
            done = end
        starts = [start for start, _ in markers]

        def moved(span: Span) -> Span:
            start, end = (place + growth[bisect_left(starts, place)] for place in span)
            return start, end

        return "".join([*pieces, text[done:]]), expanded, moved

    def table(self, text: str, encoding: Encoded, expanded: Sequence[ExpandedItem]) -> np.ndarray:
        """Return a row of start, end and size for each item of this kind, in tokens."""
        is_placeholder = encoding.ids == self._placeholder_id
        items = [item for item in expanded if item.kind == self.kind]
        rows = [(*encoding.overlapping(text, item.span), *item.size) for item in items]
        counts = [int(is_placeholder[start:end].sum()) for start, end, *_ in rows]
        if counts != (expected := [item.placeholders for item in items]):
            raise ConfigError(
                f"The family {self._expander.family_name!r} counts {expected} placeholders for a record's "
                f"{self.kind.plural}, but its text for them gives {counts}. Check that the processor's "
                "tokenizer has its special tokens."
            )
        if sum(counts) < is_placeholder.sum():
            raise self.marker.in_text(self._placeholder)
        return np.array(rows, np.int32)
