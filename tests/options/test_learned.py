"""Representations learned by TD and options learned from them, against the exact ones."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from tests.support import drive
from upslope import options
from upslope.agent import Net
from upslope.agents.options.random_walk import DeepWalk
from upslope.envs.gridworld import GridWorld
from upslope.inference.policy import parts_of

FREE = GridWorld(goals=(), start="random", time_limit=100)
GRID, PSI = FREE.grid, options.successor_matrix(FREE.transitions())


def long(test):
    return pytest.mark.slow(pytest.mark.learning(test))


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


class Wheel(up.JaxEnv):
    """Turns one way, so a transposed matrix would show, and is cut short all the time."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def reset(self, key):
        place = jax.random.randint(key, (), 0, 3)
        return (place, 0), place, {}

    def step(self, key, state, action):
        place = (state[0] + action) % 3
        return (place, state[1] + 1), place, 0, False, state[1] == 3, {}


def test_td_bootstraps_through_time_limits_on_a_chain_that_is_not_symmetric():
    chances = np.stack([np.eye(3), np.roll(np.eye(3), 1, axis=1)], axis=1)
    exact, found = (
        options.successor_matrix(chances),
        options.successor_representation(Wheel, steps=5e5),
    )
    assert error(found, exact) < 0.01
    assert error(found.T, exact) > 0.05


@long
@pytest.mark.parametrize("seed", range(3))
def test_the_learned_representation_of_four_rooms(seed):
    found = options.successor_representation(FREE, seed=seed)
    ours, theirs = np.linalg.svd(found)[2][:4], np.linalg.eigh(PSI)[1][:, -4:]
    cosines = np.linalg.svd(ours @ theirs, compute_uv=False)
    print(f"error {error(found, PSI):.4f}, least cosine {cosines.min():.4f}")
    assert error(found, PSI) < 0.05
    assert cosines.min() > 0.95
    assert error(options.successor_representation(FREE, seed=seed, steps=5e4), PSI) > 0.05


@pytest.mark.slow
def test_a_goal_counts_as_a_wall_with_a_warning():
    with pytest.warns(up.UpslopeWarning, match="goals=\\(\\)"):
        found = options.successor_representation(GridWorld("S..G"), steps=5e5)
    assert error(found[:3, :3], options.successor_matrix(GridWorld("...").transitions())) < 0.02


@long
@pytest.mark.parametrize("seed", range(2))
def test_deep_features_predict_frames_and_their_sums_are_near_the_exact_ones(seed):
    env = GridWorld(goals=(), start="random", time_limit=100, observation="image")
    obs, after = env.observations(), GRID.moves[:, 1]

    def judged(**changes):
        found = options.successor_features(env, seed=seed, image_layout="flat", **changes)
        predicted = found.predict(obs, np.ones(104, int))
        nearest = np.linalg.norm(predicted[:, None] - found.frame(obs)[None], axis=-1).argmin(1)
        return (nearest == after).mean(), error(found.successors(obs), PSI @ found.features(obs))

    share, distance = judged(steps=5e5)
    print(f"frames right {share:.3f}, error {distance:.4f}")
    assert share > 0.95
    assert distance < 0.1
    assert judged(prediction_weight=0, steps=1e4)[0] < 0.1


@long
def test_features_shrink_if_td_may_train_them():
    """The collapse that the stop-gradient and the prediction are there to prevent."""
    agent, spaces = DeepWalk(feature_size=16, hidden=()).resolved(None), drive.spaces_of(FREE)
    networks, walk = agent.networks(spaces, drive.key()), FREE.transitions().mean(axis=1)
    start = {name: networks.params[name] for name in ("features", "successor")}

    def features_and_sums(params):
        net = Net(agent, spaces, networks, params, None)
        features = net["features"](jnp.eye(104))
        return features, agent.successors(net, features)

    def size_after_td(is_held):
        def loss(params):
            features, sums = features_and_sums(params)
            target = features + 0.9 * walk @ sums
            return (
                jnp.square((jax.lax.stop_gradient(target) if is_held else target) - sums).sum()
                / 104
            )

        def step(_, params):
            return jax.tree.map(lambda x, grad: x - 0.3 * grad, params, jax.grad(loss)(params))

        sizes = [
            jnp.linalg.norm(features_and_sums(x)[0])
            for x in (start, jax.lax.fori_loop(0, 2_000, step, start))
        ]
        return sizes[1] / sizes[0]

    assert size_after_td(is_held=True) == 1
    assert size_after_td(is_held=False) < 0.1


@long
@pytest.mark.parametrize("seed", range(2))
def test_with_exact_directions_each_option_climbs_its_own(seed):
    """One-hot features and exact directions are put into a starting policy, and held there."""
    settings = up.EigenoptionCritic(
        options=4,
        primitives=False,
        hidden=(),
        feature_size=104,
        feature_norm=False,
        intrinsic_reward="difference",
        epsilon=1,
        gamma=0.95,
        entropy_weight=1e-4,
        learning_rate=3e-3,
        actor_learning_rate=0.03,
        feature_learning_rate=0,
        termination_learning_rate=0,
        updates_per_step=1e-3,
        direction_period_steps=2e9,
    )
    start, exact = drive.train(settings, FREE, steps=1).policy, options.directions(PSI, 4)
    params = parts_of(start).snapshot.params
    params["features"] = [{"weight": jnp.eye(104), "bias": jnp.zeros(104)}]
    params["termination"]["output"]["bias"] = jnp.full(4, -3.0)
    params["directions"] = jnp.float32(exact)

    def ends(share):
        changed = settings.changed(intrinsic_share=share)
        policy = drive.train(
            changed, FREE, steps=6e5 if share else 1e5, seed=seed, init=start
        ).policy
        assert np.array_equal(options.LearnedOptions(policy).directions, params["directions"])
        actions, places = (
            options.LearnedOptions(policy).actions(FREE.observations()).T,
            np.tile(np.arange(104), (4, 1)),
        )
        for _ in range(40):
            places = GRID.moves[places, np.take_along_axis(actions, places, 1)]
        return np.take_along_axis(exact, places, 1).mean(axis=1) / exact.max(axis=1)

    heights = ends(1)
    print(f"share of the greatest height reached: {heights.round(3)}")
    assert (heights > 0.75).all()
    assert ends(0).mean() < 0.3
