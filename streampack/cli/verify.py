"""`streampack verify`: check every byte of a dataset."""

from typing import Annotated

from typer import Argument

from streampack.base.console import say
from streampack.cli.options import Processes, process_count
from streampack.errors import ShardError


def verify(
    source: Annotated[str, Argument(metavar="DIR", help="A folder, URL, glob or brace pattern.")],
    processes: Processes = None,
) -> None:
    """Read a whole dataset against its indexes, and list all damage."""
    from streampack.shards.verify import verify as check
    from streampack.storage.files import Storage

    shards = samples = unindexed = problems = 0
    for found in check(source, Storage(), processes=process_count(processes)):
        shards, samples = shards + found.shards, samples + found.samples
        unindexed, problems = unindexed + found.unindexed, problems + len(found.problems)
        for problem in found.problems:
            say(problem)
    if unindexed:
        say(f"{unindexed:,} shards have no index, so only their structure was checked.")
    if problems:
        raise ShardError(
            f"Problems found: {problems:,}; sound samples: {samples:,}. Restore the files from a copy. "
            "`streampack index` rebuilds indexes and the manifest from the shards as they are."
        )
    say(f"No damage in {shards:,} shards and {samples:,} samples.")
