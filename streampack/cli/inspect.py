"""`streampack inspect`: what the data holds and how it packs, from indexes alone."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from streampack.base.console import console, say
from streampack.cli.options import ConfigOrShards, Earlier, State, WorldSize
from streampack.errors import ConfigError, StorageError, printable

_MAX_COUNT = 2**31 - 1


def inspect(
    target: ConfigOrShards,
    overrides: Annotated[
        list[str] | None, Argument(metavar="OVERRIDE", help="Settings such as data.seed=1.")
    ] = None,
    width: Annotated[int | None, Option(metavar="N", min=1, help="The pack width, in tokens.")] = None,
    world_size: WorldSize = None,
    epoch: Annotated[
        int | None, Option(metavar="E", min=0, max=_MAX_COUNT, help="The epoch, from 0.")
    ] = None,
    step: Annotated[
        int | None,
        Option(
            metavar="K",
            min=0,
            help="Name the records in this step: as the trainer of --state called it, or else from 0.",
        ),
    ] = None,
    state: State = None,
    earlier: Earlier = None,
    show: Annotated[
        int,
        Option(metavar="N", min=0, max=_MAX_COUNT, help="Print samples with their trained tokens marked."),
    ] = 0,
    pick: Annotated[
        str,
        Option(metavar="first|random|longest", help="Which samples --show prints. Random follows data.seed."),
    ] = "first",
    key: Annotated[
        list[str] | None, Option("--key", metavar="KEY", help="Print the samples with this key or id.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="Decode --show with this, instead of the manifest's.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole report as JSON.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write the whole report, with plots, as one page.")
    ] = None,
) -> None:
    """Show what a dataset holds, how it packs, and what would pack it better."""
    if html and (html.is_dir() or not html.parent.is_dir()):
        raise ConfigError(f"--html is {html}. Name a file in a folder that exists, such as report.html.")
    if html and html.suffix.lower() not in (".html", ".htm") and html.is_file():
        raise ConfigError(f"--html would replace {html}, which is no page. Name one such as report.html.")
    show = show or (pick != "first")
    screen = console(stderr=True)
    status = screen.status("Reading indexes and packing.")
    with status:
        from streampack.report.page import render_page
        from streampack.report.report import make_report
        from streampack.report.target import open_target
        from streampack.report.text import render_text

    # Raw sources have a bar of their own.
    opened = open_target(target, overrides or (), width, world_size, state, earlier or ())
    with status:
        is_page = as_json or html is not None
        overview = (step is None and not show and not key) or (is_page and not opened.catalog.lazy)
        report = make_report(
            opened,
            overview=overview,
            epoch=epoch,
            step=step,
            show=show,
            pick=pick,
            keys=key or (),
            tokenizer=tokenizer,
            thorough=is_page,
        )
        if html:
            try:
                html.write_text(printable(render_page(report)), "utf-8")
            except OSError as error:
                raise StorageError(f"Cannot write {html}: {error.strerror}. Name another file.") from None
    if as_json:
        say(json.dumps(report.as_json(), indent=1))
    else:
        terminal = console()
        for text, style in render_text(report):
            terminal.print(printable(text), style=style)
    if html:
        say(f"\nThe report is in {html}.", stderr=True)
