"""A transformers processor: its parts, which a writer needs, and what shards record of it."""

import copy
import dataclasses
import json
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_serializer

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, Option, did_you_mean, require


class FamilyInfo(BaseModel):
    """What shards record of how a family of models takes one kind of media other than pictures."""

    model_config = ConfigDict(frozen=True)

    family: str
    marker: str = Field(min_length=1)  # what the chat template writes for an item
    placeholder_id: int = Field(ge=0, lt=2**31)
    settings: dict[str, JsonValue]
    reading: dict[str, JsonValue] = {}  # how records were understood, in which sources may differ


class ProcessorInfo(BaseModel):
    """All that is needed to process media, with no hub and no tokenizer. Equal ones give equal inputs.

    Its own keys are for pictures. Stored digests cover its dumps, so those leave out what it does not take.
    """

    model_config = ConfigDict(frozen=True)

    family: str = ""  # empty if it takes no pictures
    image_processor: str = Field(default="", pattern=r"^\w*$")  # its class, less the backend's suffix
    settings: dict[str, JsonValue] = {}  # its arguments
    marker: str = ""  # what the chat template writes for a picture
    placeholder_id: int = Field(default=0, ge=0, lt=2**31)  # the token in whose slots a picture goes
    options: dict[str, JsonValue] = {}  # the family's own
    others: dict[str, FamilyInfo] = {}  # by the plural of each further kind

    @model_serializer(mode="wrap")
    def _without_unset(self, serialize: Any) -> dict[str, Any]:
        pairs = serialize(self).items()
        return {key: value for key, value in pairs if (self.others if key == "others" else self.family)}

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        return [(key, value) for key, value in super().__repr_args__() if key != "others" or value]

    @classmethod
    def joined(cls, infos: Iterable["ProcessorInfo | None"]) -> "ProcessorInfo | None":
        """One that takes each kind as the first of these that takes it does."""
        if not (given := [info for info in infos if info]):
            return None
        others = {key: each for info in reversed(given) for key, each in info.others.items()}
        first = next((info for info in given if info.family), given[0])
        return first.model_copy(update={"others": dict(sorted(others.items()))})

    def without_others(self) -> "ProcessorInfo":
        return self.model_copy(update={"others": {}})

    def difference(self, other: "ProcessorInfo") -> str:
        """The first setting in which two differ for a kind that both take, with both values; or empty."""
        ours, theirs = self._by_kind(), other._by_kind()
        for prefix in sorted(ours.keys() & theirs.keys()):
            for key in ours[prefix] | theirs[prefix]:
                if (one := ours[prefix].get(key)) != (another := theirs[prefix].get(key)):
                    return f"{prefix}{key} is {one!r} in one and {another!r} in the other"
        return ""

    def _by_kind(self) -> dict[str, dict[str, Any]]:
        by_kind = {
            f"for {plural}, ": each.model_dump(exclude={"settings", "reading"}) | each.settings
            for plural, each in self.others.items()
        }
        own = self.model_dump(exclude={"settings", "options", "others"}) | self.settings | self.options
        return by_kind | {"": own} if self.family else by_kind


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProcessorParts:
    """These can be built even where the whole processor needs torchvision."""

    kind: str  # the name of the processor's class
    tokenizer: Any
    image_processor: Any = None
    feature_extractor: Any = None  # for sound
    video_settings: dict[str, Any] | None = None  # those of its video processor, which needs torchvision
    chat_template: Any = None  # the processor's own, which need not be its tokenizer's
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # such as `image_seq_len`
    whole: Any = None  # the processor, if it could be built

    @classmethod
    def of(cls, processor: Any) -> "ProcessorParts":
        tokenizer, images, sounds, videos = (
            getattr(processor, part, None)
            for part in ("tokenizer", "image_processor", "feature_extractor", "video_processor")
        )
        if tokenizer is None or (images is None and sounds is None):
            raise ConfigError(
                f"A {type(processor).__name__} is no processor of text and pictures, or of text and sound. "
                "Give what AutoProcessor loads for such a model, or use `tokenizer` for text alone."
            )
        return cls(
            kind=type(processor).__name__,
            tokenizer=tokenizer,
            image_processor=images,
            feature_extractor=sounds,
            video_settings=None if videos is None else json.loads(videos.to_json_string()),
            chat_template=getattr(processor, "chat_template", None),
            settings={key: value for key, value in vars(processor).items() if isinstance(value, int | str)},
            whole=processor,
        )

    @classmethod
    def load(cls, name: str, **options: Any) -> "ProcessorParts":
        """From a folder or the hub. `options` are those of `from_pretrained`, such as `revision`."""
        transformers = require("transformers", "images")
        try:
            return cls.of(transformers.AutoProcessor.from_pretrained(name, **options))
        except ImportError:  # its video processor needs torchvision
            require("PIL", "images")
        from transformers.video_processing_utils import BaseVideoProcessor

        settings, _ = transformers.ProcessorMixin.get_processor_dict(name, **options)
        images, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        kinds = (each.get("processor_class") for each in (settings, images, tokenizer.init_kwargs))
        return cls(
            kind=next(filter(None, kinds), "processor"),
            tokenizer=tokenizer,
            image_processor=build_image_processor(images.pop("image_processor_type", ""), images),
            video_settings=BaseVideoProcessor.get_video_processor_dict(name, **options)[0],
            chat_template=settings.get("chat_template"),
            settings=settings,
        )

    def adjusted(self, config: PrepareConfig) -> "ProcessorParts":
        """A copy with the user's settings over its own."""
        if not (changes := dict(config.picture_settings)):
            return self
        if self.image_processor is None:
            raise ConfigError(
                f"{self.kind} takes no pictures. Remove " + Option("prepare.picture_settings") + "."
            )
        kind, settings = describe_image_processor(self.image_processor)
        known = self.image_processor.valid_kwargs.__annotations__
        if unknown := [key for key in changes if key not in known]:
            raise ConfigError(
                Option("prepare.picture_settings") + f" names {unknown[0]!r}, which {kind} does not have."
                f"{did_you_mean(unknown[0], known)} Its settings are {', '.join(settings)}."
            )
        try:
            image_processor = build_image_processor(kind, settings | changes)
        except (ValueError, TypeError, KeyError) as error:
            raise ConfigError(
                f"{kind} refuses " + Option("prepare.picture_settings") + f" {changes}: {error}"
            ) from None
        if whole := copy.copy(self.whole):
            whole.image_processor = image_processor
        return dataclasses.replace(self, image_processor=image_processor, whole=whole)

    def token_id(self, token: str) -> int:
        ids = self.tokenizer.encode(token, add_special_tokens=False)
        if len(ids) != 1:
            raise ConfigError(f"The processor's tokenizer lacks the token {token}, which its media need.")
        return int(ids[0])


def describe_image_processor(image_processor: Any) -> tuple[str, dict[str, Any]]:
    """The name and settings that `build_image_processor` takes."""
    settings = json.loads(image_processor.to_json_string())
    known = image_processor.valid_kwargs.__annotations__
    name = _without_backend(type(image_processor).__name__)
    return name, {key: value for key, value in settings.items() if key in known}


def build_image_processor(name: str, settings: dict[str, Any]) -> Any:
    """With Pillow if the class has that backend, so that pixels do not depend on what else is installed."""
    transformers = require("transformers", "images")
    require("PIL", "images")
    name = _without_backend(name)
    kind = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.BaseImageProcessor)):
        raise ConfigError(
            f"transformers {transformers.__version__} has no image processor {name!r} that works here. "
            "Upgrade it, or install torchvision."
        )
    return kind(**json.loads(json.dumps(settings)))  # a copy, since some classes edit theirs


def _without_backend(name: str) -> str:
    return name.removesuffix("Pil").removesuffix("Fast")
