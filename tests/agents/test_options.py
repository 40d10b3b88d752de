"""The option agents against the exact linear system of a small decision process."""

import functools
import itertools

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.agents.options.returns import choose_option, state_value
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout
from upslope.envs.gridworld import GridWorld
from upslope.envs.spec import resolve
from upslope.inference.policy import parts_of
from upslope.options import LearnedOptions

slow = pytest.mark.slow
GAMMA, EPSILON = 0.8, 0.3
RAW = {"scale_rewards": False, "gamma": GAMMA, "epsilon": EPSILON, "hidden": (), "options": 2}
NOISE = np.random.default_rng(0)
CHANCES, PAY = NOISE.dirichlet(np.ones(3), (3, 2)), NOISE.normal(size=(3, 2))
LOGITS, STOP_LOGITS = NOISE.normal(size=(3, 2, 2)), NOISE.normal(size=(3, 2))
EIGEN = drive.small(
    up.EigenoptionCritic, options=4, feature_norm=False, scale_rewards=False, gamma=GAMMA
)


def solve(logits, stop_logits, choice, cost=0):
    """Q over (state, option), and the chance of each next pair."""
    policy, stop = jax.nn.softmax(logits), jax.nn.sigmoid(stop_logits)
    moves = jnp.einsum("soa,sat->sot", policy, CHANCES)
    onward = (1 - stop)[:, :, None] * np.eye(2)[None] + stop[:, :, None] * choice[:, None]
    step = jnp.einsum("sot,top->sotp", moves, onward).reshape(6, 6)
    pay = jnp.einsum("soa,sa->so", policy, PAY) - GAMMA * cost * jnp.einsum(
        "sot,to->so", moves, stop
    )
    return jnp.linalg.solve(np.eye(6) - GAMMA * step, pay.ravel()).reshape(3, 2), step


def consistent_choice(cost):
    """An epsilon-greedy choice of options that is greedy for its own values."""
    choice = np.full((3, 2), 0.5)
    for _ in range(5):
        values = solve(LOGITS, STOP_LOGITS, choice, cost)[0]
        choice = EPSILON / 2 + (1 - EPSILON) * np.eye(2)[values.argmax(axis=1)]
    return choice


def every_path(length, choice):
    """Each way for so many steps to go, as a column of a rollout, and its chance from its start."""
    sides = [range(3), *[range(2), range(2), range(2), range(3)] * length]
    start, *rest = np.array(list(itertools.product(*sides))).T
    option, began, action, reached = np.reshape(rest, (length, 4, -1)).swapaxes(0, 1)
    state = np.vstack([start, reached[:-1]])
    policy, stop = np.array(jax.nn.softmax(LOGITS)), np.array(jax.nn.sigmoid(STOP_LOGITS))
    chance = began[0] * (policy[state, option, action] * CHANCES[state, action, reached]).prod(0)
    for t in range(1, length):
        stops = stop[state[t], option[t - 1]]
        going_on = (1 - stops) * (option[t] == option[t - 1])
        chance *= np.where(began[t], stops * choice[state[t], option[t]], going_on)
    no, mask, blank = np.zeros_like(state, bool), np.ones((*state.shape, 2), bool), 0.0 * state
    extras = {"option": option, "age": 2 - began, "survival": blank}
    rows = state, mask, no, blank, action, extras, PAY[state, action]
    return Rollout(*rows, no, no, reached, mask, None), chance, start * 2 + option[0]


@pytest.mark.parametrize("cost", drive.quick_only([0, 0.3], 0))
def test_expected_updates_against_autodiff_through_the_linear_system(cost):
    choice = consistent_choice(cost)
    rollout, chance, pair = every_path(2, choice)
    extra = {"margin": 0, "deliberation_cost": cost}
    settings = up.OptionCritic(**RAW, **extra, entropy_weight=0)
    agent, state = drive.fresh(settings, Spaces.of(*map(gym.spaces.Discrete, (3, 2))), shaken=False)
    values, step = solve(LOGITS, STOP_LOGITS, choice, cost)
    params, hyperparameters = state.model.params, drive.hyperparameters(settings)
    for group, table in (("critic", values), ("actor", LOGITS), ("termination", STOP_LOGITS)):
        params[group]["output"]["weight"] = jnp.reshape(table, (3, -1))
    visits = np.linalg.inv(np.eye(6) - GAMMA * step)[0]  # Discounted, from the first pair.
    rollout = rollout._replace(carry=agent.actor.init_carry(len(pair)))

    @jax.jit
    def gradients(model, rollout):
        net, batch, _ = agent.prepare_rollout(model, rollout, hyperparameters, drive.key())
        weights = jnp.concatenate([visits[pair] * chance, 0 * chance])[None]

        def total(params, phase):
            losses = phase.evaluate(net.with_params(params), batch).losses
            return (weights * sum(losses.values())).sum()

        return {
            x.name: jax.grad(total)(net.params, x)[x.name]["output"]["weight"]
            for x in agent.phases(hyperparameters)
        }

    found = gradients(state.model, rollout)
    true = jax.grad(lambda *x: solve(*x, choice, cost)[0][0, 0], (0, 1))(LOGITS, STOP_LOGITS)
    assert min(abs(x).max() for x in true) > 0.005
    np.testing.assert_allclose(found["critic"], 0, atol=1e-5)
    np.testing.assert_allclose(-found["actor"], true[0].reshape(3, 4), atol=1e-5)
    np.testing.assert_allclose(-GAMMA * found["termination"], true[1], atol=1e-5)


