"""The command `options`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from upslope import options
from upslope.cli.arguments import (
    add_code_flags,
    add_environment_flags,
    environment_of,
    load_policy,
    with_objects,
)
from upslope.cli.parser import Parser
from upslope.config.convert import convert
from upslope.core.errors import UpslopeError
from upslope.envs.grid_task import ID, GridTask
from upslope.envs.gridworld import Grid, GridWorld
from upslope.envs.registry import factory_for
from upslope.io.serialization import CODE_SETTINGS
from upslope.options.plots import require_matplotlib

_STEPS = 200_000


def run_options(arguments: Sequence[str]) -> None:
    """A map's exact options, or those that a run learned."""
    parser = Parser("options", "ENV_MAP_OR_RUN [--out DIR] [--count N] [--steps N]")
    what = f"{ID}, a map's text file, or a run folder or policy file of an agent with options."
    parser.add_argument("source", metavar="ENV_MAP_OR_RUN", help=what)
    parser.flag(
        "out", "The folder for the pictures. Default: options, in a run's folder or here.", "DIR"
    )
    parser.flag("count", "For a map, the eigenoptions to draw. Default: 8.", "N")
    parser.flag(
        "steps", f"For a map, steps to learn frames from; 0 for none. Default: {_STEPS:,}.", "N"
    )
    parser.flag("env", "For a run, a gridworld in place of the one on record.", "ENV")
    add_environment_flags(parser)
    add_code_flags(parser)
    given = with_objects(parser.read(arguments))
    require_matplotlib()
    path = Path(given["source"]).expanduser()
    if len(path.parts) > 1 and ":" not in path.name and not path.exists():
        raise UpslopeError(f"There is no run folder, policy or map at {path}.")
    is_run = path.is_dir() or path.suffix == ".safetensors"
    home = path if path.is_dir() else path.parent if is_run else Path()
    out = given.get("out", home / "options")
    for name in given.keys() & ({"count", "steps"} if is_run else {"env", "agent", *CODE_SETTINGS}):
        raise UpslopeError(
            f"--{name} does not apply to a {'run' if is_run else 'map'}. Leave it out."
        )
    if is_run:
        policy = load_policy(path, given)
        options.LearnedOptions(policy)  # Check the agent before the environment.
        env = _gridworld(*environment_of(policy, given))
        paths = options.draw(env, out, policy=policy)
    else:
        grid = Grid.read(path) if path.is_file() else given["source"]
        env, count = _gridworld(grid, given.get("env_kwargs")), given.get("count")
        steps = convert(given.get("steps", _STEPS), int, "steps")
        if steps < 0:
            raise UpslopeError(f"steps must be at least 0, not {steps}.")
        paths = options.draw(env, out, count=count)  # Any error comes before the wait.
        if steps:
            walk = GridWorld(
                env.grid, slip=env.slip, observation=env.observation, start="random", goals=()
            )
            features = options.successor_features(walk, steps=steps, image_layout="flat")
            paths = options.draw(walk, out, features=features, count=count)
    print(*paths, sep="\n")


def _gridworld(name: Any, kwargs: Any) -> GridTask:
    if not isinstance(kwargs or {}, dict):
        raise UpslopeError("--env-kwargs must map names to values, as in '{slip: bacon}'.")
    if isinstance(name, Grid):
        return GridWorld(name, **(kwargs or {}))
    made = factory_for(name)
    env = made(**(kwargs or {})) if callable(made) else made
    if not isinstance(env := getattr(env, "unwrapped", env), GridTask):
        raise UpslopeError(f"{name} is no gridworld, so it cannot be drawn. Give {ID} or a map.")
    return env
