"""Tokenising each distinct word once, where a tokenizer's rules show that no token can span two words.

A *word* ends with an ASCII letter that is followed by other ASCII than a letter or an apostrophe. It begins
where the last one ended: "if (a.b):" is "if", " (a", ".b" and "):".
"""

import re
import unicodedata
from array import array
from collections.abc import Iterable
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from streampack.base.arrays import offsets_of

_WORD = re.compile(r"(?=.)[^A-Za-z]*[A-Za-z]*(?:['\x80-\U0010ffff][^A-Za-z]*[A-Za-z]*)*", re.DOTALL)
_JOINABLE = re.compile(r"(?![A-Za-z'])[\t\n\r -~]*[A-Za-z]")  # it stays a word between any two such others
_WORDS_A_TEXT = 256
_MOST_BYTES, _BYTES_A_WORD, _BYTES_A_CHARACTER = 64 << 20, 130, 4  # about what the known words take

# No match of these goes on past the end of a word, and none looks back.
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SIGNS, _SPACES = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
PATTERNS = (
    rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",  # Llama 3
    rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",  # Qwen 2
    rf"{_CASED}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",  # o200k
)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for any of the tokens, which prefers the longest."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def cuts_between_words(splitter: dict[str, Any]) -> bool:
    """Whether the pre-tokenizer of a plain byte-level tokenizer is known to do that."""
    match splitter.get("pretokenizers", [splitter]):
        case [to_bytes] | [{"type": "Digits"}, to_bytes]:
            return bool(to_bytes.get("use_regex", True))  # which is GPT-2's pattern
        case [{"type": "Split", "pattern": {"Regex": pattern}} as split, _]:
            keeps_matches = (split["behavior"], split["invert"]) in (("Isolated", False), ("Removed", True))
            return keeps_matches and pattern in PATTERNS
    return False


def ids_of_each(backend: Any, texts: list[str]) -> list[bytes]:
    """Return each text's ids, as the bytes of uint32."""
    encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    return [array("I", each.ids).tobytes() for each in encodings]


class WordEncoder:
    """Most words have been seen before, and looking one up costs far less. Threads may share it.

    `sizes` has the bytes that each token spells, and `added` are the added tokens of its JSON.
    """

    def __init__(self, backend: Any, sizes: np.ndarray, added: list[dict[str, Any]], needs_nfc: bool) -> None:
        self._backend, self._sizes, self._needs_nfc = backend, sizes, needs_nfc
        tokens = [token["content"] for token in added]
        spellings = {*tokens, *(unicodedata.normalize("NFC", token) for token in tokens)}
        self._spanning = any_of(token for token in spellings if len(_WORD.findall(token)) > 1)
        # The tokenizer cuts a text at these before all else, and takes each part as a text of its own.
        first = any_of(token["content"] for token in added if not token["normalized"])
        self._cut_first = re.compile(f"({first.pattern})")
        self._known: dict[str, bytes] = {}
        self._bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}, "_bytes": 0}

    def encode(self, texts: list[str]) -> list[bytes]:
        """Return what `ids_of_each` would."""
        if self._bytes > _MOST_BYTES:
            self._known, self._bytes = {}, 0
        known, words = self._known, list(map(self._words_of, texts))
        new = set(chain.from_iterable(words)).difference(known)
        self._bytes += len(new) * _BYTES_A_WORD + sum(map(len, new)) * _BYTES_A_CHARACTER
        joined = self._encode_joined(list(filter(_JOINABLE.fullmatch, new)))
        others = list(new.difference(joined))
        known |= joined
        known |= dict(zip(others, ids_of_each(self._backend, others), strict=True))
        return [b"".join(map(known.__getitem__, each)) for each in words]

    def _words_of(self, text: str) -> list[str]:
        """An added token counts as a word. A part stays whole if it may hold a later one of several words."""
        if self._needs_nfc and not unicodedata.is_normalized("NFC", text):
            return [text]
        words: list[str] = []
        for number, part in enumerate(self._cut_first.split(text)):
            words += [part] if number % 2 or self._spanning.search(part) else _WORD.findall(part)
        return words

    def _encode_joined(self, words: list[str]) -> dict[str, bytes]:
        """Tokenise them as a few long texts, which is quicker. Return none if those could not be cut up."""
        texts = ["".join(words[at : at + _WORDS_A_TEXT]) for at in range(0, len(words), _WORDS_A_TEXT)]
        if not words or any(map(self._spanning.search, texts)):
            return {}
        ids = b"".join(ids_of_each(self._backend, texts))
        token_edges = offsets_of(self._sizes[np.frombuffer(ids, np.uint32)])
        word_edges = [0, *accumulate(map(len, words))]
        if token_edges[-1] != word_edges[-1]:  # the vocabulary lacks one of the bytes
            return {}
        cuts = pairwise((4 * np.searchsorted(token_edges, word_edges)).tolist())
        return {word: ids[start:end] for word, (start, end) in zip(words, cuts, strict=True)}
