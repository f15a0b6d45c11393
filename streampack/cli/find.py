"""`streampack find`: which samples hold a text, overlap an evaluation set or are copies, and their steps."""

import json
from typing import Annotated

from typer import Argument, Option

from streampack.base.console import console, say
from streampack.base.parallel import Parallelism, usable_cores
from streampack.cli.options import (
    ConfigOrShards,
    Dtype,
    Earlier,
    EosTokenId,
    RayAddress,
    State,
    WorldSize,
    description,
    names,
)
from streampack.config.prepare import prepare_config
from streampack.errors import spelling


def find(
    target: ConfigOrShards,
    words: Annotated[
        list[str] | None,
        Argument(metavar="[TEXT] [OVERRIDE]...", help="The text to find, then settings such as data.seed=1."),
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Find overlaps with this evaluation set: any input of `write`."),
    ] = None,
    duplicates: Annotated[bool, Option("--duplicates", help="Find all but one of each exact copy.")] = False,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="The data's tokenizer, if no manifest names it.")
    ] = None,
    state: State = None,
    earlier: Earlier = None,
    world_size: WorldSize = None,
    last_step: Annotated[
        int | None, Option(metavar="N", min=0, help="Look for steps up to this. Unset, to the epoch's end.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="FILE", help="Write all that is found as a list for data.exclude.")
    ] = None,
    show: Annotated[int, Option(metavar="N", min=0, help="Describe and trace so many samples.")] = 100,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    split: Annotated[str | None, Option(metavar="NAME", help="Read only this split of a folder.")] = None,
    ignore: Annotated[list[str] | None, Option(metavar="KEY", help="A column that does not count.")] = None,
    file_format: Annotated[
        str | None, Option("--format", metavar="NAME", help="By default it comes from content or name.")
    ] = None,
    encoding: Annotated[str, Option(metavar="NAME", help="For text without a byte-order mark.")] = "utf-8",
    quoting: Annotated[str | None, Option(metavar="csv|none", help="Whether quotes enclose cells.")] = None,
    text_unit: Annotated[
        str, Option(metavar="line|paragraph|file", help="What one item of a text file is.")
    ] = "line",
    dtype: Dtype = None,
    eos_token_id: EosTokenId = None,
    processes: Annotated[int | None, Option(metavar="N", min=1, help="Cores to use. Unset, all.")] = None,
    ray: RayAddress = None,
) -> None:
    """Find a text, an evaluation set or copies in the data, and the steps that get them."""
    from streampack.report.search.items import read_items
    from streampack.report.search.search import Query, check_query, search
    from streampack.report.target import open_target

    overrides = list(words or ())
    text = overrides.pop(0) if overrides and not ((against or duplicates) and "=" in overrides[0]) else None
    check_query(text, bool(against), duplicates)
    parallelism = Parallelism(processes or usable_cores(), ray)
    opened = open_target(target, overrides, None, world_size, state, earlier or (), parallelism)
    with spelling("command"):
        options = prepare_config(
            split=split,
            ignore=names(ignore),
            format=file_format,
            encoding=encoding,
            quoting=quoting,
            text_unit=text_unit,
        )
        of_tokens = description(dtype, eos_token_id, None, {})
        items = read_items(against, opened.catalog.storage, options, of_tokens) if against else None
    findings = search(opened, Query(text, items, duplicates, show, last_step, tokenizer), parallelism, out)
    if as_json:
        say(json.dumps(findings.as_json(), indent=1))
    else:
        terminal = console()
        for line, style in findings.lines():
            terminal.print(line, style=style)
    if out:
        say(f"The list is in {out}. Add it to data.exclude, also when you resume a run.", stderr=True)
