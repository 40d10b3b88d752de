import jax
import numpy as np
import pytest
from gymnasium import spaces

import upslope as up
from upslope.core.spaces import Space
from upslope.nets.preprocessing import Inputs, flat_features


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
        results += jax.jit(lambda x, f=inputs: f(f.observe(f.init(), x, 0.0), x))(obs)
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], atol=1e-4)


def test_choices_are_shifted_before_they_become_one_hot():
    inputs = inputs_for(spaces.MultiDiscrete([2, 3], start=[10, -1]))
    (indices,) = inputs(inputs.init(), np.array([[11, -1], [10, 1]]))
    features = flat_features(inputs.space.leaves[0], indices)
    assert features.tolist() == [[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_stack_of_colour_frames_is_one_image_with_the_oldest_frame_first(channels_first):
    frames = np.random.default_rng(0).random((2, 4, 24, 20, 3), np.float32)
    obs = np.moveaxis(frames, -1, 2) if channels_first else frames
    inputs = inputs_for(spaces.Box(0, 1, obs.shape[1:]), normalise=False)
    (image,) = inputs(inputs.init(), obs)
    assert np.array_equal(image, np.concatenate(list(frames.swapaxes(0, 1)), axis=-1))
    assert "stack of" in inputs.notes[0]


def test_other_leaves_with_many_axes_are_flattened_openly_or_refused():
    assert "vector" in inputs_for(spaces.Box(0, 1, (2, 2, 2, 2, 2))).notes[0]
    with pytest.raises(up.UpslopeError, match="no image or stack"):
        inputs_for(spaces.Box(0, 255, (2, 4, 84, 84, 3), np.uint8))
