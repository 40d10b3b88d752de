"""What a new seed starts from: an init policy, a clone of one or of the data, and stored data."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from upslope.addons.critic_warmup import CriticWarmup
from upslope.core.errors import UpslopeError
from upslope.core.transitions import LoggedSteps
from upslope.data.dataset import Dataset, contents_of, steps_for
from upslope.data.fitting import fit, with_data
from upslope.envs.spec import EnvSpec
from upslope.inference.along_data import actions_along
from upslope.inference.collect import collect_in
from upslope.inference.evaluation import EvalOptions
from upslope.inference.policy import snapshot_template
from upslope.inference.policy_data import PolicyData
from upslope.learning.addon import Addon
from upslope.learning.cloning import Cloning, acting_head
from upslope.learning.logged_data import LoggedData
from upslope.learning.off_policy import OffPolicy
from upslope.registry import build
from upslope.runners.base import Runner, RunState, Schedules
from upslope.training.run_config import RunConfig

_CLONING_UPDATES = 4_000
_TEACHER_STEPS, _TEACHER_SHARE = (500, 10_000), 0.1
_WARMUP_SHARE, _WARMUP_STEPS, _REPLAY_WARMUP_STEPS = 0.1, 10_000, 1_000
_UNBOUNDED_SCALE = 0.1, 10.0


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """How each seed starts. The config alone decides, so a resumed run is built as it began."""

    config: RunConfig
    env_spec: EnvSpec
    init: PolicyData | None = None

    @functools.cached_property
    def stores_data(self) -> bool:
        """Whether the agent samples from the data as it learns."""
        agent, data = self.config.agent.member, self.config.data
        if data is None or agent.is_offline:
            return data is not None
        return isinstance(agent, OffPolicy) and contents_of(data).has_rewards

    @functools.cached_property
    def distills(self) -> bool:
        """Whether the init policy's weights do not fit the agent's networks."""
        if self.init is None or self.init.game:
            return False
        ours, theirs = self.config.agent.member, self.init.settings
        template = snapshot_template(ours, build(ours, self.env_spec.spaces))
        shapes = [
            [(path, leaf.shape) for path, leaf in jax.tree.leaves_with_path(x)]
            for x in (template, self.init.snapshot)
        ]
        settings = theirs.network_settings()
        is_other = any(x != settings.get(name) for name, x in ours.network_settings().items())
        return is_other or shapes[0] != shapes[1]

    @property
    def clones(self) -> bool:
        """Whether the policy starts by behaviour cloning, of the init policy or of the data."""
        return self.distills or not (self.config.data is None or self.stores_data or self.init)

    @property
    def addons(self) -> tuple[Addon, ...]:
        """What the agent needs for this start."""
        found: list[Addon] = [LoggedData.of(self._steps)] if self.stores_data else []
        agent, options = self.config.agent.member, self.config.options
        if self.clones and not agent.is_offline:
            share, total = _WARMUP_SHARE, options.schedule_steps or options.steps
            if total and not options.minutes and isinstance(agent, OffPolicy):
                share = min(share, _REPLAY_WARMUP_STEPS / total) + agent.warmup_steps / total
            elif total and not options.minutes:
                share = min(share, _WARMUP_STEPS / total)
            found.append(CriticWarmup(share))
        return tuple(found)

    @property
    def notes(self) -> list[str]:
        if self.distills and self.config.data is None:
            steps = f"about {self._teacher_steps:,} further steps of the environment for each seed"
            return [f"The init policy has other networks, so it is distilled, over {steps}."]
        if self.distills:
            return ["The init policy has other networks, so it is distilled, on the data."]
        return ["The policy starts as a clone of the data."] * self.clones

    def check(self) -> None:
        """Raise if the agent cannot start in this way."""
        agent, data = self.config.agent, self.config.data
        if data is not None:
            _check_data(agent, data, self._steps, self.env_spec)
            if not (self.stores_data or self.clones):
                raise UpslopeError(
                    f"{agent.name} would use the data only to start from a clone, and init takes "
                    "the place of that. Leave one out, or train sac or dqn on data with rewards."
                )
        if not self.clones:
            return
        if self.distills and self._head is None:
            raise UpslopeError(
                f"The init policy has another network, and cannot be distilled into {agent.name}. "
                "Train with the agent and the network that it was trained with."
            )
        if not self.distills and self._head != "actor":
            raise UpslopeError(
                f"{agent.name} has no actor that could start as a clone of the data. Use ppo or "
                "sac, or dqn if the data have rewards."
            )

    def check_masks(self, states: Iterable[RunState]) -> None:
        """Raise as soon as the environment rules out an action, if the stored data never do."""
        if self._lacks_masks and any(state.saw_masks for state in states):
            raise UpslopeError(
                "The environment has masks that rule out actions and the data have none, so their "
                "targets would count illegal actions. Read the data with mask=. Or train bc on "
                "them, and give its policy as init."
            )

    @functools.cached_property
    def _lacks_masks(self) -> bool:
        return self.stores_data and not self.config.is_offline and bool(self._steps.mask.all())

    def state(self, runner: Runner, agent: Any, seed: int, schedules: Schedules) -> RunState:
        """The first state of a seed."""
        snapshot = self._clone(seed) if self.clones else self.init and self.init.snapshot
        snapshot = jax.device_get(snapshot)  # Or its device would become the run's.
        state = runner.start(seed, snapshot)
        return with_data(agent, state, self._steps, schedules) if self.stores_data else state

    @functools.cached_property
    def _steps(self) -> LoggedSteps:
        assert self.config.data is not None
        return steps_for(self.config.data, self.env_spec.spaces)

    @functools.cached_property
    def _head(self) -> str | None:
        actor: Any = build(self.config.agent.member, self.env_spec.spaces).actor
        return acting_head(actor.networks)

    @property
    def _teacher_steps(self) -> int:
        options = self.config.options
        return int(np.clip(_TEACHER_SHARE * (options.steps or np.inf), *_TEACHER_STEPS))

    def _clone(self, seed: int) -> Any:
        """A snapshot that takes the logged actions, or the init policy's greedy ones."""
        data, student, spaces = self.config.data, self.config.agent.member, self.env_spec.spaces
        if data is None:
            assert self.init
            playing = EvalOptions(episodes=self._teacher_steps, seed=seed + 1, sample=True)
            data = collect_in(self.env_spec, self.init, playing, self._teacher_steps, max_envs=1)
        steps = steps_for(data, spaces)
        labels = actions_along(self.init, data) if self.init else steps.action
        steps = steps._replace(extras={"label": labels})
        cloning = Cloning.of(student, self._head)  # type: ignore[arg-type]
        net = fit(cloning, spaces, steps, _CLONING_UPDATES, seed)[1]
        normalizer = cloning.student.normalizer.start(student, net.normalizer.inputs, None)
        return normalizer.snapshot(net.params)


def _check_data(agent: Any, data: Dataset, steps: LoggedSteps, env_spec: EnvSpec) -> None:
    reads_rewards = getattr(agent, "needs_rewards", False) or agent.member.see_last_reward
    if reads_rewards and not contents_of(data).has_rewards:
        raise UpslopeError(
            f"{agent.name} reads rewards, and the data have none. Read them with reward=, or "
            "train bc, without see_last_reward."
        )
    for leaf in (x for x in env_spec.spaces.action.leaves if x.kind == "box"):
        sizes = abs(leaf.pick(steps.action)).max(axis=0)[~leaf.bounded]
        if (sizes > _UNBOUNDED_SCALE[1]).any() or (
            (sizes > 0) & (sizes < _UNBOUNDED_SCALE[0])
        ).any():
            raise UpslopeError(
                f"{leaf.name} has no bounds to scale it by, and its logged values, up to "
                f"{sizes.max():.3g}, are not near 1 in size. Give the Box its real range."
            )
