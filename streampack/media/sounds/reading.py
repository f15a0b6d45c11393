"""The one place that opens a sound's file. Its length comes from decoding it, and not from its header.

soundfile, which transformers uses too, takes the formats whose samples it counts and seeks exactly. PyAV
takes the rest, with MP3: where such a file states no length, soundfile would stop at an estimate.

WAV has no checksum, and raw AAC and some MP3 files state no length, so not all damage shows.
"""

import contextlib
import io
import math
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from streampack.base.watchdog import note_progress
from streampack.errors import require
from streampack.media.clips import LATE_SECONDS, Nameless
from streampack.media.kind import MediaError

MIN_RATE, MAX_RATE = 1000, 384_000
MAX_CHANNELS = 64
MAX_SAMPLES = 1 << 28
_MAX_LEVEL = 16  # full scale is 1, which lossy codecs and filters overshoot
_BLOCK_VALUES = 1 << 22
_UNREADABLE = "is damaged, or in none of the formats WAV, FLAC, MP3, Ogg, AAC, MP4, WebM and AIFF"
# A FLAC file that was written to a pipe states a length of 0.
_FOR_SOUNDFILE = re.compile(
    rb"RIFF....WAVE|FORM....AIF|fLaC.{18}(?!\0{4})|OggS.{24}(\x01vorbis|OpusHead)", re.DOTALL
)
_MISSING_BYTES = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")  # in libsndfile's log
_UNKNOWN_BYTES = 0x7F000000  # a WAV file that was written to a pipe states at least so many
_OGG_HEADER, _OGG_PAGE = 27, 1 << 16
# Playlists and lists of files are formats too, and they name other files and URLs.
_FFMPEG_OPTIONS = {"format_whitelist": "mp3,aac,mov,matroska,ogg,flac", "protocol_whitelist": "none"}
_CODECS = (
    *("aac", "mp3", "mp3float", "mp2", "mp2float", "opus", "libopus", "vorbis", "flac", "alac", "ac3"),
    *("eac3", "pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_f32le"),
)
_LEAD_SECONDS = 1  # that are decoded before a range, since a packet depends on those before it
_MISSING_SECONDS = 0.25  # by which a whole file may end before its header says
_PADDING = 2048  # the most samples with which an encoder fills its last packet


class Sound(NamedTuple):
    """A decoded sound, as a transform gets it."""

    samples: np.ndarray  # float32, of one channel, with full scale at 1
    rate: int  # samples a second

    def at_rate(self, rate: int) -> "Sound":
        """As transformers resamples."""
        if rate == self.rate:
            return self
        samples = require("soxr", "audio").resample(self.samples, self.rate, rate, "HQ")
        return Sound(fitted(samples, length_at(len(self.samples), self.rate, rate)), rate)


class Wanted(NamedTuple):
    """A range of a file, and the longest that it may be, all in seconds."""

    start: float = 0
    end: float | None = None
    limit: float = math.inf

    def samples(self, rate: int, channels: int) -> range:
        """Those to decode: without an end, one more than the limit allows."""
        if not (MIN_RATE <= rate <= MAX_RATE and 0 < channels <= MAX_CHANNELS):
            raise MediaError(
                f"has {channels:,} channels at {rate:,} Hz, and the limits are {MAX_CHANNELS} channels and "
                f"{MIN_RATE:,} to {MAX_RATE:,} Hz"
            )
        first = round(self.start * rate)
        beyond = first + self._most(rate) + 1
        return range(first, beyond if self.end is None else min(round(self.end * rate), beyond))

    def _most(self, rate: int) -> int:
        return int(min(self.limit * rate, MAX_SAMPLES))

    def sound(self, blocks: list[np.ndarray], rate: int) -> Sound:
        """The sound that the decoded blocks make, if they are what was wanted."""
        count = sum(map(len, blocks))
        if count > (most := self._most(rate)):
            raise MediaError(
                f"lasts over {most / rate:g} seconds, which is the most that the model takes. Split it, or "
                "choose a part with audio_start and audio_end"
            )
        if not count and not self.start and self.end is None:
            raise MediaError("has no samples")
        if not count or (self.end or 0) > self.start + count / rate + LATE_SECONDS:
            end = "its end" if self.end is None else f"{self.end:g}"
            raise MediaError(f"has no range from {self.start:g} to {end}, in seconds")
        samples = np.concatenate(blocks)
        if not (peak := np.abs(samples).max()) <= _MAX_LEVEL:
            raise MediaError(f"has a sample of {peak:g}. Scale them to lie between -1 and 1")
        return Sound(samples, rate)