class Small(up.JaxEnv):
    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def reset(self, key):
        return (0, 0), 0, {}

    def step(self, key, state, action):
        (place, time), pay, chances = state, jnp.array(PAY), jnp.array(CHANCES)
        reached = jax.random.choice(key, 3, p=chances[place, action])
        return (reached, time + 1), reached, pay[place, action], False, time == 6, {}


@slow
def test_a_whole_run_with_fixed_options_learns_the_exact_critic():
    frozen = {"actor_learning_rate": 0, "termination_learning_rate": 0}
    settings = up.OptionCritic(**RAW, **frozen, learning_rate=up.Linear(0.02, 0), num_envs=64)
    start = drive.train(settings, Small, steps=1).policy
    for group, table in (("actor", LOGITS), ("termination", STOP_LOGITS)):
        parts_of(start).snapshot.params[group]["output"]["weight"] = jnp.reshape(table, (3, -1))
    run = drive.train(settings, Small, steps=1e6, init=start)
    expected = solve(LOGITS, STOP_LOGITS, consistent_choice(0))[0]
    np.testing.assert_allclose(LearnedOptions(run.policy).values(np.arange(3)), expected, atol=0.03)


def test_ties_are_broken_at_random_and_v_is_the_mean_of_the_choice():
    values, legal = (jnp.tile(jnp.array(x), (20_000, 1)) for x in ([1.0, 1, 0, 5], [1, 1, 1, 0]))
    chosen = jax.jit(choose_option)(drive.key(), values, legal > 0, 0.3)
    assert np.bincount(chosen, minlength=4) / 20_000 == pytest.approx(
        [0.45, 0.45, 0.1, 0], abs=0.01
    )
    assert state_value(values[0], legal[0] > 0, 0.3) == pytest.approx(0.9)


class Bench:
    """An eigenoption-critic with shaken weights, on a task with masks and both endings."""

    def __init__(self, settings=EIGEN, change=lambda params: None):
        source, self.hyperparameters = (
            resolve(probes.fitted(probes.JaxTrack, "choices"), None, None),
            drive.hyperparameters(settings),
        )
        self.agent, self.state = drive.fresh(settings, source.spaces)
        self.params = self.state.model.params
        change(self.params)
        self.rollout = drive.rollouts(self.agent, self.state, source, 2)[1]
        prepare = jax.jit(functools.partial(drive.prepared, self.agent))
        model, self.windows, self.metrics = jax.device_get(
            prepare(self.state.model, self.rollout, self.hyperparameters)
        )
        self.net = self.agent.actor.net(model, self.hyperparameters)
        self.rows = drive.rows_of(self.windows, (16, 4))
        self.is_learned = self.rollout.extras["option"] < 4
        self.phases = self.agent.phases(self.hyperparameters)

    def reached(self, rows):
        """For each phase, the groups that get a gradient from these rows."""
        batch = self.windows.add(weight=rows.reshape(1, -1))

        def norms(phase):
            def total(params):
                losses = phase.evaluate(self.net.with_params(params), batch).losses
                return sum(batch.means(losses).values())

            return {name: optax.tree.norm(x) for name, x in jax.grad(total)(self.params).items()}

        found = jax.jit(lambda: {phase.name: norms(phase) for phase in self.phases})()
        return {phase: {name for name in x if x[name]} for phase, x in found.items()}


@pytest.fixture(scope="module")
def bench():
    return Bench(EIGEN.changed(epsilon=0.6, deliberation_cost=0.2, gae_lambda=0.9))


@pytest.mark.integration
def test_only_prediction_trains_the_features_and_primitive_steps_feed_only_the_critic(bench):
    assert 0.2 < bench.is_learned.mean() < 0.8
    always = {
        "critic": {"critic"},
        "successor": {"successor"},
        "prediction": {"features", "decoder"},
    }
    options = {"actor": {"actor", "eigen_critic"}, "termination": {"termination"}}
    assert bench.reached(bench.is_learned) == always | options
    assert bench.reached(~bench.is_learned) == always | {"actor": set(), "termination": set()}
    ended = bench.rollout.terminated | bench.rollout.truncated
    errors = jax.jit(lambda x: bench.phases[2].evaluate(bench.net, x).metrics)(bench.windows)
    assert np.array_equal(
        errors["termination/error"].reshape(16, 4) != 0, bench.is_learned & ~ended
    )


