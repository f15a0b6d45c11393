"""Finding a text, or the items of an evaluation set, in the bytes that some rows of tokens spell.

A matcher returns rows of MATCH. For a set, every window of 16 letters is in a hash table, and every eighth
window of the data is looked up. So each common run of 24 letters is met, and is then compared byte by byte.

A sample is a hit if such runs hold half of one of an item's texts, or 400 letters. They must hold 50 letters,
unless they are all of a shorter question. The chat template's words do not count, and nor do those that
several items share: 3 to 10 items, by the size of the set.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streampack.base.arrays import as_table, offsets_of, row_type, span_indices
from streampack.base.jit import kernel, lean_kernel
from streampack.errors import InputError
from streampack.report.search.items import Item
from streampack.report.search.spelling import IdSpelling, Spelling, padded, spell_all, words_of

# Bytes first..end of all rows. For a set: the text that they belong to, its first letter among those of all
# texts, and how many of the text's own letters the row holds.
MATCH = row_type(np.int64, "row", "first", "end", "text", "place", "covered")
_WINDOW, _STRIDE = 16, 8
SHORTEST_RUN = _WINDOW + _STRIDE
# A text is found if a sample holds half of its own letters, within these bounds; a shorter one, whole.
_FEWEST_LETTERS, _ENOUGH_LETTERS = 50, 400
_FEWEST_OWN = 20
_TEMPLATE_REMAINS = 10  # letters that are too few to be known as a template's, such as a last "Answer:"
_MOST_SHARING, _MOST_REPEATS = 10, 64
_SIFTED_AT_ONCE = 1024
_PLACE_BITS = 26
_PLACES = np.uint64((1 << _PLACE_BITS) - 1)


@kernel
def _occurrences(
    text: np.ndarray, words: np.ndarray, ends: np.ndarray, needle: np.ndarray, head: Any, mask: Any
) -> np.ndarray:
    matches, size = [(0, 0, 0, 0, 0, 0)], len(needle)  # the first row only gives the type
    for row in range(len(ends) - 1):
        at, last = ends[row], ends[row + 1] - size
        while at <= last:
            same = 0
            if words[np.uint64(at)] & mask == head:
                while same < size and text[at + same] == needle[same]:
                    same += 1
                if same == size:
                    matches.append((row, at, at + size, 0, 0, size))
                    at += size - 1
            at += 1
    return np.array(matches)[1:]


class TextMatcher:
    def __init__(self, spelling: Spelling, text: str) -> None:
        (spelt,), literal = spell_all(spelling, [text]), text.encode(errors="surrogateescape")
        spelt = spelt if text[0].isspace() else spelt.lstrip()  # some tokenizers add a space
        self.spelling, self._needles = spelling, {literal, spelt if spelt.strip() else literal}

    def match(self, text: np.ndarray, ends: np.ndarray) -> np.ndarray:
        parts = []
        for needle in self._needles:
            head, mask = (words_of(padded(each[:8]))[0] for each in (needle, b"\xff" * len(needle)))
            parts.append(
                _occurrences(text, words_of(text), ends, np.frombuffer(needle, np.uint8), head, mask)
            )
        return as_table(np.concatenate(parts), MATCH, "matches")


def _hash(low: Any, high: Any) -> Any:
    value = low * np.uint64(0x9E3779B97F4A7C15) + high
    return (value ^ (value >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)


def _two_bits(hashes: Any) -> Any:
    one, last = np.uint64(1), np.uint64(63)
    return one << (hashes >> np.uint64(26) & last) | one << (hashes >> np.uint64(32) & last)


_hash_of, _two_bits_of = lean_kernel(_hash), lean_kernel(_two_bits)


class _Index(NamedTuple):
    letters: np.ndarray  # of all texts, end to end
    bounds: np.ndarray  # of each text
    shortest: np.ndarray  # the run that counts, for each text
    is_indexed: np.ndarray  # for each letter, whether its window is among the keys


@kernel
def _sift(words: np.ndarray, sieve: np.ndarray, shift: Any, passed: np.ndarray) -> None:
    """Flag each eighth window that may be a key. The middle loop is short, so its misses overlap."""
    hashes, known = np.empty(_SIFTED_AT_ONCE, np.uint64), np.empty(_SIFTED_AT_ONCE, np.uint64)
    for first in range(0, len(passed), _SIFTED_AT_ONCE):
        flags, own = passed[first : first + _SIFTED_AT_ONCE], words[first:]
        for at in range(len(flags)):
            hashes[at] = _hash_of(own[at], own[at + 1])
        for at in range(len(flags)):
            known[at] = sieve[hashes[at] >> shift]
        for at in range(len(flags)):
            flags[at] = ~known[at] & _two_bits_of(hashes[at]) == np.uint64(0)


@lean_kernel
def _pair(
    places: np.ndarray,
    hashes: np.ndarray,
    firsts: np.ndarray,
    stops: np.ndarray,
    keys: np.ndarray,
    ours: np.ndarray,
    theirs: np.ndarray,
    pairs: np.ndarray,
) -> int:
    """Fill in the places of windows in the data and of those in the set that are like them, and count those.

    A run of 24 goes on for four letters on one side of its window. Most common phrases do not.
    """
    count = kept = 0
    for window in range(len(places)):
        pairs[1, window] = keys[min(firsts[window], len(keys) - 1)]  # so that the cache fetches them together
    for window in range(len(places)):
        for entry in range(firsts[window], stops[window]):
            pairs[0, count], pairs[1, count] = places[window], keys[entry] & _PLACES
            count += keys[entry] ^ hashes[window] <= _PLACES
    for pair in range(count):
        pairs[0, kept], pairs[1, kept] = here, there = pairs[0, pair], pairs[1, pair]
        kept += (ours[here - 4] == theirs[there - 4]) | (ours[here + 12] == theirs[there + 12])
    return kept


@kernel
def _common_runs(text: np.ndarray, ends: np.ndarray, pairs: np.ndarray, index: Any) -> np.ndarray:
    """Each of `pairs` is a row, a window's place in `text`, a text of the set, and its window's place."""
    letters, bounds, shortest, is_indexed = index
    runs = [(0, 0, 0, 0, 0, 0)]
    for pair in range(len(pairs)):
        row, at, number, place = pairs[pair, 0], pairs[pair, 1], pairs[pair, 2], pairs[pair, 3]
        left, most = 0, min(at - ends[row], place - bounds[number])
        while left < most and text[at - left - 1] == letters[place - left - 1]:
            left += 1
            if left % _STRIDE == 0 and is_indexed[place - left]:
                left = -1  # the run was met there
                break
        right, most = 0, min(ends[row + 1] - at, bounds[number + 1] - place) * (left >= 0)
        while right < most and text[at + right] == letters[place + right]:
            right += 1
        if right >= _WINDOW and left + right >= shortest[number]:
            runs.append((row, at - left, at + right, number, place - left, 0))
    return np.array(runs)[1:]


def _keys(letters: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return a sorted key for each window within a text: the top of its hash, and its place below that."""
    places = span_indices(bounds[:-1], np.maximum(np.diff(bounds) - _WINDOW + 1, 0))
    words = words_of(letters)
    return np.sort(_hash(words[places], words[places + 8]) & ~_PLACES | places.astype(np.uint64))


