"""Every agent, add-on, runner and kind of space, with and without memory and masks.

`make support-table` traces them all and writes docs/support.md from what came out.
"""

import contextlib
import functools
import itertools
import random
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium import spaces

import upslope as up
from tests.support import drive
from upslope.core.sharding import AXIS
from upslope.core.transitions import Rollout, StepResult
from upslope.envs.spec import resolve
from upslope.registry import ONLINE_AGENTS, all_schedules, build
from upslope.runners.base import Schedules
from upslope.runners.compiled import _Programs as CompiledPrograms
from upslope.runners.host import _Programs as HostPrograms

PAGE = Path(__file__).parents[2] / "docs" / "support.md"
VECTOR, CHOICE, NUMBERS = spaces.Box(-1, 1, (3,)), spaces.Discrete(3), spaces.Box(-2, 2, (2,))
NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (5, 5, 1), np.uint8), rest=spaces.Tuple([VECTOR, CHOICE])
)
SPACES = {
    "Discrete": (VECTOR, CHOICE),
    "Box": (VECTOR, NUMBERS),
    "Nested discrete": (NESTED, spaces.Dict(a=CHOICE, b=spaces.MultiBinary(2))),
    "Nested Box": (NESTED, spaces.Dict(a=NUMBERS, b=spaces.Box(0, 1, ()))),
    "Mixed": (VECTOR, spaces.Dict(a=CHOICE, b=NUMBERS)),
}
MASKS = {"Discrete": np.array([True, False, True])}
MASKS |= {name: {"a": MASKS["Discrete"], "b": None} for name in ("Nested discrete", "Mixed")}
ADDONS = {
    "None": lambda _: [],
    "Loss": lambda _: [
        up.Loss("own", lambda net, _: sum(map(jnp.sum, jax.tree.leaves(net.params))))
    ],
    "UseRule": lambda phase: [up.UseRule(phase, optax.sgd(1e-3))],
    "Auxiliary": lambda _: [
        up.Auxiliary(autoencoder=1, forward=1, inverse=1, slowness=1, diversity=1, probes="reward")
    ],
    "Prune": lambda _: [up.Prune(sparsity=0.5, ramp_share=0.1)],
    "Curiosity": lambda _: [up.Curiosity(kind="both", hidden=(8,), features=4)],
    "CostLimit": lambda _: [up.CostLimit("cost", 1)],
}
RUNNERS = "compiled", "host", "devices"


class Case(NamedTuple):
    agent: str
    addon: str
    space: str
    memory: str | None
    runner: str
    mask: bool

    def settings(self):
        defaults = ONLINE_AGENTS[self.agent]
        base = drive.small(type(defaults.member), memory=self.memory, memory_size=4, memory_steps=8)
        return (base if defaults.member is defaults else up.DiCE(base, 2)).resolved(None)

    def addons(self):
        has_main = ONLINE_AGENTS[self.agent].member.name in (
            "ppo",
            "a2c",
            "impala",
            "a3c",
            "dqn",
            "pqn",
        )
        return ADDONS[self.addon]("main" if has_main else "actor")

    def env(self):
        kind = Noise if self.runner == "host" else JaxNoise
        return functools.partial(kind, self.space, self.mask)


CASES = [
    case
    for values in itertools.product(
        ONLINE_AGENTS, ADDONS, SPACES, (None, "gru"), RUNNERS, (False, True)
    )
    if (case := Case(*values)).space in MASKS or not case.mask
]


