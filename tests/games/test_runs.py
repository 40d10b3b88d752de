"""Teams, fixed players and self-play, with seeds, workers, files and resuming."""

import functools

import jax
import numpy as np
import pytest
from gymnasium import spaces

import upslope as up
from examples.reinforce import Reinforce
from tests.io.test_format_1 import fixture
from tests.support import drive, games
from upslope.inference.policy import parts_of
from upslope.runners.game import GameRunner

OBS = np.array([1, 1], np.float32)


def teams_of(run):
    return {name: list(members) for name, members in parts_of(run.policy).game.teams}


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    return drive.train(
        drive.small(), games.Crowd, steps=384, out=tmp_path_factory.mktemp("a") / "b"
    )


def test_agents_with_equal_spaces_share_a_policy_that_is_told_which_they_are(crowd):
    assert teams_of(crowd) == {"ant": ["ant_0", "ant_1", "ant_2"]}
    assert crowd.agents["ant_1"].observation_space == games.SEEN
    own = [x.probabilities(OBS, True) for x in crowd.agents.values()]
    assert not np.allclose(own[0], own[1], atol=1e-6)
    shared = crowd.policy.teams["ant"].probabilities({"observation": OBS, "agent_id": 2}, True)
    assert shared == pytest.approx(own[2])
    assert [row["steps"] for row in crowd.history] == [192, 384]
    row = crowd.history[-1]
    assert [row[f"episode/return/ant_{i}"] for i in range(3)] == [2, 4, 4]
    assert (row["episode/decisions/ant_0"], row["info/ant_1/time"]) == (2, 4)
    assert row["episode/return"] == pytest.approx(10 / 3)


def test_policies_are_saved_joint_or_by_agent_and_need_their_masks(crowd, tmp_path):
    own = crowd.agents["ant_1"]
    own.save(tmp_path / "one.safetensors")
    for loaded in up.load(crowd.path).agents["ant_1"], up.load(tmp_path / "one.safetensors"):
        assert (loaded.probabilities(OBS, True) == own.probabilities(OBS, True)).all()
        assert loaded.value(OBS, True) == own.value(OBS, True)
        assert loaded.act(OBS, mask=[0, 1, 0]) == 1
        with pytest.raises(up.UpslopeError, match="mask"):
            loaded.act(OBS)
    with pytest.raises(up.UpslopeError, match=r'policy.agents\["ant_0"\]'):
        crowd.policy.act(OBS)


@pytest.mark.integration
@pytest.mark.exact
def test_seeds_and_workers_change_no_weight(crowd):
    several = drive.train(drive.small(), games.Crowd, steps=384, seeds=2, env_workers=2)
    assert drive.same_weights(several.policies[0], crowd.policy)
    assert not drive.same_weights(*several.policies)


@pytest.mark.integration
def test_an_instance_a_file_and_ids_are_games():
    assert teams_of(drive.train(drive.small(num_envs=None), games.Turns())) == {"x": ["x", "o"]}
    named = {
        f"{games.__file__}:Turns": ["x", "o"],
        "classic/tictactoe-v3": ["player_1", "player_2"],
        "mpe2:mpe/simple_speaker_listener-v4": ["speaker_0", "listener_0"],
        "pgx/tic_tac_toe": ["player_0", "player_1"],
    }
    for name, agents in named.items():
        assert list(up.evaluate("random", name, episodes=2).agents) == agents


def test_a_run_starts_from_a_joint_policy(crowd):
    run = drive.train(drive.small(learning_rate=0), games.Crowd, init=crowd.policy, steps=192)
    ours, theirs = (parts_of(x.agents["ant_0"]).snapshot.params for x in (run, crowd))
    drive.assert_trees_close(ours, theirs)
    with pytest.raises(up.UpslopeError, match="init must be the joint policy"):
        drive.train(drive.small(), games.Crowd, init=crowd.agents["ant_0"])


def test_a_crashed_game_is_rebuilt_and_its_open_rows_are_truncated():
    class Fragile(games.Crowd):
        episodes = 0

        def step(self, actions):
            self.episodes += not self.time
            if self.episodes == 4 and self.time == 3:
                raise OSError("lost the server")
            return super().step(actions)

    with games.rollouts() as seen:
        drive.train(drive.small(), Fragile, steps=600, env_restarts=100)
    ends = {row[:2] for row in games.rows_in(seen) if row[-1]}
    assert ends == {(1, 2), (2, 2), (2, 4)}


