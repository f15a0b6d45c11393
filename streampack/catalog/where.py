"""The text of a `where`, parsed into a condition. Nothing in it is ever run.

any      = all {"or" all}
all      = factor {"and" factor}
factor   = {"not"} ("(" any ")" | test)
test     = column ["is" ["not"] "null" | ["not"] "in" list] | operand sign operand {sign operand}
"""

import math
import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import NamedTuple, NoReturn

from streampack.catalog.conditions import (
    ESCAPES,
    KEYWORDS,
    MIRRORED,
    OPERATORS,
    Among,
    Between,
    Bound,
    Condition,
    IsNull,
    Value,
    join,
    kind_of_value,
)
from streampack.errors import ConfigError, did_you_mean

LENGTH, TOKENS, LOSS_TOKENS = BUILT_IN = "length", "tokens", "loss_tokens"
MAX_DEPTH = 32
_EXAMPLE = "score >= 0.7 and lang in ['en', 'de']"
_TOKEN = re.compile(
    r"""(?P<number>[-+]?\.?[0-9](?:[eE][-+]|[\w.])*)
      | (?P<word>[^\W\d]\w*(?:\.\w+)*)
      | (?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")
      | (?P<quoted>`(?:[^`]|``)+`)
      | (?P<mark>[=!<>]+|&&|\|\||\S)""",
    re.VERBOSE | re.DOTALL,
)
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]{{1,3}})?")
_MAX_NUMBER_CHARACTERS = 100
_BRACKETS = {"[": "]", "(": ")"}
_BACKTICKS = "If it is part of a column's name, put the name in backticks, as in `my-name`"
_NO_ARITHMETIC = f"There is no arithmetic: store the result as a column. {_BACKTICKS}"
_FIXES = {
    mark: fix
    for marks, fix in {
        "= ===": "Write ==",
        "<> !== =!": "Write !=",
        "=>": "Write >=",
        "=<": "Write <=",
        "&& &": "Write `and`",
        "|| |": "Write `or`",
        "! ~": "Write `not`",
        "null": "Ask for a missing value with `is null` or `is not null`",
        "+ - * / % ^ @": _NO_ARITHMETIC,
        ".": "There are no attributes or methods: store the result as a column",
        "' \" `": "Close the quote",
        "\u2018 \u2019 \u201c \u201d": "Write straight quotes, as in 'en'",
        "\u2265": "Write >=",
        "\u2264": "Write <=",
        "\u2260": "Write !=",
        "{ }": "Write a list, as in ['en', 'de']",
    }.items()
    for mark in marks.split()
}


class _Token(NamedTuple):
    kind: str  # "name", "value", "null", "end", or else the keyword or the mark itself
    start: int
    text: str
    value: Value = ""  # a literal, or a column's name


def parse_where(text: str, owner: str, stored: Collection[str] = ()) -> Condition:
    """`owner` begins the message of a ConfigError, and `stored` are the names of the index columns."""
    return _Parser(text, owner, stored).parse()


