"""What replay costs in memory, by the compiler's and the allocator's own counts."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import upslope as up
from tests.support import drive, probes
from upslope.core.spaces import Spaces
from upslope.envs.spec import resolve
from upslope.io import container
from upslope.registry import build
from upslope.runners.base import Schedules
from upslope.runners.compiled import _programs
from upslope.training import memory_check

ATARI = Spaces.of(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(18))


def test_a_million_stacked_atari_frames_fit_in_eight_gigabytes():
    agent = build(up.DQN(replay_capacity=10**6, frame_stack=4).resolved(None), ATARI)
    assert 84 * 84 * 10**6 < memory_check.replay_bytes(agent) < 8e9


@pytest.mark.integration
@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.exact
def test_a_compiled_run_never_copies_its_replay(prioritized):
    settings = drive.small(up.DQN, replay_capacity=10**6, prioritized=prioritized).resolved(None)
    source, schedules = resolve("CartPole-v1", None, True), Schedules.of(settings.schedules(), 1)
    agent = build(settings, source.spaces)
    programs = _programs(agent, source.compiled)
    state = programs.start.jitted.eval_shape(drive.root(0), schedules, None)
    memory = programs.chunk.lower(state, np.int32(1), schedules).compile().memory_analysis()
    assert memory.alias_size_in_bytes == memory_check.replay_bytes(agent) > 4e7
    assert memory.temp_size_in_bytes < 2e5  # A copy of the smallest large part would be 260,000.


@pytest.mark.slow
@pytest.mark.parametrize("used", [1, 0.3])
def test_saving_and_loading_make_no_second_copy(used, tmp_path):
    replay = {"frames": jnp.ones((40_000, 7_056), jnp.uint8).at[int(40_000 * used) :].set(0)}
    path, blank = tmp_path / "checkpoint.safetensors", jax.tree.map(jnp.zeros_like, replay)
    address = blank["frames"].unsafe_buffer_pointer()
    tracemalloc.start()
    container.save(path, "checkpoint", {}, {}, replay)
    loaded = container.read(path, "checkpoint").restore_into(blank)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < replay["frames"].nbytes / 4
    assert loaded["frames"].unsafe_buffer_pointer() == address
    assert np.array_equal(loaded["frames"], replay["frames"])
    assert path.stat().st_size == pytest.approx(used * replay["frames"].nbytes, rel=0.2)


@pytest.mark.parametrize(
    ("capacity", "options", "words"),
    [
        (10**8, {}, r"Replay would need 3\.7 GB, .* 2\.0 GB .* Lower replay_capacity"),
        (10**7, {"seeds": 10}, r"3\.7 GB \(10 copies"),
        (10**12, {}, r"37,000\.0 GB .* Lower replay_capacity"),
    ],
)
def test_a_replay_that_cannot_fit_is_refused_with_its_size(capacity, options, words, monkeypatch):
    monkeypatch.setattr(memory_check, "usable_bytes", lambda: 2e9)
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(up.DQN(replay_capacity=capacity), probes.Constant, **options)
