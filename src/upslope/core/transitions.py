"""What passes between environments and agents."""

from types import ModuleType
from typing import Any, NamedTuple

from upslope.core.leaf import Tree


class TimeStep(NamedTuple):
    """What a batch of environments shows before an action."""

    obs: Tree
    mask: Any
    first: Any
    last_reward: Any
    """The reward that came with `obs`; 0 at the start of an episode."""


class StepResult(NamedTuple):
    """What an action led to. `next_obs` is the true successor, never a reset observation."""

    reward: Any
    terminated: Any
    truncated: Any
    next_obs: Tree
    next_mask: Any
    info: Any = None
    """The chosen `info` values by key, as float32; `None` if none were chosen."""


class Rollout(NamedTuple):
    """Real transitions, time-major [T, B, ...], with raw observations and rewards.

    Bootstrapping stops on `terminated`; traces stop on either flag.
    """

    obs: Tree
    mask: Any
    first: Any
    last_reward: Any
    action: Tree
    """On the internal scale and unclipped, as the agent drew it."""
    extras: Any
    """What the agent recorded while acting, by name, such as "log_prob"."""
    reward: Any
    terminated: Any
    truncated: Any
    next_obs: Tree
    next_mask: Any
    carry: Any
    """The actor's hidden state before row 0, [B, ...]."""
    info: Any = None
    """As in `StepResult`."""

    @classmethod
    def of(cls, rows: tuple[TimeStep, Tree, Any, StepResult], carry: Any) -> "Rollout":
        """Join the stacked timesteps, actions, extras and step results of a rollout."""
        timestep, action, extras, step_result = rows
        return cls(*timestep, action, extras, carry=carry, **step_result._asdict())

    @property
    def timestep(self) -> TimeStep:
        """What the actor saw at each row."""
        return TimeStep(self.obs, self.mask, self.first, self.last_reward)

    @property
    def step_result(self) -> StepResult:
        """What each row's action led to."""
        return StepResult(
            self.reward, self.terminated, self.truncated, self.next_obs, self.next_mask, self.info
        )


class LoggedSteps(NamedTuple):
    """Episodes end to end, [S, ...]. Each has a row for each transition, and one for its end."""

    obs: Tree
    mask: Any
    first: Any
    acted: Any
    """Whether a transition starts here, which is so in all of an episode's rows but the last."""
    action: Tree
    """On the internal scale."""
    reward: Any
    terminated: Any
    truncated: Any
    info: dict[str, Any]
    extras: dict[str, Any]


def first_timestep(obs: Tree, mask: Any, xp: ModuleType) -> TimeStep:
    """The timestep of environments that have all just been reset."""
    return TimeStep(obs, mask, xp.ones(len(mask), bool), xp.zeros(len(mask), "float32"))


def next_timestep(step_result: StepResult, obs: Tree, mask: Any, xp: ModuleType) -> TimeStep:
    """The timestep after `step_result`, where `obs` and `mask` already show any new episodes."""
    first = step_result.terminated | step_result.truncated
    return TimeStep(obs, mask, first, xp.where(first, 0, step_result.reward))


def where_rows(flags: Any, new: Any, old: Any, xp: ModuleType) -> Any:
    """`where`, for flags that cover only the leading axes."""
    return xp.where(flags.reshape(flags.shape + (1,) * (new.ndim - flags.ndim)), new, old)
