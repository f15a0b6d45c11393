"""A source's `where`: its text parsed into a condition, which is checked against the shards and applied."""

import functools
import itertools
import math
import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from streampack.catalog.conditions import (
    ESCAPES,
    FLAG,
    MIRRORED,
    NUMBER,
    TEXT,
    Among,
    Between,
    Bound,
    Columns,
    Condition,
    IsNull,
    Value,
    join,
    kind_of,
    kind_of_value,
    missing_in,
    show_name,
    show_value,
)
from streampack.errors import ConfigError, did_you_mean, warn
from streampack.formats.columns import Column
from streampack.formats.shard import Shard

if TYPE_CHECKING:
    from lark import Lark, Token, Tree

LENGTH, TOKENS, LOSS_TOKENS = BUILT_IN = "length", "tokens", "loss_tokens"
_HOW_TO_ADD = (
    "Name it in prepare.index_columns for raw files, or add it to shards with `streampack index --column`"
)
_EXAMPLES = {TEXT: " == 'en'", NUMBER: " > 0", FLAG: " == true"}
_MOST_SHOWN = 20


class Filter:
    """The condition of one source. `shards` are those of the source that are read."""

    def __init__(self, text: str, source: str, shards: Sequence[Shard]) -> None:
        self._owner = f"The where of source {source!r}"
        having = {shard.column_names: shard for shard in reversed(shards)}
        stored = sorted({name for names in having for name in names})
        self.condition = parse_where(text, self._owner, stored)
        self._tests = list(self.condition.tests())
        used = {name for test in self._tests for name in test.names}
        self.stored_names = sorted(name for name in used if name in stored or name not in BUILT_IN)
        self._built_in = used.difference(self.stored_names)
        for name in self.stored_names:
            if shards and name not in stored:
                self._refuse_unknown(name, list(dict.fromkeys([LENGTH, LOSS_TOKENS, *stored])))
            if lacking := [shard for names, shard in having.items() if name not in names]:
                raise ConfigError(
                    f"{self._owner} needs the column {name!r}, which only some of its shards have: "
                    f"{lacking[0].name} does not. {_HOW_TO_ADD}, or make such shards a source of their own."
                )

    def _refuse_unknown(self, name: str, known: list[str]) -> NoReturn:
        is_compared = any(isinstance(test, Between) and name in test.names for test in self._tests)
        quotes = f" If it is meant as text, put it in quotes: {show_value(name)}." if is_compared else ""
        raise ConfigError(
            f"{self._owner} has the unknown column {name!r}.{did_you_mean(name, known)}{quotes} The columns "
            f"are {', '.join(map(show_name, known))}. {_HOW_TO_ADD}."
        )

    def _columns(self, shard: Shard, lengths: np.ndarray, losses: np.ndarray, first: int = 0) -> Columns:
        counts = {name: losses if name == LOSS_TOKENS else lengths for name in self._built_in}
        columns = {name: Column(values.astype(np.int64)) for name, values in counts.items()}
        part = slice(first, first + len(lengths))
        for name, (values, labels, missing) in shard.columns(self.stored_names).items():
            columns[name] = Column(values[part], labels, None if missing is None else missing[part])
        for test in self._tests:
            kind = kind_of(columns[test.name])
            if isinstance(test, Between):
                other = kind_of(columns[test.other])
            else:
                other = kind_of_value(test.literals[0]) if test.literals else kind
            if kind != other:
                raise ConfigError(
                    f"{self._owner} compares {kind} with {other} in `{test.text[:100]}`: {test.name} is "
                    f"{kind} in shard {shard.name}. Write a test such as "
                    f"`{show_name(test.name)}{_EXAMPLES[kind]}`."
                )
        return columns

    def check_kinds(self, shard: Shard) -> None:
        """Refuses a test that does not fit its column's kind, ahead of `narrow`, which checks each shard."""
        self._columns(shard, np.empty(0), np.empty(0))

    def texts(self) -> set[tuple[str, str]]:
        """Returns each text that a column is asked to equal, with the column's name."""
        listed = (test for test in self._tests if isinstance(test, Among))
        return {(test.name, value) for test in listed for value in test.values if isinstance(value, str)}

    def warn_of_absent(self, name: str, text: str, labels: Sequence[str]) -> None:
        shown = ", ".join(show_value(label[:40]) for label in labels[:_MOST_SHOWN])
        warn(
            f"{self._owner} has {show_value(text)}, which no sample has as its {name}."
            f"{did_you_mean(text, labels)} Some that occur: {shown or 'none'}.",
            stacklevel=2,
        )

    def narrow(
        self, mask: np.ndarray, shard: Shard, lengths: np.ndarray, losses: np.ndarray, first: int = 0
    ) -> np.ndarray:
        """Returns the mask without the samples that fail. Values may be missing in those it left out.

        The arrays are of the shard's samples from `first` on.
        """
        columns = self._columns(shard, lengths, losses, first)
        surely, possibly = self.condition.truth(columns)
        if (is_open := mask & (surely != possibly)).any():
            sample = int(is_open.argmax())
            test = self.condition.open_test(columns, sample)
            name = show_name(next(name for name in test.names if missing_in(columns[name])[sample]))
            shown = test.text if len(test.text) < 100 else "..."
            (key,) = shard.keys(np.array([first + sample]))
            raise ConfigError(
                f"{self._owner} cannot decide on sample {key!r} of shard "
                f"{shard.name}: its {name} is missing or NaN. Write `{name} is not null and {shown}` to "
                f"leave such samples out, or `({name} is null or {shown})` to read them."
            )
        return mask & surely


