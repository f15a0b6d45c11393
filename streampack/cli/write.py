"""`streampack write`: users' files in, indexed shards out."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from streampack.base.console import progress_bar, say
from streampack.cli.describing import Dtype, EosTokenId, description
from streampack.cli.options import Processes, RayAddress, names, pairs, process_count


def _option(metavar: str, text: str, *flags: str, **limits: Any) -> Any:
    return Option(*flags, metavar=metavar, help=text, **limits)


def write(
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Files, folders, patterns or URLs; - for standard input."),
    ],
    out: Annotated[str, _option("DIR", "The folder or URL for the shards.", "--out")],
    tokenizer: Annotated[
        str | None, _option("NAME", "A Hugging Face name or folder, or bytes. Token ids need none.")
    ] = None,
    processor: Annotated[
        str | None,
        _option("NAME", "For pictures, in place of --tokenizer: a vision-language model's name or folder."),
    ] = None,
    picture_setting: Annotated[
        list[str] | None,
        _option("NAME=VALUE", "Change a setting of its image processor, such as max_pixels."),
    ] = None,
    picture_root: Annotated[
        list[str] | None, _option("DIR", "Pictures may lie here, besides in their input's folder.")
    ] = None,
    fetch_pictures: Annotated[
        bool, Option("--fetch-pictures", help="Download the pictures that records give by a web address.")
    ] = False,
    pictures_first: Annotated[
        bool, Option("--pictures-first", help="Put a chat's unmarked pictures before its first question.")
    ] = False,
    chat_template: Annotated[
        str | None, _option("FILE", "A Jinja file to use; none joins prompts and completions as they are.")
    ] = None,
    template_var: Annotated[
        list[str] | None, _option("NAME=VALUE", "A variable for the template, such as enable_thinking=false.")
    ] = None,
    train_on: Annotated[
        str,
        _option("assistant|last|all|each", "Which tokens get loss; each writes a sample for each answer."),
    ] = "assistant",
    side: Annotated[
        str | None,
        _option("chosen|rejected|both", "Which side of preference records to write, or the whole pair."),
    ] = None,
    special_text: Annotated[
        str, _option("keep|strip|reject", "What to do when text spells out a special token.")
    ] = "keep",
    columns: Annotated[
        list[str] | None, _option("FIELD=COLUMN", "Read a field from another column: text=body.", "--map")
    ] = None,
    keep: Annotated[list[str] | None, _option("COLUMN", "Store this column with each sample too.")] = None,
    index_columns: Annotated[
        list[str] | None,
        _option(
            "COLUMN", "Store this column beside the index, to select by.", "--index-columns", "--index-column"
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, _option("KEY", "A column or a key of messages that the samples are right without.")
    ] = None,
    shapes: Annotated[
        list[str] | None, _option("MODULE", "Import this, so that it can register shapes.")
    ] = None,
    split: Annotated[
        str | None, _option("NAME", "The split to read from a folder with several, or all.")
    ] = None,
    per_token: Annotated[
        list[str] | None,
        _option("COLUMN", "It is per-token, even where it is missing or covers only the response."),
    ] = None,
    per_sample: Annotated[
        list[str] | None, _option("COLUMN", "Store it, and never take it for per-token.")
    ] = None,
    pad_value: Annotated[
        list[str] | None, _option("COLUMN=VALUE", "The padding of a per-token column; 0 by default.")
    ] = None,
    vocab_size: Annotated[
        int | None, _option("N", "Check token ids against this, and store them narrowly.", min=1)
    ] = None,
    dtype: Dtype = None,
    eos_token_id: EosTokenId = None,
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
    append: Annotated[bool, Option("--append", help="Add to the dataset that is in DIR.")] = False,
    part: Annotated[
        str | None, _option("I/N", "Be job I of N, from 0 or 1. `streampack merge` joins them.")
    ] = None,
) -> None:
    """Tokenise text, conversations, pictures or token ids into indexed WebDataset shards."""
    from streampack.config.prepare import prepare_config
    from streampack.records.checks import plain_name
    from streampack.storage.files import Storage
    from streampack.write.build import Preparation
    from streampack.write.job import write_dataset
    from streampack.write.portions import Portion
    from streampack.write.summary import summary_lines

    config = prepare_config(
        tokenizer=tokenizer,
        processor=processor,
        picture_settings=_settings("--picture-setting", picture_setting),
        picture_root=picture_root or (),
        fetch_pictures=fetch_pictures,
        pictures_first=pictures_first,
        chat_template=chat_template,
        template_variables=_settings("--template-var", template_var),
        special_text=special_text,
        train_on=train_on,
        side=side,
        columns=pairs("--map", names(columns)),
        keep=names(keep),
        index_columns=names(index_columns),
        ignore=names(ignore),
        shapes=names(shapes),
        split=split,
        per_token=map(plain_name, names(per_token)),
        per_sample=map(plain_name, names(per_sample)),
        pad_values={plain_name(name): value for name, value in _settings("--pad-value", pad_value).items()},
        vocab_size=vocab_size,
        format=input_format,
        encoding=encoding,
        text_unit=text_unit,
        on_error=on_error,
        shuffle=shuffle,
        seed=seed,
        compress=compress,
        max_shard_bytes=max_shard_mb << 20,
        max_shard_samples=max_shard_samples,
    )
    portion = None if part is None else Portion.parse(part)
    preparation = Preparation(config, Storage(), said=description(dtype, eos_token_id, None, {}))
    with progress_bar("records") as progress:
        report = write_dataset(
            inputs,
            out,
            preparation,
            overwrite=overwrite,
            append=append,
            portion=portion,
            processes=process_count(processes),
            ray_address=ray,
            progress=progress,
        )
    for line in summary_lines(report, out):
        say(line)


def _settings(option: str, items: list[str] | None) -> dict[str, Any]:
    return {name: _json_or_text(text) for name, text in pairs(option, items).items()}


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
