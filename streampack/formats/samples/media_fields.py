"""Fields that hold pictures or other media which Streampack does not hand to the model by itself."""

import re
from collections.abc import Collection, Iterable, Mapping
from numbers import Number
from typing import Any

from streampack.base.checks import FormatError
from streampack.errors import ConfigError, Option

_ARGUMENTS = r"pixel_values\w*|input_features|(image|video|audio)_embeds"
_NOUN = re.compile(r"(image|video|audio)s?")
_MODEL_ARGUMENT = re.compile(_ARGUMENTS)
# A TensorDict's nested keys are joined by dots.
_MEDIA_NAME = re.compile(
    rf"(.*\.)?({_ARGUMENTS}|multi_?modal_(train_)?(inputs?|data)|(image|video)_grid_thw|{_NOUN.pattern})(\..*)?"
)


def is_media_name(name: Any) -> bool:
    return isinstance(name, str) and bool(_MEDIA_NAME.fullmatch(name))


def media_arguments(names: Iterable[Any]) -> list[str]:
    """Return those of the names under which a transformers model takes media."""
    return [name for name in names if isinstance(name, str) and _MODEL_ARGUMENT.fullmatch(name)]


def _holds_media(value: Any, takes_numbers: bool) -> bool:
    """A rollout of text alone often has such a field too, with None or nothing in it."""
    if isinstance(value, Mapping):
        return any(_holds_media(item, takes_numbers) for item in value.values())
    if isinstance(value, list | tuple):
        return any(_holds_media(item, takes_numbers) for item in value)
    if isinstance(value, Number):
        return takes_numbers
    if hasattr(value, "ndim"):
        return bool(value.ndim) and (getattr(value, "is_nested", False) or 0 not in value.shape)
    return not (value is None or (isinstance(value, str | bytes) and not value))


def holds_media(name: str, value: Any) -> bool:
    """Whether a field that is named like media has any. An `image` of 7 is only an id."""
    return _holds_media(value, not _NOUN.fullmatch(name))


def media_fields(fields: Mapping[str, Any]) -> list[str]:
    """Return the fields that hold media, of a record or of columns."""
    return [name for name in filter(is_media_name, fields) if holds_media(name, fields[name])]


def refuse_unread_media(fields: Mapping[str, Any], accepted: Collection[str]) -> None:
    """Raise a FormatError for any of the `media_fields` that the user has not named."""
    if names := [name for name in media_fields(fields) if name not in accepted]:
        raise FormatError(
            f"{names[0]!r} holds pictures or other media, which the model would not get. Only PackedLoader "
            "and PackedDataset deliver them, and pack_batch if it gets a known model= or a processor=. To "
            "hand it to the model yourself, pass " + Option("prepare.per_sample", names)
        )


def shared_media_error(name: str) -> ConfigError:
    return ConfigError(
        f"share_prefix goes by the tokens alone, so sequences with different media in {name!r} would share "
        "one prompt. Turn share_prefix off."
    )
