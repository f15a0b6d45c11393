"""From a clip's facts to its text, and from its frames to a family's model inputs."""

import functools
from typing import Any

import numpy as np

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, Option
from streampack.media.clips import ClipExpander, ClipProcessor
from streampack.media.kind import Header, MediaError, MediaKind, Processed, Size
from streampack.media.processor import FamilyInfo, ProcessorInfo, ProcessorParts
from streampack.media.videos.clip import Video
from streampack.media.videos.family import VideoFamily


class VideoExpander(ClipExpander[VideoFamily]):
    def __init__(
        self, kind: MediaKind, family: type[VideoFamily], parts: ProcessorParts, config: PrepareConfig
    ) -> None:
        changes = dict(config.video_settings)
        rate = changes.pop("frames_fps", None)
        if rate is not None and not (isinstance(rate, int | float) and 0 < rate < np.inf):
            raise ConfigError(
                Option("prepare.video_settings") + f" has the frames_fps {rate!r}. Give a number above 0."
            )
        self.marker = parts.settings.get("video_token") or family.marker
        info = FamilyInfo(
            family=family.name,
            marker=self.marker,
            placeholder_id=parts.token_id(self.marker),
            settings=family.read_settings(parts, changes),
            reading={"frames_fps": rate} if rate else {},
        )
        self.kind, self.family_name, self._family = kind, family.name, family(info)
        self.recorded = ProcessorInfo(others={kind.plural: info})
        self.wrappers, self.replaces_wrappers = family.wrappers, family.replaces_wrappers

    def expand(self, header: Header) -> tuple[str, int]:
        times: Any = header.facts
        return self._family.expand(header.size, times), self._family.count(header.size)


class VideoProcessor(ClipProcessor[VideoFamily]):
    """A clip costs as many tokens as it has placeholders."""

    def process(self, decoded: Video, stored_size: Size, places: np.ndarray) -> Processed:
        if decoded.frames.shape[:3] != stored_size:
            raise MediaError("has not the frames that its placeholders were counted for")
        if (count := self.family.count(stored_size)) != len(places):
            raise MediaError(f"fills {count} placeholders, but has {len(places)}")
        return Processed(self.family.process(decoded), count, count, self.family.grid(decoded, places))

    @functools.cached_property
    def examples(self) -> list[Processed]:
        examples = []
        for seed, size in enumerate(self.family.small_sizes()):
            video = Video(np.random.RandomState(seed).randint(0, 256, (*size, 3), np.uint8), 1.5)
            examples.append(self.process(video, size, np.arange(self.family.count(size))))
        return sorted(examples, key=lambda clip: clip.placeholders)
