"""From a YAML file or a dict, and dotted overrides, to a checked `Config`."""

import dataclasses
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from streampack.base.text import EncodingError, decode_text
from streampack.config import foreign
from streampack.config.explain import explain
from streampack.config.refusals import show
from streampack.config.schema import Config
from streampack.errors import ConfigError, Message

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]

MAX_CONFIG_BYTES = 4 << 20
_MAX_VALUES = 300_000  # aliases can make a small file stand for far more
_MAX_MERGED_KEYS = 1_000_000
_MAX_FILES = 64  # with those that `defaults` names, each as often as it is named
# What web pages and word processors put in the place of spaces, quotes and colons.
_SPACES = "\xa0\u2000-\u200d\u202f\u205f\u2060\u3000\ufeff"
_QUOTES = "\u2018\u2019\u201c\u201d"
_PASTED = re.compile(f"[{_SPACES}{_QUOTES}\uff1a]")
_AS_SYNTAX = re.compile(
    rf"(^|(?<=^-)|(?<=[: ]))[{_SPACES}]|[{_SPACES}](?=$|#)|^[{_QUOTES}](?=.*[{_QUOTES}]$)"
)


class _PastedCharacterError(Exception):
    def __init__(self, line: int, character: str) -> None:
        name = unicodedata.name(character).lower()
        super().__init__(
            f"line {line}: it has a {name} (U+{ord(character):04X}), as text that was pasted from a web page "
            "may. Type the plain character in its place, or delete it."
        )


def _parse(text: str, is_json: bool) -> Any:
    try:
        return json.loads(text) if is_json else yaml.load(text, _Loader)
    except json.JSONDecodeError as error:
        if match := _PASTED.match(text, error.pos):
            raise _PastedCharacterError(error.lineno, match[0]) from None
        raise
    except (yaml.scanner.ScannerError, yaml.parser.ParserError) as error:
        # YAML often notices such a line only at the next one.
        last, lines = error.problem_mark.line if error.problem_mark else 0, text.split("\n")
        for number, line in list(enumerate(lines, 1))[max(last - 1, 0) : last + 1]:
            if match := _PASTED.search(re.split("[\"'#]", line)[0]):
                raise _PastedCharacterError(number, match[0]) from None
        raise


class _Loader(yaml.SafeLoader):
    """Refuses a key that stands twice, where YAML would keep the last without a word.

    `OmegaConf.load` will not do: it refuses users' text that holds `${`, and makes a number of the name 1e3.
    """

    _keys = 0

    def construct_scalar(self, node: Any) -> Any:
        """Inside a name or a sentence such characters are text. Where they stand for syntax, they are not."""
        is_bare = isinstance(node, yaml.ScalarNode) and node.style is None
        if is_bare and (match := _AS_SYNTAX.search(node.value)):
            raise _PastedCharacterError(node.start_mark.line + 1, match[0])
        return super().construct_scalar(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if not getattr(node, "merged", False) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen and key.value != "<<":
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: Any) -> None:
        node.merged = True
        super().flatten_mapping(node)
        self._keys += len(node.value)  # each `<<` copies the keys that it merges, even those it has
        if self._keys > _MAX_MERGED_KEYS:
            raise yaml.MarkedYAMLError(
                problem=f"the file's aliases stand for over {_MAX_MERGED_KEYS:,} keys, which is the limit",
                problem_mark=node.start_mark,
            )


def _plain(tree: Any) -> Any:
    """Returns a copy made of dicts and lists, so that overrides change no alias and no user's object."""
    budget = iter(range(_MAX_VALUES))

    def copy(value: Any, depth: int) -> Any:
        if next(budget, None) is None or depth > 64:
            raise ConfigError(
                f"The config has over {_MAX_VALUES:,} values or 64 levels. Look for a loop of aliases."
            )
        if isinstance(value, BaseModel):
            value = {name: getattr(value, name) for name in value.model_fields_set}
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = dataclasses.asdict(value)
        if isinstance(value, Mapping):
            return {str(key): copy(inner, depth + 1) for key, inner in value.items()}
        return [copy(inner, depth + 1) for inner in value] if isinstance(value, list | tuple) else value

    return copy(tree, 0)


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    for key, value in changes.items():
        replaces = isinstance(value, dict) and value.pop("_override_", False)  # NeMo-RL's mark
        both = isinstance(value, dict) and isinstance(base.get(key), dict) and not replaces
        base[key] = _merge(base[key], value) if both else value
    return base


