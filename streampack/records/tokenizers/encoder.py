"""Texts to token ids, with the place of each token. They are the tokenizer's own, found with less work."""

import copy
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from streampack.base.arrays import offsets_of
from streampack.errors import require
from streampack.records.tokenizers.template import Span
from streampack.records.tokenizers.words import WordEncoder, any_of, cuts_between_words, ids_of_each


class Encoded(NamedTuple):
    ids: np.ndarray
    starts: Sequence[int] = ()  # of each token, in characters
    ends: Sequence[int] = ()

    def overlapping(self, text: str, span: Span) -> tuple[int, int]:
        """Return the range of the tokens that overlap the span."""
        start, end = span
        first, last = bisect_right(self.ends, start), bisect_left(self.starts, end)
        if first < last:
            # A header token that swallows the spaces after it, as Phi-3's does, is still a header.
            first += (
                bool(text[self.starts[first] : start].strip()) and text[start : self.ends[first]].isspace()
            )
            last -= (
                bool(text[end : self.ends[last - 1]].strip()) and text[self.starts[last - 1] : end].isspace()
            )
        return first, last


class _Edges(Sequence[int]):
    """One edge of each token. Asking for all at once would cost more than the few that a search needs."""

    def __init__(self, encoding: Any, side: int) -> None:
        self._encoding, self._side = encoding, side

    def __len__(self) -> int:
        return len(self._encoding)

    def __getitem__(self, position: Any) -> Any:
        return self._encoding.token_to_chars(position)[self._side]


