"""How records become shards: the options of `streampack write` and of `ShardWriter`."""

import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from streampack.config.section import Section
from streampack.errors import ConfigError

MAX_SHARD_SAMPLES = 10_000_000
PICTURE_OPTIONS = ("processor", "picture_settings", "picture_root", "fetch_pictures", "pictures_first")
FileFormat = Literal["jsonl", "json", "csv", "tsv", "text", "parquet", "arrow", "tar"]
# Any other option's flag is its name with hyphens.
_FLAGS = {
    "columns": "--map",
    "template_variables": "--template-var",
    "picture_settings": "--picture-setting",
    "pad_values": "--pad-value",
    "max_shard_bytes": "--max-shard-mb",
}


def as_settings(message: str) -> str:
    """A message about flags of `streampack write`, for someone who has written a `prepare` section."""

    def setting(match: re.Match[str]) -> str:
        name, value = names[match[1]], match[2] or ""
        if PrepareConfig.model_fields[name].annotation is bool:
            return f"prepare.{name}: true {value}".rstrip()
        if name in ("columns", "template_variables", "picture_settings", "pad_values") and "=" in value:
            value = "{" + value.replace("=", ": ", 1) + "}"
        is_value = value and value not in ("and", "or", "as", "is", "can", "names", "takes", "to", "out")
        return f"prepare.{name}" + (f": {value}" if is_value else f" {value}" if value else "")

    names = {_flag(name): name for name in PrepareConfig.model_fields}
    flags = "|".join(sorted(names, key=len, reverse=True))
    message = re.sub(rf"(?<![\w'\"-])({flags})(?![\w-])(?: (\w[\w=./-]*\w|\w))?", setting, message)
    return message.replace("} prepare.columns: {", ", ")


def _flag(name: str) -> str:
    return _FLAGS.get(name, "--" + name.replace("_", "-"))


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """One name is not taken for its letters."""
    return (names,) if isinstance(names, str) else tuple(names)


def _as_paths(paths: Any) -> Any:
    if isinstance(paths, str | os.PathLike):
        return (os.fspath(paths),)
    return (
        [os.fspath(each) if isinstance(each, os.PathLike) else each for each in paths]
        if isinstance(paths, list | tuple)
        else paths
    )


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(
            f"encoding (--encoding) {name!r} is unknown. Use one such as utf-8 or cp1252"
        ) from None
    return name


def _plain_numbers(values: Any) -> Any:
    """Numpy's integers would be turned into floats."""
    if not hasattr(values, "items"):
        return values
    return {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if not all(name.strip() for name in names):
        raise ValueError("index_columns (--index-columns) has an empty name. Remove it")
    return tuple(dict.fromkeys(names))


Names = Annotated[tuple[str, ...], BeforeValidator(as_names)]


class PrepareConfig(Section):
    """All that decides the bytes of the shards, besides the records themselves."""

    tokenizer: Any = None
    """A Hugging Face name, folder or object, or `bytes`. Token ids need none."""
    processor: Any = None
    """For pictures, in place of the tokenizer: a vision-language model, by its name, folder or processor."""
    picture_settings: dict[str, Any] = Field(default={})
    """Changes to the settings of its image processor, such as `size` or `max_pixels`."""
    picture_root: Annotated[tuple[str, ...], BeforeValidator(_as_paths)] = ()
    """Folders or URLs in which pictures may lie, besides the folder of the file that names them."""
    fetch_pictures: bool = False
    """Download the pictures that records give by a web address."""
    pictures_first: bool = False
    """Put the pictures of a chat that marks none before its first question."""
    chat_template: str | os.PathLike[str] | None = None
    """A Jinja file, or `none` to join prompts and completions as they are."""
    template_variables: dict[str, Any] = Field(default={})
    special_text: Literal["keep", "strip", "reject"] = "keep"
    """What happens to text that spells out a special token."""
    train_on: Literal["assistant", "last", "all", "each"] = "assistant"
    """Which turns get loss. `each` writes one sequence for each assistant turn."""
    side: Literal["chosen", "rejected", "both"] | None = None
    """Which side of preference records is written. `both` keeps each pair as one group."""
    columns: dict[str, str] = Field(default={})
    """For a field's usual name, the column that holds it."""
    keep: Names = ()
    """Further columns to store with each sample."""
    index_columns: Annotated[Names, AfterValidator(_distinct)] = ()
    """Columns of numbers, text or true and false, to store beside the index for `where` to select by."""
    ignore: Names = ()
    """Columns, and keys of messages, that the samples are right without."""
    shapes: Names = ()
    """Modules to import, which call `register_shape`."""
    per_token: Names = ()
    """Fields of token records that are per-token, even where they are missing or cover only the response."""
    per_sample: Names = ()
    """Fields of token records that are never per-token."""
    pad_values: Annotated[dict[str, int | float], BeforeValidator(_plain_numbers)] = Field(default={})
    vocab_size: Annotated[int, Field(ge=1)] | None = None
    """Checks the ids, and picks the narrowest type for them. Unset, the tokenizer's."""

    split: str | None = None
    """The split to read from a folder that holds several, or `all`."""
    format: FileFormat | None = None
    """Unset, it comes from each file's content or name."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"
    """A byte-order mark overrules it."""
    text_unit: Literal["line", "paragraph", "file"] = "line"
    on_error: Literal["stop", "skip"] = "stop"
    shuffle: bool = False
    seed: int = 0

    compress: Literal["zstd"] | None = None
    max_shard_bytes: Annotated[int | float, Field(ge=1)] = 64 << 20
    """Of the tar, headers included. One larger sample gets a shard of its own."""
    max_shard_samples: Annotated[int, Field(ge=1, le=MAX_SHARD_SAMPLES)] = 100_000


def check_picture_options(config: PrepareConfig) -> None:
    """Not a validator, since a source's section and the config's are only whole together."""
    if config.processor is not None and config.tokenizer is not None:
        raise ConfigError(
            "A processor brings its own tokenizer. Pass only one of --processor and --tokenizer."
        )
    for name in PICTURE_OPTIONS[1:]:
        if getattr(config, name) and config.processor is None:
            raise ConfigError(
                f"{_flag(name)} is for pictures, which need --processor. Add that, or remove it."
            )


def prepare_config(**options: Any) -> PrepareConfig:
    """A checked config. An error names the option both as an argument and as a flag."""
    from streampack.config.explain import explain  # it imports the whole schema, and so this module

    try:
        return PrepareConfig(**options)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        shown = f"{name} ({_flag(name)})"
        raise ConfigError(explain({**problem, "loc": (name,)}, {name: shown})) from None
