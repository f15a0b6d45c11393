"""From a sound's length to its text, and from its samples to a family's model inputs."""

import functools
from typing import Any

import numpy as np

from streampack.media.clips import ClipExpander, ClipProcessor
from streampack.media.kind import Header, MediaError, MediaKind, Processed, Size
from streampack.media.processor import FamilyInfo, ProcessorInfo, ProcessorParts
from streampack.media.sounds.family import SoundFamily
from streampack.media.sounds.reading import Sound, length_at


def window_costs(placeholders: Any, info: FamilyInfo) -> Any:
    """The encoder pads to whole windows, and each costs as many tokens as it can fill."""
    each: Any = info.settings["window_placeholders"]
    return np.maximum(-(-placeholders // each), 1) * each


class SoundExpander(ClipExpander[SoundFamily]):
    def __init__(self, kind: MediaKind, family: type[SoundFamily], parts: ProcessorParts) -> None:
        self.kind, self.family_name, self.wrappers = kind, family.name, family.wrappers(parts)
        self.marker = parts.settings.get("audio_token") or family.marker
        info = FamilyInfo(
            family=family.name,
            marker=self.marker,
            placeholder_id=parts.token_id(self.marker),
            settings=family.read_settings(parts),
        )
        self._family = family(info)
        # With these two, a planner knows the costs without the adapter.
        costs = {
            "window_placeholders": self._family.count(self._family.window),
            "wrapper_tokens": sum(map(bool, self.wrappers)),
        }
        self.recorded = ProcessorInfo(
            others={kind.plural: info.model_copy(update={"settings": info.settings | costs})}
        )

    def expand(self, header: Header) -> tuple[str, int]:
        (count, rate), family = header.size, self._family
        samples = length_at(count, rate, family.rate)
        if family.count(samples) < family.min_placeholders:
            raise MediaError(f"lasts {count / rate:.3f} seconds, which is too short for the model. Remove it")
        return family.expand(samples), family.count(samples)


class SoundProcessor(ClipProcessor[SoundFamily]):
    def process(self, decoded: Sound, stored_size: Size, places: np.ndarray) -> Processed:
        family = self.family
        samples = decoded._replace(samples=decoded.samples.astype(np.float32)).at_rate(family.rate).samples
        if len(samples) > family.max_seconds * family.rate:
            raise MediaError(f"lasts over {family.max_seconds:g} seconds, the most that the model takes")
        if (count := family.count(len(samples))) != len(places):
            raise MediaError(f"fills {count} placeholders, but has {len(places)}")
        return Processed(family.process(samples), count, int(window_costs(count, family.info)), (count,))

    @functools.cached_property
    def examples(self) -> list[Processed]:
        examples, rate = [], self.family.rate
        for count in self.family.small_sizes():
            noise = Sound(np.random.RandomState(count).uniform(-0.5, 0.5, count), rate)
            examples.append(self.process(noise, (count, rate), np.arange(self.family.count(count))))
        return examples
