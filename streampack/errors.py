"""Every error that Streampack raises on purpose, and messages that carry the options they name as data.

Each error, warning and log line goes through `safe_text`, so none holds a control code or a URL's secret.
"""

import contextlib
import difflib
import json
import logging
import re
import shlex
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

Interface = Literal["config", "command", "python"]
"""How the user gave the options: as keys of a config, as flags, or as keyword arguments."""

# Any other option's flag is its name with hyphens.
_FLAGS = {
    "columns": "--map",
    "fields": "--field",
    "template_variables": "--template-var",
    "picture_settings": "--picture-setting",
    "video_settings": "--video-setting",
    "pad_values": "--pad-value",
    "max_shard_bytes": "--max-shard-mb",
}
_PLAIN_YAML = re.compile(r"(?!(true|false|null|yes|no|on|off|y|n)\Z)[a-z_][\w./-]*", re.IGNORECASE)
# C0 and C1 controls except tab and newline, the marks that reorder text, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Azure writes container@account, which is no secret. A password may hold a slash, as AWS's keys do.
_USER = re.compile(
    r"\b((?:abfss?|az|wasbs?)://[\w$-]+@(?![^/\s]*@))|(://)(?:[^/\s]*@|[\w.-]+:(?!\d*\W)[^\s@]{1,256}@)"
)
_QUERY_IN_A_SENTENCE = re.compile(r"""(://[^\s?'"]{0,4096})\?[^\s'"]*[^\s'".,:;)]""")


def printable(text: str) -> str:
    """Return the text with control codes spelt out, so that a terminal shows them instead of obeying them."""
    return _CONTROLS.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def without_users(text: str) -> str:
    """Return the text without the user name and the password of any URL in it."""
    return _USER.sub(lambda match: match[1] or match[2], text)


def safe_text(text: str) -> str:
    """Return printable text whose URLs have no user, password or query. A `Message` keeps its options."""
    if isinstance(text, Message):
        parts = (safe_text(part) if isinstance(part, str) else part for part in text.parts)
        return Message(*parts, interface=text.interface)
    return printable(_QUERY_IN_A_SENTENCE.sub(r"\1", without_users(text)))


class _Spelt:
    """A part of a message that each interface writes in its own way."""

    def spell(self, interface: Interface) -> str:
        raise NotImplementedError

    def __add__(self, other: "str | _Spelt") -> "Message":
        return Message(self, other)

    def __radd__(self, other: str) -> "Message":
        return Message(other, self)


@dataclass(frozen=True)
class Option(_Spelt):
    """An option that a message names. Add it to text: `"Pass " + Option("prepare.side", "both") + "."`."""

    key: str
    """Its path in a config, such as `prepare.encoding`. A source's key, such as `dtype`, has no section."""
    value: Any = None
    """The suggested value, as a config would hold it. None only names the option."""
    is_example: bool = False
    """The value only shows the form, as `FILE` does, so a program cannot use it as it is."""

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def flag(self) -> str:
        return _FLAGS.get(self.name, "--" + self.name.replace("_", "-"))

    def spell(self, interface: Interface) -> str:
        """Return what the user would type, with the value quoted as the shell, YAML or Python needs it."""
        if interface == "command":
            if self.value is None or self.value is True:
                return self.flag
            return " ".join(f"{self.flag} {shlex.quote(word)}" for word in _as_words(self.value))
        if interface == "python":
            return self.name if self.value is None else f"{self.name}={_as_python(self.value)}"
        return self.key if self.value is None else f"{self.key}: {_as_yaml(self.value)}"


@dataclass(init=False)
class Hint(_Spelt):
    """One way on from an error: when it is the right one, and the options that must be given together.

    `"It is unread." + Hint("To train on it", Option("prepare.columns", {"answer": "gold"}))` reads, for the
    command, "It is unread. To train on it, pass --map answer=gold." An error's likeliest hint comes first.
    """

    when: str
    options: tuple[Option, ...]

    def __init__(self, when: str, *options: Option) -> None:
        self.when, self.options = when, options

    @property
    def is_usable(self) -> bool:
        """Whether a program can follow it as it is."""
        return all(option.value is not None and not option.is_example for option in self.options)

    def parts(self) -> list[str | Option]:
        joined: list[str | Option] = [part for option in self.options for part in (" and ", option)]
        return [f" {self.when}, pass ", *joined[1:], "."]

    def spell(self, interface: Interface) -> str:
        return Message(*self.parts(), interface=interface)


@dataclass(frozen=True)
class Settings(_Spelt):
    """Options of one section to paste, on lines of their own.

    A flag can be repeated, so a command gets those that are `added`. A key or an argument cannot, so the
    others get them `merged` with the values that the user gave.
    """

    added: tuple[Option, ...]
    merged: tuple[Option, ...]

    def spell(self, interface: Interface) -> str:
        if interface == "command":
            return "\n" + " ".join(option.spell(interface) for option in self.added)
        if interface == "python":
            return "\n" + ", ".join(option.spell(interface) for option in self.merged)
        lines = [f"\n  {option.name}: {_as_yaml(option.value)}" for option in self.merged]
        return f"\n{self.merged[0].key.partition('.')[0]}:" + "".join(lines)


