import itertools

import jax
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from tests.nets.test_layers import noise, shaken
from tests.support import drive
from upslope.agent import SoftActor, actions_of
from upslope.core.spaces import Space
from upslope.nets.layers import Layers
from upslope.nets.policies import PolicyHead, uniform_action, uniform_log_prob

SAMPLES = 6_000


def test_a_composite_actions_probabilities_sum_to_one():
    space = spaces.Dict(b=spaces.MultiDiscrete([[2], [3]]), a=spaces.Tuple([spaces.MultiBinary(2)]))
    head = PolicyHead(Space(space, "action"), Layers(3, (4,), "tanh"))
    params = shaken(jax.eval_shape(head.init_params, drive.key()))
    choices = np.array(list(itertools.product(range(2), range(2), range(2), range(3))))
    action = {"a": (choices[:, :2],), "b": choices[:, 2:, None]}
    mask = np.tile(np.array([1, 1, 1, 1, 1, 1, 1, 0, 1], bool), (24, 1))
    policy = head.with_params(params)(np.tile(noise(3), (24, 1)), mask)
    chances = np.exp(policy.log_prob(action))
    assert chances.sum() == pytest.approx(1, abs=1e-5)
    assert np.array_equal(chances == 0, choices[:, 3] == 1)
    legal = chances[chances > 0]
    assert policy.entropy()[0] == pytest.approx(-(legal * np.log(legal)).sum(), rel=1e-5)


def uniform_samples(space, mask):
    space, masks = Space(space, "action"), np.tile(np.array(mask, bool), (SAMPLES, 1))
    draw = jax.jit(lambda x: (uniform_action(space, x, drive.key()), uniform_log_prob(space, x)))
    return jax.device_get(draw(masks))


def assert_uniform(columns, legal):
    """Every combination of the legal choices is equally likely, and no other occurs."""
    found, counts = np.unique(np.column_stack(columns), axis=0, return_counts=True)
    assert list(map(tuple, found)) == list(itertools.product(*legal))
    assert stats.chisquare(counts).pvalue > 0.001


def test_a_uniform_discrete_action_is_any_legal_combination():
    space = spaces.Dict(a=spaces.MultiDiscrete([2, 4]), b=spaces.MultiBinary(1))
    action, log_prob = uniform_samples(space, [1, 1, 1, 0, 1, 1, 1, 1])
    assert_uniform([action["a"], action["b"]], [(0, 1), (0, 2, 3), (0, 1)])
    np.testing.assert_allclose(log_prob, -np.log(12), rtol=1e-6)


def test_uniform_choices_that_are_too_many_to_list_are_independent():
    action, log_prob = uniform_samples(spaces.MultiBinary(20), [0, 1] + [1] * 38)
    assert_uniform([action[:, :4]], [(1,), *[(0, 1)] * 3])
    np.testing.assert_allclose(log_prob, -19 * np.log(2), rtol=1e-6)


def test_a_uniform_mixed_action_spans_each_box_entry_that_can_move():
    space = spaces.Dict(
        a=spaces.Box(np.float32([0, 5]), np.float32([8, 5])),
        b=spaces.MultiDiscrete([2, 3]),
        c=spaces.Box(-3, 3, ()),
        d=spaces.Discrete(2),
    )
    action, log_prob = uniform_samples(space, [1, 1, 0, 1, 1, 1, 1])
    moving = action["a"][:, 0], action["c"]
    assert all(stats.kstest(x, stats.uniform(-1, 2).cdf).pvalue > 0.001 for x in moving)
    assert not action["a"][:, 1].any()
    columns = [action["b"], action["d"], *(x > 0 for x in moving)]
    assert_uniform(columns, [(0, 1), (1, 2), *[(0, 1)] * 3])
    np.testing.assert_allclose(log_prob, -np.log(2 * 2 * 2) - 2 * np.log(2), rtol=1e-6)


def test_a_smooth_log_std_starts_at_a_standard_deviation_of_1():
    actions = actions_of(Space(spaces.Box(-1, 1, (2,)), "action"))
    actor = SoftActor(actions, Layers(3, (4,), "relu"), smooth_log_std=True).init(drive.key())
    policy = actor(np.ones((1, 3), np.float32), np.ones((1, 0), bool))
    np.testing.assert_allclose(policy.gaussian.log_std, 0, atol=1e-5)
