"""The commands that write shards: `write`, `merge` and `prepare`."""

import json
from collections.abc import Callable
from inspect import Parameter, signature
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from streampack.base.console import progress_bar, say
from streampack.cli.options import (
    Dtype,
    EosTokenId,
    Processes,
    RayAddress,
    RepeatedEos,
    description,
    names,
    pairs,
    process_count,
)
from streampack.config.prepare import Metavar, PrepareConfig, prepare_config
from streampack.config.section import descriptions
from streampack.errors import Option, spell
from streampack.records.checks import plain_name

_FIELDS, _HELP = PrepareConfig.model_fields, descriptions(PrepareConfig)
_ALIASES = {"index_columns": ["--index-column"]}


def _flag_for(name: str, field: FieldInfo) -> Parameter:
    """Return the parameter from which typer makes an option's flag. `prepare_config` checks its value."""
    default, text, kinds = field.default, _HELP.get(name, ""), (field.annotation, *get_args(field.annotation))
    choices = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())
    kind: Any
    if isinstance(default, tuple | dict):
        kind, default = list[str], None  # the flag may be repeated
    else:
        kind = bool if bool in kinds else int if int in kinds else str
        default = bool(default) if kind is bool else default  # a switch that is not given is off
    least = None
    if name == "max_shard_bytes":  # its flag counts MiB
        default, text, least = default >> 20, f"{text} N is in MiB.", 1
    usual = "|".join(choices) or {bool: None, int: "N"}.get(kind, "NAME")
    metavar = next((each.text for each in field.metadata if isinstance(each, Metavar)), usual)
    flag = typer.Option(Option(name).flag, *_ALIASES.get(name, ()), metavar=metavar, help=text, min=least)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag])


def _value_of(name: str, given: Any) -> Any:
    """Return what a flag was given as a config would hold it."""
    flag = Option(name).flag
    match name:
        case "max_shard_bytes":
            return given << 20
        case "picture_root":  # a path may hold a comma
            return given
        case "columns":
            return pairs(flag, names(given))
        case "per_token" | "per_sample":
            return list(map(plain_name, names(given)))
        case "pad_values":
            return {plain_name(key): _json_or_text(text) for key, text in pairs(flag, given).items()}
    if isinstance(_FIELDS[name].default, dict):
        return {key: _json_or_text(text) for key, text in pairs(flag, given).items()}
    return names(given) if isinstance(_FIELDS[name].default, tuple) else given


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give the command a flag for each of the writer's options, which it receives as `**options`."""
    inputs, out, *others, _ = signature(command).parameters.values()
    flags = [_flag_for(name, field) for name, field in _FIELDS.items() if name != "lazy"]
    vars(command)["__signature__"] = signature(command).replace(parameters=[inputs, out, *flags, *others])
    return command


@_with_flags
def write(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Files, folders, patterns or URLs; - for standard input."),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder or URL for the shards.")],
    *,
    dtype: Dtype = None,
    eos_token_id: EosTokenId = None,
    repeated_eos: RepeatedEos = None,
    processes: Processes = None,
    ray: RayAddress = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a dataset that is in DIR.")] = False,
    append: Annotated[bool, typer.Option("--append", help="Add to the dataset that is in DIR.")] = False,
    part: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Be job I of N, from 0 or 1. `streampack merge` joins them."),
    ] = None,
    **options: Any,
) -> None:
    """Tokenise text, conversations, media or token ids into indexed WebDataset shards."""
    from streampack.storage.files import Storage
    from streampack.write.build import Preparation
    from streampack.write.job import write_dataset
    from streampack.write.job_array import ArrayTask
    from streampack.write.summary import summary_lines

    config = prepare_config(
        **{name: _value_of(name, given) for name, given in options.items() if given is not None}
    )
    task = None if part is None else ArrayTask.parse(part)
    preparation = Preparation(
        config, Storage(), token_file_options=description(dtype, eos_token_id, None, {}, repeated_eos)
    )
    with progress_bar("records") as progress:
        report = write_dataset(
            inputs,
            out,
            preparation,
            overwrite=overwrite,
            append=append,
            task=task,
            processes=process_count(processes),
            ray_address=ray,
            progress=progress,
        )
    for line in summary_lines(report, out):
        say(spell(line, "command"))


def merge(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The folder or URL that the parts wrote to.")],
    expect: Annotated[
        int, typer.Option(metavar="N", min=1, max=1_000_000, help="The N of their --part I/N.")
    ],
) -> None:
    """Make a dataset of what `write --part I/N` wrote, once all parts are finished. No shard is copied."""
    from streampack.storage.files import Storage
    from streampack.write.job_array import merge as merge_tasks
    from streampack.write.summary import summary_lines

    for line in summary_lines(merge_tasks(folder, expect, Storage()), folder):
        say(spell(line, "command"))


def prepare(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file with a prepare section.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as prepare.train_on=last.")
    ] = None,
    processes: Processes = None,
    ray: RayAddress = None,
) -> None:
    """Tokenise the raw files that a config names now, so that its first run starts at once."""
    from streampack.base.parallel import Parallelism
    from streampack.catalog.opening import open_sources
    from streampack.config.load import load_config

    settings = load_config(config, overrides or ())
    parallelism = Parallelism(process_count(processes), ray)
    catalog = open_sources(settings, parallelism) if settings.data.sources else None
    for lazy in catalog.lazy if catalog else ():
        lazy.fill(parallelism.processes, ray)
    prepared = catalog.prepared if catalog else []
    for name, lease in prepared:
        say(f"{name} is ready in {lease.folder}")
    if not prepared:
        say("No source is raw data, so there is nothing to prepare.")
