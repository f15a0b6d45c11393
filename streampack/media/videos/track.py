"""The one place that opens a video's file. Its frames and their times come from packets, and not headers.

Rotation and edit lists are honoured. At a variable frame rate, each time gets the frame that is then on show.
Playlists are never read.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.base.watchdog import note_progress
from streampack.media.clips import Nameless
from streampack.media.kind import MediaError
from streampack.media.videos.clip import (
    CODECS,
    LENGTH_BYTES,
    MAX_FRAME_PIXELS,
    Stream,
    decoded_frames,
    ffmpeg,
    with_length,
)

MAX_SECONDS = 6 * 3600
MAX_PACKETS = 2_000_000
_CONTAINERS = "MP4, MOV, WebM, MKV, AVI, MPEG, FLV, Ogg and GIF"
# Playlists and lists of files are formats too, and they name other files and URLs.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,gif",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(CODECS),
    "max_pixels": str(2 * MAX_FRAME_PIXELS),
}
_MISSING_SECONDS = 0.25  # by which a whole file may end before its header says
# Their packets hold one frame each, and in a container with timestamps those tell the order.
_REGULAR_CODECS = ("h264", "hevc", "vp9", "av1", "libdav1d", "mpeg4", "mjpeg", "prores", "ffv1")


@dataclasses.dataclass(frozen=True)
class Track:
    """A file's video stream. It is the sequence of its packets, in the order of decoding."""

    stream: Stream
    data: bytearray  # each packet behind its length
    offsets: np.ndarray  # which cut that apart
    keyframes: np.ndarray  # the numbers of the packets at which decoding can begin
    stamps: np.ndarray  # each packet's time, in seconds
    shown: np.ndarray  # the packets that give frames, in the order in which those are shown
    end: float  # of the last frame
    stated_fps: float

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, number: int) -> memoryview:
        return memoryview(self.data)[self.offsets[number] + LENGTH_BYTES : self.offsets[number + 1]]

    @property
    def times(self) -> np.ndarray:
        """When each frame is shown. In a container that times only the decoding, those times serve."""
        return np.sort(self.stamps[self.shown])

    @property
    def seconds(self) -> float:
        return self.end - float(self.times[0])

    @property
    def fps(self) -> float:
        """The mean rate. That of the header is exact where timestamps are rounded, but it may be false."""
        count, seconds = len(self.shown), self.seconds
        return self.stated_fps if abs(self.stated_fps * seconds - count) < 1.5 else count / seconds

    def at_even_rate(self, slots: Sequence[int] | np.ndarray) -> list[int]:
        """The packets of the frames that are on show at these multiples of 1 / `fps`."""
        times = self.times
        middles = times[0] + (np.asarray(slots) + 0.5) / self.fps
        return self.shown[np.searchsorted(times, middles) - 1].tolist()

    def runs_for(self, wanted: Sequence[int]) -> list[range]:
        """The packets to decode for these. A frame may refer back past a keyframe that is shown later."""
        places = np.full(len(self), -1)
        places[self.shown] = np.arange(len(self.shown))
        runs: list[range] = []
        for number in sorted(set(wanted)):
            key = max(int(np.searchsorted(self.keyframes, number, "right")) - 1, 0)
            first = int(self.keyframes[max(key - int(places[self.keyframes[key]] > places[number]), 0)])
            while runs and first <= runs[-1].stop:
                first = min(first, runs.pop().start)
            runs.append(range(first, number + 1))
        return runs

    def as_decoded(self) -> "Track":
        """A copy with the frames that a decoder gives for the whole stream, in its order."""
        frames = decoded_frames(self.stream, self, [range(len(self))])  # type: ignore[arg-type]
        is_shown = np.isin(np.arange(len(self)), self.shown)
        if not (shown := list(dict.fromkeys(number for number, _ in frames if is_shown[number]))):
            raise MediaError("has no frame that can be decoded")
        return dataclasses.replace(self, shown=np.array(shown))


