"""Each row's ratio to its peer beside its target, as SVG."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from bench.measure import Row
from bench.report import ratio_text

LINE, TOP, MARGIN, PLOT_WIDTH, VERDICT_WIDTH = 20, 96, 16, 380, 110
# No font is measured, so this is on the wide side.
LETTER_WIDTH = 6.6
LIGHT = {
    "page": "#ffffff",
    "band": "#f3f5f7",
    "grid": "#d5dae0",
    "ink": "#1f2328",
    "faint": "#59636e",
    "met": "#0969da",
    "missed": "#c4450c",
}
DARK = {
    "page": "#0d1117",
    "band": "#181e26",
    "grid": "#363d46",
    "ink": "#e6edf3",
    "faint": "#9ba4ae",
    "met": "#58a6ff",
    "missed": "#ff9150",
}


def paint(colour: str) -> str:
    """Light by attribute, for viewers that have no CSS. The class makes it dark."""
    return f'class="{colour}" fill="{LIGHT[colour]}"'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} {paint(colour)}/>'


def text(x: float, y: float, words: str, colour: str = "ink", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" {paint(colour)}{style}>{escape(words)}</text>'


def dot(x: float, y: float, colour: str) -> str:
    """A miss differs in shape too, for readers who cannot tell the colours apart."""
    if colour == "missed":
        return f'<path d="M{x:.1f} {y - 6:.1f}l6 6-6 6-6-6z" {paint(colour)}/>'
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4.5" {paint(colour)}/>'


def target_mark(x: float, y: float) -> str:
    return box(x - 1, y - 7, 2, 14, "ink")


def target_of(row: Row) -> float | None:
    found = re.fullmatch(r"<=? ([\d.]+)x", row.target)
    return float(found[1]) if found else None


def label(row: Row) -> str:
    return f"{row.name} / {row.peer_name}" if row.peer_name else row.name


@dataclass(frozen=True)
class Scale:
    """Logarithmic, so that half the time is as far from the peer as twice the time."""

    left: float
    low: float
    high: float

    def x(self, ratio: float) -> float:
        return self.left + PLOT_WIDTH * math.log(ratio / self.low, self.high / self.low)

    def ticks(self) -> list[float]:
        steps = (1, 2, 5) if self.high / self.low < 3000 else (1,)
        every = (step * 10.0**power for power in range(-6, 6) for step in steps)
        return [tick for tick in every if self.low <= tick <= self.high]


def heading(scale: Scale, bottom: float) -> Iterator[str]:
    title = "Sandbank's time over its peer's. Lower is better."
    yield text(MARGIN, 24, title, style=' font-size="15" font-weight="bold"')
    yield target_mark(MARGIN + 4, 50) + text(MARGIN + 14, 50, "target", "faint")
    yield dot(MARGIN + 80, 50, "met") + text(MARGIN + 90, 50, "met", "faint")
    yield dot(MARGIN + 142, 50, "missed") + text(MARGIN + 154, 50, "missed", "faint")
    yield text(MARGIN, TOP - 12, "work / peer", "faint")
    for tick in scale.ticks():
        colour = "faint" if tick == 1 else "grid"
        yield box(scale.x(tick) - 0.5, TOP, 1, bottom - TOP, colour)
        for y in TOP - 12, bottom + 12:
            yield text(scale.x(tick), y, f"{tick:g}", "faint", ' text-anchor="middle"')


def line(row: Row, scale: Scale, y: float) -> Iterator[str]:
    colour = {True: "met", False: "missed", None: "faint"}[row.met]
    x, verdict_x = scale.x(row.ratio or 1), scale.left + PLOT_WIDTH + MARGIN
    yield text(MARGIN, y, label(row))
    if target := target_of(row):
        start, end = sorted([x, scale.x(target)])
        yield box(start, y - 1, end - start, 2, colour) + target_mark(scale.x(target), y)
    yield dot(x, y, colour)
    yield text(verdict_x, y, ratio_text(row) + (" missed" if row.met is False else ""), colour)


def draw(groups: dict[str, list[Row]]) -> str:
    """Rows with no ratio are left out. Groups are told apart by their background."""
    bands = [rows for own in groups.values() if (rows := [row for row in own if row.ratio])]
    rows = [row for band in bands for row in band]
    ratios = [1.0, *(ratio for row in rows for ratio in (row.ratio, target_of(row)) if ratio)]
    left = 2 * MARGIN + LETTER_WIDTH * max((len(label(row)) for row in rows), default=12)
    scale = Scale(left, min(ratios) / 1.3, max(ratios) * 1.3)
    width, bottom = round(left + PLOT_WIDTH + VERDICT_WIDTH), TOP + LINE * len(rows)
    height = bottom + 32
    dark = "".join(f".{name}{{fill:{colour}}}" for name, colour in DARK.items())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
        'font-size="12" role="img">',
        "<title>Sandbank's time over its peer's for each piece of work, and the target</title>",
        f"<style>@media (prefers-color-scheme: dark){{{dark}}}</style>",
        # A page's theme need not be the system's, so the chart brings its own background.
        box(0, 0, width, height, "page"),
    ]
    top = TOP
    for number, band in enumerate(bands):
        if number % 2 == 0:
            parts.append(box(0, top, width, LINE * len(band), "band"))
        top += LINE * len(band)
    parts += heading(scale, bottom)
    for number, row in enumerate(rows):
        parts += line(row, scale, TOP + LINE * (number + 0.5))
    return "\n".join([*parts, "</svg>\n"])
