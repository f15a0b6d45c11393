"""Whether new records may join a dataset, and what its manifest then says of them all."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from streampack.errors import ConfigError, InputError, Option
from streampack.formats.manifest import Manifest, TokenizerInfo
from streampack.formats.names import INDEX_SUFFIX
from streampack.formats.samples.fields import Field
from streampack.formats.samples.masks import FIELD_MASKS
from streampack.formats.samples.weights import LOSS_WEIGHT
from streampack.formats.tar.folder import IndexedShard, open_index
from streampack.media.kinds import KINDS, plurals
from streampack.media.processor import ProcessorInfo
from streampack.records.checks import listed
from streampack.records.shapes.content import TOKEN_SHAPE
from streampack.storage.files import Storage
from streampack.storage.urls import join
from streampack.write.build import Preparation
from streampack.write.inputs.files import STDIN_NAME
from streampack.write.summary import Tally

_INPUT_NUMBER = re.compile(rb"\0(\d{1,5})-\d{9}")
_APART = "or write to another folder"


def earlier_inputs(base: Manifest | None, folder: str, storage: Storage) -> list[str | None]:
    """Return a name or None for each input number that keys may have.

    New inputs take the numbers after these.
    """
    if base is None:
        return []
    if isinstance(inputs := base.info.get("inputs"), list):
        return inputs
    highest = 1
    for entry in base.shards:  # a program chose these keys, or the list of inputs was lost
        url = join(folder, entry.name)
        with open_index(IndexedShard(url, join(folder, entry.name + INDEX_SUFFIX), entry), storage) as index:
            offsets, keys = index.keys()
        numbers = set(_INPUT_NUMBER.findall(np.insert(keys, offsets[:-1], 0).tobytes()))
        highest = max([highest, *map(int, numbers)])
    return [None] * highest


def has_conversations(info: Mapping[str, Any]) -> bool:
    """Whether any record that was written may have gone through a template."""
    return not info.get("shapes", {}).keys() <= {"text", "segments", TOKEN_SHAPE}


def check_options(base: Manifest, preparation: Preparation, shown: str) -> None:
    """Refuse options that do not fit the dataset, before any record is read."""
    _check_tokenizer(base, preparation.tokenizer_info, shown)
    _check_columns(base, preparation.config.index_columns, shown)
    _check_processor(base, preparation.processor, shown)


def _check_tokenizer(base: Manifest, tokenizer: TokenizerInfo | None, shown: str) -> None:
    old = base.tokenizer
    if (old and old.fingerprint) != (tokenizer and tokenizer.fingerprint):
        theirs, ours = (
            f"the tokenizer {each.name} ({each.fingerprint[:12]})" if each else "no tokenizer"
            for each in (old, tokenizer)
        )
        raise ConfigError(
            f"{shown} was written with {theirs}, and these records would be with {ours}. Pass the same "
            + Option("prepare.tokenizer")
            + f", {_APART}."
        )
    # A release that noted the vocabulary also noted the templates, so there None means that it used none.
    is_known = old and (old.chat_templates or (old.vocabulary and has_conversations(base.info)))
    if old and tokenizer and is_known and old.chat_templates != tokenizer.chat_templates:
        raise ConfigError(
            f"The conversations in {shown} were written with another chat template. Pass the same "
            + Option("prepare.chat_template")
            + f", {_APART}."
        )


def _check_columns(base: Manifest, columns: Collection[str], shown: str) -> None:
    if unknown := [name for name in columns if name not in base.columns]:
        raise ConfigError(
            f"{shown} has no column {unknown[0]!r}, so its samples would lack it. Add it to them first, with "
            "`streampack index --column` or `--columns-from`, or leave it out of "
            + Option("prepare.index_columns")
            + "."
        )
    written = [name for name in base.info.get("index_columns", ()) if name in base.columns]
    if not set(written) <= set(columns):
        raise ConfigError(
            f"{shown} was written with the columns {listed(written)}, and the new samples would lack some. "
            f"Pass " + Option("prepare.index_columns", written) + "."
        )


def _check_processor(base: Manifest, processor: ProcessorInfo | None, shown: str) -> None:
    held = plurals(kind for kind in KINDS if base.span_count(kind))
    if base.processor and processor and (difference := base.processor.difference(processor)):
        raise ConfigError(
            f"The {held} in {shown} were written with another processor: {difference}. Pass the same "
            + Option("prepare.processor")
            + f", {_APART}."
        )
    if held and not base.processor:
        raise ConfigError(f"{shown} has lost the record of its {held}' processor. Write it again.")


def check_per_token(fields: Mapping[str, Mapping[str, Field]], optional: Collection[str]) -> None:
    """As within one job, all must have the same per-token fields, unless `per_token` lets them lack some.

    Any may lack masks and weights, whose absence has a meaning.
    """
    excused = {f"{name}.npy" for name in (*optional, *FIELD_MASKS, LOSS_WEIGHT)}
    required = {
        owner: {file for file, field in each.items() if field.kind == "token"} - excused
        for owner, each in fields.items()
    }
    for file in sorted(set().union(*required.values())):
        if lacking := [owner for owner, files in required.items() if file not in files]:
            having = next(owner for owner, files in required.items() if file in files)
            name = file.removesuffix(".npy")
            raise InputError(
                f"The per-token field {name!r} is in {having} but not in {lacking[0]}. To pad it where it is "
                f"missing, pass " + Option("prepare.per_token", [name]) + "."
            )


def check_repeats(
    base: Manifest, earlier: Sequence[str | None], info: Mapping[str, Any], shown: str
) -> list[str]:
    """Refuse an input that the dataset has already. Returns remarks on those that it may have in part."""
    known = base.info.get("contents", {})
    numbers = {total: int(number) for number, total in known.items()}
    by_name = {name: str(number) for number, name in enumerate(earlier, 1) if name not in (None, STDIN_NAME)}
    remarks = []
    for number, total in info["contents"].items():
        name = info["inputs"][int(number) - len(earlier) - 1]
        if total in numbers:
            first = earlier[numbers[total] - 1]
            raise InputError(
                f"{shown} already holds {f'the records of {name}' if name else 'these records'}, as its "
                f"input {numbers[total]}{f' ({first})' if first else ''}. Nothing was appended. To see "
                "records more often, give their source more weight."
            )
        if name in by_name and by_name[name] not in known:
            raise InputError(
                f"{shown} already has an input named {name}, and no digest to tell it from this one. Nothing "
                "was appended. If the file now holds other records, give it another name."
            )
        if name in by_name:
            remarks.append(
                f"an input named {name} was written before; records that both have are there twice"
            )
    return remarks


def joined_tokenizer(base: Manifest, tokenizer: TokenizerInfo | None) -> TokenizerInfo | None:
    if base.tokenizer is None or tokenizer is None:
        return None
    chats = base.tokenizer if base.tokenizer.chat_templates else tokenizer
    return dataclasses.replace(
        base.tokenizer, chat_templates=chats.chat_templates, template_variables=chats.template_variables
    )


def joined_info(base: Manifest, earlier: Sequence[str | None], added: Mapping[str, Any]) -> dict[str, Any]:
    """Another program's shards count as records that were written."""
    old = Tally(written=base.samples).as_info() | base.info
    if not old["by_input"] and len(earlier) == 1:
        old["by_input"] = {"1": [base.samples, base.tokens, base.loss_tokens]}
    tally = Tally()
    tally.add(old)
    tally.add(added)
    return {**base.info, **added, **tally.as_info(), "inputs": [*earlier, *added["inputs"]]}
