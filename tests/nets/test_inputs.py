import jax
import numpy as np
import pytest
from gymnasium import spaces

import upslope as up
from upslope.core.spaces import Space
from upslope.nets.inputs import Inputs, flat_features


def inputs_for(space, layout="auto", normalise=True):
    return Inputs(Space(space, "observation"), normalise, layout)


@pytest.mark.parametrize(
    ("shape", "dtype", "wanted", "layout"),
    [
        ((84, 84, 4), np.uint8, "auto", "channels_last"),
        ((4, 84, 84), np.uint8, "auto", "channels_first"),
        ((3, 60, 80), np.float32, "auto", "channels_first"),
        ((60, 80, 3), np.uint8, "auto", "channels_last"),
        ((8, 8, 111), np.float32, "auto", "channels_last"),
        ((111, 8, 8), np.float32, "auto", "channels_first"),
        ((4, 4, 4), np.uint8, "auto", "channels_last"),
        ((4, 4, 4), np.uint8, "channels_first", "channels_first"),
        ((84, 84), np.uint8, "auto", "greyscale"),
        ((84, 84), np.float32, "auto", None),
        ((3, 3, 2), np.float32, "auto", None),
        ((84, 84, 4), np.uint8, "flat", None),
    ],
)
def test_the_layout_is_detected_and_reported(shape, dtype, wanted, layout):
    inputs = inputs_for(spaces.Box(0, 1, shape, dtype), wanted)
    assert list(inputs.layouts.values()) == [layout]
    assert [layout in note for note in inputs.notes] == [True] * bool(layout)


@pytest.mark.parametrize("normalise", [True, False])
def test_one_picture_in_three_forms_is_one_input(normalise):
    pictures = np.random.default_rng(0).integers(0, 256, (5, 9, 7, 3), np.uint8)
    forms = [
        (spaces.Box(0, 255, (9, 7, 3), np.uint8), pictures),
        (spaces.Box(0, 255, (3, 9, 7), np.uint8), pictures.transpose(0, 3, 1, 2)),
        (spaces.Box(0, 1, (9, 7, 3)), pictures / np.float32(255)),
    ]
    results = []
    for space, obs in forms:
        inputs = inputs_for(space, normalise=normalise)
        assert inputs.space.leaves[0].conform(obs[0]).dtype == obs.dtype
        results += jax.jit(lambda x, f=inputs: f(f.observe(f.init(), x), x))(obs)
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], atol=1e-4)


def test_one_wild_reading_does_not_flatten_an_entry():
    inputs, random = inputs_for(spaces.Box(-np.inf, np.inf, (2,))), np.random.default_rng(0)
    calm = random.normal(size=(5_000, 2)) * [1, 0]
    later = random.normal(size=(5_000, 2)) * [1, 1e6]  # An entry that was constant may wake up.
    later[7, 0] = 1e9
    (moments,) = inputs.observe(inputs.observe(inputs.init(), calm), later)
    assert moments.scale.tolist() == pytest.approx([2**0.5, 1e6 / 2**0.5], rel=0.05)


def test_choices_are_shifted_before_they_become_one_hot():
    inputs = inputs_for(spaces.MultiDiscrete([2, 3], start=[10, -1]))
    (indices,) = inputs([], np.array([[11, -1], [10, 1]]))
    features = flat_features(inputs.space.leaves[0], indices)
    assert features.tolist() == [[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]


def test_stacked_colour_frames_are_refused_with_the_way_out():
    with pytest.raises(up.UpslopeError, match="Fold stacked frames"):
        inputs_for(spaces.Box(0, 255, (4, 84, 84, 3), np.uint8))
