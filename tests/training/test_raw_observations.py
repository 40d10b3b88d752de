"""Constants, outliers and offsets, from the environment to the network and the saved policy."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import upslope as up
from tests.support import drive, probes
from upslope.backend.jit import jit, jit_lightly, jit_loops
from upslope.envs.probing import probe
from upslope.envs.spec import resolve
from upslope.inference.policy import parts_of
from upslope.nets.preprocessing import Inputs
from upslope.tools.export.onnx import import_onnx

ROWS = 2048


class Table(probes.Constant):
    """Shows the rows of a table in turn, from the first at any seeded reset."""

    def __init__(self, table):
        super().__init__(limit=-1)
        self.table = table
        self.observation_space = spaces.Box(-np.inf, np.inf, table.shape[1:], np.float64)

    def observe(self):
        return self.table[self.time % ROWS]


@functools.cache
def normalised(space, rows):
    inputs = Inputs(space, True, "auto")

    def run(stored):
        def add(statistics, turn):
            return inputs.observe(statistics, *turn), None

        turns = stored.reshape(-1, rows, stored.shape[1]), np.arange(0, ROWS, rows, np.float32)
        return inputs(jax.lax.scan(add, inputs.init(), turns)[0], stored)[0]

    return jax.jit(run)


def network_inputs(table, rows):
    """By the way that a run takes: the probe, the batch, and statistics a rollout at a time."""
    source = probe(resolve(lambda: Table(table), None, None)).env_spec
    with contextlib.closing(source.open(1)) as batch:
        stored = [batch.reset(0).obs[0]]
        stored += [batch.step(np.zeros(1, int)).timestep.obs[0] for _ in range(ROWS - 1)]
    plain = source.spaces.observation.changed(lambda _: {"offset": None})
    return np.asarray(normalised(plain, rows)(np.array(stored)))


@pytest.mark.integration
@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32 - 1),
    rows=st.sampled_from([4, 1024]),
    constant=st.none() | st.floats(-1e12, 1e12),
    wild=st.none() | st.tuples(st.sampled_from([0, 1, 100, 2000]), st.sampled_from([-9999, 1e30])),
    offset=st.sampled_from([0, 1e4, -3e7, 1.7e9]),
)
def test_a_constant_an_outlier_or_an_offset_leaves_the_other_inputs_as_they_were(
    seed, rows, constant, wild, offset
):
    random = np.random.default_rng(seed)
    clean = np.stack([random.normal(size=ROWS), random.gamma(3, 5, ROWS)], axis=1)
    changed, is_other = clean + offset, np.ones(ROWS, bool)
    if wild:
        changed[wild[0], 0], is_other[wild[0]] = offset + wild[1], False
    if constant is not None:
        changed = np.hstack([changed, np.full((ROWS, 1), constant)])
    found = network_inputs(changed, rows)
    oracle = (clean - clean.mean(0)) / clean.std(0)
    np.testing.assert_allclose(found[is_other, :2], oracle[is_other], atol=0.05, rtol=0.02)
    assert not found[:, 2:].any()


class Still(probes.Lottery):
    observation_space = spaces.Dict(
        x=probes.UNIT,
        meter=probes.UNIT,
        bit=spaces.MultiBinary(1),
        mode=spaces.Discrete(3, start=1),
    )
    action_space = spaces.Box(-1, 1, (1,))

    def observe(self):
        return {"x": super().observe(), "meter": [20.0], "bit": [0], "mode": 2}

    def pay(self, action):
        return float(action[0] * self.last)


@pytest.mark.parametrize("kind", drive.quick_only([up.PPO, up.SAC, up.TD3], up.PPO))
def test_what_never_varied_has_no_effect_on_the_action(kind):
    act = drive.train(drive.small(kind), Still).policy.act
    usual = {"x": [0.5], "meter": [20.0], "bit": [0], "mode": 2}
    for change in ({"meter": [20.001]}, {"meter": [-9999]}, {"bit": [1]}, {"mode": 3}):
        assert act(usual | change) == act(usual)
    assert act(usual | {"x": [-0.5]}) != act(usual)


class Clock(probes.Lottery):
    """The sign is that of a Unix time's distance from a level, which float32 cannot tell."""

    def __init__(self, declared="float64", level=1.7e9):
        super().__init__()
        self.level, self.kind = level, int if declared == "int64" else float
        self.observation_space = spaces.Box(0, 2**62, (1,), np.dtype(declared).type)

    def observe(self):
        return np.array([self.kind(self.level) + self.kind(30 * np.sign(super().observe()[0]))])


