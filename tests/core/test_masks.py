import numpy as np
import pytest
from gymnasium import spaces

import upslope as up
from upslope.core.masks import MaskLayout
from upslope.core.spaces import Space

TWO_THREE = spaces.MultiDiscrete([2, 3])
UNSORTED = spaces.Dict(
    [("z", spaces.Discrete(2)), ("force", spaces.Box(0, 1)), ("a", spaces.Discrete(3))]
)


def layout(space):
    return MaskLayout(Space(space, "action"))


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(3), [1, 0, 1], [1, 0, 1]),
        (spaces.Discrete(3), np.array([1.0, 0.0, 1.0]), [1, 0, 1]),
        (spaces.Discrete(3), (True, False, True), [1, 0, 1]),
        (spaces.Discrete(3), None, [1, 1, 1]),
        (TWO_THREE, [0, 1, 1, 0, 0], [0, 1, 1, 0, 0]),
        (TWO_THREE, (np.array([0, 1], np.int8), [1, 0, 0]), [0, 1, 1, 0, 0]),
        (spaces.MultiBinary(2), [[1, 0], [1, 1]], [1, 0, 1, 1]),
        (UNSORTED, {"z": [0, 1], "a": [1, 0, 0]}, [1, 0, 0, 0, 1]),
        (UNSORTED, {"z": None, "force": None, "a": [1, 0, 0]}, [1, 0, 0, 1, 1]),
        (UNSORTED, [0, 1, 1, 0, 0], [1, 0, 0, 0, 1]),
        (spaces.Tuple([spaces.Box(0, 1), spaces.Discrete(2)]), (None, [0, 1]), [0, 1]),
        (spaces.Tuple([spaces.Discrete(1), spaces.Discrete(2)]), (1, 0, 1), [1, 0, 1]),
        (spaces.Box(0, 1), [1, 0], []),
    ],
)
def test_every_form_reads_into_one_row(space, mask, expected):
    assert layout(space).read(mask).tolist() == expected


@pytest.mark.parametrize(
    ("space", "mask", "words"),
    [
        (spaces.Discrete(3), [1, 0], "2 flags, but there are 3"),
        (spaces.Discrete(3), [0, 1, 2], "only 0 and 1"),
        (spaces.Discrete(2), [0, -np.inf], "only 0 and 1"),
        (spaces.MultiBinary(2), [1, 0], "off, on"),
        (UNSORTED, {"z": [0, 1]}, r'no entry for action\["a"\]'),
    ],
)
def test_a_mask_that_would_be_misread_is_refused(space, mask, words):
    with pytest.raises(up.UpslopeError, match=words):
        layout(space).read(mask)


def test_a_batch_of_masks_may_be_a_list_or_one_array_per_entry():
    expected = [[1, 0, 0, 0, 1], [1, 1, 0, 1, 0]]
    by_entry = np.array(expected)[:, :2], np.array(expected)[:, 2:]
    for mask in (expected, by_entry):
        assert layout(TWO_THREE).read(mask, (2,)).tolist() == expected


def test_each_entry_needs_a_legal_choice():
    masks = np.array([[1, 0, 0, 0, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]], bool)
    assert layout(TWO_THREE).nothing_legal(masks).tolist() == [[0, 0], [0, 1], [1, 0]]
