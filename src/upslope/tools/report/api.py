"""Runs side by side, as a page, a picture or a table."""

import csv
import io
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from upslope.core.errors import UpslopeError
from upslope.envs.spec import takes_arguments
from upslope.inference.evaluation import EvalOptions, Setting
from upslope.io import container
from upslope.tools.report.baselines import evaluated
from upslope.tools.report.page import Comparison, ReportOptions, page
from upslope.tools.report.runs import Result, read_results
from upslope.training.run import Run

Folder = str | os.PathLike[str]


def report(
    runs: Folder | Run | Sequence[Folder | Run],
    out: Folder,
    *,
    metric: str | None = None,
    minimize: bool = False,
    baselines: Mapping[str, Any] | None = None,
    title: str | None = None,
    one_panel: bool = False,
    env: Any = None,
    episodes: int = 100,
) -> None:
    """Write runs as one HTML page, PNG, SVG or CSV, by the extension of `out`.

    Args:
        runs: Run folders, folders of those, or what `train` returned.
        out: The file to write.
        metric: What is compared: by default `eval/return` if every run has it, and otherwise
            `episode/return`.
        minimize: Lower is better, as for a cost.
        baselines: By name, what `evaluate` returned for a controller. The page plays each seed's
            final policy on the same episodes. A function or a policy is evaluated first, on what
            the first run's evaluations play.
        title: The heading.
        one_panel: Compare all the runs in one panel, whatever their environments' arguments.
        env: The environment for that, if a folder cannot name it. With no baselines, it has the
            page draw one episode of each run.
        episodes: How many a baseline plays, unless it comes as an evaluation.
    """
    options: dict[str, Any] = {"metric": metric, "minimize": minimize, "title": title}
    settings = ReportOptions(**options, one_panel=one_panel, episodes=episodes)
    listed = [runs] if isinstance(runs, str | os.PathLike | Run) else runs
    write_report(listed, out, settings, baselines, {"env": env})


def write_report(
    runs: Sequence[Any],
    out: Folder,
    options: ReportOptions,
    baselines: Any,
    code: Mapping[str, Any],
) -> None:
    """`code` has any "env", its arguments, and the settings that saved policies need again."""
    path = container.path_at(out)
    if (kind := path.suffix.lower()[1:]) not in ("html", "png", "svg", "csv"):
        raise UpslopeError(
            f"A report's name ends in .html, .png, .svg or .csv, unlike {path.name!r}."
        )
    results = read_results(runs, code, one_panel=options.one_panel)

    def own_setting(episodes: int = options.episodes) -> Setting:
        env, kwargs, resets = results[0].eval_setting(code.get("env"))
        kwargs = code.get("env_kwargs", kwargs if takes_arguments(env) else None)
        costs = tuple(x.removeprefix("cost/") for x in results[0].metrics if x.startswith("cost/"))
        playing = EvalOptions(episodes=episodes, costs=costs)  # type: ignore[arg-type]
        return Setting(env, kwargs, code.get("reset_options", resets), playing)

    if kind == "csv":
        if baselines:
            raise UpslopeError("A CSV holds the runs' metrics alone. For baselines, write .html.")
        content = _table(results)
    else:
        comparison = Comparison(results, options, evaluated(baselines, own_setting, results[0]))
        has_env = code.get("env") is not None and not baselines
        content = (
            page(comparison, own_setting(1) if has_env else None)
            if kind == "html"
            else comparison.figures.drawn(comparison.panels, kind, large=True, title=options.title)
        )
    with container.atomic_write(path) as file:
        file.write(content)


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
