"""Keys that no shape has used. Each is harmless and is reported, or stops the job until the user decides.

A key is judged by its name and, beside a prompt with an answer, by every value in it.

Beside any record, the name of a loss flag, a label, a prompt, an answer, a tool call or a picture stops the
job. Beside a chat, a pair or a prompt with an answer, so does prose that is in no sample, a bad verdict on
the answer, and media or its name. Those count at any depth, also inside JSON that was saved as text. A column
that repeats the sample, even inside a template, has lost nothing.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from streampack.config.prepare import PrepareConfig
from streampack.errors import ConfigError, Hint, Message, Option
from streampack.formats.samples.media_fields import is_media_name
from streampack.media.kinds import KINDS, plurals
from streampack.records.checks import is_missing, quote
from streampack.records.shapes import signs
from streampack.records.shapes.reached import MARK_NAMES, Reached
from streampack.records.shapes.signs import Leaf, is_prose, signs_of, texts_in, words_of
from streampack.records.shapes.values import as_flag, as_verdict, snake_name

_HARMLESS = re.compile(r"__.*|schemaversion|cache_control|cachepoint|signature|thought_?signature")
_WORD = re.compile(r"[\w.:/@-]+", re.ASCII)
_ALSO_METADATA = re.compile(r"(\w+_)?(result|target|generation)s?|assistant")
_NUMBERED = r"s?(_text|_?\d+|_[abjk])?"
_ABOUT_A_TEXT = re.compile(r"user|human|system|(\w+_)?(history|context|message|functions|calls|apis)")
_ADDS_TO_A_PROMPT = re.compile("context|history|system|input")
_BACKGROUND = re.compile(
    r"(\w+_)?(passage|document|doc|article|paragraph|evidence|background|schema|table|option|choice|fact)s?"
    r"|body|story|premise|scenario"
)
_NO_PICTURE = re.compile("video|audio|mp[34]|wav|flac")
_PROCESSED = re.compile("pixel_values|features")
_INVERTED = re.compile("mask|no_|skip|untrain|undesirable|bad|rejected|down")
_MAX_REMEMBERED = 4096
_BOILERPLATE_WORDS = 64


class KeyKind(NamedTuple):
    """What a key may hold, if it would change the sample."""

    what: str
    names: str = "(?!)"  # a regular expression for the names that give it away


FLAG = KeyKind(
    "a loss flag",
    r"(\w+_)?(loss_(mask|weight|scale|flag)|train(able)?_(mask|flag|on\w*)|(should|do|is|to|for)_train(ed|able)?)"
    r"|train(ing|able)?|(sample_)?weight|learn|mask(ed)?|(has|use|no|with|compute|calculate|skip)_loss|loss|train_?details?|untrain\w*",
)
LABEL = KeyKind(
    "a label",
    r"labels?|kto_(tag|label)|(is_)?(desirable|undesirable|correct|good|bad|chosen|rejected|preferred)|thumbs_\w+",
)
PROMPT = KeyKind(
    "a prompt",
    rf"(\w+_)?(prompt|question|quer(y|ie)|instruction|problem|input|context){_NUMBERED}|(\w+_)?history"
    r"|system(_message)?|(\w+_)?(message|conversation|dialog(ue)?)s?|contents|user|human",
)
ANSWER = KeyKind(
    "an answer",
    rf"(\w+_)?(answer|response|repl(y|ie)|completion|output|solution|generation|target|result){_NUMBERED}"
    r"|(chosen|rejected)(_messages)?|assistant|refusal|choices|candidates",
)
CALL = KeyKind(
    "tools or a call",
    r"(\w+_)?(tool|function)_?(call|use|result|response|def(inition)?|spec)s?|(\w+_)?(tools|functions)|calls?|apis",
)
_KIND_WORDS = "|".join(word for kind in KINDS for word in (kind.record_name, kind.noun))
MEDIA = KeyKind(
    f"a {KINDS[0].noun} or other media",
    rf"(\w+_)?({_KIND_WORDS}|img|photo|attachment)s?"
    r"(_(url|path|file|name|data|bytes|base64|\d+)s?)?"
    r"|pixel_values|(\w+\.)?(jpe?g|png|webp|gif|mp4|mp3|wav|flac)",
)
KEY_KINDS = (MEDIA, CALL, LABEL, FLAG, ANSWER, PROMPT)
# Only a value gives these away. The names of reasoning just choose the first hint.
PROSE = KeyKind("prose")
REASONING = KeyKind(
    "reasoning",
    r"(\w+_)?(reason(ing)?|think(ing)?|thoughts?|cot|rationale|scratchpad|steps)(_(content|text|trace|trajectory))?"
    r"|explanation|analysis",
)


@lru_cache(maxsize=4096)
def key_kind_of(name: str) -> KeyKind | None:
    if is_media_name(name):
        return MEDIA
    return next((each for each in KEY_KINDS if re.fullmatch(each.names, name)), None)


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return isinstance(value, list | tuple | Mapping | bytes) and not value


class UnusedKeys:
    """For the records of one dataset. A key is a column's name, or a path such as `messages.name`."""

    def __init__(
        self, ignored: set[str], config: PrepareConfig | None = None, *, can_skip: bool = True
    ) -> None:
        """`can_skip` says that `on_error` is among the user's options."""
        self._ignored, self._config, self._can_skip = ignored, config or PrepareConfig(), can_skip
        if any(key_kind_of(key.rpartition(".")[2]) is MEDIA for key in ignored):
            self._ignored = ignored | MARK_NAMES  # whoever does without the media knows of its marks
        self._indexed = set(map(snake_name, self._config.index_columns))
        self._names: dict[str, str | None] = {}  # by key; None for one that is passed over
        self._harmless: set[tuple[str, str]] = set()  # keys with a text that is harmless in any record
        self._boilerplate: defaultdict[str, set[str]] = defaultdict(set)
        self._shown: set[str] = set()

    def is_ignored(self, key: str) -> bool:
        """Whether the user has named the key, its last part, or an object in which it lies."""
        if not self._ignored:
            return False
        steps = key.split(".")
        first = 2 if steps[0] == "messages" else 1  # that word stands for the messages of any column
        return steps[-1] in self._ignored or any(
            ".".join(steps[:end]) in self._ignored for end in range(first, len(steps) + 1)
        )

    def check(
        self, keys: Mapping[str, Any], reached: Reached, excused: tuple[KeyKind, ...]
    ) -> dict[str, str]:
        """Return the keys to report. The `excused` kinds are not suspected for their names.

        Index columns never stop a job. They are reported like others, and the tally drops them.
        """
        unused = {}
        for key, value in keys.items():
            if (name := self._names.get(key, "")) == "":
                name = self._name_of(key)
            if name is None:
                continue
            if (kind := key_kind_of(name)) is None:
                is_clear = not reached.has_answer or signs.is_plainly_harmless(value, name)
            else:
                is_copy = kind in (PROMPT, ANSWER) and type(value) is str and len(value) >= 20
                is_clear = is_copy and reached.is_in_a_message(value)
            is_clear = is_clear or (type(value) is str and (key, value) in self._harmless)
            if not is_clear and key not in self._indexed:
                self._judge(Leaf(key, name, value, False), reached, excused)
            unused[key] = "" if key in self._shown else quote(value)
        if len(self._shown) < _MAX_REMEMBERED:
            self._shown.update(unused)
        return unused

    def _name_of(self, key: str) -> str | None:
        name = key.rpartition(".")[2]
        result = None if _HARMLESS.fullmatch(name) or self.is_ignored(key) else name
        if len(self._names) < _MAX_REMEMBERED:
            self._names[key] = result
        return result

    def _judge(self, key: Leaf, reached: Reached, excused: tuple[KeyKind, ...]) -> None:
        kind, value = key_kind_of(key.name), key.value
        if kind and kind not in excused and self._name_tells(kind, key, reached):
            raise self._question(kind, key, key, reached)
        if not reached.has_answer or (
            type(value) in (int, float, bool) and not signs_of(key.name).bad_values
        ):
            return
        is_suspect = False
        for leaf in [key] if type(value) is str and value[:1].isalnum() else signs.leaves(value, *key[:2]):
            if (shown := self._value_tells(leaf, key, reached)) is None:
                continue
            is_suspect = True
            if self._is_settled(leaf) or (shown is PROSE and self._is_accounted_for(leaf, key, reached)):
                continue
            if shown is LABEL and isinstance(leaf.value, str) and reached.answers_with(leaf.value):
                continue  # it is the class that the task asks for
            raise self._question(shown, leaf, key, reached)
        is_clear = (
            type(value) is str
            and len(value) < 80
            and not (kind or is_suspect or reached.has_media or reached.has_sides)
        )
        if is_clear and len(self._harmless) < _MAX_REMEMBERED:
            self._harmless.add((key.path, value))

    def _is_settled(self, leaf: Leaf) -> bool:
        return leaf.path in self._indexed or self._name_of(leaf.path) is None

    def _name_tells(self, kind: KeyKind, key: Leaf, reached: Reached) -> bool:
        name, value = key.name, key.value
        if is_empty(value):
            return False
        if kind is FLAG and name.endswith("weight"):
            return as_flag(value) is not True
        if kind is FLAG:
            return not isinstance(value, float) or as_flag(value) is not None  # a logged loss is no flag
        if kind is LABEL:  # beside a text, 0 and 1 are the numbers of classes
            is_number = reached.is_plain_text and name == "label" and str(value).strip()[:1].isdigit()
            return as_flag(value) is not None and not is_number
        if isinstance(value, int | float | np.generic) or as_flag(value) is not None:
            return False  # a count, or a yes or no
        if reached.is_plain_text and _ABOUT_A_TEXT.fullmatch(name):
            return False
        if kind is MEDIA:  # a page's own pictures are its metadata, unless pictures are being written
            is_page = reached.is_plain_text and self._config.processor is None
            texts = list(texts_in(value)) if is_page else []
            return not (texts and all(map(signs.is_url, texts)))
        if signs_of(name).is_metadata or signs.is_url(value):
            return False
        if (
            isinstance(value, str)
            and _WORD.fullmatch(value)
            and (kind is PROMPT or _ALSO_METADATA.fullmatch(name))
        ):
            return False  # a name or a status
        if kind is CALL:
            return True
        texts = [value.strip()] if type(value) is str and value[0].isalnum() else list(texts_in(value))
        is_copy = bool(texts) and all(map(reached.holds, texts))
        return not (is_copy or (len(texts) == 1 and self._renders(key, texts[0], reached)))

    def _value_tells(self, leaf: Leaf, key: Leaf, reached: Reached) -> KeyKind | None:
        value, name = leaf.value, leaf.name
        if signs.condemns(value, name):
            is_expected = reached.has_sides and (leaf.is_listed or "rejected" in f"{leaf.path} {value}")
            return None if is_expected else LABEL  # of several answers, one is meant to be bad
        if isinstance(value, int | float):
            return None
        if signs.holds_media(value) or signs.names_clip(value, name):
            return MEDIA
        if not isinstance(value, str):
            return None
        if not reached.has_media:  # with media, a name is likely to be that of one of its items
            is_inner = leaf.path != key.path
            is_named = is_inner and key_kind_of(name) is MEDIA and "." in value and not is_prose(value)
            if is_named or (is_inner and signs.is_media_type(value, name)) or signs.names_media(value, name):
                return MEDIA
        if " " not in value and "\n" not in value and value.isascii():
            return None
        is_working = "=" in value and re.fullmatch(REASONING.names, name)
        return PROSE if is_working or is_prose(value, name) else None

    def _is_accounted_for(self, leaf: Leaf, key: Leaf, reached: Reached) -> bool:
        """Whether prose is in the samples, or is something that the user has chosen another column over."""
        if reached.holds(text := leaf.value.strip()):
            return True
        kind, mapped = key_kind_of(key.name), self._config.columns.keys()
        if key.name in mapped or (kind is ANSWER and mapped & {"answer", "response", "completion", "output"}):
            return True
        is_rival = kind is PROMPT and not _ADDS_TO_A_PROMPT.search(key.name)
        if is_rival and mapped & {"prompt", "question", "instruction", "query"}:
            return True
        if key.path == f"messages.{key.name}" and any(key.name in message for message in reached.messages):
            return True  # the template gets it, and what that leaves out is checked afterwards
        return self._renders(leaf, text, reached)

    def _renders(self, leaf: Leaf, text: str, reached: Reached) -> bool:
        """Whether it is the sample, or its first prompt, set in a template.

        A template's words are few, and the same in all records. Further content would bring ever new ones.
        """
        said = reached.said()
        if not said or re.fullmatch(REASONING.names, leaf.name):
            return False
        needed = 1 if key_kind_of(leaf.name) is PROMPT else 2
        # A prompt may have been joined from several columns, which a template sets apart.
        pieces = [[each] if each in text else each.split("\n\n") for each in said]
        if not all(piece.strip() in text for each in pieces[:needed] for piece in each):
            return False
        for piece in sorted((piece.strip() for each in pieces for piece in each), key=len, reverse=True):
            text = text.replace(piece, " ", 1)
        words = self._boilerplate[leaf.path].union(words_of(text))
        if len(words) > _BOILERPLATE_WORDS:
            return False
        self._boilerplate[leaf.path] = words
        return True

    def _question(self, kind: KeyKind, leaf: Leaf, key: Leaf, reached: Reached) -> ConfigError:
        if kind is PROSE:
            is_reasoning = re.fullmatch(REASONING.names, leaf.name) or re.fullmatch(REASONING.names, key.name)
            kind = REASONING if is_reasoning else key_kind_of(leaf.name) or PROSE
            kind = kind if kind in (REASONING, PROMPT, ANSWER) else PROSE
        if leaf.is_listed or (kind is MEDIA and key_kind_of(leaf.name) is not MEDIA):
            leaf = leaf._replace(path=key.path, is_listed=True)  # only all of it can be mapped
        text = f"{quote(leaf.path)} looks like {kind.what} ({quote(leaf.value)}), but nothing reads it."
        hints = [Hint("If the samples are right without it", Option("prepare.ignore", [leaf.path]))]
        if key.path.startswith("messages."):  # no mapping reaches into them
            text += " Rename it in the file to a key that is read."
        elif kind is PROSE and not _BACKGROUND.fullmatch(leaf.path.rpartition(".")[2]):
            hints += self._uses(kind, leaf, reached)
        else:
            hints[:0] = self._uses(kind, leaf, reached)
        return ConfigError(Message(text, _ADVICE.get(kind, ""), *hints))

    def _uses(self, kind: KeyKind, leaf: Leaf, reached: Reached) -> Iterator[Hint]:
        """Yield the mappings that would use it. None takes a field that another column fills."""

        def mapping(when: str, field: str, *more: Option) -> list[Hint]:
            mapped = {each.removeprefix("inline_") for each in self._config.columns}
            is_taken = field.removeprefix("inline_") in mapped or (
                field != leaf.path and _fills(reached, field)
            )
            return [] if is_taken else [Hint(when, Option("prepare.columns", {field: leaf.path}), *more)]

        if kind is MEDIA:
            yield from self._media_uses(leaf)
        elif kind in (LABEL, FLAG):
            is_inverted = _INVERTED.search(leaf.name) or "true" in signs_of(leaf.name).bad_values
            if (
                reached.has_answer
                and as_verdict(leaf.value) is not None
                and not (is_inverted or leaf.is_listed)
            ):
                skip = [Option("prepare.on_error", "skip")] if self._can_skip else []
                yield from mapping("To refuse the records in which it is bad or false", "label", *skip)
            if kind is LABEL and leaf.path in reached.given:
                yield Hint("To train on every record, and store it", Option("prepare.keep", [leaf.path]))
        elif not reached.has_answer:
            if kind is PROMPT and "text" in reached.given:
                yield Hint(
                    "If the text answers it",
                    Option("prepare.columns", {"prompt": leaf.path, "answer": "text"}),
                )
            if kind is ANSWER and "text" in reached.given:
                yield Hint(
                    "If it answers the text",
                    Option("prepare.columns", {"prompt": "text", "answer": leaf.path}),
                )
        elif kind is CALL:
            yield from mapping("If it defines the tools", "tools") if "call" not in leaf.name else ()
        elif reached.messages:
            roles = {message["role"] for message in reached.messages}
            has_reasoning = any("reasoning_content" in message for message in reached.messages)
            fields = _FIELDS[kind]
            if kind is PROMPT and re.search("system|task_prompt", leaf.name):
                fields = fields[::-1]
            for field in fields:
                is_of_answer = field not in ("context", "system")
                is_barred = (field == "system" and "system" in roles) or (
                    "reasoning" in field and has_reasoning
                )
                if not is_barred and not (is_of_answer and reached.has_sides):
                    yield from mapping(_WHEN[field], field)

    def _media_uses(self, leaf: Leaf) -> Iterator[Hint]:
        named = leaf.value.lower() if isinstance(leaf.value, str) else leaf.name  # that of a tar member
        kind = next((kind for kind in KINDS if named.rpartition(".")[2] in kind.extensions), None)
        kind = kind or next((kind for kind in KINDS if kind.record_name in leaf.name), None)
        is_other = _NO_PICTURE.search(leaf.path) or signs.names_clip(leaf.value, leaf.name)
        if _PROCESSED.search(leaf.path) or (kind is None and is_other):
            return
        kind = kind or KINDS[0]
        options = (
            [] if leaf.path in kind.columns else [Option("prepare.columns", {kind.columns[0]: leaf.path})]
        )
        if self._config.processor is None:
            processor = Option("prepare.processor", "NAME", is_example=True)
            yield Hint("To read it, in place of a tokenizer", processor, *options)
        elif options and not self._config.columns.keys() & kind.columns:
            yield Hint("To read it", *options)


def _fills(reached: Reached, field: str) -> bool:
    """An answer can take another's place, but a second context or label would only push the first out."""
    value = reached.given.get(field)
    return field != "answer" and not is_missing(value) and not is_empty(value)


_FIELDS = {
    PROMPT: ("context", "system"),
    ANSWER: ("answer", "reasoning"),
    REASONING: ("reasoning", "inline_reasoning"),
    PROSE: ("context", "reasoning", "system"),
}
_WHEN = {
    "context": "To add it to the prompt",
    "system": "If it is the system prompt",
    "answer": "To train on it as the answer",
    "reasoning": "To train on it as the answer's reasoning",
    "inline_reasoning": "If the chat template has no place for reasoning",
}
_ADVICE = {
    FLAG: " A weight is read from an assistant message's 'weight', or from a record's 'loss_weight'.",
    CALL: " Calls are read from a message's 'tool_calls'.",
    MEDIA: f" Only {plurals(KINDS)} can be read.",
}
