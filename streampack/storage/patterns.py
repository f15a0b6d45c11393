"""Brace patterns, such as shard-{000..123}.tar."""

import itertools
import os
import re

from braceexpand import braceexpand

from streampack.errors import ConfigError
from streampack.storage.urls import absolute, is_local, redact

MAX_FILES = 2_000_000


def expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern or (is_local(pattern) and os.path.exists(absolute(pattern))):
        return [pattern]
    spans = [
        abs(int(last) - int(first)) for first, last in re.findall(r"\{(\d{1,99})\.\.(\d{1,99})", pattern)
    ]
    try:
        names = (
            []
            if max(spans, default=0) > MAX_FILES
            else list(itertools.islice(braceexpand(pattern), MAX_FILES + 1))
        )
    except ValueError:
        raise ConfigError(
            f"The braces in {redact(pattern)} do not match. Write it like {{000..123}}."
        ) from None
    if not 0 < len(names) <= MAX_FILES:
        raise ConfigError(f"{redact(pattern)} names over {MAX_FILES:,} files, which is the limit.")
    return names
