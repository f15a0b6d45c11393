"""The compiled part of indexing: array headers, token ranges and loss spans of a chunk's samples."""

import numpy as np

from streampack.base.arrays import convert, row_type
from streampack.base.jit import kernel
from streampack.formats.samples.tokens import IGNORE, MAX_TOKEN_ID
from streampack.formats.tar import npy

# What a member is to its sample. UNUSUAL marks token files that only Python reads.
OTHER, IDS, MASK, LABELS, ATTENTION, UNUSUAL = range(6)
# What `npy.parse_header` found in a member.
ARRAY = row_type(np.int64, "code", "skip", "rows", "trailing")
# A sample's tokens, those with a loss, its largest id, and its number of loss edges.
MEASURES = row_type(np.int32, "length", "loss", "top_id", "edges")


@kernel
def describe_arrays(raw: np.ndarray, members: np.ndarray) -> np.ndarray:
    arrays = np.empty(len(members), ARRAY)
    for at in range(len(members)):
        row = arrays[at]
        header = npy.parse_header(raw, members[at]["data"], members[at]["size"])
        row["code"], row["skip"], row["rows"], row["trailing"] = header
    return arrays


@kernel
def _load(data: np.ndarray, width: int, out: np.ndarray) -> int:
    """Copy integers of any width, taken as unsigned, and return the largest; -1 if it is past int64."""
    if width == 1:
        convert(data, out)
    elif width == 2:
        convert(data.view(np.uint16), out)
    elif width == 4:
        convert(data.view(np.uint32), out)
    else:
        convert(data.view(np.int64), out)
    top = bits = 0
    for index in range(len(out)):
        top = max(top, out[index])
        bits |= out[index]
    return top if bits >= 0 else -1


@kernel
def _labels_to_mask(labels: np.ndarray, ignored: int, ids: np.ndarray) -> bool:
    """Whether each label is its token or `ignored`."""
    wrong = False
    for index in range(len(labels)):
        trains = labels[index] != ignored
        wrong |= trains & (labels[index] != ids[index])
        labels[index] = trains
    return not wrong


@kernel
def _find_edges(mask: np.ndarray, edges: np.ndarray) -> int:
    """Store where a mask of 0 and 1 changes, and return how often: [0, 1, 1] gives 1 and 3."""
    count = state = 0
    for first in range(0, len(mask), 64):
        block, changes = mask[first : first + 64], 0
        for index in range(len(block)):
            changes |= block[index] ^ state
        for index in range(len(block) if changes else 0):
            edges[count] = first + index
            count += block[index] ^ state
            state = block[index]
    edges[count] = len(mask)
    return count + state


@kernel
def _measure_tokens(
    raw: np.ndarray,
    members: np.ndarray,
    arrays: np.ndarray,
    roles: np.ndarray,
    bounds: np.ndarray,
    facts: np.ndarray,
    scratch: np.ndarray,
    edges: np.ndarray,
) -> int:
    """Fill in each sample's length, loss tokens, largest id and number of mask edges, and those edges.

    A sample that is not plainly right gets length -1: Python reads or refuses it. `scratch` has two rows
    as long as the longest array, and `edges` room for all arrays and two more values for each.
    """
    filled = 0
    for sample in range(len(bounds) - 1):
        length, count, good = -1, -1, True
        for wanted in range(IDS, UNUSUAL + 1):
            for member in range(bounds[sample], bounds[sample + 1]):
                if roles[member] != wanted or not good:
                    continue
                code, rows, start = arrays[member]["code"], arrays[member]["rows"], members[member]["data"]
                kind, width = code >> 4, code & 15
                good = (
                    npy.BOOL <= kind <= npy.SIGNED and arrays[member]["trailing"] == 0 and wanted != UNUSUAL
                )
                good = good and length == (-1 if wanted == IDS else rows)
                if not good:
                    continue
                values = scratch[0 if wanted == IDS else 1, :rows]
                top = _load(
                    raw[start + arrays[member]["skip"] : start + members[member]["size"]], width, values
                )
                if wanted == IDS:
                    largest = min((1 << min(8 * width - (kind == npy.SIGNED), 32)) - 1, MAX_TOKEN_ID)
                    good = kind != npy.BOOL and 0 <= top <= largest
                    length, facts[sample]["top_id"] = rows, top
                    continue
                if wanted == LABELS:
                    ignored = IGNORE if width == 8 else IGNORE + (1 << 8 * width)
                    good = kind == npy.SIGNED and width >= 4 and _labels_to_mask(values, ignored, scratch[0])
                else:
                    good = 0 <= top <= 1
                if good and wanted == ATTENTION:
                    for index in range(rows):
                        good &= values[index] == 1
                elif good:
                    good = count < 0
                    count = _find_edges(values, edges[filled:])
        if not good or length < 0:
            facts[sample]["length"] = -1
            continue
        if count < 0:
            count, edges[filled], edges[filled + 1] = 2 if length else 0, 0, length
        facts[sample]["length"], facts[sample]["edges"] = length, count
        for edge in range(filled, filled + count, 2):
            facts[sample]["loss"] += edges[edge + 1] - max(edges[edge], 1)
        filled += count
    return filled


def measure_samples(
    raw: np.ndarray, members: np.ndarray, arrays: np.ndarray, roles: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the facts and edges of `_measure_tokens`, and which samples it left to Python."""
    rows = arrays["rows"][roles != OTHER]
    facts = np.zeros(len(bounds) - 1, MEASURES)
    scratch = np.empty((2, rows.max(initial=0)), np.int64)
    edges = np.empty(rows.sum() + 2 * len(rows), np.int32)
    filled = _measure_tokens(raw, members, arrays, roles, bounds, facts, scratch, edges)
    unusual = facts["length"] < 0
    facts[unusual] = 0
    return facts, edges[:filled].copy(), unusual
