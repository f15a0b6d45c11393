"""Sample keys, which say where a sample came from: `2-000000017` is record 17 of the second input."""

import re
from collections.abc import Mapping
from typing import Any

from streampack.formats.samples.record import record_key

_KEY = re.compile(r"(\d{1,9})-(\d{9,18})")


def make_key(input_number: int, record_number: int) -> str:
    """Return a record's key.

    Both numbers count from 1, and blank lines, titles and headers are no records.
    """
    return f"{input_number}-{str(record_number).zfill(9)}"


def input_of(key: str) -> str:
    """Return the number of the input, in a key of `make_key`; "" for any other key."""
    number, dash, record = key.partition("-")
    return number if dash and len(record) >= 9 and number.isdecimal() and len(number) < 8 else ""


def describe_source(key: str, manifest_info: Mapping[str, Any]) -> str | None:
    """Return a text such as "train.jsonl, record 17", or None if the key leads to none of the inputs."""
    match, inputs = _KEY.fullmatch(record_key(key)), manifest_info.get("inputs")
    if match is None or not isinstance(inputs, list) or not 1 <= int(match[1]) <= len(inputs):
        return None
    name = inputs[int(match[1]) - 1]  # None where the records came from a program
    return None if name is None else f"{name}, record {int(match[2])}"
