"""Curves on one plot."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.style import Style
from rich.text import Text
from textual.widget import Widget

from computeai_hpc.errors import printable
from computeai_hpc.spec.goals import plottable

# These can be told apart on dark and light backgrounds alike.
COLOURS = (
    (66, 146, 255), (240, 130, 30), (40, 170, 100), (225, 75, 110),
    (160, 110, 235), (20, 170, 185), (190, 160, 20), (150, 150, 150),
)  # fmt: skip
LETTERS = "abcdefgh"
_TICK_COLOUR = (135, 135, 135)
_INTERRUPTION_COLOUR = (225, 75, 110)


class PlotCurve(NamedTuple):
    points: Sequence[tuple[float, float]]
    colour: int = 0  # This is an index into COLOURS and LETTERS.


class _PlotContents(NamedTuple):
    title: str
    curves: Sequence[PlotCurve]
    interruptions: Sequence[float]


def make_curve_style(colour: int) -> Style:
    red, green, blue = COLOURS[colour]
    return Style(color=f"#{red:02x}{green:02x}{blue:02x}")


class Plot(Widget):
    """A title over some curves. It is drawn again only when its contents or its size change."""

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self._contents = _PlotContents("", [], [])
        self._drawing = Text()
        self._drawn_from: object = None

    def show(self, title: str, curves: Sequence[PlotCurve], interruptions: Sequence[float] = ()) -> None:
        """Show curves, with a vertical line at the x of each interruption."""
        drawable = [PlotCurve([(x, plottable(y)) for x, y in points], colour) for points, colour in curves if points]
        contents = _PlotContents(printable(title), drawable, interruptions)
        if contents != self._contents:
            self._contents = contents
            self.refresh()

    def render(self) -> Text:
        if self._drawn_from != (self._contents, self.size):
            self._drawing = self._draw()
            self._drawn_from = (self._contents, self.size)
        return self._drawing

    def _draw(self) -> Text:
        title, curves, interruptions = self._contents
        heading = Text(f" {title}", "bold", no_wrap=True)
        width, height = self.size
        if not curves or height < 6 or width < 20:
            return heading
        if interruptions:
            heading.append("  ┆ interrupted", "not bold #e14b6e")
        figure = Text.from_ansi(_draw_figure(curves, interruptions, width, height).rstrip("\n"))
        return Text.assemble(heading, "\n", figure, no_wrap=True, overflow="crop")


def _draw_figure(curves: Sequence[PlotCurve], interruptions: Sequence[float], width: int, height: int) -> str:
    """Return the figure as text with escape sequences. The first curve is drawn last, so that it lies on top."""
    import plotext

    plotext.clear_figure()
    plotext.limit_size(False, False)
    plotext.plot_size(width - 1, height - 1)
    plotext.theme("clear")
    plotext.ticks_color(_TICK_COLOUR)
    xs, ys = zip(*(point for curve in curves for point in curve.points), strict=True)
    for x in interruptions:
        plotext.plot([x, x], [min(ys), max(ys)], marker="┆", color=_INTERRUPTION_COLOUR)
    for curve in reversed(curves):
        plotext.plot(*zip(*curve.points, strict=True), marker="braille", color=COLOURS[curve.colour])
    if len(curves) > 1:  # Letters tell the curves apart for those who see no colour.
        for curve in reversed(curves):
            places = _choose_letter_places(curve)
            plotext.scatter(*zip(*places, strict=True), marker=LETTERS[curve.colour], color=COLOURS[curve.colour])
    x_ticks = _choose_ticks(min(xs), max(xs), width // 10, smallest_step=1)
    y_ticks = _choose_ticks(min(ys), max(ys), max(3, height // 2))
    plotext.xticks(x_ticks, [f"{x:,.0f}" for x in x_ticks])
    plotext.yticks(y_ticks, [f"{y:.4g}".rjust(5) for y in y_ticks])
    return str(plotext.build())


def _choose_letter_places(curve: PlotCurve) -> Sequence[tuple[float, float]]:
    """Return about two points of a curve. Each colour starts elsewhere, so that letters seldom cover each other."""
    first = (curve.colour + 1) * len(curve.points) // 20
    step = max(1, len(curve.points) // 2)
    return curve.points[first::step]


def _choose_ticks(low: float, high: float, most: int, smallest_step: float = 0) -> list[float]:
    """Return round numbers between two limits, whose distance is 1, 2 or 5 times a power of ten."""
    rough_step = (high - low) / max(1, most)
    if not 0 < rough_step < math.inf:
        return [low]
    power = 10.0 ** math.floor(math.log10(rough_step))
    round_step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_step)
    step = max(round_step, smallest_step)
    multiples = range(math.ceil(low / step), math.floor(high / step) + 1)
    return [step * multiple for multiple in multiples] or [low]
