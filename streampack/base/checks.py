"""Checking bytes and values that came from outside."""

from typing import Any


class FormatError(ValueError):
    """Bytes are not what they should be. The caller says whose they are."""


def check(condition: Any, problem: str) -> None:
    if not condition:
        raise FormatError(problem)
