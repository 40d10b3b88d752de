import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import upslope as up
from tests.support import drive, processes
from upslope.envs.gridworld import FOUR_ROOMS, Grid, GridWorld, GymGridWorld
from upslope.envs.spec import resolve
from upslope.io.config_file import read_config, write_config
from upslope.training.run_config import RunConfig

ROOMS = Grid.parse(FOUR_ROOMS)
DOORS = (3, 6), (6, 2), (7, 9), (10, 6)
CORRIDOR = "######\n#S..G#\n######"


def mean_steps(walk, goal, cap=None):
    """From each state, by the linear system or by counting up to a cap."""
    going = walk * (np.arange(len(walk)) != goal)
    if cap is None:
        return np.linalg.solve(np.eye(len(walk)) - going, np.ones(len(walk)))
    steps = np.zeros(len(walk))
    for _ in range(cap):
        steps = 1 + going @ steps
    return steps


def transitions(slip):
    """The option-critic's published code slips by a second move, and never when it is blocked."""
    if slip != "faulty":
        return GridWorld(slip=slip).transitions()
    plain = ROOMS.transitions()
    second = 3 * ROOMS.transitions("bacon")[:, 0] - 2 * plain[:, 0]
    is_blocked = np.arange(104)[:, None] == ROOMS.moves
    return np.where(is_blocked[..., None], plain, (2 * plain + plain @ second) / 3)


def test_the_four_rooms():
    walls = np.ones((13, 13), bool)
    walls[1:-1, 1:-1] = False
    walls[:, 6] = walls[6, 1:6] = walls[7, 7:12] = True
    closed = Grid(walls.copy())
    walls[tuple(np.transpose(DOORS))] = False
    assert np.array_equal(ROOMS.walls, walls)
    blocked = (ROOMS.moves == np.arange(104)[:, None]).sum(axis=1)
    assert (ROOMS.size, (4 - blocked).sum() / 2) == (104, 168)
    assert np.bincount(blocked).tolist() == [44, 40, 20]
    assert [ROOMS.state(door) for door in DOORS] == [25, 51, 62, 88]
    corners = (1, 1), (1, 11), (11, 1), (11, 11)
    assert [(closed.distances(closed.state(x)) >= 0).sum() for x in corners] == [25, 30, 25, 20]
    assert ROOMS.cells[ROOMS.moves[ROOMS.state((2, 2))]].tolist() == [
        [1, 2],
        [2, 3],
        [3, 2],
        [2, 1],
    ]


def test_paths_from_the_start():
    start, walk = ROOMS.state(ROOMS.start), ROOMS.transitions().mean(axis=1)
    goals = [ROOMS.state(x) for x in ((11, 7), (5, 2), (1, 10), (2, 2), (6, 2), ROOMS.goal)]
    assert ROOMS.distances(start)[goals].tolist() == [8, 7, 19, 10, 6, 20]
    assert [mean_steps(walk, goal)[start] for goal in goals] == pytest.approx(
        [711.24, 464.78, 990.07, 709.41, 346.84, 1111.35], abs=0.006
    )


@pytest.mark.parametrize(
    ("slip", "optimal", "random", "capped"),
    [
        (None, 7.592, 502.44, 416.93),
        ("sutton", 15.012, 502.44, 416.93),
        ("bacon", 12.056, 459.40, 393.07),
        ("faulty", 8.392, 430.23, 378.60),
    ],
)
def test_mean_steps_to_the_east_door(slip, optimal, random, capped):
    chances, others = transitions(slip), np.arange(104) != 62
    for gamma in (1, 0.99):
        costs = np.zeros(104)
        for _ in range(500):
            table = 1 + gamma * chances @ (costs * others)
            costs = table.min(axis=1)
        best = chances[np.arange(104), table.argmin(axis=1)]
        assert mean_steps(best, 62)[others].mean() == pytest.approx(optimal, abs=6e-4)
    found = [mean_steps(chances.mean(axis=1), 62, cap)[others].mean() for cap in (None, 1_000)]
    assert found == pytest.approx([random, capped], abs=0.006)


@pytest.mark.parametrize("slip", [None, "sutton", "bacon"])
@pytest.mark.parametrize("cell", [(1, 1), (3, 6)])
def test_both_forms_move_as_the_matrix_says(slip, cell):
    options = {"slip": slip, "start": cell}
    compiled, python = GridWorld(**options), GymGridWorld(**options)
    expected, walker = (
        compiled.transitions()[ROOMS.state(cell), 0],
        compiled.reset(jax.random.key(0))[0],
    )
    keys = jax.random.split(jax.random.key(0), 3_000)
    seen = jax.jit(jax.vmap(lambda key: compiled.step(key, walker, 0)[1]))(keys)
    python.reset(seed=0)
    stepped = [(python.reset(), python.step(0))[1][0] for _ in range(3_000)]
    for found in (np.mean(seen, axis=0), np.mean(stepped, axis=0)):
        np.testing.assert_allclose(found, expected, atol=0.03)
        assert not found[expected == 0].any()


def episodes(batch, count):
    """Of the first copy, always going right: each one's length, goal and ending."""
    batch.reset(0)
    found, length = [], 0
    while len(found) < count:
        stepped, length = batch.step(np.ones(2, int)), length + 1
        if stepped.timestep.first[0]:
            found.append((length, stepped.infos[0]["goal"], stepped.step_result.reward[0]))
            assert (
                stepped.step_result.terminated[0]
                == found[-1][2]
                != stepped.step_result.truncated[0]
            )
            length = 0
    return found


