"""The splits of a folder that Energon prepared."""

import json
import re
from dataclasses import dataclass, field

import yaml

from streampack.errors import ConfigError, ShardError
from streampack.storage.files import MissingFileError, Storage
from streampack.storage.patterns import expand_braces
from streampack.storage.urls import is_http, join, redact

SPLIT_FILES = (".nv-meta/split.yaml", ".nv-meta/split.json")


@dataclass
class EnergonSplit:
    shards: list[str]
    excluded_keys: dict[str, set[str]] = field(default_factory=dict)


def read_energon_split(folder: str, split: str | None, storage: Storage) -> EnergonSplit | None:
    """One split of a folder that Energon prepared. Its dataset.yaml names code, and is not read."""
    if is_http(folder) and split is None:
        return None
    url = join(folder, SPLIT_FILES[0])
    try:
        try:
            described = yaml.safe_load(storage.read(url))
        except MissingFileError:
            text, url = storage.read(join(folder, SPLIT_FILES[1])), join(folder, SPLIT_FILES[1])
            described = json.loads(text)
        parts = {
            name: [str(pattern) for pattern in shards] for name, shards in described["split_parts"].items()
        }
        excluded = {
            name for pattern in described.get("exclude") or () for name in expand_braces(str(pattern))
        }
    except MissingFileError:
        if split is None:
            return None
        raise ConfigError(
            f"data.split is {split!r}, but there is no {redact(url)}. Leave the key out."
        ) from None
    except (yaml.YAMLError, json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise ShardError(f"{redact(url)} is damaged ({error!r}). Run `energon prepare` again.") from None
    if (split := split or "train") not in parts:
        raise ConfigError(
            f"data.split is {split!r}, but {redact(url)} has only {', '.join(map(str, parts))}."
        )
    names = [name for pattern in parts[split] for name in expand_braces(pattern) if name not in excluded]
    result, known = EnergonSplit(names), set(names)
    for entry in excluded:
        for slash in re.finditer("/", entry):
            if entry[: slash.start()] in known:
                result.excluded_keys.setdefault(entry[: slash.start()], set()).add(entry[slash.end() :])
    return result
