"""Tokens as the bytes that they spell, so that a text is found however it was cut into tokens."""

import itertools
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from streampack.base.arrays import offsets_of, row_type
from streampack.base.jit import lean_kernel
from streampack.base.recycling import Recycler
from streampack.records.tokenizers.hf_tokenizer import HuggingFaceTokenizer
from streampack.records.tokenizers.tokenizer import Tokenizer

SLACK = 16  # bytes after a text, so that whole words may be read and written at its end
_WORD, _TWO_WORDS = np.dtype(np.uint64), row_type(np.uint64, "first", "second")
_TEXTS_AT_ONCE = 4096
_IGNORED = (string.whitespace + string.punctuation).encode().translate(None, b"+=<>^/%")
_CONTROL = re.compile(r"<\|\w{1,30}\|>")
_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
# A byte-level vocabulary writes the visible bytes as themselves, and the others as characters from 256 on.
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + at): byte for at, byte in enumerate(_HIDDEN)}


def letters_of(text: bytes) -> bytes:
    """Return the text without ASCII's case, spaces and punctuation. Signs of arithmetic stay."""
    return text.lower().translate(None, _IGNORED)


def padded(text: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(text) + bytes(SLACK), np.uint8)


def words_of(text: np.ndarray, word: np.dtype = _WORD) -> np.ndarray:
    """Return a view in which item i is the word that begins at byte i."""
    return np.ndarray(len(text) - word.itemsize + 1, word, text, strides=(1,))


def _spellings(backend: Any, count: int) -> list[bytes]:
    """Each token is decoded after another, since some decoders drop a first token's space."""
    anchor = backend.encode("a", add_special_tokens=False).ids[-1:]
    before = len(backend.decode(anchor, skip_special_tokens=False))
    texts = backend.decode_batch([[*anchor, token] for token in range(count)], skip_special_tokens=False)
    spelt = [text[before:].encode() for text in texts]
    for token in (token for token, text in enumerate(texts) if "\ufffd" in text):  # part of a character
        name = backend.id_to_token(token) or ""
        if fallback := _FALLBACK.fullmatch(name):
            spelt[token] = bytes.fromhex(fallback[1])
        elif _BYTE_OF.keys() >= set(name):
            spelt[token] = bytes(map(_BYTE_OF.__getitem__, name))
    return spelt


@lean_kernel
def _spell(
    tokens: np.ndarray,
    bounds: np.ndarray,
    heads: np.ndarray,
    sizes: np.ndarray,
    starts: np.ndarray,
    pool: np.ndarray,
    out: np.ndarray,
    ends: np.ndarray,
) -> bool:
    """Each token writes 16 bytes, and the next writes over those too many. False if `out` is short."""
    at, unknown = np.uint64(0), np.uint32(len(heads) - 1)
    spare = len(out) - SLACK * len(tokens)  # for the longer tokens
    for row in range(len(bounds) - 1):
        place, end = np.uint64(bounds[row]), np.uint64(bounds[row + 1])
        while place < end:
            token = unknown
            while place < end and sizes[token] <= SLACK:  # a loop of its own stays in the registers
                token = min(np.uint32(tokens[place]), unknown)
                out[at] = heads[token]
                at += np.uint64(sizes[token])
                place += np.uint64(1)
            if sizes[token] > SLACK:
                size, at = starts[token + 1] - starts[token], at - np.uint64(sizes[token])
                if (spare := spare - size) < 0:
                    return False
                for done in range(SLACK, size, SLACK):
                    out[at + np.uint64(done)] = pool[starts[token] + done]
                at += np.uint64(size)
        ends[row + 1] = at
    return True


