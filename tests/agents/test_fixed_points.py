"""Training reaches values that are known in closed form or by quadrature."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import upslope as up
from tests.support import drive, probes

SETTLING = {"learning_rate": up.Linear(0.1, 0), "batch_size": 256, "replay_capacity": 10_000}


def greedy_value(learned, obs):
    actor = learned.agent.actor
    net = actor.net(learned.state.model, drive.hyperparameters(learned.settings))
    timestep = drive.timestep_of(actor.spaces, np.float32([[obs]]))
    values = jax.jit(lambda x: net.q_values(actor.encode(net, actor.init_carry(1), x)[0]))(timestep)
    return float(values.max())


@pytest.mark.integration
@pytest.mark.parametrize(
    ("ending", "huber_delta", "expected"),
    [("truncated", 1, 10), ("terminated", 1, 80 / 9), ("terminated", 1e9, 1 / 0.19)],
)
def test_a_time_limit_is_no_ending(ending, huber_delta, expected):
    settings = drive.small(up.DQN, gamma=0.9, return_steps=1, huber_delta=huber_delta, **SETTLING)
    learned = drive.learned(settings, probes.JaxConstant(10, (ending,)), 20_000)
    assert greedy_value(learned, 0) == pytest.approx(expected, abs=0.25)


class OneStep(probes.JaxConstant):
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, steepness):
        super().__init__(1, ("terminated",))
        self.steepness = steepness

    def pay(self, time, action):
        return -self.steepness * (action[0] - 0.5) ** 2


@pytest.mark.parametrize(
    ("steepness", "rate", "expected", "tolerance"),
    [
        (0, 0, (0, 0.8744, 0.6836, 0.1), (0.03, 0.03, 0.01, 1e-6)),
        (10, up.Linear(0.02, 0), (0.5557, 0.1208, -1, 0.1655), (0.02, 0.01, 0.1, 0.02)),
    ],
    ids=["no reward", "automatic temperature"],
)
@pytest.mark.slow
def test_sac_finds_the_optimal_squashed_gaussian(steepness, rate, expected, tolerance):
    changes = {**SETTLING, "learning_rate": up.Linear(0.01, 0), "temperature_learning_rate": rate}
    settings = drive.plain(
        up.SAC, hidden=(32, 32), activation="tanh", scale_rewards=False, **changes
    )
    learned = drive.learned(settings, OneStep(steepness), 16_000)
    params, row = jax.device_get(learned.state.model.params), learned.history[-1]
    mean, log_std = drive.mlp(params["actor"], np.zeros(1))
    found = mean, np.exp(log_std), row["policy/entropy"], row["policy/temperature"]
    assert (abs(np.subtract(found, expected)) <= tolerance).all(), found


class Scaled(probes.JaxCounter):
    def __init__(self, size):
        super().__init__(4, ("terminated",))
        self.size = size

    def pay(self, time, action):
        return self.size * jnp.where(time == 4, 1.0 + action, 0)


@pytest.mark.slow
def test_the_unit_of_the_rewards_changes_nothing():
    learn = functools.partial(drive.learned, drive.small(up.DQN), steps=2_000)
    small, large = (learn(Scaled(size)).state.model for size in (2.0**-10, 2.0**20))
    drive.assert_trees_close(small.params, large.params, 1e-3)
    assert 2**20 < large.normalizer.reward_size < 2**21