def _read(path: Path, earlier: list[Path], depth: int = 0) -> dict[str, Any]:
    """`earlier` holds the files that were read for this config, and grows."""
    earlier.append(path)
    if len(earlier) > _MAX_FILES:
        raise ConfigError(
            f"{earlier[0]}: its defaults lead to over {_MAX_FILES} files, which is the limit. Name each once."
        )
    is_folder = os.path.isdir(path)
    if is_folder or path.suffix.lower() in (".jsonl", ".parquet", ".csv", ".tar", ".arrow"):
        raise ConfigError(
            f"{path} is {'a folder' if is_folder else 'data'}, and a config is a YAML file or a dict "
            f"that names it:\n  data: {{sources: {path}}}\n  packing: {{max_input_seq_length: 4096}}"
        )
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path} is over {MAX_CONFIG_BYTES >> 20} MiB, so it is no config file.")
        tree = _parse(decode_text(data), is_json=path.suffix.lower() == ".json")
    except _PastedCharacterError as error:
        raise ConfigError(f"{path}, {error}") from None
    except EncodingError as error:
        raise ConfigError(f"{path}, {error}. Save it as UTF-8 text.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}. Mend the JSON there.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{path}{line}: {error.problem}. Mend the YAML there.{tabs}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"{path} is not readable YAML ({cause}). Save it as UTF-8 text.") from None
    if not isinstance(tree, dict):
        raise ConfigError(f"{path} must hold keys such as data and packing, each with its settings below it.")
    try:
        tree = _plain(tree)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    # A NeMo-RL recipe names the files that it builds on.
    parents = tree.get("defaults")
    parents = parents if isinstance(parents, list) else [parents]
    if parents and all(isinstance(parent, str) and parent.endswith((".yaml", ".yml")) for parent in parents):
        if depth == 8:
            raise ConfigError(f"{path}: its defaults are nested over 8 files deep. Look for a loop.")
        del tree["defaults"]
        inherited: dict[str, Any] = {}
        for parent in parents:
            _merge(inherited, _read(path.parent / parent, earlier, depth + 1))
        tree = _merge(inherited, tree)
    return tree


def _override(tree: dict[str, Any], override: str) -> None:
    path, equals, text = override.partition("=")
    path = path.strip().lstrip("+")
    if not equals or not path:
        raise ConfigError(f"The override {show('', override)} must look like data.seed=1.")
    try:
        value = _plain(yaml.safe_load(text))
    except (yaml.YAMLError, ValueError, RecursionError):
        value = text  # such as a brace pattern
    if path.endswith(("sources", "path", "_dir")) and not isinstance(value, list | dict | None):
        value = value if isinstance(value, str) else text  # a folder may be called 2024
    _assign(tree, path, value)


def _assign(tree: dict[str, Any], path: str, value: Any) -> None:
    node: Any = tree
    *parents, last = path.split(".")
    for depth, part in enumerate([*parents, last]):
        at: Any = int(part) if isinstance(node, list) and part.isdigit() and int(part) < len(node) else part
        if not isinstance(node, dict) and not isinstance(at, int):
            raise ConfigError(f"Cannot override {path}: {'.'.join(parents[:depth])} has no {part!r} in it.")
        if depth == len(parents):
            node[at] = value
        else:
            if isinstance(node, dict) and node.get(at) is None:
                node[at] = {}
            node = node[at]


def _check_multiple(config: Config) -> None:
    multiple = config.packing.make_sequence_length_divisible_by
    widths = {config.key("packing.max_input_seq_length"): config.packing.max_input_seq_length}
    for at, phase in enumerate(config.data.phases):
        widths[f"data.phases.{at}.max_input_seq_length"] = phase.max_input_seq_length or 0
    for key, width in widths.items():
        if width % multiple:
            raise ConfigError(
                f"{config.key('packing.make_sequence_length_divisible_by')} ({multiple}) must divide "
                f"{key} ({width}). A width of {-(-width // multiple) * multiple} would do."
            )


def build_config(
    source: ConfigLike,
    overrides: Iterable[str] = (),
    changes: Mapping[str, Any] | None = None,
    *,
    default_width: int | None = None,
) -> Config:
    """Like `load_config`, but it needs no sources, and takes `changes` as values by dotted key."""
    is_file = isinstance(source, str | os.PathLike)
    if not is_file and not isinstance(source, Mapping | Config):
        raise ConfigError(f"A config is a path, a dict or a Config, not {type(source).__name__}.")
    tree = _read(Path(source).expanduser(), []) if is_file else _plain(source)  # type: ignore[arg-type]
    for override in [overrides] if isinstance(overrides, str) else overrides:
        _override(tree, override)
    for path, value in (changes or {}).items():
        _assign(tree, path, _plain(value))
    try:
        is_foreign = foreign.is_foreign(tree)
        ours, origins = foreign.translate(tree) if is_foreign else (tree, {})
        packing = ours.get("packing") or {}
        if default_width and isinstance(packing, dict):
            ours["packing"] = {"max_input_seq_length": default_width} | packing
        try:
            config = Config.model_validate(ours)
        except ValidationError as error:
            problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            lines = [part for problem in problems[:10] for part in ("\n", explain(problem, origins))]
            raise ConfigError(Message(*lines[1:])) from None
        config._origins = source._origins if isinstance(source, Config) else origins
        if is_foreign:
            foreign.check_trainer(tree, config)
        _check_multiple(config)
    except ConfigError as error:
        raise ConfigError(f"{source}: " + str(error) if is_file else str(error)) from None
    return config


def load_config(source: ConfigLike, overrides: Iterable[str] = ()) -> Config:
    """Read and check a config in our layout, NeMo-RL's or AReaL's. Overrides look like "data.seed=1"."""
    config = build_config(source, overrides)
    if not config.data.sources and not config.service.urls:
        where = f"{source}: " if isinstance(source, str | os.PathLike) else ""
        raise ConfigError(
            f"{where}data.sources is required. Name the shards, as in data.sources=shards/demo."
        )
    return config
