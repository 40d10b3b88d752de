"""Config files: one flat YAML mapping of run options and agent settings."""

import codecs
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from upslope.core.convert import plain_name
from upslope.core.errors import UpslopeError, brief
from upslope.runs import files, records

VERSION = 1
MAX_BYTES = 256 * 2**10

_DIGITS = r"[0-9][0-9_]*"
_SCALARS = {  # YAML 1.2's. PyYAML's own read 3e-4 as text, 010 as 8, 1:30 as 90 and no as false.
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_DIGITS}",
    "float": rf"[-+]?({_DIGITS}\.?[0-9_]*|\.{_DIGITS})([eE][-+]?[0-9]+)?|[-+]?\.inf|\.nan",
}
_RESOLVERS = {
    None: [
        (f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{form})$")) for tag, form in _SCALARS.items()
    ]
}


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


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _RESOLVERS

    def ignore_aliases(self, data: Any) -> bool:
        del data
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
    """The value that a piece of YAML holds. Aliases and deep nesting are refused."""
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent):
                raise UpslopeError("YAML aliases (*name) are not supported. Write the value out.")
            if depth > records.MAX_VALUE_DEPTH + 2:
                raise UpslopeError(f"values are nested more than {records.MAX_VALUE_DEPTH} deep.")
        return records.recall(yaml.load(text, _Loader))
    except (yaml.YAMLError, ValueError, TypeError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UpslopeError(f"this is not valid YAML: {reason[:300]}") from None


def read_config(path: Path) -> dict[str, Any]:
    """A config's values under their plain names, not yet converted to their fields' types."""
    if inside := sorted(path.glob("*.yaml")):
        raise UpslopeError(f"{path} is a folder, not a config. Did you mean {inside[0]}?")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UpslopeError(f"Cannot read the config {path}: {error.strerror}.") from None
    with files.understanding(path):
        if len(content) > MAX_BYTES:
            raise UpslopeError(f"a config may be at most {MAX_BYTES >> 10} KiB.")
        values = _by_plain_name(parse(_decode(content)))
    files.check_version(path, "config", values.pop("format_version", VERSION), VERSION)
    if isinstance(values.get("init"), str):
        values["init"] = str(path.parent / Path(values["init"]).expanduser())
    return values


def write_config(path: Path, values: Mapping[str, Any]) -> None:
    """Write plain data as a config."""
    text = yaml.dump(
        {"format_version": VERSION, **values}, Dumper=_Dumper, sort_keys=False, allow_unicode=True
    )
    if len(content := text.encode()) > MAX_BYTES:
        raise UpslopeError(
            f"The config would pass {MAX_BYTES >> 10} KiB. Hand large env_kwargs to the "
            "environment inside a factory instead."
        )
    with files.replacing(path) as file:
        file.write(content)


def _decode(content: bytes) -> str:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UpslopeError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None


def _by_plain_name(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict | None):
        raise UpslopeError(f"a config is a list of `name: value` lines, not {brief(document)}.")
    values: dict[str, Any] = {}
    for key, value in (document or {}).items():
        if plain_name(key) in values:
            raise UpslopeError(f"{plain_name(key)} is set twice.")
        values[plain_name(key)] = value
    return values
