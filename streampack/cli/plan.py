"""`streampack plan`: read the indexes and count the packs once, ahead of a large job."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from streampack.base.console import progress_bar, say
from streampack.cli.options import Processes, RayAddress, process_count

if TYPE_CHECKING:
    from streampack.plan.planner import Planner
    from streampack.plan.steps import RankLayout
    from streampack.plan.stream import PackStream


def _count_chunks(planner: "Planner", processes: int, ray: str | None) -> None:
    from streampack.plan.chunk_tables import all_chunked, count_tables, store_table, stored_table
    from streampack.storage.urls import redact

    if chunked := all_chunked(planner):
        missing = [each for each in chunked if stored_table(planner, each) is None]
        with progress_bar("chunks") as advance:
            count_tables(planner, missing, functools.partial(store_table, planner), processes, ray, advance)
        say(f"Tables of chunks: {len(chunked):,}, in {redact(planner.table_folder())}")


def _say_epoch(epoch: int, packs: int, steps: int, table: str) -> None:
    from streampack.storage.urls import redact

    say(f"Epoch {epoch}: {packs:,} packs, {steps:,} steps. Table: {redact(table)}")


@contextlib.contextmanager
def _watched(stream: "PackStream", way: str) -> Iterator[None]:
    with progress_bar(f"strides {way}") as advance:
        strides = itertools.count(1)
        stream.pause = lambda: advance(next(strides), None)
        yield
    stream.pause = None


def _walk_epochs(stream: "PackStream", layout: "RankLayout", epochs: range) -> None:
    """Each epoch begins where the last one ended, so one process walks them all."""
    from streampack.plan.progress import Cursor
    from streampack.plan.step_sizes import StepCounter
    from streampack.report.run import count_run_steps

    with _watched(stream, "toward the run's end"):  # first, since the epochs' counts fall out of it
        steps, end = count_run_steps(stream, layout, Cursor(0, 0)), stream.end()
        last = stream.saved_at(end) if end else None
    for epoch in epochs:
        with _watched(stream, f"through epoch {epoch}"):
            stream.store_table(epoch)
        epoch_steps = StepCounter.of(stream, layout).in_epoch(Cursor(epoch, 0))
        _say_epoch(epoch, stream.count_packs(epoch), epoch_steps, stream.table_url(epoch))
    if last:
        say(f"The run: {steps:,} steps, {last.tokens[0]:,} tokens.")
    else:
        last = stream.saved_at(Cursor(epochs.stop, 0))
        say(f"The run has no end. Through epoch {epochs[-1]}: {last.tokens[0]:,} tokens.")
    for name, source in last.sources.items():
        share = source.tokens / max(last.tokens[0], 1)
        say(f"{name}: {source.tokens:,} tokens ({share:.1%}), {source.passes:,.2f} passes.")


def plan(
    context: Context,
    config: Annotated[str, Argument(metavar="CONFIG", help="A YAML file.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as data.seed=1.")
    ] = None,
    epochs: Annotated[int, Option(metavar="N", min=1, help="How many epochs to plan.")] = 1,
    first_epoch: Annotated[int, Option(metavar="N", min=0, help="The epoch to start with.")] = 0,
    world_size: Annotated[
        int, Option(metavar="N", min=1, help="Data-parallel ranks, for the count of steps.")
    ] = 1,
    processes: Processes = None,
    ray: RayAddress = None,
) -> None:
    """Read the indexes and count the packs once for all nodes, so that loaders and `len` start at once."""
    from streampack.catalog.summaries import summarise_sources
    from streampack.config.load import load_config
    from streampack.loader.feed.feed import open_planner
    from streampack.plan.steps import RankLayout
    from streampack.plan.stream import PackStream

    settings = load_config(config, overrides or ())
    layout = RankLayout.of(settings, 0, world_size)
    summarise_sources(settings, process_count(processes), ray)
    planner = open_planner(settings, processes=process_count(processes), ray_address=ray)
    _count_chunks(planner, process_count(processes), ray)
    has_world_size = getattr(context.get_parameter_source("world_size"), "name", "") != "DEFAULT"
    if planner.large_sources and not (has_world_size or settings.loader.global_batch_size):
        say("The steps of large sources depend on the global batch size. Give --world-size to count them.")
        return
    stream = PackStream(planner, batch_size=layout.global_batch_size)
    _walk_epochs(stream, layout, range(first_epoch, first_epoch + epochs))
