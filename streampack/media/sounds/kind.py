"""Sound as a kind of media."""

import base64
import io
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from streampack.config.prepare import PrepareConfig
from streampack.errors import MissingExtraError, require
from streampack.media.clips import ClipKind
from streampack.media.kind import ENCODED_KEYS, Header, MediaError, Size, Source, Stored
from streampack.media.processor import ProcessorInfo, ProcessorParts
from streampack.media.sounds.family import AudioFlamingo3Family, Qwen2AudioFamily, SoundFamily
from streampack.media.sounds.processing import SoundExpander, SoundProcessor, window_costs
from streampack.media.sounds.reading import Sound, Wanted, fitted, read_sound
from streampack.media.sounds.storing import header_of, pack_array, store_sound

SoundFamily.registry.built_in = {family.name: family for family in (Qwen2AudioFamily, AudioFlamingo3Family)}

# How files of WAV, FLAC, Ogg, MP3, M4A and AIFF begin.
_START = re.compile(
    rb"RIFF....WAVE|fLaC[\0\x80]|OggS\0|ID3[\x02-\x04]\0|\xff[\xfb\xf3\xe3].{11,34}(Xing|Info)|....ftypM4A"
    rb"|FORM....AIF",
    re.DOTALL,
)
_DECODERS_DIFFER = 4096  # by at most so many samples, which are an encoder's delay and padding
_PREVIEW_SECONDS, _PREVIEW_RATE = 30, 16_000


class SoundKind(ClipKind[SoundFamily]):
    """A sound's size is the number of samples that its payload gave at writing, and their rate."""

    noun = "sound"
    plural = "sounds"
    decoded_form = "Sound tuples with one axis of floats"
    size_names = ("samples", "rate")
    size_words = ("samples long", "Hz")
    record_name = "audio"
    extensions = ("wav", "flac", "mp3", "ogg", "opus", "oga", "m4a", "aac", "weba", "mka", "aiff", "aif")
    mark = "\U0002fffe"
    model_class = "AutoModelForSeq2SeqLM"
    placeholder_setting = "audio_token_id"
    registry, processor_class = SoundFamily.registry, SoundProcessor
    option_keys: ClassVar[Mapping[str, str]] = {
        **{key.format(side): side for side in ("start", "end") for key in ("{}", "audio_{}", "{}_time")},
        "begin_time": "start",
        "offset": "start",
        "duration": "duration",
        "sampling_rate": "sampling_rate",
    }
    option_columns: ClassVar[Mapping[str, str]] = {
        "audio_start": "start",
        "audio_end": "end",
        "duration": "duration",
        "sampling_rate": "sampling_rate",
    }

    @property
    def source_keys(self) -> tuple[str, ...]:
        return (*ENCODED_KEYS, "array", "input_audio", *super().source_keys[len(ENCODED_KEYS) :])

    def recognises(self, value: Any) -> bool:
        """A bare array is not known for a sound, since it may as well be an embedding."""
        if isinstance(value, Mapping):
            return "array" in value and "sampling_rate" in value
        return isinstance(value, bytes) and bool(_START.match(value))

    def as_payload(self, value: Any, notes: set[str]) -> Any:
        if hasattr(value, "get_all_samples"):  # torchcodec's decoder, as a Hugging Face dataset gives it
            raise MediaError('is a decoder. Use cast_column("audio", datasets.Audio(decode=False))')
        return pack_array(value) if isinstance(value, list | tuple) or hasattr(value, "__array__") else value

    def store(self, source: Source, info: ProcessorInfo, notes: set[str]) -> list[Stored]:
        return [store_sound(source, self._processor(info).family)]

    def measure(self, payload: bytes) -> Header:
        return header_of(*read_sound(io.BytesIO(payload), Wanted()))

    def expander(self, parts: ProcessorParts, config: PrepareConfig) -> SoundExpander | None:
        family = SoundFamily.registry.for_processor(parts.kind)
        return SoundExpander(self, family, parts) if family else None

    def costs(self, tokens: np.ndarray, info: ProcessorInfo) -> np.ndarray:
        family = info.others[self.plural]
        return window_costs(tokens - family.settings["wrapper_tokens"], family)

    def save_settings(self, folder: str, info: ProcessorInfo) -> None:
        self._processor(info).family.extractor.save_pretrained(folder)

    def describe(self, size: Size) -> str:
        return f"{size[0] / size[1]:.2f} seconds"

    def preview(self, payload: bytes) -> str:
        """A player for its start."""
        try:
            sound, _ = read_sound(io.BytesIO(payload), Wanted())
            start = Sound(sound.samples[: _PREVIEW_SECONDS * sound.rate], sound.rate).at_rate(_PREVIEW_RATE)
            saved = io.BytesIO()
            require("soundfile", "audio").write(saved, start.samples.clip(-1, 1), start.rate, format="FLAC")
        except MediaError:
            return "<i>This sound cannot be decoded.</i>"
        except MissingExtraError:
            return "<i>To play sounds, install the audio extra.</i>"
        encoded = base64.b64encode(saved.getvalue()).decode()
        return f'<audio controls src="data:audio/flac;base64,{encoded}"></audio>'

    def decode(self, payload: bytes, size: Size) -> Sound:
        """It has the stored number of samples, even if another decoder counted them."""
        count, rate = size
        sound, _ = read_sound(io.BytesIO(payload), Wanted(limit=(count + _DECODERS_DIFFER) / rate + 1))
        if sound.rate != rate or abs(len(sound.samples) - count) > _DECODERS_DIFFER:
            raise MediaError(
                f"has {len(sound.samples):,} samples at {sound.rate:,} Hz, but was written with {count:,} at "
                f"{rate:,}"
            )
        return Sound(fitted(sound.samples, count), rate)

    def is_decoded(self, value: Any) -> bool:
        if not (isinstance(value, Sound) and isinstance(value.samples, np.ndarray)):
            return False
        return value.samples.ndim == 1 and value.samples.dtype.kind == "f" and value.rate > 0

    def sets_positions(self, argument: str) -> bool:
        return False


SOUND_KIND = SoundKind()
