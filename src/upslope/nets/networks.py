"""An agent's networks by name."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from upslope.core.errors import UpslopeError, one_of
from upslope.core.interfaces import Params
from upslope.nets.critics import ActionInputCritic, QCritic, ValueHead
from upslope.nets.encoder import Encoder
from upslope.nets.layers import Head
from upslope.nets.module import Module, PytreeWeights

_CRITICS = ValueHead, QCritic, ActionInputCritic
_RESERVED = "masks", "auxiliary", "probes", "curiosity"
"""The groups that add-ons bring. Names that `Net` has methods for are checked there."""


class Networks:
    """Each keyword argument is a parameter group, which phases train by its name.

    A group is an initialized upslope network, an array, a dict of arrays, or any other pytree,
    such as an Equinox module. One must be `encoder`.

    Args:
        acting: The groups that `act` reads, and so a saved policy keeps, beside the encoder.
            `None` is all of them.
        target: The groups that get a target network, which starts as a copy.
        representation: The encoder and the head whose features auxiliary losses train. The
            default is `encoder` and the first group in `acting`.
    """

    def __init__(
        self,
        *,
        acting: Sequence[str] | None = None,
        target: Sequence[str] = (),
        representation: tuple[str, str] | None = None,
        **groups: Any,
    ) -> None:
        if not isinstance(groups.get("encoder"), Encoder):
            raise UpslopeError("Networks needs encoder=Encoder(self, spaces).init(key).")
        for name, group in groups.items():
            if name in _RESERVED:
                raise UpslopeError(f"The name {name!r} belongs to an add-on. Rename that network.")
            if isinstance(group, Module) and group.params is None:
                raise UpslopeError(f"The network {name!r} has no weights. Call .init(key) on it.")
        self._acting = None if acting is None else _listed(acting)
        self._representation = representation
        self.groups = groups
        self.encoders = [name for name, x in groups.items() if isinstance(x, Encoder)]
        self.memory_size = 0
        for name in self.encoders:
            groups[name] = encoder = groups[name].with_params(groups[name].params)
            encoder.memory_start = self.memory_size
            self.memory_size += encoder.memory_size
        heads = self._known(groups if acting is None else acting)
        heads = [name for name in heads if name != "encoder"]
        # An RNN has to follow the episode while acting, even if only a critic reads it.
        recurrent = [name for name in self.encoders if groups[name].memory_size]
        self.acting = tuple(dict.fromkeys(["encoder", *recurrent, *heads]))
        self.target = tuple(self._known(target))
        self.representation = self._known(representation or ("encoder", *heads[:1]))
        self._pytrees = {
            name: PytreeWeights(group, f"The network {name!r}")
            for name, group in groups.items()
            if not (isinstance(group, Module) or _is_plain(group))
        }
        self.params: Params = {name: self.params_of(name, x) for name, x in groups.items()}

    def add(
        self,
        *,
        acting: Sequence[str] = (),
        target: Sequence[str] = (),
        representation: tuple[str, str] | None = None,
        **groups: Any,
    ) -> "Networks":
        """A copy with more groups, or with others in place of those of the same name."""
        return Networks(
            acting=None if self._acting is None else [*self._acting, *_listed(acting)],
            target=[*self.target, *_listed(target)],
            representation=representation or self._representation,
            **{**self.groups, **groups},
        )

    @property
    def critics(self) -> list[str]:
        """The groups beside the acting ones that values are computed with."""
        kinds = (*_CRITICS, Encoder)
        return [x for x, y in self.groups.items() if isinstance(y, kinds) and x not in self.acting]

    def check_feature_use(self, agent: str) -> None:
        """Raise if acting could read critic-only features, or would give a set's rows an order."""
        layout = self.groups["encoder"].layout
        for name, group in self.groups.items():
            if isinstance(group, Encoder) or _is_plain(group):
                continue
            is_head = isinstance(group, Head) and group.layers.layout
            is_actor = is_head and not isinstance(group, _CRITICS)
            if layout.critic_only and name in self.acting and not (is_actor and self._acting):
                raise UpslopeError(
                    f"{agent} cannot take critic_only, since it acts with its critic. Use an "
                    "actor-critic such as PPO or SAC, or list those keys in ignore."
                )
        heads = [self.groups[name] for name in self.acting]
        if layout.picks and not any(getattr(head, "scorer", None) for head in heads):
            raise UpslopeError(
                f"{agent} has no head that can pick a row of a set. Use PPO, DQN or SAC, or give "
                "the Set no action."
            )

    def bind(self, name: str, params: Any) -> Any:
        """A group as it was given, with other weights."""
        if name in self._pytrees:
            return self._pytrees[name].module(params)
        group = self.groups.get(name)
        return group.with_params(params) if isinstance(group, Module) else params

    def project(self, name: str, params: Any) -> Any:
        """A group's weights, within the constraints of its network."""
        group = self.groups.get(name)
        return group.project(params) if isinstance(group, Module) else params

    def params_of(self, name: str, group: Any) -> Any:
        """The inverse of `bind`."""
        if name in self._pytrees:
            return self._pytrees[name].params_of(group)
        if isinstance(group, Module):
            return group.params
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), group)

    def _known(self, names: Any) -> list[str]:
        return [one_of("network", name, self.groups) for name in _listed(names)]


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _is_plain(group: Any) -> bool:
    """Whether it is only arrays and numbers, in containers that cannot be called."""
    leaves = jax.tree.leaves(group, is_leaf=callable)
    return all(isinstance(x, float | int) or hasattr(x, "__array__") for x in leaves)
