"""Add-ons as a config or a saved learner records them. One that is code is recorded by name."""

from collections.abc import Mapping, Sequence
from typing import Any

from upslope.addons.listing import checked_addons, named_addons
from upslope.addons.named import NamedAddon
from upslope.config.convert import Code
from upslope.core.errors import UpslopeError
from upslope.io import serialization
from upslope.learning.addon import Addon


def record_addons(addons: Sequence[Addon]) -> dict[str, Any]:
    """Plain data: the names of users' own under "addons", and each other's settings."""
    own = [serialization.record(Code(x.label)) for x in addons if not isinstance(x, NamedAddon)]
    named: dict[str, Any] = {}
    for addon in (x for x in addons if isinstance(x, NamedAddon)):
        settings = serialization.record_settings(addon)
        named[addon.name] = (
            [*named.get(addon.name, []), settings] if addon.is_repeatable else settings
        )
    return {"addons": own, **named}


def recall_addons(recorded: Mapping[str, Any], given: Any) -> tuple[Addon, ...]:
    """The add-ons on record. Those that hold code must be `given` again, and the rest may be."""
    again, named = checked_addons(given), named_addons(recorded)
    repeated = {type(addon) for addon in again}
    restored = [
        x for x in named if type(x) not in repeated and not any(serialization.code_in(vars(x)))
    ]
    addons = checked_addons([*again, *restored])
    wanted = [getattr(x, "name", x) for x in recorded.get("addons") or ()] + [
        x.label for x in named
    ]
    if sorted(addon.label for addon in addons) != sorted(wanted):
        raise UpslopeError(
            f"This was saved with the add-ons [{', '.join(wanted)}], not "
            f"[{', '.join(addon.label for addon in addons)}], and they cannot change. A saved file "
            "holds no code, so pass your own again as addons=, or with --addons, and leave the "
            "others out."
        )
    return addons
