"""What replay costs in memory, by the compiler's and the allocator's own counts."""

import tracemalloc

import jax
import numpy as np
import pytest
from gymnasium import spaces

import upslope as up
from tests.support import drive, probes
from upslope.agents.registry import build
from upslope.core.spaces import Spaces
from upslope.envs.source import resolve
from upslope.runners.compiled import _programs
from upslope.runners.runner import Timetable
from upslope.runs import room

ATARI = Spaces.of(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(18))


def test_a_million_stacked_atari_frames_fit_in_eight_gigabytes():
    agent = build(up.DQN(replay_capacity=10**6, frame_stack=4).resolved(None), ATARI)
    assert 84 * 84 * 10**6 < room.replay_bytes(agent) < 8e9


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.exact
def test_a_compiled_run_never_copies_its_replay(prioritized):
    settings = drive.small(up.DQN, replay_capacity=10**6, prioritized=prioritized).resolved(None)
    source, timetable = resolve("CartPole-v1", None, True), Timetable.of(settings.dials(), 1)
    agent = build(settings, source.spaces)
    programs = _programs(agent, source.compiled)
    state = jax.eval_shape(programs.start, drive.root(0), timetable, None)
    memory = programs.chunk.lower(state, np.int32(1), timetable).compile().memory_analysis()
    assert memory.alias_size_in_bytes == room.replay_bytes(agent) > 4e7
    assert memory.temp_size_in_bytes < 2e5  # A copy of the smallest large part would be 260,000.


def test_saving_and_loading_make_no_second_copy(tmp_path):
    settings = drive.small(up.DQN, num_envs=1, replay_capacity=150_000, image_layout="flat")
    learner = up.Learner(
        settings, spaces.Box(0, 255, (2_000,), np.uint8), ATARI.action.gym, steps=1
    )
    tracemalloc.start()
    learner.save(tmp_path / "learner.safetensors")
    up.Learner.load(tmp_path / "learner.safetensors")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "learner.safetensors").stat().st_size / 3 > 1e8


@pytest.mark.parametrize(
    ("capacity", "options", "words"),
    [
        (10**8, {}, r"Replay would need 3\.7 GB, .* 2\.0 GB .* Lower replay_capacity"),
        (10**7, {"seeds": 10}, r"3\.7 GB \(10 copies"),
        (10**12, {}, r"3\d,\d\d\d\.\d GB .* Lower replay_capacity"),
    ],
)
def test_a_replay_that_cannot_fit_is_refused_with_its_size(capacity, options, words, monkeypatch):
    monkeypatch.setattr(room, "machine_bytes", lambda: 2e9)
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(up.DQN(replay_capacity=capacity), probes.Constant, **options)
