"""Targets, losses and priorities against NumPy, with hand-set weights and one batch."""

import functools

import jax
import numpy as np
import pytest
from scipy import special, stats

import upslope as up
from tests.support import drive
from tests.support.replayed import (
    BOX,
    CHOICES,
    IMPORTANCE,
    OBSERVATION,
    RAW,
    B,
    T,
    best,
    close,
    critic,
    made_up,
    moved,
    q_table,
    replayed,
    seen,
    taken,
    updates,
)
from upslope.core.spaces import Spaces


@pytest.mark.parametrize(("double", "dueling"), [(True, True), (False, False)])
def test_dqn(double, dueling):
    ours = seen(up.DQN, CHOICES, double=double, dueling=dueling)
    rows, nets = ours.rows, (ours.params["q"], ours.params["target"]["q"])
    online, slow = (q_table(x, rows.next_obs)[..., 0] for x in nets)
    choice, other = (best(x, rows.next_mask) for x in (online, slow)[:: 1 if double else -1])
    live = ~rows.terminated
    assert (choice != other)[live].any()
    assert (choice != (online if double else slow).argmax(-1))[live].any()
    close(ours.target, ours.bootstrapped(taken(slow, choice)))
    errors = taken(q_table(nets[0], rows.obs)[..., 0], rows.action) - ours.target
    assert abs(errors).min() < 1 < abs(errors).max()
    close(ours.errors, errors)
    close(ours.losses["q"], IMPORTANCE * special.huber(1, errors))


def test_distributional_dqn():
    ours, support = seen(up.DQN, CHOICES, atoms=5, max_value=4), np.linspace(-4, 4, 5)
    rows, nets = ours.rows, (ours.params["q"], ours.params["target"]["q"])
    online, slow = (special.softmax(q_table(x, rows.next_obs, 5), -1) for x in nets)
    masses, expected = taken(slow, best(online @ support, rows.next_mask)), np.zeros((T * B, 6))
    for atom, value in enumerate(support):
        place = (ours.bootstrapped(value).clip(-4, 4) + 4) / 2
        expected[np.arange(T * B), place.astype(int)] += masses[:, atom] * (1 - place % 1)
        expected[np.arange(T * B), place.astype(int) + 1] += masses[:, atom] * (place % 1)
    close(ours.target, expected[:, :5])
    logs = special.log_softmax(taken(q_table(nets[0], rows.obs, 5), rows.action), -1)
    close(ours.errors, -(expected[:, :5] * logs).sum(-1))
    close(ours.losses["q"], IMPORTANCE * ours.errors)


def test_recurrent_targets_follow_each_network_through_the_burn_in_and_the_window():
    changes = {"memory": "gru", "memory_size": 4, "memory_steps": 3, "burn_in_steps": 2 * T}
    settings = drive.plain(up.DQN, **RAW | changes)
    agent, state = drive.fresh(settings, Spaces.of(OBSERVATION, CHOICES))
    rows, hyperparameters = made_up(agent, CHOICES), drive.hyperparameters(settings)
    params, statistics = state.model.params, state.model.normalizer.inputs

    @jax.jit
    def look(model):
        indices, batch = replayed(agent, agent.actor.net(model, hyperparameters), rows)
        return indices, batch.weight, batch.value_target

    @jax.jit
    def later_features(weights):
        """From the start of each episode, with no replay in between."""
        encoder = agent.actor.encoder.with_params(weights)
        inputs = encoder.rollout_inputs(rows)
        memory = encoder.unroll(statistics, inputs, rows.carry.memory)[1]
        next_inputs = encoder.next_inputs(inputs, rows.action, rows.reward, rows.next_obs)
        return encoder.step(statistics, next_inputs, memory)[0]

    online, slow = (
        q_table(x["q"], np.asarray(later_features(x["encoder"]))).reshape(T * B, 4)
        for x in (params, params["target"])
    )
    later = taken(slow, best(online, rows.next_mask.reshape(T * B, 4)))
    expected = rows.reward.ravel() + 0.9 * ~rows.terminated.ravel() * later
    indices, weights, targets = jax.device_get(look(state.model))
    by_slot = dict(zip(indices.ravel(), expected, strict=True))
    for offset in range(3):
        wanted = np.array([by_slot.get(x + offset * B, np.nan) for x in indices.ravel()])
        assert np.array_equal(weights[offset], np.isfinite(wanted))
        close(targets[offset][weights[offset] > 0], wanted[weights[offset] > 0])
    assert not weights.all()


@pytest.mark.slow
def test_sac_clips_each_critic_alone_and_td3_both_together():
    for kind, expected in ((up.SAC, 2**0.5), (up.TD3, 1)):
        settings = drive.plain(kind, **RAW, max_grad_norm=1e-3)
        agent, state = drive.fresh(settings, Spaces.of(OBSERVATION, BOX))
        arguments = made_up(agent, BOX), drive.hyperparameters(settings), drive.key()
        metrics = jax.jit(agent.learn)(state, agent.init_replay(), *arguments)[2]
        assert metrics["critic/clipped_grad_norm"][0] == pytest.approx(1e-3 * expected, rel=1e-4)


