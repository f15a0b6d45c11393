"""Job arrays: each job writes a share of the inputs into one folder, and `merge` makes them a dataset.

If there are at least as many files as jobs, each job takes an equal number of whole files, whatever their
sizes, and the dataset has the same order as if one job had written it. With fewer files, each job reads all
of them and takes its share of the records. Either way, a record gets the key that a single job would give it.

`merge` compares the jobs' inputs by name, and local ones also by size. A folder has one array at a time, so a
part replaces any earlier one of its number.
"""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError
from xxhash import xxh3_64_hexdigest

from streampack import __version__
from streampack.base.waiting import in_threads
from streampack.errors import ConfigError, InputError, ShardError
from streampack.formats.manifest import Manifest, TokenizerInfo
from streampack.formats.names import ARRAY_JOBS_FOLDER
from streampack.formats.tar.folder import Folder
from streampack.storage.files import MissingFileError, Storage
from streampack.storage.urls import absolute, join, redact
from streampack.write import appending
from streampack.write.build import Preparation
from streampack.write.destination import Mode
from streampack.write.inputs.files import Input
from streampack.write.part import Part
from streampack.write.publish import JobOutput, publish, tally_of
from streampack.write.rejects import first_reject, rejects_of
from streampack.write.staging import ARRAY, DONE_NAME, Staging, task_url
from streampack.write.summary import JobResult

_MAX_TASKS = 1_000_000
_THREADS = 8


