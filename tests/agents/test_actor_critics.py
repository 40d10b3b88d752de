"""PPO, TRPO and A2C against NumPy, and what their shared parts promise."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy import special

import upslope as up
from tests.support import drive, probes
from upslope.envs.spec import resolve
from upslope.learning import net as net_module


def prepared(settings, env=probes.Lottery):
    """The networks read raw observations, as the NumPy ones here do."""
    source, settings = resolve(env, None, None), settings.changed(normalize_observations=False)
    agent, state = drive.fresh(settings, source.spaces)
    (rollout,) = drive.rollouts(agent, state, source, 1)
    return agent, state, rollout, *prepare(agent, state.model, rollout, settings)


def prepare(agent, model, rollout, settings):
    """The model, and the batch both in the rollout's order and as windows."""
    run = jax.jit(partial(drive.prepared, agent))
    model, windows, _ = jax.device_get(run(model, rollout, drive.hyperparameters(settings)))
    return model, drive.rows_of(windows, rollout.reward.shape), windows


def lambda_returns(rows, values, next_values, rewards=None, gamma=0.9, lam=0.8):
    """TD(λ) by its own recursion, which shares nothing with GAE's."""
    returns = np.zeros_like(values)
    for t in reversed(range(len(values))):
        onward = returns[t + 1] if t + 1 < len(values) else next_values[t]
        onward = np.where(rows.truncated[t], next_values[t], onward)
        reward = (rows.reward if rewards is None else rewards)[t]
        returns[t] = reward + gamma * ((1 - lam) * next_values[t] + lam * onward)
    return returns


def values_of(params, rows):
    return (
        drive.mlp(jax.device_get(params["critic"]), x)[..., 0] for x in (rows.obs, rows.next_obs)
    )


@pytest.mark.parametrize("kind", [up.PPO, up.TRPO, up.A2C])
def test_targets_and_losses_match_numpy(kind):
    entropy_weight = {} if kind is up.TRPO else {"entropy_weight": 0.01}
    settings = drive.small(kind, gamma=0.9, gae_lambda=0.8, scale_rewards=False, **entropy_weight)
    agent, _, rollout, model, rows, batch = prepared(settings)
    values, next_values = values_of(model.params, rollout)
    targets = lambda_returns(rollout, values, next_values)
    advantages = (targets - values - (targets - values).mean()) / (targets - values).std()
    np.testing.assert_allclose(rows.value_target, targets, atol=1e-5)
    np.testing.assert_allclose(rows.advantage, advantages, atol=1e-5)

    moved = jax.tree.map(lambda x: 2 * np.asarray(x), model.params)
    log_probs = special.log_softmax(drive.mlp(moved["actor"], rollout.obs), axis=-1)
    log_prob = np.take_along_axis(log_probs, rollout.action[..., None], -1)[..., 0]
    ratio = np.exp(log_prob - rollout.extras["log_prob"])
    assert ratio.min() < 0.8 < 1.2 < ratio.max()
    error = (drive.mlp(moved["critic"], rollout.obs)[..., 0] - targets) ** 2
    bonus = 0.01 * (np.exp(log_probs) * log_probs).sum(-1)
    clipped = -np.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
    expected = {
        up.PPO: {"policy": clipped, "value": error / 2, "entropy": bonus},
        up.TRPO: {"policy": -ratio * advantages, "value": error},
        up.A2C: {"policy": -16 * advantages * log_prob, "value": 8 * error, "entropy": 16 * bonus},
    }[kind]
    losses, hyperparameters = {}, drive.hyperparameters(settings)
    net = agent.actor.net(model._replace(params=moved), hyperparameters)
    for phase in agent.phases(hyperparameters):
        losses |= jax.jit(partial(phase.summed_over(16).evaluate, net))(batch).losses
    assert losses.keys() == expected.keys()
    for name, items in losses.items():
        np.testing.assert_allclose(items[0], expected[name].ravel(), 1e-4, 1e-4, err_msg=name)


