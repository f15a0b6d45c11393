"""Raw files as a source. They become shards in the cache, once, before the catalog opens."""

import dataclasses
import functools
import os
import shutil

from streampack.base.console import progress_bar, say
from streampack.catalog.prepared import Lease, is_whole, prepared_folder, writing_turn
from streampack.catalog.recipe import RecipeFinder
from streampack.config.prepare import PICTURE_OPTIONS, PrepareConfig, as_settings, check_picture_options
from streampack.config.schema import Config, SourceConfig
from streampack.errors import ConfigError, InputError, StreampackError
from streampack.formats.manifest import MANIFEST_NAME
from streampack.formats.samples.tokens import files_for
from streampack.formats.splits import ALL
from streampack.formats.tar.folder import Folder
from streampack.formats.tar.names import is_shard_name
from streampack.records.shapes.recognise import ShapeReader
from streampack.records.tokenizers.tokenizer import Tokenizer, tokenizer_of
from streampack.storage.files import DeniedError, Storage
from streampack.storage.urls import absolute, join, redact, split
from streampack.write.build import Preparation
from streampack.write.inputs.formats import InputReader, holds_other_records
from streampack.write.inputs.listing import FORMAT_OF_EXTENSION, Input, find_inputs
from streampack.write.job import write_dataset
from streampack.write.summary import summary_lines


@dataclasses.dataclass(frozen=True)
class Workforce:
    """A loader starts no processes, so it needs no `__main__` guard. The tokenizer has threads."""

    processes: int = 1
    ray_address: str | None = None


def prepare_source(
    source: SourceConfig, config: Config, storage: Storage, workforce: Workforce
) -> Lease | None:
    """The source's shards in the cache, written now if they are not there. None if it is shards already."""
    if config.prepare is None and source.prepare is None:
        if source.dataset is not None:
            raise needs_section(source.path)
        return None
    own = (
        {name: getattr(source.prepare, name) for name in source.prepare.model_fields_set}
        if source.prepare
        else {}
    )
    if own.get("processor") is not None:  # each takes the place of the other
        own.setdefault("tokenizer", None)
    elif own.get("tokenizer") is not None:
        own = {name: PrepareConfig.model_fields[name].default for name in PICTURE_OPTIONS} | own
    options = (config.prepare or PrepareConfig()).model_copy(update=own)
    if source.prepare is None and source.dataset is None and _is_shards(source.path, config, storage):
        return None
    if source.dataset is None and options.format is None and _is_token_files(source.path, storage):
        if source.prepare is None:
            return None
        raise ConfigError(
            f"{redact(source.path)} is read in place, so the source's own prepare section has no effect. "
            "Remove it, or convert the files with `streampack write`."
        )
    try:
        return _prepared(source, options, options.split or config.data.stored_split, storage, workforce)
    except (ConfigError, InputError) as error:
        raise type(error)(as_settings(str(error))) from None


def _prepared(
    source: SourceConfig,
    options: PrepareConfig,
    wanted_split: str | None,
    storage: Storage,
    workforce: Workforce,
) -> Lease:
    check_picture_options(options)
    remarks: list[str] = []
    if source.dataset is not None:
        inputs = [Input(source.path, dataset=source.dataset)]
    else:
        inputs = find_inputs([source.path], storage, storage.cache_dir, remarks, wanted_split)
    if any(each.is_pipe for each in inputs):
        raise ConfigError(f"{redact(source.path)} can be read only once. Run `streampack write` on it first.")

    @functools.cache
    def tokenizer() -> Tokenizer | None:
        return tokenizer_of(options)

    finder, name = RecipeFinder(storage), redact(source.path)
    recipe = finder.recipe(inputs, options, tokenizer)
    lease = Lease(folder := prepared_folder(storage.cache_dir, recipe.key), recipe.short())
    if is_whole(folder):
        return lease
    with writing_turn(folder, lambda: say(f"Waiting for another process to prepare {name}.", stderr=True)):
        if is_whole(folder):
            return lease
        if os.path.exists(join(folder, MANIFEST_NAME)):
            shutil.rmtree(folder)
        say(f"Preparing {name}. Later runs will find it in the cache.", stderr=True)
        with progress_bar("records") as progress:
            result = write_dataset(
                inputs,
                folder,
                Preparation(options, storage, tokenizer()),
                **dataclasses.asdict(workforce),
                progress=progress,
                before_publishing=lambda: _check_unchanged(
                    finder.recipe(inputs, options, tokenizer) == recipe, name
                ),
            )
        for line in summary_lines(dataclasses.replace(result, remarks=remarks + result.remarks), folder):
            say(as_settings(line), stderr=True)
    return lease


def _check_unchanged(is_unchanged: bool, name: str) -> None:
    if not is_unchanged:
        raise InputError(
            f"{name}, or a picture or the tokenizer, changed while it was being prepared. Start again."
        )


def _data_files(path: str, storage: Storage) -> list[Input]:
    return find_inputs([path], storage, storage.cache_dir, [], ALL)


def _is_tar(source: Input) -> bool:
    return FORMAT_OF_EXTENSION.get(source.extension) == "tar" or is_shard_name(
        source.short_name.rpartition("/")[2]
    )


def _is_shards(path: str, config: Config, storage: Storage) -> bool:
    """Whether the path has tars with token ids, going by a manifest or by the first sample."""
    if Input(path).extension not in FORMAT_OF_EXTENSION and _lists_tokens(path, storage):
        return True
    try:
        first = next(filter(_is_tar, _data_files(path, storage)), None)
    except InputError:
        return False  # it is met again, and reported
    if first is None or _lists_tokens(split(absolute(first.url))[0], storage):
        return first is not None
    fields = {str(role): name for role, name in config.data.fields.items()}
    wanted = {file.removesuffix(".npy") for file in files_for("input_ids", fields)}
    record = next(InputReader(storage, PrepareConfig(), ShapeReader(PrepareConfig()), []).read(first), None)
    return record is None or not wanted.isdisjoint(name.lower().removesuffix(".npy") for name in record.value)


def _is_token_files(path: str, storage: Storage) -> bool:
    """Arrow files do not count: with a `prepare` section, they are prepared."""
    if Input(path).extension in FORMAT_OF_EXTENSION:
        return False
    try:
        files = _data_files(path, storage)
    except InputError:
        return False
    return all(each.may_be_token_file for each in files) and not holds_other_records(files[0], storage)


def _lists_tokens(folder: str, storage: Storage) -> bool:
    try:
        manifest = Folder(absolute(folder), storage, {}).manifest
    except DeniedError:
        return False
    return manifest is not None and manifest.tokens > 0


def is_raw(path: str, storage: Storage) -> bool:
    """For a path that could not be opened as shards: whether it has data files, and no tar among them."""
    try:
        files = _data_files(path, storage)
    except StreampackError:
        return False
    return not any(map(_is_tar, files)) and any(each.extension in FORMAT_OF_EXTENSION for each in files)


def needs_section(path: str) -> ConfigError:
    return ConfigError(
        f"{redact(path)} is raw data and no shards. To tokenise it at first use, add to the config:\n"
        "  prepare:\n    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct  # your model's\n"
        "For records that are token ids already, `prepare: {}` will do."
    )
