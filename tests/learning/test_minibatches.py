import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.core.interfaces import ITEMS
from upslope.envs.spec import resolve
from upslope.learning.batch import Batch
from upslope.learning.minibatches import PhaseData, cut_windows, run_phases
from upslope.learning.normalizers import Model
from upslope.learning.phase import Epochs, Phase
from upslope.registry import build


def net_with(params):
    agent = build(drive.small().resolved(None), drive.spaces_of(probes.Constant))
    return agent.actor.net(Model(params, None), {})


def numbered_windows(net, steps, num_envs, window):
    """Each row's reward is its place in the rollout."""
    fields = {"reward": jnp.arange(steps * num_envs).reshape(steps, num_envs)}
    return cut_windows(net, Batch(net.spaces.observation, fields, jnp.zeros((num_envs, 0))), window)


def uses_of_each_row(steps, num_envs, window, minibatch_size, epochs, subsample=1):
    """Descend on one weight per row, so that each gains 1 per use."""

    def loss(net, batch):
        real = batch.weight.sum()
        return {"use": -net.uses[batch.reward] * real}, {"real": real}

    phase = Phase("count", ["uses"], loss, optax.sgd(1.0))
    net = net_with({"uses": jnp.zeros(steps * num_envs), "other": jnp.ones(1)})

    def run(key):
        windows = numbered_windows(net, steps, num_envs, window)
        data = PhaseData(phase, windows, Epochs(epochs, minibatch_size, subsample=subsample))
        rules = {"count": phase.init(net.params)}
        return run_phases(net, rules, [data], {}, (steps, num_envs), key, by_item=False)

    params, _, metrics = jax.jit(run)(drive.key())
    assert params["other"].tolist() == [1]
    return params["uses"], float(metrics["real"].value)


@pytest.mark.parametrize(
    ("steps", "num_envs", "window", "minibatch_size", "rows_per_minibatch"),
    [
        (16, 4, 1, 16, 16),
        (65, 1, 1, 64, 32.5),
        (5, 2, 1, 1_000, 10),
        (13, 3, 4, 20, 13),
        (8, 2, 8, 3, 8),
    ],
)
def test_each_row_is_used_once_per_epoch(
    steps, num_envs, window, minibatch_size, rows_per_minibatch
):
    uses, rows = uses_of_each_row(steps, num_envs, window, minibatch_size, epochs=3)
    np.testing.assert_allclose(uses, 3, rtol=1e-5)
    assert rows == pytest.approx(rows_per_minibatch)


def test_subsampling_uses_a_share_of_the_rows_once():
    uses, rows = uses_of_each_row(16, 4, 1, None, epochs=1, subsample=4)
    assert (sorted(uses.tolist()), rows) == ([0] * 48 + [1] * 16, 16)


def test_item_losses_come_back_in_the_rollouts_order():
    """The last windows are padded, and so is the last minibatch."""
    net = net_with({"factor": jnp.float32(2)})
    phase = Phase("main", ["factor"], lambda net, x: {"own": net.factor * x.reward}, optax.sgd(0))

    def run(key):
        data = PhaseData(phase, numbered_windows(net, 11, 3, 4), Epochs(2, 20))
        rules = {"main": phase.init(net.params)}
        return run_phases(net, rules, [data], {}, (11, 3), key, by_item=True)[2]

    items = jax.jit(run)(drive.key())[ITEMS + "own"]
    assert np.array_equal(items, 2 * np.arange(33).reshape(11, 3))


def test_windows_are_consecutive_and_their_padding_has_no_weight():
    windows = numbered_windows(net_with({}), 5, 2, 3)
    assert windows.reward.T.tolist() == [[0, 2, 4], [1, 3, 5], [6, 8, 8], [7, 9, 9]]
    assert windows.weight.T.tolist() == [[1, 1, 1], [1, 1, 1], [1, 1, 0], [1, 1, 0]]


@pytest.mark.integration
def test_each_window_starts_from_the_hidden_state_that_acting_had():
    """TRPO has two RNNs, and a second rollout starts in the middle of an episode."""
    rnn = {"memory": "gru", "memory_size": 3, "memory_steps": 6, "frame_stack": 2}
    settings = drive.small(up.TRPO, normalize_observations=False, **rnn)
    source = resolve(probes.JaxCounter, None, None)
    agent, state = drive.fresh(settings, source.spaces)
    rollout = drive.rollouts(agent, state, source, 2)[1]

    def step(carry, timestep):
        acted = agent.actor.act(agent.snapshot(state), carry, timestep, None, explore=False)
        return acted[1], carry.memory

    expected = jax.lax.scan(step, rollout.carry, rollout.timestep)[1][::6].reshape(12, 6)
    prepare = jax.jit(functools.partial(drive.prepared, agent))
    _, windows, _ = prepare(state.model, rollout, drive.hyperparameters(settings))
    assert expected.all()
    np.testing.assert_allclose(windows.memory, expected, atol=1e-6)
