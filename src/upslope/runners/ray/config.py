"""What the user says about Ray, and how a run is laid out over its workers."""

import re
import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from upslope.config.agent_config import AgentConfig
from upslope.config.fields import Config, setting
from upslope.core.errors import UpslopeError, UpslopeWarning, brief

LOCAL = "local"
MOST_WORKERS = 10_000

RayMode = Literal["sync", "async", "gradients", "seeds"]


@dataclass(frozen=True)
class Ray(Config):
    """Run on `workers` Ray actors. With no `address`, Ray is started on this machine for the run.

    With no `mode`, an agent runs in its own, or each actor runs whole seeds if there are several
    and fewer than two workers for each.
    """

    workers: int = setting(1, "Ray actors to run on.", least=1, most=MOST_WORKERS)
    address: str = setting(LOCAL, "The cluster's HOST:PORT, auto, or local to start one.")
    _: KW_ONLY
    mode: RayMode | None = setting(None, "sync, async, gradients or seeds; none is automatic.")
    queue_rollouts: int = setting(
        2, "In the mode async, how far an actor may run ahead.", least=1, most=1_000
    )

    def __post_init__(self) -> None:
        if self.address is None:
            object.__setattr__(self, "address", LOCAL)
        super().__post_init__()
        if "://" in self.address:
            raise UpslopeError(
                f"{self.address} is a URL, and the learner must run on a node of the cluster. Run "
                "there, and give the HOST:PORT that `ray start --head` printed, or auto."
            )
        port = re.fullmatch(r"\S{1,255}:([0-9]{1,5})", self.address)
        if self.address not in (LOCAL, "auto") and not (port and int(port[1]) < 2**16):
            raise UpslopeError(
                f"A Ray address is HOST:PORT, as in 10.0.0.1:6379, or auto, or {LOCAL}, not "
                f"{brief(self.address)}."
            )

    def layout(self, agent: AgentConfig, seeds: int) -> "Layout":
        """Lay out a run. Raises for a mode that the agent cannot learn in."""
        each = max(1, self.workers // seeds)
        mode = self.mode or ("seeds" if seeds > 1 and each == 1 else agent.worker_mode)
        if mode not in ("sync", "seeds", agent.worker_mode):
            raise UpslopeError(
                f"{agent.name} needs fresh data from all its environments at every update, so it "
                f"cannot run in the mode {mode}. Leave the mode out, or train impala, a3c, dqn or "
                "sac."
                if agent.worker_mode == "sync"
                else f"{agent.name} runs in the modes {agent.worker_mode}, sync and seeds, not "
                f"{mode}. Leave the mode out."
            )
        if mode != "async" and self.queue_rollouts != Ray.queue_rollouts:
            raise UpslopeError(
                f"queue_rollouts has no effect in the mode {mode}, only in async. Leave it out."
            )
        return Layout(mode, self.workers if mode == "seeds" else each)


class Layout(NamedTuple):
    """A mode, with the workers of each seed; in the mode "seeds", those of the whole run."""

    mode: RayMode
    workers: int

    @property
    def lags(self) -> bool:
        """Whether workers act on weights that the learner has since changed."""
        return self.mode in ("async", "gradients")

    def fitted(self, seeds: int, num_envs: int) -> "Layout":
        """The layout without the workers that would have nothing to do."""
        most, what = (seeds, "seeds") if self.mode == "seeds" else (num_envs, "num_envs")
        if self.workers > most:
            message = f"{what}={most} is work for only {most} of the {self.workers} Ray workers."
            warnings.warn(message, UpslopeWarning, stacklevel=2)
        return self._replace(workers=min(self.workers, most))
