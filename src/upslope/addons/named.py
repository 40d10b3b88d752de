"""Add-ons that are settings and not code, so that a config or a flag can hold them."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from upslope.config.convert import Code
from upslope.config.fields import Config
from upslope.learning.addon import Addon


@dataclass(frozen=True, kw_only=True)
class NamedAddon(Config, Addon):
    """An agent takes at most one of each kind, unless that `is_repeatable`."""

    name: ClassVar[str]
    """Its key in a config, and its flag."""
    example: ClassVar[str]
    """A setting to show in help and in errors."""
    is_repeatable: ClassVar[bool] = False

    @property
    def label(self) -> str:
        """Its class, with the settings that differ from the defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        changed = [
            f"{name}={Code.of(x).name if callable(x) or isinstance(x, Code) else x}"
            for name, x in self.values().items()
            if x != defaults[name]
        ]
        return f"{type(self).__name__}({', '.join(changed)})"
