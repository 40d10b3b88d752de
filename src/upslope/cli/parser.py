"""Flags for the fields of settings classes. Values stay text; the fields convert them."""

import argparse
import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from upslope.addons.listing import NAMED
from upslope.cli.main import COMMANDS
from upslope.config.agent_config import AgentConfig
from upslope.config.aliases import OTHER_LIBRARIES
from upslope.config.fields import Config
from upslope.core.errors import UpslopeError, unknown_name
from upslope.core.observation_keys import Key, Set
from upslope.io import config_file
from upslope.registry import AGENTS, given_agent, names_agent


class Parser(argparse.ArgumentParser):
    """Reports only the flags that were given, and raises `UpslopeError` for bad ones."""

    def __init__(self, command: str, usage: str) -> None:
        super().__init__(
            f"upslope {command}",
            f"%(prog)s {usage}",
            COMMANDS[command],
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self._flags = {"--help"}
        self._joined: set[str] = set()
        """The names of the flags, whose words make one value."""
        self._fixed: set[str] = set()
        """The flags of settings that exist, but that a resumed run cannot change."""

    def flag(
        self, name: str, doc: str, metavar: str = "VALUE", group: Any = None, **how: Any
    ) -> None:
        """Add `--name`. Several agents may declare the same one."""
        flag = flag_for(name)
        if flag not in self._flags:
            self._flags.add(flag)
            self._joined |= set() if how.get("action") == "append" else {name}
            how = how if how.get("action") == "store_true" else {"metavar": metavar, **how}
            (group or self).add_argument(flag, help=doc.replace("%", "%%"), **how)

    def fields(self, settings: Config, title: str, only: Iterable[str] | None = None) -> None:
        """Add a flag for each of some settings."""
        group = self.add_argument_group(title)
        for field in settings.fields():
            if only is None or field.name in only:
                doc = field.metadata.get("doc", "")
                doc += "" if field.default is None else f" Default: {shown(field.default)}."
                if field.type in (bool, bool | None):
                    self.flag(field.name, doc, "BOOL", group, nargs="?", const="true")
                elif field.type == bool | tuple[str, ...]:
                    self.flag(field.name, doc, "NAME", group, nargs="*")
                elif field.type in (tuple[Key, ...], tuple[Set, ...]):
                    self.flag(field.name, doc, "KEY", group, nargs="+", action="extend")
                else:
                    many = {"nargs": "+"} if isinstance(field.default, tuple) else {}
                    self.flag(field.name, doc, group=group, **many)

    def settings(self, arguments: Sequence[str]) -> None:
        """Add every agent's flags, each described by the agent named or the first that has it."""
        named = [AGENTS.get(x.lower()) or given_agent(x) for x in arguments[:1] if names_agent(x)]
        for agent in (x for x in (*named, *AGENTS.values()) if isinstance(x, AgentConfig)):
            self.fields(agent, f"{agent.name} settings (a preset may change the defaults)")

    def real_valued_settings(self) -> None:
        """Add the flags of the agents' settings that can change when a run is resumed."""
        group = self.add_argument_group("settings that can change, for the agents that have them")
        docs: dict[str, dict[str, str]] = {}
        for agent in AGENTS.values():
            for field in (x for x in agent.fields() if x.name in agent.schedules()):
                docs.setdefault(field.name, {}).setdefault(field.metadata["doc"], agent.name)
        for name, agents in docs.items():
            usual, *others = agents
            doc = usual + "".join(f" For {agents[x]}: {x}" for x in others)
            self.flag(name, doc, group=group)
        self._fixed = {flag_for(x.name) for agent in AGENTS.values() for x in agent.fields()}

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The given values by name. Underscores may stand for dashes; `--no-x` is `--x false`."""
        given = vars(self.parse_intermixed_args([self._respelled(word) for word in arguments]))
        return {
            name: (" ".join(value) or "true")
            if isinstance(value, list) and name in self._joined
            else value
            for name, value in given.items()
        }

    def error(self, message: str) -> NoReturn:
        """Raise, where argparse would exit."""
        hint = " A flag may have taken it, so put it first." * ("required: DIR" in message)
        usage = (self.usage or "") % {"prog": self.prog}
        raise UpslopeError(f"{message}.{hint} See {self.prog} --help. Usage: {usage}")

    def _respelled(self, word: str) -> str:
        if re.fullmatch(r"-[\d.]+e[-+]?\d+", word):  # argparse would take it for a flag.
            return f" {word}"
        if not word.startswith("--") or word == "--":
            return word
        flag, equals, value = word.partition("=")
        flag = flag.lower().replace("_", "-")
        if flag in self._flags:
            return flag + equals + value
        if not equals and f"--{flag.removeprefix('--no-')}" in self._flags:
            return f"--{flag.removeprefix('--no-')}=false"
        if flag in self._fixed:
            raise UpslopeError(
                f"{flag} cannot change when a run is resumed, as only real-valued settings can. "
                "Leave it out, or start from this run's policy with upslope train --init FILE."
            )
        if flag == "--env":
            self.error("unknown flag --env")
        if ours := OTHER_LIBRARIES.get(flag[2:].replace("-", "_")):
            meant = " or ".join(repr(flag_for(name)) for name in ours)
            raise UpslopeError(f"Unknown flag {word!r}. Did you mean {meant}?")
        for name, kind in NAMED.items():
            if (key := flag[2:].replace("-", "_")) in kind.__dataclass_fields__:
                meant = flag_for(name)
                raise UpslopeError(f"Unknown flag {word!r}. Did you mean '{meant} {key}=...'?")
        raise unknown_name("flag", flag, self._flags)


def flag_for(name: str) -> str:
    """A setting's name as a flag: `--env-kwargs` for `env_kwargs`."""
    return f"--{name.replace('_', '-')}"


def parse_yaml(name: str, text: str) -> Any:
    """The value of a flag that takes YAML."""
    try:
        value = config_file.parse(text)
        if isinstance(value, str) or any(
            ":" in str(key) for key in (value if isinstance(value, dict) else ())
        ):
            raise UpslopeError("write it as in '{size: 5}', with a space after each colon.")
        if name in config_file.ARGUMENTS:
            config_file.check_unambiguous(value)
        return config_file.as_text(value)
    except UpslopeError as error:
        raise UpslopeError(f"{flag_for(name)}: {error}") from None


def shown(default: Any) -> str:
    """A default as it would be typed."""
    if isinstance(default, tuple):
        return ",".join(map(str, default)) or "none"
    return str(default).lower() if default is None or isinstance(default, bool) else str(default)
