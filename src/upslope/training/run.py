"""The result of training."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from upslope.core.errors import UpslopeError
from upslope.inference.policy import Policy
from upslope.logging.metrics import Row
from upslope.training.in_memory import InMemory
from upslope.training.teams import fixed_players


@dataclass(frozen=True)
class Run:
    """What `train` and `resume` return."""

    policies: tuple[Policy, ...] = field(repr=False)
    """Each seed's final policy; of a team, the member that was chosen on separate episodes."""
    history: list[Row] = field(repr=False)
    """The rows of `metrics.jsonl`, ordered by steps and then by seed."""
    steps: int
    """Transitions made per seed."""
    path: Path | None
    compiled: bool
    """Whether the environment ran inside the compiled program."""
    teams: tuple[tuple[Policy, ...], ...] = field(repr=False)
    """For each seed, every member's final policy. An agent other than DiCE is a team of one."""
    best_policies: tuple[Policy, ...] = field(default=(), repr=False)
    """Each seed's policy with the best evaluation. Empty unless every seed has one."""
    _kept: InMemory | None = field(default=None, repr=False, compare=False)

    @property
    def policy(self) -> Policy:
        """The first seed's final policy."""
        return self.policies[0]

    @property
    def agents(self) -> dict[str, Any]:
        """In a game: the first seed's final policy for each agent, or its `Fixed` entry."""
        return self.policy.agents | fixed_players(self._kept and self._kept.config.teams)

    @property
    def best(self) -> Policy:
        """The first seed's policy with the best evaluation, among those within any cost limits."""
        if self._kept and (best := self._kept.best.get(self._kept.config.options.seed)):
            return best
        if not self.best_policies and any("eval/cost/" in name for x in self.history for name in x):
            raise UpslopeError(
                "The seed had no evaluation within the cost limits, so it has no best policy. "
                "run.policy is the last, and run.history has the costs."
            )
        if not self.best_policies:
            raise UpslopeError(
                "This run made no evaluation, so it has no best policy. Train with eval_every, or "
                "take run.policy, which is the last."
            )
        return self.best_policies[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": None}


def kept_by(run: Run) -> InMemory:
    """A run's config and state, for the rest of the package."""
    if run._kept is None:  # noqa: SLF001
        raise UpslopeError("A pickled Run has lost its config and its state. Pass its folder.")
    return run._kept  # noqa: SLF001
