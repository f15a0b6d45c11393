"""Validation errors in words: the key's path, its value, and the nearest right key or choice."""

import difflib
import re
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Any, get_args

from streampack.config.prepare import PrepareConfig
from streampack.config.refusals import show, why_refused
from streampack.config.schema import Config, PhaseConfig, SourceConfig
from streampack.config.section import Section
from streampack.errors import Option, did_you_mean

LOOK_ALIKES = (
    " Two keys look alike. data.max_samples_per_sequence sets only the read order: how many samples in a "
    "row come from one shard. packing.max_sequences_per_bin caps how many samples go into one pack."
)


def _paths(model: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        for kind in (
            get_args(field.annotation) if isinstance(field.annotation, UnionType) else [field.annotation]
        ):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _paths(kind, f"{prefix}{name}.")


KEYS = tuple(_paths(Config))
_SOURCE_KEYS = [key for key in SourceConfig.model_fields if key != "dataset"]


def _unknown_key(location: tuple[Any, ...], value: Any) -> str:
    section, name = ".".join(map(str, location[:-1])), str(location[-1])
    path = ".".join(map(str, location))
    problem = f"{path} is not a setting (it is {show(path, value)})."
    if section.startswith("data.sources.") and section.endswith(".prepare"):
        return problem + did_you_mean(name, PrepareConfig.model_fields)
    if section.startswith("data.sources."):
        return problem + (
            did_you_mean(name, SourceConfig.model_fields)
            or f" The keys of a source are {', '.join(_SOURCE_KEYS)}."
        )
    if section.startswith("data.phases."):
        keys = PhaseConfig.model_fields
        return problem + (did_you_mean(name, keys) or f" The keys of a phase are {', '.join(keys)}.")
    options = {option.flag: option for option in map(Option, KEYS) if option.key.startswith("prepare.")}
    if section == "prepare" and (meant := options.get("--" + name.replace("_", "-"))):
        return f"{problem} Did you mean " + meant + "?"
    wanted = name.lower().replace("-", "_").rpartition(".")[2]

    def likeness(key: str) -> float:
        parent, _, leaf = key.rpartition(".")
        ratio = difflib.SequenceMatcher(None, wanted, leaf).ratio()
        if len(wanted) > 3 and wanted in leaf:
            ratio = max(ratio, 0.7)
        return ratio + 0.1 if parent == section else ratio

    nearest = max(KEYS, key=likeness)
    if nearest.rpartition(".")[2] == name:
        problem += f" It belongs at {nearest}."
    elif likeness(nearest) >= 0.6:
        problem += f" Did you mean {nearest}?"
    else:
        siblings = [key.rpartition(".")[2] for key in KEYS if key.rpartition(".")[0] == section]
        problem += f" The keys here are {', '.join(siblings)}."
    if re.search(r"(sample|seq)\w*_per_(seq|bin|pack|sam|sh)", wanted + nearest):
        problem += LOOK_ALIKES
    return problem


def explain(error: Mapping[str, Any], origins: Mapping[str, str]) -> str:
    """One of pydantic's errors as a sentence. `origins` gives the user's own names for our keys."""
    location, kind, value = error["loc"], error["type"], error["input"]
    path = ".".join(str(part) for part in location if part != "[key]")
    if kind == "extra_forbidden":
        return _unknown_key(location, value)
    if kind == "missing":
        path = "packing.max_input_seq_length" if path == "packing" else path
        return f"{origins.get(path, path)} is required."
    if kind == "value_error" and len(location) < 2:
        return str(error["msg"]).removeprefix("Value error, ") + "."
    return origins.get(path, path) + why_refused(path, error)