@pytest.mark.parametrize("env", drive.quick_only([games.Crowd, games.JaxCrowd], games.Crowd))
def test_teams_learn_apart_beside_a_script_and_count_only_their_own_decisions(env):
    teams = {"short": ["ant_0"], "script": up.Fixed(["ant_2"], games.first_legal)}
    with games.rollouts() as seen:
        run = drive.train(drive.small(), env, teams=teams, steps=640)
    assert teams_of(run) == {"short": ["ant_0"], "ant": ["ant_1"]}
    places = [np.unique(x.obs[..., 1]).tolist() for x in seen]
    assert (places.count([0]), places.count([1]), run.steps) == (3, 7, 640)
    assert {"loss/policy/short", "loss/policy/ant"} <= set().union(*run.history)
    assert run.agents["ant_2"] == teams["script"]
    result = up.evaluate(run.agents, env, episodes=2)
    assert (result.agents["ant_2"].mean, result.mean) == (4, 3)


@pytest.mark.integration
def test_a_saved_policy_plays_a_fixed_agent_and_resumes_unnamed(tmp_path):
    old = drive.train(drive.small(), games.LastWord, out=tmp_path / "old", steps=128)
    played = []

    class Noted(games.LastWord):
        def step(self, action):
            played.extend([action] * (self.time == 1))
            return super().step(action)

    teams = {"old": up.Fixed("o", tmp_path / "old")}
    drive.train(drive.small(), Noted, teams=teams, out=tmp_path / "new", steps=64)
    run = drive.resume(tmp_path / "new", env=Noted, steps=128)
    assert set(played) == {old.agents["o"].act(OBS)}
    assert (run.steps, teams_of(run)) == (128, {"x": ["x"]})


def test_a_fixed_policy_samples_or_not_whatever_the_others_do():
    x = drive.train(drive.small(), games.LastWord, steps=128).agents["x"]

    def wins(*, own, others):
        players = {"x": up.Fixed("x", x, sample=own), "o": "random"}
        return up.evaluate(players, games.LastWord, episodes=40, sample=others).agents["x"].wins

    assert 0 < wins(own=True, others=False) < 1
    assert wins(own=False, others=True) in (0, 1)


def test_a_folder_holds_no_script_so_resuming_needs_the_teams_again(tmp_path):
    teams = {"script": up.Fixed("o", lambda _: 0)}
    drive.train(drive.small(), games.Turns, teams=teams, out=tmp_path / "run", steps=64)
    with pytest.raises(up.UpslopeError, match="teams"):
        drive.resume(tmp_path / "run", env=games.Turns, steps=128)
    with pytest.raises(up.UpslopeError, match="differ for o, x"):
        drive.resume(tmp_path / "run", env=games.Turns, steps=128, teams={"x": ["x", "o"]})
    assert drive.resume(tmp_path / "run", env=games.Turns, steps=128, teams=teams).steps == 128


@pytest.fixture
def states(monkeypatch):
    """The joint state at the start of each iteration."""
    seen, advance = [], GameRunner.advance

    def noted(self, states, *rest):
        seen.append(jax.device_get(states[0].agent))
        return advance(self, states, *rest)

    monkeypatch.setattr(GameRunner, "advance", noted)
    return seen


def test_the_pool_is_bounded_holds_the_latest_copies_and_is_checkpointed(states, tmp_path):
    addons = [up.SelfPlay(pool=2, period_steps=256)]
    drive.train(drive.small(), games.LastWord, addons=addons, out=tmp_path / "run", steps=640)
    drive.resume(tmp_path / "run", env=games.LastWord, steps=768)

    def bias(params):
        return params["actor"]["output"]["bias"]

    live = [bias(x.teams["x"].model.params) for x in states]
    pools = [bias(x.pool.snapshots["x"].params) for x in states]
    assert [int(x.pool.added) for x in states] == [1, 1, 2, 2, 3, 3]
    assert (pools[3] == [live[0], live[2]]).all()
    assert (pools[5] == [live[4], live[2]]).all()
    assert parts_of(up.load(tmp_path / "run")).snapshot.pool is None