def length_at(count: int, rate: int, new_rate: int) -> int:
    return -(-count * new_rate // rate)


def fitted(samples: np.ndarray, count: int) -> np.ndarray:
    return np.pad(samples[:count], (0, max(count - len(samples), 0)))


def read_sound(file: BinaryIO, wanted: Wanted) -> tuple[Sound, str]:
    """The range, with its channels averaged; and the usual extension of such a file."""
    start = file.read(64)
    if not _FOR_SOUNDFILE.match(start):
        return _read_with_ffmpeg(file, wanted)
    if start.startswith(b"OggS"):
        _check_last_page(file, serial=start[14:18])
    return _read_with_soundfile(file, wanted)


def _check_last_page(file: BinaryIO, serial: bytes) -> None:
    """An Ogg file states no length, so libsndfile reads up to a cut, or to the end of the first stream."""
    file.seek(max(file.seek(0, io.SEEK_END) - _OGG_PAGE, 0))
    page = b"".join(file.read().rpartition(b"OggS\0")[1:])
    body = _OGG_HEADER + sum(page[_OGG_HEADER - 1 : _OGG_HEADER])
    if len(page) < body + sum(page[_OGG_HEADER:body]):
        raise MediaError("is cut short")
    if page[14:18] != serial:
        raise MediaError("is damaged, or is several Ogg streams in one file. Encode it again")


def _read_with_soundfile(file: BinaryIO, wanted: Wanted) -> tuple[Sound, str]:
    soundfile, blocks = require("soundfile", "audio"), []
    file.seek(0)
    try:
        with soundfile.SoundFile(Nameless(file), "r") as opened:
            for stated, actual in _MISSING_BYTES.findall(opened.extra_info):
                if int(actual) + 1 < int(stated) < _UNKNOWN_BYTES:
                    raise MediaError(f"is cut short: it has {int(actual):,} of its {int(stated):,} bytes")
            samples = wanted.samples(opened.samplerate, opened.channels)
            stop, step = min(samples.stop, opened.frames), _BLOCK_VALUES // opened.channels
            if 0 < samples.start < stop:
                opened.seek(samples.start)
            for first in range(samples.start, stop, step):
                note_progress()
                count = min(step, stop - first)
                blocks.append(opened.read(count, "float32", always_2d=True).mean(1))
                if len(blocks[-1]) < count:
                    raise MediaError("is damaged or cut short")
            return wanted.sound(blocks, opened.samplerate), opened.format.lower().removesuffix("ex")
    except soundfile.LibsndfileError as error:
        raise MediaError(f"is damaged or cut short ({error.error_string.rstrip('.')})") from None


@contextlib.contextmanager
def _opened(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """Yields the container and its sound track."""
    av = require("av", "audio")
    options = _FFMPEG_OPTIONS | {"codec_whitelist": ",".join(_CODECS)}
    file.seek(0)
    try:
        container = av.open(Nameless(file), "r", options=options, metadata_errors="ignore")
    except av.FFmpegError:
        raise MediaError(_UNREADABLE) from None
    with container:
        if not (tracks := container.streams.audio):
            raise MediaError("has no sound track")
        track = next((each for each in tracks if each.disposition & av.stream.Disposition.default), tracks[0])
        if track.codec_context is None or track.codec_context.name not in _CODECS:
            raise MediaError("has a codec that is not read. Encode it as FLAC, MP3, AAC or Opus")
        track.thread_count = 1
        try:
            yield container, track
        except av.FFmpegError as error:
            raise MediaError(f"is damaged ({error.strerror})") from None


def _frames(container: Any, track: Any) -> Iterator[Any]:
    """The track's frames from the container's place on. At their end, it checks that the file is whole."""
    name, reached = container.format.name, 0.0
    # AAC has no header, and MP3 only if it also has a delay. FFmpeg then estimates their length.
    is_estimate = name == "aac" or (name == "mp3" and not track.start_time)
    stated = 0 if is_estimate else (container.duration or 0) / 10**6
    for packet in container.demux():
        note_progress()
        if packet.pts is not None:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == track.index:
            if packet.is_corrupt and name != "mp3":  # whose last packet always counts as that
                raise MediaError("is damaged or cut short")
            yield from packet.decode()
    if 0 < reached < stated - _MISSING_SECONDS:
        raise MediaError(f"is cut short: it ends after {reached:.1f} of its {stated:.1f} seconds")


def _read_with_ffmpeg(file: BinaryIO, wanted: Wanted) -> tuple[Sound, str]:
    with _opened(file) as (container, track):
        if (first := next(_frames(container, track), None)) is None:
            raise MediaError("has no samples")
        rate, channels, origin = first.sample_rate, first.layout.nb_channels, first.time or 0
    samples, blocks, place = wanted.samples(rate, channels), list[np.ndarray](), None
    converter = require("av", "audio").AudioResampler("flt")
    with _opened(file) as (container, track):
        if wanted.start > 2 * _LEAD_SECONDS:
            container.seek(int((origin + wanted.start - _LEAD_SECONDS) / track.time_base), stream=track)
        for frame in _frames(container, track):
            if (frame.sample_rate, frame.layout.name) != (rate, first.layout.name):
                raise MediaError("changes its rate or its channels on the way. Encode it again")
            stamp = (place or 0) if frame.time is None else round((frame.time - origin) * rate)
            place = stamp if place is None else place
            if stamp - place > _MISSING_SECONDS * rate or (not blocks and place > samples.start):
                raise MediaError(f"is damaged: it has a gap before second {stamp / rate:.1f}")
            for packed in converter.resample(frame):
                block = packed.to_ndarray().reshape(-1, channels).mean(1)
                blocks.append(block[max(samples.start - place, 0) :])
                place += len(block)
            if place > samples.stop + _PADDING:
                break
        name, stop = container.format.name.partition(",")[0], samples.stop
        if name == "mov" and track.duration and place:  # only the header knows where the padding begins
            stated = round(track.duration * track.time_base * rate)
            stop = min(stop, stated) if place - _PADDING <= stated else stop
    blocks = blocks and [np.concatenate(blocks)[: max(stop - samples.start, 0)]]
    return wanted.sound(blocks, rate), {"mov": "m4a", "matroska": "mka"}.get(name, name)
