"""The options of a run."""

import dataclasses
from dataclasses import dataclass

from upslope.config.fields import Config, setting, with_default
from upslope.core.errors import UpslopeError, one_of
from upslope.runners.devices import MOST_DEVICES
from upslope.runners.ray.config import MOST_WORKERS, Ray, RayMode

EVAL_OPTIONS = "eval_episodes", "eval_sample", "eval_share", "max_episode_steps"
_MOST_STEPS = 10**18
_DETAILS = "weights", "gradients", "activations", "frames"


@dataclass(frozen=True, kw_only=True)
class RunOptions(Config):
    """The options of a run that belong to no agent. Intervals count transitions per seed."""

    steps: int | None = setting(
        None, "Transitions per seed; none is the preset's budget.", least=1, most=_MOST_STEPS
    )
    minutes: float | None = setting(
        None, "Wall time for the whole run, in place of steps or beside it.", above=0
    )
    seed: int = setting(0, "The first seed.", least=0, most=2**63)
    seeds: int = setting(1, "How many seeds to run.", least=1, most=10_000)
    compiled: bool | None = setting(None, "Use the environment's JAX port; none is if it has one.")
    env_workers: int | None = setting(
        None, "Processes that step the environment; none is automatic.", least=0, most=1_000
    )
    devices: int = setting(1, "Devices to shard each seed over.", least=1, most=MOST_DEVICES)
    ray_workers: int = setting(0, "Ray actors to run on; 0 is no Ray.", least=0, most=MOST_WORKERS)
    ray_address: str = with_default(Ray, "address", Ray.address)
    ray_mode: RayMode | None = with_default(Ray, "mode", None)
    ray_queue_rollouts: int = with_default(Ray, "queue_rollouts", Ray.queue_rollouts)
    eval_every: int | None = setting(
        None, "Transitions between evaluations; the command line's default is steps / 10.", least=1
    )
    eval_minutes: float | None = setting(
        None, "Wall time between evaluations, in a run with minutes.", above=0
    )
    eval_episodes: int = setting(10, "Episodes in each evaluation.", least=1, most=10_000_000)
    eval_sample: bool = setting(False, "Sample actions in evaluations, not greedy ones.")
    eval_share: float | None = setting(
        None,
        "Skip evaluations past this share of steps; by default 0.2 if eval_every is automatic.",
        above=0,
    )
    max_episode_steps: int | None = setting(
        None, "Truncate evaluation episodes at this length; none plays them whole.", least=1
    )
    env_restarts: int = setting(0, "How many times to restart environments that crash.", least=0)
    checkpoint_every: int | None = setting(
        None, "Transitions between checkpoints; none is automatic.", least=1
    )
    schedule_steps: int | None = setting(
        None, "Transitions that schedules span; none is steps.", least=1, most=_MOST_STEPS
    )
    tensorboard: bool | tuple[str, ...] = setting(
        False, f"Log the scalars for TensorBoard, and any of these: {', '.join(_DETAILS)}."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for kind in self.tensorboard_details:
            one_of("tensorboard detail", kind, _DETAILS)
        if self.eval_minutes and not self.minutes:
            raise UpslopeError("eval_minutes needs minutes. Set that, or use eval_every.")
        for name in RAY_OPTIONS:
            if getattr(self, name) != getattr(RunOptions, name) and not self.ray_workers:
                raise UpslopeError(
                    f"{name} needs ray_workers: say how many, as in --ray-workers 4."
                )
        if self.ray and (self.devices > 1 or self.env_workers):
            other = "env_workers" if self.env_workers else "devices"
            raise UpslopeError(f"Ray and {other} are two ways to distribute a run. Leave one out.")

    @property
    def evaluates(self) -> bool:
        """Whether evaluations are made during the run."""
        return bool(self.eval_every or self.eval_minutes)

    @property
    def tensorboard_details(self) -> tuple[str, ...]:
        """What TensorBoard is given besides the scalars."""
        return () if isinstance(self.tensorboard, bool) else self.tensorboard

    @property
    def ray(self) -> Ray | None:
        """The options that concern Ray, if the run is on it."""
        values = {name.removeprefix("ray_"): getattr(self, name) for name in RAY_OPTIONS}
        return Ray(**values) if self.ray_workers else None


RAY_OPTIONS = tuple(f"ray_{field.name}" for field in dataclasses.fields(Ray))
