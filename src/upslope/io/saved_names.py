"""The names of arrays in saved files, which stay fixed when a field is renamed."""

from typing import Any
from urllib.parse import quote

import jax

SAVED_NAMES: dict[str, dict[str, str]] = {
    "RunState": {"root_key": "root", "env_state": "world"},
    "EnvState": {"timestep": "view"},
    "Carry": {"state": "", "noise_key": "held"},
    "Model": {"normalizer": "statistics"},
    "ReturnNormalizer": {"inputs": "latest", "rollout_inputs": "acted"},
    "ReturnSnapshot": {"inputs": "statistics"},
    "RewardNormalizer": {"is_warming_up": "at_random"},
    "RewardSnapshot": {"normalizer": "scales"},
    "OffPolicyState": {"updates_owed": "owed"},
    "PolicyLagState": {"queue": "sent"},
    "_Transition": {"timestep": "view", "step_result": "outcome"},
}
"""By class, each field whose name in files differs from its own. "" leaves the field out."""


def named_arrays(tree: Any, prefix: str = "", is_leaf: Any = None) -> dict[str, Any]:
    """The leaves of a pytree under their saved names, in the order of `jax.tree.leaves`."""
    children = jax.tree.leaves_with_path(tree, lambda node: node is not tree)
    if (is_leaf and is_leaf(tree)) or (children and children[0][0] == ()):
        return {prefix.removesuffix("/"): tree}
    kind = type(tree)
    renamed = SAVED_NAMES.get(kind.__name__, {}) if kind.__module__.startswith("upslope.") else {}
    arrays: dict[str, Any] = {}
    for path, child in children:
        field = quote(jax.tree_util.keystr(path, simple=True), safe="")
        is_left_out = renamed.get(field) == ""
        start = prefix if is_left_out else f"{prefix}{renamed.get(field, field)}/"
        arrays |= named_arrays(child, start, is_leaf)
    return arrays
