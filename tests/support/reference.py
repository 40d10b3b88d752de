"""Writes the generated parts of the manual, and lists the public surface.

api.md and command-line.md are written whole. On other pages, what lies between
`<!-- KIND: WORDS -->` and `<!-- end -->` is written by `BLOCKS[KIND]`.
"""

import argparse
import dataclasses
import functools
import importlib
import inspect
import re
import typing
from pathlib import Path
from unittest import mock

from benchmarks import results
from upslope.addons.listing import NAMED
from upslope.cli import main, parser
from upslope.config.fields import Config
from upslope.config.schedules import Linear
from upslope.envs.gridworld import FOUR_ROOMS
from upslope.registry import AGENTS

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
MODULES = "", ".rules", ".testing", ".remat", ".options", ".envs.gridworld", ".envs.bsuite"
MADE_BY_US = (
    "Checkup",
    "Dataset",
    "Estimate",
    "Evaluation",
    "Export",
    "LearnedFeatures",
    "Policy",
    "Run",
    "Tuning",
)
"""Users receive these, so their constructors are not public."""
AUTHORS_MEMBERS = {
    "Agent": "networks act prepare phases initial_state explore clip_reward policy value q_value "
    "q_values layers info_keys exploration_setting default_num_envs default_rollout_size",
    "OffPolicy": "adam huber_limit td_error random_action is_warming_up actor_exploration "
    "default_capacity",
    "Offline": "adam needs_rewards",
    "Net": "params target features policy value policy_and_value q_value q_values largest_reward "
    "unscale_value replace update_target scan",
    "Batch": "add with_metrics shape obs next_obs ended weight valid next next_step key",
    "Step": "obs mask first state",
    "Phase": "name trains loss rule batches when after frames",
}
"""The members of `upslope.agent` that the reference shows. The others serve the learners."""

API = """# API reference

These are the public names, along with the documented names of phases, losses, parameter groups and
metrics. Anything else may change between releases, even if it has no underscore. Settings classes
are frozen dataclasses that take keywords; their pages give each field and its default."""

COMMAND_LINE = """# Command line

`upslope COMMAND --help` prints this, and any settings of agents. In a flag, letter case is free and
underscores may stand for dashes. `--no-x` is `--x false`. The exit code is 0, 1 after an error, or
130 after Ctrl-C. Results go to standard output, and progress and warnings to standard error."""


AUTHORS = "For [writing your own agent](custom-agents.md)."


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


def is_alias(value):
    """Whether it is a type alias, or a constant."""
    return typing.get_origin(value) is not None or not callable(value)


def doc_of(value):
    """Its docstring, unless that is the one that a dataclass or a NamedTuple makes up."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{value.__name__}(") else text


def summary(text):
    return (text or "").partition("\n\n")[0]


def is_settings(value):
    return inspect.isclass(value) and issubclass(value, Config)


def call_of(name, value):
    if name in MADE_BY_US or is_alias(value):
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
    return dict(entry for name, entry in all_members(kind).items() if not name.startswith("_"))


def all_members(kind):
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
            elif isinstance(value, property | functools.cached_property):
                found[name] = name, value.__doc__
    return found


def cell(text):
    return " ".join((text or "").split()).replace("|", "\\|")


def described(value):
    if is_alias(value):
        return [f"```text\n{str(value).strip()}\n```"]
    text, arguments = with_arguments(doc_of(value))
    return [text, table("Argument", arguments)]


def with_arguments(doc):
    """A docstring's text, and what its Args section says of each argument."""
    text, _, section = doc.partition("\n\nArgs:\n")
    return text, dict(re.findall(r"(?ms)^    ([*\w]+): (.*?)(?=^    [*\w]|\Z)", section))


def markdown(columns, rows):
    header, *lines = [f"| {' | '.join(map(cell, row))} |" for row in (columns, *rows)]
    return "\n".join([header, "|---" * len(columns) + "|", *lines])


def table(heading, rows):
    lines = [(f"`{name}`", doc) for name, doc in rows.items()]
    return markdown([heading, "Meaning"], lines) if rows else ""


def page_of(kind):
    """The page that has the table of a settings class, wherever that is."""
    if kind.__name__ in ("Devices", "Ray"):
        return "scaling.md"
    for page in sorted(DOCS.glob("*.md")):
        for words in re.findall(r"<!-- settings: (.*) -->", page.read_text()):
            if any(NAMED.get(name, type(AGENTS.get(name))) is kind for name in words.split()):
                return page.name
    raise LookupError(f"No page has a table of the settings of {kind.__name__}.")


def authors_api():
    """`upslope.agent`, with one line for each name."""
    module, rows = importlib.import_module("upslope.agent"), {}
    for name in sorted(module.__all__, key=lambda name: (name.islower(), name.lower())):
        value = getattr(module, name)
        if is_alias(value):
            rows[name] = "A type alias: `" + re.sub(r"\b(\w+\.)+(?=\w)", "", str(value)) + "`."
        else:
            is_given = is_settings(value) or name in ("Batch", "Net", "Step", "Spaces")
            rows[name if is_given else call_of(name, value)] = summary(doc_of(value))
    parts = ["## upslope.agent", AUTHORS, table("Name", rows)]
    for name, shown in AUTHORS_MEMBERS.items():
        found = all_members(getattr(module, name))
        rows = {found[x][0]: summary(found[x][1]) for x in shown.split()}
        details = doc_of(getattr(module, name)).partition("\n\n")[2]
        parts += [f"### {name}", details, table("Member", rows)]
    return parts


