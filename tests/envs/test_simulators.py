"""Against the real Playground, Jumanji and EnvPool: `make test-simulators`."""

import contextlib
import importlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from tests.support import drive
from upslope.envs.random_play import random_steps
from upslope.envs.spec import resolve

pytestmark = pytest.mark.simulators

BALANCE, SHORT = "playground/CartpoleBalance", {"episode_length": 4}


@pytest.fixture(autouse=True)
def _their_rules():
    jax.config.update("jax_numpy_rank_promotion", "allow")  # On every thread.
    yield
    jax.config.update("jax_numpy_rank_promotion", "raise")


def bare(**overrides):
    registry = importlib.import_module("mujoco_playground").registry
    return registry.load("CartpoleBalance", config_overrides={"impl": "jax"} | overrides)


def rollout_of(env, kwargs=None):
    source = resolve(env, kwargs, None)
    return drive.rollouts(*drive.fresh(drive.small(), source.spaces), source, 1)[0]


def heavier(model, keys):
    """A randomizer in Playground's form."""
    masses = jax.vmap(lambda key: model.body_mass.at[1].mul(1 + jax.random.uniform(key)))(keys)
    axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), axes


@pytest.mark.parametrize("repeat", [1, 2])
def test_playgrounds_steps_are_the_bare_environments_up_to_the_last(repeat):
    env = resolve(BALANCE, SHORT | {"action_repeat": repeat}, None).compiled.env
    key, theirs = jax.random.key(3), bare()
    (state, obs, _), expected = (
        jax.jit(env.reset)(key),
        jax.jit(theirs.reset)(jax.random.PRNGKey(3)),
    )
    np.testing.assert_allclose(obs, expected.obs, atol=1e-6)
    step, their_step = jax.jit(env.step), jax.jit(theirs.step)
    for t in range(repeat, 5, repeat):
        action, paid = jnp.array([0.3 * t - 1]), 0
        state, obs, reward, terminated, truncated, _ = step(key, state, action)
        for _ in range(repeat):
            paid += (expected := their_step(expected, action)).reward
        np.testing.assert_allclose([*obs, reward], [*expected.obs, paid], atol=1e-6)
        assert (terminated, truncated) == (False, t == 4)


def test_each_episode_starts_afresh_with_physics_of_its_own_that_the_simulation_obeys():
    rows = rollout_of(BALANCE, SHORT | {"randomize": heavier})
    masses, states = rows.obs["physics"].reshape(4, 4, 4), rows.obs["state"]
    assert len(np.unique(masses)) == len(np.unique(states[rows.first][:, 0])) == 16
    assert not np.ptp(masses, axis=1).any()
    assert rows.truncated[3::4].all()
    position, speed = rows.next_obs["state"][..., 0], rows.next_obs["state"][..., 3]
    np.testing.assert_allclose(position, states[..., 0] + 0.01 * speed, atol=1e-3)
    push = 10 * rows.action[..., 0].clip(-1, 1)  # The pole weighs 0.1, and little of it follows.
    expected = 0.01 * push / (rows.obs["physics"][..., 0] + 0.025)
    np.testing.assert_allclose(speed - states[..., 3], expected, atol=2e-3)


def test_critic_only_takes_one_key_and_refuses_an_unknown_one():
    kwargs = SHORT | {"randomize": heavier}
    assert resolve(BALANCE, kwargs | {"critic_only": "physics"}, None).critic_only == ["physics"]
    with pytest.raises(up.UpslopeError, match="physics"):
        resolve(BALANCE, kwargs | {"critic_only": ["physic"]}, None)


def test_privileged_state_is_for_the_critic_alone():
    wrapper = importlib.import_module("mujoco_playground").wrapper

    class Privileged(wrapper.Wrapper):
        def reset(self, rng):
            return self.shown(self.env.reset(rng))

        def step(self, state, action):
            return self.shown(self.env.step(state, action))

        def shown(self, state):
            return state.replace(obs={"state": state.obs[:3], "privileged_state": state.obs})

    policy = drive.train(drive.small(), Privileged(bare(**SHORT))).policy
    assert list(policy.observation_space) == ["state"]
    full = [{"state": [0, 1, 0], "privileged_state": [0, 1, 0, x, x]} for x in (0, 0.1)]
    assert policy.act(full[0]) == policy.act(full[1]) == policy.act({"state": [0, 1, 0]})
    assert policy.value(full[0]) != policy.value(full[1])
    with pytest.raises(up.UpslopeError, match="Remove BraxAutoResetWrapper"):
        drive.train(drive.small(), wrapper.wrap_for_brax_training(bare()))


