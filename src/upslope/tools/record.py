"""A video of a policy, made without a display."""

import contextlib
import os
import sys
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from upslope.config.fields import Config, setting
from upslope.core.errors import UpslopeError, UpslopeWarning, brief
from upslope.core.extras import import_extra
from upslope.core.prng import Stream, env_seed
from upslope.envs.spec import EnvSpec
from upslope.inference.evaluate import arguments_for, metadata_of, opened, play_episodes
from upslope.inference.evaluation import EvalOptions, Evaluation, Setting
from upslope.inference.evaluator import Evaluator
from upslope.inference.policy import Policy
from upslope.io import container

_ENDLESS_FRAMES = 1_000
_HOW = "Recording needs a Gymnasium environment that takes render_mode='rgb_array'"


@dataclass(frozen=True, kw_only=True)
class RecordOptions(Config):
    episodes: int = setting(1, "Episodes to play.", least=1, most=1_000)
    seed: int = setting(0, "Seed of the episodes.", least=0)
    sample: bool = setting(False, "Sample actions instead of acting greedily.")
    max_episode_steps: int | None = setting(None, "Truncate episodes at this length.", least=1)
    fps: float | None = setting(
        None, "Frames per second; none is the environment's.", above=0, most=1_000
    )


def record(
    policy: Policy | Mapping[str, Any],
    env: Any,
    out: str | os.PathLike[str],
    *,
    episodes: int = 1,
    seed: int = 0,
    sample: bool = False,
    max_episode_steps: int | None = None,
    fps: float | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Write a GIF or an MP4, by the extension of `out`, and give the returns of its episodes.

    An instance must have been made with `render_mode="rgb_array"`. Episodes are recorded whole,
    or if they show no sign of ending, for 1,000 steps. A game takes its players as in `evaluate`.
    """
    metadata, path = metadata_of(policy), container.path_at(out)
    playing: dict[str, Any] = {"episodes": episodes, "seed": seed, "sample": sample}
    options = RecordOptions(**playing, max_episode_steps=max_episode_steps, fps=fps)
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise UpslopeError(f"The video's name must end in .gif or .mp4, unlike {path.name!r}.")
    imageio = import_extra("imageio.v2", "report", "Recording")
    _render_headless()
    is_made = not isinstance(env, str | type) and hasattr(env, "step")
    kwargs = dict((arguments_for(metadata, env, env_kwargs) if metadata else env_kwargs) or {})
    if not (is_made or "render_mode" in (env_kwargs or {})):
        kwargs["render_mode"] = "rgb_array"
    with contextlib.ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
        setting = Setting(env, kwargs, reset_options, play := EvalOptions(**playing))
        try:
            trained, env_spec = stack.enter_context(opened(setting, policy))
        except UpslopeError as error:
            if "render_mode" in str(error):
                raise UpslopeError(f"{_HOW}. {error}") from None
            raise
        if env_spec.compiled or env_spec.is_vector:
            raise UpslopeError(f"{_HOW}, and this is a vector or a JAX one.")
        cap = options.max_episode_steps or _cap_if_endless(trained, env_spec, play)
        camera = _Camera(imageio, Path(folder, f"video{path.suffix.lower()}"), options.fps)
        with contextlib.closing(camera):
            result = play_episodes(
                trained, env_spec, play.changed(max_episode_steps=cap), camera.watch
            )
        with container.atomic_write(path) as file:
            file.write(camera.path.read_bytes())
    return result


def _cap_if_endless(trained: Any, env_spec: EnvSpec, options: EvalOptions) -> int | None:
    """A step limit if episodes do not end, found without rendering: frames stay in memory."""
    if env_spec.time_limit:
        return None
    with contextlib.closing(Evaluator(env_spec, options)) as evaluator, warnings.catch_warnings():
        warnings.simplefilter("ignore", UpslopeWarning)
        evaluator.play(trained, env_seed(options.seed, Stream.EVALUATION))
    if not evaluator.has_cut:
        return None
    message = f"An episode shows no sign of ending, so each is cut after {_ENDLESS_FRAMES:,} steps."
    warnings.warn(
        f"{message} Set max_episode_steps for another length.", UpslopeWarning, stacklevel=3
    )
    return _ENDLESS_FRAMES


def _render_headless() -> None:
    """Select renderers that need no display. MuJoCo reads its variable when first imported."""
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


class _Camera:
    """Writes rendered frames to a video. A reset's frame is written only once a step follows."""

    def __init__(self, imageio: Any, path: Path, fps: float | None) -> None:
        self.path, self._imageio, self._fps = path, imageio, fps
        self._writer: Any = None
        self._opening: list[Any] = []

    def watch(self, env: Any, _: Any, is_reset: bool) -> None:
        frame = env.render()
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.dtype == np.uint8):
            found = f"{frame.dtype}{list(frame.shape)}" if hasattr(frame, "shape") else brief(frame)
            raise UpslopeError(f"{_HOW} and renders uint8[height, width, 3], not {found}.")
        if self.path.suffix == ".mp4":  # Its sides must be even.
            frame = np.pad(frame, [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
        if is_reset:
            self._opening = [frame.copy()]
            return
        self._writer = self._writer or self._open(getattr(env, "metadata", {}).get("render_fps"))
        with warnings.catch_warnings():  # JAX warns of the fork that starts ffmpeg.
            warnings.filterwarnings("ignore", "os.fork", RuntimeWarning)
            for picture in (*self._opening, frame.copy()):
                self._writer.append_data(picture)
        self._opening = []

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _open(self, usual_fps: float | None) -> Any:
        fps = self._fps or usual_fps or 30
        if self.path.suffix == ".gif":  # Viewers slow down a frame that is shorter than 20 ms.
            return self._imageio.get_writer(self.path, duration=max(1_000 / fps, 20), loop=0)
        return self._imageio.get_writer(self.path, fps=fps, macro_block_size=2)