class Spelling:
    """The bytes of each token. With `is_loose` they are its letters, and a special token has none."""

    def __init__(self, tokenizer: Tokenizer, *, is_loose: bool) -> None:
        count, self._is_loose = tokenizer.info.vocab_size, is_loose
        self._backend = tokenizer.backend if isinstance(tokenizer, HuggingFaceTokenizer) else None
        if self._backend:
            spelt = _spellings(self._backend, count)
            special = {at for at, token in self._backend.get_added_tokens_decoder().items() if token.special}
        else:
            special = set(range(256, count))
            spelt = [tokenizer.decode([at]).encode() if at in special else bytes([at]) for at in range(count)]
        self._special = re.compile(
            b"|".join(
                [
                    _CONTROL.pattern.encode(),
                    *(re.escape(spelt[at].strip()) for at in special if spelt[at].strip()),
                ]
            )
        )
        if is_loose:
            spelt = [b"" if at in special else letters_of(text) for at, text in enumerate(spelt)]
        self._memory = Recycler()
        spelt.append(b"")  # for every id beyond the vocabulary
        self._sizes = np.array(list(map(len, spelt)), np.int32)
        self._starts, self._pool = offsets_of(self._sizes), padded(b"".join(spelt))
        self._heads = words_of(self._pool, _TWO_WORDS)[self._starts[:-1]]
        self._small_sizes = np.minimum(self._sizes, SLACK + 1).astype(np.uint8)  # which stay in the cache

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_backend": None}  # a worker spells only tokens

    def spell(self, tokens: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the bytes of some rows of tokens, with slack after them, and the rows' bounds in those."""
        ends, size = np.zeros(len(bounds), np.int64), 17 * len(tokens) + 4 * SLACK
        tables = self._heads, self._small_sizes, self._starts, words_of(self._pool, _TWO_WORDS)
        while True:  # the pages that are not written cost nothing
            text = self._memory.take(size)
            if _spell(tokens, bounds, *tables, words_of(text, _TWO_WORDS), ends):
                return text[: ends[-1] + SLACK], ends
            size *= 2

    def token_ends(self, tokens: np.ndarray) -> np.ndarray:
        return self._sizes.take(tokens, mode="clip").cumsum()

    def plain_letters(self, text: str) -> bytes | None:
        """Return the letters of a text that needs no tokenizer to tell them."""
        is_plain = self._is_loose and text.isascii() and not self._special.search(text.encode())
        return letters_of(text.encode()) if is_plain else None

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        """The way through tokens makes a text what the data would hold, as in Unicode's forms."""
        texts = [text.encode(errors="replace").decode() for text in texts]
        if self._backend:
            return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [(_CONTROL.sub("", text) if self._is_loose else text).encode() for text in texts]


class IdSpelling:
    """Without a tokenizer, each id spells its own four bytes."""

    def spell(self, tokens: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids = np.zeros(len(tokens) + SLACK // 4, "<u4")
        ids[: len(tokens)] = tokens
        return ids.view(np.uint8), 4 * bounds

    def token_ends(self, tokens: np.ndarray) -> np.ndarray:
        return 4 * np.arange(1, len(tokens) + 1)

    def plain_letters(self, text: str) -> bytes | None:
        return None

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        return [() for _ in texts]


def spell_all(spelling: Spelling | IdSpelling, texts: Sequence[str | np.ndarray]) -> list[bytes]:
    """Return the bytes of each text or array of ids."""
    plain = [spelling.plain_letters(text) if isinstance(text, str) else None for text in texts]
    others, spelt = [text for text, known in zip(texts, plain, strict=True) if known is None], list[bytes]()
    for first in range(0, len(others), _TEXTS_AT_ONCE):
        part = others[first : first + _TEXTS_AT_ONCE]
        encoded = iter(spelling.encode([text for text in part if isinstance(text, str)]))
        rows = [next(encoded) if isinstance(text, str) else text.tolist() for text in part]
        tokens = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        joined, ends = spelling.spell(tokens, offsets_of(np.array(list(map(len, rows)))))
        spelt += [joined[start:end].tobytes() for start, end in itertools.pairwise(ends.tolist())]
    spelt.reverse()
    return [spelt.pop() if known is None else known for known in plain]