MAX_DEPTH = 32
_GRAMMAR = r"""
    ?or: and ("or"i and)*
    ?and: factor ("and"i factor)*
    ?factor: NOT factor -> not
           | OPEN or ")" -> group
           | _operand (SIGN _operand)+ -> comparisons
           | _column "is"i [NOT] ("null"i | "none"i) -> is_null
           | _column [NOT] "in"i (OPEN list ")" | "[" list "]") -> in
           | _column -> flag
    list: (_value ("," _value)* ","?)?
    _operand: _column | _value
    _column: NAME | QUOTED_NAME
    _value: NUMBER | TEXT | TRUE | FALSE

    NOT: "not"i
    TRUE: "true"i
    FALSE: "false"i
    OPEN: "("
    SIGN: /([=!]=|[<>]=?)(?![=!<>])/
    NAME: /[^\W\d]\w*(\.\w+)*/
    QUOTED_NAME: /`([^`]|``)+`/
    NUMBER: /[-+]?\.?[0-9]([eE][-+]|[\w.])*/
    TEXT: /'([^'\\]|\\.)*'|"([^"\\]|\\.)*"/s
    %ignore /\s+/
"""
_COLUMN_TOKENS = ("NAME", "QUOTED_NAME")
# What a message asks for, by the first of these tokens that could have come next.
_EXPECTED = {
    "NAME": "a column or a value",
    "NULL": "`null`",
    "LSQB": "a list such as ['en', 'de']",
    "NUMBER": "a number, or text in quotes,",
    "$END": "`and`, `or` or the end",
    "AND": "`and`, `or` or `)`",
    "RSQB": "`,` or `]`",
    "RPAR": "`,` or `)`",
    "SIGN": "one of ==, !=, <, <=, > and >=",
    "IN": "`in`",
}
_EXAMPLE = "score >= 0.7 and lang in ['en', 'de']"
_STRAY_MARK = re.compile(r"[=!<>]+|&&|\|\||\S")
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]{{1,3}})?")
_MAX_NUMBER_CHARACTERS = 100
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
        "null none": "Ask for a missing value with `is null` or `is not null`",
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


class _Operand(NamedTuple):
    is_column: bool
    start: int
    value: Value  # a literal, or the column's name


def parse_where(text: str, owner: str, stored: Collection[str] = ()) -> Condition:
    """Returns the condition. `owner` begins an error's message, and `stored` names the index columns."""
    return _Reader(text, owner, stored).read()


@functools.cache
def _parser() -> "Lark":
    from lark import Lark

    return Lark(_GRAMMAR, start="or", parser="lalr", lexer="basic")