class ArrayTask(NamedTuple):
    number: int  # from 0
    total: int

    @classmethod
    def parse(cls, text: str) -> "ArrayTask":
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
        if not match or not 1 <= int(match[2]) <= _MAX_TASKS:
            raise ConfigError(
                f"--part takes I/N, such as 0/8 for the first of 8 jobs, but was given {text!r}."
            )
        number, total = int(match[1]), int(match[2])
        if number > total:
            raise ConfigError(
                f"--part is {text}, but these parts are 0 to {total - 1}, or else 1 to {total}."
            )
        return cls(number % total, total)  # so that an array may count from 0 or from 1

    def files(self, count: int) -> range | None:
        """Return its run of the input files.

        None if they are too few, so that the jobs take records in turn.
        """
        if count < self.total:
            return None
        return range(self.number * count // self.total, (self.number + 1) * count // self.total)


WHOLE = ArrayTask(0, 1)


class Receipt(BaseModel):
    """What a job leaves once its shards have their final names."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    total: int
    mode: Mode
    state: str  # of the folder, when it began
    settings: dict[str, str]  # what all jobs must agree on
    tokenizer: TokenizerInfo | None
    index_columns: tuple[str, ...]
    per_token: tuple[str, ...]
    inputs: tuple[str, ...]  # only the first job lists them
    seen: int | None  # all records of the inputs, if it took its own in turn with the others
    parts: tuple[Part, ...]


def settings_of(inputs: Sequence[Input], preparation: Preparation) -> dict[str, str]:
    files = repr([(each.name, each.size, sorted(each.excluded_keys)) for each in inputs])
    settings = {
        "Streampack": __version__,
        "the inputs": f"{len(inputs):,} from {inputs[0].name} on (names and sizes: {_digest(files)})",
        "the tokenizer": "none",
    }
    if tokenizer := preparation.tokenizer:
        settings["the tokenizer"] = tokenizer.info.fingerprint
        settings["the template"] = _digest(tokenizer.rules)
    if processor := preparation.processor:
        settings["the processor"] = _digest(processor.model_dump_json())
    options = preparation.config.model_dump(exclude={"tokenizer", "processor", "chat_template"})
    # A receipt lies in the dataset's folder, and each job may have signed a URL for itself.
    options["picture_root"] = tuple(map(redact, preparation.config.picture_root))
    options |= {
        name: value
        for name in ("dtype", "eos_token_id", "repeated_eos")
        if (value := getattr(preparation.token_file_options, name)) is not None
    }
    return settings | {f"the option {name}": repr(value) for name, value in options.items()}


def _digest(text: str) -> str:
    return xxh3_64_hexdigest(text.encode(errors="surrogatepass"))


def merge_mark(settings: dict[str, str], total: int) -> dict[str, int | str]:
    """Return what a manifest notes of the last array that wrote to it."""
    return {"parts": total, "job": _digest(repr(sorted(settings.items())))}


def merge(out: str, expected: int, storage: Storage) -> JobResult:
    """It moves no shard, and changes nothing unless all parts are finished and agree."""
    folder = absolute(out)
    shown, receipts = redact(folder), _receipts(folder, storage)
    if (done := _merged_already(folder, receipts, expected, storage)) is not None:
        return JobResult(done, ["its parts were merged before"])
    ordered = _check_complete(receipts, expected, folder)
    first, parts = ordered[0], [part for receipt in ordered for part in receipt.parts]
    _check_agreement(ordered)
    rejects = [url for at, each in enumerate(ordered) for url in rejects_of(task_url(folder, at), each.parts)]
    reject, tally = first_reject(rejects, storage), tally_of(parts)
    if first.seen not in (None, tally.written + tally.rejected):
        raise InputError(
            f"The inputs have {first.seen:,} records, but the parts in {shown} took "
            f"{tally.written + tally.rejected:,}. Run all again, with the same files and libraries."
        )
    if not tally.written:
        raise InputError(
            f"No part in {shown} wrote a sample." + (" The first reject is at " + reject if reject else "")
        )

    def check_receipts() -> None:
        if repr(_receipts(folder, storage)) != repr(receipts):  # as text, since a pad value may be NaN
            raise InputError(
                f"A part in {shown} was run again during the merge. Merge again when it has ended."
            )

    staging = _staging(folder, first.mode, storage)
    try:
        if stale := [at for at, each in enumerate(ordered) if each.state != staging.destination.state]:
            raise InputError(
                f"The dataset in {shown} has changed since {_parts(stale)} began. Run them again."
            )
        _check_files(ordered, folder, storage)
        written = JobOutput(
            parts,
            first.tokenizer,
            first.index_columns,
            first.per_token,
            appending.earlier_inputs(staging.destination.base, folder, storage),
            first.inputs,
            rejects,
            {"merged": merge_mark(first.settings, expected)},
        )
        return dataclasses.replace(publish(written, staging, storage, check_receipts), first_reject=reject)
    except InputError as error:
        raise InputError(
            str(error) + f" To give the parts up, delete {redact(join(folder, ARRAY_JOBS_FOLDER))}."
        ) from None
    finally:
        staging.release()


def _staging(folder: str, mode: Mode, storage: Storage) -> Staging:
    return Staging(folder, storage, overwrite=mode == "overwrite", append=mode == "append", job=ARRAY)


def _receipts(folder: str, storage: Storage) -> dict[int, Receipt | None]:
    """Return the receipt of each job that has begun; None if it has not finished."""

    def read(number: int) -> Receipt | None:
        with contextlib.suppress(MissingFileError, ValidationError):
            return Receipt.model_validate_json(storage.read(join(task_url(folder, number), DONE_NAME)))
        return None

    numbers = [
        int(name) for name in storage.entries(join(folder, ARRAY_JOBS_FOLDER)).folders if name.isdecimal()
    ]
    receipts = zip(numbers, in_threads(read, numbers, _THREADS), strict=True)
    # Some object stores keep a folder whose files are gone.
    return {number: each for number, each in receipts if each or storage.list(task_url(folder, number))}


def _merged_already(
    folder: str, receipts: dict[int, Receipt | None], expected: int, storage: Storage
) -> Manifest | None:
    """Return the dataset, if an earlier merge wrote its manifest. What that one left is cleared away."""
    dataset = Folder(folder, storage, {})
    try:
        manifest = dataset.manifest if dataset.manifest_beside else None
    except ShardError:  # the parts may be there to replace it
        return None
    mark = manifest.info.get("merged", {}) if manifest else {}
    if manifest is None or mark.get("parts") != expected:
        return None
    finished, listed = [each for each in receipts.values() if each], {each.name for each in manifest.shards}
    names = {shard.name for each in finished for part in each.parts for shard in part.shards}
    if receipts and not (names and names <= listed):
        return None
    if receipts:
        _staging(folder, "overwrite", storage).tidy()
    return manifest


def _parts(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 20:,} more" if len(numbers) > 20 else ""
    return f"part{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:20]))}{more}"


def _check_complete(receipts: dict[int, Receipt | None], expected: int, folder: str) -> list[Receipt]:
    shown = redact(folder)
    if not receipts:
        raise InputError(
            f"{shown} holds no parts to merge. Write them with `streampack write --part I/{expected}`."
        )
    for number, receipt in sorted(receipts.items()):
        if (receipt and receipt.total != expected) or number >= expected:
            written = f"was written as {number}/{receipt.total}" if receipt else "has begun"
            fix = (
                f"delete {redact(task_url(folder, number))}"
                if number >= expected
                else f"run it again as {number}/{expected}"
            )
            raise InputError(
                f"Part {number} in {shown} {written}, but --expect is {expected}. Check that, or {fix}."
            )
    missing = [number for number in range(expected) if number not in receipts]
    unfinished = [number for number, receipt in sorted(receipts.items()) if receipt is None]
    if missing or unfinished:
        problems = {"missing": missing, "unfinished, or still at work": unfinished}
        what = "; ".join(f"{problem}: {_parts(numbers)}" for problem, numbers in problems.items() if numbers)
        raise InputError(
            f"{shown} cannot be merged ({what}). Run `streampack write --part I/{expected}` for each, and "
            f"merge again. Part 0 is also called {expected}."
        )
    return [receipt for _, receipt in sorted(receipts.items()) if receipt]


def _check_agreement(receipts: Sequence[Receipt]) -> None:
    def facts(receipt: Receipt) -> dict[str, str]:
        return {"the mode": receipt.mode, **receipt.settings, "the count of records": str(receipt.seen)}

    first = facts(receipts[0])
    for number, other in enumerate(map(facts, receipts)):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise InputError(
                    f"Parts 0 and {number} differ in {name}: {first.get(name)} against {other.get(name)}. "
                    "Run the wrong one again, with the same command as the others."
                )
    fields = {
        f"part {number}": {file: field for part in receipt.parts for file, field in part.fields.items()}
        for number, receipt in enumerate(receipts)
        if any(part.shards for part in receipt.parts)
    }
    appending.check_per_token(fields, receipts[0].per_token)


def _check_files(receipts: Sequence[Receipt], folder: str, storage: Storage) -> None:
    shards = [(at, shard) for at, each in enumerate(receipts) for part in each.parts for shard in part.shards]
    present = set(storage.list(folder))

    def is_whole(at: int) -> bool:
        shard = shards[at][1]
        return present.issuperset(shard.files) and storage.size(join(folder, shard.name)) == shard.size

    for (number, shard), whole in zip(
        shards, in_threads(is_whole, range(len(shards)), _THREADS), strict=True
    ):
        if not whole:
            raise InputError(
                f"{shard.name} in {redact(folder)}, or a file beside it, is missing or cut. Run part "
                f"{number} again."
            )
