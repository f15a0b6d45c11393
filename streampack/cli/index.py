"""`streampack index`: (re)build a dataset's indexes and manifest."""

from typing import Annotated

from typer import Argument, Option

from streampack.base.console import progress_bar, say
from streampack.cli.options import Processes, RayAddress, names, pairs, process_count
from streampack.errors import ConfigError


def index(
    source: Annotated[str, Argument(metavar="DIR", help="A folder, URL, glob or brace pattern.")],
    field: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="The file or JSON key with input_ids, loss_mask or labels."),
    ] = None,
    per_token: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A field that is per-token, even where it covers only the response."),
    ] = None,
    cache: Annotated[
        bool, Option("--cache", help="Write to this machine's cache, not beside the shards.")
    ] = False,
    processes: Processes = None,
    ray: RayAddress = None,
) -> None:
    """Index shards as they are now, and write their manifest. Read-only data is indexed into the cache."""
    from streampack.shards.reindex import reindex
    from streampack.storage.files import Storage

    field_map = pairs("--field", field)
    if unknown := field_map.keys() - {"input_ids", "loss_mask", "labels"}:
        raise ConfigError(f"--field names {min(unknown)!r}. The roles are input_ids, loss_mask and labels.")
    with progress_bar("shards") as advance:
        results = reindex(
            source,
            Storage(),
            field_map=field_map,
            per_token=names(per_token),
            to_cache=cache,
            processes=process_count(processes),
            ray_address=ray,
            advance=advance,
        )
    for result in results:
        manifest = result.manifest
        say(
            f"Indexed {len(manifest.shards):,} shards, {manifest.samples:,} samples and "
            f"{manifest.tokens:,} tokens into {result.place}."
        )
        if result.resumed:
            say(f"{result.resumed:,} shards were done by an earlier run.")
        if untokenized := sum(shard.untokenized for shard in manifest.shards):
            say(
                f"{untokenized:,} samples have no token ids. Name them with --field input_ids=NAME, "
                "or use `streampack write`."
            )
        for note in result.notes:
            say(f"warning: {note}", stderr=True)
