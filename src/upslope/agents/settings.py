"""The settings that every agent has."""

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar, Self

from jax import Array

from upslope.config.fields import AgentConfig, setting
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Hyperparameters, Mode
from upslope.nets.encoder import MEMORY, EncoderConfig


@dataclass(frozen=True, kw_only=True)
class AgentSettings(EncoderConfig, AgentConfig):
    """A network, a rollout and a discount."""

    usual_envs: ClassVar[int] = 8
    usual_rollout: ClassVar[int]
    """Transitions in an iteration, when `rollout_steps` is automatic."""
    least_rollout_steps: ClassVar[int] = 32

    num_envs: int | None = setting(
        None, "Copies of the environment; none is automatic.", least=1, most=1_000_000
    )
    rollout_steps: int | None = setting(
        None, "Steps per copy between updates; none is automatic.", least=1, most=10_000_000
    )
    memory_steps: int = setting(
        64, "How far gradients reach back through memory.", least=1, needs=MEMORY
    )
    gamma: float | Linear = setting(0.99, "Discount per step.", least=0, most=1)
    reward_clip: float | None = setting(None, "Learn from rewards cut to this size.", above=0)

    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        """These settings with every automatic value filled in."""
        del observation_bytes
        num_envs = self.num_envs or num_envs or self.usual_envs
        usual_steps = max(self.least_rollout_steps, math.ceil(self.usual_rollout / num_envs))
        return dataclasses.replace(
            self,
            num_envs=num_envs,
            rollout_steps=self.rollout_steps or usual_steps,
            frame_stack=self.frame_stack or frame_stack,
        )

    @property
    def rollout_shape(self) -> tuple[int, int]:
        """Of resolved settings: the steps and the copies."""
        assert self.rollout_steps
        assert self.num_envs
        return self.rollout_steps, self.num_envs

    @property
    def window_steps(self) -> int:
        """The most consecutive rows that a loss is taken over."""
        return self.memory_steps if self.memory else 1

    def clipped(self, rewards: Array, hyperparameters: Hyperparameters) -> Array:
        """Raw rewards under `reward_clip`."""
        limit = hyperparameters.get("reward_clip")
        return rewards if limit is None else rewards.clip(-limit, limit)


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(AgentSettings):
    """Of an agent whose workers each take gradients on their own share of the copies."""

    worker_mode: ClassVar[Mode] = "gradients"

    gradient_workers: int = setting(
        1, "Without Ray, workers whose gradients are applied in turn.", least=1, most=1_000
    )

    def for_lagging_workers(self) -> Self:
        """Simulated workers are not used, so they need only be able to take the run over."""
        return self.changed(gradient_workers=math.gcd(self.gradient_workers, self.num_envs or 0))

    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        """With every automatic value filled in, and as many copies for each worker."""
        workers = self.gradient_workers
        num_envs = self.num_envs or num_envs or -(-self.usual_envs // workers) * workers
        if num_envs % workers:
            raise UpslopeError(
                f"gradient_workers={workers} cannot share num_envs={num_envs} equally. Make "
                "num_envs a multiple of it."
            )
        return super().resolved(
            num_envs, frame_stack=frame_stack, observation_bytes=observation_bytes
        )
