"""CrossQ, TQC, SimbaV2 and SAC on mixed actions, against NumPy and on tasks with known answers."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy import special, stats

import upslope as up
from tests.contracts.test_agents import value_at
from tests.support import drive, numpy_nets, probes
from tests.support.replayed import (
    BOX,
    IMPORTANCE,
    MIXED,
    B,
    T,
    close,
    moved,
    replayed,
    seen,
    taken,
    updates,
)
from upslope.agent import Batch, WeightedActions
from upslope.envs.spec import resolve
from upslope.inference.policy import parts_of

CRITICS = "critic_1", "critic_2"
RELU = {"activation": "relu"}


def keys():
    """Those of the next action and of the actor's sample."""
    return jax.random.split(drive.key())


def drawn(outputs, key, log_std=lambda x: x.clip(-20, 2)):
    """A squashed sample of two entries, and its log-density."""
    mean, std = np.float64(outputs[:, :2]), np.exp(log_std(np.float64(outputs[:, 2:4])))
    noise = np.asarray(jax.random.normal(key, mean.shape))
    sample = mean + std * noise
    log_prob = stats.norm.logpdf(noise) - np.log(std) + 2 * np.log(np.cosh(sample))
    return np.tanh(sample), log_prob.sum(-1)


def both(network, params, obs, action):
    return np.array([network(params[name], np.c_[obs, action]) for name in CRITICS])


def test_tqc():
    ours = seen(up.TQC, BOX, quantiles=5, dropped_quantiles=1)
    params, rows, alpha = ours.params, ours.rows, np.exp(ours.params["temperature"])
    action, log_prob = drawn(drive.mlp(params["actor"], rows.next_obs), keys()[0])
    pooled = np.hstack(both(drive.mlp, params["target"], rows.next_obs, action))
    targets = np.array([ours.bootstrapped(z - alpha * log_prob) for z in np.sort(pooled).T[:8]])
    for number, quantiles in enumerate(both(drive.mlp, params, rows.obs, rows.action), 1):
        pairs = [
            abs((i + 0.5) / 5 - (y < theta)) * special.huber(1, y - theta)
            for i, theta in enumerate(quantiles.T)
            for y in targets
        ]
        close(ours.losses[f"q{number}"], IMPORTANCE * np.mean(pairs, 0))
    action, log_prob = drawn(drive.mlp(params["actor"], rows.obs), keys()[1])
    value = both(drive.mlp, params, rows.obs, action).mean((0, 2))
    close(ours.losses["policy"], alpha * log_prob - value)


def test_simba_v2():
    def edit(params, _):
        for name in CRITICS:
            head = params["target"][name]["output"][0]
            head["bias"][:], head["weight"][:] = 0, 5 * head["weight"]

    ours = seen(up.SimbaV2, BOX, edit, **RELU, atoms=5, max_value=4.0)
    params, rows, alpha = ours.params, ours.rows, np.exp(ours.params["temperature"])
    support, network = np.linspace(-4, 4, 5), numpy_nets.spherical

    def sample(obs, key):
        return drawn(network(params["actor"], obs), key, lambda x: -10 + 6 * (1 + np.tanh(x)))

    action, log_prob = sample(rows.next_obs, keys()[0])
    masses = special.softmax(both(network, params["target"], rows.next_obs, action), -1)
    lower = (masses @ support).argmin(0)
    assert 0 < lower.mean() < 1
    target = np.zeros((T * B, 5))
    for z, mass in zip(support, masses[lower, np.arange(T * B)].T, strict=True):
        y = ours.bootstrapped(z - alpha * log_prob).clip(-4, 4)
        target += mass[:, None] * np.maximum(0, 1 - abs(y[:, None] - support) / 2)
    for number, logits in enumerate(both(network, params, rows.obs, rows.action), 1):
        cross_entropy = -(target * special.log_softmax(logits, -1)).sum(-1)
        close(ours.losses[f"q{number}"], IMPORTANCE * cross_entropy)
    action, log_prob = sample(rows.obs, keys()[1])
    value = (special.softmax(both(network, params, rows.obs, action), -1) @ support).min(0)
    close(ours.losses["policy"], alpha * log_prob - value)
    close(ours.losses["temperature"], params["temperature"] * (1 - log_prob))


