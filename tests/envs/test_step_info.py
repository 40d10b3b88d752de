"""Chosen `info` values reach rollouts and losses, each from the step of its own row."""

import contextlib
import os
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import upslope as up
from tests.support import drive, probes
from upslope.core.counter import Counter
from upslope.envs.spec import resolve
from upslope.runners import collect_scan
from upslope.runners.base import Keys
from upslope.runners.collect_loop import Collector

KEYS = "cost", "limits/odd"
SHAPE = 8, 2


def info_at(time):
    """A function of the observation that comes with it. A reset's cost is 0.5."""
    return {"cost": 10 * time + 0.5, "limits": {"odd": time % 2 == 1}}


class Costly(probes.Counter):
    def __init__(self, limit=3, spoil=lambda info: info):
        super().__init__(limit)
        self.spoil, self.info = spoil, {}

    def reset(self, *, seed=None, options=None):
        self.info.update(info_at(0))  # The dict of the last step is reused.
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        *result, _ = super().step(action)
        self.info.update(info_at(self.time))
        return *result, self.spoil(self.info) if self.time == 2 else self.info


class JaxCostly(probes.JaxCounter):
    def __init__(self, spoil=lambda info: info):
        super().__init__(3)
        self.spoil = spoil

    def reset(self, key):
        return *super().reset(key)[:2], info_at(0)

    def step(self, key, state, action):
        time, *result, _ = super().step(key, state, action)
        return time, *result, self.spoil(info_at(time))


class Idle:
    """An actor that always takes action 0."""

    def init_carry(self, num_envs):
        return ()

    def act(self, snapshot, carry, timestep, key, *, explore):
        return np.zeros(len(timestep.first), np.int32), carry, {}


def agent_for(source, keys):
    return SimpleNamespace(actor=Idle(), spaces=source.spaces, rollout_shape=SHAPE, info_keys=keys)


def looped(env, keys=KEYS, **opening):
    source = resolve(env, None, None)
    with contextlib.closing(source.open(SHAPE[1], **opening)) as batch:
        collector = Collector(agent_for(source, keys), batch, seed=0)
        return collector.collect(
            lambda carry, timestep, t: Idle().act(None, carry, timestep, None, explore=True),
            lambda: False,
        )


def scanned(env, keys=KEYS):
    source = resolve(env, None, None)
    agent = agent_for(source, keys)

    @jax.jit
    def collect(root):
        random = Keys.of(root, Counter.of(0))
        state = collect_scan.init_env_state(agent, source.compiled, random.init)
        rollout = collect_scan.collect(agent, source.compiled, None, state, random)[1]
        return rollout, collect_scan.find_invalid(source.spaces, rollout)

    rollout, invalid = jax.device_get(collect(drive.root(0)))
    collect_scan.check_values(invalid, SHAPE, 0)
    return rollout


def assert_aligned(rollout):
    time = rollout.obs[..., 0] + 1
    assert rollout.truncated.any()
    assert {key: (x.dtype, x.shape) for key, x in rollout.info.items()} == dict.fromkeys(
        KEYS, (np.float32, SHAPE)
    )
    assert np.array_equal(rollout.info["cost"], 10 * time + 0.5)
    assert np.array_equal(rollout.info["limits/odd"], time % 2)


def vector(mode=AutoresetMode.NEXT_STEP, make=Costly):
    return SyncVectorEnv([partial(Costly, 2), make], autoreset_mode=mode)


ENVS = {
    "sync": Costly,
    "jax": JaxCostly,
    **{mode.name: partial(vector, mode) for mode in AutoresetMode},
    "with reset steps": lambda: gym.vector.VectorWrapper(vector()),
}


@pytest.mark.parametrize("kind", ENVS)
def test_each_row_has_the_info_of_its_own_step(kind):
    assert_aligned(looped(ENVS[kind]).rollout)
    assert looped(ENVS[kind], keys=()).rollout.info is None


def test_the_compiled_collector_does_the_same():
    assert_aligned(scanned(JaxCostly))
    assert scanned(JaxCostly, keys=()).info is None


