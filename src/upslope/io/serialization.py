"""Settings, spaces and arguments as plain data for JSON and YAML, and back. No code is stored."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from upslope.config.agent_config import REGISTERED, AgentConfig, is_built_in
from upslope.config.convert import Code
from upslope.config.fields import Config
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError, UpslopeWarning
from upslope.core.leaf import Leaf
from upslope.core.observation_keys import MAX_DEPTH, PaddedRows, Set, set_arguments
from upslope.core.spaces import Spaces
from upslope.registry import defaults_of

MAX_VALUE_DEPTH = 16
MAX_SPACE_ENTRIES = 100_000_000
_MAX_RECORDED_ITEMS = 1_000
CODE_SETTINGS = "encoder", "actor_network", "critic_network"
"""The built-in agents' settings that hold code, and have a flag to name it again."""
_DEFAULT = Code("(default)")
WITHHELD = Code("(withheld)")
_ADDED_SETTINGS = {
    "actor_period_updates": 1,
    "critic_memory_scale": 1.0,
    "entropy_per_dimension": -1.0,
    "project_weights": False,
}
"""The settings that older files lack and whose defaults would change them, with neutral values."""


def record(value: Any, depth: int = 0) -> Any:
    """Plain data for a value. What data cannot hold becomes {"code": its name}."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    small = isinstance(value, list | tuple | dict) and len(value) <= _MAX_RECORDED_ITEMS
    if small and depth < MAX_VALUE_DEPTH // 2:
        if type(value) is list:
            return [record(item, depth + 1) for item in value]
        if type(value) is tuple:
            return {"tuple": [record(item, depth + 1) for item in value]}
        if type(value) is dict and all(type(key) is str for key in value):
            items = {key: record(item, depth + 1) for key, item in value.items()}
            return {"dict": items} if _tag(items) else items
    return {"code": Code.of(value).name}


def recall(data: Any) -> Any:
    """The inverse of `record`, with a `Code` wherever the user must pass the value again."""
    if isinstance(data, list):
        return [recall(item) for item in data]
    if not isinstance(data, dict):
        return data
    match _tag(data):
        case "code":
            return Code(str(data["code"]))
        case "float":
            return float(data["float"])
        case "tuple":
            return tuple(recall(list(data["tuple"])))
        case "dict":
            data = dict(data["dict"])
    return {key: recall(item) for key, item in data.items()}


def _tag(data: Mapping[str, Any]) -> str | None:
    return next((tag for tag in ("code", "float", "tuple", "dict") if data.keys() == {tag}), None)


def code_in(value: Any) -> Iterator[Code]:
    """Every `Code` inside a recalled value."""
    if isinstance(value, Code):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from code_in(item)


def public(env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments as a file that people share may hold them: any text might be a password."""

    def is_public(value: Any) -> bool:
        if isinstance(value, list | tuple | dict):
            return all(map(is_public, value.values() if isinstance(value, dict) else value))
        return value is None or isinstance(value, int | float)

    plain = {name: recall(record(value, 1)) for name, value in env_kwargs.items()}
    return {name: value if is_public(value) else WITHHELD for name, value in plain.items()}


def record_env(env: Any) -> Any:
    """An environment's name. An object is code, even one that `gymnasium.make` returned."""
    if env is None or isinstance(env, str):
        return env
    return record(Code.of(env if isinstance(env, type) else getattr(env, "unwrapped", env)))


def short_name(env: Any) -> str:
    """A recalled environment's name without its file or module, by which it is known again."""
    name = env.name.replace(".", ":") if isinstance(env, Code) else str(env)
    return name.rpartition(":")[2]


def is_same_env(one: Any, other: Any) -> bool:
    """Whether two results of `record_env` name one environment."""
    return one is not None and short_name(recall(one)) == short_name(recall(other))


def record_settings(settings: Config) -> dict[str, Any]:
    """Every setting, in the form that a person would type."""
    recorded = {name: record_value(value) for name, value in settings.values().items()}
    for field in settings.fields():
        is_code = any(code_in(recall(recorded[field.name])))
        if is_code and _is_same(settings.values()[field.name], field.default):
            recorded[field.name] = record(_DEFAULT)
    return recorded


def _is_same(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and repr(value) == repr(default))


def record_value(value: Any) -> Any:
    """One setting, in the form that a person would type."""
    if isinstance(value, Linear):
        return str(value)
    if isinstance(value, tuple):
        value = [set_arguments(x) if isinstance(x, Set) else x for x in value]
    return record(value)


