"""Runners know nothing about agents: a fake one that only counts goes through each."""

import contextlib
import functools
import itertools
import threading
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.core.counter import Counter
from upslope.core.spaces import Spaces
from upslope.envs.spec import resolve
from upslope.registry import build
from upslope.runners.base import Abandoned, Schedules
from upslope.runners.compiled import CompiledRunner, _programs
from upslope.runners.devices import Placement
from upslope.runners.host import HostRunner


@dataclass(frozen=True)
class Counting:
    spaces = Spaces.of(probes.UNIT, probes.Constant.action_space)
    rollout_shape, info_keys = (4, 3), ()
    actor = property(lambda self: self)

    def init(self, key, hyperparameters, snapshot=None):
        return jnp.int32(0)

    def snapshot(self, state):
        return state

    def policies(self, state):
        return [state]

    def init_carry(self, num_envs):
        return np.zeros(num_envs, np.int32)

    def act(self, snapshot, carry, timestep, key, *, explore):
        return carry * 0, carry + 1, {"acted": carry, "version": carry * 0 + snapshot}

    def init_replay(self):
        return None

    def learn(self, state, replay, rollout, hyperparameters, key, *, by_item):
        metrics = {
            "carry": rollout.carry[0],
            "acted": rollout.extras["acted"][-1, 0],
            "version": rollout.extras["version"].min(),
            "rate": hyperparameters["rate"],
        }
        return state + 1, replay, metrics


def counting_runner(kind, iterations, agent=Counting):
    schedules = Schedules.of({"rate": up.Linear(8, 0, 0.5)}, iterations)
    if kind == "host":
        return HostRunner(
            agent(), lambda: resolve(probes.Constant, None, None).open(3), schedules, Placement()
        )
    env = resolve(probes.JaxConstant, None, None).compiled
    return CompiledRunner(agent(), env, schedules, Placement(), vmap=kind == "vmap")


def advance(runner, states, iterations):
    runner.prepare(range(len(states)), states, 0)
    results = []
    for _ in range(iterations):
        chunks = list(runner.advance(states, [1] * len(states), lambda: False))
        states = [chunk.state for chunk in chunks]
        results.append(chunks[-1].measures)
    return states[-1], results


@pytest.mark.parametrize("kind", ["host", "threads", "vmap"])
def test_carries_snapshots_hyperparameters_and_episodes_pass_through(kind):
    with contextlib.closing(counting_runner(kind, 8)) as runner:
        _, results = advance(runner, [runner.start(seed, None) for seed in (0, 1)], 6)
    seen = {
        name: [x[name][0, 1] for x in results] for name in ("carry", "acted", "version", "rate")
    }
    assert seen == {
        "carry": [0, 4, 8, 12, 16, 20],
        "acted": [3, 7, 11, 15, 19, 23],
        "version": [0, 1, 2, 3, 4, 5],
        "rate": [8, 6, 4, 2, 0, 0],
    }
    assert results[1]["episode/return"].tolist() == [[3, 5, 0]]


@pytest.mark.parametrize("kind", ["host", "threads"])
@pytest.mark.parametrize("start", [2**31 - 2, 2**32 - 2])
def test_the_clock_keeps_rising(kind, start):
    with contextlib.closing(counting_runner(kind, 4 * start)) as runner:
        state = runner.start(0, None)._replace(iteration=Counter.of(start))
        state, results = advance(runner, [state], 4)
    assert int(state.iteration) == start + 4
    assert results[-1]["rate"][0, 1] == pytest.approx(4)


def test_a_seed_learns_while_the_next_collects_and_keeps_that_when_the_run_stops():
    collecting, overlaps = threading.Event(), []

    class Waiting(Counting):
        def learn(self, *given, **options):
            jax.debug.callback(lambda: overlaps.append(collecting.wait(20)))
            return super().learn(*given, **options)

    def stopping():
        if next(steps) == Counting.rollout_shape[0]:  # The second seed's first step.
            collecting.set()
        return collecting.is_set()

    steps = itertools.count()
    with contextlib.closing(counting_runner("host", 8, Waiting)) as runner:
        states = [runner.start(seed, None) for seed in (0, 1)]
        runner.prepare((0, 1), states, 0)
        chunks = runner.advance(states, [1, 1], stopping)
        assert next(chunks).state.agent == 1
        with pytest.raises(Abandoned):
            next(chunks)
    assert overlaps == [True]


def cartpole_runner(settings, **options):
    source = resolve("CartPole-v1", None, True)
    schedules = Schedules.of(settings.schedules(), 20)
    return CompiledRunner(
        build(settings, source.spaces), source.compiled, schedules, Placement(), **options
    )


@pytest.mark.exact
def test_results_do_not_depend_on_where_chunks_are_cut():
    finals = []
    with contextlib.closing(cartpole_runner(drive.small())) as runner:
        for cuts in ([12], [1, 0, 7, 4]):
            state = runner.start(0, None)
            for count in cuts:
                state = next(runner.advance([state], [count], lambda: False)).state
            finals.append(state)
    drive.assert_trees_close(*finals)


@pytest.mark.integration
@pytest.mark.parametrize("kind", drive.quick_only([up.DQN, up.PPO], up.DQN))
def test_seeds_under_vmap_follow_their_solo_runs(kind, monkeypatch):
    monkeypatch.setattr("upslope.runners.compiled._PROFILE_AFTER_SECONDS", 0)
    finals, settings = [], drive.small(kind).resolved(None)
    for vmap in (True, False):
        with contextlib.closing(cartpole_runner(settings, vmap=vmap)) as runner:
            states = [runner.start(seed, None) for seed in (0, 1)]
            for counts in ([2, 2], [3, 3], [2, 1], [1, 1]):
                chunks = list(runner.advance(states, counts, lambda: False))
                states = [x.state for x in chunks]
            finals.append([(x.state.detached(), x.measures) for x in chunks])
            assert all(x.seconds.keys() == {"env", "act", "learn"} for x in chunks)
    drive.assert_trees_close(*finals, 1e-3)


def test_stacked_seeds_are_saved_and_resumed(monkeypatch, tmp_path):
    stacking = functools.partial(CompiledRunner, vmap=True)
    monkeypatch.setattr("upslope.training.make_runner.CompiledRunner", stacking)
    agent = drive.small(up.DQN, learning_rate=1e-3, epsilon=0.5)
    train = functools.partial(drive.train, agent, "CartPole-v1", seeds=2)
    whole = train(steps=256)
    train(steps=128, out=tmp_path)
    for start in (tmp_path, train(steps=128)):
        resumed = drive.resume(start, steps=256)
        assert all(map(drive.same_weights, resumed.policies, whole.policies))
    assert not drive.same_weights(*whole.policies)


def test_the_program_does_not_grow_with_loop_counts():
    sizes = []
    for epochs, rollout_steps in ((2, 16), (1_000, 1_024)):
        settings = drive.small(epochs=epochs, rollout_steps=rollout_steps)
        source = resolve("CartPole-v1", None, True)
        programs = _programs(build(settings, source.spaces), source.compiled)
        schedules = Schedules.of(settings.schedules(), 1)
        state = programs.start.jitted.eval_shape(drive.root(0), schedules, None)
        sizes.append(programs.chunk.lower(state, np.int32(1), schedules).as_text().count("\n"))
    assert sizes[1] < 1.05 * sizes[0]
