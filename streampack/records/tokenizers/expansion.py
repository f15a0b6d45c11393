"""A vision-language model's processor: loading it, and expanding pictures into their tokens with it."""

import copy
import dataclasses
import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from streampack.errors import ConfigError, InputError, Option, StreampackError, did_you_mean
from streampack.media.pictures.families import family_of
from streampack.media.pictures.family import PictureFamily
from streampack.media.pictures.opening import PictureError, decode_picture, read_header
from streampack.media.processor import ProcessorParts, build_image_processor, describe_image_processor
from streampack.records.checks import load_fault
from streampack.records.shapes.content import GivenPicture
from streampack.records.tokenizers.encoder import Encoded
from streampack.records.tokenizers.template import PictureMarker, Span, spelt_out


def load_processor(source: Any, settings: Mapping[str, Any]) -> tuple[str, ProcessorParts]:
    """Return a processor's name and parts, from a name, a folder or an object."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        parts = _by_name(name)
    else:
        parts = source if isinstance(source, ProcessorParts) else ProcessorParts.of(source)
        name = getattr(parts.tokenizer, "name_or_path", "") or "unnamed"
    return name, _adjusted(parts, settings) if settings else parts


def _by_name(name: str) -> ProcessorParts:
    try:
        return ProcessorParts.load(name, trust_remote_code=False)
    except StreampackError:
        raise
    except Exception as error:  # the hub, the files and the converters each raise kinds of their own
        raise ConfigError(
            f"The processor {name!r} cannot be loaded: {load_fault(name, error)} Give a vision-language "
            "model's name on the Hugging Face Hub, or a folder that holds its processor."
        ) from error


def _adjusted(parts: ProcessorParts, changes: Mapping[str, Any]) -> ProcessorParts:
    kind, settings = describe_image_processor(parts.image_processor)
    known = parts.image_processor.valid_kwargs.__annotations__
    if unknown := [key for key in changes if key not in known]:
        raise ConfigError(
            Option("prepare.picture_settings") + f" names {unknown[0]!r}, which {kind} does not have."
            f"{did_you_mean(unknown[0], known)} Its settings are {', '.join(settings)}."
        )
    try:
        image_processor = build_image_processor(kind, settings | dict(changes))
    except (ValueError, TypeError, KeyError) as error:
        raise ConfigError(
            f"{kind} refuses " + Option("prepare.picture_settings") + f" {dict(changes)}: {error}"
        ) from None
    if whole := copy.copy(parts.whole):
        whole.image_processor = image_processor
    return dataclasses.replace(parts, image_processor=image_processor, whole=whole)


_MOST_SIZES = 1 << 16
_TRIAL_SIDE = 224
_ONE_AT_A_TIME = threading.Lock()  # neither a processor nor transformers' lazy imports are safe in threads


def opened(picture: GivenPicture) -> GivenPicture:
    """Return the picture with its header.

    It is decoded too, since nothing else shows that its end is missing.
    """
    try:
        header = read_header(picture.data)
        decode_picture(picture.data)
    except PictureError as error:
        raise InputError(f"{picture.name} {error}.") from None
    return picture._replace(header=header)


class ExpandedBlock(NamedTuple):
    span: Span  # in the expanded text
    placeholders: int
    height: int
    width: int


class PictureExpander:
    """Picklable, as the tokenizer that holds it is."""

    def __init__(self, parts: ProcessorParts) -> None:
        self._parts, self._family = parts, family_of(parts)
        self._kind = type(self._family)  # a worker may not have registered it
        self._known: dict[tuple[int, int], tuple[str, int]] = {}
        self.info = self._family.info
        self.marker = PictureMarker(self.info.marker, *self._family.wrappers or ("", ""))
        self._try_settings()

    def __getstate__(self) -> dict[str, Any]:
        """An adapter that asks the processor itself would lose it on the way."""
        return {name: value for name, value in vars(self).items() if name != "_family"}

    @cached_property
    def _family(self) -> PictureFamily:
        return self._kind.of(self._parts)

    def _try_settings(self) -> None:
        """Settings that make no pixels would otherwise be found only once training starts."""
        from PIL import Image

        try:
            self._family.count(_TRIAL_SIDE, _TRIAL_SIDE)
            self._family.process(Image.new("RGB", (_TRIAL_SIDE, _TRIAL_SIDE)))
        except PictureError:  # it takes other sizes
            pass
        except Exception as error:  # transformers checks few of its settings
            raise ConfigError(
                f"{self.info.image_processor} cannot process a picture with these settings "
                f"({type(error).__name__}: {error}). Check the processor, and any "
                + Option("prepare.picture_settings")
                + "."
            ) from error

    def _expansion(self, picture: GivenPicture) -> tuple[str, int]:
        assert picture.header is not None
        size = picture.header.height, picture.header.width
        with _ONE_AT_A_TIME:
            if size not in self._known:
                if len(self._known) > _MOST_SIZES:
                    self._known.clear()
                try:
                    self._known[size] = self._family.expand(*size), self._family.count(*size)
                except PictureError as error:
                    raise InputError(f"{picture.name} {error}.") from None
            return self._known[size]

    def expand(
        self, text: str, pictures: Sequence[GivenPicture]
    ) -> tuple[str, list[ExpandedBlock], Callable[[Span], Span]]:
        """Return the text as the processor tokenises it, its blocks, and where an old span now lies."""
        markers = self.marker.find(text)
        self.marker.check_count(len(markers), len(pictures))
        pieces, blocks, done, growth = [], [], 0, [0]
        for (start, end), picture in zip(markers, pictures, strict=True):
            assert picture.header is not None
            expansion, count = self._expansion(picture)
            block = text[start:end].replace(self.info.marker, expansion, 1)
            pieces += [text[done:start], block]
            # Line breaks around a block may share a token with their neighbours, so they are not part of it.
            first = start + growth[-1] + len(block) - len(block.lstrip())
            blocks.append(ExpandedBlock((first, first + len(block.strip())), count, *picture.header[1:]))
            growth.append(growth[-1] + len(block) - (end - start))
            done = end
        starts = [start for start, _ in markers]

        def moved(span: Span) -> Span:
            start, end = (place + growth[bisect_left(starts, place)] for place in span)
            return start, end

        return "".join([*pieces, text[done:]]), blocks, moved

    def table(self, text: str, encoding: Encoded, blocks: Sequence[ExpandedBlock]) -> np.ndarray:
        """Return a row of (start, end, height, width) for each block, in tokens."""
        is_placeholder = encoding.ids == self.info.placeholder_id
        rows = [(*encoding.overlapping(text, block.span), block.height, block.width) for block in blocks]
        counts = [int(is_placeholder[start:end].sum()) for start, end, _, _ in rows]
        if counts != [block.placeholders for block in blocks]:
            raise ConfigError(
                f"The family {self.info.family!r} counts {[block.placeholders for block in blocks]} "
                f"placeholders for a record's pictures, but its text for them gives {counts}. Check that the "
                "processor's tokenizer has its special tokens."
            )
        if sum(counts) < is_placeholder.sum():
            raise spelt_out(self._parts.tokenizer.convert_ids_to_tokens(self.info.placeholder_id))
        return np.array(rows, np.int32).reshape(-1, 4)
