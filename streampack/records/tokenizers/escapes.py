"""Encode the spelling of a control token as plain text, in a text that also holds real control tokens.

A tokenizer looks for its added tokens first, and normalises the rest afterwards. So a BREAK inside a spelling
hides it from that search, and a normaliser that removes each BREAK gives the model the original characters.
The text is still tokenised whole, so SentencePiece adds no space around the spelling.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from streampack.errors import InputError, Option, require
from streampack.records.shapes.content import Pieces
from streampack.records.tokenizers.encoder import Encoded

# No filter of a template changes digits. The first one occurs only once, so two breaks cannot overlap.
BREAK = "7092836450918253640192"
_LEAST_LIKELY = -1e6


def spellings(pattern: re.Pattern[str], text: str, start: int = 0) -> Iterator[re.Match[str]]:
    """Yield every match, also those that overlap."""
    while match := pattern.search(text, start):
        yield match
        start = match.start() + 1


def with_breaks(pieces: Pieces, matches: Iterable[re.Match[str]]) -> Pieces:
    """Return the pieces with a BREAK in each match. The matches are in the pieces' joined text."""
    cuts = []
    for match in matches:
        if len(match[0]) == 1:
            raise cannot_escape(match[0])
        cuts.append(match.start() + 1)
    result, offset = [], 0
    for text, trained in pieces:
        inside = cuts[bisect_left(cuts, offset + 1) : bisect_left(cuts, offset + len(text) + 1)]
        edges = [0, *(cut - offset for cut in inside), len(text)]
        result.append((BREAK.join(text[start:end] for start, end in pairwise(edges)), trained))
        offset += len(text)
    return result


def cannot_escape(token: str) -> InputError:
    return InputError(
        f"its text spells {token!r}, which this tokenizer cannot encode as plain text. Remove it, or pass "
        + Option("prepare.special_text", "strip")
        + " to have it removed, or "
        + Option("prepare.special_text", "keep")
        + " if the token is meant."
    )


class EscapedEncoder:
    """A copy of a tokenizer, for the texts that hold a BREAK."""

    def __init__(self, backend: Any, controls: Collection[str]) -> None:
        saved = json.loads(backend.to_str())
        added = [token for token in saved["added_tokens"] if token["content"] in controls]
        for token in added:
            token["normalized"] = False
        self._control_ids = np.array([token["id"] for token in added])
        steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}, saved["normalizer"]]
        saved["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        _avoid(saved["model"], controls)
        self._backend = require("tokenizers", "hf").Tokenizer.from_str(json.dumps(saved))
        # An added token of digits would be found inside a BREAK, which then could not be removed.
        self._removes_breaks = self._backend.encode(f"a{BREAK}b").ids == self._backend.encode("ab").ids

    def encode(self, text: str) -> Encoded | InputError:
        if not self._removes_breaks:
            return cannot_escape(text[text.index(BREAK) - 1 :].replace(BREAK, "")[:20])
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids, offsets = np.array(encoding.ids, np.uint32), encoding.offsets
        for position in np.flatnonzero(np.isin(ids, self._control_ids)):
            if BREAK in (spelling := text[slice(*offsets[position])]):
                return cannot_escape(spelling.replace(BREAK, "").strip())
        return Encoded(ids, [start for start, _ in offsets], [end for _, end in offsets])


def _avoid(model: dict[str, Any], controls: Collection[str]) -> None:
    """Keep the model itself from making a control token out of characters, as a Unigram model would."""
    if model["type"] == "Unigram":
        model["vocab"] = [
            [piece, _LEAST_LIKELY if piece in controls else score] for piece, score in model["vocab"]
        ]
    elif model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if "".join(pair) not in controls]