def test_policy_and_value_are_those_of_the_option_that_ran(bench):
    def apart_and_together(batch):
        return (bench.net.policy(batch), bench.net.value(batch)), bench.net.policy_and_value(batch)

    drive.assert_trees_close(*jax.jit(apart_and_together)(bench.windows), 1e-6)


def test_no_gradient_goes_from_the_successors_to_the_features(bench):
    def total(params, encoded):
        net = bench.net.with_params(params)
        return net.agent.successors(net, net["features"](encoded)).sum()

    grads, by_input = jax.jit(jax.grad(total, (0, 1)))(bench.params, jnp.ones((1, 9)))
    assert [name for name, x in grads.items() if any(map(np.any, jax.tree.leaves(x)))] == [
        "successor"
    ]
    assert not by_input.any()


def test_every_target_against_a_loop(bench):
    rollout, params, net = bench.rollout, bench.params, bench.net
    assert rollout.terminated.any()
    assert rollout.truncated.any()
    assert not rollout.next_mask.all()
    inputs = jax.jit(lambda x: [net.features(x), net.features(x.next)])(bench.rows)
    (layer,) = params["features"]
    phi = np.array(inputs) @ layer["weight"] + layer["bias"]

    def head(name):
        x = phi.clip(min=0) - phi.clip(min=0).mean(axis=-1, keepdims=True)
        for layer in params[name]["hidden"]:
            x = (x @ layer["weight"] + layer["bias"]).clip(min=0)
        return x @ params[name]["output"]["weight"] + params[name]["output"]["bias"]

    task, stops, psi = head("critic"), 1 / (1 + np.exp(-head("termination")[1])), head("successor")
    mixed = np.concatenate([head("eigen_critic"), task[..., 4:]], axis=-1)
    legal = np.asarray(net.agent.legal_options(net, rollout.next_mask))
    for b in range(4):
        surprises, total = [0, 0], None
        for t in reversed(range(16)):
            option, change = rollout.extras["option"][t, b], phi[1, t, b] - phi[0, t, b]
            goes_on = t < 15 and not rollout.first[t + 1, b]
            switches = t < 15 and rollout.extras["age"][t + 1, b] == 1
            discount, pay = GAMMA * ~rollout.terminated[t, b], rollout.reward[t, b]
            e = params["directions"][min(option, 3)]
            cosine = change @ e / np.linalg.norm(change) / np.linalg.norm(e)
            stop = stops[t, b, option] if option < 4 else 1
            cases = [(task, pay, 0.2, bench.rows.value_target)]
            cases += [(mixed, 0.75 * cosine + 0.25 * pay, 0.05, bench.rows.eigen_target)] * int(
                option < 4
            )
            for i, (table, reward, cost, found) in enumerate(cases):
                later = table[1, t, b]
                v = 0.4 * later[legal[t, b]].max() + 0.6 * later[legal[t, b]].mean()
                trace = 0.9 * (goes_on and not switches)
                u = (1 - stop) * later[option] + stop * (v - cost)
                target = reward + discount * (u + trace * surprises[i])
                assert found[t, b] == pytest.approx(target, abs=1e-4)
                surprises[i] = target - table[0, t, b, option]
                if not i:
                    assert bench.rows.option_advantage[t, b] == pytest.approx(
                        later[option] - v + cost, abs=1e-4
                    )
            if option < 4:
                assert bench.rows.advantage[t, b] == pytest.approx(surprises[1], abs=1e-4)
            rest = total if goes_on else psi[0 if rollout.terminated[t, b] else 1, t, b]
            total = phi[0, t, b] + GAMMA * rest
            np.testing.assert_allclose(bench.rows.successor_target[t, b], total, atol=1e-4)


@slow
def test_with_no_intrinsic_share_and_equal_heads_the_two_returns_are_equal():
    def equal_heads(params):
        output = jax.tree.map(lambda x: x[..., :4], params["critic"]["output"])
        params["eigen_critic"] = {**params["critic"], "output": output}

    changes = {"intrinsic_share": 0, "deliberation_cost": 0.1, "epsilon": 0.8}
    bench = Bench(EIGEN.changed(**changes), equal_heads)
    own = bench.is_learned
    np.testing.assert_allclose(
        bench.rows.eigen_target[own], bench.rows.value_target[own], atol=1e-5
    )


