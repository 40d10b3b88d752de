"""Sharding changes where the work is done, and not the result. SGD shows what Adam would hide."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import upslope as up
from tests.support import drive, probes, processes
from upslope import rules
from upslope.envs.spec import resolve
from upslope.inference.policy import parts_of
from upslope.registry import build
from upslope.runners.base import Schedules
from upslope.runners.compiled import CompiledRunner, _programs
from upslope.runners.devices import Placement

clipped = functools.partial(rules.descend, optax.sgd(1.0), max_norm=0.05)
fused = functools.partial(clipped, against="sure", scope="actor")
RULES = {
    "global clip": clipped(),
    "per-tensor clip": clipped(per_tensor=True),
    "bisector": fused(fuse=rules.bisector),
    "elementwise": fused(fuse=functools.partial(rules.bisector, elementwise=True)),
    "pcgrad": fused(fuse=rules.pcgrad),
    "upgrad": fused(fuse=rules.upgrad),
    "trust region": rules.trust_region(),
}


class Uneven(probes.Lottery):
    """Each copy has its own offset and pay, so every shard has other statistics."""

    def reset(self, *, seed=None, options=None):
        self.copy = self.copy if seed is None else seed % 4
        return super().reset(seed=seed)

    def observe(self):
        return super().observe() + self.copy

    def pay(self, action):
        return super().pay(action) * 3**self.copy


@pytest.fixture(scope="module")
def start():
    """A policy some way from its zeros, so that every layer has a gradient."""
    return drive.train(drive.small(learning_rate=0.01), Uneven).policy


@pytest.mark.integration
@pytest.mark.parametrize("name", drive.quick_only(RULES, "global clip"))
def test_one_batch_gives_the_same_weights_on_one_two_and_four_devices(name, start):
    sure = up.Loss("sure", lambda net, batch: net.policy().entropy(), weight=0.3)
    options = {"steps": 64, "init": start, "addons": [up.UseRule("main", RULES[name]), sure]}
    settings = drive.small(clip_range=1e-3)
    one, *more = (drive.train(settings, Uneven, runner=up.Devices(n), **options) for n in (1, 2, 4))
    (row,) = drive.untimed(one.history)
    assert row.get("main/clipped_share", row.get("main/accepted")) == 1
    assert row["policy/clipped_share"] > 0
    for run in more:
        drive.assert_trees_close(drive.weights(run.policy), drive.weights(one.policy), 1e-5)
        assert run.history[0]["policy/clipped_share"] == row["policy/clipped_share"]


@pytest.mark.integration
def test_environments_and_minibatches_are_really_split():
    settings, source = (
        drive.small(num_envs=12, minibatch_size=96),
        resolve("CartPole-v1", None, True),
    )
    agent, schedules = build(settings, source.spaces), Schedules.of(settings.schedules(), 1)
    placement = Placement(4)
    with contextlib.closing(CompiledRunner(agent, source.compiled, schedules, placement)) as runner:
        state = next(runner.advance([runner.start(0, None)], [1], lambda: False)).state
    assert [shard.data.shape for shard in state.env_state.timestep.obs.addressable_shards] == [
        (3, 4)
    ] * 4
    lower = _programs(agent, source.compiled).chunk.lower
    program = placement.call(lower, state, np.asarray(1, np.int32), schedules).compile().as_text()
    hidden_layers = set(re.findall(r"f32\[(?:1,)?(\d+),16\]\S* tanh", program))
    assert {"3", "24"} <= hidden_layers
    assert not {"12", "96"} & hidden_layers


@pytest.mark.exact
@pytest.mark.slow
def test_a_sharded_run_resumes_exactly_and_on_other_counts(tmp_path):
    options = {"agent": drive.small(), "env": "CartPole-v1", "runner": up.Devices(2), "seeds": 2}
    whole = drive.train(**options, eval_every=128)
    drive.train(**options, out=tmp_path, callback=lambda row: row["steps"] == 128)
    resumed = drive.resume(tmp_path)
    assert all(map(drive.same_weights, resumed.policies, whole.policies))
    assert drive.resume(tmp_path, steps=512, runner=up.Devices(1)).steps == 512
    step = jax.jit(whole.policy.step)
    assert step(whole.policy.init_carry(1), jnp.zeros((1, 4)), jnp.ones(1))[0].shape == (1,)


@pytest.mark.parametrize(
    ("changes", "count", "words"),
    [
        ({}, 3, "cannot share 4 environments or 32 rows .* Counts that would: 1, 2, 4\\."),
        ({"minibatch_size": 22}, 4, "share 22 rows per minibatch .* Counts that would: 1, 2\\."),
        ({"memory": "gru"}, 4, "2 windows per minibatch"),
        ({"num_envs": 8}, 8, "JAX has 4. Start Python with JAX_NUM_CPU_DEVICES=8"),
        ({}, 0, "from 1 to 256"),
        ({}, 1.5, "whole number"),
    ],
)
def test_a_count_that_cannot_work_is_refused(changes, count, words):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(drive.small(**changes), "CartPole-v1", runner=up.Devices(count))


@pytest.mark.integration
def test_the_command_line_creates_cpu_devices(tmp_path):
    arguments = "train a2c CartPole-v1 --steps 64 --hidden 4 --devices 2 --eval-every none --out"
    process = processes.python("-m", "upslope", *arguments.split(), tmp_path)
    assert "over 2 devices" in process.communicate()[1]
    assert process.returncode == 0


def test_an_init_policy_does_not_move_the_run_to_its_device():
    trained = parts_of(drive.train(drive.small(), "CartPole-v1").policy)
    elsewhere = up.Policy(
        trained._replace(snapshot=jax.device_put(trained.snapshot, jax.devices()[1]))
    )
    run = drive.train(drive.small(), "CartPole-v1", init=elsewhere)
    assert jax.tree.leaves(parts_of(run.policy).snapshot)[0].devices() == {jax.devices()[0]}
