"""`streampack prepare`: turn a config's raw sources into cached shards ahead of a run."""

from typing import Annotated

from typer import Argument

from streampack.base.console import say
from streampack.cli.options import Processes, RayAddress, process_count


def prepare(
    config: Annotated[str, Argument(metavar="CONFIG", help="A YAML file with a prepare section.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as prepare.train_on=last.")
    ] = None,
    processes: Processes = None,
    ray: RayAddress = None,
) -> None:
    """Tokenise the raw files that a config names now, so that its first run starts at once."""
    from streampack.catalog.opening import open_sources
    from streampack.catalog.raw import Workforce
    from streampack.config.load import load_config

    settings = load_config(config, overrides or ())
    prepared = (
        open_sources(settings, Workforce(process_count(processes), ray)).prepared
        if settings.data.sources
        else []
    )
    for name, lease in prepared:
        say(f"{name} is ready in {lease.folder}")
    if not prepared:
        say("No source is raw data, so there is nothing to prepare.")