class _Parser:
    def __init__(self, text: str, owner: str, stored: Collection[str]) -> None:
        self._text, self._owner, self._stored = text, owner, stored
        self._tokens = self._scan()
        self._next = next(self._tokens)

    def parse(self) -> Condition:
        condition = self._any(0)
        if self._next.kind != "end":
            self._unexpected("`and`, `or` or the end")
        return condition

    def _fail(self, start: int, problem: str) -> NoReturn:
        before, after = self._text[max(start - 30, 0) : start], self._text[start : start + 30]
        shown = re.sub(r"\s", " ", f"{before}{after}")
        raise ConfigError(
            f"{self._owner} cannot be read at character {start + 1}: {problem}.\n"
            f"    {shown}\n    {' ' * len(before)}^"
        )

    def _unexpected(self, expected: str) -> NoReturn:
        token = self._next
        is_signed = token.kind == "value" and token.text[0] in "+-"
        if fix := _NO_ARITHMETIC if is_signed else _FIXES.get(token.kind):
            self._fail(token.start, f"{token.text[:30]!r} has no meaning here. {fix}")
        found = "it ends" if token.kind == "end" else f"it has {token.text[:30]!r}"
        self._fail(
            token.start, f"{found} where {expected} should be. A condition looks like this: {_EXAMPLE}"
        )

    def _scan(self) -> Iterator[_Token]:
        for match in _TOKEN.finditer(self._text):
            kind, start, text = match.lastgroup, match.start(), match[0]
            word = text.lower()
            if kind == "number":
                yield _Token("value", start, text, self._number(start, text))
            elif kind == "text":
                yield _Token("value", start, text, self._unescape(start + 1, text[1:-1]))
            elif kind == "quoted":
                yield _Token("name", start, text, self._column(text[1:-1].replace("``", "`")))
            elif word in ("true", "false"):
                yield _Token("value", start, text, word == "true")
            elif kind == "word" and word not in KEYWORDS:
                self._check_bare(start, text)
                yield _Token("name", start, text, self._column(text))
            else:
                yield _Token("null" if word == "none" else word, start, text)
        yield _Token("end", len(self._text), "")

    def _column(self, name: str) -> str:
        return LENGTH if name == TOKENS and not {LENGTH, TOKENS}.intersection(self._stored) else name

    def _check_bare(self, start: int, name: str) -> None:
        """A name without backticks."""
        if "." in name and name not in self._stored:
            self._fail(
                start,
                f"no index column is called {name[:60]!r}, and there are no attributes or methods."
                f"{did_you_mean(name[:60], self._stored)} Store the value as a column",
            )
        if name in BUILT_IN and name in self._stored:
            other = {LENGTH: TOKENS, TOKENS: LENGTH}.get(name)
            fix = f", or {other} for a sample's tokens" if other and other not in self._stored else ""
            self._fail(
                start, f"{name} is both built in and an index column. Put it in backticks for the column{fix}"
            )

    def _number(self, start: int, text: str) -> Decimal:
        if len(text) > _MAX_NUMBER_CHARACTERS or not _NUMBER.fullmatch(text) or math.isinf(float(text)):
            self._fail(
                start,
                f"{text[:30]!r} is not a number that a column can hold. Write one such as 4096, -0.5 or "
                "1e-3. Text takes quotes, and an odd name of a column takes backticks",
            )
        return Decimal(text)

    def _unescape(self, start: int, text: str) -> str:
        def letter(match: re.Match[str]) -> str:
            if match[1] != '"' and match[1] not in ESCAPES:
                self._fail(start + match.start(), f"{match[0]} means nothing. Write a backslash as \\\\")
            return ESCAPES.get(match[1], match[1])

        return re.sub(r"(?s)\\(.)", letter, text)

    def _take(self, *kinds: str) -> _Token | None:
        if (token := self._next).kind not in kinds:
            return None
        self._next = next(self._tokens)
        return token

    def _expect(self, expected: str, *kinds: str) -> _Token:
        return self._take(*kinds) or self._unexpected(expected)

    def _any(self, depth: int) -> Condition:
        parts = [self._all(depth)]
        while self._take("or"):
            parts.append(self._all(depth))
        return join("or", parts)

    def _all(self, depth: int) -> Condition:
        parts = [self._factor(depth)]
        while self._take("and"):
            parts.append(self._factor(depth))
        return join("and", parts)

    def _factor(self, depth: int) -> Condition:
        if depth > MAX_DEPTH:
            self._fail(self._next.start, f"it is nested over {MAX_DEPTH} deep. Write it more flatly")
        if self._take("not"):
            return self._factor(depth + 1).opposite()
        if self._take("("):
            condition = self._any(depth + 1)
            self._expect("`and`, `or` or `)`", ")")
            return condition
        return self._test()

    def _test(self) -> Condition:
        left = self._operand()
        if self._next.kind in OPERATORS:
            parts = []
            while sign := self._take(*OPERATORS):
                parts.append(self._comparison(left, sign.kind, right := self._operand()))
                left = right
            return join("and", parts)
        if left.kind != "name":
            self._unexpected("one of ==, !=, <, <=, > and >=")
        name = str(left.value)
        if self._take("is"):
            is_wanted = not self._take("not")
            self._expect("`null`", "null")
            return IsNull(name, is_wanted)
        if self._take("not"):
            self._expect("`in`", "in")
            return Among(name, self._list(), False)
        return Among(name, self._list() if self._take("in") else frozenset([True]), True)

    def _operand(self) -> _Token:
        token = self._expect("a column or a value", "name", "value")
        if token.kind == "name" and self._next.kind in _BRACKETS:
            self._fail(token.start, "there are no calls or subscripts. Store the result as a column")
        return token

    def _comparison(self, left: _Token, sign: str, right: _Token) -> Condition:
        if left.kind == right.kind == "value":
            self._fail(
                left.start, "it compares two values. A column's name takes no quotes, or else backticks"
            )
        if left.kind == "value" or (right.kind == "name" and str(right.value) < str(left.value)):
            left, sign, right = right, MIRRORED[sign], left
        if right.kind == "name":
            return Between(str(left.value), sign, str(right.value))
        if sign in ("==", "!="):
            return Among(str(left.value), frozenset([right.value]), sign == "==")
        return Bound(str(left.value), sign, right.value)

    def _list(self) -> frozenset[Value]:
        end = _BRACKETS[self._expect("a list such as ['en', 'de']", *_BRACKETS).kind]
        values: list[Value] = []
        while not self._take(end):
            token = self._expect("a number, or text in quotes,", "value")
            if values and (kinds := (kind_of_value(values[0]), kind_of_value(token.value)))[0] != kinds[1]:
                self._fail(token.start, f"the list holds both {kinds[0]} and {kinds[1]}. Keep to one kind")
            values.append(token.value)
            if self._next.kind != end:
                self._expect(f"`,` or `{end}`", ",")
        return frozenset(values)
