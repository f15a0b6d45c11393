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
# Each own letter of a run lies in a window that is met, or less than a stride from one of the run's ends.
_MOST_LETTERS_A_WINDOW = _WINDOW + 2 * (_STRIDE - 1)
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


_hash_of = lean_kernel(_hash)


@lean_kernel
def _two_bits_of(hashes: Any) -> Any:
    one, last = np.uint64(1), np.uint64(63)
    return one << (hashes >> np.uint64(26) & last) | one << (hashes >> np.uint64(32) & last)


class _Index(NamedTuple):
    letters: np.ndarray  # of all texts, end to end
    bounds: np.ndarray  # of each text
    shortest: np.ndarray  # the run that counts, for each text
    fewest_windows: np.ndarray  # that a row shares with each text, if it holds enough of it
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
    pairs: np.ndarray,
) -> int:
    """Fill in the places of windows in the data and of those in the set that hash alike, and count those."""
    count = 0
    for window in range(len(places)):
        pairs[1, window] = keys[min(firsts[window], len(keys) - 1)]  # so that the cache fetches them together
    for window in range(len(places)):
        for entry in range(firsts[window], stops[window]):
            pairs[0, count], pairs[1, count] = places[window], keys[entry] & _PLACES
            count += keys[entry] ^ hashes[window] <= _PLACES
    return count


@kernel
def _common_runs(
    text: np.ndarray, ends: np.ndarray, here: np.ndarray, there: np.ndarray, texts: np.ndarray, index: Any
) -> np.ndarray:
    """Return the runs around the windows at `here` in the data, rising, and at `there` in these texts.

    A text that shares too few windows with a row is passed over, and so are most common phrases.
    """
    letters, bounds, shortest, fewest_windows, is_indexed = index
    runs, shared, first = [(0, 0, 0, 0, 0, 0)], np.zeros(len(shortest), np.int32), 0
    for row in range(len(ends) - 1):
        end = first
        while end < len(here) and here[end] < ends[row + 1]:
            shared[texts[end]] += 1
            end += 1
        for pair in range(first, end):
            at, place, number = here[pair], there[pair], np.int64(texts[pair])
            if shared[number] < fewest_windows[number]:
                continue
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
                runs.append((row, at - left, at + right, number, place - left, 0))  # type: ignore[arg-type]
        for pair in range(first, end):
            shared[texts[pair]] = 0
        first = end
    return np.array(runs)[1:]


@lean_kernel
def _fill_keys(words: np.ndarray, bounds: np.ndarray, keys: np.ndarray) -> None:
    count = 0
    for text in range(len(bounds) - 1):
        for place in range(bounds[text], bounds[text + 1] - _WINDOW + 1):
            keys[count] = _hash_of(words[place], words[place + 8]) & ~_PLACES | np.uint64(place)
            count += 1


def _keys(letters: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return a sorted key for each window within a text: the top of its hash, and its place below that."""
    keys = np.empty(np.maximum(np.diff(bounds) - _WINDOW + 1, 0).sum(), np.uint64)
    _fill_keys(words_of(letters), bounds, keys)
    keys.sort()
    return keys


@lean_kernel
def _flag_shared(keys: np.ndarray, item_at: np.ndarray, sharing: int, flags: np.ndarray) -> None:
    first = 0
    while first < len(keys):
        end, items = first + 1, 1
        while end < len(keys) and keys[end] ^ keys[first] <= _PLACES:
            items += item_at[keys[end] & _PLACES] != item_at[keys[end - 1] & _PLACES]
            end += 1
        if items >= sharing or end - first >= _MOST_REPEATS:
            flags[first:end] = True
        first = end


def _windows_of_templates(keys: np.ndarray, item_at: np.ndarray, sharing: int, template: bytes) -> np.ndarray:
    """Return a flag for each key: whether many items have its window, or the chat template has."""
    is_common = np.zeros(len(keys), bool)
    _flag_shared(keys, item_at, sharing, is_common)
    known = np.unique(_keys(padded(template), np.array([0, len(template)])) & ~_PLACES)
    firsts = keys.searchsorted(known)
    is_common[span_indices(firsts, keys.searchsorted(known | _PLACES, "right") - firsts)] = True
    return is_common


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
        places, is_indexed = (keys & _PLACES).view(np.int64), np.zeros(len(letters), bool)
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
        fewest_windows = np.where(is_whole, 1, -(-self._needed // _MOST_LETTERS_A_WINDOW)).astype(np.int32)
        self._index = _Index(letters, bounds, shortest, fewest_windows, is_indexed)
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
        here, there = pairs[:, : _pair(places, hashes, firsts, stops, self._keys, pairs)]
        texts = self._text_at.take((there + (_WINDOW - 1)) // _WINDOW)
        return as_table(_common_runs(text, ends, here, there, texts, tuple(self._index)), MATCH, "matches")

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


@lean_kernel
def _fill_table(keys: np.ndarray, shift: Any, counts: np.ndarray, sieve: np.ndarray) -> None:
    for key in keys:
        counts[key >> shift] += 1
        sieve[key >> shift] |= _two_bits_of(key)


def _table(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.uint64]:
    """Return where each bucket's keys begin, its sieve, and the shift that makes a bucket of a hash.

    A bucket's sieve has two bits of each of its keys. Few other windows have both.
    """
    bits = max((len(keys) // 4).bit_length(), 8)
    counts, sieve, shift = np.zeros(1 << bits, np.int32), np.zeros(1 << bits, np.uint64), np.uint64(64 - bits)
    _fill_table(keys, shift, counts, sieve)
    return offsets_of(counts).astype(np.int32), sieve, shift


def _unfit(texts: int) -> InputError:
    if texts:
        return InputError("The evaluation set spells over 64 MiB of letters. Search for it in parts.")
    return InputError(
        f"No item of the evaluation set has a text of {SHORTEST_RUN} letters that is its own, so nothing "
        "could be found. Search for a short text by itself."
    )
