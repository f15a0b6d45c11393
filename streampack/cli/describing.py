"""The options that describe a token file, as the keys of its source do."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from streampack.errors import ConfigError

if TYPE_CHECKING:
    from streampack.formats.tokens.documents import FileDescription

Dtype = Annotated[str | None, Option(metavar="TYPE", help="For token files that do not say: such as uint16.")]
EosTokenId = Annotated[
    int | None,
    Option(metavar="N", min=0, max=2**31 - 1, help="For token files without an index: it ends a document."),
]
VocabSize = Annotated[
    int | None,
    Option(metavar="N", min=1, max=2**31 - 1, help="For token files: an id from this on is an error."),
]


def description(
    dtype: str | None, eos_token_id: int | None, vocab_size: int | None, fields: dict[str, str]
) -> "FileDescription":
    from streampack.formats.tokens.documents import ID_TYPES, FileDescription

    if dtype not in (None, *ID_TYPES):
        raise ConfigError(f"--dtype is {dtype!r}. Choose from {', '.join(ID_TYPES)}.")
    return FileDescription(dtype, eos_token_id, vocab_size, fields)
