"""Flags such as --prune, whose values are an add-on's settings."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from upslope.addons.listing import NAMED, settings_of
from upslope.cli.parser import Parser, flag_for, parse_yaml
from upslope.config.convert import plain_name
from upslope.core.errors import UpslopeError, brief


def add(parser: Parser) -> None:
    for name, kind in NAMED.items():
        settings = ", ".join(field.name for field in dataclasses.fields(kind))
        flag = flag_for(name)
        doc = f"Add up.{kind.__name__}, as in {flag} {kind.example}. Settings: {settings}."
        parser.flag(name, doc, "NAME=VALUE", nargs="*", action="extend")


def read(given: Mapping[str, Any], configured: Mapping[str, Any]) -> dict[str, Any]:
    """Each flag's settings on top of the config's, or `None` where the flag is "none"."""
    values: dict[str, Any] = {}
    for name in NAMED.keys() & given:
        if plain_name(given[name]) == "none":
            values[name] = None
        elif NAMED[name].is_repeatable:  # Each begins with its key, and they replace the config's.
            text = given[name].strip()
            parts = [text] if text.startswith("{") else re.split(r"\s(?=key=)", text)
            values[name] = [_parsed(name, part) for part in parts]
        else:
            before = settings_of(name, configured.get(name) or {})
            values[name] = before | settings_of(name, _parsed(name, given[name].strip()))
    return values


def _parsed(name: str, text: str) -> Any:
    if text == "true":  # The flag alone.
        return {}
    if text.startswith("{"):
        return parse_yaml(name, text)
    flag = flag_for(name)
    stray, *parts = re.split(r"(?<![\w-])([\w-]+)=", text)
    if stray or not parts:
        raise UpslopeError(
            f"{flag} takes settings such as {NAMED[name].example}, not {brief(text)}."
        )
    if re.search(r"\s[\w./-]+\s+[A-Z]\S*-v\d+$", text):
        raise UpslopeError(f"{flag} took the agent and the environment too. Put them first.")
    return {key: value.strip(" ,") for key, value in zip(parts[::2], parts[1::2], strict=True)}
