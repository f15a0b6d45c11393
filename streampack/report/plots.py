"""The page's plots, as inline SVG."""

from collections.abc import Iterable
from html import escape

import numpy as np

from streampack.plan.packs import Packs
from streampack.report.dataset import Dataset, spread
from streampack.report.epoch import Epoch
from streampack.report.subject import Subject
from streampack.report.wording import count, percent

_WIDTH = 960
_PACKS, _BLOCKS = 24, 5000
_ORDER_COLUMNS, _ORDER_ROWS = 64, 8
_LEGEND = 24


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
    overlong = [("var(--warn)", "over-long")] if dataset.overlong.samples else []
    legend = _legend([("var(--accent)", "share of samples, by length in tokens"), *overlong])
    return _svg("Histogram of sample lengths", floor + 22, shapes) + legend


def slots(epoch: Epoch, width: int) -> str:
    """One bar for all slots of the epoch's packs."""
    total = epoch.packs * width
    parts = [
        ("var(--accent)", "tokens with loss", epoch.loss_tokens),
        ("var(--soft)", "tokens without", epoch.tokens - epoch.loss_tokens),
        ("var(--warn)", "padding to the multiple", epoch.alignment_slots),
        ("var(--empty)", "empty ends of packs", max(total - epoch.tokens - epoch.alignment_slots, 0)),
    ]
    shapes, x = [], 0.0
    for fill, name, size in parts:
        shapes.append(_rect(x, 0, _WIDTH * size / total, 26, fill, f"{name}: {size:,}"))
        x += _WIDTH * size / total
    legend = _legend((fill, f"{name} {percent(size, total)}") for fill, name, size in parts)
    return _svg("What the slots of an epoch hold", 26, shapes) + legend


def _colour(shard: int) -> str:
    return f"hsl({shard * 137.508 % 360:.0f} 58% {(52, 66, 42)[shard % 3]}%)"


def _tip(subject: Subject, piece: np.void) -> str:
    shard, sample, length = (int(piece[name]) for name in ("shard", "sample", "length"))
    return f"{subject.shard_name(shard)}, sample {sample:,}: {count(length, 'token')}"


def _shard_legend(subject: Subject, pieces: np.ndarray) -> str:
    shards = np.unique(pieces["shard"]).tolist()
    rest = f"and {len(shards) - _LEGEND:,} more" if len(shards) > _LEGEND else ""
    return _legend(((_colour(shard), subject.shard_name(shard)) for shard in shards[:_LEGEND]), rest)


def pack_rows(subject: Subject, packs: Packs) -> str:
    """Some of the packs, from all parts of the run."""
    packing, row, room = subject.config.packing, 16, _WIDTH - 56
    rows = min(_PACKS, max(1, _BLOCKS * len(packs) // len(packs.pieces)))
    packs, scale = packs.take(np.array(spread(len(packs), rows))), room / packing.max_input_seq_length
    shapes = []
    for number in range(len(packs)):
        pieces, x, y = packs.cut(number, number + 1).pieces, 0.0, number * row
        shapes.append('<g class="pack">' + _rect(0, y, room, row - 3, "var(--empty)", "padding"))
        for piece in pieces:
            fill, tip = _colour(int(piece["shard"])), _tip(subject, piece)
            shapes.append(_rect(x, y, piece["length"] * scale, row - 3, fill, tip, "sample"))
            x += piece["slots"] * scale
        fill = percent(int(pieces["length"].sum()), packing.max_input_seq_length)
        shapes.append(_label(_WIDTH, y + row - 5, fill, "end") + "</g>")
    return _svg("Packs as rows of samples", len(packs) * row, shapes) + _shard_legend(subject, packs.pieces)


def read_order(subject: Subject, pieces: np.ndarray) -> str:
    pieces, side = pieces[: _ORDER_COLUMNS * _ORDER_ROWS], _WIDTH // _ORDER_COLUMNS
    shapes = []
    for place, piece in enumerate(pieces):
        y, x = divmod(place, _ORDER_COLUMNS)
        fill, tip = _colour(int(piece["shard"])), _tip(subject, piece)
        shapes.append(_rect(x * side, y * side, side - 1, side - 1, fill, tip, "read"))
    height = -(-len(pieces) // _ORDER_COLUMNS) * side
    return _svg("The read order", height, shapes) + _shard_legend(subject, pieces)
