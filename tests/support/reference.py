"""Writes the two reference pages from the code, and lists the public surface."""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

from upslope.cli import main, parser
from upslope.config.fields import Config
from upslope.envs.gridworld import FOUR_ROOMS

DOCS = Path(__file__).parents[2] / "docs"
MODULES = "", ".rules", ".remat", ".options", ".envs.gridworld", ".envs.bsuite"
MADE_BY_US = "Checkup", "Evaluation", "Export", "LearnedFeatures", "Policy", "Run", "Tuning"
"""Users receive these, so their constructors are not public."""
SETTINGS_PAGES = {"Prune": "pruning"}

API = """# API

These are the public names, along with the documented names of phases, losses, parameter groups and
metrics. Anything else may change between releases, even if it has no underscore. Settings classes
are frozen dataclasses that take keywords; their pages give each field and its default."""

COMMAND_LINE = """# Command line

`upslope COMMAND --help` prints this, and any settings of agents.
In a flag, letter case is free and underscores may stand
for dashes. `--no-x` is `--x false`. The exit code is 0, 1 after a refusal, or 130 after Ctrl-C.
Results go to standard output, and progress and warnings to standard error."""


def public():
    for suffix in MODULES:
        module = importlib.import_module(f"upslope{suffix}")
        names = sorted(module.__all__, key=lambda name: (not name.islower(), name.lower()))
        yield module.__name__, {name: getattr(module, name) for name in names}


def signature(function):
    """With defaults, and without `self` or types."""
    parameters = [
        x.replace(annotation=x.empty)
        for x in inspect.signature(function).parameters.values()
        if x.name not in ("self", "_others")
    ]
    text = str(inspect.Signature(parameters)).replace(repr(FOUR_ROOMS), "FOUR_ROOMS")
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def is_settings(value):
    return inspect.isclass(value) and issubclass(value, Config)


def call_of(name, value):
    if name in MADE_BY_US or not callable(value):
        return name
    if inspect.isclass(value) and (
        issubclass(value, Exception) or value.__dict__.get("_is_protocol")
    ):
        return name
    return name + signature(value)


def members(kind):
    """Each as it is written, with its description. Settings and add-ons have no public ones."""
    if not inspect.isclass(kind) or is_settings(kind) or hasattr(kind, "stage"):
        return {}
    found = {}
    for owner in reversed([x for x in kind.__mro__ if x.__module__.startswith("upslope")]):
        source = inspect.getsource(owner)
        for name in inspect.get_annotations(owner):
            doc = re.search(rf'(?s)\n    {name}: [^\n]*\n    """(.*?)"""', source)
            found[name] = name, doc[1] if doc else ""
        for name, value in vars(owner).items():
            if inspect.isfunction(value) or isinstance(value, classmethod):
                found[name] = (
                    name + signature(getattr(kind, name)),
                    inspect.getdoc(getattr(kind, name)),
                )
            elif isinstance(value, property):
                found[name] = name, value.__doc__
    return dict(entry for name, entry in found.items() if not name.startswith("_"))


def cell(text):
    return " ".join((text or "").split()).replace("|", "\\|")


def described(value):
    if not callable(value):
        return [f"```text\n{str(value).strip()}\n```"]
    text, _, arguments = (inspect.getdoc(value) or "").partition("\n\nArgs:\n")
    rows = re.findall(r"(?ms)^    (\w+): (.*?)(?=^    \w|\Z)", arguments)
    return [text, table("Argument", dict(rows))]


def table(heading, rows):
    lines = [f"| `{name}` | {cell(doc)} |" for name, doc in rows.items()]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines]) if rows else ""


def api():
    parts = [API]
    for module, values in public():
        parts.append(f"## {module}")
        settings = {}
        for name, value in values.items():
            page = SETTINGS_PAGES.get(name, re.sub("(?<=n)Critic", "-critic", name).lower())
            if is_settings(value):
                settings[name] = (
                    f"{inspect.getdoc(value).splitlines()[0]} See [its page]({page}.md)."
                )
                continue
            parts.append(f"### {name}")
            if (call := call_of(name, value)) != name:
                parts.append(f"`{call}`")
            told = {name: doc for name, doc in members(value).items() if doc}
            fields = ", ".join(f"`{name}`" for name, doc in members(value).items() if not doc)
            parts += [*described(value), fields and f"It has {fields}{' and:' if told else '.'}"]
            parts.append(table("Member", told))
        parts += ["### Settings", table("Class", settings)] * bool(settings)
    return "\n\n".join(filter(None, parts)) + "\n"


def parser_of(command):
    class StopError(Exception):
        pass

    def stop(parser, arguments):
        raise StopError(parser)

    with mock.patch.object(parser.Parser, "read", stop):
        try:
            main.main([command])
        except StopError as stopped:
            return stopped.args[0]


def arguments_of(parser, *, settings):
    groups = [x for x in vars(parser)["_action_groups"] if settings or " settings " not in x.title]
    return [x for group in groups for x in vars(group)["_group_actions"] if x.dest != "help"]


def value_of(argument):
    forms = {"?": "[{}]", "*": "[{}...]", "+": "{}..."}
    return [forms.get(argument.nargs, "{}").format(argument.metavar)] * bool(argument.metavar)


def command_line():
    parts = [COMMAND_LINE]
    for command, text in main.COMMANDS.items():
        parser = parser_of(command)
        rows = {
            " ".join([*x.option_strings, *value_of(x)]): x.help.replace("%%", "%")
            for x in arguments_of(parser, settings=False)
            if x.help != argparse.SUPPRESS
        }
        usage = (parser.usage % {"prog": parser.prog}).strip()
        parts += [f"## {command}", text, f"```text\n{usage}\n```", table("Argument", rows)]
        if len(arguments_of(parser, settings=True)) > len(rows):
            parts.append("Each of the [agent's settings](agents.md) is a flag too.")
    return "\n\n".join(filter(None, parts)) + "\n"


def surface():
    """One line for each promise. An agent's defaults are free to improve, so they are left out."""
    lines = []
    for module, values in public():
        for name, value in values.items():
            if is_settings(value):
                fields = dataclasses.fields(value)
                lines += [f"{module}.{name}({x.name}{'=' * x.kw_only})" for x in fields]
            else:
                lines.append(f"{module}.{call_of(name, value)}")
            lines += [f"{module}.{name}.{member}" for member in members(value)]
    for command in main.COMMANDS:
        arguments = arguments_of(parser_of(command), settings=True)
        words = [(x.option_strings or [x.metavar])[0] for x in arguments]
        lines += [f"upslope {command} {word}".strip() for word in ("", *words)]
    return lines


PAGES = {"api.md": api, "command-line.md": command_line}

if __name__ == "__main__":
    for name, write in PAGES.items():
        (DOCS / name).write_text(write())