def test_crossq():
    def edit(params, _):
        for layer in (x for name in ("actor", *CRITICS) for x in params[name]["hidden"]):
            layer["statistics"].variance[:] = 0.5 + abs(layer["statistics"].variance)

    def running(params, x):
        return numpy_nets.batch_normalized(params, x, training=False)[0]

    ours = seen(up.CrossQ, BOX, edit, **RELU)
    params, rows, alpha = ours.params, ours.rows, np.exp(ours.params["temperature"])
    assert "target" not in params
    action, log_prob = drawn(running(params["actor"], rows.next_obs), keys()[0])
    joint = np.r_[np.c_[rows.obs, rows.action], np.c_[rows.next_obs, action]]
    passes = {x: numpy_nets.batch_normalized(params[x], joint, training=True) for x in CRITICS}
    now, later = np.split(np.array([x[0][:, 0] for x in passes.values()]), 2, axis=1)
    target = ours.bootstrapped(later.min(0) - alpha * log_prob)
    close(ours.target, target)
    close([ours.losses["q1"], ours.losses["q2"]], IMPORTANCE * (now - target) ** 2 / 2, rtol=1e-3)
    passes["actor"] = numpy_nets.batch_normalized(params["actor"], rows.obs, training=True)
    action, log_prob = drawn(passes["actor"][0], keys()[1])
    value = both(running, params, rows.obs, action).min(0)[:, 0]
    close(ours.losses["policy"], alpha * log_prob - value, rtol=1e-3)
    close(ours.losses["temperature"], params["temperature"] * (2 - log_prob), rtol=1e-3)
    for name, (_, statistics) in passes.items():
        for layer, expected in zip(ours.state[name]["hidden"], statistics, strict=True):
            close(np.array(layer["statistics"][:2]), expected)


def test_the_actor_and_its_statistics_step_once_in_a_period_of_three():
    states = updates(up.CrossQ, BOX, 3)
    due = [moved(a.rules, b.rules) for a, b in pairwise(states)]
    assert due == [{"critic"}, {"critic"}, {"critic", "actor", "temperature"}]
    assert states[3].rules["actor"][0].count == 1
    before, after = (
        {
            name: x.model.params[name]["hidden"][0]["statistics"].updates
            for name in ("actor", *CRITICS)
        }
        for x in (states[0], states[3])
    )
    assert [round(after[name] - before[name]) for name in before] == [1, 3, 3]


@pytest.mark.parametrize("backup", [None, True])
def test_sac_on_mixed_actions(backup):
    ours = seen(up.SAC, MIXED, entropy_share=0.7, backup_choice_entropy=backup)
    params, rows, (box_alpha, choice_alpha) = (
        ours.params,
        ours.rows,
        np.exp(ours.params["temperature"]),
    )

    def soft(critics, obs, mask, key):
        outputs = drive.mlp(params["actor"], obs)
        action, log_prob = drawn(outputs, key)
        chances = special.softmax(np.where(mask, outputs[:, 4:], -1e9), -1)
        value = (chances * both(drive.mlp, critics, obs, action).min(0)).sum(-1)
        return value - box_alpha * log_prob, -log_prob, stats.entropy(chances, axis=-1)

    value, _, entropy = soft(params["target"], rows.next_obs, rows.next_mask, keys()[0])
    close(ours.target, ours.bootstrapped(value + bool(backup) * choice_alpha * entropy))
    q = taken(both(drive.mlp, params, rows.obs, rows.action["box"])[1], rows.action["choice"])
    close(ours.losses["q2"], IMPORTANCE * (q - ours.target) ** 2 / 2)
    value, box_entropy, entropy = soft(params, rows.obs, rows.mask, keys()[1])
    close(ours.losses["policy"], -value - choice_alpha * entropy)
    gaps = [box_entropy + 2, entropy - 0.7 * np.log(rows.mask.sum(-1))]
    close(ours.losses["temperature"], params["temperature"] @ gaps)


def test_the_best_softmax_over_masked_choices():
    agent = up.SAC()
    values, legal = jnp.array([1.0, 0, 5]), jnp.array([True, True, False])

    class Critic:
        def values(self, features, actions):
            return values

    def actions(logits):
        log_probs = jax.nn.log_softmax(jnp.where(legal, logits, -1e9))
        return WeightedActions(jnp.zeros(1), jnp.zeros(1), log_probs)

    best = actions(values / 0.5)
    slope = jax.grad(lambda x: agent.soft_value([Critic()], 0.5, None, actions(x)))
    close(slope(values / 0.5), 0)
    assert abs(slope(values)).max() > 0.05
    close(best.weights, [0.8808, 0.1192, 0], atol=1e-4)
    close(best.entropies[1], 0.3653, atol=1e-4)
    net = type("Net", (), {"temperature": jnp.log(jnp.full(2, 0.5))})
    batch = Batch(None, {"n_step_return": jnp.float32(0), "discount": jnp.float32(1)}, None)
    for backup, expected in ((None, 0.8808), (True, 1.0635)):
        changed = agent.changed(backup_choice_entropy=backup)
        close(changed.bellman_target(net, batch, values[None, :, None], best), expected, atol=1e-4)


