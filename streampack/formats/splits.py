"""Keeping a dataset's test and validation files out of its training data."""

import re
from collections.abc import Sequence

from streampack.errors import InputError, Option
from streampack.formats.tar.energon import ALL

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
