"""Each representation loss by itself, on features that the test chooses."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces
from scipy import special

from upslope.addons.auxiliary_losses import TERMS, Objectives, Steps
from upslope.core.spaces import Spaces
from upslope.nets.preprocessing import Inputs

RANDOM = np.random.default_rng(0)
KEY = jax.random.key(0)
ROOMS = """
#############
#     #     #
#     #     #
#           #
#     #     #
#     #     #
## ####     #
#     ### ###
#     #     #
#     #     #
#           #
#     #     #
#############"""


def objectives(size, observation=None, action=None):
    both = Spaces.of(observation or spaces.Box(-9, 9, (5,)), action or spaces.Discrete(4))
    return Objectives(size, Inputs(both.observation, False, "auto"), both.action)


def steps(features, next_features=None, action=None, reward=None, seen=None):
    """One time step of a batch."""
    count = len(features)
    rows = (
        jnp.float32(features),
        jnp.float32(features if next_features is None else next_features),
        np.arange(count) % 4 if action is None else action,
        np.float32(np.ones(count) if reward is None else reward),
        [np.ones((count, 5), np.float32)] if seen is None else seen,
        np.ones(count, np.float32),
    )
    return Steps(*jax.tree.map(lambda x: jnp.asarray(x)[None], rows), KEY)


def shaken(params):
    return jax.tree.map(lambda x: x + np.float32(RANDOM.normal(0, 0.5, x.shape)), params)


def head(params, *inputs):
    """A head in NumPy."""
    x = (
        np.concatenate(inputs, -1) @ params["hidden"][0]["weight"]
        + params["hidden"][0]["bias"][None]
    )
    x = np.where(x > 0, x, np.expm1(np.minimum(x, 0)))
    return x @ np.asarray(params["output"]["weight"]) + np.asarray(params["output"]["bias"])


def fitted(loss, params, count, rate):
    adam = optax.adam(optax.cosine_decay_schedule(rate, count))

    def step(carry, _):
        changes, state = adam.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], changes), state), None

    return float(loss(jax.lax.scan(step, (params, adam.init(params)), length=count)[0][0]))


def test_each_loss_is_its_formula_with_mixed_actions():
    action_space = spaces.Dict(
        a=spaces.MultiDiscrete([2, 3]),
        b=spaces.Box(np.float32([0, -np.inf]), np.float32([4, np.inf])),
        c=spaces.MultiBinary(1),
    )
    terms = objectives(3, action=action_space)
    z, later, obs, reward = (RANDOM.normal(size=x) for x in ((6, 3), (6, 3), (6, 5), 6))
    choices, bit = RANDOM.integers(0, (2, 3), (6, 2)), RANDOM.integers(0, 2, (6, 1))
    drawn = np.float32(RANDOM.normal(0, 2, (6, 2)))
    batch = steps(z, later, {"a": choices, "b": drawn, "c": bit}, reward, [np.float32(obs)])
    params = {term: shaken(terms.init(term, KEY)) for term in TERMS}

    taken = np.column_stack([drawn[:, 0].clip(-1, 1), drawn[:, 1]])
    action = np.eye(2)[choices[:, 0]], np.eye(3)[choices[:, 1]], taken, bit
    first, second, numbers, flag = np.split(head(params["inverse"], z, later), [2, 5, 7], axis=1)
    surprises = [
        -special.log_softmax(logits, axis=1)[np.arange(6), index]
        for logits, index in ((first, choices[:, 0]), (second, choices[:, 1]), (flag, bit[:, 0]))
    ]
    misses = (np.tanh(numbers[:, 0]) - taken[:, 0]) ** 2, (numbers[:, 1] - taken[:, 1]) ** 2
    expected = {
        "reward": (head(params["reward"], z, *action)[:, 0] - reward) ** 2,
        "autoencoder": ((head(params["autoencoder"]["vector"], z) - obs) ** 2).mean(1),
        "forward": ((head(params["forward"], z, *action) - later) ** 2).mean(1),
        "inverse": np.mean([*surprises, *misses], axis=0),
        "slowness": ((z - later) ** 2).sum(1),
    }
    found = jax.jit(lambda: {x: getattr(terms, x)(params[x], batch)[0] for x in expected})()
    for term, values in expected.items():
        np.testing.assert_allclose(found[term], values, rtol=1e-4, atol=1e-5, err_msg=term)