CLOCKS = {
    "ppo": (up.PPO, {}, {}),
    "dqn on whole milliseconds": (up.DQN, {"declared": "int64", "level": 1.7e12}, {}),
    "declared float32, in workers": (up.PPO, {"declared": "float32"}, {"env_workers": 2}),
}


@pytest.mark.parametrize("name", drive.quick_only(CLOCKS, "ppo", "dqn on whole milliseconds"))
def test_an_offset_is_taken_out_in_training_resuming_the_policy_and_the_export(name, tmp_path):
    kind, kwargs, options = CLOCKS[name]
    agent = drive.small(kind, learning_rate=0.01)
    drive.train(agent, Clock, steps=1024, env_kwargs=kwargs, out=tmp_path, **options)
    drive.resume(tmp_path, env=Clock, steps=2048)
    policy, env = up.load(tmp_path), Clock(**kwargs)
    assert up.evaluate(policy, Clock, episodes=10).mean == 5
    obs = np.array([[env.kind(env.level) - 30], [env.kind(env.level) + 30]])
    assert policy.step(policy.init_carry(2), obs, [True, True])[0].tolist() == [0, 1]
    with pytest.raises(up.UpslopeError, match="erases its changes"):
        jax.jit(policy.step)(policy.init_carry(2), obs, np.ones(2, bool))
    path = up.export(policy, tmp_path / "p.onnx").path
    session = import_onnx("onnxruntime").InferenceSession(path)
    assert session.run(None, {"obs": obs})[0].tolist() == [0, 1]


@pytest.mark.integration
def test_a_learner_takes_the_offset_out_and_its_losses_see_raw_observations(tmp_path):
    env = Clock()
    level = up.Loss("level", lambda net, batch: batch.obs[..., 0] / 1e9 + 0 * net.value(batch.obs))
    agent = drive.small(num_envs=1, learning_rate=0.01)
    learner = up.Learner(agent, env.observation_space, env.action_space, steps=640, addons=[level])
    obs, _ = env.reset(seed=0)
    for _ in range(640):
        obs, *result, _ = env.step(learner.act(obs))
        learner.observe(obs, *result)
        obs, update = env.reset()[0] if result[2] else obs, learner.update()
    assert update.losses["level"] == pytest.approx(1.7)
    learner.save(tmp_path / "l")
    policy = up.Learner.load(tmp_path / "l", addons=[level]).policy
    assert [policy.act([1.7e9 + x]) for x in (-30, 30)] == [0, 1]


def test_a_jax_environments_whole_numbers_keep_their_digits():
    class Stamp(probes.JaxConstant):
        observation_space = spaces.Box(0, 2**31 - 1, (1,), np.int32)

        def observe(self, time):
            return jnp.array([1_700_000_000 + time])

    (normalizer,) = parts_of(drive.train(drive.small(), Stamp).policy).normalizers.values()
    assert normalizer.scale[0] == pytest.approx(np.arange(5).std(), rel=0.05)


@pytest.mark.parametrize("at", [0, 300], ids=["first", "later"])
@pytest.mark.parametrize("kind", drive.quick_only([up.PPO, up.DQN, up.A2C, up.SAC], up.PPO, up.DQN))
def test_learning_recovers_from_one_wild_reward(kind, at):
    class Glitch(probes.Lottery):
        def pay(self, action):
            turn = next(turns) if self.np_random_seed > 1 else -1  # Not while it is probed.
            return -1e6 if turn == at else super().pay(action) * (turn > 100)

    turns = itertools.count()
    run = drive.train(drive.small(kind, learning_rate=0.01), Glitch, steps=4096)
    assert up.evaluate(run.policy, probes.Lottery, episodes=20).mean > 4.3


class Gamble(probes.JaxConstant):
    """Action 1 pays 1, but once in 100 times costs 1,000. Action 0 pays nothing."""

    def step(self, key, state, action):
        reward = action * jnp.where(jax.random.uniform(key) < 0.01, -1_000, 1)
        return state, self.observe(0), reward, True, False, {}