@pytest.mark.parametrize("compiled", [None, False])
@pytest.mark.parametrize(
    ("schedule", "goals"),
    [({"goal_episodes": 2}, [0, 0, 1, 1, 2, 2, 2]), ({"goal_steps": 4}, [0, 0, 1, 1, 1, 1, 2])],
)
def test_goals_move_on_schedule_and_the_last_stays(compiled, schedule, goals):
    kwargs = {"map": CORRIDOR, "start": (1, 2), "goals": [(1, 4), (1, 3), (1, 1)], "time_limit": 9}
    source = resolve("FourRooms-v0", kwargs | schedule, compiled)
    assert bool(source.compiled) == (compiled is None)
    assert episodes(source.open(2), 7) == [((2, 1, 9)[x], x, x < 2) for x in goals]


def test_a_random_start_is_anywhere_but_the_goal():
    env, keys = (
        GridWorld(CORRIDOR, start="random", goals=[(1, 2)]),
        jax.random.split(jax.random.key(0), 3_000),
    )
    shares = np.mean(jax.vmap(env.reset)(keys)[1], axis=0)
    assert shares == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3], abs=0.03)
    assert shares[1] == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 0, 0, 0]),
        ({"observation": "coordinates"}, [1, 1]),
        ({"observation": "image"}, [1] * 7 + [3, 0, 0, 0] + [1] * 7),
        ({"observation": "image", "show_goal": True}, [1] * 7 + [3, 0, 0, 2] + [1] * 7),
    ],
)
def test_observations(options, expected):
    env = gym.make("FourRooms-v0", map=CORRIDOR, render_mode="ansi", **options).unwrapped
    check_env(env)
    compiled = GridWorld(CORRIDOR, **options).reset(jax.random.key(0))[1]
    for obs in (env.reset()[0], compiled, env.observations()[0]):
        assert (obs.shape, obs.ravel().tolist()) == (env.observation_space.shape, expected)
    assert env.render() == CORRIDOR.replace("S", "A")


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "  \t\n\n"),
        lambda text: "\ufeff" + text.replace("\n", "\n    ").strip(),
        lambda text: text.replace(".", " ").replace("#", "w").lower(),
    ],
)
def test_a_map_as_people_type_it_reads_the_same(retype, tmp_path):
    (tmp_path / "wide").write_bytes(retype(FOUR_ROOMS).encode("utf-16"))
    with pytest.raises(up.UpslopeError, match="Save the file as UTF-8"):
        Grid.read(tmp_path / "wide")
    (tmp_path / "map").write_bytes(retype(FOUR_ROOMS).encode())
    grid = Grid.read(tmp_path / "map")
    assert (grid.walls.tolist(), grid.start, grid.goal) == (ROOMS.walls.tolist(), (11, 1), (1, 11))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"map": "\n####\n#..#\n\n#.#\n####"}, "ragged at line 5, column 4"),
        ({"map": "#####\n#..#\n####"}, "ragged at line 1, column 5"),
        ({"map": "\n ######\n #.#..#\n ######"}, "line 3, column 3 is unreachable"),
        ({"map": "######\n#S#..#\n######"}, "line 2, column 4 is unreachable"),
        ({"map": "..\n.?"}, "'\\?' at line 2, column 2"),
        ({"map": "G.\n.G"}, "second G at line 2, column 2"),
        ({"map": " \n"}, "empty"),
        ({"map": "#.#"}, "two free cells"),
        ({"map": "." * 10**7}, "at most 10,000 cells"),
        ({"map": "nowhere.txt"}, "Cannot read the map"),
        ({"slip": "suton"}, "Did you mean 'sutton'"),
        ({"goal": (1, 1)}, "Did you mean 'goals'"),
        ({"goals": (1, 1)}, "a list of cells"),
        ({"goals": [(0, 0)]}, "not a free cell"),
        ({"goals": [(11, 1)]}, "also a goal"),
        ({"goals": [(1, 1), (2, 2)]}, "one of goal_episodes"),
        ({"start": (-2, 1)}, "not a free cell"),
        ({"time_limit": 0}, "time_limit must be from 1"),
        ({"show_goal": True}, "observation='image'"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_refusals(options, words):
    with pytest.raises(up.UpslopeError, match=words):
        GridWorld(**options)


def test_a_map_with_no_border_is_walled_in_and_its_file_is_an_environment(tmp_path):
    (tmp_path / "a:b.txt").write_text("S.\n.G")
    source = resolve(str(tmp_path / "a:b.txt"), {"time_limit": 3}, None)
    assert episodes(source.open(2), 1) == [(3, 0, 0)]
    assert drive.spaces_of(str(tmp_path / "a:b.txt")).observation.gym.n == 4


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_config_holds_the_map_itself(is_argument, tmp_path):
    (file := tmp_path / "rooms.txt").write_text(FOUR_ROOMS)
    given = (
        {"env": "FourRooms-v0", "env_kwargs": {"map": file}} if is_argument else {"env": str(file)}
    )
    write_config(
        tmp_path / "config", RunConfig.from_values({"agent": "ppo", **given}).to_values("")
    )
    file.write_text(CORRIDOR)
    plan = RunConfig.from_values(read_config(tmp_path / "config"))
    assert resolve(plan.env, plan.env_kwargs, None).spaces.observation.gym.n == 104
    assert "  #S....#.....#\n" in (tmp_path / "config").read_text()


def test_gymnasium_knows_it_without_jax():
    script = "import sys, gymnasium, upslope; gymnasium.make('FourRooms-v0').reset(); "
    assert (
        "jax"
        not in processes.finish(processes.python("-c", script + "print(*sys.modules)")).split()
    )
