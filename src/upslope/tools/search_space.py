"""Which settings a study varies, and over what."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from upslope.config.agent_config import AgentConfig
from upslope.config.aliases import unknown_setting
from upslope.config.convert import convert, plain_name
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError, brief

_RANGES: dict[str, Any] = {
    "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True},
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995],
    "gae_lambda": [0.8, 0.9, 0.95, 0.98, 1.0],
    "q_lambda": {"low": 0.3, "high": 0.95},
    "entropy_weight": [0.0, 0.001, 0.01, 0.05],
    "clip_range": {"low": 0.1, "high": 0.4},
    "max_kl": {"low": 2e-3, "high": 5e-2, "log": True},
    "tau": {"low": 2e-3, "high": 5e-2, "log": True},
    "noise_scale": {"low": 0.05, "high": 0.5, "log": True},
    "initial_temperature": {"low": 0.05, "high": 2.0, "log": True},
    "deliberation_cost": [0.0, 0.01, 0.05],
}
"""For any agent that has the setting. All are traced, so every trial runs the same program."""
_EXPLORATION = [f"Linear(1, {end}, {share})" for end in (0.01, 0.1) for share in (0.1, 0.3, 0.6)]


@dataclass(frozen=True)
class SearchSpace:
    """For each setting, a list of choices, or a range with "low", "high" and perhaps "log"."""

    start: AgentConfig
    ranges: dict[str, Any]

    @classmethod
    def of(
        cls, start: AgentConfig, given: Mapping[str, Any] | None, fixed: set[str]
    ) -> "SearchSpace":
        """The agent's usual space less the `fixed` settings, and then changed by `given`."""
        if not isinstance(given, Mapping | None):
            raise UpslopeError(f"space must map settings to lists or ranges, not {brief(given)}.")
        hyperparameters = start.schedules()
        decays = "epsilon" in hyperparameters and isinstance(
            next(x.default for x in start.fields() if x.name == "epsilon"), Linear
        )
        usual = _RANGES | ({"epsilon": _EXPLORATION} if decays else {})
        ranges = {
            name: x for name, x in usual.items() if name in hyperparameters and name not in fixed
        }
        for key, entry in (given or {}).items():
            if (name := plain_name(key)) not in start.values():
                raise unknown_setting(f"{start.name} setting", name, start.values())
            ranges[name] = None if plain_name(entry) == "none" else _checked(start, name, entry)
        if not (ranges := {name: x for name, x in ranges.items() if x is not None}):
            raise UpslopeError("The search space is empty. Give it a setting to vary.")
        return cls(start, ranges)

    def suggest(self, trial: Any) -> dict[str, Any]:
        """Changes to the starting settings. A number drawn for a schedule scales all of it."""
        changes = {}
        for name, entry in self.ranges.items():
            if isinstance(entry, list):  # By index, as Optuna stores only the plainest values.
                changes[name] = entry[trial.suggest_categorical(name, range(len(entry)))]
                continue
            draw = trial.suggest_int if isinstance(entry["low"], int) else trial.suggest_float
            value, old = draw(name, **entry), self.start.values()[name]
            if isinstance(old, Linear) and old.start and isinstance(value, float):
                value = Linear(value, value * old.end / old.start, old.fraction)
            changes[name] = value
        return changes


def _checked(start: AgentConfig, name: str, entry: Any) -> Any:
    if isinstance(entry, list) and entry:
        return entry
    if not (
        isinstance(entry, Mapping) and {"low", "high"} <= entry.keys() <= {"low", "high", "log"}
    ):
        raise UpslopeError(
            f"The space of {name} must be a list of choices, a range such as "
            f"{{low: 1e-4, high: 1e-2, log: true}}, or none, not {brief(entry)}."
        )
    hint = next(field.type for field in start.fields() if field.name == name)
    low, high = (convert(entry[end], hint, name) for end in ("low", "high"))
    log = convert(entry.get("log", False), bool, "log")
    if not (type(low) is type(high) and type(low) in (int, float) and low < high) or (
        log and low <= 0
    ):
        raise UpslopeError(
            f"The range of {name} must rise from one number to another, above 0 if it is log, "
            f"and not be {brief(entry)}."
        )
    return {"low": low, "high": high, "log": log}
