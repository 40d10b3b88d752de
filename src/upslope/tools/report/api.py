"""Runs side by side, as a page, a picture or a table."""

import base64
import csv
import io
import itertools
import os
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any

from upslope.config.convert import convert
from upslope.core.errors import UpslopeError, unknown_name
from upslope.core.extras import import_extra
from upslope.io import container, serialization
from upslope.tools.report.runs import Result, read_results
from upslope.tools.report.statistics import (
    Scores,
    bootstrap,
    interquartile_mean,
    probability_of_improvement,
)

_DIAGNOSTICS = {
    "Losses": r"loss/.*",
    "Gradient norms and clipping": r".*/(grad_norm|clipped_share)",
    "Movement of the policy": r"(?!loss/).*/(kl|entropy|lag)",
    "Fusion and pruning": r".*/(cosine|sparsity)",
}

Folder = str | os.PathLike[str]


def report(
    runs: Folder | Sequence[Folder],
    out: Folder,
    *,
    metric: str | None = None,
    minimize: bool = False,
) -> None:
    """Write run folders as one HTML page, PNG, SVG or CSV, by the extension of `out`.

    `metric` is what is compared: by default `eval/return` if every run has it, and otherwise
    `episode/return`. With `minimize`, lower is better, as for a cost.
    """
    path = container.path_at(out)
    if (kind := path.suffix.lower()[1:]) not in ("html", "png", "svg", "csv"):
        raise UpslopeError(
            f"A report's name ends in .html, .png, .svg or .csv, unlike {path.name!r}."
        )
    results = read_results([runs] if isinstance(runs, str | os.PathLike) else runs)
    if kind == "csv":
        content = _table(results)
    else:
        comparison = _Comparison(results, metric, convert(minimize, bool, "minimize"))
        content = _page(comparison) if kind == "html" else comparison.curves(kind)
    with container.atomic_write(path) as file:
        file.write(content)


class _Comparison:
    def __init__(self, results: list[Result], metric: str | None, minimize: bool) -> None:
        import_extra("matplotlib", "report", "A report")
        from upslope.tools.report.figures import MOST_NAMED, drawn

        self._drawn, self.results = drawn, results
        evaluated = all("eval/return" in result.metrics for result in results)
        self.metric = metric or ("eval/return" if evaluated else "episode/return")
        for result in (x for x in results if self.metric not in x.metrics):
            if metric:
                raise unknown_name(f"metric of {result.name}:", metric, result.metrics)
            raise UpslopeError(f"No episode has ended yet in some seed of {result.name}.")
        self.sign = -1 if minimize else 1
        self.labels = list(dict.fromkeys(result.label for result in results))
        self.is_crowded = len(self.labels) > MOST_NAMED
        if self.is_crowded:  # The best come first, and only they are named in the pictures.
            results = self.results = sorted(results, key=lambda x: -self.scores(x).mean())
        self.by_env = {x.env: [y for y in results if y.env == x.env] for x in results}

    def scores(self, result: Result) -> Any:
        """Each seed's score, signed so that higher is better."""
        return self.sign * result.scores(self.metric)

    def curves(self, kind: str) -> bytes:
        panels = [(env, self.metric, results) for env, results in self.by_env.items()]
        return self._drawn(panels, kind, large=True)

    def diagnostics(self, results: list[Result]) -> dict[str, bytes]:
        names = sorted(set().union(*(result.metrics for result in results)))
        groups = {
            title: [(name, name, results) for name in names if re.fullmatch(pattern, name)]
            for title, pattern in _DIAGNOSTICS.items()
        }
        return {x: self._drawn(y, "svg", large=False) for x, y in groups.items() if y}

    def on_every_env(self) -> dict[str, Scores]:
        """Each label's scores, from 0 for an environment's lowest point to 1 for its best seed."""
        scores: dict[str, list[Any]] = {label: [] for label in self.labels}
        for results in self.by_env.values():
            low = min((self.sign * result.curves(self.metric)[1]).min() for result in results)
            high = max(self.scores(result).max() for result in results)
            for result in results:
                scores[result.label].append((self.scores(result) - low) / (high - low or 1))
        return {label: x for label, x in scores.items() if len(x) == len(self.by_env)}


def _page(comparison: _Comparison) -> bytes:
    jinja2 = import_extra("jinja2", "report", "A report")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["picture"] = lambda svg: base64.b64encode(svg).decode()
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    results, metric, overall = comparison.results, comparison.metric, comparison.on_every_env()
    contests: dict[str, dict[str, Scores]] = {
        env: {x.label: [comparison.scores(x)] for x in own}
        for env, own in comparison.by_env.items()
    }
    is_broad = len(comparison.by_env) > 1
    contests |= {"All environments": overall} if is_broad else {}

    def caveat(env: str, *labels: str) -> str:
        """Whether two were trained for more than a tenth apart."""
        for own in (
            [comparison.by_env[env]] if env in comparison.by_env else comparison.by_env.values()
        ):
            steps = [x.steps for x in own if x.label in labels]
            if min(steps) < 0.9 * max(steps):
                return " (unequal steps)"
        return ""

    page = environment.from_string(template).render(
        metric=metric,
        minimize=comparison.sign < 0,
        is_crowded=comparison.is_crowded,
        curves=comparison.curves("svg"),
        runs=[(x, bootstrap(interquartile_mean, [x.scores(metric)])) for x in results],
        overall={
            x: (bootstrap(interquartile_mean, y), min(map(len, y)))
            for x, y in overall.items()
            if is_broad
        },
        chances=[
            (
                env + caveat(env, one, other),
                one,
                other,
                bootstrap(probability_of_improvement, scores[one], scores[other]),
                min(map(len, [*scores[one], *scores[other]])),
            )
            for env, scores in contests.items()
            for one, other in itertools.combinations(scores, 2)
            if not comparison.is_crowded or one == next(iter(scores))
        ],
        settings=_differences(results),
        diagnostics={env: comparison.diagnostics(own) for env, own in comparison.by_env.items()},
    )
    return str(page).encode(errors="replace")


def _differences(results: list[Result]) -> dict[str, list[str]]:
    def shown(result: Result, name: str) -> str:
        if name not in result.config:
            return ""
        value = result.config[name]
        return next((code.name for code in serialization.code_in(value)), str(value))

    names = dict.fromkeys(name for result in results for name in result.config)
    table = {name: [shown(result, name) for result in results] for name in names}
    return {name: values for name, values in table.items() if len(set(values)) > 1}


def _table(results: list[Result]) -> bytes:
    rows = [
        {"run": result.name, "agent": result.config.get("agent"), "env": result.env, **row}
        for result in results
        for own in result.rows.values()
        for row in own
    ]
    names = list(dict.fromkeys(name for row in rows for name in row))
    file = io.StringIO()
    lines: list[Sequence[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(file).writerows(map(_cell, line) for line in lines)
    return file.getvalue().encode(errors="replace")


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and re.match(r"\s*[-=+@]|[\t\r]", value)
    return f"'{value}" if is_formula else value
