import sys

import matplotlib.image
import numpy as np
import pytest

import upslope as up
from tests.support import drive
from upslope import options
from upslope.cli.main import main
from upslope.envs.gridworld import GridWorld
from upslope.options import plots

MAP = "#####\r\n#S..#\r\n#.#G#\r\n#####\r\n"


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """The panels of each figure, as they are drawn."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "maze.txt").write_text(MAP)
    figures, figure = [], plots._figure  # noqa: SLF001
    monkeypatch.setattr(plots, "_figure", lambda *x: figures.append(figure(*x)) or figures[-1])
    return figures


def test_a_map_is_drawn_with_arrows_that_lead_to_the_cells_marked_as_stops(drawn, tmp_path, capsys):
    (tmp_path / "maze").write_text(MAP)
    assert main(["options", "maze", "--count", "2", "--steps", "0"]) == 0
    paths = capsys.readouterr().out.split()
    assert paths == ["options/eigenvectors.png", "options/options.png"]
    assert all(matplotlib.image.imread(path).std() > 0.1 for path in paths)
    stops = []
    for axes in drawn[1].axes:
        (arrows,), (stop,) = axes.collections, np.argwhere(axes.images[0].get_array().filled(0))
        steps = {
            (y, x): np.sign([v, u])
            for x, y, u, v in zip(arrows.X, arrows.Y, arrows.U, arrows.V, strict=True)
        }
        for start in steps:
            cell = start
            for _ in range(5):
                cell = tuple(cell + steps.get(cell, np.zeros(2)))
            assert cell == tuple(stop)
        stops.append(stop.tolist())
    assert sorted(stops) == [[2, 1], [2, 3]]


@pytest.mark.slow
@pytest.mark.parametrize("observation", ["one_hot", "image", "coordinates"])
def test_predicted_frames_point_where_the_actual_ones_do(drawn, observation):
    flags = ["--env-kwargs", f"{{observation: {observation}}}", "--steps", "3e4"]
    assert main(["options", "maze.txt", *flags]) == 0
    images = np.array([axes.images[0].get_array().filled(0) for axes in drawn[-1].axes])
    np.testing.assert_allclose(images[:4], images[4:], atol=0.15)
    assert images[4:].sum() == pytest.approx(4 * 0.6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "names"),
    [("option-critic", []), ("eigenoption-critic", ["eigenvectors", "frames"])],
)
def test_a_run_is_drawn_from_its_folder(drawn, agent, names, tmp_path):
    flags = ["--steps", "256", "--eval-every", "none", "--options", "2", "--out", "run"]
    assert main(["train", agent, "maze.txt", *flags]) == 0
    (tmp_path / "maze.txt").unlink()  # The run has its own copy.
    assert main(["options", "run"]) == 0
    assert (
        main(["resume", "run", "--steps", "512"]) == main(["eval", "run", "--episodes", "1"]) == 0
    )
    assert {x.stem for x in (tmp_path / "run" / "options").iterdir()} == {
        "options",
        "values",
        *names,
    }
    assert main(["options", "run"]) == 0
    chances = options.LearnedOptions(up.load("run")).stop_chances(GridWorld(MAP).observations())
    shown = drawn[-2 - len(names)].axes[1].images[0].get_array().compressed()
    np.testing.assert_allclose(shown, 0.7 * chances[:, 1], rtol=1e-6)
    with pytest.raises(up.UpslopeError, match="was made for the observation space"):
        options.draw(GridWorld(), "seen", policy=up.load("run"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["CartPole-v1"], "no gridworld"),
        (["FourRoom-v0"], "Did you mean 'FourRooms-v0'"),
        (["runs/typo"], "no run folder"),
        (["lost.txt"], "Cannot read the map lost.txt"),
        (["maze.txt", "--count", "3"], "must be even"),
        (["maze.txt", "--steps", "-1"], "steps must be at least"),
        (["maze.txt", "--out", "maze.txt"], "Cannot write"),
        ([".", "--count", "2"], "--count does not apply to a run"),
        ([str(drive.FIXTURES / "format-1")], "has no options"),
    ],
)
def test_refusals(drawn, arguments, words, capsys):
    assert main(["options", *arguments]) == 1
    assert words in capsys.readouterr().err


def test_the_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["options", "FourRooms-v0"]) == 1
    assert "upslope[report]" in capsys.readouterr().err