def _as_words(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{name}={_as_words(item)[0]}" for name, item in value.items()]
    if isinstance(value, list):
        return [",".join(value)]
    return [value if isinstance(value, str) else json.dumps(value)]


def _as_python(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_python(key)}: {_as_python(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | list) else repr(value)


def _as_yaml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_yaml(key)}: {_as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_yaml, value)) + "]"
    is_plain = isinstance(value, str) and _PLAIN_YAML.fullmatch(value)
    return value if is_plain else json.dumps(value, ensure_ascii=False)


class Message(str):
    """Text that keeps its options apart from its words, so that each interface can spell them its own way.

    The words are never parsed, so users' text is not rewritten and cannot pose as an option. The options
    survive `+`, `str()`, pickling and being an exception's argument. An f-string keeps only the text.
    """

    parts: tuple[str | _Spelt, ...]
    interface: Interface

    def __new__(cls, *parts: str | _Spelt, interface: Interface = "config") -> "Message":
        flat = tuple(each for part in parts for each in (part.parts if isinstance(part, Message) else [part]))
        text = "".join(part if isinstance(part, str) else safe_text(part.spell(interface)) for part in flat)
        message = super().__new__(cls, text)
        message.parts, message.interface = flat, interface
        return message

    def __add__(self, other: str | _Spelt) -> "Message":
        return Message(self, other, interface=self.interface)

    def __radd__(self, other: str) -> "Message":
        return Message(other, self, interface=self.interface)

    def __str__(self) -> str:
        return self  # so that `str(error)` keeps the options too

    def __getnewargs_ex__(self) -> tuple[tuple[str | _Spelt, ...], dict[str, Interface]]:
        return self.parts, {"interface": self.interface}

    def words_and_options(self) -> Iterator[str | Option]:
        """Yield the parts, with each hint taken apart. Settings to paste only repeat the hints."""
        for part in self.parts:
            if isinstance(part, Hint):
                yield from part.parts()
            elif isinstance(part, str | Option):
                yield part

    def to_json(self) -> list[Any]:
        return [vars(part) if isinstance(part, Option) else part for part in self.words_and_options()]

    @classmethod
    def from_json(cls, parts: Iterable[Any]) -> "Message":
        return cls(*(part if isinstance(part, str) else Option(**part) for part in parts))


def spell(text: str, interface: Interface) -> Message:
    """Return the text with its options written as that interface takes them."""
    return Message(text, interface=interface)


def options_in(subject: object) -> tuple[Option, ...]:
    """Return the options that an error, a warning or a note names, in the order of its text."""
    text = subject.message if isinstance(subject, StreampackWarning) else str(subject)
    return tuple(part for part in Message(text).words_and_options() if isinstance(part, Option))


def hints_in(subject: object) -> tuple[Hint, ...]:
    """Return the ways on that an error offers, in their order. An option outside a hint is one by itself."""
    parts = Message(str(subject)).parts
    return tuple(
        part if isinstance(part, Hint) else Hint("", part)
        for part in parts
        if isinstance(part, Hint | Option)
    )


@contextlib.contextmanager
def spelling(interface: Interface) -> Iterator[None]:
    """Spell the options of an error that leaves this block, or the decorated function, for an interface."""
    try:
        yield
    except StreampackError as error:
        if error.options:
            error.args = (spell(str(error), interface),)
        raise


class StreampackWarning(UserWarning):
    """Its text is a plain str, for tools that send it to another process. `message` keeps the options."""

    def __init__(self, message: str) -> None:
        self.message = safe_text(message)
        super().__init__("".join(self.message))


def warn(text: str, stacklevel: int) -> None:
    """Issue a warning whose text may be a `Message`. `stacklevel` counts as that of `warnings.warn` does."""
    warnings.warn(StreampackWarning(text), stacklevel=stacklevel + 1)


def _make_safe(record: logging.LogRecord) -> bool:
    record.msg, record.args = "".join(safe_text(record.getMessage())), None
    return True


logging.getLogger("streampack").addFilter(_make_safe)


class StreampackError(Exception):
    """The root of all Streampack errors. Each takes one message, so it crosses processes whole."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(safe_text(each) if isinstance(each, str) else each for each in args))

    @property
    def options(self) -> tuple[Option, ...]:
        """The options that the message names, with the values that it suggests."""
        return options_in(self)

    @property
    def hints(self) -> tuple[Hint, ...]:
        """The same options, in the groups that must be given together."""
        return hints_in(self)


class ConfigError(StreampackError, ValueError):
    """A setting or an argument is wrong."""


class PackingError(StreampackError, ValueError):
    """Lengths cannot be packed or partitioned as asked, or a packer returned wrong bins."""


class InputError(StreampackError, ValueError):
    """A user's file, record or sample cannot be used."""


class ShardError(StreampackError):
    """A shard, an index or a manifest is damaged, stale or missing."""


class StorageError(StreampackError):
    """Storage cannot be reached, read or written."""


class StateError(StreampackError, ValueError):
    """A saved state does not fit this loader."""


class WorkerError(StreampackError):
    """A worker process or a data worker failed for good."""


class MissingExtraError(StreampackError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which cannot be imported ({error}). Install Streampack's '{extra}' extra: "
            f"pip install '.[{extra}]' in its checkout, or pip install 'FILE.whl[{extra}]' for a wheel."
        ) from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest choice; empty if none is near."""
    near = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""
