"""From a video as a record gives it to its payload: choosing its frames, and keeping what they need.

Nothing is lost but the sound, and the loaded pixels are within two levels of the processor's. `fps` or
`nframes` beside one path holds for that video alone. A range's times count from its start.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from xxhash import xxh3_128_hexdigest

from streampack.base.watchdog import note_progress
from streampack.media.clips import LATE_SECONDS, ClipOptions
from streampack.media.kind import MediaError, SharedFile, SharedRange, Source, Stored
from streampack.media.pictures.opening import decode_picture
from streampack.media.videos.clip import (
    MAX_CLIP_PIXELS,
    MAX_FRAMES,
    PICTURES,
    Clip,
    Stream,
    decoded_frames,
    ffmpeg,
    with_length,
)
from streampack.media.videos.family import VideoFamily
from streampack.media.videos.track import Track, read_track

MAX_STORED_BYTES = (1 << 30) - (1 << 20)
# A video up to both of these lies in its sample. Any other may serve many, and so is stored apart.
_OWN_BYTES, _OWN_SECONDS = 256 << 10, 15
_SHARED_FILE_BYTES = 4 << 20  # so that a range of a long video does not store all of it
# Frames are stored on their own if each would need so many packets. The more that saves, the larger they may
# be: as large as their file, times the packets for each over the second number, but at most times the third.
_SPARSE_PACKETS, _PACKETS_FOR_A_SIZE, _MAX_GROWTH = 8, 16, 4
_FEWER = "Choose fewer frames with the video setting fps or num_frames, or smaller ones with size"


class _Options(ClipOptions):
    fps: PositiveFloat | None = None  # at which to take frames; or that of a list of them
    num_frames: PositiveInt | None = None
    frames_fps: PositiveFloat | None = None  # only the latter


@dataclasses.dataclass(frozen=True)
class _File:
    """Two are equal if they have the same content, so that chats about one video read it once."""

    identity: Any
    source: Source = dataclasses.field(compare=False)

    @classmethod
    def of(cls, source: Source) -> "_File":
        if source.path is None:
            return cls(xxh3_128_hexdigest(source.data), source)
        status = os.stat(source.path)
        return cls(
            (source.path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns), source
        )


def store_video(source: Source, family: VideoFamily, notes: set[str]) -> Stored:
    options = _Options.read(source.options)
    if source.members:
        return _store_frames(source.members, options, family)
    try:
        stored, is_every_frame = _store_file(_File.of(source), options, family)
    except OSError as error:
        raise MediaError(f"cannot be read ({error.strerror})") from None
    if is_every_frame:
        notes.add("every frame of a video was used; the video setting fps or num_frames takes fewer")
    return stored


def _slots_in_range(count: int, fps: float, options: _Options) -> range:
    """Those of so many frames, at an even rate, whose times lie in the range."""
    seconds = count / fps
    end = seconds if options.end is None else options.end
    first, stop = (math.ceil(round(min(time, seconds) * fps, 3)) for time in (options.start, end))
    if end > seconds + LATE_SECONDS or first >= stop:
        raise MediaError(
            f"lasts {seconds:.2f} seconds, and so has no range from {options.start:g} to {end:g}"
        )
    return range(first, stop)


def _facts(
    family: VideoFamily, stream: Stream, chosen: Sequence[int], count: int, fps: float
) -> dict[str, Any]:
    """A clip's fields that do not depend on its packets. It has `chosen` of `count` frames at this rate."""
    if len(chosen) > MAX_FRAMES:
        raise MediaError(f"would have {len(chosen):,} frames, and the limit is {MAX_FRAMES:,}. {_FEWER}")
    height, width = family.frame_size(len(chosen), *stream.upright_size)
    if len(chosen) * height * width > MAX_CLIP_PIXELS:
        raise MediaError(
            f"would have {len(chosen):,} frames of {width} by {height}, more than the limit of "
            f"{MAX_CLIP_PIXELS:,} pixels. {_FEWER}"
        )
    times = [slot / fps for slot in chosen]
    return {
        "times": times,
        "fps": len(chosen) / count * fps,
        "height": height,
        "width": width,
        "resample": family.resample,
    }


def _store_frames(files: Sequence[bytes], options: _Options, family: VideoFamily) -> Stored:
    """A list of frames has been sampled already, so all of it is used."""
    fps = options.frames_fps or options.fps or family.info.reading.get("frames_fps")
    if fps is None and (family.needs_times or options.start or options.end):
        raise MediaError(
            "is a list of frames with no rate, so their times are unknown. Give the record an 'fps', or all "
            "such lists the video setting frames_fps"
        )
    if options.num_frames not in (None, len(files)):
        raise MediaError(
            f"is a list of {len(files)} frames, but asks for {options.num_frames}. List only those"
        )
    rate = float(fps or 1)  # type: ignore[arg-type]
    files, sizes = [files[slot] for slot in _slots_in_range(len(files), rate, options)], set()
    for number, file in enumerate(files[:MAX_FRAMES], 1):
        note_progress()
        try:
            sizes.add(decode_picture(file).size)
        except MediaError as error:
            raise MediaError(f"has a frame, number {number}, that {error}") from None
    if len(sizes) > 1:
        raise MediaError(f"has frames of {len(sizes)} sizes. Give them one")
    ((width, height),) = sizes
    stream = Stream(codec=PICTURES, height=height, width=width)
    facts = _facts(family, stream, range(len(files)), len(files), rate)
    clip = Clip(stream=stream, runs=(len(files),), frames=tuple(range(len(files))), **facts)
    data = b"".join(map(with_length, files))
    return _stored(clip, data, [(0, len(data))], len(data) > _OWN_BYTES)