def test_pqn():
    raw = {name: x for name, x in RAW.items() if name != "return_steps"}
    settings = drive.plain(up.PQN, **raw, q_lambda=0.7, layer_norm=False)
    agent, state = drive.fresh(settings, Spaces.of(OBSERVATION, CHOICES))
    rows, hyperparameters = made_up(agent, CHOICES), drive.hyperparameters(settings)
    _, windows, _ = jax.jit(functools.partial(drive.prepared, agent))(
        state.model, rows, hyperparameters
    )
    targets = drive.rows_of(windows, (T, B)).value_target
    later = q_table(state.model.params["q"], rows.next_obs)[..., 0]
    later = np.where(rows.next_mask, later, -1e9).max(-1)
    total = later[-1]
    for t in reversed(range(T)):
        mixed = np.where(rows.truncated[t], later[t], 0.7 * total + 0.3 * later[t])
        total = rows.reward[t] + np.where(rows.terminated[t], 0, 0.9 * mixed)
        close(targets[t], total)


@pytest.mark.parametrize("kind", [up.TD3, up.DDPG])
def test_td3_and_ddpg(kind):
    std = 0.6 * (kind is up.TD3)
    ours = seen(kind, BOX, l2_weight=0.01, **{"target_noise": std} if std else {})
    params, rows, slow = ours.params, ours.rows, ours.params["target"]
    names = ["critic_1", "critic_2"] if kind is up.TD3 else ["critic_1"]
    assert params.keys() == {"encoder", "actor", "target", *names}
    noise = std * np.asarray(jax.random.normal(drive.key(), (T * B, 2)))
    later = (np.tanh(drive.mlp(slow["actor"], rows.next_obs)) + noise.clip(-0.5, 0.5)).clip(-1, 1)
    assert (abs(later) == 1).any() == bool(std)
    values = [critic(slow[name], rows.next_obs, later) for name in names]
    close(ours.target, ours.bootstrapped(np.min(values, 0)))
    errors = [critic(params[name], rows.obs, rows.action) - ours.target for name in names]
    close(ours.errors, np.abs(errors).mean(0))
    for number, error in enumerate(errors, 1):
        close(ours.losses[f"q{number}"], IMPORTANCE * error**2 / 2)
    action = np.tanh(drive.mlp(params["actor"], rows.obs))
    close(ours.losses["policy"], -critic(params["critic_1"], rows.obs, action))
    for loss, groups in (("actor_l2", ["actor"]), ("critic_l2", names)):
        layers = [x for name in groups for x in (*params[name]["hidden"], params[name]["output"])]
        close(ours.losses[loss], 0.005 * sum((x["weight"] ** 2).sum() for x in layers))


def test_opposite_errors_of_twin_critics_do_not_cancel():
    def edit(params, rollout):
        rollout.reward[:] = 0
        for name, value in (("critic_1", 3), ("critic_2", -3)):
            for head, bias in ((params[name], value), (params["target"][name], 0)):
                head["output"]["weight"][:], head["output"]["bias"][:] = 0, bias

    ours = seen(up.TD3, BOX, edit)
    close(ours.errors, 3)
    close(ours.losses["q1"] + ours.losses["q2"], 9 * IMPORTANCE)


def test_continuous_sac():
    ours = seen(up.SAC, BOX)
    params, rows, alpha = ours.params, ours.rows, np.exp(ours.params["temperature"])

    def soft(critics, obs, key):
        mean, log_std = np.split(drive.mlp(params["actor"], obs).astype(np.float64), 2, -1)
        std = np.exp(log_std.clip(-20, 2))
        drawn = mean + std * np.asarray(jax.random.normal(key, mean.shape))
        log_prob = (stats.norm.logpdf(drawn, mean, std) + 2 * np.log(np.cosh(drawn))).sum(-1)
        values = [critic(critics[name], obs, np.tanh(drawn)) for name in ("critic_1", "critic_2")]
        return np.min(values, 0) - alpha * log_prob, log_prob

    later_key, now_key = jax.random.split(drive.key())
    close(ours.target, ours.bootstrapped(soft(params["target"], rows.next_obs, later_key)[0]))
    error = critic(params["critic_2"], rows.obs, rows.action) - ours.target
    close(ours.losses["q2"], IMPORTANCE * error**2 / 2)
    value, log_prob = soft(params, rows.obs, now_key)
    close(ours.losses["policy"], -value)
    close(ours.losses["temperature"], -params["temperature"] * (log_prob - 2))


