"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from streampack.base.parallel import usable_cores
from streampack.errors import ConfigError
from streampack.errors import Option as Setting

if TYPE_CHECKING:
    from streampack.formats.tokens.documents import FileDescription

Dtype = Annotated[str | None, Option(metavar="TYPE", help="For token files that do not say: such as uint16.")]
EosTokenId = Annotated[
    str | None,
    Option(
        metavar="N", help="For token files without an index: it ends a document. With none, a file is one."
    ),
]
RepeatedEos = Annotated[
    str | None,
    Option(metavar="ROLE", help="Where that id follows itself, it opens, pads or ends a document."),
]
VocabSize = Annotated[
    int | None,
    Option(metavar="N", min=1, max=2**31 - 1, help="For token files: an id from this on is an error."),
]


def description(
    dtype: str | None,
    eos_token_id: str | None,
    vocab_size: int | None,
    fields: dict[str, str],
    repeated_eos: str | None = None,
) -> "FileDescription":
    from pydantic import ValidationError

    from streampack.config.refusals import why_refused
    from streampack.config.schema import SourceConfig
    from streampack.formats.tokens.documents import ID_TYPES, FileDescription

    if dtype not in (None, *ID_TYPES):
        raise ConfigError(f"--dtype is {dtype!r}. Choose from {', '.join(ID_TYPES)}.")
    try:
        source = SourceConfig.model_validate(
            {"path": "-", "eos_token_id": eos_token_id, "repeated_eos": repeated_eos}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(Setting(str(problem["loc"][0])) + why_refused("", problem)) from None
    return FileDescription(dtype, source.eos_token_id, vocab_size, fields, source.repeated_eos)


_MAX_DEFAULT_PROCESSES = 8

Processes = Annotated[
    int | None,
    Option(
        metavar="N", min=1, help=f"Worker processes; by default one a core, up to {_MAX_DEFAULT_PROCESSES}."
    ),
]
RayAddress = Annotated[str | None, Option(metavar="ADDRESS", help="Run the parts on this Ray cluster.")]
ConfigOrShards = Annotated[
    str, Argument(metavar="CONFIG|DIR", help="A config file, or shards: a folder, URL or pattern.")
]
WorldSize = Annotated[
    int | None, Option(metavar="N", min=1, max=1 << 20, help="Data-parallel ranks. Unset, the state's, or 1.")
]
State = Annotated[
    Path | None, Option(metavar="FILE", help="A loader's state: JSON, or a Trainer's checkpoint folder.")
]
Earlier = Annotated[
    list[str] | None,
    Option(metavar="CONFIG", help="A config that the run had before --state, if its log lacks that."),
]


def process_count(chosen: int | None) -> int:
    return chosen or min(usable_cores(), _MAX_DEFAULT_PROCESSES)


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
