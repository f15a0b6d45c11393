"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL. Their video processors need torchvision, so their rules are here."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from streampack.errors import ConfigError, Option, did_you_mean
from streampack.media.kind import Arrays, MediaError, PlacedSpans, Size
from streampack.media.processor import ProcessorParts, describe_image_processor
from streampack.media.videos.clip import MAX_FRAMES, Video
from streampack.media.videos.family import VideoFamily

PIXELS = "pixel_values_videos"
_MAX_RATIO = 200
_VIDEO_TYPE = 2  # in `mm_token_type_ids`
_POSITIONS_A_SECOND = "vision_config.tokens_per_second"
_AREAS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class _Areas(BaseModel):
    shortest_edge: PositiveInt
    longest_edge: PositiveInt


class _Qwen2Settings(BaseModel):
    """All are recorded, since the defaults of transformers change."""

    model_config = ConfigDict(allow_inf_nan=False)

    do_sample_frames: bool = False
    fps: PositiveFloat | None = None
    num_frames: PositiveInt | None = None
    min_frames: PositiveInt = 4
    max_frames: PositiveInt = 768
    do_resize: bool = True
    size: _Areas = _Areas(shortest_edge=128 * 28 * 28, longest_edge=768 * 28 * 28)
    cap_pixels_per_frame: bool = False
    max_video_tokens: PositiveInt = 128_000
    resample: int = Field(default=3, ge=0, le=5)
    patch_size: PositiveInt = 14
    temporal_patch_size: PositiveInt = 2
    merge_size: PositiveInt = 2
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: float | tuple[float, float, float] = 0.48145466, 0.4578275, 0.40821073
    image_std: float | tuple[float, float, float] = 0.26862954, 0.26130258, 0.27577711


class _Qwen3Settings(_Qwen2Settings):
    do_sample_frames: bool = True
    fps: PositiveFloat | None = 2
    size: _Areas = _Areas(shortest_edge=128 * 32 * 32, longest_edge=768 * 32 * 32)
    max_video_tokens: PositiveInt = 768
    patch_size: PositiveInt = 16
    image_mean: float | tuple[float, float, float] = 0.5, 0.5, 0.5
    image_std: float | tuple[float, float, float] = 0.5, 0.5, 0.5


