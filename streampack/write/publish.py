"""The end of every job: its parts are checked as a whole, and become a dataset or join one."""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from streampack.errors import ConfigError, InputError, Option, ShardError, did_you_mean
from streampack.formats.manifest import Manifest, TokenizerInfo
from streampack.storage.files import Storage
from streampack.storage.urls import redact
from streampack.write import appending
from streampack.write.part import Part
from streampack.write.rejects import gather_rejects
from streampack.write.staging import Staging
from streampack.write.summary import JobResult, Tally


@dataclasses.dataclass(frozen=True)
class JobOutput:
    """What one job has made, or all jobs of an array."""

    parts: Sequence[Part]
    tokenizer: TokenizerInfo | None
    index_columns: Sequence[str]
    per_token: Sequence[str]
    earlier: Sequence[str | None]  # the inputs of the dataset that it joins
    inputs: Sequence[str] | None = None  # None for a program's records, whose keys say nothing of files
    rejects: Sequence[str] | None = None  # the files that hold them, if it keeps any
    info: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    key_digest: int = 0  # the sum over the keys that a program chose
    is_whole: bool = True  # or else it is read with others, which may have the columns that it lacks


def tally_of(parts: Sequence[Part | Manifest]) -> Tally:
    tally = Tally()
    for part in parts:
        tally.add(part.info)
    return tally


def publish(
    written: JobOutput, staging: Staging, storage: Storage, last_check: Callable[[], None] = lambda: None
) -> JobResult:
    """Parts that are refused are deleted, since a rerun could not use them.

    `last_check` runs when other writers are kept out, and nothing has been changed yet.
    """
    base, added = staging.destination.base, _added_info(written)
    tokenizer, info, remarks = written.tokenizer, added, list[str]()
    if tokenizer and not appending.has_conversations(added):
        tokenizer = dataclasses.replace(tokenizer, chat_templates=None)
    if base and not added["written"]:
        staging.abandon()
        return JobResult(base, [], added=Manifest(shards=(), info=added))
    try:
        if base:
            remarks = _check_joining(base, written, added, redact(staging.folder))
            tokenizer = appending.joined_tokenizer(base, tokenizer)
            info = appending.joined_info(base, written.earlier, added)
        described = staging.describe(written.parts, tokenizer, info)
        if written.is_whole:
            check_columns(written.index_columns, described.columns, added)
    except (ConfigError, InputError, ShardError):
        staging.abandon()
        raise

    def write_rejects() -> None:
        last_check()
        if written.rejects is not None or base:
            gather_rejects(staging.folder, written.rejects or (), len(written.earlier), storage)

    manifest = staging.publish(written.parts, tokenizer=tokenizer, info=info, write_beside=write_rejects)
    content = sum(part.content_bytes for part in written.parts)
    if base is None:
        return JobResult(manifest, remarks, content_bytes=content)
    new_part = manifest.model_copy(update={"shards": manifest.shards[len(base.shards) :], "info": added})
    return JobResult(manifest, remarks, added=new_part, content_bytes=content)


def _added_info(written: JobOutput) -> dict[str, Any]:
    tally, info = tally_of(written.parts), dict(written.info)
    if written.index_columns:
        info["index_columns"] = list(written.index_columns)
    if written.inputs is not None:
        return {"inputs": list(written.inputs), **tally.as_info(), **info}
    number, shards = str(len(written.earlier) + 1), [shard for part in written.parts for shard in part.shards]
    total = tally.contents.total() + written.key_digest
    tally.contents.clear()
    tally.contents[number] = total
    counts = [sum(getattr(shard, name) for shard in shards) for name in ("samples", "tokens", "loss_tokens")]
    added = tally.as_info() | info
    del added["by_input"]
    return added | {"inputs": [None], "by_input": {number: counts}} if written.earlier else added


def _check_joining(base: Manifest, written: JobOutput, added: Mapping[str, Any], shown: str) -> list[str]:
    fields = {file: field for part in written.parts for file, field in part.fields.items()}
    optional = (*written.per_token, *base.per_token)
    appending.check_per_token({shown: base.fields, "the new records": fields}, optional)
    filled = {name for part in written.parts for name in part.columns}
    return appending.check_repeats(base, written.earlier, added, shown) + [
        f"the new samples have no value in the column {name!r}; `streampack index` can add them"
        for name in base.columns
        if name not in filled
    ]


def check_columns(named: Sequence[str], filled: Container[str], added: Mapping[str, Any]) -> None:
    for name in named:
        if name not in filled:
            raise ConfigError(
                Option("prepare.index_columns") + f" names {name!r}, but no record has a value there."
                f"{did_you_mean(name, added['unused_columns']) or ' Check the name, or leave it out.'}"
            )