@pytest.mark.integration
def test_self_play_learns_only_from_the_live_policy_and_reports_by_seat():
    """The pool never gains a copy, so a frozen X plays uniformly, and wins one game in three."""
    agent, addons = drive.small(learning_rate=0.02), [up.SelfPlay(share=1, period_steps=10**9)]
    with games.rollouts() as seen:
        run = drive.train(agent, games.LastWord, addons=addons, steps=6_400, eval_episodes=100)
    rows = run.history[-15:]

    def mean(name):
        return np.mean([row[name] for row in rows if name in row])

    assert mean("vs_earlier/wins/x") > 0.95
    assert mean("vs_earlier/wins/o") == pytest.approx(2 / 3, abs=0.1)
    assert mean("vs_earlier/losses/o") == pytest.approx(1 - mean("vs_earlier/wins/o"))
    last_words = [x.action[x.obs["observation"][..., 0] == 2] for x in seen[-10:]]
    assert np.mean(np.concatenate(last_words) == 2) > 0.95
    last = run.history[-1]
    assert (last["eval/vs_random/wins/x"], last["eval/vs_random/draws/x"]) == (1, 0)
    assert last["eval/vs_random/wins/o"] == pytest.approx(2 / 3, abs=0.15)


def test_zero_sum_returns_are_not_taken_for_skill():
    with pytest.warns(up.UpslopeWarning, match="say nothing of skill"):
        up.train(drive.small(), games.Turns, steps=128, progress=False)
    run = drive.train(drive.small(), games.Turns, steps=128, eval_every=128)
    assert run.history[-1]["eval/vs_random/losses/o"] == 1


def test_sides_meet_random_play_even_if_greedy_games_are_drawn_and_after_resuming(tmp_path):
    class Drawn(games.Turns):
        """X wins, unless its last action is the greedy one."""

        def step(self, action):
            super().step(action)
            if action == greedy and self.time == 3:
                self.rewards, self._cumulative_rewards = ({"x": 0, "o": 0} for _ in range(2))

    agent = drive.small(learning_rate=0, normalize_observations=False)
    greedy = drive.train(agent, games.Turns, steps=128).agents["x"].act([2, 0])
    drive.train(agent, Drawn, steps=128, eval_every=128, out=tmp_path / "run")
    rows = drive.resume(tmp_path / "run", env=Drawn, steps=256).history
    assert [row["eval/vs_random/draws/x"] for row in rows] == [1, 1]


def test_a_team_that_has_not_learned_is_named_and_still_needs_its_masks():
    options = {"teams": {"rare": ["ant_0"]}, "env_kwargs": {"lives": [(0, 1), (0, 30)]}}
    with pytest.warns(up.UpslopeWarning, match="the team rare has learned nothing"):
        run = up.train(drive.small(), games.Crowd, steps=256, progress=False, **options)
    with pytest.raises(up.UpslopeError, match="mask"):
        run.agents["ant_0"].act(OBS)


@pytest.mark.integration
def test_a_shared_policy_breaks_a_symmetry_only_with_ids():
    agent = drive.small(learning_rate=0.01)
    run = drive.train(agent, games.Differ, steps=5_000)
    assert up.evaluate(run.agents, games.Differ, episodes=5).mean == 1
    run = drive.train(agent, games.Anonymous, steps=5_000)
    assert up.evaluate(run.agents, games.Anonymous, episodes=5).mean == 0
    sampled = up.evaluate(run.agents, games.Anonymous, episodes=400, sample=True)
    assert sampled.mean == pytest.approx(0.5, abs=0.1)


@pytest.mark.integration
@pytest.mark.parametrize(
    "kind", drive.quick_only([up.DQN, up.SAC, up.PQN, up.IMPALA, up.TRPO, Reinforce], up.DQN)
)
@pytest.mark.parametrize("memory", drive.quick_only([None, "gru"], None))
def test_any_agent_learns_the_winning_move_in_self_play(kind, memory):
    agent = drive.small(kind, memory=memory, learning_rate=0.01)
    run = drive.train(agent, games.LastWord, steps=6_000, addons=[up.SelfPlay(pool=2)])
    result = up.evaluate(run.agents | {"o": "random"}, games.LastWord, episodes=20)
    assert (result.agents["x"].wins, result.agents["o"].losses) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("critic_only", [[], ["state"]])