def api():
    parts = [API]
    for module, values in public():
        parts.append(f"## {module}")
        settings = {}
        for name, value in values.items():
            if is_settings(value):
                settings[name] = f"{summary(doc_of(value))} See [its page]({page_of(value)})."
                continue
            parts.append(f"### {name}")
            if (call := call_of(name, value)) != name:
                parts.append(f"`{call}`")
            told = {name: with_arguments(doc) for name, doc in members(value).items() if doc}
            fields = ", ".join(f"`{name}`" for name, doc in members(value).items() if not doc)
            parts += [*described(value), fields and f"It has {fields}{' and:' if told else '.'}"]
            parts.append(table("Member", {name: text for name, (text, _) in told.items()}))
            for member, (_, arguments) in told.items():
                parts.append(table(f"Argument of `{member.partition('(')[0]}`", arguments))
        parts += ["### Settings", table("Class", settings)] * bool(settings)
    return "\n\n".join(filter(None, parts + authors_api())) + "\n"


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
    lines += [f"upslope.agent.{name}" for name in importlib.import_module("upslope.agent").__all__]
    for command in main.COMMANDS:
        arguments = arguments_of(parser_of(command), settings=True)
        words = [(x.option_strings or [x.metavar])[0] for x in arguments]
        lines += [f"upslope {command} {word}".strip() for word in ("", *words)]
    return lines


def own_fields(name):
    """An agent's or an add-on's settings, its own first. A team's leave out its members'."""
    if name in NAMED:
        return list(dataclasses.fields(NAMED[name]))
    agent = AGENTS[name]
    if agent.member is not agent:
        return [x for x in agent.fields() if x.name not in agent.member.values()]
    owners = type(agent).__mro__
    depth = {x: i for i, owner in enumerate(owners) for x in inspect.get_annotations(owner)}
    return sorted(agent.fields(), key=lambda field: depth[field.name])


def settings_table(*names):
    """Every setting, with a column of defaults for each of some agents or add-ons."""
    columns = [{x.name: x for x in own_fields(name)} for name in names]
    rows = []
    for name in dict.fromkeys(name for column in columns for name in column):
        field = next(column[name] for column in columns if name in column)
        defaults = [
            f"`{parser.shown(x[name].default) or '()'}`" if name in x else "" for x in columns
        ]
        needs = field.metadata.get("needs")
        text = field.metadata.get("doc", "") + (f" Needs {needs.text}." if needs else "")
        rows.append([f"`{name}`" + " ~" * (Linear in typing.get_args(field.type)), *defaults, text])
    headings = ["Default"] if len(names) == 1 else [f"`{name}`" for name in names]
    legend = "A setting marked ~ may be a schedule, such as `up.Linear(3e-4, 0)`."
    parts = [markdown(["Setting", *headings, "Description"], rows)]
    return "\n\n".join(parts + [legend] * any(row[0].endswith("~") for row in rows))


def results_table(name):
    """A table of benchmarks/results.json, with its method, command and hardware."""
    found, rows_on = results.read()[name], {}
    if not found["rows"]:
        return f"No figure has been recorded yet. `{found['command']}` writes them."
    for row in found["rows"]:
        rows_on.setdefault(row["on"], []).append(" ".join(row["cells"][: found["keys"]]))
    usual, *others = sorted(rows_on, key=lambda hardware: -len(rows_on[hardware]))
    source = f"From `{found['command']}`" + f", on {usual}" * bool(usual)
    source += "".join(f"; {' and '.join(rows_on[x])} on {x or 'other hardware'}" for x in others)
    rows = markdown(found["columns"], [row["cells"] for row in found["rows"]])
    return f"{found['note']}\n\n{rows}\n\n{source}."


def headline():
    """The README's part of the table of throughputs."""
    found = results.read()["throughput"]
    rows = [dict(zip(found["columns"], row["cells"], strict=True)) for row in found["rows"]]
    cells = [(x["Workload"], x["Fastest peer"].split(",")[0], x["Ratio"].split()[0]) for x in rows]
    return markdown(["Workload", "Fastest peer", "upslope's speed over the peer's"], cells)


BLOCKS = {"settings": settings_table, "results": results_table, "headline": headline}
WHOLE_PAGES = {"api.md": api, "command-line.md": command_line}


def generated(page):
    """The text that a page should have."""
    if page.name in WHOLE_PAGES:
        return WHOLE_PAGES[page.name]()

    def block(found):
        return f"{found[1]}\n\n{BLOCKS[found[2]](*found[3].split())}\n\n<!-- end -->"

    return re.sub(r"(?ms)^(<!-- (\w+): ?([^\n]*?) ?-->)$.*?^<!-- end -->", block, page.read_text())


if __name__ == "__main__":
    for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]:
        page.write_text(generated(page))
