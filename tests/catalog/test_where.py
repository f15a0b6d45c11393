"""The language of `where`: what it parses, what it refuses, and what it makes of columns."""

import math
import operator
import random

import numpy as np
import pytest

from streampack.catalog.where import parse_where
from streampack.errors import ConfigError
from streampack.formats.columns import Column

SIGNS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def parse(text):
    return parse_where(text, "The where of source 'web'")


def column_of(values, dtype=None):
    missing = np.array([value is None for value in values])
    present = [value for value in values if value is not None]
    if isinstance(present[0], str):
        labels = tuple(dict.fromkeys(present))
        codes = [0 if value is None else labels.index(value) for value in values]
        return Column(np.array(codes), labels, missing if missing.any() else None)
    filled = [type(present[0])() if value is None else value for value in values]
    return Column(np.array(filled, dtype), None, missing if missing.any() else None)


def results(text, **columns):
    """True, False, or None where a missing value leaves it open."""
    columns = {name: own if isinstance(own, Column) else column_of(own) for name, own in columns.items()}
    surely, possibly = parse(text).truth(columns)
    return [
        sure if sure == may else None for sure, may in zip(surely.tolist(), possibly.tolist(), strict=True)
    ]


POOLS = {
    "number": (["n", "m", "x", "y"], [-2, 0, 1, 3, 0.7, -0.5, 1e-3, 2.0, 1e3]),
    "text": (["s", "t"], ["en", "de", "", "it's", 'a "b"', "back\\slash", "été", "two\nlines"]),
    "flag": (["f", "g"], [True, False]),
}


def random_row(rng):
    numbers, texts = POOLS["number"][1], POOLS["text"][1]
    row = {name: int(rng.choice(numbers)) for name in "nm"}
    row |= {name: float(rng.choice([*numbers, math.nan, math.inf])) for name in "xy"}
    row |= {name: rng.choice(texts) for name in "st"} | {name: rng.random() < 0.5 for name in "fg"}
    return {name: None if name in "mytg" and rng.random() < 0.2 else value for name, value in row.items()}


def is_null(value):
    return value is None or value != value


def either(values, decisive):
    """`or` if True decides, and `and` if False does."""
    return decisive if decisive in values else None if None in values else not decisive


def random_test(rng):
    """A text, and a function that gives its result for a row."""
    names, values = POOLS[rng.choice(list(POOLS))]
    name, is_negated, form = rng.choice(names), rng.random() < 0.5, rng.randrange(5)
    word = "not " * is_negated
    if form == 0:
        return f"{name} is {word}{rng.choice(['null', 'None'])}", lambda row: is_null(row[name]) != is_negated
    if form == 1:
        listed = rng.sample(values, rng.randint(1, 2))
        return f"{name} {word}in {listed}", (
            lambda row: None if is_null(row[name]) else (row[name] in listed) != is_negated
        )
    if form == 2 and name in "fg":
        return name, lambda row: row[name]
    # In a chain, a column stands on at least one side of each sign.
    first = rng.randrange(2)
    operands = [
        (True, rng.choice(names)) if at % 2 == first or rng.random() < 0.3 else (False, rng.choice(values))
        for at in range(rng.randint(2, 4))
    ]
    signs = [rng.choice(list(SIGNS)) for _ in operands[1:]]

    def result(row):
        found = [row[each] if is_column else each for is_column, each in operands]
        links = zip(found, signs, found[1:], strict=False)
        return either(
            [None if is_null(a) or is_null(b) else getattr(operator, SIGNS[s])(a, b) for a, s, b in links],
            False,
        )

    shown = [each if is_column else repr(each) for is_column, each in operands]
    return shown[0] + "".join(map("".join, zip(signs, shown[1:], strict=True))), result


def random_condition(rng, depth):
    form = rng.choice(["test", "not", "and", "or"]) if depth else "test"
    if form == "test":
        return random_test(rng)
    if form == "not":
        text, inner = random_condition(rng, depth - 1)
        return f"not ({text})", lambda row: None if (found := inner(row)) is None else not found
    parts = [random_condition(rng, depth - 1) for _ in range(rng.randint(2, 3))]
    text = f" {form} ".join(f"({text})" if form == "and" and " or " in text else text for text, _ in parts)
    return text, lambda row: either([part(row) for _, part in parts], form == "or")


def test_random_conditions_mean_what_they_do_in_python():
    rng = random.Random(0)
    rows = [random_row(rng) for _ in range(40)]
    columns = {name: column_of([row[name] for row in rows]) for name in rows[0]}
    whole = [at for at, row in enumerate(rows) if not any(map(is_null, row.values()))]
    seen = set()
    for _ in range(500):
        text, result = random_condition(rng, 3)
        found = results(text, **columns)
        assert found == [result(row) for row in rows], text
        code = compile(text, "where", "eval")
        assert [found[at] for at in whole] == [eval(code, {"null": None}, rows[at]) for at in whole], text
        canonical = parse(text).text
        assert parse(canonical).text == canonical
        assert results(canonical, **columns) == found
        seen.update(found)
    assert whole and seen == {True, False, None}


