"""The compiled part of indexing: array headers, token ranges and loss spans of a chunk's samples."""

import numpy as np

from streampack.jit import kernel
from streampack.shards import npy
from streampack.shards.tar import DATA, SIZE
from streampack.shards.tokens import IGNORE, MAX_TOKEN_ID

# What a member is to its sample. UNUSUAL marks token files that only Python reads.
OTHER, IDS, MASK, LABELS, ATTENTION, UNUSUAL = range(6)
# The columns of the table of arrays.
CODE, SKIP, ROWS, TRAILING = range(4)


@kernel
def describe_arrays(raw: np.ndarray, members: np.ndarray) -> np.ndarray:
    arrays = np.empty((len(members), 4), np.int64)
    for member in range(len(members)):
        row = arrays[member]
        row[0], row[1], row[2], row[3] = npy.parse_header(raw, members[member, DATA], members[member, SIZE])
    return arrays


@kernel
def _widen(values: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(values)):
        out[index] = values[index]


@kernel
def _load(data: np.ndarray, code: int, out: np.ndarray) -> None:
    """Integers of any width as int64. Too large unsigned ones of 4 or 8 bytes come out negative."""
    width, signed = code & 15, code >> 4 == npy.SIGNED
    if width == 1 and not signed:
        _widen(data, out)
    elif width == 2 and not signed:
        _widen(data.view(np.uint16), out)
    elif width == 4:
        _widen(data.view(np.int32), out)
    elif width == 8:
        _widen(data.view(np.int64), out)
    elif width == 2:
        _widen(data.view(np.int16), out)
    else:
        _widen(data.view(np.int8), out)


@kernel
def survey_tokens(
    raw: np.ndarray, members: np.ndarray, arrays: np.ndarray, roles: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Per sample: length, loss tokens, largest id and number of mask edges; then the edges, in order.

    The last result flags the samples that are not plainly right, which Python reads or refuses.
    """
    count = len(bounds) - 1
    facts = np.zeros((count, 4), np.int32)
    unusual = np.zeros(count, np.bool_)
    longest = total = 0
    for member in range(len(members)):
        if roles[member] != OTHER:
            longest = max(longest, arrays[member, ROWS])
            total += arrays[member, ROWS] + 2
    ids, values = np.empty(longest, np.int64), np.empty(longest, np.int64)
    edges = np.empty(total, np.int32)
    filled = 0
    for sample in range(count):
        length, masks, bad = -1, 0, 0
        first_edge = filled
        for wanted in range(IDS, UNUSUAL + 1):
            for member in range(bounds[sample], bounds[sample + 1]):
                if roles[member] != wanted or bad:
                    continue
                code, rows = arrays[member, CODE], arrays[member, ROWS]
                plain = npy.BOOL <= code >> 4 <= npy.SIGNED and arrays[member, TRAILING] == 0
                if not plain or wanted == UNUSUAL or length != (-1 if wanted == IDS else rows):
                    bad = 1
                    continue
                start = members[member, DATA]
                data = raw[start + arrays[member, SKIP] : start + members[member, SIZE]]
                _load(data, code, ids if wanted == IDS else values)
                if wanted == IDS:
                    length, top, bits = rows, 0, 0
                    for token in range(rows):
                        top = max(top, ids[token])
                        bits |= ids[token]
                    bad = bits & ~MAX_TOKEN_ID | (code >> 4 == npy.BOOL)
                    facts[sample, 0], facts[sample, 2] = length, top
                    continue
                if wanted == LABELS:
                    for token in range(rows):
                        bad |= values[token] != IGNORE and values[token] != ids[token]
                        values[token] = values[token] != IGNORE
                for token in range(rows):
                    bad |= values[token] ^ 1 if wanted == ATTENTION else values[token] & ~1
                if wanted == ATTENTION:
                    continue
                masks += 1
                bad |= masks > 1
                state = 0
                for token in range(0 if bad else rows):
                    if values[token] != state:
                        edges[filled] = token
                        filled += 1
                        state = values[token]
                if state:
                    edges[filled] = rows
                    filled += 1
        if bad or length < 0:
            unusual[sample] = True
            filled = first_edge
            continue
        if masks == 0 and length:
            edges[filled], edges[filled + 1] = 0, length
            filled += 2
        facts[sample, 3] = filled - first_edge
        for edge in range(first_edge, filled, 2):
            facts[sample, 1] += edges[edge + 1] - max(edges[edge], 1)
    return facts, edges[:filled].copy(), unusual
