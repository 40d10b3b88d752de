"""A mistake in a game is named with its agent, and what a game rules out is refused with why."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from tests.support import drive, games, probes


def spoiled(change):
    """`Crowd`, whose second step's observations, rewards, two flags and infos are changed."""

    class Spoiled(games.Crowd):
        def step(self, actions):
            result = super().step(actions)
            if self.time == 2:
                change(self, *result)
            return result

    return Spoiled


MISTAKES = {
    "ant_1: the reward is nan": lambda _, o, r, *__: r.update(ant_1=np.nan),
    "ant_1: the reward must be one number": lambda _, o, r, *__: r.update(ant_1=[1, 2]),
    "ant_0 acted, and is missing from the rewards": lambda _, o, r, *__: r.pop("ant_0"),
    "ant_1: it has no observation": lambda _, o, *__: o.pop("ant_1"),
    r"observation of ant_2 has shape \(3,\)": lambda _, o, *__: o.update(ant_2=np.zeros(3)),
    "observation of ant_1": lambda _, o, *__: o.update(ant_1=np.array([np.inf, 0])),
    "ant_1: .* no legal action": lambda *x: x[5].update(ant_1={"action_mask": np.zeros(3)}),
    "ant_1: The mask .* has 2 flags": lambda *x: x[5].update(ant_1={"action_mask": np.ones(2)}),
    "ant_0 has left `agents`": lambda *x: x[3].update(ant_0=False),
    "bee is in the game, and not in its possible_agents": lambda x, *_: x.agents.append("bee"),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_check_and_train_name_the_agent(words):
    env = spoiled(MISTAKES[words])
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(drive.small(), env)
    first, *_ = up.check(env).findings
    assert first.severity == "error"
    assert re.search(words, first.message)


@pytest.mark.parametrize("change", [lambda x: 0, lambda x: 2 * x])
def test_rewards_that_are_not_accumulated_or_not_cleared_are_named(change):
    class Spoiled(games.Turns):
        def _accumulate_rewards(self):
            for agent, reward in self.rewards.items():
                self._cumulative_rewards[agent] += change(reward)

    assert "o: last() gives the reward" in str(up.check(Spoiled, env_kwargs={"toll": 1}))


def test_a_compiled_game_names_the_agent_too():
    class Spoiled(games.JaxCrowd):
        def step(self, key, state, actions):
            state, observations, rewards, *rest = super().step(key, state, actions)
            return state, observations, rewards | {"ant_1": jnp.nan}, *rest

    with pytest.raises(up.UpslopeError, match="ant_1"):
        drive.train(drive.small(), Spoiled)


@pytest.mark.parametrize("env", [games.Crowd, games.JaxCrowd])
def test_a_script_that_ignores_its_mask_is_named(env):
    players = {"ant_0": "random", "ant_1": lambda _: 1, "ant_2": "random"}
    with pytest.raises(up.UpslopeError, match=r"ant_1.*mask"):
        up.evaluate(players, env, episodes=1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"teams": {"a": ["ant_9"]}}, "Unknown agent 'ant_9'"),
        ({"teams": {"a": ["ant_0"], "b": ["ant_0"]}}, "ant_0 is in teams twice"),
        ({"teams": {"ant_0": "random"}}, "like up.Fixed"),
        ({"teams": ["ant_0"]}, "teams must map names to agents"),
        ({"teams": {"a": up.Fixed("ant_0", 3)}}, "ant_0 must be played by"),
        ({"teams": {"a": up.Fixed(["ant_0", "ant_1", "ant_2"], "random")}}, "none would learn"),
        ({"env": games.Signal, "teams": {"a": ["speaker", "pusher"]}}, "Split the team"),
        ({"env": games.Signal, "agent": drive.small(up.DQN)}, "The team pusher"),
        ({"env": games.Alone, "addons": [up.SelfPlay()]}, "at least two learning agents"),
        ({"env": probes.Constant, "addons": [up.SelfPlay()]}, "this is none"),
        ({"env": probes.Constant, "teams": {"a": ["b"]}}, "this is none"),
        ({"addons": [up.CostLimit("time", 1)]}, "A game cannot take CostLimit: "),
        ({"agent": drive.small(critic_only=["stat"])}, "Did you mean 'state'"),
        ({"agent": up.DiCE(drive.small(), size=2)}, "cannot take DiCE: "),
        ({"runner": up.Ray(2, mode="async")}, "only in the mode sync"),
        ({"runner": up.Devices(2)}, "cannot take Devices: "),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(options, words):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(**{"agent": drive.small(), "env": games.Crowd} | options)


def test_tools_for_one_agent_refuse_a_game_with_the_reason():
    with pytest.raises(up.UpslopeError, match="depends on the other agents"):
        up.tune(drive.small(), games.Turns, steps=128, trials=1, progress=False)
    with pytest.raises(up.UpslopeError, match="experience of one agent"):
        up.collect(lambda _: 0, games.Turns, episodes=1)
    data = up.collect(lambda _: 0, probes.Constant, episodes=1)
    with pytest.raises(up.UpslopeError, match="experience of one agent"):
        drive.train(drive.small(), games.Turns, data=data)
    with pytest.raises(up.UpslopeError, match="A game cannot take Hindsight: "):
        drive.train(drive.small(up.DQN), games.Turns, addons=[up.Hindsight()])


def test_every_agent_needs_a_player():
    with pytest.raises(up.UpslopeError, match="Nothing plays o"):
        up.evaluate({"x": "random"}, games.Turns)
