"""Settings tuned for particular environments."""

import re
import warnings
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

import gymnasium as gym

from upslope.agents.published_sac import PUBLISHED
from upslope.config.agent_config import AgentConfig
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeWarning
from upslope.envs import atari
from upslope.registry import agent_name, defaults_of
from upslope.training.auto import Auto


class Preset(NamedTuple):
    """A step budget, and the settings that differ from the defaults."""

    steps: int
    settings: dict[str, Any]


ATARI, MINATAR = "ALE/*", "gymnax/*-MinAtar"

_ATARI = {"hidden": (), "activation": "relu", "normalize_observations": False, "reward_clip": 1.0}
"""The published networks put linear heads on the convolutions' 512 features."""

_BSUITE = {
    "num_envs": 1,
    "rollout_steps": 32,
    "share_layers": True,
    "activation": "relu",
    "memory": "lstm",
    "learning_rate": 3e-3,
    "max_grad_norm": 5.0,
    "entropy_weight": 0.01,  # bsuite has none, and then some runs stop exploring too early.
    "normalize_advantages": False,
    "scale_rewards": False,
}
"""bsuite's recurrent actor-critic, with normalized observations. Budgets are 10,000 episodes."""

_CARTPOLE = {"learning_rate": Linear(1e-3, 0), "normalize_advantages": False}
"""Once every episode scores 500, normalized advantages are noise that some seeds follow."""

_PENDULUM = {
    "hidden": (64, 64),
    "batch_size": 128,
    "learning_rate": 3e-3,
    "gamma": 0.98,
    "tau": 0.02,
    "return_steps": 3,
}

_SMALL_DQN = {
    "hidden": (64, 64),
    "return_steps": 5,
    "target_period_updates": 50,
}

_CAR = {"noise_hold_steps": 16, "gae_lambda": 0.98}
"""Pushes that are drawn afresh at every step cancel out, and the car never leaves the valley."""

_SMOOTH_CAR = {"noise_hold_steps": 32, "initial_std": 1.0, "gamma": 0.995}

_REPLAYED_CAR = {
    **_PENDULUM,
    "noise_hold_steps": 32,
    "warmup_steps": 4_000,
    "updates_per_step": 0.5,
    "learning_rate": 1.5e-3,
    "gamma": 0.995,
}

_LONG_ROLLOUTS = {"num_envs": 16, "rollout_steps": 256, "epochs": 4, "entropy_weight": 0.01}
"""Without the bonus, some seeds on Acrobot settle before they have ever reached the goal."""

_MUJOCO = {"num_envs": 8, "rollout_steps": 256, "epochs": 10, "learning_rate": Linear(4e-4, 1e-5)}

_ROOMS = {"num_envs": 4, "hidden": (), "image_layout": "flat", "gamma": 0.95, "rollout_steps": 16}