def test_diversity_pairs_shuffled_rows_and_leaves_padding_out():
    diversity = jax.jit(lambda batch: objectives(1).diversity({}, batch))
    assert diversity(steps(0.5 * np.eye(8))) == pytest.approx(math.exp(-0.5))
    in_order = steps(np.repeat([[0], [9]], 500, axis=0))
    assert diversity(in_order) == pytest.approx(0.5, abs=0.06)
    assert diversity(in_order._replace(weight=1.0 * (in_order.features[..., 0] == 0))) == 1


def test_constant_features_give_finite_gradients_no_slowness_and_a_diversity_of_one():
    terms, batch = objectives(3), steps(np.ones((8, 3)))
    params = {term: shaken(terms.init(term, KEY)) for term in TERMS}

    def loss(term, now, later):
        changed = batch._replace(features=now, next_features=later)
        return getattr(terms, term)(params[term], changed).mean()

    found = jax.jit(lambda *z: {x: jax.value_and_grad(loss, (1, 2))(x, *z) for x in TERMS})(
        *batch[:2]
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))
    assert (found["slowness"][0], found["diversity"][0]) == (0, 1)
    now, later = found["forward"][1]
    assert now.any()
    assert not later.any()


def test_a_linear_autoencoder_loses_the_discarded_eigenvalues():
    obs = np.float32(RANDOM.normal(size=(200, 5)) @ RANDOM.normal(size=(5, 5)) / 2 + 1)
    terms, batch = objectives(2), steps(np.zeros((200, 2)), seen=[obs])

    def loss(params):
        # On positive inputs, the head's ELU is linear.
        hidden = [{"weight": jnp.eye(2, 32), "bias": jnp.full(32, 20.0)}]
        output = {"weight": params["out"], "bias": params["bias"] - 20 * params["out"].sum(0)}
        changed = batch._replace(features=((obs - obs.mean(0)) @ params["in"])[None])
        return terms.autoencoder({"vector": {"hidden": hidden, "output": output}}, changed).mean()

    start = shaken({"in": jnp.zeros((5, 2)), "out": jnp.zeros((32, 5)), "bias": jnp.zeros(5)})
    discarded = np.linalg.eigvalsh(np.cov(obs.T, bias=True))[:3]
    assert fitted(loss, start, 1_500, 0.02) == pytest.approx(discarded.sum() / 5, rel=1e-3)


def test_inverse_dynamics_reaches_its_floor_on_four_rooms():
    cells = [
        (i, j)
        for i, row in enumerate(ROOMS.splitlines()[1:])
        for j, x in enumerate(row)
        if x == " "
    ]
    moves = [
        (index, cells.index(end) if (end := (i + di, j + dj)) in cells else index, action)
        for index, (i, j) in enumerate(cells)
        for action, (di, dj) in enumerate([(-1, 0), (1, 0), (0, -1), (0, 1)])
    ]
    ways = collections.Counter(move[:2] for move in moves)
    floor = np.mean([math.log(ways[move[:2]]) for move in moves])
    assert (floor, len(ways) / len(moves)) == pytest.approx((0.066649, 99 / 104), abs=1e-6)

    now, later, action = np.array(moves).T
    terms, batch = objectives(104), steps(np.eye(104)[now], np.eye(104)[later], action)
    least = fitted(lambda x: terms.inverse(x, batch).mean(), terms.init("inverse", KEY), 300, 0.05)
    assert floor - 1e-5 < least < floor + 1e-3


def test_the_reward_head_fits_a_linear_reward():
    z = RANDOM.normal(size=(128, 3))
    reward = z @ [1, -2, 0.5]
    terms, batch = objectives(3), steps(z, reward=reward)
    error = fitted(lambda x: terms.reward(x, batch).mean(), terms.init("reward", KEY), 300, 0.03)
    assert 1 - error / reward.var() > 0.99


@pytest.mark.integration
def test_an_image_is_rebuilt_on_the_scale_of_minus_one_to_one():
    space = spaces.Dict(a=spaces.Box(0, 255, (1, 6, 5), np.uint8), b=spaces.Discrete(2, start=3))
    pixels = RANDOM.choice(np.uint8([0, 51, 255]), (2, 1, 6, 5))
    inputs = Inputs(Spaces.of(space, space).observation, False, "auto")
    image, choice = seen = inputs.targets(inputs.init(), {"a": pixels, "b": np.array([3, 4])})
    np.testing.assert_allclose(image[..., 0], pixels[:, 0] / 127.5 - 1, atol=1e-6)
    assert choice.tolist() == [[1, 0], [0, 1]]
    terms, batch = objectives(2, space), steps(np.eye(2), seen=seen)
    start = terms.init("autoencoder", KEY)
    assert fitted(lambda x: terms.autoencoder(x, batch).mean(), start, 500, 0.03) < 0.01