@functools.lru_cache(1)
def _track_of(file: _File) -> Track:
    with file.source.open() as opened:
        return read_track(opened)


@functools.lru_cache(1)
def _store_file(file: _File, options: _Options, family: VideoFamily) -> tuple[Stored, bool]:
    """The payload, and whether it has every frame of a clip that is not short."""
    track = _track_of(file)
    if (result := _store_track(track, options, family)) is None:  # its timestamps or keyframes mislead
        track = dataclasses.replace(track, keyframes=track.keyframes[:1]).as_decoded()
        result = _store_track(track, options, family)
    if result is None:
        raise MediaError("is damaged (some of its frames cannot be decoded)")
    return result


def _store_track(track: Track, options: _Options, family: VideoFamily) -> tuple[Stored, bool] | None:
    """None unless decoding gives the chosen frames in their order. Times count from the range's start."""
    slots = _slots_in_range(len(track.shown), fps := track.fps, options)
    chosen = family.choose(len(slots), fps, options.fps, options.num_frames)
    facts = _facts(family, track.stream, chosen, len(slots), fps)
    numbers = track.at_even_rate(np.add(chosen, slots.start))
    wanted, runs = list(dict.fromkeys(numbers)), track.runs_for(numbers)
    # Frames of a range are never stored on their own, since ranges that overlap would each have copies.
    packets_each = sum(map(len, runs)) / len(wanted)
    is_sparse = len(slots) == len(track.shown) and packets_each >= _SPARSE_PACKETS
    growth = min(max(packets_each / _PACKETS_FOR_A_SIZE, 1), _MAX_GROWTH) if is_sparse else 0
    lossless = _Lossless(track.stream, growth * len(track.data) / len(wanted))
    decoded = []
    for number, frame in decoded_frames(track.stream, track, runs, set(wanted), is_strict=True):  # type: ignore[arg-type]
        decoded.append(number)
        lossless.add(frame)
    if decoded != wanted:
        return None
    data: bytes | bytearray
    if len(lossless.packets) == len(wanted):
        stream, data, order = lossless.stream, b"".join(lossless.packets), np.array(wanted)
        counts, extents = [len(wanted)], [(0, len(data))]
    else:
        stream, data, order = track.stream, track.data, np.concatenate(runs)
        counts = list(map(len, runs))
        extents = [(int(track.offsets[run.start]), int(track.offsets[run.stop])) for run in runs]
    places = {number: place for place, number in enumerate(order.tolist())}
    clip = Clip(stream=stream, runs=tuple(counts), frames=tuple(places[each] for each in numbers), **facts)
    is_shared = len(track.data) > _OWN_BYTES or track.seconds > _OWN_SECONDS
    return _stored(clip, data, extents, is_shared), len(chosen) == len(slots) > 64


class _Lossless:
    """Encodes frames one by one without loss, so that a loader need not decode the packets between them.

    It gives up, and has no packets, once the frames are larger on average than `bytes_each`.
    """

    def __init__(self, stream: Stream, bytes_each: float) -> None:
        self.stream, self._bytes_each, self._size = stream, bytes_each, 0
        self.packets: list[bytes] = []
        self._encoder: Any = None

    def add(self, frame: Any) -> None:
        if self._bytes_each and (packet := self._encode(frame)):
            self.packets.append(with_length(packet))
            self._size += len(packet)
            if self._size <= self._bytes_each * len(self.packets):
                return
        self.packets, self._bytes_each = [], 0

    def _encode(self, frame: Any) -> bytes | None:
        form = frame.format.name, frame.height, frame.width
        with ffmpeg() as av:
            if (encoder := self._encoder) is None:
                encoder = self._encoder = av.CodecContext.create("ffv1", "w")
                if form[0] not in (each.name for each in encoder.codec.video_formats):
                    return None
                encoder.pix_fmt, encoder.height, encoder.width = form
                encoder.time_base, encoder.gop_size, encoder.thread_count = Fraction(1), 1, 1
                encoder.open()
                changes = {"codec": "ffv1", "tag": "", "extradata": encoder.extradata or b""}
                self.stream = self.stream.model_copy(update=changes)
            if form != (encoder.pix_fmt, self.stream.height, self.stream.width):
                return None
            frame.pts, frame.time_base = len(self.packets), encoder.time_base
            return b"".join(map(bytes, encoder.encode(frame)))


def _stored(clip: Clip, data: Any, extents: Sequence[tuple[int, int]], is_shared: bool) -> Stored:
    """The clip, whose packets are these ranges of the data."""
    if sum(end - start for start, end in extents) > MAX_STORED_BYTES:
        raise MediaError(f"needs over 1 GiB for its frames. {_FEWER}")
    if not is_shared:
        return Stored(b"".join([clip.encode(), *(data[start:end] for start, end in extents)]), clip.header)
    size, files, ranges = _SHARED_FILE_BYTES, dict[int, SharedFile](), []
    for start, end in extents:
        for first in range(start - start % size, end, size):
            if first not in files:
                content: Any = memoryview(data)[first : first + size]
                files[first] = SharedFile(xxh3_128_hexdigest(content), content)
            ranges.append(SharedRange(files[first], max(start - first, 0), min(end - first, size)))
    return Stored(clip.encode(), clip.header, ranges)
