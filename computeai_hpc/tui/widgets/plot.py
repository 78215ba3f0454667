"""Curves on one plot."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.style import Style
from rich.text import Text
from textual.widget import Widget

from computeai_hpc.errors import printable
from computeai_hpc.spec.goals import plottable

# Told apart on dark and light backgrounds alike.
COLOURS = (
    (66, 146, 255), (240, 130, 30), (40, 170, 100), (225, 75, 110),
    (160, 110, 235), (20, 170, 185), (190, 160, 20), (150, 150, 150),
)  # fmt: skip
LETTERS = "abcdefgh"


class Curve(NamedTuple):
    points: Sequence[tuple[float, float]]
    number: int = 0  # picks its colour and letter


def style_of(number: int) -> Style:
    return Style(color="#{:02x}{:02x}{:02x}".format(*COLOURS[number]))


def _ticks(low: float, high: float, most: int, whole: bool = False) -> list[float]:
    rough = (high - low) / max(1, most)
    if not 0 < rough < math.inf:
        return [low]
    power = 10.0 ** math.floor(math.log10(rough))
    step = max(next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough), whole)
    return [step * at for at in range(math.ceil(low / step), math.floor(high / step) + 1)] or [low]


class Plot(Widget):
    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self._shown: tuple[str, Sequence[Curve], Sequence[float]] = ("", [], [])
        self._drawn: tuple[object, Text] = (None, Text())

    def show(self, title: str, curves: Sequence[Curve], marks: Sequence[float] = ()) -> None:
        drawable = [Curve([(x, plottable(y)) for x, y in points], number) for points, number in curves if points]
        if self._shown != (shown := (printable(title), drawable, marks)):
            self._shown = shown
            self.refresh()

    def render(self) -> Text:
        if self._drawn[0] != (key := (self._shown, self.size)):
            self._drawn = key, self._draw()
        return self._drawn[1]

    def _draw(self) -> Text:
        title, curves, marks = self._shown
        heading, (width, height) = Text(f" {title}", "bold", no_wrap=True), self.size
        if not curves or height < 6 or width < 20:
            return heading
        import plotext

        plotext.clear_figure()
        plotext.limit_size(False, False)
        plotext.plot_size(width - 1, height - 1)
        plotext.theme("clear")
        plotext.ticks_color((135, 135, 135))
        xs, ys = ([point[axis] for curve in curves for point in curve.points] for axis in (0, 1))
        for mark in marks:
            plotext.plot([mark, mark], [min(ys), max(ys)], marker="┆", color=(225, 75, 110))
        for curve in reversed(curves):
            plotext.plot(*zip(*curve.points, strict=True), marker="braille", color=COLOURS[curve.number])
        for curve in reversed(curves) if len(curves) > 1 else ():  # letters, for those who see no colour
            places = curve.points[(curve.number + 1) * len(curve.points) // 20 :: max(1, len(curve.points) // 2)]
            plotext.scatter(*zip(*places, strict=True), marker=LETTERS[curve.number], color=COLOURS[curve.number])
        across, up = _ticks(min(xs), max(xs), width // 10, whole=True), _ticks(min(ys), max(ys), max(3, height // 2))
        plotext.xticks(across, [f"{x:,.0f}" for x in across])
        plotext.yticks(up, [f"{y:.4g}".rjust(5) for y in up])
        if marks:
            heading.append("  ┆ interrupted", "not bold #e14b6e")
        return Text.assemble(heading, "\n", Text.from_ansi(plotext.build().rstrip("\n")), no_wrap=True, overflow="crop")
