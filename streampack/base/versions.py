"""The rule by which indexes, manifests and other stored containers grow.

Every file is written in one version, and all earlier versions are read. Content that an older reader may
ignore is simply added. Content that it would misread has a name, which the file lists under `requires`.
"""

from collections.abc import Collection
from typing import Any

from streampack.base.checks import FormatError, check

VERSION = 2


class NewerFormatError(FormatError):
    """A later release wrote the data, so it must not be rebuilt as if it were damaged."""


def check_version(version: Any) -> None:
    check(type(version) is int and version >= 1, f"its version is {version!r}")
    if version > VERSION:
        raise NewerFormatError(f"it has format version {version}, and this release reads up to {VERSION}")


def check_requirements(requires: Any, known: Collection[str]) -> None:
    is_names = isinstance(requires, list | tuple) and all(isinstance(name, str) for name in requires)
    check(is_names, "its list of requirements is malformed")
    if unknown := sorted(set(requires) - set(known)):
        raise NewerFormatError(f"it requires {unknown[0][:80]!r}, which this release does not know")
