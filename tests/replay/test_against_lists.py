"""Replay gives what a list of whole transitions would, through wrap-around and every ending."""

import functools

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import upslope as up
from tests.support import drive
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout, StepResult, TimeStep
from upslope.replay.packing import Packing

STEPS, STREAMS, DEPTH, GAMMA = 3, 2, 11, 0.5
SPACES = Spaces.of(spaces.Box(0, np.inf, ()), spaces.Discrete(2))


class Harness:
    def __init__(self, prioritized, frames, n):
        settings = drive.small(
            up.DQN,
            num_envs=STREAMS,
            rollout_steps=STEPS,
            replay_capacity=DEPTH * STREAMS,
            frame_stack=frames,
            return_steps=n,
            gamma=GAMMA,
            scale_rewards=False,
            prioritized=prioritized,
        )
        self.agent, state = drive.fresh(settings, SPACES, shaken=False)
        batches, hyperparameters = self.agent.replay, drive.hyperparameters(settings)
        net = self.agent.actor.net(state.model, hyperparameters)
        self.add = jax.jit(functools.partial(batches.add, net))

        @jax.jit
        def draw(replay):
            indices, _ = self.agent.sample(net, replay, drive.key(), (3_000,))
            return batches.batch(net, batches.buffer.ring.windows(replay.slots, indices))

        self.draw = draw


harness = functools.cache(Harness)


def lived(endings, stream, frames):
    """Whole transitions. Every observation is another number, and the reward repeats it."""
    transitions, seen = [], 1_000 * (stream + 1)
    stack, first = [seen] * frames, True
    for ending in endings:
        later = [seen + 1, *stack[:-1]]
        transitions.append({"stack": stack, "later": later, "ending": ending, "first": first})
        seen, first = seen + 1 + bool(ending), bool(ending)
        stack = [seen] * frames if ending else later
    return transitions


def rollout_of(agent, streams, start):
    def field(read, dtype=np.float32):
        return np.array([[read(x[t]) for x in streams] for t in range(start, start + STEPS)], dtype)

    obs, next_obs = field(lambda x: x["stack"][0]), field(lambda x: x["later"][0])
    masks = (np.stack([x % 3 > 0, x > 0], axis=-1) for x in (obs, next_obs))
    flags = (field(lambda x, name=name: name in x["ending"], bool) for name in ("term", "trunc"))
    timestep = TimeStep(obs, next(masks), field(lambda x: x["first"], bool), 0 * obs)
    step_result = StepResult(obs, *flags, next_obs, next(masks))
    rows = timestep, np.int32(obs % 2), {}, step_result
    return Rollout.of(rows, agent.actor.init_carry(STREAMS))


def expected_sample(transitions, index, n):
    total, discount = 0, 1
    for last in transitions[index : index + n]:
        total += discount * last["stack"][0]
        discount *= 0 if "term" in last["ending"] else GAMMA
        if last["ending"]:
            break
    stack = transitions[index]["stack"]
    return (*stack, stack[0] % 2, total, discount, *last["later"], last["later"][0] % 3 > 0)


ENDINGS = st.sampled_from(["", "", "", "term", "trunc", "term trunc"])


@pytest.mark.parametrize(("prioritized", "frames", "n"), [(False, 2, 3), (True, 4, 1)])
@given(st.data(), st.integers(1, 14))
def test_samples_are_the_newest_transitions_and_equally_likely(
    prioritized, frames, n, data, rollouts
):
    endings = st.lists(ENDINGS, min_size=rollouts * STEPS, max_size=rollouts * STEPS)
    streams = [lived(data.draw(endings), stream, frames) for stream in range(STREAMS)]
    ours = harness(prioritized, frames, n)
    replay = ours.agent.init_replay()
    for start in range(0, rollouts * STEPS, STEPS):
        replay, _ = ours.add(replay, rollout_of(ours.agent, streams, start))
    batch = jax.device_get(ours.draw(replay))
    now, later = batch.inputs, batch.next.inputs
    columns = [now.obs, *now.earlier, batch.action, batch.n_step_return, batch.discount]
    columns += [later.obs, *later.earlier, batch.next.mask[..., 0]]
    found, counts = np.unique(np.concatenate(columns).T, axis=0, return_counts=True)

    # Capacity counts observations, and here an observation's number is its place in the stream.
    kept = [
        expected_sample(transitions, index, n)
        for transitions in streams
        for index, x in enumerate(transitions)
        if transitions[-1]["later"][0] - x["stack"][0] <= DEPTH
    ]
    assert list(map(tuple, found)) == kept
    assert abs(counts - counts.mean()).max() < 5 * np.sqrt(counts.mean())


def test_packing_keeps_every_bit_and_one_byte_per_pixel():
    random = np.random.default_rng(0)
    tree = {
        "image": random.integers(256, size=(5, 4, 3), dtype=np.uint8),
        "numbers": np.float32([[np.inf, -0.0], [1e-40, 3], [0, 1], [2, 3], [-1e38, 7]]),
        "choice": np.int32([-(2**31), -1, 0, 1, 2**31 - 1]),
        "flags": random.random((5, 2)) < 0.5,
        "nothing": np.zeros((5, 0), np.float32),
    }
    packing = Packing(jax.tree.map(lambda x: x[0], tree))
    packed = packing.pack(tree, 5)
    assert (packed.octets.shape, packed.words.shape) == ((5, 12), (5, 5))
    for name, array in packing.unpack(packed).items():
        assert np.asarray(array).tobytes() == tree[name].tobytes()