PRESETS: dict[tuple[str, str], Preset] = {
    ("a2c", "Acrobot-v1"): Preset(500_000, {}),
    ("a2c", "CartPole-v1"): Preset(200_000, {"gae_lambda": 0.95}),
    ("a2c", "Catch-v0"): Preset(90_000, _BSUITE),
    ("a2c", "MemoryChain-v0"): Preset(110_000, _BSUITE),
    ("a2c", "MountainCar-v0"): Preset(
        1_000_000, {**_CAR, "rollout_steps": 64, "learning_rate": Linear(2.5e-3, 2.5e-4)}
    ),
    ("a2c", "MountainCarContinuous-v0"): Preset(100_000, _SMOOTH_CAR),
    ("a2c", "Pendulum-v1"): Preset(
        1_000_000,
        {
            "rollout_steps": 8,
            "normalize_advantages": False,
            "initial_std": 1.0,
            "gamma": 0.95,
            "gae_lambda": 0.8,
            "entropy_weight": 0.001,
            "learning_rate": Linear(1e-3, 1e-4),
        },
    ),
    ("a3c", "CartPole-v1"): Preset(200_000, {}),
    ("ddpg", "MountainCarContinuous-v0"): Preset(
        20_000, {**_REPLAYED_CAR, "noise": "gaussian", "noise_scale": 0.5, "gamma": 0.99}
    ),
    ("ddpg", "Pendulum-v1"): Preset(20_000, {**_PENDULUM, "learning_rate": 2e-3}),
    ("dice-ppo", "CartPole-v1"): Preset(
        150_000, {"learning_rate": Linear(2e-3, 1e-4), "clip_range": Linear(0.3, 0.05)}
    ),
    ("dice-sac", "Pendulum-v1"): Preset(10_000, {**PUBLISHED, **_PENDULUM, "warmup_steps": 200}),
    ("dqn", "Acrobot-v1"): Preset(
        100_000,
        {
            **_SMALL_DQN,
            "return_steps": 2,
            "batch_size": 128,
            "updates_per_step": 0.5,
            "target_period_updates": 20,
            "learning_rate": Linear(3e-3, 2e-5),
            "epsilon": Linear(1, 0.02, 0.3),
        },
    ),
    ("dqn", "CartPole-v1"): Preset(50_000, {**_SMALL_DQN, "return_steps": 8}),
    ("dqn", "LunarLander-v3"): Preset(
        100_000, {**_SMALL_DQN, "gamma": 0.995, "learning_rate": Linear(2e-3, 2e-5)}
    ),
    ("dqn", "MountainCar-v0"): Preset(120_000, {**_SMALL_DQN, "noise_hold_steps": 16}),
    ("dqn", ATARI): Preset(
        10_000_000,
        {
            **_ATARI,
            "layer_norm": False,
            "huber_delta": 1.0,
            "learning_rate": 1e-4,
            "batch_size": 32,
            "replay_capacity": 100_000,
            "warmup_steps": 20_000,
            "target_period_updates": 250,
            "epsilon": Linear(1, 0.01, 0.1),
        },
    ),
    ("eigenoption-critic", "FourRooms-v0"): Preset(
        300_000,
        {
            **_ROOMS,
            "learning_rate": Linear(1e-3, 2e-5),
            "entropy_weight": 0.1,
            "epsilon": Linear(1, 0.1, 0.6),
            "updates_per_step": 1 / 64,
            "direction_states": 1_000,
        },
    ),
    ("impala", "CartPole-v1"): Preset(300_000, {}),
    ("option-critic", "CartPole-v1"): Preset(300_000, {"gae_lambda": 0.95}),
    ("option-critic", "FourRooms-v0"): Preset(
        200_000, {**_ROOMS, "learning_rate": 0.02, "actor_learning_rate": 0.1}
    ),
    ("ppo", ATARI): Preset(
        10_000_000,
        {
            **_ATARI,
            "epochs": 4,
            "minibatch_size": 256,
            "learning_rate": Linear(2.5e-4, 1e-5),
            "clip_range": 0.1,
            "entropy_weight": 0.01,
        },
    ),
    ("ppo", MINATAR): Preset(
        10_000_000,
        {
            "num_envs": 64,
            "rollout_steps": 128,
            "epochs": 4,
            "minibatch_size": 1_024,
            "activation": "relu",
            "image_layout": "flat",
            "normalize_observations": False,
            "entropy_weight": 0.01,
            "learning_rate": Linear(5e-3, 0),
        },
    ),
    ("ppo", "Acrobot-v1"): Preset(
        1_000_000,
        {
            **_LONG_ROLLOUTS,
            "minibatch_size": 256,
            "gae_lambda": 0.9,
            "learning_rate": Linear(1.5e-3, 5e-5),
        },
    ),
    ("ppo", "CartPole-v1"): Preset(100_000, _CARTPOLE),
    ("ppo", "HalfCheetah-v5"): Preset(
        1_000_000, {**_MUJOCO, "activation": "relu", "gamma": 0.98, "gae_lambda": 0.92}
    ),
    ("ppo", "Hopper-v5"): Preset(1_000_000, _MUJOCO),
    ("ppo", "LunarLander-v3"): Preset(
        500_000,
        {
            **_LONG_ROLLOUTS,
            "gamma": 0.999,
            "learning_rate": Linear(2e-3, 5e-5),
            "entropy_weight": 0.002,
        },
    ),
    ("ppo", "MountainCar-v0"): Preset(200_000, {**_CAR, "learning_rate": Linear(7e-4, 7e-5)}),
    ("ppo", "MountainCarContinuous-v0"): Preset(20_000, _SMOOTH_CAR),
    ("ppo", "Pendulum-v1"): Preset(100_000, {"gamma": 0.95}),
    ("ppo", "Walker2d-v5"): Preset(1_000_000, _MUJOCO),
    ("pqn", "CartPole-v1"): Preset(200_000, {"epsilon": Linear(1, 0.2, 0.2)}),
    ("pqn", MINATAR): Preset(
        5_000_000,
        {
            "num_envs": 128,
            "hidden": (),
            "epochs": 2,
            "learning_rate": Linear(5e-4, 0),
            "epsilon": Linear(1, 0.05, 0.1),
            "normalize_observations": False,
        },
    ),
    ("sac", "HalfCheetah-v5"): Preset(1_000_000, {**PUBLISHED, "warmup_steps": 10_000}),
    ("sac", "LunarLanderContinuous-v3"): Preset(
        200_000,
        {
            **PUBLISHED,
            "hidden": (64, 64),
            "batch_size": 128,
            "return_steps": 3,
            "noise_hold_steps": 8,  # Without it, most seeds learn to hover and never land.
            "warmup_steps": 10_000,
            "updates_per_step": 0.5,
            "learning_rate": 1e-3,
            "gamma": 0.99,
            "tau": 0.01,
        },
    ),
    ("sac", "MountainCarContinuous-v0"): Preset(
        20_000, {**PUBLISHED, **_REPLAYED_CAR, "learning_rate": 2.3e-3}
    ),
    ("sac", "Pendulum-v1"): Preset(10_000, {**PUBLISHED, **_PENDULUM, "warmup_steps": 200}),
    ("td3", "HalfCheetah-v5"): Preset(
        1_000_000,
        {
            "learning_rate": 3e-4,
            "warmup_steps": 25_000,
            "normalize_observations": False,
            "scale_rewards": False,
        },
    ),
    ("td3", "MountainCarContinuous-v0"): Preset(20_000, {**_REPLAYED_CAR, "noise_scale": 0.5}),
    ("td3", "Pendulum-v1"): Preset(20_000, _PENDULUM),
    ("trpo", "Acrobot-v1"): Preset(
        100_000, {"gae_lambda": 0.8, "max_kl": 0.02, "learning_rate": 2e-3}
    ),
    ("trpo", "CartPole-v1"): Preset(
        100_000,
        {"num_envs": 2, "gae_lambda": 0.98, "damping": 1e-3, "epochs": 20, "minibatch_size": 512},
    ),
    ("trpo", "MountainCar-v0"): Preset(100_000, _CAR),
    ("trpo", "MountainCarContinuous-v0"): Preset(50_000, _SMOOTH_CAR),
    ("trpo", "Pendulum-v1"): Preset(
        100_000,
        {
            "initial_std": 1.0,
            "gamma": 0.95,
            "gae_lambda": 0.9,
            "max_kl": 0.007,
            "learning_rate": 3e-3,
        },
    ),
}