class Qwen2Family(VideoFamily):
    """A few frames make a *step*, whose placeholders form a grid. Limits on pixels hold for each frame."""

    name = "qwen2_vl"
    processors: ClassVar[tuple[str, ...]] = ("Qwen2VLProcessor",)
    video_processor = "Qwen2VLVideoProcessor"
    marker = "<|video_pad|>"
    wrappers = ("<|vision_start|>", "<|vision_end|>")
    shields_tower = True
    _settings: ClassVar[type[_Qwen2Settings]] = _Qwen2Settings
    _areas: ClassVar[Mapping[str, str]] = _AREAS  # other names for the two in `size`

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._own = own = self._settings(**self.settings)
        self.resample, self._step, self._cell = (
            own.resample,
            own.temporal_patch_size,
            own.patch_size * own.merge_size,
        )

    @classmethod
    def read_settings(cls, parts: ProcessorParts, changes: Mapping[str, Any]) -> dict[str, Any]:
        """As in transformers, those of pictures serve where there are none for video."""
        names = [*cls._settings.model_fields, *cls._areas]
        if unknown := [key for key in changes if key not in names]:
            raise ConfigError(
                Option("prepare.video_settings") + f" names {unknown[0]!r}, which {parts.kind} does not have."
                f"{did_you_mean(unknown[0], names)} Its settings are {', '.join(names)}."
            )
        if changes.get("fps") and changes.get("num_frames"):
            raise ConfigError(Option("prepare.video_settings") + " has both fps and num_frames. Keep one.")
        saved = parts.video_settings or describe_image_processor(parts.image_processor)[1]
        settings = cls._settings().model_dump()
        try:
            for given in (saved, changes):
                given = {key: value for key, value in given.items() if value is not None}
                size = settings["size"] | {
                    key: area for key, area in dict(given.get("size", {})).items() if area
                }
                size |= {edge: given[key] for key, edge in cls._areas.items() if key in given}
                if given.keys() & {"fps", "num_frames"}:
                    settings |= {"fps": None, "num_frames": None}
                settings |= given | {"size": size}
            if "do_sample_frames" not in changes and (changes.get("fps") or changes.get("num_frames")):
                settings["do_sample_frames"] = True
            return cls._settings(**settings).model_dump(mode="json")
        except (ValueError, TypeError) as error:
            faults: list[Any] = (
                error.errors() if isinstance(error, ValidationError) else [{"loc": ["size"], "msg": error}]
            )
            raise ConfigError(
                f"The video setting {faults[0]['loc'][0]} is wrong: {faults[0]['msg']}. Check the "
                "processor, and any " + Option("prepare.video_settings") + "."
            ) from None

    def choose(self, count: int, fps: float, wanted_fps: float | None, wanted_count: int | None) -> list[int]:
        if not (wanted_fps or wanted_count):
            if not self._own.do_sample_frames:
                return list(range(count))
            wanted_fps, wanted_count = self._own.fps, self._own.num_frames
        return self._sample(
            count, None if wanted_count or not wanted_fps else count / fps * wanted_fps, wanted_count
        )

    def _sample(self, count: int, at_rate: float | None, wanted: int | None) -> list[int]:
        own, step = self._own, self._step
        if at_rate is not None:
            wanted = int(min(max(at_rate, own.min_frames), own.max_frames, count) // step) * step or 1
        else:
            wanted = min(max(round(wanted / step), 1) * step, count) if wanted else count
        return [number * count // wanted for number in range(wanted)]

    def frame_size(self, frames: int, height: int, width: int) -> tuple[int, int]:
        if not self._own.do_resize:
            if height % self._cell or width % self._cell:
                raise MediaError(
                    f"is {width} by {height}, but without do_resize {self._cell} must divide both"
                )
            return height, width
        if max(height, width) > _MAX_RATIO * min(height, width):
            raise MediaError(f"is {width} by {height}: Qwen takes sides of at most {_MAX_RATIO} to 1")
        return self._resized(frames, height, width)

    def _resized(self, frames: int, height: int, width: int) -> tuple[int, int]:
        own, most = self._own, self._own.size.longest_edge
        if own.cap_pixels_per_frame:
            share = int(own.max_video_tokens * self._cell * self._cell * 0.9) * self._step // frames
            most = max(min(most, share), int(own.size.shortest_edge * 1.05))
        return self._fitted(1, height, width, most)

    def _fitted(self, frames: int, height: int, width: int, most: int) -> tuple[int, int]:
        """Whole cells, with the pixels of so many frames within the limits, rounded as transformers does."""
        cell, least, sides = self._cell, self._own.size.shortest_edge, (height, width)
        rows, columns = (round(side / cell) for side in sides)
        if frames * rows * columns * cell**2 > most:
            scale = math.sqrt(frames * height * width / most)
            rows, columns = (max(1, math.floor(side / scale / cell)) for side in sides)
        elif frames * rows * columns * cell**2 < least:
            scale = math.sqrt(least / (frames * height * width))
            rows, columns = (math.ceil(side * scale / cell) for side in sides)
        return rows * cell, columns * cell

    def _cells(self, size: Size) -> tuple[int, int, int]:
        frames, height, width = size
        return -(-frames // self._step), height // self._cell, width // self._cell

    def count(self, size: Size) -> int:
        return math.prod(self._cells(size))

    def process(self, video: Video) -> Arrays:
        """The pixels stay bytes, which `add_inputs` scales on the device."""
        frames, merge, patch = video.frames, self._own.merge_size, self._own.patch_size
        steps, rows, columns = self._cells(frames.shape[:3])
        if missing := -len(frames) % self._step:
            frames = np.concatenate([frames, *[frames[-1:]] * missing])
        patches = frames.reshape(steps, self._step, rows, merge, patch, columns, merge, patch, 3)
        return {
            PIXELS: patches.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3 * self._step * patch**2),
            "video_grid_thw": np.array([[steps, rows * merge, columns * merge]]),
        }

    def grid(self, video: Video, places: np.ndarray) -> tuple[int, ...]:
        """Its rows and columns, the bits of a step's seconds, and where each step's placeholders begin."""
        _, rows, columns = self._cells(video.frames.shape[:3])
        steps = (places - places[0]).reshape(-1, rows * columns)
        blocks = steps if self.replaces_wrappers else steps.reshape(1, -1)
        if (blocks[:, -1] - blocks[:, 0] >= blocks.shape[1]).any():
            raise MediaError("has other tokens among its placeholders")
        return rows, columns, int(np.float32(self._step / video.fps).view(np.int32)), *steps[:, 0].tolist()

    def add_inputs(self, inputs: dict[str, Any], spans: PlacedSpans) -> None:
        inputs |= spans.tensors
        if spans.tensors:
            own = self._own
            white = 1 / own.rescale_factor if own.do_rescale else 1
            steps = (own.image_mean, own.image_std) if own.do_normalize else (0, 1)
            mean, deviation = (
                spans.upload((np.full(3, step, np.float32) * white).repeat(self._step * own.patch_size**2))
                for step in steps
            )
            inputs[PIXELS] = inputs[PIXELS].float().sub_(mean).div_(deviation)
        types = (spans.input_ids == self.info.placeholder_id).long() * _VIDEO_TYPE
        inputs["mm_token_type_ids"] = inputs.get("mm_token_type_ids", 0) + types
        inputs["position_ids"] = inputs.get("position_ids", spans.positions) + spans.upload(
            self._shifts(spans)
        )

    def _shifts(self, spans: PlacedSpans) -> np.ndarray:
        """What makes plain positions four planes: those themselves, then time, height and width.

        A block of placeholders counts from its first position in each plane, and text goes on after the
        greatest. Three steps of 1 x 2 at position 1 turn [0, 1, 2, 3, 4, 5, 6, 7] into
        [0, 1, 1, 2, 2, 3, 3, 4] in time, [0, 1, 1, 1, 1, 1, 1, 4] in height and [0, 1, 2, 1, 2, 1, 2, 4].
        """
        slots = spans.input_ids.numel()
        shifts, jumps = np.zeros((4, slots), np.int64), np.zeros(slots + 1, np.int64)
        of_spans = spans.firsts, spans.placeholders, spans.grids, spans.sequence_ends
        for first, count, grid, end in zip(*(each.tolist() for each in of_spans), strict=True):
            rows, columns, seconds, *starts = grid
            starts = starts[: count // (rows * columns)]
            if self.replaces_wrappers:
                times = np.zeros(1, np.int64)
            else:
                times, starts = self._times(len(starts), np.int32(seconds).view(np.float32), spans), [0]
            block = np.reshape(np.meshgrid(times, range(rows), range(columns), indexing="ij"), (3, -1))
            size = block.shape[1]
            for start in np.add(starts, first).tolist():
                shifts[1:, start : start + size] = block - np.arange(size)
                jumps[start + size] += block.max() + 1 - size
                jumps[end] -= block.max() + 1 - size
        shifts[1:] += jumps[:-1].cumsum()
        return shifts.reshape(4, *spans.input_ids.shape)

    def _times(self, steps: int, seconds: np.float32, spans: PlacedSpans) -> np.ndarray:
        """The positions of a clip's steps in time."""
        return np.arange(steps)

    def small_sizes(self) -> list[Size]:
        steps = 1 if self.replaces_wrappers else 3
        return [
            (self._step, 2 * self._cell, 2 * self._cell),
            (steps * self._step, 3 * self._cell, 2 * self._cell),
        ]


class Qwen25Family(Qwen2Family):
    """Positions in time follow the clock, at a rate that only the model's config has."""

    name = "qwen2_5_vl"
    processors = ("Qwen2_5_VLProcessor",)
    needs_times = True
    model_settings = (_POSITIONS_A_SECOND,)

    def process(self, video: Video) -> Arrays:
        return super().process(video) | {"second_per_grid_ts": np.array([self._step / video.fps], np.float32)}

    def _times(self, steps: int, seconds: np.float32, spans: PlacedSpans) -> np.ndarray:
        if _POSITIONS_A_SECOND not in spans.model_settings:
            raise ConfigError(
                f"Qwen2.5-VL gives a video's tokens positions by its {_POSITIONS_A_SECOND}, which the data "
                "does not hold. Pass model= to the loader."
            )
        interval = np.float32(spans.model_settings[_POSITIONS_A_SECOND]) * seconds
        return (np.arange(steps, dtype=np.float32) * interval).astype(np.int64)


class Qwen3Family(Qwen2Family):
    """Each step is a block of its own, behind its time in words. The limits on pixels hold for the clip."""

    name = "qwen3_vl"
    processors = ("Qwen3VLProcessor",)
    video_processor = "Qwen3VLVideoProcessor"
    replaces_wrappers = needs_times = True
    _settings = _Qwen3Settings
    _areas: ClassVar[Mapping[str, str]] = {}

    def _sample(self, count: int, at_rate: float | None, wanted: int | None) -> list[int]:
        own = self._own
        if at_rate is not None:
            wanted = min(max(int(at_rate), own.min_frames), own.max_frames, count)
        wanted = wanted or min(max(count, own.min_frames), own.max_frames)
        return np.linspace(0, count - 1, min(wanted, MAX_FRAMES + 1)).round().astype(int).tolist()

    def _resized(self, frames: int, height: int, width: int) -> tuple[int, int]:
        own, cell, most = self._own, self._cell, self._own.size.longest_edge
        if own.cap_pixels_per_frame:
            each = min(own.max_video_tokens * cell * cell, most // frames)
            most = max(each, int(own.size.shortest_edge * 1.05)) * frames
        if min(height, width) < cell:
            scale = max(cell / height, cell / width)
            height, width = int(height * scale), int(width * scale)
        return self._fitted(frames + -frames % self._step, height, width, most)

    def expand(self, size: Size, times: Sequence[float]) -> str:
        _, rows, columns = self._cells(size)
        block = (self.info.marker * (rows * columns)).join(self.wrappers)
        steps = (times[first : first + self._step] for first in range(0, len(times), self._step))
        return "".join(f"<{(step[0] + step[-1]) / 2:.1f} seconds>{block}" for step in steps)