class Noise(gym.Env):
    """Shows noise, and pays -1 for the action that a mask rules out."""

    def __init__(self, space, mask):
        self.observation_space, self.action_space = SPACES[space]
        self.info = {"cost": 1.0} | ({"action_mask": MASKS[space]} if mask else {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(self.np_random.random()), self.info

    def observe(self, level):
        vector = level * np.ones(3, np.float32)
        if self.observation_space is VECTOR:
            return vector
        image = (255 * level * np.ones((5, 5, 1), np.float32)).astype(np.uint8)
        return {"image": image, "rest": (vector, 1 * (level > 0.5))}

    def pay(self, action):
        return -1.0 * (jax.tree.leaves(action)[0] == 1).all()

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return (
            self.observe(self.np_random.random()),
            self.pay(action),
            False,
            self.time == 5,
            self.info,
        )


class JaxNoise(up.JaxEnv):
    __init__, observe, pay = Noise.__init__, Noise.observe, Noise.pay

    def reset(self, key):
        return 0, self.observe(jax.random.uniform(key)), self.info

    def step(self, key, time, action):
        obs = self.observe(jax.random.uniform(key))
        return time + 1, obs, self.pay(action), False, time == 4, self.info


@functools.cache
def refusal(agent, addon, space, memory):
    """Why a combination cannot be built, if it cannot. No runner or mask has a say."""
    try:
        built(Case(agent, addon, space, memory, "compiled", False))
    except up.UpslopeError as error:
        return str(error)
    return None


def built(case):
    return build(case.settings(), resolve(case.env(), None, None).spaces, case.addons())


class TracedOnce:
    """An agent whose own functions are not traced again for each runner and mask."""

    def __init__(self, agent):
        self.agent, self.init = agent, jax.jit(agent.init)
        self.learn = jax.jit(agent.learn, static_argnames="by_item")

    def __getattr__(self, name):
        return getattr(self.agent, name)


def trace(case, agent):
    """Trace the runner's programs, whose state must come out as it went in."""
    schedules = Schedules.of(all_schedules(case.settings(), case.addons()), 1)
    programs = CompiledPrograms(
        agent, resolve(JaxNoise(case.space, case.mask), None, None).compiled
    )
    state = programs.start.jitted.eval_shape(drive.root(0), schedules, None)
    if case.runner == "host":
        timestep, carry = state.env_state.timestep, state.env_state.carry
        programs, state = HostPrograms(agent), state._replace(env_state=None)
        snapshot = agent.snapshot(state.agent)
        act = functools.partial(agent.actor.act, explore=True)
        action, _, extras = jax.eval_shape(act, snapshot, carry, timestep, drive.key())
        info = dict.fromkeys(agent.info_keys, timestep.last_reward) or None
        row = (
            timestep,
            action,
            extras,
            StepResult(timestep.last_reward, timestep.first, timestep.first, *timestep[:2], info),
        )
        rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((16, *x.shape), x.dtype), row)
        after = programs.learn.trace(state, Rollout.of(rows, carry), schedules).out_info.state
    else:
        mesh = jax.make_mesh((2,), (AXIS,), (jax.sharding.AxisType.Auto,))
        with jax.set_mesh(mesh) if case.runner == "devices" else contextlib.nullcontext():
            after = programs.chunk.trace(state, np.int32(1), schedules).out_info.state
    before, after = (jax.tree.map(lambda x: (x.shape, x.dtype), x) for x in (state, after))
    assert before == after, case


def traced(name):
    """For each of an agent's cases: why it is refused, or `None` once it has been traced."""
    results = {}
    own = (case for case in CASES if case.agent == name)
    for key, cases in itertools.groupby(own, lambda case: case[:4]):
        results |= (found := dict.fromkeys(cases, refusal(*key)))
        if not refusal(*key):
            agent = TracedOnce(built(next(iter(found))))
            for case in found:
                trace(case, agent)
        jax.clear_caches()
    return results


def row(name, results):
    """An agent's line of the table, which must say all that the results do."""
    works = [case for case, reason in results.items() if not reason]
    kinds = [{getattr(case, field) for case in works} for field in Case._fields]
    assert works == [x for x in results if all(map(set.__contains__, kinds, x))]
    _, addons, space_kinds, memories, runners, masks = kinds
    flags = [x in space_kinds for x in SPACES] + ["gru" in memories]
    flags += [True in masks, *(x in addons for x in [*ADDONS][1:]), runners == {*RUNNERS}]
    return f"| `{name}` | {' | '.join('yes' if flag else 'no' for flag in flags)} |"


def covering():
    """Cases among which any two values meet that can."""
    left = [case for case in CASES if not refusal(*case[:4])]
    random.Random(0).shuffle(left)
    pairs = {case: set(itertools.combinations(enumerate(case), 2)) for case in left}
    unmet, chosen = set().union(*pairs.values()), []
    while unmet:
        chosen.append(max(left, key=lambda case: len(pairs[case] & unmet)))
        unmet -= pairs[chosen[-1]]
    return chosen


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    lines = PAGE.read_text().splitlines()
    rule = next(i for i, line in enumerate(lines) if line.startswith("|---"))
    rows = [row(name, traced(name)) for name in ONLINE_AGENTS]
    PAGE.write_text("\n".join([*lines[: rule + 1], *rows, *lines[lines.index("", rule) :], ""]))
