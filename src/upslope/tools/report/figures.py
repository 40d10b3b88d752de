"""The report's pictures."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib import font_manager, style
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from upslope.tools.report.runs import Result
from upslope.tools.report.statistics import mean_curve

Panel = tuple[str, str, Sequence[Result]]
"""A title, a metric, and the runs to draw it for."""

MOST_NAMED = 10

_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # Users' names stay text.
    "svg.hashsalt": "upslope",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


def drawn(panels: Sequence[Panel], kind: str, *, large: bool) -> bytes:
    """A PNG or an SVG of mean curves with their intervals. Past the first ten labels, in grey."""
    columns = min(len(panels), 2 if large else 3)
    rows, (width, height) = math.ceil(len(panels) / columns), (6, 3.6) if large else (3.6, 2.3)
    by_rank = itertools.zip_longest(*(results for *_, results in panels))
    labels = list(dict.fromkeys(x.label for rank in by_rank for x in rank if x))
    text = "".join([*labels, *(title + metric for title, metric, _ in panels)])
    fonts, missing = _fonts_for(text) if kind == "png" else ([], set())

    def short(text: str) -> str:
        shown = (ascii(x)[1:-1] if x in missing else x if x.isprintable() else " " for x in text)
        return textwrap.fill("".join(shown)[:120], 60)

    families = {"font.family": ["sans-serif", *fonts]}
    with style.context(["default", _STYLE | families]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # An SVG's viewer has its own fonts.
        extra = 0.3 + 0.2 * math.ceil(min(len(labels), MOST_NAMED + 1) / (columns + 1))
        figure = Figure((width * columns, height * rows + extra), layout="constrained")
        handles = {}
        for index, (title, metric, results) in enumerate(panels):
            axes = figure.add_subplot(rows, columns, index + 1)
            for result in (x for x in results if metric in x.metrics):
                steps, curves = result.curves(metric)
                line = "o-" if len(steps) == 1 else "-"
                if (number := labels.index(result.label)) >= MOST_NAMED:
                    look: Any = {"color": "0.8", "linewidth": 0.6, "zorder": 1}
                    others = f"{len(labels) - MOST_NAMED} others"
                    (handles[others],) = axes.plot(steps, curves.mean(axis=0), line, **look)
                    continue
                mean, low, high = mean_curve(curves)
                (handles[result.label],) = axes.plot(steps, mean, line, color=f"C{number}")
                axes.fill_between(steps, low, high, color=f"C{number}", alpha=0.2, linewidth=0)
            axes.set(title=short(title), xlabel="steps", ylabel=short(metric) * large)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        names = [short(label) for label in handles]
        figure.legend(
            handles.values(), names, loc="outside lower center", ncols=columns + 1, frameon=False
        )
        file = io.BytesIO()
        figure.savefig(file, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else {})
    return file.getvalue()


def _fonts_for(text: str) -> tuple[list[str], set[str]]:
    """Installed fonts that have the characters which the usual one lacks, and those none has."""
    manager, fonts = font_manager.fontManager, list[str]()

    def lacking(path: str, characters: set[str]) -> set[str]:
        return {x for x in characters if not font_manager.get_font(path).get_char_index(ord(x))}

    missing = lacking(manager.findfont("DejaVu Sans"), set(filter(str.isprintable, text)))
    for entry in (x for x in manager.ttflist if "Last Resort" not in x.name):
        if missing and (left := lacking(entry.fname, missing)) != missing:
            fonts, missing = [*fonts, entry.name], left
    return fonts, missing
