"""Summarising the token files of all sources ahead of a job, on many processes or on Ray."""

import contextlib
from collections.abc import Iterator

from streampack.base.console import progress_bar
from streampack.base.parallel import run_parts
from streampack.catalog.blends import expand
from streampack.catalog.raw_options import prepare_options
from streampack.config.schema import Config, SourceConfig
from streampack.errors import InputError
from streampack.formats.listing import listings_of_split
from streampack.formats.resolve import Resolver
from streampack.formats.splits import DATA_SPLIT, SplitChoice
from streampack.formats.tokens.arrow import NoTokenColumnError
from streampack.formats.tokens.documents import UndescribedFileError
from streampack.formats.tokens.source import TokenFileFormat
from streampack.formats.tokens.summaries import SourceSummary, Summaries, summarise
from streampack.formats.tokens.token_file import FoundFile
from streampack.storage.files import Storage, open_storage

_WORTH_PROCESSES = 256 << 20  # bytes to read


def _summary_of(source: SourceConfig, config: Config, storage: Storage) -> Iterator[SourceSummary]:
    """Yield what is known of a source, if it is token files. Opening it says what is wrong with any other."""
    data = config.data.model_copy(update={"split": config.data.stored_split})
    is_raw = prepare_options(source, config) is not None
    fields = {str(role): name for role, name in data.fields.items()}
    listings = Resolver(storage, fields, data.split, prefers_records=is_raw).resolve(source.path)
    token_files = TokenFileFormat(data, storage)
    if all(map(token_files.accepts, listings)):
        choice = SplitChoice(data.split, DATA_SPLIT, may_take_train=config.data.split is not None)
        with contextlib.suppress(InputError):
            chosen = [each.of_split(choice, []) for each in listings_of_split(listings, choice, source.path)]
            yield token_files.summary_of(source, chosen)


def _summarise_if_tokens(files: list[FoundFile]) -> Summaries:
    with contextlib.suppress(UndescribedFileError, NoTokenColumnError):
        return summarise(files)
    return {}


def summarise_sources(config: Config, processes: int = 1, ray_address: str | None = None) -> int:
    """Read the indexes of the token files that have no summary, and return how many files those were.

    The summaries go to `storage.plan_dir` and to the cache. A job that finds them reads no index to start.
    """
    storage = open_storage(config.storage, [source.path for source in config.data.sources])
    in_place = [
        each.source for each in expand(config, storage) if each.source.dataset is None and not each.dataset
    ]
    summaries = [summary for source in in_place for summary in _summary_of(source, config, storage)]
    jobs = [(summary, batch) for summary in summaries for batch in summary.batches()]
    batches, done = [batch for _, batch in jobs], 0
    if sum(found.bytes_to_summarise for batch in batches for found in batch) < _WORTH_PROCESSES:
        processes = 1
    for summary in summaries:
        if not (summary.is_shared or summary.missing()):  # only this node has it
            summary.store()
    results = run_parts(
        _summarise_if_tokens,
        batches,
        processes=processes,
        ray_address=ray_address if jobs else None,
        describe=lambda batch: f"the summary of {batch[0].data.name}",
    )
    total = sum(map(len, batches))
    with progress_bar("token files") as advance, contextlib.closing(results):
        for (summary, _), made in zip(jobs, results, strict=True):
            summary.known |= made
            advance(done := done + len(made), total)
            if len(summary.known) >= len(summary.files) and not summary.missing():
                summary.store()
    return done