def test_scaled_targets_match_numpy():
    settings = drive.small(gamma=0.9, gae_lambda=0.8, normalize_advantages=False, reward_clip=0.5)
    agent, state, rollout, model, rows, _ = prepared(settings)
    clipped = rollout.reward.clip(max=0.5)

    # A new critic is lifted to the level at which the advantages average 0.
    values, next_values = values_of(state.model.params, rollout)
    errors = [
        lambda_returns(rollout, values + x, next_values + x, clipped) - values - x for x in (0, 1)
    ]
    level = errors[0].mean() / (errors[0] - errors[1]).mean()
    targets = lambda_returns(rollout, values + level, next_values + level, clipped)
    standard = (targets - targets.mean()) / targets.std()
    np.testing.assert_allclose(rows.value_target, standard, atol=1e-4)
    np.testing.assert_allclose(
        rows.advantage, (targets - values - level) / targets.std(), atol=1e-4
    )

    # Later, it keeps its raw values but for a share 64 / (64 + 256) of its mean error.
    values, next_values = (
        targets.mean() + targets.std() * x for x in values_of(model.params, rollout)
    )
    other = rollout._replace(reward=rollout.reward - 0.5)
    later, rows, _ = prepare(agent, model, other, settings)
    new_targets = lambda_returns(other, values, next_values)
    both = np.concatenate([targets, new_targets])
    np.testing.assert_allclose(both.mean() + both.std() * rows.value_target, new_targets, atol=1e-4)
    after = both.mean() + both.std() * next(values_of(later.params, rollout))
    np.testing.assert_allclose(after, values + 0.2 * (new_targets - values).mean(), atol=1e-4)


@pytest.mark.parametrize("kind", drive.quick_only([up.PPO, up.IMPALA], up.PPO))
def test_the_log_probs_advantages_and_targets_of_a_trajectory_are_kept(kind):
    settings = drive.small(kind)
    agent, state, rollout, *_ = prepared(settings)
    log_prob, advantage, target = np.float32(np.random.default_rng(0).normal(size=(3, 16, 4)))
    given = {"log_prob": -abs(log_prob), "advantage": advantage, "value_target": 9 + 3 * target}
    model, rows, _ = prepare(agent, state.model, rollout._replace(extras=given), settings)
    assert np.array_equal(rows.log_prob, given["log_prob"])
    assert np.array_equal(rows.advantage, advantage)
    raw = model.normalizer.unscale_value(settings, rows.value_target)
    np.testing.assert_allclose(raw, given["value_target"], atol=1e-5)


def test_value_targets_do_not_change_with_standardizing():
    on, off = (prepared(drive.small(normalize_advantages=x))[4] for x in (True, False))
    np.testing.assert_allclose(on.value_target, off.value_target, atol=1e-6)
    assert not np.allclose(on.advantage, off.advantage)


@pytest.mark.parametrize("kind", [up.PPO, up.TRPO])
def test_a_time_limit_bootstraps_with_the_hidden_state_from_before_the_reset(kind):
    """A successor's value must be the one it would have had if the episode had gone on."""
    settings = drive.small(kind, memory="gru", gae_lambda=0.0, gamma=1.0, scale_rewards=False)
    cut, whole = (prepared(settings, lambda n=n: probes.Counter(n))[4] for n in (3, 99))
    np.testing.assert_allclose(cut.value_target[2], 1 + whole.value[3], atol=1e-5)


def test_reading_a_rollout_in_parts_changes_nothing(monkeypatch):
    settings = drive.small(memory="gru", memory_steps=6)
    whole = prepared(settings)[3:]
    monkeypatch.setattr(net_module, "_NUMBERS_AT_ONCE", 20_000)
    drive.assert_trees_close(prepared(settings)[3:], whole, 1e-5)


@pytest.mark.integration
@pytest.mark.parametrize("memory", [None, "lstm"])
def test_every_update_starts_from_ratios_of_one(memory):
    """Large steps make the policy depend on the statistics, which are still moving."""
    agent = drive.small(epochs=1, minibatch_size=64, learning_rate=0.1, memory=memory)
    run = drive.train(agent, probes.Lottery, steps=640)
    assert run.history[-1]["policy/entropy"] < 0.5
    assert all(abs(row["policy/kl"]) < 1e-7 for row in run.history)


class Rescaled(probes.Lottery):
    def observe(self):
        return 4096 * super().observe() + 20_000

    def pay(self, action):
        return 1024 * super().pay(action) - 50_000


def test_learning_does_not_depend_on_the_units_or_their_zero():
    plain, large = (
        drive.train(drive.small(), env, steps=640) for env in (probes.Lottery, Rescaled)
    )
    for ours, theirs in zip(plain.history, large.history, strict=True):
        assert 1024 * ours["episode/return"] - 250_000 == pytest.approx(theirs["episode/return"])
        assert ours["loss/value"] == pytest.approx(theirs["loss/value"], rel=0.02)


