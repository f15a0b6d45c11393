"""`streampack plan`: build segment tables ahead of a large job."""

from typing import Annotated

from typer import Argument, Option

from streampack.base.console import progress_bar, say
from streampack.cli.options import Processes, process_count


def plan(
    config: Annotated[str, Argument(metavar="CONFIG", help="A YAML file.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as data.seed=1.")
    ] = None,
    epochs: Annotated[int, Option(metavar="N", min=1, help="How many epochs to plan.")] = 1,
    first_epoch: Annotated[int, Option(metavar="N", min=0, help="The epoch to start with.")] = 0,
    world_size: Annotated[int, Option(metavar="N", min=1, help="Ranks, for the count of steps.")] = 1,
    processes: Processes = None,
) -> None:
    """Count each segment's packs now, so that `len`, lanes and resuming start at once."""
    from streampack.config.load import load_config
    from streampack.plan.build_table import build_table
    from streampack.plan.plan import Plan
    from streampack.plan.steps import Deal
    from streampack.storage.urls import redact

    settings = load_config(config, overrides or ())
    deal, planned = Deal.of(settings, 0, world_size), Plan(settings)
    for epoch in range(first_epoch, first_epoch + epochs):
        with progress_bar(f"segments of epoch {epoch}") as advance:
            build_table(planned, epoch, process_count(processes), advance)
        packs = planned.count_packs(epoch)
        say(
            f"Epoch {epoch}: {packs:,} packs, {deal.count_steps(packs):,} steps. "
            f"Table: {redact(planned.table_url(epoch))}"
        )
    for source in planned.blend.shares():
        say(f"{source.name}: {source.tokens:,} tokens an epoch, {source.passes:.3g} passes.")
