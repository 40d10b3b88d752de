"""Deep reinforcement learning in JAX.

Names are imported on first use, so that `upslope --help` and environment workers never load JAX.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from upslope.core.machine import paused_collection

if TYPE_CHECKING:
    from upslope.addons.auxiliary import Auxiliary
    from upslope.addons.cost_limit import CostLimit
    from upslope.addons.curiosity import Curiosity
    from upslope.addons.custom import Loss, Reward, UseRule
    from upslope.addons.hindsight import Hindsight
    from upslope.addons.prune import Prune
    from upslope.addons.self_play import SelfPlay
    from upslope.agents.a2c import A2C
    from upslope.agents.a3c import A3C
    from upslope.agents.bc import BC
    from upslope.agents.crossq import CrossQ
    from upslope.agents.dice.team import DiCE
    from upslope.agents.dqn import DQN
    from upslope.agents.impala import IMPALA
    from upslope.agents.iql import IQL
    from upslope.agents.options.eigenoption_critic import EigenoptionCritic
    from upslope.agents.options.option_critic import OptionCritic
    from upslope.agents.ppo import PPO
    from upslope.agents.pqn import PQN
    from upslope.agents.sac import SAC
    from upslope.agents.simba_v2 import SimbaV2
    from upslope.agents.td3 import DDPG, TD3
    from upslope.agents.tqc import TQC
    from upslope.agents.trpo import TRPO
    from upslope.config.schedules import Linear
    from upslope.core.errors import UpslopeError, UpslopeWarning
    from upslope.core.observation_keys import Set
    from upslope.data.dataset import Dataset
    from upslope.data.trajectory import Trajectory
    from upslope.envs.adapters.table import register_adapter
    from upslope.envs.games.jax_game import JaxGame
    from upslope.envs.games.lineup import Fixed
    from upslope.envs.jax_env import JaxEnv
    from upslope.inference.collect import collect
    from upslope.inference.estimate import Estimate
    from upslope.inference.evaluate import evaluate
    from upslope.inference.evaluation import Evaluation
    from upslope.inference.policy import Policy, load
    from upslope.runners.devices import Devices
    from upslope.runners.ray.config import Ray
    from upslope.tools.check import Checkup, check
    from upslope.tools.export.api import Export, export
    from upslope.tools.record import record
    from upslope.tools.report.api import report
    from upslope.tools.tune import Tuning, tune
    from upslope.training.api import resume, train
    from upslope.training.learner import Learner
    from upslope.training.presets import preset
    from upslope.training.run import Run

__version__ = "0.2.0"

__all__ = [
    "A2C",
    "A3C",
    "BC",
    "DDPG",
    "DQN",
    "IMPALA",
    "IQL",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "TQC",
    "TRPO",
    "Auxiliary",
    "Checkup",
    "CostLimit",
    "CrossQ",
    "Curiosity",
    "Dataset",
    "Devices",
    "DiCE",
    "EigenoptionCritic",
    "Estimate",
    "Evaluation",
    "Export",
    "Fixed",
    "Hindsight",
    "JaxEnv",
    "JaxGame",
    "Learner",
    "Linear",
    "Loss",
    "OptionCritic",
    "Policy",
    "Prune",
    "Ray",
    "Reward",
    "Run",
    "SelfPlay",
    "Set",
    "SimbaV2",
    "Trajectory",
    "Tuning",
    "UpslopeError",
    "UpslopeWarning",
    "UseRule",
    "check",
    "collect",
    "evaluate",
    "export",
    "load",
    "preset",
    "record",
    "register_adapter",
    "report",
    "resume",
    "train",
    "tune",
]

_HOMES = {
    "A2C": "agents.a2c",
    "A3C": "agents.a3c",
    "Auxiliary": "addons.auxiliary",
    "BC": "agents.bc",
    "IQL": "agents.iql",
    "Dataset": "data.dataset",
    "Estimate": "inference.estimate",
    "collect": "inference.collect",
    "Checkup": "tools.check",
    "CostLimit": "addons.cost_limit",
    "DDPG": "agents.td3",
    "DQN": "agents.dqn",
    "Devices": "runners.devices",
    "DiCE": "agents.dice.team",
    "EigenoptionCritic": "agents.options.eigenoption_critic",
    "Evaluation": "inference.evaluation",
    "Export": "tools.export.api",
    "Hindsight": "addons.hindsight",
    "IMPALA": "agents.impala",
    "JaxEnv": "envs.jax_env",
    "JaxGame": "envs.games.jax_game",
    "Fixed": "envs.games.lineup",
    "SelfPlay": "addons.self_play",
    "Learner": "training.learner",
    "Linear": "config.schedules",
    "Loss": "addons.custom",
    "OptionCritic": "agents.options.option_critic",
    "PPO": "agents.ppo",
    "PQN": "agents.pqn",
    "Policy": "inference.policy",
    "Prune": "addons.prune",
    "Ray": "runners.ray.config",
    "Reward": "addons.custom",
    "Run": "training.run",
    "SAC": "agents.sac",
    "CrossQ": "agents.crossq",
    "Set": "core.observation_keys",
    "SimbaV2": "agents.simba_v2",
    "TQC": "agents.tqc",
    "Curiosity": "addons.curiosity",
    "TD3": "agents.td3",
    "TRPO": "agents.trpo",
    "Trajectory": "data.trajectory",
    "Tuning": "tools.tune",
    "UpslopeError": "core.errors",
    "UpslopeWarning": "core.errors",
    "UseRule": "addons.custom",
    "check": "tools.check",
    "evaluate": "inference.evaluate",
    "export": "tools.export.api",
    "load": "inference.policy",
    "preset": "training.presets",
    "register_adapter": "envs.adapters.table",
    "record": "tools.record",
    "report": "tools.report.api",
    "resume": "training.api",
    "train": "training.api",
    "tune": "tools.tune",
}

if "gymnasium" in sys.modules:  # Otherwise FourRooms-v0 is registered at the first use of a name.
    importlib.import_module("upslope.envs.grid_task")


def __getattr__(name: str) -> Any:
    if name in ("agent", "options", "remat", "rules", "testing"):
        return importlib.import_module(f"upslope.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'upslope' has no attribute {name!r}")
    with paused_collection():
        return getattr(importlib.import_module(f"upslope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