class TextEncoder:
    """In a byte-level vocabulary each token spells a fixed number of bytes, so the ids give the places.

    That spares the tokenizer its bookkeeping of offsets, and lets a start that many texts share, such as a
    system prompt, be tokenised once. Any text whose tokens do not add up to it is asked for its offsets.
    """

    def __init__(self, original: Any, saved: dict[str, Any]) -> None:
        """`original` is a `tokenizers.Tokenizer`, and `saved` is its JSON."""
        self.backend = _bare_copy(original, saved["added_tokens"])
        self._sizes = _token_sizes(saved)
        self._needs_nfc = saved["normalizer"] is not None
        added = [token["content"] for token in saved["added_tokens"]]
        inner = {character for token in added for character in token[1:]}
        # No other token can span the start of one of these, so a text may be cut there.
        borders = [token["content"] for token in saved["added_tokens"] if not token["normalized"]]
        self._border = any_of(each for each in borders if each[0] not in inner)
        self._words = None
        if self._sizes is not None and cuts_between_words(saved["pre_tokenizer"]):
            self._words = WordEncoder(self.backend, self._sizes, saved["added_tokens"], self._needs_nfc)

    def encode(self, texts: list[str], with_places: bool) -> list[Encoded]:
        if self._sizes is None or not texts:
            return self._encode_plainly(texts, with_places)
        flat, edges = self._after_shared_start(texts)
        rows = [flat[first:end] for first, end in pairwise(edges)]
        if not with_places:
            return list(map(Encoded, rows))
        starts, ends = _byte_places(flat, self._sizes, np.array(edges))
        placed = [
            self._placed(text, Encoded(ids, starts.data[first:end], ends.data[first:end]))
            for text, ids, (first, end) in zip(texts, rows, pairwise(edges), strict=True)
        ]
        others = iter(
            self._encode_plainly([text for text, each in zip(texts, placed, strict=True) if not each], True)
        )
        return [each or next(others) for each in placed]

    def _after_shared_start(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        """Return the ids of all texts, and the edges between those of each."""
        shared = commonprefix(texts)  # noqa: RUF071 (they are no paths)
        cut = max((match.start() for match in self._border.finditer(shared)), default=0)
        parts = [*(text[cut:] for text in texts), texts[0][:cut]]
        *tails, head = self._words.encode(parts) if self._words else ids_of_each(self.backend, parts)
        # All texts at once: each call of numpy lets go of the GIL, and must then wait for it.
        edges = [0, *accumulate((len(head) + len(tail)) // 4 for tail in tails)]
        return np.frombuffer(bytearray().join(head + tail for tail in tails), np.uint32), edges

    def _placed(self, text: str, in_bytes: Encoded) -> Encoded | None:
        """Return the encoding with its places in characters; None if its tokens do not spell the text."""
        total = in_bytes.ends[-1] if len(in_bytes.ids) else 0
        if text.isascii():
            return in_bytes if total == len(text) else None
        data = np.frombuffer(text.encode(), np.uint8)
        if total != len(data) or (self._needs_nfc and not unicodedata.is_normalized("NFC", text)):
            return None
        begun = np.cumsum(data & 0xC0 != 0x80)  # for each byte, the characters that have begun
        starts, ends = np.asarray(in_bytes.starts), np.asarray(in_bytes.ends)
        return Encoded(in_bytes.ids, (begun[starts] - 1).data, begun[ends - 1].data)

    def _encode_plainly(self, texts: list[str], with_places: bool) -> list[Encoded]:
        encode = self.backend.encode_batch if with_places else self.backend.encode_batch_fast
        return [
            Encoded(np.array(each.ids, np.uint32), _Edges(each, 0), _Edges(each, 1))
            for each in (encode(texts, add_special_tokens=False) if texts else ())
        ]


def _bare_copy(original: Any, added: list[dict[str, Any]]) -> Any:
    """Return the tokenizer without truncation, padding or its post-processor, which trims offsets of spaces.

    It is put together as one is from JSON, but shares the vocabulary, which is slow to load. A Unigram
    model is copied: the last bit of a score may change in its first copy, which decides ties, and a worker
    process always has a copy.
    """
    tokenizers, model = require("tokenizers", "hf"), original.model
    bare = tokenizers.Tokenizer(copy.copy(model) if isinstance(model, tokenizers.models.Unigram) else model)
    for part in ("normalizer", "pre_tokenizer", "decoder"):
        setattr(bare, part, getattr(original, part))
    rules = [{name: value for name, value in token.items() if name != "id"} for token in added]
    bare.add_tokens([tokenizers.AddedToken(**each) for each in rules])
    return bare


def _byte_places(ids: np.ndarray, sizes: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each token starts and ends in its own text.

    Text i has the tokens edges[i]..edges[i + 1].
    """
    bounds = offsets_of(sizes[ids])
    origins = bounds[edges[:-1]].repeat(np.diff(edges))
    return bounds[:-1] - origins, bounds[1:] - origins


def _token_sizes(saved: dict[str, Any]) -> np.ndarray | None:
    """Return each token's bytes. None unless the tokenizer is byte-level, and adds and swallows nothing."""
    model, added, splitter = saved["model"], saved["added_tokens"], saved["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    to_bytes = [step for step in steps if step.get("type") == "ByteLevel"]
    is_plain = (
        model.get("type") == "BPE"
        and not any(
            model.get(name)
            for name in (
                "unk_token",
                "dropout",
                "continuing_subword_prefix",
                "end_of_word_suffix",
                "byte_fallback",
            )
        )
        and saved["normalizer"] in (None, {"type": "NFC"})
        and all(step.get("type") in ("ByteLevel", "Split", "Digits", "Punctuation") for step in steps)
        and len(to_bytes) == 1
        and not to_bytes[0]["add_prefix_space"]
        and not any(token[name] for token in added for name in ("lstrip", "rstrip", "single_word"))
    )
    if not is_plain:
        return None
    sizes = np.zeros(max([*model["vocab"].values(), *(token["id"] for token in added)]) + 1, np.int64)
    sizes[list(model["vocab"].values())] = list(map(len, model["vocab"]))
    for token in added:
        size = len(token["content"].encode())
        if token["content"] in model["vocab"] and size != len(token["content"]) and not token["special"]:
            return None  # the id would stand for two different texts
        sizes[token["id"]] = size
    return sizes