@pytest.mark.parametrize(
    ("canonical", "spellings"),
    [
        ("score >= 0.7", ["score>=.70", " 7e-1 <= score", "not score < +0.7"]),
        ("length <= 4096 and length > 10", ["10 < tokens <= 4_096", "(length<=4096.0)\nAND 1e1<`length`"]),
        ("lang in ['de', 'en']", ['lang IN ("en", "de", "en",)', "not lang not in ['en','de']"]),
        ("lang != 'en'", ["lang not in ['en']", "not 'en' == lang"]),
        ("not toxic", ["toxic == False", "toxic != true", "not not not ((toxic))"]),
        ("a is null or b <= 0", ["not (b > -0.0 and a is not None)", "a IS NULL or (0 >= b or a is null)"]),
        ("a < b", ["b > a"]),
        ("`in` == 1 and `meta.a``b` == 'it\\'s'", ['`meta.a``b` == "it\'s" and `in` == 1']),
    ],
)
def test_spelling_does_not_change_the_canonical_text(canonical, spellings):
    assert {parse(text).text for text in [canonical, *spellings]} == {canonical}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_stored_decimal_equals_its_literal(dtype):
    score = column_of([0.7, 0.1, 0.0], dtype)
    assert results("score >= 0.7", score=score) == [True, False, False]
    assert results("score <= 0.1", score=score) == [False, True, True]
    assert results("score in [0.1, 0.7, 1e300, 1e-60]", score=score) == [True, True, False]
    assert results("1e-60 <= score < 1e300", score=score) == [True, True, False]


def test_large_integers_compare_exactly():
    big = 2**53
    ids = [big, big + 1, 2**63 - 1, -(2**63)]
    assert results(f"id == {big + 1}", id=ids) == [False, True, False, False]
    assert results(f"id > {big}.5", id=ids) == [False, True, True, False]
    assert results(f"id in [{big}, {2**63}, 0.5]", id=ids) == [True, False, False, False]
    assert results(f"-1e30 < id < {2**63}", id=ids) == [True] * 4
    assert results("id == x", id=ids, x=[float(each) for each in ids]) == [True, False, False, True]
    assert results("x < id", id=ids, x=[float(each) for each in ids]) == [False, True, False, False]


def test_a_missing_value_leaves_open_only_what_depends_on_it():
    columns = {"score": [0.9, None, math.nan, None], "good": [False, False, False, True]}
    assert results("score >= 0.7 or good", **columns) == [True, None, None, True]
    assert results("score != 0.7 and good", **columns) == [False, False, False, None]
    assert results("score is not null and score >= 0.7", **columns) == [True, False, False, False]


def test_a_name_with_dots_needs_no_backticks_if_a_column_has_it():
    assert parse_where("meta.score > 1", "It", ["meta.score"]).text == "`meta.score` > 1"
    with pytest.raises(ConfigError, match=r"Did you mean 'meta\.score'"):
        parse_where("meta.scor > 1", "It", ["meta.score"])


def test_an_empty_list_holds_nothing():
    assert results("n not in [] and not s in []", n=[1, 2], s=["a", "b"]) == [True, True]


@pytest.mark.parametrize(
    ("text", "place", "fix"),
    [
        ("lang = 'en'", 6, "Write =="),
        ("a > 1 && b > 2", 7, "Write `and`"),
        ("(a > 1) | (b > 2)", 9, "Write `or`"),
        ("!toxic", 1, "Write `not`"),
        ("a <> 1", 3, "Write !="),
        ("a => 1", 3, "Write >="),
        ("len(text) > 3", 1, "no calls"),
        ("meta['a'] > 3", 1, "no calls or subscripts"),
        ("score.real > 3", 1, "no attributes"),
        ("lang == 'EN'.lower()", 13, "no attributes or methods"),
        ("my-score > 3", 3, "backticks"),
        ("loss_tokens / length > 0.5", 13, "no arithmetic"),
        ("length -1 > 5", 8, "no arithmetic"),
        ("score == None", 10, "`is null`"),
        ("lang in ['en', null]", 16, "`is null`"),
        ("lang in [en]", 10, "text in quotes"),
        ("lang in 'en'", 9, "a list such as"),
        ("lang in ['en' 'de']", 15, "`,` or `]`"),
        ("lang in ['en', 1]", 16, "both text and a number"),
        ("lang == 'en", 9, "Close the quote"),
        ("lang == \u201cen\u201d", 9, "straight quotes"),
        ("path == 'c:\\data'", 12, "backslash"),
        ('"score" > 0.5', 1, "takes no quotes"),
        ("'en' in lang", 6, "one of =="),
        ("score > 0,7", 10, "looks like this"),
        ("length < 4k", 10, "not a number"),
        ("length < 1e999", 10, "not a number"),
        ("(a > 1", 7, "it ends where"),
        ("a > 1 and", 10, "it ends where"),
        (" ", 2, "it ends where"),
        ("toxic is true", 10, "`null` should be"),
        pytest.param("(" * 9000, 9001, "it ends where", id="open"),
        pytest.param("length < " + "9" * 90_000, 10, "not a number", id="long"),
        pytest.param("(" * 9000 + "a" + ")" * 9000, 33, "nested over 32 deep", id="parentheses"),
        pytest.param("not " * 20_000 + "a", 129, "nested over 32 deep", id="nots"),
    ],
)
def test_anything_else_is_refused_with_its_place_and_a_fix(text, place, fix):
    with pytest.raises(ConfigError, match=f"source 'web' cannot be read at character {place}: ") as error:
        parse(text)
    assert fix in str(error.value)
    assert len(str(error.value)) < 400


def test_random_text_parses_or_is_a_config_error():
    rng = random.Random(1)
    words = [
        "a",
        "1",
        "-",
        "'x'",
        "'",
        "`",
        "(",
        ")",
        "[",
        "]",
        ",",
        "<",
        "==",
        "not",
        "in",
        "is",
        "or",
        "null",
    ]
    parsed = 0
    for _ in range(3000):
        try:
            parsed += bool(parse(" ".join(rng.choices(words, k=rng.randint(1, 5)))).text)
        except ConfigError as error:
            assert "at character" in str(error)
    assert parsed