def tuned_for(name: str, env_id: Any, env_kwargs: Any = None) -> Preset | None:
    """An agent's preset for an environment, or for its family."""
    if not isinstance(env_id, str):
        return None
    kwargs = env_kwargs if isinstance(env_kwargs, Mapping) else {}
    if atari.is_named(env_id) and atari.reads_ram(env_id, kwargs):
        return None  # Those presets are for pixels.
    family = ATARI if atari.is_named(env_id) else MINATAR if env_id.endswith("-MinAtar") else env_id
    return PRESETS.get((agent_name(name), family))


def preset(name: str, env_id: str, **overrides: Any) -> AgentConfig:
    """The settings tuned for an environment, or the agent's defaults if there are none."""
    if agent_name(name) == Auto.name:
        return Auto(given=overrides)
    agent = defaults_of(name)
    tuned = tuned_for(name, env_id)
    is_known = (
        env_id in gym.registry or any(env_id == x for _, x in PRESETS) or re.search("[:/]", env_id)
    )
    if not is_known and (near := get_close_matches(env_id, [x for _, x in PRESETS], 1, 0.8)):
        message = f"There is no preset for {env_id!r}. Did you mean {near[0]!r}?"
        warnings.warn(message, UpslopeWarning, stacklevel=2)
    agent = agent.changed(**{**(tuned.settings if tuned else {}), **overrides})
    return agent.without_unused().changed(**overrides)  # Only the user's own can be refused.
