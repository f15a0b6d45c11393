"""The writer's options. A `prepare` section, `streampack write` and `ShardWriter` take them from here."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from streampack.config.refusals import why_refused
from streampack.config.section import Section
from streampack.errors import ConfigError, Option

MAX_SHARD_SAMPLES = 10_000_000
PROCESSOR_OPTIONS = (
    "processor",
    "picture_settings",
    "video_settings",
    "picture_root",
    "fetch_pictures",
    "pictures_first",
)
# These three hold for every kind of media. Other packages read them through the config's properties.
ROOT_OPTION = Option("prepare.picture_root")
FETCH_OPTION = Option("prepare.fetch_pictures", True)
FIRST_OPTION = Option("prepare.pictures_first", True)
FileFormat = Literal["jsonl", "json", "csv", "tsv", "text", "parquet", "arrow", "tar"]
# These say how input files are read, so `ShardWriter`, which is given records, does not take them.
FILE_OPTIONS = ("split", "format", "encoding", "quoting", "text_unit", "on_error", "shuffle", "seed", "lazy")


@dataclass(frozen=True)
class Metavar:
    """What the command's help shows in the place of an option's value."""

    text: str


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
        raise ValueError("no text encoding has this name. Use one such as utf-8 or cp1252") from None
    return name


def _plain_numbers(values: Any) -> Any:
    """Numpy's integers would be turned into floats."""
    if not hasattr(values, "items"):
        return values
    return {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if not all(name.strip() for name in names):
        raise ValueError("one of its names is empty. Remove it")
    return tuple(dict.fromkeys(names))


Names = Annotated[tuple[str, ...], BeforeValidator(as_names)]
ColumnNames = Annotated[Names, Metavar("COLUMN")]


class PrepareConfig(Section):
    """All that decides the bytes of the shards, besides the records themselves."""

    # Each docstring is also the help of the option's flag.
    tokenizer: Any = None
    """A Hugging Face name or folder, or bytes; from Python, also an object. Token ids need none."""
    processor: Any = None
    """For media, in place of the tokenizer: the name or folder of a model that takes them."""
    picture_settings: Annotated[dict[str, Any], Metavar("NAME=VALUE")] = Field(default={})
    """Change a setting of its image processor, such as max_pixels."""
    video_settings: Annotated[dict[str, Any], Metavar("NAME=VALUE")] = Field(default={})
    """Change a setting of its video processor, such as fps."""
    picture_root: Annotated[tuple[str, ...], BeforeValidator(_as_paths), Metavar("DIR")] = ()
    """Media may lie here, besides in their input's folder."""
    fetch_pictures: bool = False
    """Download the media that records give by a web address."""
    pictures_first: bool = False
    """Put a chat's unmarked media before its first question."""
    chat_template: Annotated[str | os.PathLike[str] | None, Metavar("FILE")] = None
    """A Jinja file to use; none joins prompts and completions as they are."""
    template_variables: Annotated[dict[str, Any], Metavar("NAME=VALUE")] = Field(default={})
    """A variable for the template, such as enable_thinking=false."""
    special_text: Literal["auto", "escape", "keep", "strip", "reject"] = "auto"
    """What to do when text spells out a special token. By default a message's text stays text."""
    allow_dropping: Annotated[
        tuple[Literal["names", "reasoning", "tools"], ...],
        BeforeValidator(as_names),
        AfterValidator(lambda parts: tuple(sorted(set(parts)))),
        Metavar("PART"),
    ] = ()
    """Let the chat template leave these out: names, reasoning or tools."""
    train_on: Literal["assistant", "last", "all", "each", "none"] = "assistant"
    """Which tokens get loss; each writes a sequence for each answer, and none writes prompts alone."""
    side: Literal["chosen", "rejected", "both"] | None = None
    """Which side of preference records to write, or the whole pair."""
    columns: Annotated[dict[str, str], Metavar("FIELD=COLUMN")] = Field(default={})
    """Read a field from another column: text=body."""
    keep: ColumnNames = ()
    """Store this column with each sample too."""
    index_columns: Annotated[ColumnNames, AfterValidator(_distinct)] = ()
    """Store this column beside the index, to select by."""
    ignore: Annotated[Names, Metavar("KEY")] = ()
    """A column or a key of messages that the samples are right without."""
    shapes: Annotated[Names, Metavar("MODULE")] = ()
    """Import this module, so that it can register shapes."""
    per_token: ColumnNames = ()
    """This column is per-token, even where it is missing or covers only the response."""
    per_sample: ColumnNames = ()
    """Store this column, and never take it for per-token."""
    pad_values: Annotated[
        dict[str, int | float], BeforeValidator(_plain_numbers), Metavar("COLUMN=VALUE")
    ] = Field(default={})
    """The padding of a per-token column; 0 by default."""
    vocab_size: Annotated[int | None, Field(ge=1)] = None
    """Check token ids against this, and store them narrowly. By default it is the tokenizer's."""
    fim_rate: Annotated[float, Field(ge=0, le=1), Metavar("SHARE")] = 0.0
    """The share of plain texts that are rearranged to fill in the middle."""
    fim_spm_rate: Annotated[float, Field(ge=0, le=1), Metavar("SHARE")] = 0.5
    """Of those, the share that have their suffix first."""
    fim_tokens: Annotated[Names, Metavar("TOKEN")] = ()
    """The markers of the prefix, the suffix and the middle. By default, the tokenizer's own."""

    split: str | None = None
    """The split to read from a folder with several, or all."""
    format: FileFormat | None = None
    """By default it comes from each file's content or name."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"
    """For text files without a byte-order mark."""
    quoting: Literal["csv", "none"] | None = None
    """Whether quotes enclose a table's cells, as in CSV, or are text. A TSV that could be either stops."""
    text_unit: Literal["line", "paragraph", "file"] = "line"
    """What one sample of a text file is."""
    on_error: Literal["stop", "skip"] = "stop"
    """Stop at a bad record, or put it in rejects.jsonl beside the shards."""
    shuffle: bool | None = None
    """Shuffle the records of all inputs together; in a config, each file's if the loader mixes those."""
    seed: int = 0
    """The seed of that shuffle, and of the cuts that fill in the middle."""

    lazy: bool = False
    """Tokenise raw files just ahead of training, instead of all before it."""

    compress: Literal["zstd"] | None = None
    """Write seekable .tar.zst shards."""
    max_shard_bytes: Annotated[int | float, Field(ge=1)] = 64 << 20
    """The size of the largest shard, before compression. One larger sample gets a shard of its own."""
    max_shard_samples: Annotated[int, Field(ge=1, le=MAX_SHARD_SAMPLES)] = 100_000
    """The most samples in a shard."""

    @property
    def media_roots(self) -> tuple[str, ...]:
        return self.picture_root

    @property
    def fetches_media(self) -> bool:
        return self.fetch_pictures

    @property
    def puts_media_first(self) -> bool:
        return self.pictures_first


def check_processor_options(config: PrepareConfig) -> None:
    """Not a validator, since a source's section and the config's are only whole together."""
    processor = Option("prepare.processor")
    if config.processor is not None and config.tokenizer is not None:
        raise ConfigError(
            "A processor brings its own tokenizer. Pass only one of "
            + processor
            + " and "
            + Option("prepare.tokenizer")
            + "."
        )
    for name in PROCESSOR_OPTIONS[1:]:
        if getattr(config, name) and config.processor is None:
            raise ConfigError(
                Option(f"prepare.{name}")
                + " is for pictures and other media, which need "
                + processor
                + ". Add that, or remove it."
            )


def prepare_config(**options: Any) -> PrepareConfig:
    """Return the checked options, or raise a ConfigError that names the first wrong one."""
    try:
        return PrepareConfig(**options)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise ConfigError(Option(f"prepare.{name}") + why_refused(name, problem)) from None
