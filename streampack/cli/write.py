"""`streampack write`: users' files in, indexed shards out."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from streampack.cli.console import progress_bar, say
from streampack.cli.options import Processes, RayAddress, pairs, process_count

if TYPE_CHECKING:
    from streampack.prepare.job import JobResult


def _option(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return Option(*names, metavar=metavar, help=text, **limits)


def write(
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Files, folders, patterns or URLs; - for standard input."),
    ],
    out: Annotated[str, _option("DIR", "The folder or URL for the shards.", "--out")],
    tokenizer: Annotated[
        str | None, _option("NAME", "A Hugging Face name or folder, or bytes. Token ids need none.")
    ] = None,
    chat_template: Annotated[
        str | None, _option("FILE", "A Jinja file to use; none joins prompts and completions as they are.")
    ] = None,
    template_var: Annotated[
        list[str] | None, _option("NAME=VALUE", "A variable for the template, such as enable_thinking=false.")
    ] = None,
    train_on: Annotated[str, _option("assistant|last|all", "Which tokens get loss.")] = "assistant",
    side: Annotated[
        str | None, _option("chosen|rejected", "Which side of preference records to write.")
    ] = None,
    special_text: Annotated[
        str, _option("keep|strip|reject", "What to do when text spells out a special token.")
    ] = "keep",
    columns: Annotated[
        list[str] | None, _option("FIELD=COLUMN", "Read a field from another column: text=body.", "--map")
    ] = None,
    keep: Annotated[list[str] | None, _option("COLUMN", "Store this column with each sample too.")] = None,
    input_format: Annotated[
        str | None, _option("NAME", "jsonl, json, csv, tsv, text, parquet, arrow or tar.", "--format")
    ] = None,
    encoding: Annotated[str, _option("NAME", "For text files without a byte-order mark.")] = "utf-8",
    text_unit: Annotated[str, _option("line|paragraph|file", "What one sample of a text file is.")] = "line",
    on_error: Annotated[
        str, _option("stop|skip", "Stop at a bad record, or put it in DIR/rejects.jsonl.")
    ] = "stop",
    shuffle: Annotated[bool, Option("--shuffle", help="Shuffle the records of all inputs together.")] = False,
    seed: Annotated[int, _option("N", "The seed of --shuffle.")] = 0,
    compress: Annotated[str | None, _option("zstd", "Write seekable .tar.zst shards.")] = None,
    max_shard_mb: Annotated[int, _option("N", "The largest shard in MiB, before compression.", min=1)] = 64,
    max_shard_samples: Annotated[int, _option("N", "The most samples in a shard.", min=1)] = 100_000,
    processes: Processes = None,
    ray: RayAddress = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a dataset that is in DIR.")] = False,
) -> None:
    """Tokenise text, conversations or token ids into indexed WebDataset shards."""
    from streampack.prepare.files.formats import ReadOptions
    from streampack.prepare.job import JobOptions, write_dataset
    from streampack.prepare.records.shapes import ShapeReader
    from streampack.prepare.tokens.hf_tokenizer import TemplateOptions
    from streampack.prepare.tokens.tokenizer import load_tokenizer
    from streampack.shards.write.part import ShardOptions

    options = JobOptions(
        reading=ReadOptions(input_format, encoding, text_unit),
        shapes=ShapeReader(pairs("--map", _split(columns)), side, train_on, tuple(_split(keep))),
        shards=ShardOptions(
            max_shard_bytes=max_shard_mb << 20, max_shard_samples=max_shard_samples, compress=compress
        ),
        on_error=on_error,
        shuffle_seed=seed if shuffle else None,
        overwrite=overwrite,
        processes=process_count(processes),
        ray_address=ray,
    )
    variables = {
        name: _json_or_text(text) for name, text in pairs("--template-var", template_var or []).items()
    }
    template = TemplateOptions(chat_template, variables, special_text)
    loaded = None if tokenizer is None else load_tokenizer(tokenizer, template)
    with progress_bar("records") as progress:
        report = write_dataset(inputs, out, loaded, options, progress)
    _summarise(report, out)


def _split(values: list[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",")]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _summarise(report: "JobResult", out: str) -> None:
    from streampack.prepare.job import REJECTS_NAME
    from streampack.storage.urls import join, redact

    manifest, info = report.manifest, report.manifest.info
    longest = max(shard.max_length for shard in manifest.shards)
    megabytes = sum(shard.size for shard in manifest.shards) / 2**20
    say(f"records  {info['records']:,} read, {info['written']:,} written, {info['rejected']:,} rejected")
    say("shapes   " + ", ".join(f"{shape} ({count:,})" for shape, count in info["shapes"].items()))
    say(
        f"tokens   {manifest.tokens:,}, with loss on {manifest.loss_tokens:,} "
        f"({manifest.loss_tokens / manifest.tokens:.0%}); the longest sample has {longest:,}"
    )
    say(f"shards   {len(manifest.shards):,} in {redact(out)}, {megabytes:,.1f} MiB")
    if report.reused_parts:
        say(f"resumed  {report.reused_parts:,} parts of an earlier run were kept")
    if info["unused_columns"]:
        say(f"unused   {', '.join(map(repr, info['unused_columns']))}; see --map and --keep")
    if report.first_reject:
        say(f"rejects  in {redact(join(out, REJECTS_NAME))}; the first is at {report.first_reject}")
    for note, count in info["notes"].items():
        say(f"note     in {count:,} of {info['written']:,} samples, {note}")
    for remark in report.remarks[:10]:
        say(f"note     {remark}")
    if len(report.remarks) > 10:
        say(f"note     and {len(report.remarks) - 10:,} more notes about files")
