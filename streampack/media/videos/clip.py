"""A video's payload: the facts that were fixed at writing, and the packets that its chosen frames need.

It is a line of JSON, and then each packet behind its length. There is no container, so a loader neither
demuxes nor seeks, and FFmpeg gets nothing that could name another file.
"""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from streampack.base.watchdog import note_progress
from streampack.errors import require
from streampack.media.kind import Header, MediaError
from streampack.media.pictures.opening import decode_picture

MAX_FRAME_PIXELS = 8192 * 4320
MAX_FRAMES = 4096  # that are chosen
MAX_CLIP_PIXELS = 1 << 28  # of those, as the model gets them
PICTURES = "pictures"  # in place of a codec: each packet is a picture's file
# FFmpeg's other decoders are never tried.
CODECS = (
    *("h264", "hevc", "vp8", "vp9", "av1", "libdav1d", "mpeg4", "mpeg2video", "mpeg1video"),
    *("mjpeg", "prores", "ffv1", "gif", "h263", "flv", "msmpeg4", "theora"),
)
LENGTH_BYTES = 4
_MAX_THREADS, _PIXELS_FOR_A_THREAD = 4, 1 << 16

_Small = Annotated[int, Field(ge=0, lt=1 << 31)]


class Video(NamedTuple):
    """A decoded clip, as a transform and a family get it."""

    frames: np.ndarray  # uint8 RGB, by frame, row and column, at the size that the model takes
    fps: float  # of these frames


class Stream(BaseModel):
    """What a decoder needs besides the packets, and how its frames are shown."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    codec: str
    extradata: bytes = b""
    tag: str = ""
    height: _Small
    width: _Small
    colorspace: _Small = 2  # FFmpeg's numbers, of which these are "unspecified"
    color_range: _Small = 0
    turn: tuple[bool, bool, bool] = False, False, False  # swap the axes, then reverse the rows and columns

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.turn[0] else (self.height, self.width)


class Clip(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    stream: Stream
    runs: tuple[PositiveInt, ...]  # the numbers of packets that a decoder takes from one keyframe on
    frames: tuple[NonNegativeInt, ...] = Field(min_length=1, max_length=MAX_FRAMES)  # their packets
    times: tuple[float, ...]  # of the frames, in seconds
    fps: float = Field(gt=0)
    height: PositiveInt  # as the model gets them
    width: PositiveInt
    resample: int = Field(ge=0, le=5)  # Pillow's filter

    @property
    def header(self) -> Header:
        return Header("clip", (len(self.frames), self.height, self.width), self.times)

    def encode(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"


def with_length(packet: bytes) -> bytes:
    return len(packet).to_bytes(LENGTH_BYTES, "little") + packet


def read_clip(payload: bytes) -> tuple[Clip, list[memoryview]]:
    damaged = MediaError("is damaged, or is no clip as Streampack stores one")
    start, view, packets = payload.find(b"\n") + 1, memoryview(payload), []
    try:
        clip = Clip.model_validate_json(payload[:start])
    except ValidationError:
        raise damaged from None
    while start < len(view):
        end = start + LENGTH_BYTES + int.from_bytes(view[start : start + LENGTH_BYTES], "little")
        packets.append(view[start + LENGTH_BYTES : end])
        start = end
    is_whole = start == len(view) and max(clip.frames) < sum(clip.runs) == len(packets) and all(packets)
    is_small = len(clip.frames) * clip.height * clip.width <= MAX_CLIP_PIXELS
    if not (is_whole and is_small and clip.stream.codec in (*CODECS, PICTURES)):
        raise damaged
    return clip, packets


@contextlib.contextmanager
def ffmpeg() -> Iterator[Any]:
    """Yields PyAV, whose errors become a MediaError."""
    av = require("av", "video")
    try:
        yield av
    except av.FFmpegError as error:
        raise MediaError(f"is damaged ({error.strerror})") from None


def decoded_frames(
    stream: Stream,
    packets: Sequence[Any],
    runs: Iterable[range],
    wanted: Collection[int] | None = None,
    *,
    is_strict: bool = False,
) -> Iterator[tuple[int, Any]]:
    """Yields the wanted packets' numbers with their frames, in the order in which those are shown.

    A strict decoder refuses a frame whose damage it has concealed. It has one thread, since more hide that.
    """
    with ffmpeg() as av:
        decoder = av.CodecContext.create(stream.codec, "r")
        decoder.extradata, decoder.height, decoder.width = stream.extradata, stream.height, stream.width
        decoder.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}
        if len(stream.tag.encode()) == 4:
            decoder.codec_tag = stream.tag
        useful = min(_MAX_THREADS, os.cpu_count() or 1, stream.height * stream.width // _PIXELS_FOR_A_THREAD)
        decoder.thread_type, decoder.thread_count = "AUTO", 1 if is_strict else max(useful, 1)
        for run in runs:
            for number in (*run, None):
                packet = None
                if number is not None:
                    packet = av.Packet(len(packets[number]))  # which has the padding that decoders read
                    packet.update(packets[number])
                    packet.pts = number
                    if stream.codec == "h264":  # in others, such frames may serve a higher layer
                        decoder.skip_frame = "DEFAULT" if wanted is None or number in wanted else "NONREF"
                note_progress()
                for frame in decoder.decode(packet):
                    if is_strict and frame.is_corrupt:
                        raise MediaError("is damaged (a frame has errors)")
                    if frame.pts is not None and (wanted is None or frame.pts in wanted):
                        yield frame.pts, frame
            decoder.flush_buffers()


def decode_clip(clip: Clip, packets: Sequence[memoryview]) -> Video:
    """Each frame is resized as it is decoded, so that a long clip is never in memory at its full size."""
    slots: dict[int, list[int]] = {}
    for slot, number in enumerate(clip.frames):
        slots.setdefault(number, []).append(slot)
    frames = np.empty((len(clip.frames), clip.height, clip.width, 3), np.uint8)
    for number, image in _images(clip, packets, set(slots)):
        frames[slots.pop(number, [])] = image.resize((clip.width, clip.height), clip.resample)
        note_progress()
    if slots:
        raise MediaError("lacks some of the frames that were chosen when it was written")
    return Video(frames, clip.fps)


def _images(clip: Clip, packets: Sequence[memoryview], wanted: set[int]) -> Iterator[tuple[int, Any]]:
    stream, pil = clip.stream, require("PIL.Image", "video")
    if stream.codec == PICTURES:
        yield from ((number, decode_picture(bytes(packets[number]))) for number in wanted)
        return
    ends = np.cumsum(clip.runs).tolist()
    runs = [range(end - count, end) for count, end in zip(clip.runs, ends, strict=True)]
    turns = pil.Transpose.TRANSPOSE, pil.Transpose.FLIP_TOP_BOTTOM, pil.Transpose.FLIP_LEFT_RIGHT
    with ffmpeg() as av:
        converter = av.video.reformatter.VideoReformatter()
        for number, frame in decoded_frames(stream, packets, runs, wanted):
            frame.colorspace, frame.color_range = stream.colorspace, stream.color_range
            image = pil.fromarray(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
            for turn, is_needed in zip(turns, stream.turn, strict=True):
                image = image.transpose(turn) if is_needed else image
            yield number, image
