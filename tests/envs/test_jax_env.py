import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.envs.spec import resolve


class Shop(probes.JaxConstant):
    """Starts from a Python int, keeps a key in its state, and needs JAX's default kind of key."""

    def reset(self, key):
        return {"stock": 0, "time": 0, "key": key}, [0.0], {}

    def step(self, key, state, action):
        stock, time = state["stock"] + 0.5, state["time"] + 1
        sales = jax.random.poisson(key, 3.0)
        info = {"stock": stock, "nested": {"legal": action == 1}, "row": jnp.ones(3), "note": "x"}
        return {**state, "stock": stock, "time": time}, [stock], sales, time == 3, False, info

    def action_masks(self, state):
        return jnp.array([False, True])


@pytest.mark.integration
def test_loose_dtypes_keys_masks_and_infos(tmp_path):
    drive.train(drive.small(), Shop, out=tmp_path)
    row = drive.resume(tmp_path, env=Shop, steps=512).history[-1]
    assert {name: row[name] for name in row if name.startswith("info/")} == {
        "info/nested/legal": 1,
        "info/stock": 1.5,
    }
    assert row["episode/return_std"] > 0


class FiveValues(probes.JaxConstant):
    def step(self, key, state, action):
        return super().step(key, state, action)[1:]


class WrongShape(probes.JaxConstant):
    def observe(self, time):
        return jnp.zeros(2)


class GrowingState(probes.JaxConstant):
    def step(self, key, state, action):
        return jnp.zeros(2), *super().step(key, state, action)[1:]


class Dimmed(probes.JaxConstant):
    observation_space = probes.spaces.Box(0, 255, (1,), np.uint8)


class Fractional(probes.JaxConstant):
    observation_space = probes.spaces.Discrete(9)

    def observe(self, time):
        return time / 2


class Additive(probes.JaxConstant):
    def action_masks(self, state):
        return jnp.array([0, -1e9])


class Branching(probes.JaxConstant):
    def pay(self, time, action):
        return 1.0 if action else 0.0


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (FiveValues, "must return 6 values"),
        (WrongShape, r"observation has shape \(2,\)"),
        (GrowingState, "must be the same"),
        (Dimmed, "is float32, but its space declares uint8"),
        (Fractional, "outside its space at its step 1"),
        (Additive, "must hold 0 or 1"),
        (Branching, r"(?s)TracerBoolConversionError.*return 1.0 if action"),
    ],
)
def test_a_broken_one_is_explained(env, words):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(drive.small(), env)


def test_gymnax_before_version_1_is_refused():
    class Old:
        default_params = step_env = None

    with pytest.raises(up.UpslopeError, match="gymnax>=1"):
        resolve((Old(), None), None, None)


def test_it_can_be_stepped_from_python():
    batch = resolve(probes.JaxCounter(limit=2), None, None).open(3)
    batch.reset(0)
    steps = [batch.step(np.zeros(3, int)) for _ in range(3)]
    assert [step.step_result.next_obs[0, 0] for step in steps] == [1, 2, 1]
    assert [list(step.infos) for step in steps] == [[], [0, 1, 2], []]
