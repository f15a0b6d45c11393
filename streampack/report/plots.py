"""The page's plots, as inline SVG. A plot that would show nothing is an empty text."""

from collections.abc import Iterable
from html import escape

import numpy as np

from streampack.plan.packs import Packs
from streampack.report.dataset import Dataset
from streampack.report.epoch import Epoch
from streampack.report.run import Run
from streampack.report.sampling import spread_evenly
from streampack.report.sections import about, count, percent
from streampack.report.target import Target

_WIDTH = 960
_MAX_PACKS, _MAX_BLOCKS = 24, 5000
_ORDER_COLUMNS, _ORDER_ROWS = 64, 8
# They differ in lightness, or from blue to yellow, which those who confuse red and green see too.
_COLOURS = ("#0072b2", "#e69f00", "#56b4e9", "#f0e442", "#332288", "#cc79a7", "#7a4a00")
_MAX_BANDS = len(_COLOURS)  # sources that the plot of a run tells apart
_LETTER_WIDTH = 6.5  # in a label, roughly


def _svg(label: str, height: float, shapes: Iterable[str]) -> str:
    return f'<svg role="img" aria-label="{label}" viewBox="0 0 {_WIDTH} {height}">{"".join(shapes)}</svg>'


def _rect(x: float, y: float, width: float, height: float, fill: str, tip: str, kind: str = "") -> str:
    box = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
    return f'<rect class="{kind}" {box} fill="{fill}"><title>{escape(tip)}</title></rect>'


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _legend(entries: Iterable[tuple[str, str]], rest: str = "") -> str:
    items = (f'<li><i style="background:{fill}"></i>{escape(name)}</li>' for fill, name in entries)
    return f'<ul class="legend">{"".join(items)}{rest and f"<li>{rest}</li>"}</ul>'


def histogram(dataset: Dataset, width: int | None) -> str:
    bars, floor, room = dataset.lengths.histogram, 180, 160
    if sum(bar.samples > 0 for bar in bars) < 2:
        return ""
    tallest, step = max(bar.samples for bar in bars), min(_WIDTH / len(bars), 120)
    shapes = []
    for number, bar in enumerate(bars):
        x, height = number * step, max(room * bar.samples / tallest, 1.5 if bar.samples else 0)
        fill = "var(--warn)" if width and bar.shortest > width else "var(--accent)"
        tip = f"{bar.shortest:,} to {bar.longest:,} tokens: {count(bar.samples, 'sample')}"
        shapes += [
            _rect(x + 2, floor - height, step - 4, height, fill, tip, "bar"),
            _label(x + step / 2, floor - height - 5, percent(bar.samples, dataset.samples)),
            _label(x + step / 2, floor + 16, f"\u2264 {bar.longest:,}"),
        ]
    overlong = [("var(--warn)", "over-long")] if width and dataset.overlong.samples else []
    legend = _legend([("var(--accent)", "share of samples, by length in tokens"), *overlong])
    return _svg("Histogram of sample lengths", floor + 22, shapes) + legend


def slots(epoch: Epoch) -> str:
    """Draws one bar for all slots of the epoch's packs."""
    total = epoch.slots
    parts = [
        ("var(--accent)", "tokens with loss", epoch.loss_tokens),
        ("var(--soft)", "tokens without", epoch.tokens - epoch.loss_tokens),
        ("var(--warn)", "padding to the multiple", epoch.alignment_slots),
        ("var(--empty)", "empty ends of packs", max(total - epoch.tokens - epoch.alignment_slots, 0)),
    ]
    if len(parts := [part for part in parts if part[2]]) < 2:
        return ""
    shapes, x = [], 0.0
    for fill, name, size in parts:
        shapes.append(_rect(x, 0, _WIDTH * size / total, 26, fill, f"{name}: {size:,}"))
        x += _WIDTH * size / total
    legend = _legend((fill, f"{name} {percent(size, total)}") for fill, name, size in parts)
    return _svg("What the slots of an epoch hold", 26, shapes) + legend


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _bands(run: Run) -> list[tuple[str, str, np.ndarray]]:
    """Returns the colour, name and tokens in each stretch of the largest sources, and of the rest together.

    A source ranks by its largest share of a phase, so that one that fills a short phase is seen.
    """
    tokens = np.array([stretch.tokens for stretch in run.stretches], np.float64)
    phases = np.array([stretch.phase for stretch in run.stretches])
    by_phase = np.array([tokens[phases == phase].sum(0) for phase in np.unique(phases)])
    peaks = (by_phase / np.maximum(by_phase.sum(1, keepdims=True), 1)).max(0).round(6)
    ranked = np.argsort(-peaks, kind="stable")[: np.count_nonzero(peaks)].tolist()
    named, rest = ranked[:_MAX_BANDS], ranked[_MAX_BANDS:]
    bands = [
        (_colour(at), run.sources[source].name, tokens[:, source]) for at, source in enumerate(sorted(named))
    ]
    others = run.sources[rest[0]].name if len(rest) == 1 else f"{len(rest):,} smaller sources"
    return bands + [("var(--empty)", others, tokens[:, rest].sum(1))] * bool(rest)


def _phase_marks(run: Run, edges: np.ndarray, top: int, floor: int) -> Iterable[str]:
    """Draws a line where each phase begins, and as much of a label as fits before the next."""
    firsts = [
        at
        for at, stretch in enumerate(run.stretches)
        if not at or stretch.phase != run.stretches[at - 1].phase
    ]
    for at, stop in zip(firsts, [*firsts[1:], len(run.stretches)], strict=True):
        x, stretch = edges[at], run.stretches[at]
        texts = (
            f"phase {stretch.phase}, from {about(run.estimated and at > 0)}step {stretch.first_step:,}",
            f"phase {stretch.phase}",
            f"{stretch.phase}",
        )
        line = f'x1="{x:.2f}" x2="{x:.2f}" y1="4" y2="{floor}"'
        yield f'<line class="phase" {line}><title>{texts[0]}</title></line>'
        if fitting := [text for text in texts if _LETTER_WIDTH * len(text) + 4 < edges[stop] - x]:
            yield _label(x + 4, top - 6, fitting[0], "start")


