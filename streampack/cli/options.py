"""Options that several commands share."""

import os
from typing import Annotated

from typer import Option

from streampack.errors import ConfigError

_MAX_DEFAULT_PROCESSES = 8

Processes = Annotated[
    int | None,
    Option(
        metavar="N", min=1, help=f"Worker processes; by default one a core, up to {_MAX_DEFAULT_PROCESSES}."
    ),
]
RayAddress = Annotated[str | None, Option(metavar="ADDRESS", help="Run the parts on this Ray cluster.")]


def process_count(chosen: int | None) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return chosen or min(cores, _MAX_DEFAULT_PROCESSES)


def pairs(option: str, items: list[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for item in items or ():
        name, equals, value = item.partition("=")
        if not equals or name in values:
            raise ConfigError(f"{option} takes NAME=VALUE, with each name once, but was given {item!r}.")
        values[name] = value
    return values


def names(values: list[str] | None) -> list[str]:
    """The values of an option that may be repeated, or list several with commas."""
    return [item.strip() for value in values or () for item in value.split(",")]
