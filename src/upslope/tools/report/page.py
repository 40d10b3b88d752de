"""The comparison of runs, and its HTML page."""

import base64
import itertools
import re
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from upslope.config.fields import Config, setting
from upslope.core.errors import UpslopeError, unknown_name
from upslope.core.extras import import_extra
from upslope.inference.evaluation import Evaluation, Setting, by_metric
from upslope.io import serialization
from upslope.tools.report.baselines import is_same_setting, matches, played
from upslope.tools.report.runs import Result
from upslope.tools.report.statistics import (
    Scores,
    bootstrap,
    interquartile_mean,
    probability_of_improvement,
)

_MOST_PANELS = 24
_DIAGNOSTICS = {
    "Wins, draws and losses": r"(eval/vs_random|vs_earlier)/(wins|draws|losses)/.*",
    "Returns by agent": r"(episode|eval|eval/vs_random)/return/.*",
    "The last info of episodes": r"(eval/)?info/.*",
    "Costs and their multipliers": r"(eval/)?cost/.*|multiplier/.*",
    "Losses": r"loss/.*|validation/loss",
    "Gradient norms and clipping": r".*/(grad_norm|clipped_share)(/.*)?",
    "Movement of the policy": r"(?!loss/).*/(kl|entropy|lag)(/.*)?",
    "Fusion and pruning": r".*/(cosine|sparsity)(/.*)?",
}


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Config):
    metric: str | None = setting(None, "What to compare; none is eval/return, or episode/return.")
    minimize: bool = setting(False, "Lower is better, as for a cost.")
    title: Any = setting(None, "The heading.")  # As `str | None`, "auto" would mean none.
    one_panel: bool = setting(False, "Compare all runs in one panel, whatever their env_kwargs.")
    episodes: int = setting(100, "Episodes that a baseline plays.", least=1, most=100_000)


class Comparison:
    def __init__(
        self, results: list[Result], options: ReportOptions, baselines: dict[str, Evaluation]
    ) -> None:
        import_extra("matplotlib", "report", "A report")
        from upslope.tools.report import figures

        self.figures, self.results, self.baselines = figures, results, baselines
        self.title, metric = options.title, options.metric
        is_evaluated = all("eval/return" in result.metrics for result in results)
        self.metric = metric or ("eval/return" if is_evaluated else "episode/return")
        if not (metric or is_evaluated) and all(x.config.get("env") is None for x in results):
            is_validated = all("validation/loss" in x.metrics for x in results)
            self.metric = "validation/loss" if is_validated else "loss/policy"
            options = options.changed(minimize=True)
        for result in (x for x in results if self.metric not in x.metrics):
            if metric:
                raise unknown_name(f"metric of {result.name}:", metric, result.metrics)
            raise UpslopeError(f"No episode has ended yet in some seed of {result.name}.")
        self.sign = -1 if options.minimize else 1
        self.labels = list(dict.fromkeys(result.label for result in results))
        self.is_crowded = len(self.labels) > figures.MOST_NAMED
        if self.is_crowded:  # The best come first, and only they are named in the pictures.
            results = self.results = sorted(results, key=lambda x: -self.scores(x).mean())
        self.by_env = {x.env: [y for y in results if y.env == x.env] for x in results}

    def scores(self, result: Result) -> Any:
        """Each seed's score, signed so that higher is better."""
        return self.sign * result.scores(self.metric)

    @property
    def panels(self) -> list[Any]:
        return [self._panel(env, self.metric, results) for env, results in self.by_env.items()]

    def _panel(self, title: str, metric: str, results: list[Result]) -> Any:
        """With the level of each baseline that has the metric and is for those runs' simulator."""
        name, levels = metric.removeprefix("eval/").removeprefix("episode/"), {}
        envs = [x.config.get(key) for x in results for key in ("env", "eval_env")]
        met_random = any("eval/vs_random/" in " ".join(x.metrics) for x in results)
        for label, baseline in () if met_random and name == "return" else self.baselines.items():
            assert baseline.setting
            theirs = serialization.recall(serialization.record_env(baseline.setting.env))
            is_theirs = serialization.short_name(theirs) in map(serialization.short_name, envs)
            if name in by_metric(baseline) and (is_theirs or len(self.by_env) == 1):
                levels[label] = float(np.nanmean(by_metric(baseline)[name]))
        return self.figures.Panel(title, metric, results, levels)

    def diagnostics(self, results: list[Result]) -> dict[str, bytes]:
        names = sorted(set().union(*(result.metrics for result in results)))
        groups = {}
        for title, pattern in _DIAGNOSTICS.items():
            found = [x for x in names if re.fullmatch(pattern, x)]
            cut = f" (the first {_MOST_PANELS} of {len(found)})" * (len(found) > _MOST_PANELS)
            groups[title + cut] = [self._panel(x, x, results) for x in found[:_MOST_PANELS]]
        return {x: self.figures.drawn(y, "svg", large=False) for x, y in groups.items() if y}

    def on_every_env(self) -> dict[str, Scores]:
        """Each label's scores, from 0 for an environment's lowest point to 1 for its best seed."""
        scores: dict[str, list[Any]] = {label: [] for label in self.labels}
        for results in self.by_env.values():
            low = min((self.sign * result.curves(self.metric)[1]).min() for result in results)
            high = max(self.scores(result).max() for result in results)
            for result in results:
                scores[result.label].append((self.scores(result) - low) / (high - low or 1))
        return {label: x for label, x in scores.items() if len(x) == len(self.by_env)}


def page(comparison: Comparison, alone: Setting | None) -> bytes:
    """With no baselines, one episode is drawn only if it has a setting to be played `alone` in."""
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

    paired = matches(results, comparison.baselines)
    alike = [x for x in paired if is_same_setting(x.baseline, paired[0].baseline)]
    players = {x.result.name: x.seeds[0] for x in alike} | {x.name: x.baseline for x in alike}
    players |= {x.name: played(x, alone)[0] for x in results} if alone else {}
    players = {name: x for name, x in players.items() if x.first_episode}
    text = environment.from_string(template).render(
        title=comparison.title,
        paired=paired,
        episode=comparison.figures.episode(players) if players else None,
        metric=metric,
        minimize=comparison.sign < 0,
        is_crowded=comparison.is_crowded,
        curves=comparison.figures.drawn(comparison.panels, "svg", large=True),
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
    return str(text).encode(errors="replace")


def _differences(results: list[Result]) -> dict[str, list[str]]:
    def shown(result: Result, name: str) -> str:
        if name not in result.config:
            return ""
        value = result.config[name]
        return next((code.name for code in serialization.code_in(value)), str(value))

    names = dict.fromkeys(name for result in results for name in result.config)
    table = {name: [shown(result, name) for result in results] for name in names}
    return {name: values for name, values in table.items() if len(set(values)) > 1}
