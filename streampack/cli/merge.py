"""`streampack merge`: make one dataset of the parts that a job array wrote."""

from typing import Annotated

from typer import Argument, Option

from streampack.base.console import say
from streampack.errors import spell


def merge(
    folder: Annotated[str, Argument(metavar="DIR", help="The folder or URL that the parts wrote to.")],
    expect: Annotated[int, Option(metavar="N", min=1, max=1_000_000, help="The N of their --part I/N.")],
) -> None:
    """Make a dataset of what `write --part I/N` wrote, once all parts are finished. No shard is copied."""
    from streampack.storage.files import Storage
    from streampack.write.portions import merge as merge_portions
    from streampack.write.summary import summary_lines

    for line in summary_lines(merge_portions(folder, expect, Storage()), folder):
        say(spell(line, "command"))