class _Reader:
    """Turns the syntax tree of one text into a condition, or says what is wrong with the text and where."""

    def __init__(self, text: str, owner: str, stored: Collection[str]) -> None:
        self._text, self._owner, self._stored = text, owner, stored

    def read(self) -> Condition:
        from lark import UnexpectedCharacters, UnexpectedToken

        parser = _parser().parse_interactive(self._text)
        tokens: list[Any] = []
        try:
            for token in parser.iter_parse():
                tokens.append(token)
            tree = parser.feed_eof()
        except UnexpectedCharacters as error:
            start = error.pos_in_stream or 0
            self._refuse_syntax(start, _STRAY_MARK.findall(self._text, start)[0], parser.accepts())
        except UnexpectedToken as error:
            if error.token.type == "$END":
                self._refuse_syntax(len(self._text), "", parser.accepts())
            if error.token in ("(", "[") and tokens[1:] and tokens[-2].type in _COLUMN_TOKENS:
                self._fail(
                    tokens[-2].start_pos, "there are no calls or subscripts. Store the result as a column"
                )
            self._refuse_syntax(tokens[-1].start_pos, str(error.token), parser.accepts())
        return self._condition(tree, 0)

    def _fail(self, start: int, problem: str) -> NoReturn:
        before, after = self._text[max(start - 30, 0) : start], self._text[start : start + 30]
        shown = re.sub(r"\s", " ", f"{before}{after}")
        raise ConfigError(
            f"{self._owner} cannot be read at character {start + 1}: {problem}.\n"
            f"    {shown}\n    {' ' * len(before)}^"
        ) from None

    def _refuse_syntax(self, start: int, text: str, accepted: set[str]) -> NoReturn:
        if fix := _NO_ARITHMETIC if text.startswith(("+", "-")) else _FIXES.get(text.lower()):
            self._fail(start, f"{text[:30]!r} has no meaning here. {fix}")
        actual = f"it has {text[:30]!r}" if text else "it ends"
        expected = next((words for token, words in _EXPECTED.items() if token in accepted), _EXPECTED["$END"])
        self._fail(start, f"{actual} where {expected} should be. A condition looks like this: {_EXAMPLE}")

    def _condition(self, tree: "Tree[Any]", depth: int) -> Condition:
        children: list[Any] = tree.children
        if tree.data in ("and", "or"):
            return join(str(tree.data), [self._condition(child, depth) for child in children])
        if tree.data in ("not", "group"):
            if depth == MAX_DEPTH:
                self._fail(children[0].start_pos, f"it is nested over {MAX_DEPTH} deep. Write it more flatly")
            inner = self._condition(children[1], depth + 1)
            return inner.opposite() if tree.data == "not" else inner
        if tree.data == "comparisons":
            links = zip(children[1::2], itertools.pairwise(map(self._operand, children[::2])), strict=True)
            return join("and", [self._comparison(left, str(sign), right) for sign, (left, right) in links])
        name = str(self._operand(children[0]).value)
        if tree.data == "flag":
            return Among(name, frozenset([True]), True)
        is_wanted = children[1] is None  # or else it is `not`
        if tree.data == "is_null":
            return IsNull(name, is_wanted)
        return Among(name, self._values(children[-1].children), is_wanted)

    def _comparison(self, left: _Operand, sign: str, right: _Operand) -> Condition:
        if not left.is_column and not right.is_column:
            self._fail(
                left.start, "it compares two values. A column's name takes no quotes, or else backticks"
            )
        if not left.is_column or (right.is_column and str(right.value) < str(left.value)):
            left, sign, right = right, MIRRORED[sign], left
        if right.is_column:
            return Between(str(left.value), sign, str(right.value))
        if sign in ("==", "!="):
            return Among(str(left.value), frozenset([right.value]), sign == "==")
        return Bound(str(left.value), sign, right.value)

    def _values(self, tokens: "list[Token]") -> frozenset[Value]:
        items = [self._operand(token) for token in tokens]
        for item in items:
            if (first := kind_of_value(items[0].value)) != (kind := kind_of_value(item.value)):
                self._fail(item.start, f"the list holds both {first} and {kind}. Keep to one kind")
        return frozenset(item.value for item in items)

    def _operand(self, token: "Token") -> _Operand:
        start, text = token.start_pos or 0, str(token)
        if token.type == "NAME":
            self._check_bare(start, text)
            return _Operand(True, start, self._column(text))
        if token.type == "QUOTED_NAME":
            return _Operand(True, start, self._column(text[1:-1].replace("``", "`")))
        if token.type == "NUMBER":
            return _Operand(False, start, self._number(start, text))
        if token.type == "TEXT":
            return _Operand(False, start, self._unescape(start + 1, text[1:-1]))
        return _Operand(False, start, token.type == "TRUE")

    def _column(self, name: str) -> str:
        return LENGTH if name == TOKENS and not {LENGTH, TOKENS}.intersection(self._stored) else name

    def _check_bare(self, start: int, name: str) -> None:
        """Refuses a name that needs backticks and has none."""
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
