"""From a sound as a record gives it to its payload, which is an ordinary file."""

import io
import struct
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveFloat

from streampack.errors import require
from streampack.media.clips import ClipOptions
from streampack.media.kind import Header, MediaError, Source, Stored
from streampack.media.sounds.family import SoundFamily
from streampack.media.sounds.reading import MAX_CHANNELS, MAX_RATE, MIN_RATE, Sound, Wanted, read_sound

_ARRAY = b"\x93SAMPLES"  # begins a record's array on its way here, as float32 of one channel
_Seconds = Annotated[float, Field(ge=0, le=10**7)]


class _Options(ClipOptions):
    start: _Seconds = 0
    end: _Seconds | None = None
    duration: Annotated[PositiveFloat, Field(le=10**7)] | None = None
    sampling_rate: Annotated[int, Field(ge=MIN_RATE, le=MAX_RATE)] | None = None


def pack_array(value: Any) -> bytes:
    """An array or a list of samples. Of two axes, the shorter has the channels."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.empty(0)
    if array.dtype.kind not in "fi" or array.ndim not in (1, 2) or not array.size:
        raise MediaError("is no array of samples. Give numbers between -1 and 1, on one axis or two")
    scale = 2 ** (8 * array.itemsize - 1) if array.dtype in (np.int16, np.int32) else 1
    samples = array.astype("<f4") / scale
    if samples.ndim == 2:
        if min(samples.shape) > MAX_CHANNELS:
            raise MediaError(f"is an array of the shape {samples.shape}. Give its samples, not its features")
        samples = samples.mean(int(np.argmin(samples.shape)))
    return _ARRAY + samples.tobytes()


def store_sound(source: Source, family: SoundFamily) -> Stored:
    """A whole file stays as it is, unless what the model gets of it takes less room."""
    given, is_array = dict(source.options), source.data.startswith(_ARRAY)
    # Many datasets describe their files with these two, and the file then has the last word.
    if not is_array:
        given.pop("sampling_rate", None)
    if "start" not in given or "end" in given:
        given.pop("duration", None)
    options = _Options.read(given)
    if is_array:
        if options.sampling_rate is None:
            raise MediaError("is an array with no rate. Give it a 'sampling_rate'")
        source = Source(_float_wav(source.data[len(_ARRAY) :], options.sampling_rate))
    end = options.start + options.duration if options.duration else options.end
    try:
        with source.open() as file:
            sound, extension = read_sound(file, Wanted(options.start, end, family.max_seconds))
            stored = _lossless(sound.at_rate(family.rate))
            if options.start or end is not None or file.seek(0, io.SEEK_END) > len(stored.payload):
                return stored
            file.seek(0)
            return Stored(file.read(), header_of(sound, extension))
    except OSError as error:
        raise MediaError(f"cannot be read ({error.strerror})") from None


def header_of(sound: Sound, extension: str) -> Header:
    return Header(extension, (len(sound.samples), sound.rate))


def _lossless(sound: Sound) -> Stored:
    """FLAC with 16 bits if they hold the samples, and else with 24. Only floats go beyond full scale."""
    levels = np.rint(sound.samples * (1 << 23)).astype(np.int32)
    if levels.min() < -(1 << 23) or levels.max() >= 1 << 23:
        return Stored(_float_wav(sound.samples.astype("<f4").tobytes(), sound.rate), header_of(sound, "wav"))
    subtype, file = "PCM_24" if (levels & 255).any() else "PCM_16", io.BytesIO()
    require("soundfile", "audio").write(file, levels << 8, sound.rate, subtype, format="FLAC")
    return Stored(file.getvalue(), header_of(sound, "flac"))


def _float_wav(samples: bytes, rate: int) -> bytes:
    """libsndfile would put the time of day into the header, and so into the digests."""
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    size = len(samples)
    return struct.pack("<4sI4s24s4sI", b"RIFF", 36 + size, b"WAVE", form, b"data", size) + samples
