"""All that the author of an agent needs, with `upslope.rules`. The built-in agents use no more."""

from upslope.config.agent_config import AgentConfig, register
from upslope.config.aliases import unknown_setting
from upslope.config.fields import Config, Requires, setting, with_default
from upslope.config.schedules import Linear, Scheduled
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import BuiltAgent, Mean, Mode
from upslope.core.spaces import Spaces
from upslope.learning.agent import Agent
from upslope.learning.async_gradients import AsyncGradientLearner, AsyncOnPolicy
from upslope.learning.auxiliary_replay import AuxiliaryReplayLearner, Refresh
from upslope.learning.batch import Batch, Rows, Step
from upslope.learning.members import (
    all_columns,
    all_members,
    member_index,
    member_key,
    own_columns,
    team_size,
)
from upslope.learning.net import Net
from upslope.learning.normalizers import ReturnNormalizer, RewardNormalizer
from upslope.learning.off_policy import OffPolicy
from upslope.learning.off_policy_learner import OffPolicyLearner
from upslope.learning.offline import Offline
from upslope.learning.on_policy import OnPolicy, OnPolicyLearner
from upslope.learning.phase import Epochs, LossOutput, Phase, Replay
from upslope.learning.policy_lag import PolicyLagLearner
from upslope.learning.popart import evaluate_rollout, value_targets
from upslope.learning.replay_agent import Body
from upslope.learning.replay_batches import replay_capacity
from upslope.learning.team import Team
from upslope.maths.returns import gae, standardize, td_errors, vtrace
from upslope.maths.surrogates import clipped_surrogate, two_side_surrogate, value_error
from upslope.maths.td import (
    expectile_loss,
    greedy,
    large_margin_loss,
    project,
    q_lambda,
    select,
    td_loss,
)
from upslope.maths.value_distributions import CategoricalValue, QuantileValue, ScalarValue
from upslope.nets.action_spaces import (
    BoxActions,
    DiscreteActions,
    MixedActions,
    action_parts,
    actions_of,
)
from upslope.nets.batch_norm import BatchNormLayers, with_batch_statistics
from upslope.nets.critics import BoxCritic, QHead, ValueHead, action_critic, q_critic
from upslope.nets.encoder import Encoder, NetworkFactory, network_setting
from upslope.nets.layers import MLP, Head, Layers, dense, init_dense
from upslope.nets.module import Module
from upslope.nets.networks import Networks
from upslope.nets.policies import DeterministicActor, PolicyHead
from upslope.nets.preprocessing import flat_features, flat_size
from upslope.nets.residual import ResidualLayers, SphericalLayers
from upslope.nets.soft_actor import SoftActor, WeightedActions, entropy_range

__all__ = [
    "MLP",
    "Agent",
    "AgentConfig",
    "AsyncGradientLearner",
    "AsyncOnPolicy",
    "AuxiliaryReplayLearner",
    "Batch",
    "BatchNormLayers",
    "Body",
    "BoxActions",
    "BoxCritic",
    "BuiltAgent",
    "CategoricalValue",
    "Config",
    "DeterministicActor",
    "DiscreteActions",
    "Encoder",
    "Epochs",
    "Head",
    "Layers",
    "Linear",
    "LossOutput",
    "Mean",
    "MixedActions",
    "Mode",
    "Module",
    "Net",
    "NetworkFactory",
    "Networks",
    "OffPolicy",
    "OffPolicyLearner",
    "Offline",
    "OnPolicy",
    "OnPolicyLearner",
    "Phase",
    "PolicyHead",
    "PolicyLagLearner",
    "QHead",
    "QuantileValue",
    "Refresh",
    "Replay",
    "Requires",
    "ResidualLayers",
    "ReturnNormalizer",
    "RewardNormalizer",
    "Rows",
    "ScalarValue",
    "Scheduled",
    "SoftActor",
    "Spaces",
    "SphericalLayers",
    "Step",
    "Team",
    "UpslopeError",
    "ValueHead",
    "WeightedActions",
    "action_critic",
    "action_parts",
    "actions_of",
    "all_columns",
    "all_members",
    "clipped_surrogate",
    "dense",
    "entropy_range",
    "evaluate_rollout",
    "expectile_loss",
    "flat_features",
    "flat_size",
    "gae",
    "greedy",
    "init_dense",
    "large_margin_loss",
    "member_index",
    "member_key",
    "network_setting",
    "own_columns",
    "project",
    "q_critic",
    "q_lambda",
    "register",
    "replay_capacity",
    "select",
    "setting",
    "standardize",
    "td_errors",
    "td_loss",
    "team_size",
    "two_side_surrogate",
    "unknown_setting",
    "value_error",
    "value_targets",
    "vtrace",
    "with_batch_statistics",
    "with_default",
]
