"""A vision-language model's processor, as the user names and adjusts it."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from streampack.errors import ConfigError, Option, StreampackError, did_you_mean
from streampack.media.pictures.parts import ProcessorParts, build_image_processor, describe_image_processor
from streampack.records.checks import load_fault


def load_processor(source: Any, settings: Mapping[str, Any]) -> tuple[str, ProcessorParts]:
    """Its name and its parts, from a name, a folder or an object."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        parts = _by_name(name)
    else:
        parts = source if isinstance(source, ProcessorParts) else ProcessorParts.of(source)
        name = getattr(parts.tokenizer, "name_or_path", "") or "unnamed"
    return name, _adjusted(parts, settings) if settings else parts


def _by_name(name: str) -> ProcessorParts:
    try:
        return ProcessorParts.load(name, trust_remote_code=False)
    except StreampackError:
        raise
    except Exception as error:  # the hub, the files and the converters each raise kinds of their own
        raise ConfigError(
            f"The processor {name!r} cannot be loaded: {load_fault(name, error)} Give a vision-language "
            "model's name on the Hugging Face Hub, or a folder that holds its processor."
        ) from error


def _adjusted(parts: ProcessorParts, changes: Mapping[str, Any]) -> ProcessorParts:
    kind, settings = describe_image_processor(parts.image_processor)
    known = parts.image_processor.valid_kwargs.__annotations__
    if unknown := [key for key in changes if key not in known]:
        raise ConfigError(
            Option("prepare.picture_settings") + f" names {unknown[0]!r}, which {kind} does not have."
            f"{did_you_mean(unknown[0], known)} Its settings are {', '.join(settings)}."
        )
    try:
        image_processor = build_image_processor(kind, settings | dict(changes))
    except (ValueError, TypeError, KeyError) as error:
        raise ConfigError(
            f"{kind} refuses " + Option("prepare.picture_settings") + f" {dict(changes)}: {error}"
        ) from None
    if whole := copy.copy(parts.whole):
        whole.image_processor = image_processor
    return dataclasses.replace(parts, image_processor=image_processor, whole=whole)
