"""What Streampack needs to know about a family of models that listen, and the built-in families."""

import copy
import functools
import json
from typing import Any, ClassVar, cast

import numpy as np

from streampack.errors import ConfigError, require
from streampack.media.families import Family, Registry
from streampack.media.kind import Arrays, PlacedSpans
from streampack.media.processor import FamilyInfo, ProcessorParts


class SoundFamily(Family):
    """An adapter. A subclass owes `name`, `processors` and `count`.

    The other defaults suit an encoder like Whisper's, which pads a sound to a *window* of 30 seconds. All
    samples are at the model's `rate`.
    """

    registry: ClassVar[Registry["SoundFamily"]] = Registry("sounds")
    marker: ClassVar[str] = "<audio>"  # unless the processor has an `audio_token`
    mask_name: ClassVar[str | None] = "input_features_mask"  # the model's argument for the frames with sound
    min_placeholders: ClassVar[int] = 1
    shields_tower: ClassVar[bool] = False  # as for a `PictureFamily`
    # What `add_inputs` needs of the model's config. "dtype" is that of its weights.
    model_settings: ClassVar[tuple[str, ...]] = ("dtype",)

    def __init__(self, info: FamilyInfo) -> None:
        self.info = info
        self.settings = cast(dict[str, Any], info.settings)
        self.rate: int = self.settings["sampling_rate"]
        self.window: int = round(self.settings.get("chunk_length", 30) * self.rate)  # in samples

    @classmethod
    def read_settings(cls, parts: ProcessorParts) -> dict[str, Any]:
        """The arguments of its feature extractor, and any settings of its own, as JSON values."""
        settings = json.loads(parts.feature_extractor.to_json_string())
        return {key: value for key, value in settings.items() if key != "processor_class"}

    @classmethod
    def wrappers(cls, parts: ProcessorParts) -> tuple[str, str]:
        """The tokens that the template puts around the marker."""
        return parts.settings.get("audio_bos_token", ""), parts.settings.get("audio_eos_token", "")

    @property
    def max_seconds(self) -> float:
        """A longer sound is refused. One that is longer than a window takes several."""
        return self.window / self.rate

    @functools.cached_property
    def extractor(self) -> Any:
        transformers, name = require("transformers", "audio"), self.settings.get("feature_extractor_type", "")
        kind = getattr(transformers, name, None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.SequenceFeatureExtractor)):
            raise ConfigError(f"transformers {transformers.__version__} has no feature extractor {name!r}.")
        return kind(**copy.deepcopy(self.settings))

    def count(self, samples: int) -> int:
        """The placeholders of a sound with so many samples."""
        raise NotImplementedError

    def expand(self, samples: int) -> str:
        """The text that takes the place of the marker before tokenising."""
        return self.info.marker * self.count(samples)

    def process(self, samples: np.ndarray) -> Arrays:
        """The model's inputs for one sound. Those of several are joined on their first axis."""
        import torch

        windows = np.split(samples, range(self.window, len(samples), self.window))
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):  # a training step may be the caller
            made = self.extractor(windows, sampling_rate=self.rate, return_attention_mask=True)
        arrays = {"input_features": np.asarray(made["input_features"])}
        if self.mask_name:
            arrays[self.mask_name] = np.ascontiguousarray(made["attention_mask"])
        return arrays

    def add_inputs(self, inputs: dict[str, Any], spans: PlacedSpans) -> None:
        """Add the model's arguments for the sounds of a pass."""
        inputs |= spans.tensors
        if "input_features" in spans.tensors and (dtype := spans.model_settings.get("dtype")):
            inputs["input_features"] = inputs["input_features"].to(dtype)

    def small_sizes(self) -> list[int]:
        """The samples of two short sounds, the shorter first, for the probe and for a pass that has none."""
        return [self.rate // 8, self.rate // 4]


class _HalvedTwice(SoundFamily):
    """A convolution halves the frames, rounding up, and a pooling does so again, rounding down."""

    shields_tower = True

    def count(self, samples: int) -> int:
        frames = -(-samples // self.settings["hop_length"])
        return (frames + 1) // 4


class Qwen2AudioFamily(_HalvedTwice):
    name, processors = "qwen2_audio", ("Qwen2AudioProcessor",)
    mask_name = "feature_attention_mask"
    min_placeholders = 2  # the model takes a lone one for a marker, and then makes positions of its own
    model_settings = ()  # its encoder casts the features


class AudioFlamingo3Family(_HalvedTwice):
    name, processors = "audioflamingo3", ("AudioFlamingo3Processor",)

    @classmethod
    def read_settings(cls, parts: ProcessorParts) -> dict[str, Any]:
        return super().read_settings(parts) | {"max_audio_len": parts.whole.max_audio_len}

    @property
    def max_seconds(self) -> float:
        return self.settings["max_audio_len"] * self.rate // self.window * self.window / self.rate