def test_gymnax_gives_the_info_of_the_step_that_it_resets_on():
    class LikeGymnax:
        default_params = step_env = is_truncated = None

        def observation_space(self, params):
            return probes.UNIT

        def action_space(self, params):
            return SimpleNamespace(n=2, sample=lambda key: 0)

        def reset(self, key, params):
            return jnp.zeros(1), jnp.int32(0)

        def step(self, key, state, action, params):
            time = state + 1
            info = {**info_at(time), "final_observation": jnp.float32(time)[None]}
            return jnp.float32(time % 3)[None], time % 3, 1.0, False, time == 3, info

    assert_aligned(scanned(LikeGymnax))


def crashing_once(folder, crash):
    def spoil(info):
        with contextlib.suppress(FileExistsError):
            os.mkdir(f"{folder}/crashed")  # noqa: PTH102
            crash()
        return info

    return partial(Costly, spoil=spoil)


@pytest.mark.parametrize("kind", ["sync", "vector", "dead worker"])
def test_rows_stay_aligned_around_a_crash(tmp_path, kind):
    workers = 2 * (kind == "dead worker")
    env = crashing_once(tmp_path, partial(os._exit, 1) if workers else lambda: 1 / 0)
    env = partial(vector, make=env) if kind == "vector" else env
    collected = looped(env, workers=workers, restarts=1)
    assert collected.restarts == 1
    assert_aligned(collected.rollout)


def without_cost(info):
    return {"limits": info["limits"]}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("limit", [2, 3])
def test_a_key_that_only_another_environment_has_is_missing(mode, limit):
    message = r'step 2: in environment 1, info\["cost"\] is missing.*info: limits/odd\.$'
    with pytest.raises(up.UpslopeError, match=message):
        looped(vector(mode, partial(Costly, limit, without_cost)))


def test_same_step_mode_never_falls_back_on_the_info_of_the_reset():
    class NoFinalInfo(gym.vector.VectorWrapper):
        def step(self, actions):
            *result, info = self.env.step(actions)
            return *result, {key: x for key, x in info.items() if "final_info" not in key}

    with pytest.raises(up.UpslopeError, match=r'needs info\["final_info"\], to read cost'):
        looped(NoFinalInfo(vector(AutoresetMode.SAME_STEP)))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300, None, "1", np.ones(2), {"a": 1}])
def test_a_value_must_be_one_finite_number_and_is_no_crash(value):
    env = partial(Costly, spoil=lambda info: {**info, "cost": value})
    message = r'^Environment 0, at its step 2: info\["cost"\] is .*limits/odd'
    with pytest.raises(up.UpslopeError, match=message):
        looped(env, restarts=5)


def test_an_empty_info_lacks_every_key():
    with pytest.raises(up.UpslopeError, match=r'info\["cost"\] is missing.*info: none'):
        looped(probes.Counter)


@pytest.mark.parametrize("collect", [scanned, looped])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (without_cost, r'JAX environment.*info\["cost"\] is missing.*info: limits/odd'),
        (lambda info: {**info, "cost": jnp.ones(2)}, r'info\["cost"\] is .*one finite number'),
        (
            lambda info: {**info, "cost": 1 / (info["cost"] - 20.5)},
            r'Environment 0 returned a non-finite info\["cost"\] .* at its step 2\.',
        ),
    ],
)
def test_a_jax_environment_is_checked_too(collect, spoil, message):
    with pytest.raises(up.UpslopeError, match=message):
        collect(partial(JaxCostly, spoil))


def test_ray_workers_rollouts_are_joined_and_cut_with_their_info():
    pytest.importorskip("ray")
    from upslope.runners.ray.runner import _columns, joined_columns

    rollout = looped(ENVS["SAME_STEP"]).rollout._replace(carry=np.arange(2))
    drive.assert_trees_close(_columns(joined_columns([rollout] * 2), slice(2, 4)), rollout)


@pytest.mark.parametrize(("kind", "env"), [(up.PPO, JaxCostly), (up.DQN, Costly)])
def test_a_loss_reads_the_info_of_its_rows(kind, env):
    def mismatch(net, batch):
        """1 on every row whose cost is right, and more on any other."""
        return 1 + abs(batch.info["cost"] - (10 * (batch.obs[..., 0] + 1) + 0.5))

    loss = up.Loss("mismatch", mismatch, info=["cost"])
    with pytest.warns(up.UpslopeWarning, match="trains nothing"):
        run = drive.train(drive.small(kind), env, addons=[loss])
    values = [x for row in run.history for name, x in row.items() if name.endswith("/mismatch")]
    assert values
    assert values == pytest.approx([1] * len(values))
