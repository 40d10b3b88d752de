import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.inference.policy import parts_of


class TrackEncoder(eqx.Module):
    clock: eqx.nn.Embedding
    place: eqx.nn.MLP

    def __init__(self, observation_space, key):
        clock_key, place_key = jax.random.split(key)
        self.clock = eqx.nn.Embedding(int(observation_space["clock"].n), 3, key=clock_key)
        self.place = eqx.nn.MLP(1, 4, 8, 1, key=place_key)

    def __call__(self, obs):
        return jnp.concatenate([self.clock(obs["clock"]), self.place(obs["place"])])


@pytest.mark.integration
def test_it_is_trained_and_must_be_passed_again(tmp_path):
    agent = drive.small(encoder=TrackEncoder)
    first = drive.train(agent, probes.Track, out=tmp_path)
    for reopen in (up.load, lambda path: up.resume(path, env=probes.Track)):
        with pytest.raises(up.UpslopeError, match=r"agent=up.PPO\(encoder=TrackEncoder\)"):
            reopen(tmp_path)
    again = up.PPO(encoder=TrackEncoder)
    assert drive.same_weights(up.load(tmp_path, agent=again), first.policy)

    later = drive.resume(tmp_path, steps=512, env=probes.Track, agent=again)
    before, after = (
        parts_of(run.policy).snapshot.params["encoder"]["perception"] for run in (first, later)
    )
    assert len(before) == 5
    assert not any(np.array_equal(before[name], after[name]) for name in before)

    other = up.PPO(encoder=lambda space, key: lambda obs: obs["place"])
    with pytest.raises(up.UpslopeError, match=r"encoder/perception/clock\.weight"):
        up.load(tmp_path, agent=other)


def closure(space, key):
    weight = jax.random.normal(key, (1,))
    return lambda obs: weight * obs


@pytest.mark.parametrize(
    ("encoder", "words"),
    [
        (lambda space: None, r"encoder\(observation_space, key\)"),
        (lambda space, key: eqx.nn.Linear(7, 2, key=key), "failed with TypeError"),
        (lambda space, key: lambda obs: obs[None], r"one vector, not shape \(1, 1\)"),
        (closure, "cannot be trained"),
    ],
)
def test_a_faulty_encoder_is_refused(encoder, words):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(drive.small(encoder=encoder), probes.Constant)
