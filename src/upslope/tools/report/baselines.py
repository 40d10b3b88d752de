"""Runs' policies against baselines, on the same episodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from upslope.core.errors import MisfitError, UpslopeError, brief
from upslope.envs.games.lineup import RANDOM
from upslope.inference.evaluate import evaluate_in
from upslope.inference.evaluation import Evaluation, Setting, by_metric
from upslope.inference.game_players import with_players
from upslope.inference.policy import Policy
from upslope.io.serialization import code_in, recall, record
from upslope.tools.report.runs import Result
from upslope.tools.report.statistics import Interval, paired_difference


class Difference(NamedTuple):
    """The means of one quantity."""

    metric: str
    baseline: float
    policy: float
    gap: Interval
    """The policy's less the baseline's."""


class Match(NamedTuple):
    """A run's seeds on a baseline's episodes."""

    result: Result
    name: str
    baseline: Evaluation
    seeds: Sequence[Evaluation]

    @property
    def differences(self) -> list[Difference]:
        """For each quantity that varies, over the episodes in which every player has it."""
        tables, found = list(map(by_metric, (self.baseline, *self.seeds))), []
        for name in (name for name in tables[0] if all(name in x for x in tables)):
            values = np.array([table[name] for table in tables])
            values = values[:, np.isfinite(values).all(axis=0)]
            if values.size and (name == "return" or np.ptp(values)):
                gap = paired_difference(values[1:] - values[:1])
                found.append(Difference(name, values[0].mean(), values[1:].mean(), gap))
        return found


def evaluated(baselines: Any, setting: Callable[[], Setting], run: Result) -> dict[str, Evaluation]:
    """Read the `baselines` argument. A player is played in the `setting`, in the `run`'s place."""
    if not isinstance(baselines, Mapping | None):
        raise UpslopeError(
            'baselines must map names to evaluations, as in {"rule": up.evaluate(rule, env)}, not '
            f"be {brief(baselines)}."
        )
    found = {}
    for name, given in (baselines or {}).items():
        if isinstance(given, Policy | Mapping) or callable(given) or given == RANDOM:
            found[str(name)] = evaluate_in(setting(), _beside_fixed(given, run))
        elif isinstance(given, Evaluation) and given.setting:
            found[str(name)] = given
        else:
            raise UpslopeError(
                f"The baseline {name} must be a function, a policy, or what up.evaluate returned "
                f"in this process, which knows its episodes. It is {brief(given)}."
            )
    return found


def _beside_fixed(given: Any, run: Result) -> Any:
    if not run.fixed:
        return given
    policy = run.policies()[0]
    own = given if isinstance(given, Mapping) else dict.fromkeys(policy.agents, given)
    return with_players(policy, {**run.fixed, **own})


def matches(results: Sequence[Result], baselines: Mapping[str, Evaluation]) -> list[Match]:
    """Each baseline with each run whose spaces fit its environment. Equal episodes play once."""
    found: list[Match] = []
    for name, baseline in baselines.items():
        assert baseline.setting
        setting, misfit = baseline.setting, None
        for result in results:
            earlier = [
                x for x in found if x.result is result and is_same_setting(x.baseline, baseline)
            ]
            try:
                seeds = earlier[0].seeds if earlier else played(result, setting)
            except MisfitError as error:
                misfit = error
            else:
                found.append(Match(result, name, baseline, seeds))
        if misfit and not any(x.name == name for x in found):
            raise UpslopeError(f"No run can play the episodes of the baseline {name}. {misfit}")
    return found


def played(result: Result, setting: Setting) -> list[Evaluation]:
    """Each seed's final policy, acting as it did in the run's own evaluations."""
    options = setting.options.changed(sample=result.config.get("eval_sample", False))
    setting = setting._replace(options=options)
    return [evaluate_in(setting, with_players(x, result.fixed)) for x in result.policies()]


def is_same_setting(one: Evaluation, other: Evaluation) -> bool:
    """An object among the arguments must be the very same one."""
    assert one.setting
    assert other.setting
    return one.setting.options == other.setting.options and all(
        x is y or (record(x) == record(y) and not any(code_in(recall(record(x)))))
        for x, y in zip(one.setting[:3], other.setting[:3], strict=True)
    )
