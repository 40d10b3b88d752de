import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given

import upslope as up
from tests.support.strategies import EVERY_KIND, any_space
from upslope.core.spaces import Space, Spaces
from upslope.io.serialization import recall_spaces, record_spaces

LONG_TUPLE = spaces.Tuple([spaces.Discrete(1, start=n) for n in range(101)])


def internal_actions(space, extreme):
    def draw(leaf):
        if leaf.kind == "box":
            return np.full((1, *leaf.shape), extreme, np.float32)
        return ((leaf.counts - 1) * (extreme > 0)).astype(np.int32)[None]

    return space.map(draw)


@given(any_space)
@example(EVERY_KIND)
@example(LONG_TUPLE)
def test_any_internal_action_lands_inside_the_space(gym_space):
    space = Space(gym_space, "action")
    for extreme in (-50.0, -1.0, 0.3, 1.0, 50.0):
        (action,) = space.unbatch(space.to_env(internal_actions(space, extreme)))
        assert gym_space.contains(action)


@given(any_space)
@example(EVERY_KIND)
@example(LONG_TUPLE)
def test_leaves_are_in_jax_order_and_keep_their_values(gym_space):
    space = Space(gym_space, "observation")
    gym_space.seed(0)
    sample = gym_space.sample()
    stored = space.map(lambda leaf, value: leaf.conform(value), sample)
    assert jax.tree.structure(stored) == jax.tree.structure(sample)
    for leaf, value in zip(space.leaves, jax.tree.leaves(sample), strict=True):
        np.testing.assert_allclose(leaf.pick(stored), value, rtol=1e-6)


@given(any_space, any_space)
@example(EVERY_KIND, LONG_TUPLE)
def test_spaces_survive_a_file(observation, action):
    text = json.dumps(record_spaces(Spaces.of(observation, action)), allow_nan=False)
    recalled = recall_spaces(json.loads(text))
    assert (recalled.observation.gym, recalled.action.gym) == (observation, action)
    assert [x.path for x in recalled.action.declared_leaves] == [
        x.path for x in Space(action, "action").declared_leaves
    ]


def test_numpy_and_jax_convert_actions_alike():
    space = Space(EVERY_KIND, "action")
    action = internal_actions(space, 0.3)
    compiled = jax.jit(lambda action: space.to_env(action, jnp))(action)
    for ours, theirs in zip(*map(jax.tree.leaves, (space.to_env(action), compiled)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (-5, 100, [-5, 47.5, 100, 100]),
        (-np.inf, np.inf, [-1, 0, 1, 30]),
        (np.finfo(np.float32).min, np.finfo(np.float32).max, [-1, 0, 1, 30]),
        (0, np.inf, [0, 1, 2, 31]),
        (-np.inf, -10, [-12, -11, -10, -10]),
        (0.5, 0.5, [0.5] * 4),
    ],
)
def test_box_scales_invent_no_bounds(low, high, expected):
    space = Space(spaces.Box(low, high, ()), "action")
    assert space.to_env(np.array([-1, 0, 1, 30], np.float32)).tolist() == expected


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (spaces.Dict(note=spaces.Text(3)), r'observation\["note"\] is a Text'),
        (spaces.Tuple([spaces.Sequence(spaces.Discrete(2))]), r"observation\[0\] is a Sequence"),
        (spaces.Graph(spaces.Discrete(2), None), "Graph"),
        (spaces.Dict(), "empty"),
        (spaces.Dict([(1, spaces.Discrete(2)), ("a", spaces.Discrete(2))]), "all strings"),
        (spaces.Discrete(2, start=2**40), "32-bit"),
    ],
)
def test_an_unusable_space_is_refused_by_name(space, words):
    with pytest.raises(up.UpslopeError, match=words):
        Space(space, "observation")


def test_nesting_has_a_stated_limit():
    space = spaces.Discrete(2)
    for _ in range(100):
        space = spaces.Tuple([space])
    assert recall_spaces(record_spaces(Spaces.of(space, space))).action.leaves[0].path == (0,) * 100
    with pytest.raises(up.UpslopeError, match="100 levels"):
        Space(spaces.Tuple([space]), "action")


@pytest.mark.parametrize(
    ("space", "value", "words"),
    [
        (spaces.Box(0, 1, (3,)), 0.5, r"shape \(\)"),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), r"shape \(3, 2\)"),
        (spaces.Box(0, 1, (2,)), [0, None], "numeric"),
        (spaces.Box(0, 255, (1,), np.uint8), [0.5], "0.5"),
        (spaces.Discrete(3), 1.5, "1.5"),
        (spaces.Discrete(3), float("nan"), "nan"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, r'\["a"\] is declared'),
    ],
)
def test_a_value_that_would_be_misread_is_refused(space, value, words):
    with pytest.raises(up.UpslopeError, match=words):
        Space(space, "observation").map(lambda leaf, x: leaf.conform(x), value)
