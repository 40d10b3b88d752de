"""Deep reinforcement learning in JAX.

Names are imported on first use, so that `upslope --help` and environment workers never load JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from upslope.agents.ppo import PPO
    from upslope.core.errors import UpslopeError, UpslopeWarning
    from upslope.core.schedules import Linear
    from upslope.envs.jax_env import JaxEnv
    from upslope.runs.evaluate import Evaluation, evaluate
    from upslope.runs.launch import Run
    from upslope.runs.policy import Policy, load
    from upslope.runs.presets import preset
    from upslope.runs.train import resume, train

__version__ = "0.1.0.dev0"

__all__ = [
    "PPO",
    "Evaluation",
    "JaxEnv",
    "Linear",
    "Policy",
    "Run",
    "UpslopeError",
    "UpslopeWarning",
    "evaluate",
    "load",
    "preset",
    "resume",
    "train",
]

_HOMES = {
    "PPO": "agents.ppo",
    "Evaluation": "runs.evaluate",
    "JaxEnv": "envs.jax_env",
    "Linear": "core.schedules",
    "Policy": "runs.policy",
    "Run": "runs.launch",
    "UpslopeError": "core.errors",
    "UpslopeWarning": "core.errors",
    "evaluate": "runs.evaluate",
    "load": "runs.policy",
    "preset": "runs.presets",
    "resume": "runs.train",
    "train": "runs.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'upslope' has no attribute {name!r}")
    return getattr(importlib.import_module(f"upslope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
