"""The report's pictures."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from upslope.tools.results import Result
from upslope.tools.statistics import mean_curve

Panel = tuple[str, str, Sequence[Result]]
"""A title, a metric, and the runs to draw it for."""

_STYLE: Any = {
    "text.parse_math": False,  # Users' names stay text.
    "svg.hashsalt": "upslope",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


def drawn(panels: Sequence[Panel], labels: Sequence[str], kind: str, *, large: bool) -> bytes:
    """A PNG or an SVG of mean curves with their intervals. A label always has the same look."""
    columns = min(len(panels), 2 if large else 3)
    rows, (width, height) = math.ceil(len(panels) / columns), (6, 3.6) if large else (3.6, 2.3)
    with style.context(["default", _STYLE]):
        figure = Figure((width * columns, height * rows + 0.5), layout="constrained")
        handles = {}
        for index, (title, metric, results) in enumerate(panels):
            axes = figure.add_subplot(rows, columns, index + 1)
            for result in (x for x in results if metric in x.metrics):
                number = labels.index(result.label)
                steps, curves = result.curves(metric)
                mean, low, high = mean_curve(curves)
                line, colour = ("-", "--", ":")[number // 10 % 3], f"C{number % 10}"
                marker = "o" if len(steps) == 1 else ""
                (handles[result.label],) = axes.plot(steps, mean, marker + line, color=colour)
                axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
            axes.set(title=_short(title), xlabel="steps", ylabel=_short(metric) * large)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        names = [_short(label) for label in handles]
        figure.legend(
            handles.values(), names, loc="outside lower center", ncols=columns + 1, frameon=False
        )
        file = io.BytesIO()
        figure.savefig(file, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else {})
    return file.getvalue()


def _short(text: str) -> str:
    printable = "".join(x if x.isprintable() else " " for x in text)
    return textwrap.fill(printable[:120], 60)