def test_primitives_act_as_named_and_the_metrics_count_what_ran(bench):
    rollout = bench.rollout
    option, age = rollout.extras["option"], rollout.extras["age"]
    taken = EIGEN.primitive_actions(bench.agent.spaces).flat(rollout.action)
    assert np.array_equal(taken[option >= 4], option[option >= 4] - 4)
    assert (age[(option >= 4) | rollout.first] == 1).all()
    assert (option[1:] == option[:-1])[age[1:] > 1].all()
    before = rollout.carry.state["option"]
    options, ages = np.vstack([before["option"], option]), np.vstack([before["age"], age])
    metrics = bench.metrics
    for name, wanted in {"options": range(4), "option_1": [1]}.items():
        lengths = ages[:-1][(ages[1:] == 1) & np.isin(options[:-1], wanted)]
        assert metrics[f"{name}/usage"] == pytest.approx(np.isin(option, wanted).mean())
        assert metrics[f"{name}/length"] == pytest.approx((lengths.mean(), len(lengths)))


@slow
@pytest.mark.parametrize(("explore", "length"), [(True, 5), (False, 4)])
def test_an_option_lasts_as_its_chance_of_stopping_says(explore, length):
    """Without exploring, 0.8 ** 4 is the first chance of lasting that is below a half."""
    settings = up.OptionCritic(**RAW, num_envs=500)
    agent, state = drive.fresh(settings, drive.spaces_of(Small), shaken=False)
    state.model.params["termination"]["output"]["bias"] = jnp.log(jnp.full(2, 0.25))
    timestep, snapshot = (
        drive.timestep_of(agent.spaces, np.zeros(500, np.int32)),
        agent.snapshot(state),
    )

    def step(carry, t):
        now = timestep._replace(first=timestep.first & (t == 0))
        return agent.actor.act(snapshot, carry, now, jax.random.key(t), explore=explore)[1:]

    running = jax.lax.scan(step, agent.actor.init_carry(500), jnp.arange(400))[1]
    assert 1 / (running["age"] == 1).mean() == pytest.approx(length, rel=0.02)


@slow
@pytest.mark.parametrize("over", ["recent", "all"])
def test_directions_are_those_of_the_stored_states_successors_and_keep_their_slots(over):
    env = GridWorld("S..\n...", goals=(), time_limit=10**6)
    still = dict.fromkeys(("feature_learning_rate", "successor_learning_rate"), 0)
    settings = EIGEN.changed(**still, directions_over=over, direction_states=96, epsilon=1)
    settings, source = settings.changed(direction_period_steps=128), resolve(env, None, None)
    agent, state = drive.fresh(settings, source.spaces)
    replay, rollouts, found = agent.init_replay(), drive.rollouts(agent, state, source, 3), []
    for rollout in rollouts:
        state, replay, _ = jax.jit(agent.learn)(
            state, replay, rollout, drive.hyperparameters(settings), drive.key()
        )
        found.append(state.model.params["directions"])
    assert np.array_equal(found[0], found[1])
    obs = (
        np.concatenate([x.obs for x in rollouts])[-24:].reshape(96, 6)
        if over == "recent"
        else np.eye(6)
    )
    net = agent.actor.net(state.model, {})
    rows = net.agent.successors(net, net["features"](np.float32(obs)))
    np.testing.assert_allclose(found[2], up.options.directions(rows, 4, found[1]), atol=1e-3)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: up.EigenoptionCritic(options=3), "must be even"),
        (lambda: up.EigenoptionCritic(feature_size=4), "feature_size above 4"),
        (lambda: drive.train("eigenoption-critic", "Pendulum-v1"), "Box. Set primitives=False"),
        (lambda: up.OptionCritic(gradient_workers=2).resolved(1), "cannot share num_envs=1"),
        (lambda: LearnedOptions(up.load(drive.FIXTURES / "format-1")), "ppo's, and has no options"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(up.UpslopeError, match=words):
        call()


@slow
def test_a_loss_behind_the_stop_gradient_is_called_idle():
    own = up.Loss("small", lambda net, _: net.value() ** 2, phase="prediction")
    with pytest.warns(up.UpslopeWarning, match="trains nothing"):
        drive.train(EIGEN, Small, addons=[own])


@slow
def test_a_trajectory_is_refused_and_the_learner_goes_on():
    env, settings = probes.Lottery(), EIGEN.changed(num_envs=1, rollout_steps=1)
    learner = up.Learner(settings, env.observation_space, env.action_space, steps=9)
    row = {"obs": [[0.0]], "next_obs": [[0.0]], "action": [0], "reward": [1.0]}
    with pytest.raises(up.UpslopeError, match="through act and observe"):
        learner.update(up.Trajectory(**row, terminated=[False], truncated=[False]))
    learner.act([0.0])
    learner.observe([1.0], 1, False, False)
    assert learner.update().losses.keys() >= {"q", "termination", "successor", "prediction"}
