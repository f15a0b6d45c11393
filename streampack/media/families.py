"""The adapters for families of models, for any kind of media: built in, registered, or from entry points."""

from importlib.metadata import entry_points
from typing import Any, ClassVar, Generic, TypeVar

from streampack.errors import ConfigError

ENTRY_POINT_GROUP = "streampack.families"


class Family:
    """How one family of models takes one kind of media. Each kind has a subclass, with a registry."""

    registry: ClassVar["Registry[Any]"]
    name: ClassVar[str]  # what shards record
    processors: ClassVar[tuple[str, ...]] = ()  # the names of the family's processor classes


F = TypeVar("F", bound=Family)


class Registry(Generic[F]):
    def __init__(self, plural: str) -> None:
        self._plural = plural
        self.built_in: dict[str, type[F]] = {}
        self.registered: dict[str, type[F]] = {}

    def _all(self) -> dict[str, type[F]]:
        for entry in entry_points(group=ENTRY_POINT_GROUP):
            register_family(entry.load())
        return self.built_in | self.registered

    def for_processor(self, processor: str) -> type[F] | None:
        """The adapter for a processor's class name. Users' adapters come first."""
        return next((each for each in reversed(self._all().values()) if processor in each.processors), None)

    def named(self, name: str) -> type[F]:
        """The adapter that shards were written with."""
        if (family := self.built_in.get(name) or self._all().get(name)) is None:
            raise ConfigError(
                f"The data's {self._plural} were written for the family {name!r}, which is not known here. "
                "Import the module that registers it before making the loader."
            )
        return family


def register_family(family: type[F]) -> type[F]:
    """Decorate an adapter, such as a `PictureFamily`, so that writers and loaders use it."""
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise ConfigError(
            f"register_family takes a subclass of streampack.PictureFamily or of its like, not {family!r}."
        )
    if not isinstance(vars(family).get("name"), str) or isinstance(family.processors, str):
        raise ConfigError(f"{family.__name__} needs a `name` of its own, and a tuple of `processors`.")
    registry = family.registry
    known = (registry.built_in | registry.registered).get(family.name, family)
    # The same definition may run again, as in a notebook.
    if (known.__module__, known.__qualname__) != (family.__module__, family.__qualname__):
        raise ConfigError(f"The family {family.name!r} is already {known.__qualname__}. Use another name.")
    registry.registered[family.name] = family
    return family
