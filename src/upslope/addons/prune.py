"""Pruning on an agent: one mask for each layer, however many phases train it."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from upslope.addons.named import NamedAddon
from upslope.config.fields import Requires, setting
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError, one_of
from upslope.core.interfaces import Metrics, Params
from upslope.learning.addon import PROGRESS, PROGRESS_SCHEDULE
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.learning.normalizers import ReturnNormalizer
from upslope.learning.phase import Phase
from upslope.rules.pruning import Cuts, Pruned, by_name, first_cuts, masked, require_one_mode
from upslope.rules.rule import Objective, Report
from upslope.rules.surgery import Surgery

_SPLICE = Requires("splice=True", lambda values: values["splice"])
_SPARSITY = Requires("sparsity", lambda values: values["sparsity"] is not None)


@dataclass(frozen=True, kw_only=True)
class Prune(NamedAddon):
    """Dynamic Network Surgery on an agent's networks. Times are fractions of the run."""

    name: ClassVar[str] = "prune"
    example: ClassVar[str] = "sparsity=0.9"
    stage: ClassVar[int] = 3

    sparsity: float | None = setting(
        None, "Target sparsity: the final fraction of weights to prune.", least=0, most=0.9999
    )
    threshold: float | None = setting(
        None, "Prune by a fixed magnitude threshold instead.", least=0
    )
    deviations: float | None = setting(
        None, "Prune below each layer's mean magnitude plus this many standard deviations."
    )
    splice: bool = setting(True, "Let pruned weights regrow; false is gradual magnitude pruning.")
    allocation: Literal["erk", "uniform"] = setting(
        "erk", "Sparsity by layer: erk, which spares small layers, or uniform.", needs=_SPARSITY
    )
    groups: tuple[str, ...] | None = setting(
        None, "Parameter groups to prune; none is all of the agent's."
    )
    start_share: float = setting(0.1, "Fraction of the run before pruning starts.", least=0, most=1)
    ramp_share: float = setting(
        0.5, "Fraction of the run over which sparsity ramps up.", least=0, most=1, needs=_SPARSITY
    )
    stop_share: float = setting(
        0.75, "Fraction of the run after which masks are frozen.", least=0, most=0.99
    )
    period_share: float = setting(
        0.01, "Maximum fraction of the run between mask refreshes.", least=1e-6, needs=_SPARSITY
    )
    refresh_decay: float = setting(
        1e-3, "Decay rate of the probability of a mask refresh.", least=0, needs=_SPLICE
    )
    refresh_power: float = setting(
        1.0, "Exponent of the decay of the refresh probability.", least=0, needs=_SPLICE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_mode(self.sparsity, self.threshold, self.deviations)
        if self.groups == ():
            raise UpslopeError("groups is empty. Name some, or leave it out to prune them all.")
        if self.ready_share > self.stop_share + 1e-9:
            raise UpslopeError(
                f"Masks would stop changing at stop_share={self.stop_share}, before pruning is "
                "complete. Raise it, or lower start_share or ramp_share."
            )

    @property
    def ready_share(self) -> float:
        """The fraction of the run at which the ramp ends, or else the first mask is made."""
        return self.start_share + (1e-6 if self.sparsity is None else self.ramp_share)

    def schedules(self) -> dict[str, Linear]:
        return PROGRESS_SCHEDULE

    def init(self, net: Net, key: Array) -> Params:
        """The group "masks". Each network reaches the sparsity by itself."""
        # PopArt also sets this layer, outside any phase, which a mask would undo.
        has_popart = isinstance(net.normalizer, ReturnNormalizer) and net.agent.scale_rewards
        rescaled = ("critic/output/",) * has_popart

        def is_prunable(group: Params) -> Any:
            flags = [not name.startswith(rescaled) for name in by_name(group)]
            return jax.tree.unflatten(jax.tree.structure(group), flags)

        cuts: Cuts = {}
        for group in self._groups(net):
            cuts |= first_cuts(self._surgery, {group: net.params[group]}, is_prunable)
        if not cuts:
            raise UpslopeError(f"There is nothing to prune in {', '.join(self._groups(net))}.")
        return {"masks": cuts}

    def apply(self, phases: dict[str, Phase], net: Net) -> list[Phase]:
        """Each phase that trains a pruned group, with its rule behind the masks."""
        groups = set(self._groups(net)) - {"temperature"}
        return [
            _MaskedPhase(
                **vars(phase),
                pruned=Pruned(phase.rule, self._surgery),
                time=net.hyperparameters[PROGRESS],
            )
            for phase in phases.values()
            if not groups.isdisjoint(phase.trains)
        ]

    @property
    def _surgery(self) -> Surgery:
        values = {name.removesuffix("_share"): x for name, x in self.values().items()}
        return Surgery(**{name: x for name, x in values.items() if name != "groups"})

    def _groups(self, net: Net) -> list[str]:
        phases = net.agent.phases()
        trained = list(dict.fromkeys(group for phase in phases for group in phase.trains))
        if self.groups is None:
            return trained
        return [one_of("parameter group", name, trained) for name in self.groups]


@dataclass(frozen=True, kw_only=True)
class _MaskedPhase(Phase):
    """A phase that keeps its masks among the parameters, where every phase finds them."""

    pruned: Pruned
    time: Array

    def step(
        self, net: Net, rule_state: Any, batch: Batch, key: Array
    ) -> tuple[Params, Any, Metrics]:
        pruned = dataclasses.replace(self.pruned, rule=self.rule)  # A learner may have wrapped it.
        inner = dataclasses.replace(self, rule=_PrunedByProgress(pruned, self.time))
        state = rule_state, net.params["masks"]
        params, (rule_state, cuts), metrics = Phase.step(inner, net, state, batch, key)
        if "target" in params:
            # An average of masked weights keeps a fading trace of those that are masked for good.
            is_over, target = self.time >= self.pruned.surgery.stop, params["target"]
            pairs = masked(target, cuts), target
            params["target"] = jax.tree.map(lambda *x: jnp.where(is_over, *x), *pairs)
        return {**params, "masks": cuts}, rule_state, metrics


@dataclass(frozen=True)
class _PrunedByProgress:
    pruned: Pruned
    time: Array

    @property
    def fuse(self) -> Any:
        return self.pruned.fuse

    def init(self, params: Any) -> Any:
        return self.pruned.rule.init(params)

    def step(
        self, objective: Objective, params: Any, state: Any, key: Array | None = None
    ) -> tuple[Any, Any, Report]:
        return self.pruned.step_at(self.time, objective, params, state, key)