def shares(run: Run) -> str:
    """Draws the sources' shares, stacked, along the run's tokens."""
    bands, left, top, floor = _bands(run), 40, 22, 262
    if len(bands) < 2:
        return ""
    sizes = np.sum([tokens for *_, tokens in bands], 0)
    edges = left + (_WIDTH - left) * np.append(0, np.cumsum(sizes)) / sizes.sum()
    xs, lower, shapes, entries = np.repeat(edges, 2)[1:-1], np.full(2 * len(sizes), float(floor)), [], []
    for fill, name, tokens in bands:
        upper = lower - (floor - top) * np.repeat(tokens / np.maximum(sizes, 1), 2)
        corners = [*zip(xs, lower, strict=True), *zip(xs[::-1], upper[::-1], strict=True)]
        points, text = (
            " ".join(f"{x:.1f},{y:.1f}" for x, y in corners),
            f"{name} {percent(tokens.sum(), sizes.sum())}",
        )
        shapes.append(
            f'<polygon class="band" points="{points}" fill="{fill}"><title>{escape(text)}</title></polygon>'
        )
        entries.append((fill, text))
        lower = upper
    shapes += _phase_marks(run, edges, top, floor) if len(run.phases) > 1 else []
    shapes += [_label(left - 6, floor - (floor - top) * n / 4 + 4, f"{25 * n}%", "end") for n in range(5)]
    for quarter, anchor in enumerate(["start", "middle", "middle", "middle", "end"]):
        text = f"{run.tokens * quarter // 4:,}" + " tokens" * (quarter == 4)
        shapes.append(_label(left + (_WIDTH - left) * quarter / 4, floor + 16, text, anchor))
    return _svg("The sources' shares over the run", floor + 22, shapes) + _legend(entries)


def _tip(target: Target, piece: np.void) -> str:
    shard, sample, length = (int(piece[name]) for name in ("shard", "sample", "length"))
    return f"{target.catalog.labels[shard]}, sample {sample:,}: {count(length, 'token')}"


def _colours(pieces: np.ndarray, owners: np.ndarray, names: list[str]) -> tuple[dict[int, str], str]:
    """Returns the colour of each of the pieces' shards, and a legend. `owners` gives each shard its name."""
    shards = np.unique(pieces["shard"])
    shown, places = np.unique(owners[shards], return_inverse=True)
    entries = [(_colour(at), names[owner]) for at, owner in enumerate(shown[: len(_COLOURS)].tolist())]
    rest = f"and {len(shown) - len(entries):,} more, in the same colours" if len(shown) > len(entries) else ""
    return dict(zip(shards.tolist(), map(_colour, places.tolist()), strict=True)), _legend(entries, rest)


def _by_shard(target: Target, pieces: np.ndarray) -> tuple[dict[int, str], str]:
    return _colours(pieces, np.arange(len(target.catalog.labels)), target.catalog.labels)


def pack_rows(target: Target, packs: Packs) -> str:
    """Draws some of the packs, from all over them, as rows of samples."""
    row, room = 16, _WIDTH - 56
    rows = min(_MAX_PACKS, max(1, _MAX_BLOCKS * len(packs) // len(packs.pieces)))
    packs = packs.take(np.array(spread_evenly(len(packs), rows)))
    widths = [target.table.width] * len(packs) if packs.widths is None else packs.widths.tolist()
    catalog, shapes, scale = target.catalog, [], room / max(widths)
    if len(catalog.sources) > 1:
        colours, legend = _colours(packs.pieces, catalog.source_of, [each.name for each in catalog.sources])
    else:
        colours, legend = _by_shard(target, packs.pieces)
    if len(set(colours.values())) == 1 and packs.pieces["length"].tolist() == widths:
        return ""
    for number, width in enumerate(widths):
        pieces, x, y = packs.cut(number, number + 1).pieces, 0.0, number * row
        shapes.append('<g class="pack">' + _rect(0, y, width * scale, row - 3, "var(--empty)", "padding"))
        for piece in pieces:
            fill, tip = colours[int(piece["shard"])], _tip(target, piece)
            shapes.append(_rect(x, y, piece["length"] * scale, row - 3, fill, tip, "sample"))
            x += piece["slots"] * scale
        fill = percent(int(pieces["length"].sum()), width)
        shapes.append(_label(_WIDTH, y + row - 5, fill, "end") + "</g>")
    return _svg("Packs as rows of samples", len(packs) * row, shapes) + legend


def read_order(target: Target, pieces: np.ndarray) -> str:
    pieces, side = pieces[: _ORDER_COLUMNS * _ORDER_ROWS], _WIDTH // _ORDER_COLUMNS
    (colours, legend), shapes = _by_shard(target, pieces), []
    if len(colours) < 2:
        return ""
    for place, piece in enumerate(pieces):
        y, x = divmod(place, _ORDER_COLUMNS)
        fill, tip = colours[int(piece["shard"])], _tip(target, piece)
        shapes.append(_rect(x * side, y * side, side - 1, side - 1, fill, tip, "read"))
    height = -(-len(pieces) // _ORDER_COLUMNS) * side
    return _svg("The read order", height, shapes) + legend