@pytest.mark.integration
def test_a_large_penalty_that_recurs_counts_in_full():
    agent = drive.small(up.DQN, replay_capacity=20_000, epsilon=1.0, batch_size=64)
    trained = parts_of(drive.train(agent, Gamble, steps=20_000).policy)
    net = trained.agent.actor.acting_net(trained.snapshot)
    values = net.q.table(jnp.zeros((1, 1)))[0, :, 0] * net.normalizer.reward_size
    assert values.tolist() == pytest.approx([0, 0.99 - 10], abs=3)


def test_a_long_compiled_return_is_summed_to_a_millionth():
    class Loan(probes.JaxConstant):
        def pay(self, time, action):
            return jnp.where(time == 1, -1e5, 0.003)

    agent = up.A2C(num_envs=1, rollout_steps=2000, hidden=(2,))
    row = drive.train(agent, Loan(20_000), steps=20_000).history[-1]
    assert row["episode/return"] == pytest.approx(-1e5 + 19_999 * 0.003, rel=1e-6)


@pytest.mark.exact
@pytest.mark.parametrize("compiled", [jit, jit_loops, jit_lightly])
def test_a_product_that_feeds_a_sum_is_compiled_rightly(compiled):
    """Plain `jax.jit` gets thousands of these rows wrong on jaxlib 0.10.2."""
    random = np.random.default_rng(0)
    rows, matrix = (
        random.normal(size=(40_000, 3)).astype("f4"),
        np.float32(random.normal(size=(3, 3))),
    )
    found = compiled(jax.vmap(lambda row: jnp.sum((matrix.T @ row) ** 2)))(rows)
    np.testing.assert_allclose(found, ((rows @ matrix) ** 2).sum(-1), rtol=1e-4, atol=1e-4)


def test_a_row_of_numbers_with_dtype_object_is_numbers():
    class Row(probes.Lottery):
        def observe(self):
            return super().observe().astype(object)

    runs = [drive.train(drive.small(), env) for env in (Row, probes.Lottery)]
    assert drive.same_weights(*(run.policy for run in runs))
    with pytest.raises(up.UpslopeError, match="must be numeric"):
        runs[0].policy.act(np.array(["1"], object))


@pytest.mark.parametrize("code", [1e9, -999_999_999, 2**32 - 1, 3e38])
def test_a_sentinel_at_the_start_is_not_taken_for_an_offset(code):
    table = np.random.default_rng(0).normal(size=(ROWS, 1))
    clean = network_inputs(table, 64)
    table[:20] = code
    np.testing.assert_allclose(network_inputs(table, 64)[20:], clean[20:], atol=0.05)


def test_a_crash_before_training_is_reported_and_costs_no_offset():
    crashes = [ConnectionError("cold start")]

    class Cold(Table):
        def pay(self, action):
            if crashes:
                raise crashes.pop()
            return 0.0

    table = 1.75e9 + np.arange(ROWS, dtype=float)[:, None]
    found = probe(resolve(lambda: Cold(table), None, None))
    assert "cold start" in found.crash
    assert found.env_spec.spaces.observation.leaves[0].offset == pytest.approx(1.75e9, abs=9)


@pytest.mark.parametrize(
    ("first", "level", "saved_at"),
    [(0, 1.75e9, None), (0, 1.75e9, 3), (1.75e9, 0, None), (1.75e9, 1.75e9, None)],
)
def test_a_learners_first_observation_need_not_be_a_real_reading(first, level, saved_at, tmp_path):
    table = level + np.random.default_rng(0).normal(size=(ROWS, 1))
    table[0] = first
    env = Table(table)
    agent = drive.small(num_envs=1, rollout_steps=64)
    learner = up.Learner(agent, env.observation_space, env.action_space, steps=64)
    for t, (obs, next_obs) in enumerate(itertools.pairwise(table[:65])):
        learner.act(obs)
        if t == saved_at:
            learner.save(tmp_path / "learner")
            learner = up.Learner.load(tmp_path / "learner")
        learner.observe(next_obs, 0.0, False, False)
    learner.update()
    (found,) = parts_of(learner.policy).normalizers.values()
    assert found.scale == pytest.approx(table[1:64].std(), rel=0.05)
