"""What Streampack needs to know about a family of models that watch video."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from streampack.media.families import Family, Registry
from streampack.media.kind import Arrays, PlacedSpans, Size
from streampack.media.processor import FamilyInfo, ProcessorParts
from streampack.media.videos.clip import Video


class VideoFamily(Family):
    """An adapter. A subclass owes `name`, `processors`, `choose`, `frame_size`, `count` and `process`.

    A `size` is a clip's number of frames, its height and its width, as the model gets it.
    """

    registry: ClassVar[Registry["VideoFamily"]] = Registry("videos")
    video_processor: ClassVar[str | None] = None  # the class of transformers that takes its settings
    marker: ClassVar[str] = "<video>"  # unless the processor has a `video_token`
    wrappers: ClassVar[tuple[str, str]] = "", ""  # tokens that the template puts around the marker
    replaces_wrappers: ClassVar[bool] = False  # whether what `expand` gives takes their place too
    needs_times: ClassVar[bool] = False  # whether the model is told when a frame is shown
    shields_tower: ClassVar[bool] = False  # as for a `PictureFamily`
    model_settings: ClassVar[tuple[str, ...]] = ()  # what `add_inputs` needs of the model's config
    resample = 3  # Pillow's filter for resizing, which here is bicubic

    def __init__(self, info: FamilyInfo) -> None:
        self.info = info
        self.settings: dict[str, Any] = info.settings

    @classmethod
    def read_settings(cls, parts: ProcessorParts, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of its video processor, as JSON values, with the user's changes."""
        return {**(parts.video_settings or {}), **changes}

    def choose(self, count: int, fps: float, wanted_fps: float | None, wanted_count: int | None) -> list[int]:
        """Which of `count` frames at the rate `fps` to take, in order. A record may want a rate or count."""
        raise NotImplementedError

    def frame_size(self, frames: int, height: int, width: int) -> tuple[int, int]:
        """The height and width to which so many frames are resized. It may raise an `InputError`."""
        raise NotImplementedError

    def count(self, size: Size) -> int:
        """The placeholders of a clip."""
        raise NotImplementedError

    def expand(self, size: Size, times: Sequence[float]) -> str:
        """The text that takes the place of the marker before tokenising."""
        return self.info.marker * self.count(size)

    def process(self, video: Video) -> Arrays:
        """The model's inputs for one clip. Those of several clips are joined on their first axis."""
        raise NotImplementedError

    def grid(self, video: Video, places: np.ndarray) -> tuple[int, ...]:
        """Whole numbers that `add_inputs` gets for a clip whose placeholders have these places."""
        return (0,)

    def add_inputs(self, inputs: dict[str, Any], spans: PlacedSpans) -> None:
        """Add the model's arguments for the clips of a pass."""
        inputs |= spans.tensors

    def small_sizes(self) -> list[Size]:
        """Two sizes with few placeholders in one block, for the probe and for a pass that has no clip."""
        return [(count, *self.frame_size(count, 64, 64)) for count in (2, 4)]