def test_jumanjis_steps_are_its_own_and_its_time_limit_is_no_termination():
    theirs = importlib.import_module("jumanji").make("Snake-v1", time_limit=3)
    env = resolve(theirs, None, None).compiled.env
    (state, obs, info), (own, timestep) = (
        env.reset(jax.random.key(1)),
        theirs.reset(jax.random.PRNGKey(1)),
    )
    for t in range(1, 4):
        action = jnp.argmax(info["action_mask"])
        state, obs, reward, terminated, truncated, info = jax.jit(env.step)(None, state, action)
        own, timestep = jax.jit(theirs.step)(own, action)
        assert (obs["grid"] == timestep.observation.grid).all()
        assert (info["action_mask"] == timestep.observation.action_mask).all()
        assert (reward, terminated, truncated) == (timestep.reward, False, t == 3)
    assert timestep.discount == 0


@pytest.mark.parametrize("name", ["TSP-v1", "Minesweeper-v0", "Cleaner-v0"])
def test_jumanjis_masks_are_obeyed_in_each_of_their_layouts(name):
    """An illegal move would end an episode at once."""
    rows = rollout_of(f"jumanji/{name}")
    assert not rows.mask.all()
    if name == "Minesweeper-v0":
        cells = np.take_along_axis(rows.obs["board"].reshape(16, 4, -1), rows.action[..., None], -1)
        after = np.take_along_axis(
            rows.next_obs["board"].reshape(16, 4, -1), rows.action[..., None], -1
        )
        assert (cells == -1).all()
        assert (after >= 0).all()
    else:
        assert not rows.terminated.any()


@pytest.mark.parametrize(
    "name",
    "BinPack-v2 CVRP-v1 Connector-v3 FlatPack-v0 Game2048-v1 GraphColoring-v1 JobShop-v0 "  # noqa: SIM905
    "Knapsack-v1 LevelBasedForaging-v0 MMST-v0 Maze-v0 MultiCVRP-v0 PacMan-v1 RobotWarehouse-v0 "
    "RubiksCube-v0 SearchAndRescue-v0 SlidingTilePuzzle-v0 Snake-v1 Sudoku-v0 Tetris-v0".split(),
)
def test_jumanjis_tasks_take_random_legal_play(name):
    source = resolve(f"jumanji/{name}", None, None)
    with contextlib.closing(source.open(2)) as batch:
        steps = list(itertools.islice(random_steps(source.spaces, batch, batch.reset(0), 0), 60))
    assert not steps[0][1].step_result.terminated.any()


def test_a_jumanji_run_resumes_and_evaluates(tmp_path):
    drive.train(drive.small(), "jumanji/Knapsack-v1", out=tmp_path / "run", steps=128)
    run = drive.resume(tmp_path / "run", steps=256)
    assert up.evaluate(run.policy, "jumanji/Knapsack-v1", episodes=4).mean > 5


def test_a_pool_is_seeded_by_the_run_and_its_resets_are_no_transitions():
    pool = importlib.import_module("envpool").make_gymnasium("CartPole-v1", num_envs=4)
    starts = [resolve(pool, None, None).open(4).reset(seed).obs for seed in (1, 1, 100)]
    assert (starts[0] == starts[1]).all()
    assert len(np.unique([starts[0][:, 0], starts[2][:, 0]])) == 8
    kwargs = {"num_envs": 4}
    by_id = drive.train(drive.small(), "envpool/CartPole-v1", env_kwargs=kwargs, seeds=2)
    assert drive.same_weights(by_id.policies[1], drive.train(drive.small(), pool, seed=1).policy)
    rows = rollout_of(pool)
    moved = rows.obs[..., 0] + 0.02 * rows.obs[..., 1]
    np.testing.assert_allclose(rows.next_obs[..., 0], moved, atol=1e-6)
    assert rows.terminated.any()
    assert len(set(up.evaluate(by_id.policy, "envpool/CartPole-v1", episodes=8).returns)) > 1
    with pytest.raises(up.UpslopeError, match="seeded by the run"):
        drive.train(drive.small(), "envpool/CartPole-v1", env_kwargs={"seed": 1})
