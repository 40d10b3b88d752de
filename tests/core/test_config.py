import dataclasses

import jax
import numpy as np
import pytest

import upslope as up
from upslope.core.counter import Counter


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("learning_rate", "3e-4", 3e-4),
        ("learning_rate", 1, 1.0),
        ("learning_rate", "linear(1e-3, 0)", up.Linear(1e-3, 0)),
        ("learning_rate", str(up.Linear(0.1, 1e-7, 0.25)), up.Linear(0.1, 1e-7, 0.25)),
        ("rollout_steps", "1e3", 1_000),
        ("rollout_steps", "1_000", 1_000),
        ("rollout_steps", 1e3, 1_000),
        ("rollout_steps", np.int64(7), 7),
        ("rollout_steps", "auto", None),
        ("scale_rewards", "false", False),
        ("scale_rewards", " Yes", True),
        ("hidden", "256, 256", (256, 256)),
        ("hidden", [32, "64"], (32, 64)),
        ("hidden", 32, (32,)),
        ("memory", "GRU", "gru"),
        ("memory", "None", None),
        ("image_layout", "channels-first", "channels_first"),
    ],
)
def test_values_take_their_fields_type(name, given, expected):
    value = getattr(up.PPO(**{name: given}), name)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"epochs": 1.5}, "epochs must be a whole number, not 1.5"),
        ({"epochs": True}, "whole number"),
        ({"epochs": "1,000"}, "whole number"),
        ({"epochs": "1e999999999"}, "whole number"),
        ({"epochs": 0}, "at least 1"),
        ({"gamma": 1.1}, "at most 1"),
        ({"gamma": up.Linear(0.9, 2)}, "at most 1"),
        ({"gamma": float("nan")}, "finite number"),
        ({"max_grad_norm": 0}, "above 0"),
        ({"hidden": (64, -1)}, "at least 1"),
        ({"learning_rate": lambda step: 1}, "schedule such as Linear"),
        ({"scale_rewards": "maybe"}, "true or false"),
        ({"memory": "lsmt"}, "Did you mean 'lstm'"),
        ({"n_steps": 1}, "Did you mean 'rollout_steps'"),
        ({"learning_rte": 1}, "Did you mean 'learning_rate'"),
    ],
)
def test_bad_values_are_refused_by_name(given, words):
    with pytest.raises(up.UpslopeError, match=words):
        up.PPO(**given)


def test_settings_are_frozen_and_keyword_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        up.PPO().gamma = 0.5
    with pytest.raises(up.UpslopeError, match="each with its name"):
        up.PPO(8)


def test_hyperparameters_are_no_part_of_the_structure():
    assert up.PPO(gamma=0.5, learning_rate=1).structure() == up.PPO().structure()
    assert up.PPO(max_grad_norm=None).structure() != up.PPO().structure()


@pytest.mark.parametrize("start", [2**24, 2**31 - 10, 2**32 - 10, 2**40])
def test_counters_keep_rising(start):
    counter = Counter.of(start)
    for _ in range(20):
        counter = jax.jit(lambda counter: counter.plus(1))(counter)
    assert int(counter) == start + 20
    assert counter.as_float() == pytest.approx(start + 20, rel=1e-6)
