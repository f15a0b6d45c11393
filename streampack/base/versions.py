"""The rule by which indexes, manifests, segment tables and compact batches grow.

Content that an older reader may ignore is simply added. Content that it would misread has a name, and a
file that holds such content has version 2 and lists those names under `requires`. All other files stay at
version 1, so every release reads them.
"""

from collections.abc import Collection
from typing import Any

from streampack.base.checks import FormatError, check

NEWEST = 2


class NewerFormatError(FormatError):
    """A later release wrote the data, so it must not be rebuilt as if it were damaged."""


def lowest_version(requires: Collection[str]) -> int:
    return NEWEST if requires else 1


def check_version(version: Any) -> None:
    check(type(version) is int and version >= 1, f"its version is {version!r}")
    if version > NEWEST:
        raise NewerFormatError(f"it has format version {version}, and this release reads up to {NEWEST}")


def check_requirements(version: int, requires: Any, known: Collection[str]) -> None:
    is_names = isinstance(requires, list | tuple) and all(isinstance(name, str) for name in requires)
    check(is_names, "its list of requirements is malformed")
    if unknown := sorted(set(requires) - set(known)):
        raise NewerFormatError(f"it requires {unknown[0][:80]!r}, which this release does not know")
    if version > lowest_version(requires):
        raise NewerFormatError(f"it has format version {version}, but does not say what it requires")
