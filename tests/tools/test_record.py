import warnings

import imageio.v2 as imageio
import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.cli.main import main


class Dimmer(probes.Lottery):
    """Gets brighter by 40 at each step, in one array that it reuses."""

    def __init__(self, render_mode=None):
        super().__init__(limit=3)
        self.render_mode, self.screen = render_mode, np.zeros((32, 34, 3), np.uint8)

    def render(self):
        self.screen[:] = 40 * self.time
        return self.screen if self.render_mode == "rgb_array" else None


@pytest.fixture(scope="module")
def policy():
    return drive.train(drive.small(), probes.Lottery).policy


@pytest.mark.filterwarnings("ignore:os.fork")  # Reading an MP4 starts ffmpeg.
@pytest.mark.parametrize("name", ["film.gif", "-y film.MP4"])
def test_every_frame_is_filmed_from_each_reset_to_each_last_step(policy, name, tmp_path):
    result = up.record(policy, Dimmer, tmp_path / name, episodes=2)
    levels = [frame[..., 0].mean() for frame in imageio.mimread(tmp_path / name)]
    assert levels == pytest.approx([0, 40, 80, 120] * 2, abs=3)
    assert result.lengths.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("env", "name", "message"),
    [
        (Dimmer, "film.avi", "must end in .gif or .mp4"),
        (Dimmer(), "film.gif", r"renders uint8\[height, width, 3\], not None"),
        (probes.Lottery, "film.gif", "takes render_mode='rgb_array'"),
        (probes.JaxConstant(), "film.gif", "a vector or a JAX one"),
    ],
)
def test_a_refusal_leaves_an_older_film(policy, env, name, message, tmp_path):
    (tmp_path / name).write_text("older")
    with pytest.raises(up.UpslopeError, match=message):
        up.record(policy, env, tmp_path / name)
    assert (tmp_path / name).read_text() == "older"


def test_the_command_films_gymnasiums_cartpole(tmp_path):
    drive.train(drive.small(), "CartPole-v1", out=tmp_path)
    film = tmp_path / "film.gif"
    assert main(["record", str(tmp_path), "--out", str(film), "--max-episode-steps", "6"]) == 0
    frames = imageio.mimread(film)
    assert frames[0].shape[:2] == (400, 600)
    assert (frames[0][..., :3] != frames[-1][..., :3]).any()


@pytest.mark.parametrize(("limit", "filmed"), [(30, 30), (-1, 10)])
def test_only_an_endless_episode_is_cut_and_that_is_said(
    policy, limit, filmed, tmp_path, monkeypatch
):
    class Long(Dimmer):
        def reset(self, **options):
            self.limit = limit
            return super().reset(**options)

        def render(self):
            return self.screen

    monkeypatch.setattr("upslope.tools.record._ENDLESS_FRAMES", 10)
    monkeypatch.setattr("upslope.inference.evaluator.ENDLESS_STEPS", 20)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert up.record(policy, Long, tmp_path / "film.gif").lengths.tolist() == [filmed]
    assert sum("no sign of ending" in str(x.message) for x in caught) == (limit < 0)
