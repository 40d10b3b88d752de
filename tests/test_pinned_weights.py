"""Each agent's state after a few iterations, under the names that checkpoints use.

A refactoring must leave it as it is. After a deliberate change to an algorithm, record it again:
`RECORD_PINNED=1 pytest -m slow tests/test_pinned_weights.py -k NAME`.
"""

import os

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import upslope as up
from tests.support import drive, probes

PINNED = drive.FIXTURES / "pinned"
TOLERANCE = float(os.environ.get("PINNED_TOLERANCE", "1e-4"))  # Processors round differently.

MIXED = probes.JaxTrack
CHOICES, BOXES = (probes.fitted(MIXED, actions) for actions in ("choices", "boxes"))
HISTORY = {"see_last_action": True, "see_last_reward": True, "frame_stack": 2}
GRU = {"memory": "gru", "memory_size": 8, "memory_steps": 6}
LSTM = {**GRU, "memory": "lstm", **HISTORY}
AUXILIARY = {"reward": 0.1, "autoencoder": 0.1, "forward": 0.1, "slowness": 0.1, "value": 0.5}


def small(kind, **changes):
    return drive.plain(kind, **{"hidden": (8,), "feature_size": 8, **changes})


def own_encoder(space, key):
    return eqx.nn.MLP(4, 6, 6, 1, key=key)


def own_loss(net, batch):
    return jnp.square(net.value(batch.next_obs) - net.value()) + batch.reward * net.value()


CASES = {
    "ppo": (small(up.PPO), MIXED),
    "ppo-lstm": (small(up.PPO, **LSTM, value_clip_range=0.2, entropy_weight=0.01), MIXED),
    "ppo-remat": (small(up.PPO, **GRU, remat="segments", scale_rewards=False), MIXED),
    "ppo-sticky": (small(up.PPO, noise_hold_steps=4, reward_clip=1.0), MIXED),
    "ppo-python": (small(up.PPO, **GRU), probes.Everything),
    "ppo-encoder": (small(up.PPO, encoder=own_encoder), "CartPole-v1"),
    "ppo-addons": (
        small(up.PPO),
        MIXED,
        up.Auxiliary(**AUXILIARY, fuse="pcgrad", probes=["inverse"]),
        up.Loss("own", own_loss, weight=0.1),
        up.Prune(sparsity=0.5),
    ),
    "trpo": (small(up.TRPO, subsample=2), MIXED),
    "trpo-gru": (small(up.TRPO, **GRU), MIXED, up.Auxiliary(reward=0.1)),
    "a2c": (small(up.A2C, **LSTM, share_layers=True), MIXED),
    "a3c": (small(up.A3C, gradient_workers=2), MIXED),
    "impala": (small(up.IMPALA, squash_rewards=True, normalize_advantages=True), MIXED),
    "pqn": (small(up.PQN, **GRU), CHOICES, up.UseRule("main", optax.sgd(0.01))),
    "dqn": (small(up.DQN, noise_hold_steps=3), CHOICES),
    "dqn-rainbow": (small(up.DQN, **LSTM, atoms=11, prioritized=True), CHOICES),
    "dqn-addons": (
        small(up.DQN, **GRU, double=False, dueling=False),
        CHOICES,
        up.Auxiliary(**AUXILIARY, training="pretraining", pretraining_share=0.5),
        up.Loss("own", own_loss, weight=0.1),
        up.Prune(sparsity=0.5),
    ),
    "ddpg": (small(up.DDPG, noise_hold_steps=3, l2_weight=0.01), BOXES),
    "td3": (small(up.TD3, **GRU, prioritized=True, huber_delta=1.0, return_steps=2), BOXES),
    "sac": (small(up.SAC), BOXES),
    "sac-defaults": (drive.small(up.SAC, hidden=(8, 8)), MIXED),
    "sac-discrete": (small(up.SAC, **GRU, max_grad_norm=1.0, prioritized=True), CHOICES),
    "sac-addons": (
        small(up.SAC, twin_critics=False, target_entropy=-1.0, scale_rewards=False),
        BOXES,
        up.Auxiliary(inverse=0.1, training="alternating"),
        up.Loss("own", own_loss, weight=0.1),
    ),
    "dice-ppo": (up.DiCE(small(up.PPO), 2), MIXED),
    "dice-ppo-critic": (up.DiCE(small(up.PPO), 2, share="others", diversity_critics=1), MIXED),
    "dice-sac": (up.DiCE(small(up.SAC, return_steps=2), 2, random_members=1), BOXES),
    "option-critic": (
        small(up.OptionCritic, **GRU, gradient_workers=2, pull_period_rollouts=2),
        MIXED,
        up.Loss("own", own_loss, weight=0.1),
    ),
    "eigenoption-critic": (  # Options are drawn at random, as rounding would decide near ties.
        small(up.EigenoptionCritic, options=2, direction_period_steps=128, epsilon=1),
        CHOICES,
        up.Auxiliary(reward=0.1),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_training_gives_the_pinned_state(name, tmp_path):
    agent, env, *addons = CASES[name]
    run = drive.train(agent, env, addons=addons, out=tmp_path, steps=320)
    arrays = load_file(tmp_path / "seed-0" / "checkpoint.safetensors")
    arrays = {key: x for key, x in arrays.items() if x.size < 2_000 and "replay/" not in key}
    arrays |= {f"metrics/{key}": np.array([x]) for key, x in drive.untimed(run.history)[-1].items()}
    if os.environ.get("RECORD_PINNED"):
        save_file(arrays, PINNED / f"{name}.safetensors")
    pinned = load_file(PINNED / f"{name}.safetensors")
    assert arrays.keys() == pinned.keys()
    for key, x in pinned.items():
        np.testing.assert_allclose(arrays[key], x, rtol=TOLERANCE, atol=TOLERANCE, err_msg=key)
