"""What a finished job tells the user."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from streampack.errors import Option
from streampack.formats.manifest import KIND_WORDS, Manifest
from streampack.storage.urls import join, redact
from streampack.write.rejects import REJECTS_NAME
from streampack.write.tally import notes_in

_MOST_REMARKS = 10
_WORTH_COMPRESSING = 500  # samples


@dataclass(frozen=True)
class JobResult:
    manifest: Manifest
    remarks: list[str]  # about whole files
    reused_parts: int = 0
    first_reject: str | None = None
    added: Manifest | None = None  # what it wrote itself, where that joined a dataset
    portion: tuple[int, int] | None = None  # I and N, for a job of an array. `manifest` is then not stored.
    content_bytes: int | None = None  # of what it wrote, without headers and padding


def unused_lines(info: Mapping[str, Any]) -> Iterator[str]:
    for name, count in info["unused_columns"].items():
        example = info.get("examples", {}).get(name)
        yield f"{name!r} in {count:,} of {info['written']:,} records" + (
            f", such as {example}" if example else ""
        )


def _size_lines(manifest: Manifest, content: int | None) -> Iterator[str]:
    """Advice, where plain tars hold more headers than samples."""
    size = sum(shard.size for shard in manifest.shards)
    is_plain = all(shard.name.endswith(".tar") for shard in manifest.shards)
    if content and is_plain and size > 2 * content and manifest.samples >= _WORTH_COMPRESSING:
        yield (
            f"size     {size / max(manifest.tokens, 1):,.1f} bytes a token, {1 - content / size:.0%} of them "
            "headers and padding, which " + Option("prepare.compress", "zstd") + " removes"
        )
        if "json" in manifest.fields:
            yield (
                "         an id or a kept column takes 1 KiB a sample; "
                + Option("prepare.ignore", ["id"])
                + " leaves ids out"
            )


def summary_lines(result: JobResult, out: str) -> Iterator[str]:
    manifest = result.added or result.manifest
    info, longest = manifest.info, max((shard.max_length for shard in manifest.shards), default=0)
    megabytes = sum(shard.size for shard in manifest.shards) / 2**20
    split = f", as {manifest.samples:,} samples" if manifest.samples != info["written"] else ""
    if any(shard.sequences for shard in manifest.shards):
        split = f", with {sum(shard.sequences or shard.samples for shard in manifest.shards):,} sequences"
    written = f"{info['written']:,} written{split}"
    yield f"records  {info['records']:,} read, {written}, {info['rejected']:,} rejected"
    yield "shapes   " + ", ".join(f"{shape} ({count:,})" for shape, count in info["shapes"].items())
    yield (
        f"tokens   {manifest.tokens:,}, with loss on {manifest.loss_tokens:,} "
        f"({manifest.loss_tokens / max(manifest.tokens, 1):.0%}); the longest sample has {longest:,}"
    )
    if manifest.pictures:
        yield f"pictures {manifest.pictures:,}"
    yield f"shards   {len(manifest.shards):,} in {redact(out)}, {megabytes:,.1f} MiB"
    yield from _size_lines(manifest, result.content_bytes)
    if manifest.columns:
        yield "columns  " + ", ".join(
            f"{name} ({KIND_WORDS[kind]})" for name, kind in manifest.columns.items()
        )
    if result.added:
        whole = result.manifest
        yield f"in all   {len(whole.shards):,} shards, {whole.samples:,} samples and {whole.tokens:,} tokens"
    if result.portion:
        number, total = result.portion
        command = f"streampack merge {redact(out)} --expect {total}"
        yield f"part     {number}/{total}; once all are done, run `{command}`"
    if result.reused_parts:
        yield f"resumed  {result.reused_parts:,} parts of an earlier run were kept"
    yield from (f"unused   {line}" for line in unused_lines(info))
    if info["unused_columns"]:
        yield (
            "         see "
            + Option("prepare.columns")
            + ", "
            + Option("prepare.keep")
            + " and "
            + Option("prepare.ignore")
        )
    if result.first_reject:
        when = " after the merge" if result.portion else ""
        yield f"rejects  in {redact(join(out, REJECTS_NAME))}{when}; the first is at " + result.first_reject
    for note, count in notes_in(info).items():
        yield f"note     in {count:,} of {info['written']:,} samples, " + note
    yield from ("note     " + remark for remark in result.remarks[:_MOST_REMARKS])
    if len(result.remarks) > _MOST_REMARKS:
        yield f"note     and {len(result.remarks) - _MOST_REMARKS:,} more notes about files"
