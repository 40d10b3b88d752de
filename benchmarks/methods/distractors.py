"""What each auxiliary loss makes of a position that is hidden in noise.

A point wanders at random. It is seen through a rotation that mixes its two coordinates with 16
dimensions of louder noise, and the encoder has 3 outputs. The exit code is 1 if a check fails.
"""

import sys
import warnings
from typing import Any

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import upslope as up
from benchmarks.results import record
from upslope.core.transitions import first_timestep
from upslope.inference.policy import parts_of

NOISES, FEATURES, STEPS, SEEDS = 16, 3, 100_000, 5
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(2 + NOISES,) * 2))[0]
MOVES = 0.2 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)
LOSSES = {
    "inverse + forward": {"inverse": 1, "forward": 1},
    "slowness + diversity": {"slowness": 1, "diversity": 1},
    "autoencoder": {"autoencoder": 1},
    "slowness": {"slowness": 1},
    "none": {},
}


def seen(key: jax.Array, place: jax.Array) -> jax.Array:
    """Fresh noise of twice the place's standard deviation, mixed with it."""
    noise = 1.2 * jax.random.normal(key, (*place.shape[:-1], NOISES))
    return jnp.concatenate([place, noise], axis=-1) @ ROTATION.astype(np.float32)


class Wander(up.JaxEnv):
    """Four moves in a walled square, with no reward."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2 + NOISES,))
    action_space = gym.spaces.Discrete(4)

    def reset(self, key: jax.Array) -> Any:
        """Anywhere."""
        place = jax.random.uniform(key, (2,), minval=-1)
        return (place, 0), seen(jax.random.fold_in(key, 1), place), {}

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Any:
        """An episode is 50 steps."""
        place, time = (state[0] + jnp.asarray(MOVES)[action]).clip(-1, 1), state[1] + 1
        return (place, time), seen(key, place), 0.0, False, time == 50, {}


def encoder(space: gym.Space[Any], key: jax.Array) -> eqx.nn.MLP:
    """One hidden layer."""
    return eqx.nn.MLP(space.shape[0], FEATURES, 64, 1, jax.nn.elu, key=key)


def probe(policy: up.Policy) -> tuple[float, float]:
    """The R² of the best linear map from features to the place, and the features' variance."""
    places = jax.random.uniform(jax.random.key(1), (10_000, 2), minval=-1)
    timestep = first_timestep(seen(jax.random.key(2), places), np.ones((len(places), 4), bool), np)
    trained = parts_of(policy)
    actor, carry = trained.agent.actor, policy.init_carry(len(places))
    step, _ = actor.encode(actor.acting_net(trained.snapshot), carry, timestep)
    features = np.float64(step.encoded["encoder"])
    inputs = np.column_stack([features, np.ones(len(places))])
    errors = inputs @ np.linalg.lstsq(inputs, np.float64(places))[0] - np.float64(places)
    return 1 - errors.var() / float(places.var()), features.var(axis=0).mean()


def measure(name: str) -> np.ndarray:
    """R² and variance, by seed. Pretraining takes the whole run, so the policy stays uniform."""
    auxiliary = up.Auxiliary(**LOSSES[name], training="pretraining", pretraining_share=1)
    agent = up.PPO(encoder=encoder, hidden=(), learning_rate=0)
    with warnings.catch_warnings(action="ignore", category=up.UpslopeWarning):
        run = up.train(agent, Wander, steps=STEPS, seeds=SEEDS, addons=[auxiliary], progress=False)
    return np.array([probe(policy) for policy in run.policies]).T


def span(values: np.ndarray, spec: str) -> str:
    low, high = format(values.min(), spec), format(values.max(), spec)
    return low if low == high else f"{low} to {high}"


def main() -> int:
    """Every seed must pass."""
    results = {name: measure(name) for name in LOSSES}
    for name, (fits, variances) in results.items():
        record("auxiliary", name, span(fits, ".3f"), span(variances, ".2g"))
    checks = [
        results["inverse + forward"][0].min() > 0.9,
        results["slowness + diversity"][0].min() > 0.9,
        results["autoencoder"][0].max() < 0.5,
        results["slowness"][1].max() < 0.01 * results["none"][1].min(),
    ]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
