"""What every agent promises, checked through `train`, `resume` and `load`."""

import contextlib
import dataclasses
import functools
import math
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

from upslope.config.agent_config import AgentConfig
from upslope.core.errors import UpslopeError, UpslopeWarning, brief
from upslope.core.spaces import Spaces
from upslope.inference.evaluate import evaluate
from upslope.inference.policy import Policy, load, parts_of
from upslope.learning.addon import Addon
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.learning.phase import LossOutput, Phase
from upslope.registry import build, given_agent
from upslope.testing.probe_envs import CORRIDOR_ACTIONS, CUE_ACTIONS, Corridor, Cue
from upslope.training.api import resume, train
from upslope.training.run import Run

_GAMMA = 0.5
_LEAST_RETURN = 0.9
_VALUE_RATIO = 1.6, 2.5
"""About 1 / (1 - gamma), with room for an entropy bonus and for noise."""


class ContractError(UpslopeError, AssertionError):
    """An agent broke one of its contracts."""


def check_agent(agent: AgentConfig | str, *, steps: int = 20_000) -> list[str]:
    """Put an agent through the contracts that the built-in ones meet, and list those it passed.

    It raises an `AssertionError` that names the first one broken. The agent keeps its settings,
    apart from `gamma`, `memory` and `warmup_steps`, so small networks make the check quick.

    Args:
        agent: An agent such as `MyAgent()`, or "file.py:Name".
        steps: The transitions in which it must learn a one-step task. An `Offline` agent gets
            the log of a noisy expert, and a tenth as many gradient steps.
    """
    if not isinstance(config := given_agent(agent), AgentConfig):
        raise UpslopeError(f"check_agent takes an agent, such as MyAgent(), not {brief(agent)}.")
    if "warmup_steps" in config.values():
        config = config.changed(warmup_steps=min(config.values()["warmup_steps"], 128))
    passed: list[str] = []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Seed [0-9]+:", UpslopeWarning)
        discounting = {"gamma": _GAMMA} if "gamma" in config.values() else {}
        _check_learning(config.changed(**discounting), steps, Path(folder, "cue"), passed)
        _check_spaces(config, Path(folder, "corridor"), passed)
    return passed


def _check_learning(agent: AgentConfig, steps: int, out: Path, passed: list[str]) -> None:
    env = _fitting_env(agent, Cue, CUE_ACTIONS)()
    given: Any = {"addons": [_ValueMetrics()], "progress": False}
    source, steps = (env.log(), max(1, steps // 10)) if agent.is_offline else (env, steps)
    with _contract(
        f"trains on {'logged data' if agent.is_offline else 'a JAX environment'}", passed
    ):
        run = train(agent, source, steps=steps, **given)
    with _contract("learns to act on its observation", passed):
        score = evaluate(run.policy, env, episodes=100).mean
        _require(
            score >= _LEAST_RETURN,
            f"its return is {score:.2f}, and 0.5 needs no learning.",
        )
    if values := _values(run):
        with _contract("bootstraps at a time limit, and not at a termination", passed):
            _require(
                _VALUE_RATIO[0] * values[0] < values[1] < _VALUE_RATIO[1] * values[0],
                "a step that terminates is valued at {:.2f}, and one that is truncated at {:.2f}, "
                "which should be twice as much. Bootstrap with batch.discount; or if the values "
                "are still rising, give more steps.".format(*values),
            )
    with _contract("repeats and resumes exactly", passed):
        train(
            agent,
            source,
            steps=steps,
            out=out,
            callback=lambda row: row["steps"] > steps / 2,
            **given,
        )
        resumed = resume(out, env=None if agent.is_offline else env, agent=agent, **given)
        _require(
            _same(parts_of(run.policy).snapshot, parts_of(resumed.policy).snapshot),
            "the weights differ. Take all randomness from the keys given, and keep no state "
            "outside the networks.",
        )


def _check_spaces(agent: AgentConfig, out: Path, passed: list[str]) -> None:
    history = {"frame_stack": 2} if agent.member is not agent else {"memory": "gru"}
    with contextlib.suppress(UpslopeError):
        agent = agent if agent.values()["memory"] else agent.changed(**history)
    env = _fitting_env(agent, Corridor, CORRIDOR_ACTIONS)
    values, source, where = agent.resolved(None).values(), env, "a Python environment"
    steps = 3 * values.get("num_envs", 1) * values.get("rollout_steps", 1)
    steps += values.get("warmup_steps", 0)
    if agent.is_offline:
        source, where = env().log(), "logged data"
    with _contract(f"trains on {where}, with nested spaces, masks and memory", passed):
        run = train(agent, source, steps=steps, out=out, env_workers=0, progress=False)
    with _contract("acts the same after saving and loading", passed):
        loaded = load(out, agent=agent)
        for sample in (False, True):
            actions = [_episode(policy, env(), sample) for policy in (run.policy, loaded)]
            _require(
                _same(*actions), "the actions differ. Let act read only its arguments and self."
            )


class _ValueMetrics(Addon):
    """Reports the agent's value of the paid steps of `Cue`, by how they end, if it has one."""

    stage: ClassVar[int] = 1
    label = "ValueMetrics"

    def apply(self, phases: dict[str, Phase], net: Net) -> list[Phase]:
        first = next(iter(phases.values()))

        def loss(net: Net, batch: Batch) -> LossOutput:
            output = first.evaluate(net, batch)
            metrics = dict(output.metrics)
            with contextlib.suppress(UpslopeError):
                value = net.unscale_value(net.value(batch))
                for ending in ("terminated", "truncated"):
                    rows = batch.fields[ending] & (batch.reward > 0.8)
                    metrics |= {f"{ending}/share": rows, f"{ending}/value": rows * value}
            return output._replace(metrics=metrics)

        return [dataclasses.replace(first, loss=loss)]


def _values(run: Run) -> list[float]:
    """Of a step that terminates and of one that is truncated, over the last fifth of a run."""
    rows = [
        row for row in run.history[-math.ceil(len(run.history) / 5) :] if "truncated/share" in row
    ]
    return [
        sum(row[f"{ending}/value"] for row in rows) / sum(row[f"{ending}/share"] for row in rows)
        for ending in ("terminated", "truncated")
        if rows
    ]


def _fitting_env(agent: AgentConfig, kind: Any, action_spaces: Sequence[Any]) -> Any:
    """A factory of the environment, with the first action space that the agent takes."""
    errors = []
    for action_space in action_spaces:
        try:
            built = build(agent.resolved(None), Spaces.of(kind.observation_space, action_space))
            return functools.partial(kind, action_space, built.info_keys)
        except UpslopeError as error:
            errors.append(str(error))
    reasons = "\n".join(dict.fromkeys(errors))
    raise ContractError(f"The agent cannot be built for any action space:\n{reasons}")


@contextlib.contextmanager
def _contract(name: str, passed: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ContractError(f'The agent fails the check "{name}": {error}') from error
    passed.append(name)


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise UpslopeError(otherwise)


def _same(one: Any, other: Any) -> bool:
    return bool(jax.tree.all(jax.tree.map(np.array_equal, one, other)))


def _episode(policy: Policy, env: Any, sample: bool) -> list[Any]:
    """The first actions of an episode."""
    (obs, info), reward, actions = env.reset(seed=0), 0.0, []
    policy.reset(seed=0)
    for _ in range(3):  # No episode is shorter.
        actions.append(policy.act(obs, mask=info.get("action_mask"), sample=sample, reward=reward))
        obs, reward, _, _, info = env.step(actions[-1])
    return actions
