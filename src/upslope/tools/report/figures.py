"""The report's pictures."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib import font_manager, style
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from upslope.inference.evaluation import Evaluation
from upslope.tools.report.runs import Result
from upslope.tools.report.statistics import mean_curve


class Panel(NamedTuple):
    title: str
    metric: str
    results: Sequence[Result]
    levels: Mapping[str, float]
    """Baselines' means, by name."""


_MOST_SERIES = 18
_DASHES = "--", ":", "-."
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


def drawn(panels: Sequence[Panel], kind: str, *, large: bool, title: str | None = None) -> bytes:
    """A PNG or an SVG of mean curves with their intervals. Past the first ten labels, in grey."""
    by_rank = itertools.zip_longest(*(panel.results for panel in panels))
    labels = list(dict.fromkeys(x.label for rank in by_rank for x in rank if x))
    baselines = list(dict.fromkeys(name for panel in panels for name in panel.levels))
    text = "".join([*labels, *baselines, title or "", *(x.title + x.metric for x in panels)])

    def draw(axes: Any, panel: Panel, short: Callable[[str], str]) -> dict[str, Any]:
        handles = {}
        for result in (x for x in panel.results if panel.metric in x.metrics):
            steps, curves = result.curves(panel.metric)
            line = "o-" if len(steps) == 1 else "-"
            if (number := labels.index(result.label)) >= MOST_NAMED:
                look: Any = {"color": "0.8", "linewidth": 0.6, "zorder": 1}
                others = f"{len(labels) - MOST_NAMED} others"
                (handles[others],) = axes.plot(steps, curves.mean(axis=0), line, **look)
                continue
            mean, low, high = mean_curve(curves)
            (handles[result.label],) = axes.plot(steps, mean, line, color=f"C{number}")
            axes.fill_between(steps, low, high, color=f"C{number}", alpha=0.2, linewidth=0)
        for name, level in panel.levels.items():
            dashes = _DASHES[baselines.index(name) % len(_DASHES)]
            handles[name] = axes.axhline(level, color="0.2", linestyle=dashes, linewidth=1)
        axes.set(title=short(panel.title), xlabel="steps", ylabel=short(panel.metric) * large)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        return handles

    shape = (min(len(panels), 2), 6, 3.6) if large else (min(len(panels), 3), 3.6, 2.3)
    return _figure(panels, draw, kind, shape, len(labels) + len(baselines), text, title)


def episode(players: Mapping[str, Evaluation]) -> bytes:
    """An SVG of each player's first episode: actions, rewards and observations."""
    series = {
        label: {
            (name, i, values[0].size): column
            for name, values in sorted(
                result.first_episode.items(), key=lambda x: x[0][:3] == "obs"
            )
            for i, column in enumerate(values.reshape(len(values), -1).T)
        }
        for label, result in list(players.items())[:MOST_NAMED]
    }
    entries = list(dict.fromkeys(entry for own in series.values() for entry in own))
    # Every part gets a panel before any gets its second.
    shown = sorted(entries, key=lambda entry: entry[1])[:_MOST_SERIES]

    def draw(axes: Any, entry: tuple[str, int, int], short: Callable[[str], str]) -> dict[str, Any]:
        name, index, size = entry
        axes.set(title=short(name + f"[{index}]" * (size > 1)), xlabel="step")
        return {
            label: axes.plot(own[entry], color=f"C{i}", linewidth=1, drawstyle="steps-post")[0]
            for i, (label, own) in enumerate(series.items())
            if entry in own
        }

    panels = [entry for entry in entries if entry in shown]
    return _figure(panels, draw, "svg", (min(len(panels), 3), 3.6, 2.0), len(series), "")


def _figure(
    panels: Sequence[Any],
    draw: Callable[[Any, Any, Callable[[str], str]], dict[str, Any]],
    kind: str,
    shape: tuple[int, float, float],
    labels: int,
    text: str,
    title: str | None = None,
) -> bytes:
    """A grid with one legend. `shape` is its columns, and the width and height of a panel."""
    (columns, width, height), handles = shape, dict[str, Any]()
    rows = math.ceil(len(panels) / columns)
    fonts, missing = _fonts_for(text) if kind == "png" else ([], set())

    def short(text: str) -> str:
        shown = (ascii(x)[1:-1] if x in missing else x if x.isprintable() else " " for x in text)
        return textwrap.fill("".join(shown)[:120], 60)

    families = {"font.family": ["sans-serif", *fonts]}
    with style.context(["default", _STYLE | families]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # An SVG's viewer has its own fonts.
        extra = 0.3 + 0.2 * math.ceil(min(labels, MOST_NAMED + 1) / (columns + 1))
        figure = Figure((width * columns, height * rows + extra), layout="constrained")
        for index, panel in enumerate(panels):
            handles |= draw(figure.add_subplot(rows, columns, index + 1), panel, short)
        names = [short(label) for label in handles]
        figure.legend(
            handles.values(), names, loc="outside lower center", ncols=columns + 1, frameon=False
        )
        if title:
            figure.suptitle(short(title))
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
