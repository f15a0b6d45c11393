"""Video as a kind of media."""

import base64
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, MissingExtraError, Option, require
from streampack.media.clips import ClipKind
from streampack.media.kind import Header, MediaError, Size, Source, Stored
from streampack.media.pictures.kind import PICTURE_KIND
from streampack.media.pictures.opening import save_picture
from streampack.media.processor import ProcessorInfo, ProcessorParts
from streampack.media.videos.clip import Video, decode_clip, read_clip
from streampack.media.videos.family import VideoFamily
from streampack.media.videos.processing import VideoExpander, VideoProcessor
from streampack.media.videos.qwen import Qwen2Family, Qwen3Family, Qwen25Family
from streampack.media.videos.storing import store_video

VideoFamily.registry.built_in = {family.name: family for family in (Qwen2Family, Qwen25Family, Qwen3Family)}

# How files of MP4, WebM and AVI begin. Sound and pictures have other brands of the first.
_START = re.compile(rb"....ftyp(iso|mp4|qt  |M4V|avc1|3gp|dash)|\x1a\x45\xdf\xa3|RIFF....AVI ", re.DOTALL)
_PREVIEW_FRAMES, _PREVIEW_SIDE = 8, 160


class VideoKind(ClipKind[VideoFamily]):
    """A video's size is that of its chosen frames, upright and resized for the model."""

    noun = "video"
    plural = "videos"
    decoded_form = "Video tuples with uint8 frames"
    size_names = ("frames", "height", "width")
    size_words = ("frames long", "high", "wide")
    record_name = "video"
    extensions = ("mp4", "webm", "mov", "mkv", "avi", "m4v")
    mark = "\U0001fffe"
    model_class = "AutoModelForImageTextToText"
    placeholder_setting = "video_token_id"
    registry, processor_class = VideoFamily.registry, VideoProcessor
    member_kind = PICTURE_KIND
    option_keys: ClassVar[Mapping[str, str]] = {
        **{key.format(side): side for side in ("start", "end") for key in ("{}", "video_{}", "{}_time")},
        "fps": "fps",
        "sample_fps": "frames_fps",
        "nframes": "num_frames",
        "num_frames": "num_frames",
    }
    option_columns: ClassVar[Mapping[str, str]] = {
        "video_start": "start",
        "video_end": "end",
        "fps": "frames_fps",
    }

    def recognises(self, value: Any) -> bool:
        return bool(_START.match(value)) if isinstance(value, bytes) else _is_frames(value)

    def as_payload(self, value: Any, notes: set[str]) -> Any:
        if not _is_frames(value):
            return value
        notes.add("an array of frames was stored as PNG files; a video's file would take less room")
        return [save_picture(require("PIL.Image", "video").fromarray(frame)) for frame in value]

    def store(self, source: Source, info: ProcessorInfo, notes: set[str]) -> list[Stored]:
        return [store_video(source, self._processor(info).family, notes)]

    def measure(self, payload: bytes) -> Header:
        clip, packets = read_clip(payload)
        decode_clip(clip, packets)
        return clip.header

    def expander(self, parts: ProcessorParts, config: PrepareConfig) -> VideoExpander | None:
        family = VideoFamily.registry.for_processor(parts.kind)
        # A tokenizer may have been made for pictures alone.
        if (
            family
            and (parts.settings.get("video_token") or family.marker) in parts.tokenizer.get_added_vocab()
        ):
            return VideoExpander(self, family, parts, config)
        if config.video_settings:
            raise ConfigError(
                f"No family of models for video is known for {parts.kind}. Remove "
                + Option("prepare.video_settings")
                + ", or see streampack.register_family."
            )
        return None

    def adopt_settings(self, processor: Any, info: ProcessorInfo) -> None:
        if (own := getattr(processor, "video_processor", None)) is not None:
            processor.video_processor = type(own)(**json.loads(json.dumps(info.others[self.plural].settings)))

    def save_settings(self, folder: str, info: ProcessorInfo) -> None:
        family = self._processor(info).family
        settings = json.dumps({"video_processor_type": family.video_processor} | family.settings, indent=2)
        Path(folder, "video_preprocessor_config.json").write_text(settings + "\n")

    def describe(self, size: Size) -> str:
        frames, height, width = size
        return f"{frames} frames of {width} x {height}"

    def preview(self, payload: bytes) -> str:
        """Some of its frames in a row."""
        try:
            clip, packets = read_clip(payload)
            scale = min(_PREVIEW_SIDE / max(clip.height, clip.width), 1)
            small = {side: max(round(getattr(clip, side) * scale), 1) for side in ("height", "width")}
            frames = clip.frames[:: -(-len(clip.frames) // _PREVIEW_FRAMES)]
            video = decode_clip(clip.model_copy(update={"frames": frames, **small}), packets)
        except MediaError:
            return "<i>This video cannot be decoded.</i>"
        except MissingExtraError:
            return "<i>To show videos, install the video extra.</i>"
        require("PIL.Image", "video").fromarray(np.hstack(list(video.frames))).save(
            saved := io.BytesIO(), "JPEG"
        )
        return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(saved.getvalue()).decode()}">'

    def decode(self, payload: bytes, size: Size) -> Video:
        clip, packets = read_clip(payload)
        if clip.header.size != size:
            raise MediaError(
                f"has {self.describe(clip.header.size)}, but was written as {self.describe(size)}"
            )
        return decode_clip(clip, packets)

    def is_decoded(self, value: Any) -> bool:
        return isinstance(value, Video) and _is_frames(value.frames) and value.fps > 0

    def sets_positions(self, argument: str) -> bool:
        return argument == "video_grid_thw"


VIDEO_KIND = VideoKind()


def _is_frames(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[3:] == (3,)
