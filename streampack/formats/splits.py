"""A dataset's splits, by its file names or as Energon lists them, so that test data is not trained on."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import yaml

from streampack.errors import ConfigError, InputError, Option, ShardError
from streampack.storage.compression import without_transport_gzip
from streampack.storage.files import Storage
from streampack.storage.listing import expand_braces
from streampack.storage.urls import join, redact, stays_inside

META_FOLDER = ".nv-meta"
ALL = "all"  # in place of a split's name
_PARSERS = {f"{META_FOLDER}/split.yaml": yaml.safe_load, f"{META_FOLDER}/split.json": json.loads}


@dataclass
class EnergonSplit:
    shards: list[str]
    excluded_keys: dict[str, set[str]] = field(default_factory=dict)


def no_splits(folder: str, split: str | None) -> ConfigError:
    url = join(folder, next(iter(_PARSERS)))
    return ConfigError(
        Option("data.split") + f" is {split!r}, but there is no {redact(url)}. Leave the key out."
    )


def read_energon_split(folder: str, split: str | None, storage: Storage) -> EnergonSplit | None:
    """Return None if Energon did not prepare the folder. Its dataset.yaml names code, and is not read."""
    for name in _PARSERS:
        url = join(folder, name)
        if (data := storage.read_if_present(url, confirm_end=True)) is not None:
            break
    else:
        return None
    try:
        described = _PARSERS[name](without_transport_gzip(data))  # type: ignore[operator]
        parts = {
            part: [str(pattern) for pattern in shards] for part, shards in described["split_parts"].items()
        }
        excluded = {
            each for pattern in described.get("exclude") or () for each in expand_braces(str(pattern))
        }
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ShardError(f"{redact(url)} is damaged ({error!r}). Run `energon prepare` again.") from None
    if (split := split or "train") == ALL and ALL not in parts:
        parts[ALL], excluded = sorted({pattern for patterns in parts.values() for pattern in patterns}), set()
    if split not in parts:
        raise ConfigError(
            Option("data.split") + f" is {split!r}, but {redact(url)} has only {', '.join(map(str, parts))}."
        )
    names = [each for pattern in parts[split] for each in expand_braces(pattern) if each not in excluded]
    if (outside := next((each for each in names if not stays_inside(each)), None)) is not None:
        raise ShardError(f"{redact(url)} names {outside!r}, outside its folder. Run `energon prepare` again.")
    result, known = EnergonSplit(names), set(names)
    for entry in excluded:
        for slash in re.finditer("/", entry):
            if entry[: slash.start()] in known:
                result.excluded_keys.setdefault(entry[: slash.start()], set()).add(entry[slash.end() :])
    return result


_SYNONYMS = {
    "val": "validation",
    "valid": "validation",
    "dev": "validation",
    "eval": "validation",
    "training": "train",
}
_WORD = r"(train|training|test|validation|valid|val|dev|eval)"
_FOLDER = re.compile(rf"{_WORD}(_\w+)?")
# As the Hugging Face Hub names its files.
_NUMBERED = re.compile(r"(\w+)-\d{5}-of-\d{5}\b")
_IN_NAME = re.compile(rf"(?<![a-z]){_WORD}(?![a-z])")


def split_of(name: str) -> str | None:
    """Return the split that a file's path inside its dataset speaks of."""
    *folders, file = name.lower().split("/")
    for folder in folders:
        if _FOLDER.fullmatch(folder):
            return folder
    numbered = _NUMBERED.match(file)
    if numbered and _FOLDER.fullmatch(numbered[1]):
        return numbered[1]
    word = _IN_NAME.search(file.partition(".")[0])
    return word[1] if word else None


def choose_split(
    names: Sequence[str],
    wanted: str | None,
    key: str,
    owner: str,
    remarks: list[str],
    *,
    by_folder: bool = False,
    is_declared: bool = False,
) -> list[str]:
    """Return the files of one split, by their paths inside the dataset. The option `key` chooses it.

    Where the dataset itself declares its splits, the default is `train`. Where only names suggest them, the
    user must choose. With `by_folder`, each folder is a split, as `save_to_disk` makes them.
    """
    if wanted == ALL:
        return list(names)
    splits = {name: name.partition("/")[0] if by_folder else split_of(name) for name in names}
    present = sorted(set(filter(None, splits.values())))
    if wanted is None and len(present) < 2:
        if present and None in splits.values() and _canonical(present[0]) != "train":
            remarks.append(
                f"{owner}: some files are named as {present[0]} data, and are written with the others"
            )
        return list(names)
    is_declared |= by_folder or all(_NUMBERED.match(name.rpartition("/")[2]) for name in names)
    if wanted is None and not (is_declared and "train" in present):
        first = next((split for split in present if split.startswith("train")), present[0])
        raise InputError(
            f"{owner} holds the splits {', '.join(present)}. Choose one, as in "
            + Option(key, first)
            + "; or read them all, with "
            + Option(key, ALL)
            + "."
        )
    wanted = wanted or "train"
    chosen = [name for name, split in splits.items() if split and _canonical(split) == _canonical(wanted)]
    if not chosen and (present or wanted != "train"):
        raise InputError(
            f"{owner} has no split {wanted!r}; it has {', '.join(present) or 'none'}. Name another."
        )
    if chosen and len(chosen) < len(names):
        others = sorted(
            {
                split or "none"
                for split in splits.values()
                if not split or _canonical(split) != _canonical(wanted)
            }
        )
        remarks.append(
            f"{owner}: only the split {wanted} is read, and {len(names) - len(chosen):,} files of others "
            f"({', '.join(others)}) are not; see " + Option(key)
        )
    return chosen or list(names)


def _canonical(split: str) -> str:
    return _SYNONYMS.get(split.lower(), split.lower())