@pytest.mark.parametrize("kind", [up.PPO, up.SAC])
def test_agents_with_different_spaces_find_a_code(kind, critic_only):
    agent = drive.small(kind, learning_rate=0.005, critic_only=critic_only)
    run = drive.train(agent, games.Signal, steps=30_000, seeds=3)
    assert np.median([up.evaluate(x, games.Signal).mean for x in run.policies]) > 0.8


class Cluttered(games.Turns):
    def observation_space(self, agent):
        rows = spaces.Sequence(games.SEEN, stack=True)
        return spaces.Dict(own=games.SEEN, rows=rows, name=spaces.Text(5))

    def observe(self, agent):
        own = super().observe(agent)
        return {"own": own, "rows": np.tile(own, (self.time, 1)), "name": agent}


@pytest.mark.slow
def test_sets_and_ignored_keys_are_named_as_an_agent_sees_them():
    agent = drive.small(sets=[up.Set("rows", most=3)], ignore=["name"])
    run = drive.train(agent, Cluttered, eval_every=256)
    assert up.evaluate(run.agents, Cluttered, episodes=2).agents["x"].wins == 1


def test_two_greedy_players_repeat_one_game_unless_the_opening_is_random():
    evaluate = functools.partial(up.evaluate, lambda _: 2, games.LastWord, episodes=60)
    with pytest.warns(up.UpslopeWarning, match="one game repeated"):
        assert evaluate().agents["x"].wins == 1
    assert evaluate(opening_moves=3).agents["x"].wins == pytest.approx(1 / 3, abs=0.2)


@pytest.mark.integration
def test_a_game_of_format_2_acts_as_it_did_and_resumes(tmp_path):
    folder, expected = fixture("format-2-game", tmp_path)
    agents = up.load(folder).agents | {"alone": up.load(folder / "o.safetensors")}
    for name, policy in agents.items():
        assert policy.probabilities(OBS) == pytest.approx(expected[name], abs=1e-5)
    assert drive.resume(folder, env=games.LastWord, steps=384).steps == 384


@pytest.mark.slow
def test_a_game_of_format_2_keeps_its_teams(tmp_path):
    folder, expected = fixture("format-2-teams", tmp_path)
    for name, policy in up.load(folder).agents.items():
        assert policy.probabilities(OBS, mask=True) == pytest.approx(expected[name], abs=1e-5)
    run = drive.resume(folder, env=games.Crowd, steps=384)
    assert (teams_of(run), run.steps) == ({"short": ["ant_0"], "ant": ["ant_1", "ant_2"]}, 384)


@pytest.mark.slow
@pytest.mark.parametrize("game", ["classic/tictactoe-v3", "mpe2:mpe/simple_speaker_listener-v4"])
def test_an_id_runs_in_workers_with_history_and_n_step_returns(game):
    agent = drive.small(up.DQN, frame_stack=2, see_last_reward=True, return_steps=3)
    here, apart = (drive.train(agent, game, steps=512, env_workers=n) for n in (0, 2))
    assert drive.same_weights(here.policy, apart.policy)


@pytest.mark.slow
def test_a_recurrent_policy_plays_a_compiled_game_as_it_plays_a_python_one():
    class Paid(games.Crowd):
        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return observations, {x: float(actions.get(x, 0)) for x in observations}, *rest

    class JaxPaid(games.JaxCrowd):
        def step(self, key, state, actions):
            time, observations, acted, *rest = super().step(key, state, actions)
            return time, observations, {x: y * actions[x] for x, y in acted.items()}, *rest

    policy = drive.train(drive.small(memory="gru", see_last_reward=True), Paid).policy
    ours, theirs = (up.evaluate(policy, x, episodes=3).agents for x in (Paid, JaxPaid))
    assert [x.mean for x in ours.values()] == [x.mean for x in theirs.values()]
    assert any(x.mean for x in ours.values())