def _windows_of_templates(keys: np.ndarray, item_at: np.ndarray, sharing: int, template: bytes) -> np.ndarray:
    """Return a flag for each key: whether many items have its window, or the chat template has."""
    hashes, items = keys & ~_PLACES, item_at[keys & _PLACES]
    is_new = np.ones(len(keys), bool)
    is_new[1:] = hashes[1:] != hashes[:-1]
    groups = is_new.cumsum() - 1
    is_common = np.bincount(groups, is_new | (np.diff(items, prepend=-1) != 0)) >= sharing
    is_common |= np.bincount(groups) >= _MOST_REPEATS
    distinct, known = hashes[is_new], _keys(padded(template), np.array([0, len(template)])) & ~_PLACES
    near = np.minimum(np.searchsorted(distinct, known), len(distinct) - 1)
    is_common[near[distinct[near] == known]] = True
    return is_common[groups]


def _distinct_texts(
    items: Sequence[Item], spelling: Spelling | IdSpelling, sharing: int
) -> tuple[dict[bytes, int], set[bytes], list[list[bytes]]]:
    """Return each text with its first item, those that count though they are short, and each item's texts."""
    spelt = iter(spell_all(spelling, [text.value for item in items for text in item.texts]))
    of_items = [{next(spelt): text for text in item.texts} for item in items]
    distinct = set(map(frozenset, of_items))
    uses, firsts, mains = Counter(text for each in distinct for text in each), dict[bytes, int](), set()
    most_for_subjects = max(min(len(distinct) // 2 + 1, _MOST_REPEATS), sharing)
    for number, texts in enumerate(of_items):
        own = [
            each for each in texts if uses[each] < (most_for_subjects if texts[each].is_subject else sharing)
        ]
        mains.update([each for each in own if texts[each].is_prompt] or [max(own, key=len, default=b"")])
        for each in own:
            if len(each) >= SHORTEST_RUN:
                firsts.setdefault(each, number)
    return firsts, mains, list(map(list, of_items))


class SetMatcher:
    """A text's *own* letters are those that no template has. Only they count."""

    def __init__(self, spelling: Spelling | IdSpelling, items: Sequence[Item], template: str) -> None:
        self.spelling = spelling
        sharing = 2 if len(items) == 2 else min(max(len(items) // 100, 3), _MOST_SHARING)
        firsts, mains, of_items = _distinct_texts(items, spelling, sharing)
        self.item_of = np.array(list(firsts.values()), np.int32)  # for each text
        sizes = np.array(list(map(len, firsts)), np.int64)
        letters, bounds = padded(b"".join(firsts)), offsets_of(sizes)
        if not 0 < len(letters) - _WINDOW < 1 << _PLACE_BITS:
            raise _unfit(len(firsts))
        keys = _keys(letters, bounds)
        places, is_indexed = (keys & _PLACES).astype(np.int64), np.zeros(len(letters), bool)
        spelt_template = spell_all(spelling, [template])[0]
        is_common = _windows_of_templates(keys, self.item_of.repeat(sizes), sharing, spelt_template)
        is_indexed[places[~is_common]] = True
        edges = np.zeros(len(letters), np.int8)
        edges[places[is_common]] += 1
        edges[places[is_common] + _WINDOW] -= 1
        is_own = edges.cumsum(dtype=np.int8)[: bounds[-1]] == 0
        own = np.add.reduceat(is_own, bounds[:-1], dtype=np.int64)
        self._needed = np.minimum(
            own - _TEMPLATE_REMAINS * (own < sizes), np.clip(own // 2, _FEWEST_LETTERS, _ENOUGH_LETTERS)
        )
        is_main = np.array([text in mains for text in firsts])
        is_searched = self._needed >= np.where(is_main, _FEWEST_OWN, _FEWEST_LETTERS - _TEMPLATE_REMAINS)
        is_searched &= is_main | (own >= _FEWEST_LETTERS)
        # A question that is little more than its template is searched for whole, by one stride of windows.
        is_whole = is_main & ~is_searched & np.logical_or.reduceat(is_indexed, bounds[:-1])
        starts = [
            min(
                bounds[at] + is_indexed[bounds[at] : bounds[at + 1]].argmax(),
                bounds[at + 1] - SHORTEST_RUN + 1,
            )
            for at in np.flatnonzero(is_whole).tolist()
        ]
        is_indexed[: bounds[-1]] &= is_searched.repeat(sizes)
        is_indexed[np.add.outer(np.array(starts, np.int64), np.arange(_STRIDE))] = True
        self._needed[is_whole] = sizes[is_whole]
        self._own_before = offsets_of(is_own | is_whole.repeat(sizes))
        self.own_letters = np.diff(self._own_before[bounds])
        searched = {text for text, flag in zip(firsts, is_searched | is_whole, strict=True) if flag}
        if not searched:
            raise _unfit(0)
        self.unsearched = [number for number, texts in enumerate(of_items) if searched.isdisjoint(texts)]
        self._numbers = {text: number for number, text in enumerate(firsts)}
        self._of_items = of_items
        shortest = np.where(is_whole, sizes, SHORTEST_RUN)
        # The text of each 16th letter. Every window has one of those.
        self._text_at = bounds.searchsorted(np.arange(0, bounds[-1], _WINDOW), "right").astype(np.int32) - 1
        self._index = _Index(letters, bounds, shortest, is_indexed)
        self._keys = keys[is_indexed[places]]
        self._buckets, self._sieve, self._shift = _table(self._keys)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_numbers": {}, "_of_items": []}  # a worker only matches

    def items_with(self, texts: set[int]) -> list[int]:
        """Return the items that have any of these texts."""
        return [
            at for at, own in enumerate(self._of_items) if not texts.isdisjoint(map(self._numbers.get, own))
        ]

    def _runs(self, text: np.ndarray, ends: np.ndarray) -> np.ndarray:
        passed = np.empty(max(ends[-1] // _STRIDE - 1, 0), bool)
        words = text[: (len(passed) + 1) * _STRIDE].view(np.uint64)
        _sift(words, self._sieve, self._shift, passed)
        numbers = np.flatnonzero(passed)
        hashes, places = _hash(words[numbers], words[numbers + 1]), numbers * _STRIDE
        buckets = (hashes >> self._shift).astype(np.int64)
        firsts, stops = self._buckets.take(buckets), self._buckets.take(buckets + 1)
        pairs = np.empty((2, max((stops - firsts).sum(), len(places))), np.int64)
        ours, theirs = words_of(text), words_of(self._index.letters)
        here, there = pairs[:, : _pair(places, hashes, firsts, stops, self._keys, ours, theirs, pairs)]
        rows, texts = ends.searchsorted(here, "right") - 1, self._text_at[-(-there // _WINDOW)]
        pairs = np.stack([rows, here, texts, there], 1)
        return as_table(_common_runs(text, ends, pairs, tuple(self._index)), MATCH, "matches")

    def match(self, text: np.ndarray, ends: np.ndarray) -> np.ndarray:
        runs = self._runs(text, ends)
        if not len(runs):
            return runs
        runs = runs.take(np.argsort(runs["row"] << _PLACE_BITS | runs["place"]))
        # A letter counts once in a row: the runs 0..30 and 20..50 of a text cover 0..30 and 30..50.
        base, stops = runs["row"] << _PLACE_BITS, runs["place"] + runs["end"] - runs["first"]
        reached = np.maximum.accumulate(np.append(0, base + stops))[:-1] - base
        covered = self._own_before[stops] - self._own_before[np.clip(reached, runs["place"], stops)]
        pairs = (np.diff(base + runs["text"], prepend=-1) != 0).cumsum() - 1
        runs["covered"] = np.bincount(pairs, covered)[pairs]
        has_own = self._own_before[stops] > self._own_before[runs["place"]]
        return runs[has_own & (runs["covered"] >= self._needed[runs["text"]])]


def _table(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.uint64]:
    """Return where each bucket's keys begin, its sieve, and the shift that makes a bucket of a hash.

    A bucket's sieve has two bits of each of its keys. Few other windows have both.
    """
    bits = max((len(keys) // 4).bit_length(), 8)
    numbers = (keys >> np.uint64(64 - bits)).astype(np.int64)
    buckets = offsets_of(np.bincount(numbers, minlength=1 << bits)).astype(np.int32)
    sieve, used = np.zeros(1 << bits, np.uint64), np.flatnonzero(np.diff(buckets))
    sieve[used] = np.bitwise_or.reduceat(_two_bits(keys), buckets[used])
    return buckets, sieve, np.uint64(64 - bits)


def _unfit(texts: int) -> InputError:
    if texts:
        return InputError("The evaluation set spells over 64 MiB of letters. Search for it in parts.")
    return InputError(
        f"No item of the evaluation set has a text of {SHORTEST_RUN} letters that is its own, so nothing "
        "could be found. Search for a short text by itself."
    )
