"""Config files: one flat YAML mapping of run options and agent settings."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from upslope.addons.listing import named_addons
from upslope.config.convert import check_thousands, plain_name
from upslope.config.fields import Config
from upslope.core.errors import UpslopeError, brief
from upslope.io import container, serialization
from upslope.registry import defaults_of

VERSION = 2
MAX_BYTES = 256 * 2**10
ARGUMENTS = "env_kwargs", "reset_options", "eval_env_kwargs", "eval_reset_options"
"""The values that go to the environment as they stand."""

_DIGITS = r"[0-9][0-9_]*"
_SCALARS = {  # YAML 1.2's. PyYAML's own read 3e-4 as text, 010 as 8, 1:30 as 90 and no as false.
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "unclear": r"(?i:yes|no|on|off|none)|[-+]?[0-9]+(,[0-9]+)+(\.[0-9]+)?|0[0-9]+|\([-+.0-9].*",
    "int": rf"[-+]?{_DIGITS}",
    "float": rf"[-+]?({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?|[-+]?\.inf|\.nan",
}
_RESOLVERS = {
    None: [
        (f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{form})$")) for tag, form in _SCALARS.items()
    ]
}


class _Unclear(str):
    """Unquoted text that was probably meant as a flag, a number or nothing."""

    __slots__ = ()


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = _RESOLVERS

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise UpslopeError(
                    f"line {key.start_mark.line + 1} sets {key.value} a second time."
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))
_Loader.add_constructor("tag:yaml.org,2002:unclear", lambda _, node: _Unclear(node.value))


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _RESOLVERS

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
)
_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "|" if "\n" in text else None
    ),
)


def parse(text: str) -> Any:
    """The value that a piece of YAML holds. Aliases and deep nesting are errors."""
    try:
        starts = []
        for event in yaml.parse(text, _Loader):
            if isinstance(event, yaml.CollectionStartEvent):
                starts.append(event)
            elif isinstance(event, yaml.CollectionEndEvent):
                _check_collection(text, starts.pop(), event)
            elif isinstance(event, yaml.AliasEvent):
                raise UpslopeError("YAML aliases (*name) are not supported. Write the value out.")
            if len(starts) > serialization.MAX_VALUE_DEPTH + 2:
                raise UpslopeError(
                    f"values are nested more than {serialization.MAX_VALUE_DEPTH} deep."
                )
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, TypeError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UpslopeError(f"this is not valid YAML: {reason[:300]}") from None


def _check_collection(text: str, start: Any, end: Any) -> None:
    inside = text[start.start_mark.index : end.end_mark.index]
    if start.flow_style and not re.search(r"""[\[{'"]""", inside[1:]):
        check_thousands(inside)


def check_unambiguous(value: Any, name: str = "env_kwargs") -> None:
    """Raise for ambiguous text: an environment's arguments have no declared type to settle it."""
    if isinstance(value, _Unclear):
        word = {"yes": "true", "on": "true", "no": "false", "off": "false", "none": "null"}
        number = "the number with no commas or leading zeros"
        meant = word.get(value.lower(), "a list in square brackets" if value[0] == "(" else number)
        raise UpslopeError(
            f'{name}: {value} is ambiguous. Write {meant}, or "{value}" in quotes if it is text.'
        )
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else ((name, x) for x in value):
            check_unambiguous(item, key)


def as_text(value: Any) -> Any:
    """With unclear text as ordinary text, for the fields' types to convert."""
    if isinstance(value, dict):
        return {as_text(key): as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_text, value))
    return str(value) if isinstance(value, _Unclear) else value


def read_config(path: Path) -> dict[str, Any]:
    """A config's values under their plain names, not yet converted to their fields' types."""
    if inside := sorted(path.glob("*.yaml")):
        raise UpslopeError(f"{path} is a folder, not a config. Did you mean {inside[0]}?")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UpslopeError(f"Cannot read the config {path}: {error.strerror}.") from None
    with container.header_errors(path):
        if len(content) > MAX_BYTES:
            raise UpslopeError(f"a config may be at most {MAX_BYTES >> 10} KiB.")
        values = _by_plain_name(parse(_decode(content)))
    version = values.pop("format_version", None)
    container.check_version(path, "config", VERSION if version is None else version, VERSION)
    with container.header_errors(path):
        if str(version) != "1":  # Format 1 wrote such text without quotes.
            for name in ARGUMENTS:
                check_unambiguous(values.get(name), name)
        # Only upslope writes a version, and marks code. A person's arguments are as they stand.
        values = {
            name: as_text(x)
            if name in ARGUMENTS and not version
            else serialization.recall(as_text(x))
            for name, x in values.items()
        }
        if version and "agent" in values:
            with contextlib.suppress(UpslopeError):  # Whoever uses the values reports it.
                values = serialization.with_added_settings(defaults_of(values["agent"]), values)
        values = _without_unused(values) if str(version) == "1" else values
    if isinstance(values.get("init"), str):
        values["init"] = str(path.parent / Path(values["init"]).expanduser())
    if isinstance(data := values.get("data"), str) and not data.startswith("minari:"):
        values["data"] = str(path.parent / Path(data).expanduser())
    return values


def write_config(path: Path, values: Mapping[str, Any]) -> None:
    text = yaml.dump(
        {"format_version": VERSION, **values}, Dumper=_Dumper, sort_keys=False, allow_unicode=True
    )
    if len(content := text.encode()) > MAX_BYTES:
        raise UpslopeError(
            f"The config would pass {MAX_BYTES >> 10} KiB. Hand large env_kwargs to the "
            "environment inside a factory instead."
        )
    with container.atomic_write(path) as file:
        file.write(content)


def _decode(content: bytes) -> str:
    try:
        return str(yaml.reader.Reader(content).prefix(len(content))).rstrip("\0")
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise UpslopeError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None


def _without_unused(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 took settings whose switch was off, which had no effect and are now errors."""

    def used(defaults: Config, given: dict[str, Any]) -> dict[str, Any]:
        known = {name: x for name, x in given.items() if name in defaults.values()}
        unused = {field.name for field in defaults.changed(**known).unused()}
        return {name: x for name, x in given.items() if name not in unused}

    with contextlib.suppress(UpslopeError):  # Whoever uses the values reports it.
        values = used(defaults_of(values.get("agent")), values)
        for addon in named_addons(values):
            values[addon.name] = used(addon, values[addon.name])  # type: ignore[attr-defined,arg-type]
    if not (values.get("eval_every") or str(values.get("agent")).startswith("dice")):
        values.pop("eval_episodes", None)
    return values


def _by_plain_name(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict | None):
        raise UpslopeError(f"a config is a list of `name: value` lines, not {brief(document)}.")
    values: dict[str, Any] = {}
    for key, value in (document or {}).items():
        if plain_name(key) in values:
            raise UpslopeError(f"{plain_name(key)} is set twice.")
        values[plain_name(key)] = value
    return values