def test_trpos_critic_cannot_move_its_policy():
    """With a huge critic step, the policy's true movement is still the KL that was reported."""
    settings = drive.small(up.TRPO, memory="gru", learning_rate=1.0)
    agent, state, rollout, model, _, batch = prepared(settings)
    learn = jax.jit(agent.learn)
    after, _, metrics = learn(state, None, rollout, drive.hyperparameters(settings), drive.key())
    policy = jax.jit(lambda x: agent.actor.net(after.model._replace(params=x), {}).policy(batch))
    old, new = policy(model.params), policy(after.model.params)
    reported = float(metrics["actor/kl"].value)
    assert metrics["actor/accepted"].value == 1
    assert 0.001 < float(old.kl(new).mean()) == pytest.approx(reported, rel=1e-3)
    assert reported <= 0.01


def test_trpos_steps_are_inside_the_bound_by_an_independent_measure():
    settings, source = (
        drive.small(up.TRPO, normalize_observations=False),
        resolve(probes.Lottery, None, None),
    )
    agent, state = drive.fresh(settings, source.spaces)
    learn = jax.jit(agent.learn)
    for rollout in drive.rollouts(agent, state, source, 8):
        before = state
        state, *_ = learn(state, None, rollout, drive.hyperparameters(settings), drive.key())
        old, new = (
            special.softmax(drive.mlp(jax.device_get(x.model.params["actor"]), rollout.obs), -1)
            for x in (before, state)
        )
        assert 0 < special.rel_entr(old, new).sum(-1).mean() <= 0.01 + 1e-6


def test_bsuites_network_is_the_layers_plus_the_relu_of_the_memory():
    settings = drive.small(up.A2C, share_layers=True, memory="lstm", memory_size=16)
    agent, _, rollout, model, _, batch = prepared(settings)
    net, params = agent.actor.net(model, {}), model.params
    value, (_, memory) = jax.jit(
        lambda x: (net.value(x), net.encode(x.inputs, x.memory, unroll=True))
    )(batch)
    assert params["encoder"]["memory"]["input"]["weight"].shape == (1, 64)  # The raw input.
    (layer,), head = params["encoder"]["trunk"], params["critic"]["output"]
    features = np.tanh(rollout.obs @ layer["weight"] + layer["bias"])
    features += np.maximum(memory[..., :16], 0)
    expected = np.asarray(features) @ head["weight"] + head["bias"]
    np.testing.assert_allclose(value, expected[..., 0], atol=1e-5)
    with pytest.raises(up.UpslopeError, match="memory_size=64 must equal"):
        up.A2C(share_layers=True, memory="lstm", hidden=(32,))


@pytest.mark.parametrize(("memory", "least", "most"), [("gru", 0.99, 1), (None, 0.45, 0.55)])
@pytest.mark.slow
def test_a_cue_is_recalled_only_with_memory(memory, least, most):
    env = probes.CueAndRecall(delay=5)
    agent = up.PPO(memory=memory, memory_size=16).without_unused()
    run = drive.train(agent, env, steps=15_000, seeds=3)
    for policy in run.policies:
        assert least <= up.evaluate(policy, env, episodes=2_000).mean <= most


def test_a_solved_task_neither_shrinks_the_critics_scale_nor_inflates_advantages():
    """A lottery, and then 399 rollouts whose every return is its mean."""
    settings = drive.small(gamma=0.0)
    agent, _, rollout, model, *_ = prepared(settings)
    first, hyperparameters = model.normalizer.returns, drive.hyperparameters(settings)
    solved = rollout._replace(reward=np.full_like(rollout.reward, first.mean))
    run = jax.jit(partial(drive.prepared, agent))
    for _ in range(399):
        model = run(model, solved, hyperparameters)[0]
    np.testing.assert_allclose(model.normalizer.returns.variance, first.variance / 400, 1e-3)

    critic = model.params["critic"]
    exact = {**critic, "output": jax.tree.map(lambda x: x / 1_000, critic["output"])}
    model = model._replace(params={**model.params, "critic": exact})
    rows = prepare(agent, model, solved, settings)[1]
    errors = rows.value_target - rows.value
    assert 1e-3 < errors.std() < 0.1
    np.testing.assert_allclose(rows.advantage, (errors - errors.mean()) / 0.25, atol=1e-4)


@pytest.mark.parametrize("kind", [up.PPO, up.A2C])
def test_the_critic_reads_a_tenth_of_the_rnns_output(kind):
    settings = drive.small(kind, memory="lstm", memory_size=3)
    agent, state = drive.fresh(settings, drive.spaces_of(probes.Constant))
    features = np.float32([[1, 2, -3, 4]])
    value = agent.actor.net(state.model, drive.hyperparameters(settings)).critic(features)
    expected = drive.mlp(state.model.params["critic"], features * [1, 0.1, 0.1, 0.1])
    np.testing.assert_allclose(value, expected[:, 0], rtol=1e-5)
