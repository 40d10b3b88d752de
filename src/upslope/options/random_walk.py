"""Learning successors from a random walk in any environment."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upslope.agents.options.random_walk import DeepWalk, LinearWalk, Walk
from upslope.backend.cache import configure_jax
from upslope.config.aliases import unknown_setting
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeWarning
from upslope.inference.policy_data import PolicyData
from upslope.options.learned import LearnedFeatures
from upslope.registry import build
from upslope.training.memory_check import check_memory
from upslope.training.run_config import RunConfig
from upslope.training.run_options import RunOptions
from upslope.training.setup import probed, set_up
from upslope.training.trainer import Trainer


def successor_representation(
    env: Any,
    *,
    steps: float = 1e6,
    gamma: float = 0.9,
    learning_rate: float | Linear = LinearWalk.learning_rate,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
) -> NDArray[np.float32]:
    """The matrix W, learned by TD, for which ψ = φ @ W, where φ is the flat observation.

    Choices are one-hot in φ. So for one-hot states, W estimates `successor_matrix`.
    """
    walk = LinearWalk(gamma=gamma, learning_rate=learning_rate)
    return np.asarray(_walked(walk, env, env_kwargs, steps, seed).snapshot.params["successor"])


def successor_features(
    env: Any,
    *,
    steps: float = 2e5,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> LearnedFeatures:
    """Features that predict the next observation, and their discounted sums.

    `settings` are `gamma`, and those of `EigenoptionCritic` for its encoder and its features.
    """
    for name in settings.keys() - DeepWalk.__dataclass_fields__.keys():
        raise unknown_setting("setting", name, DeepWalk.__dataclass_fields__)
    return LearnedFeatures(_walked(DeepWalk(**settings), env, env_kwargs, steps, seed))


def _walked(walk: Walk, env: Any, env_kwargs: Any, steps: Any, seed: int) -> PolicyData:
    configure_jax()
    config = RunConfig(
        agent=walk, env=env, env_kwargs=env_kwargs, options=RunOptions(steps=steps, seed=seed)
    )
    with contextlib.ExitStack() as stack:
        config, env_spec, *_ = set_up(config, probed(config, stack), None, stack)
        config.agent.refuse_unused()
        agent = build(config.agent, env_spec.spaces)
        check_memory(agent, config.agent.schedules())
        trainer = stack.enter_context(
            contextlib.closing(Trainer(config, agent, env_spec, env_spec, None))
        )
        trainer.begin(None)
        rows = [row for rows in trainer.chunks(lambda: False) for row in rows]
    if any(row["walk/terminated"] for row in rows):
        warnings.warn(
            "Some steps of the walk ended the task. They count as staying put, so nothing is "
            "learned of where they led. For a whole gridworld, give it goals=().",
            UpslopeWarning,
            stacklevel=3,
        )
    return trainer.members(trainer.positions[0])[0]
