"""Families by name and by processor: the built-in ones, registered classes and entry points."""

from importlib.metadata import entry_points
from typing import Any, TypeVar

from streampack.errors import ConfigError
from streampack.media.pictures.families.family import PictureFamily
from streampack.media.pictures.families.gemma3 import Gemma3Family
from streampack.media.pictures.families.idefics3 import Idefics3Family
from streampack.media.pictures.families.llava import LlavaFamily
from streampack.media.pictures.families.qwen import QwenFamily
from streampack.media.pictures.families.unknown import UnknownFamily
from streampack.media.pictures.parts import ProcessorParts
from streampack.media.processor_info import ProcessorInfo

F = TypeVar("F", bound=type[PictureFamily])

ENTRY_POINT_GROUP = "streampack.families"
BUILT_IN: dict[str, type[PictureFamily]] = {
    family.name: family for family in (QwenFamily, Idefics3Family, LlavaFamily, Gemma3Family, UnknownFamily)
}

_registered: dict[str, type[PictureFamily]] = {}


def register_family(family: F) -> F:
    """Decorate a subclass of `PictureFamily`, so that writers and loaders use it for its processors."""
    if not (isinstance(family, type) and issubclass(family, PictureFamily)):
        raise ConfigError(f"register_family takes a subclass of streampack.PictureFamily, not {family!r}.")
    if not isinstance(vars(family).get("name"), str) or isinstance(family.processors, str):
        raise ConfigError(f"{family.__name__} needs a `name` of its own, and a tuple of `processors`.")
    known = (BUILT_IN | _registered).get(family.name, family)
    # The same definition may run again, as in a notebook.
    if (known.__module__, known.__qualname__) != (family.__module__, family.__qualname__):
        raise ConfigError(f"The family {family.name!r} is already {known.__qualname__}. Use another name.")
    _registered[family.name] = family
    return family


def family_of(processor: Any) -> PictureFamily:
    """The adapter for a transformers processor or its `ProcessorParts`. Users' adapters come first."""
    parts = processor if isinstance(processor, ProcessorParts) else ProcessorParts.of(processor)
    families = reversed(_families().values())
    return next((each for each in families if parts.kind in each.processors), UnknownFamily).of(parts)


def open_family(info: ProcessorInfo) -> PictureFamily:
    """The adapter that shards were written with."""
    family = BUILT_IN.get(info.family) or _families().get(info.family)
    if family is None:
        raise ConfigError(
            f"The data's pictures were written for the family {info.family!r}, which is not known here. "
            "Import the module that registers it before making the loader."
        )
    return family(info)


def _families() -> dict[str, type[PictureFamily]]:
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        register_family(entry.load())
    return BUILT_IN | _registered