def record_agent(settings: AgentConfig, spaces: Spaces) -> dict[str, Any]:
    """The part of a header that says how to build the agent again."""
    recorded = record_settings(settings)
    return {**record_class(settings), "settings": recorded, "spaces": record_spaces(spaces)}


def record_class(agent: AgentConfig) -> dict[str, Any]:
    """The agent's name, and its class if that is the user's own."""
    kinds = dict.fromkeys((type(agent), type(agent.member)))
    own = [kind.__qualname__ for kind in kinds if not is_built_in(kind)]
    return {"agent": agent.name, **({"agent_class": " of ".join(own)} if own else {})}


def recall_class(recorded: Mapping[str, Any], given: Any, how: str) -> AgentConfig:
    """An agent of the class on record. The user's own must be `given`, or be registered."""
    own = recorded.get("agent_class")
    theirs = record_class(given).get("agent_class") if isinstance(given, AgentConfig) else None
    registered = REGISTERED.get(str(recorded["agent"]))
    if own and not isinstance(given, AgentConfig) and registered and registered.__qualname__ == own:
        return registered()
    if own != theirs:
        name = own or f"up.{type(defaults_of(recorded['agent'])).__name__}"
        other = f", not by {theirs}" if theirs else ", and saved files hold no code"
        flag = f", or --agent FILE.py:{own}" if own else ""
        raise UpslopeError(
            f"This was trained by the class {name}{other}. Pass that class: "
            f"{how.format(f'{name}()')}{flag}."
        )
    return given if own else defaults_of(recorded["agent"])


def recall_agent(
    header: Mapping[str, Any], given: Any, how: str, code: Mapping[str, Any] | None = None
) -> tuple[AgentConfig, Spaces]:
    """The inverse of `record_agent`. The other arguments are as for `with_code`."""
    kind = recall_class(header, given, how)
    saved = kind.changed(**with_added_settings(kind, recall(header["settings"])))
    return with_code(saved, given, how, code).resolved(None), recall_spaces(header["spaces"])


