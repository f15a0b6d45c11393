"""Keeping a dataset's test and validation files out of its training data."""

import re
from collections.abc import Sequence

from streampack.errors import InputError
from streampack.formats.tar.energon import ALL
from streampack.formats.tokens.finding import find_token_files
from streampack.storage.files import Storage
from streampack.storage.urls import redact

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
    """The split that a file's path inside its dataset speaks of."""
    *folders, file = name.lower().split("/")
    for folder in folders:
        if _FOLDER.fullmatch(folder):
            return folder
    numbered = _NUMBERED.match(file)
    if numbered and _FOLDER.fullmatch(numbered[1]):
        return numbered[1]
    found = _IN_NAME.search(file.partition(".")[0])
    return found[1] if found else None


def choose_split(
    names: Sequence[str],
    wanted: str | None,
    owner: str,
    remarks: list[str],
    *,
    by_folder: bool = False,
    is_declared: bool = False,
) -> list[str]:
    """The files of one split, by their paths inside the dataset.

    Where the dataset itself declares its splits, the default is `train`. Where only names suggest them, the
    user must choose. With `by_folder`, each folder is a split, as `save_to_disk` makes them.
    """
    if wanted == ALL:
        return list(names)
    splits = {name: name.partition("/")[0] if by_folder else split_of(name) for name in names}
    found = sorted(set(filter(None, splits.values())))
    if wanted is None and len(found) < 2:
        if found and None in splits.values() and _plain(found[0]) != "train":
            remarks.append(
                f"{owner}: some files are named as {found[0]} data, and are written with the others"
            )
        return list(names)
    is_declared |= by_folder or all(_NUMBERED.match(name.rpartition("/")[2]) for name in names)
    if wanted is None and not (is_declared and "train" in found):
        first = next((split for split in found if split.startswith("train")), found[0])
        raise InputError(
            f"{owner} holds the splits {', '.join(found)}. Choose one, as in --split {first}; or pass "
            "--split all."
        )
    wanted = wanted or "train"
    chosen = [name for name, split in splits.items() if split and _plain(split) == _plain(wanted)]
    if not chosen and (found or wanted != "train"):
        raise InputError(
            f"{owner} has no split {wanted!r}; it has {', '.join(found) or 'none'}. Name another."
        )
    if chosen and len(chosen) < len(names):
        others = sorted(
            {split or "none" for split in splits.values() if not split or _plain(split) != _plain(wanted)}
        )
        remarks.append(
            f"{owner}: only the split {wanted} is read, and {len(names) - len(chosen):,} files of others "
            f"({', '.join(others)}) are not; see --split"
        )
    return chosen or list(names)


def token_files_of_split(pattern: str, storage: Storage, wanted: str | None, remarks: list[str]) -> list[str]:
    """Files that are named or matched are all read, unless a split is asked for. Empty if there are none."""
    urls = []
    for found in find_token_files(pattern, storage):
        names = list(found.urls)
        if found.is_folder or wanted is not None:
            names = choose_split(names, wanted, redact(pattern), remarks, by_folder=found.has_split_folders)
        urls += [found.urls[name] for name in names]
    return urls


def _plain(split: str) -> str:
    return _SYNONYMS.get(split.lower(), split.lower())
