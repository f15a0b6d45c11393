"""`streampack index`: (re)build a dataset's indexes and manifest, or add columns to it."""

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
    column: Annotated[
        list[str] | None,
        Option(
            "--column",
            "--index-columns",
            "--index-column",
            metavar="NAME",
            help="Add a column to select by, from stored fields or from the file.",
        ),
    ] = None,
    columns_from: Annotated[
        str | None, Option(metavar="FILE", help="Add columns from a file with a row for each sample's key.")
    ] = None,
    cache: Annotated[
        bool, Option("--cache", help="Write to this machine's cache, not beside the shards.")
    ] = False,
    processes: Processes = None,
    ray: RayAddress = None,
) -> None:
    """Index shards as they are now, and write their manifest. Read-only data is indexed into the cache."""
    field_map = pairs("--field", field)
    if unknown := field_map.keys() - {"input_ids", "loss_mask", "labels"}:
        raise ConfigError(f"--field names {min(unknown)!r}. The roles are input_ids, loss_mask and labels.")
    if not column and columns_from is None:
        _index(source, field_map, names(per_token), cache, process_count(processes), ray)
    elif field or per_token:
        raise ConfigError(
            "Columns are added to shards as they are indexed. Run --field or --per-token first, on its own."
        )
    else:
        _add_columns(source, names(column), columns_from, cache, process_count(processes), ray)


def _add_columns(
    source: str, columns: list[str], table: str | None, cache: bool, processes: int, ray: str | None
) -> None:
    from streampack.config.prepare import prepare_config
    from streampack.prepare.add_columns import add_columns
    from streampack.shards.folder import Folder
    from streampack.shards.locate import folders_and_shards, is_shard
    from streampack.shards.manifest import KIND_WORDS
    from streampack.storage.files import Storage

    storage, wanted = Storage(), prepare_config(index_columns=columns).index_columns
    urls = folders_and_shards(source, storage)
    if any(map(is_shard, urls)):
        raise ConfigError(
            "A manifest lists the columns, so they are added to a whole dataset. Name its folder."
        )
    if table is not None and len(urls) > 1:
        raise ConfigError(f"--columns-from is for one dataset, but {len(urls):,} are named. Run it for each.")
    for url in urls:
        if Folder(url, storage, {}).manifest is None:
            _index(url, {}, [], cache, processes, ray)
        with progress_bar("shards") as advance:
            result = add_columns(
                url,
                storage,
                wanted,
                table,
                to_cache=cache,
                processes=processes,
                ray_address=ray,
                advance=advance,
            )
        samples = result.manifest.samples
        for name, count in result.given.items():
            kind = KIND_WORDS[result.manifest.columns[name]]
            say(f"Stored {name!r} ({kind}) for {count:,} of {samples:,} samples in {result.place}.")
            if count < samples:
                say(
                    f"{samples - count:,} samples have no {'row' if table else 'such field'}, and keep the "
                    "value that they had, if any."
                )
        for note in result.notes:
            say(f"warning: {note}", stderr=True)


def _index(
    source: str, field_map: dict[str, str], per_token: list[str], cache: bool, processes: int, ray: str | None
) -> None:
    from streampack.shards.reindex import reindex
    from streampack.storage.files import Storage

    with progress_bar("shards") as advance:
        results = reindex(
            source,
            Storage(),
            field_map=field_map,
            per_token=per_token,
            to_cache=cache,
            processes=processes,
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