def with_added_settings(kind: AgentConfig, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Saved values, and for each setting that is newer than they are, the one that acts as then."""
    names = kind.values().keys()
    lacking = {name: x for name, x in kind.values().items() if name not in saved}
    added = {name: x for name, x in _ADDED_SETTINGS.items() if lacking.get(name, x) != x}
    agent = kind.changed(**added, **{name: saved[name] for name in names & saved.keys()})
    unused = {field.name for field in agent.unused()}
    return {name: x for name, x in added.items() if name not in unused} | dict(saved)


def with_code(
    saved: AgentConfig, given: Any, how: str, code: Mapping[str, Any] | None = None
) -> AgentConfig:
    """A saved agent with the user's code put back, from `code` or else from the `given` agent.

    Code that is the default of its setting need not be given. `how` ends the error.
    """
    defaults = {field.name: field.default for field in saved.fields()}
    offered = (
        defaults | (given.values() if isinstance(given, AgentConfig) else {}) | {**(code or {})}
    )
    supplied, missing = {}, {}
    for name, value in saved.values().items():
        if (recorded := next(code_in(value), None)) == _DEFAULT:
            supplied[name] = defaults[name]
        elif recorded and (_is_same(offered[name], defaults[name]) or any(code_in(offered[name]))):
            missing[name] = recorded
        elif recorded:
            supplied[name] = offered[name]
            _warn_if_renamed(name, recorded, offered[name])
    if missing:
        kind = type(saved.member)
        arguments = ", ".join(f"{name}={short_name(x)}" for name, x in missing.items())
        example = f"{'up.' * is_built_in(kind)}{kind.__name__}({arguments})"
        names = dict.fromkeys(
            x.replace("_", "-") if x in CODE_SETTINGS else "agent" for x in missing
        )
        listed = " and ".join(f"{name}, {x.name}," for name, x in missing.items())
        raise UpslopeError(
            f"This was trained with your own {listed} and saved files hold no code. Pass it "
            f"again: {how.format(example)}, or {' '.join(f'--{x} FILE.py:NAME' for x in names)}."
        )
    return saved.changed(**supplied)


def _warn_if_renamed(name: str, recorded: Code, given: Any) -> None:
    """It may be the same code under a new name, so this is no error."""
    if callable(given) and short_name(Code.of(given)) != short_name(recorded):
        warnings.warn(
            f"This was trained with {name}={short_name(recorded)}, and is given "
            f"{short_name(Code.of(given))}. Unless they compute the same, it will act differently.",
            UpslopeWarning,
            stacklevel=6,
        )


def record_spaces(spaces: Spaces) -> dict[str, Any]:
    """Each space as a flat list of its nodes, parents first, so that JSON stays shallow."""
    recorded = {space.name: list(_nodes(space.gym)) for space in spaces}
    arrays = (node for node in recorded["observation"] if "shape" in node)
    for node, leaf in zip(arrays, spaces.observation.declared_leaves, strict=True):
        node.update({"flat": True} if leaf.is_flat else {})
        node.update({} if leaf.offset is None else {"offset": _pack(leaf.offset)})
    return recorded


def recall_spaces(data: Mapping[str, Any]) -> Spaces:
    """The inverse of `record_spaces`."""
    lists = [data["observation"], data["action"]]
    entries = sum(math.prod(map(abs, map(int, node.get("shape", ())))) for x in lists for node in x)
    if entries > MAX_SPACE_ENTRIES:
        raise UpslopeError(f"its spaces have more than {MAX_SPACE_ENTRIES:,} entries.")
    spaces = Spaces.of(_space(iter(lists[0]), 0), _space(iter(lists[1]), 0))
    arrays = (node for node in data["observation"] if "shape" in node)
    nodes = dict(zip(spaces.observation.declared_leaves, arrays, strict=True))

    def reading(leaf: Leaf) -> dict[str, Any]:
        offset = nodes[leaf].get("offset")
        offset = None if offset is None else np.resize(np.array(offset, np.float64), leaf.shape)
        return {"offset": offset, "is_flat": bool(nodes[leaf].get("flat"))}

    return spaces._replace(observation=spaces.observation.changed(reading))


def _nodes(space: Any) -> Iterator[dict[str, Any]]:
    kinds = gym.spaces
    if isinstance(space, kinds.Dict):
        yield {"type": "Dict", "keys": list(space.spaces)}
        for child in space.spaces.values():
            yield from _nodes(child)
    elif isinstance(space, kinds.Tuple):
        yield {"type": "Tuple", "length": len(space.spaces)}
        for child in space.spaces:
            yield from _nodes(child)
    else:
        node = {"shape": list(map(int, space.shape)), "dtype": np.dtype(space.dtype).name}
        if isinstance(space, kinds.Box):
            kind = "PaddedRows" if isinstance(space, PaddedRows) else "Box"
            yield {"type": kind, **node, "low": _pack(space.low), "high": _pack(space.high)}
        elif isinstance(space, kinds.MultiBinary):
            yield {"type": "MultiBinary", **node}
        elif isinstance(space, kinds.Discrete):
            yield {"type": "Discrete", **node, "n": int(space.n), "start": int(space.start)}
        else:
            yield {
                "type": "MultiDiscrete",
                **node,
                "n": _pack(space.nvec),
                "start": _pack(space.start),
            }


def _space(nodes: Iterator[Mapping[str, Any]], depth: int) -> gym.Space[Any]:
    node = next(nodes, None)
    if node is None or depth > MAX_DEPTH:
        raise ValueError("a space is incomplete or nested too deeply")
    kinds = gym.spaces
    if node["type"] == "Dict":
        return kinds.Dict([(key, _space(nodes, depth + 1)) for key in node["keys"]])
    if node["type"] == "Tuple":
        return kinds.Tuple([_space(nodes, depth + 1) for _ in range(node["length"])])
    shape, dtype = tuple(node["shape"]), np.dtype(node["dtype"])

    def unpack(name: str) -> Any:
        values = np.array([float(x) if isinstance(x, str) else x for x in node[name]], dtype)
        return np.full(shape, values[0]) if len(values) == 1 else values.reshape(shape)

    match node["type"]:
        case "Box" | "PaddedRows":
            kind = kinds.Box if node["type"] == "Box" else PaddedRows
            return kind(unpack("low"), unpack("high"), shape, dtype.type)
        case "MultiBinary":
            return kinds.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case "Discrete":
            return kinds.Discrete(node["n"], start=node["start"], dtype=dtype.type)
        case "MultiDiscrete":
            return kinds.MultiDiscrete(unpack("n"), dtype.type, start=unpack("start"))
    raise ValueError(f"unknown space {node['type']}")


def _pack(values: Any) -> list[Any]:
    """A flat list, of one item if all are equal. JSON has no infinity, so that is text."""
    flat = values.ravel()
    items = (flat[:1] if (flat == flat[:1]).all() else flat).tolist()
    return [item if math.isfinite(item) else str(item) for item in items]