class Aim(up.JaxEnv):
    """One step. Choice k pays k / 2, less the squared distance of entry k from its own aim."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, choices=2):
        box = spaces.Box(-1, 1, (2,))
        self.action_space = spaces.Dict(c=box, k=spaces.Discrete(choices)) if choices else box

    def reset(self, key):
        return 0, jnp.zeros(1), {}

    def step(self, key, state, action):
        c, k = (action["c"], action["k"]) if isinstance(action, dict) else (action, 0)
        return state, jnp.zeros(1), k / 2 - (c[k] - (k - 0.5)) ** 2, True, False, {}


def test_with_one_choice_mixed_sac_is_box_sac():
    settings = drive.small(up.SAC, warmup_steps=0)
    box, mixed = (drive.fresh(settings, drive.spaces_of(Aim(n))) for n in (0, 1))
    params = jax.tree.map(np.array, box[1].model.params)
    params["temperature"] = np.float32([params["temperature"], 3])
    params["actor"]["output"] = jax.tree.map(
        lambda x: np.concatenate([x, x[..., :1]], -1), params["actor"]["output"]
    )
    (rollout,) = drive.rollouts(*box, resolve(Aim(0), None, None), 1)
    rollout = rollout._replace(terminated=~rollout.terminated, truncated=rollout.terminated)
    legal = np.ones((T, B, 1), bool)
    action = {"c": rollout.action, "k": np.zeros((T, B), np.int32)}
    with_choice = rollout._replace(action=action, mask=legal, next_mask=legal)

    def losses(agent, model, rollout):
        hyperparameters = drive.hyperparameters(settings)
        net = agent.actor.net(model, hyperparameters)
        _, batch = replayed(agent, net, rollout)
        return [phase.evaluate(net, batch).losses for phase in agent.phases(hyperparameters)]

    one = jax.jit(losses, static_argnums=0)(box[0], box[1].model, rollout)
    model = box[1].model._replace(params=params)
    drive.assert_trees_close(
        one, jax.jit(losses, static_argnums=0)(mixed[0], model, with_choice), 1e-5
    )


@pytest.mark.integration
@pytest.mark.parametrize("kind", drive.quick_only([up.SAC, up.TQC, up.CrossQ, up.SimbaV2], up.SAC))
def test_mixed_actions_are_learned(kind):
    settings = drive.small(kind, hidden=(32,), learning_rate=up.Linear(1e-2, 1e-3), batch_size=64)
    run = drive.train(settings.changed(updates_per_step=1), Aim(), steps=4_000, seeds=3)
    for policy in run.policies:
        action = policy.act([0.0])
        assert action["k"] == 1
        assert action["c"][1] == pytest.approx(0.5, abs=0.1)


@pytest.mark.integration
def test_projection_counts_only_the_weights_that_pruning_keeps():
    settings = drive.small(up.SAC, layer_norm=True, project_weights=True, hidden=(16, 16))
    run = drive.train(settings, "Pendulum-v1", addons=[up.Prune(sparsity=0.6)], steps=1_024)
    weight = parts_of(run.policy).snapshot.params["actor"]["hidden"][1]["weight"]
    assert (weight == 0).mean() > 0.5
    close(np.linalg.norm(weight, axis=0)[weight.any(axis=0)], 1)


@pytest.mark.integration
def test_return_scaling_follows_each_environment_through_time_limits():
    env = probes.fitted(probes.JaxConstant, "boxes")
    learned = drive.learned(drive.small(up.SimbaV2, gamma=0.9), env(), 256)
    close(learned.state.returns, 10 * (1 - 0.9**64))
    sums = 10 * (1 - 0.9 ** np.arange(1, 65))
    close(learned.state.model.normalizer.reward_size, max(sums.std(), sums.max() / 5))


@pytest.mark.integration
def test_a_categorical_critic_reaches_the_value_beyond_a_time_limit():
    env = probes.fitted(probes.JaxConstant, "boxes")
    settings = drive.small(up.SimbaV2, gamma=0.9, learning_rate=0.03, temperature_learning_rate=0)
    learned = drive.learned(settings.changed(initial_temperature=1e-6), env(), 4_000)
    assert value_at(learned, 0) == pytest.approx(10, rel=0.03)


class Glitch(probes.fitted(probes.JaxConstant, "boxes")):
    """One huge reward, just before the first true one."""

    def pay(self, time, action):
        return jnp.where(time == 16, 1e6, time % 17 == 0)


@pytest.mark.integration
def test_an_outlier_that_comes_first_counts_in_the_return_scale_as_if_clipped():
    learned = drive.learned(drive.small(up.SimbaV2, gamma=0.9), Glitch(10_000), 256)
    assert learned.state.model.normalizer.returns.largest == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda: up.SAC(critic_type="categorical"), "Give max_value, or"),
        (lambda: up.SimbaV2(scale_rewards=False), "must know the range of its values"),
        (lambda: up.SimbaV2(huber_delta=1), "no Huber loss"),
        (lambda: up.SAC(body="residual", hidden=(8, 4)), "one width"),
        (lambda: up.SAC(quantiles=5), "no effect without critic_type='quantile'"),
        (lambda: up.CrossQ(tau=0.1), "Unknown CrossQ setting 'tau'"),
        (lambda: up.CrossQ(remat="segments"), "cannot be rematerialized"),
        (lambda: up.DiCE(up.TQC()), "not TQC"),
        (lambda: up.DiCE(up.SAC(critic_type="quantile")), "needs scalar critics"),
    ],
)
def test_what_cannot_work_is_refused(agent, message):
    with pytest.raises(up.UpslopeError, match=message):
        drive.train(agent(), "Pendulum-v1")