@contextlib.contextmanager
def _opened(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """Yields the container and its video stream."""
    with ffmpeg() as av:
        file.seek(0)
        try:
            container = av.open(Nameless(file), "r", options=_OPTIONS, metadata_errors="ignore")
        except av.FFmpegError:
            raise MediaError(f"is damaged, or in none of the formats {_CONTAINERS}") from None
        with container:
            cover = av.stream.Disposition.attached_pic
            if not (videos := [each for each in container.streams.video if not each.disposition & cover]):
                raise MediaError("has no video stream")
            video = next(
                (each for each in videos if each.disposition & av.stream.Disposition.default), videos[0]
            )
            if video.codec_context is None or video.codec_context.name not in CODECS:
                raise MediaError("has a codec that is not read. Encode it as H.264, H.265, VP9 or AV1")
            _check_size(video.codec_context)
            yield container, video


def _check_size(frame: Any) -> None:
    if frame.width * frame.height > MAX_FRAME_PIXELS:
        raise MediaError(
            f"is {frame.width:,} by {frame.height:,}, more than the limit of {MAX_FRAME_PIXELS:,} pixels. "
            "Scale it down"
        )


def _check_length(seconds: float, packets: int) -> None:
    if seconds > MAX_SECONDS or packets > MAX_PACKETS:
        raise MediaError(
            f"is over the limit of {MAX_SECONDS // 3600} hours or {MAX_PACKETS:,} frames. Split it"
        )


def _read_stream(file: BinaryIO) -> Stream:
    """Only a decoded frame has both the container's and the codec's word on its size, colours and turn."""
    with _opened(file) as (container, video):
        video.thread_count = 1
        if (frame := next(container.decode(video), None)) is None:
            raise MediaError("has no frame that can be decoded")
        _check_size(frame)
        turn = False, False, False
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()  # (x, y) goes to (ax + cy, bx + dy)
            turn = (False, d < 0, a < 0) if abs(a) >= abs(b) else (True, b < 0, c < 0)
        codec = video.codec_context
        return Stream(
            codec=codec.name,
            extradata=codec.extradata or b"",
            tag=codec.codec_tag if codec.name in ("mpeg4", "prores") else "",
            height=frame.height,
            width=frame.width,
            colorspace=frame.colorspace,
            color_range=frame.color_range,
            turn=turn,
        )


def read_track(file: BinaryIO) -> Track:
    stream, data, rows, reached = _read_stream(file), bytearray(), list[tuple[Any, ...]](), 0.0
    with _opened(file) as (container, video):
        fps = float(video.average_rate or video.guessed_rate or 0)
        is_avi = container.format.name == "avi"  # which times only the decoding, and counts frames
        stated = float(video.frames * video.time_base if is_avi else Fraction(container.duration or 0, 10**6))
        _check_length(stated, 0)
        is_regular, end = stream.codec in _REGULAR_CODECS and not is_avi, -np.inf
        for packet in container.demux():
            note_progress()
            if not packet.size:
                continue
            stamp = packet.dts if is_avi or packet.pts is None else packet.pts
            is_ours, unit = packet.stream.index == video.index, float(packet.time_base or 0)
            time = end if stamp is None else stamp * unit
            until = time + ((packet.duration or 0) * unit or (1 / fps if is_ours and fps else 0))
            reached = max(reached, until)
            if is_ours:
                if packet.is_corrupt:
                    raise MediaError("is damaged or cut short")
                _check_length(0, len(rows))
                data += with_length(bytes(packet))
                rows.append((LENGTH_BYTES + packet.size, packet.is_keyframe, packet.is_discard, time))
                is_regular &= packet.pts is not None
                end = end if packet.is_discard else max(end, until)
    if not rows or reached < stated - _MISSING_SECONDS - (2 / fps if fps else 0):
        raise MediaError(f"is cut short: it ends after {reached:.1f} of its {stated:.1f} seconds")
    sizes, is_key, is_hidden, stamps = map(np.array, zip(*rows, strict=True))
    keyframes = np.flatnonzero(is_key) if is_key.any() else np.zeros(1, np.int64)
    # An edit list hides frames, and so does a cut before which their keyframe lay.
    is_shown = ~is_hidden & (np.arange(len(rows)) >= keyframes[0]) & (stamps >= stamps[keyframes[0]])
    shown = np.flatnonzero(is_shown)[np.argsort(stamps[is_shown], kind="stable")]
    if not (len(shown) and np.isfinite(stamps[shown]).all() and end > stamps[shown[0]]):
        raise MediaError("has no frames with times")
    _check_length(end - stamps[shown[0]], 0)
    track = Track(stream, data, offsets_of(sizes), keyframes, stamps, shown, end, fps)
    return track if is_regular and np.diff(stamps[shown]).all() else track.as_decoded()
