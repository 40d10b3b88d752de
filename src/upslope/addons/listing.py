"""The `addons` argument, and the add-ons that a config names."""

from collections.abc import Mapping, Sequence
from typing import Any

from upslope.addons.auxiliary import Auxiliary
from upslope.addons.cost_limit import CostLimit
from upslope.addons.curiosity import Curiosity
from upslope.addons.custom import Loss, Reward, UseRule
from upslope.addons.hindsight import Hindsight
from upslope.addons.named import NamedAddon
from upslope.addons.prune import Prune
from upslope.addons.self_play import SelfPlay
from upslope.config.convert import plain_name
from upslope.core.errors import UpslopeError, brief
from upslope.learning.addon import Addon
from upslope.learning.phase import check_unique

_KINDS = Auxiliary, CostLimit, Curiosity, Hindsight, Prune, SelfPlay
NAMED: dict[str, type[NamedAddon]] = {kind.name: kind for kind in _KINDS}


def checked_addons(addons: Any) -> tuple[Addon, ...]:
    """Read the `addons` argument, and put them in the order in which they apply."""
    listed = addons if isinstance(addons, Sequence) and not isinstance(addons, str) else [addons]
    for addon in listed:
        if not isinstance(addon, Addon):
            raise UpslopeError(
                f"{brief(addon)} is not an add-on. Give one such as up.Hindsight() or "
                "up.Prune(...), a loss in up.Loss(name, function), or a rule or an optimizer in "
                "up.UseRule(phase, rule)."
            )
    ruled = [addon.phase for addon in listed if isinstance(addon, UseRule)]
    if len(set(ruled)) < len(ruled):
        raise UpslopeError("Two UseRule add-ons name the same phase, which has one rule. Keep one.")
    for own in (Loss, Reward):
        check_unique([addon.name for addon in listed if isinstance(addon, own)])
    check_unique([key for addon in listed for key in addon.cost_limits])
    for kind in (x for x in NAMED.values() if not x.is_repeatable):
        if sum(isinstance(addon, kind) for addon in listed) > 1:
            raise UpslopeError(f"An agent takes one {kind.__name__}. Keep one, or merge them.")
    return tuple(sorted(listed, key=lambda addon: addon.stage))


def named_addons(values: Mapping[str, Any]) -> list[Addon]:
    """The add-ons whose settings are among a config's values."""
    return [
        kind(**settings_of(name, entry))
        for name, kind in NAMED.items()
        if (given := values.get(name)) is not None
        for entry in (given if kind.is_repeatable and isinstance(given, list) else [given])
    ]


def settings_of(name: str, value: Any) -> dict[str, Any]:
    """An add-on's entry in a config, under plain names."""
    if not isinstance(value, Mapping):
        example = NAMED[name].example.replace("=", ": ")
        raise UpslopeError(f"{name} must hold settings, as in {{{example}}}, not {brief(value)}.")
    settings = {plain_name(key): x for key, x in value.items()}
    if len(settings) < len(value):
        raise UpslopeError(f"A setting of {name} is given twice.")
    return settings