@pytest.mark.parametrize("twins", [True, False])
def test_discrete_sac(twins):
    ours = seen(up.SAC, CHOICES, entropy_share=0.7, twin_critics=twins)
    params, rows, alpha = ours.params, ours.rows, np.exp(ours.params["temperature"])
    names = ["critic_1", "critic_2"][: 1 + twins]

    def soft(critics, obs, mask):
        chances = special.softmax(np.where(mask, drive.mlp(params["actor"], obs), -1e9), -1)
        least = np.min([q_table(critics[name], obs)[..., 0] for name in names], 0)
        entropy = stats.entropy(chances, axis=-1)
        return (chances * least).sum(-1) + alpha * entropy, entropy

    close(ours.target, ours.bootstrapped(soft(params["target"], rows.next_obs, rows.next_mask)[0]))
    error = taken(q_table(params["critic_1"], rows.obs)[..., 0], rows.action) - ours.target
    close(ours.losses["q1"], IMPORTANCE * error**2 / 2)
    value, entropy = soft(params, rows.obs, rows.mask)
    close(ours.losses["policy"], -value)
    goal = 0.7 * np.log(rows.mask.sum(-1))
    close(ours.losses["temperature"], params["temperature"] * (entropy - goal))


@pytest.mark.parametrize(
    ("kind", "action_space", "expected"),
    [
        (up.DQN, CHOICES, [{"encoder", "q"}]),
        (up.TD3, BOX, [{"encoder", "critic_1", "critic_2"}, {"actor"}]),
        (up.SAC, BOX, [{"encoder", "critic_1", "critic_2"}, {"actor"}, {"temperature"}]),
    ],
)
def test_each_phase_moves_only_its_own_groups(kind, action_space, expected):
    settings = drive.plain(kind, memory="gru", memory_size=4, memory_steps=3)
    agent, state = drive.fresh(settings, Spaces.of(OBSERVATION, action_space))
    rollout, hyperparameters = made_up(agent, action_space), drive.hyperparameters(settings)

    @jax.jit
    def steps(model):
        net, phases = agent.actor.net(model, hyperparameters), agent.phases(hyperparameters)
        _, batch = replayed(agent, net, rollout)
        return [x.step(net, state.rules[x.name], batch, drive.key())[0] for x in phases]

    assert [moved(state.model.params, after) for after in steps(state.model)] == expected


def followed(before, after, tau):
    old = before.model.params["target"]
    live = {name: after.model.params[name] for name in old}
    return jax.tree.map(lambda slow, x: np.float32((1 - tau) * slow + tau * x), old, live)


def test_dqns_target_is_a_copy_made_when_due():
    states = updates(up.DQN, CHOICES, 6, target_period_updates=3)
    for number, after in enumerate(states[1:], 1):
        expected = followed(states[number - 1], after, float(number % 3 == 0))
        drive.assert_trees_close(after.model.params["target"], expected)


def test_a_skipped_actor_step_moves_neither_its_optimizer_nor_the_targets():
    states = updates(up.TD3, BOX, 4, tau=0.25)
    for number, after in enumerate(states[1:], 1):
        before, due = states[number - 1], number % 2 == 0
        assert moved(before.rules, after.rules) == {"critic", *["actor"] * due}
        assert ("actor" in moved(before.model.params, after.model.params)) == due
        expected = followed(before, after, 0.25 * due)
        drive.assert_trees_close(after.model.params["target"], expected, 1e-6)


def test_sacs_targets_move_at_every_update_and_each_group_has_its_own_rate():
    rates = {"learning_rate": 0.01, "actor_learning_rate": 0.02, "temperature_learning_rate": 0.04}
    before, after = updates(up.SAC, BOX, 1, tau=0.25, **rates)
    drive.assert_trees_close(after.model.params["target"], followed(before, after, 0.25), 1e-6)
    steps = jax.tree.map(lambda a, b: abs(a - b).max(), before.model.params, after.model.params)
    largest = [max(jax.tree.leaves(steps[x])) for x in ("critic_2", "actor", "temperature")]
    assert largest == pytest.approx([0.01, 0.02, 0.04], rel=1e-3)  # Adam's first step is its rate.


@pytest.mark.parametrize("noise", ["gaussian", "ou"])
def test_exploration_noise(noise):
    settings = drive.plain(up.TD3, **RAW, noise=noise, noise_scale=0.1)
    agent, state = drive.fresh(settings, Spaces.of(OBSERVATION, BOX), shaken=False)
    timestep = drive.timestep_of(agent.spaces, np.zeros((20_000, 3), np.float32))
    act = jax.jit(functools.partial(agent.actor.act, agent.snapshot(state), explore=True))
    one, carry, _ = act(agent.actor.init_carry(20_000), timestep, drive.key(1))
    two, anew = (
        act(carry, timestep._replace(first=x), drive.key(2))[0]
        for x in (~timestep.first, timestep.first)
    )
    std, pull = (0.04, 0.85) if noise == "ou" else (0.1, 0)
    assert np.std(one) == pytest.approx(std, rel=0.02)
    assert np.mean(one * two) / std**2 == pytest.approx(pull, abs=0.03)
    assert np.mean(one * anew) / std**2 == pytest.approx(0, abs=0.03)
