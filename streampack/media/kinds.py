"""The table of the kinds of media. A new kind is a package beside this file, and an entry here."""

from collections.abc import Collection, Iterable
from typing import Any

from streampack.base.checks import check
from streampack.config.schema import PackingConfig
from streampack.media.kind import Cap, MediaKind, MediaProcessor
from streampack.media.pictures.kind import PICTURE_KIND
from streampack.media.processor import ProcessorInfo
from streampack.media.sounds.kind import SOUND_KIND
from streampack.media.videos.kind import VIDEO_KIND

KINDS: tuple[MediaKind, ...] = (PICTURE_KIND, VIDEO_KIND, SOUND_KIND)


def span_caps(packing: PackingConfig) -> dict[Cap, int]:
    """The most spans that a pack may have, for each cap that is set."""
    return {kind.cap: most for kind in KINDS if (most := getattr(packing, kind.cap.key))}


def kinds_under(cap: Cap) -> list[MediaKind]:
    return [kind for kind in KINDS if kind.cap == cap]


def nouns(kinds: Iterable[MediaKind]) -> str:
    return " or ".join(kind.noun for kind in kinds)


def plurals(kinds: Iterable[MediaKind]) -> str:
    names = [kind.plural for kind in kinds]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def processors_for(info: ProcessorInfo | None) -> tuple[MediaProcessor, ...]:
    """A processor for each kind that the data may hold. Data of text alone has none."""
    if info is None:
        return ()
    return tuple(processor for kind in KINDS if (processor := kind.processor(info)))


def recorded_for(info: ProcessorInfo | None, features: Collection[str]) -> ProcessorInfo | None:
    """What shards with these features record of their processor: only its parts for the kinds they hold."""
    return info and ProcessorInfo.joined(kind.recorded(info) for kind in KINDS if kind.plural in features)


def refuse_payloads(names: Collection[Any]) -> None:
    """Raise a FormatError if a sample in memory has a payload, since no processor is known for it."""
    for kind in KINDS:
        check(not kind.payload_files(names), f"only PackedLoader and PackedDataset deliver {kind.plural}")
