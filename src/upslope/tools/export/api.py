"""A policy as an ONNX file, which is compared with the live policy before it is written."""

import operator
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

import upslope
from upslope.config.convert import convert
from upslope.core.errors import UpslopeError
from upslope.core.leaf import Leaf
from upslope.core.masks import MaskLayout, mask_in
from upslope.core.spaces import Spaces
from upslope.inference.policy import Policy, parts_of
from upslope.inference.policy_data import PolicyData
from upslope.io import container
from upslope.maths.normalizer import Normalizer
from upslope.tools.export.onnx import import_onnx, to_onnx
from upslope.tools.export.signature import Signature, TensorSpec, is_mask, name_of

VERSION = 1
_STREAMS, _STEPS = 25, 8
_TOLERANCE = 1e-3
_MOST_TIES = 2
"""Rounding may tip a choice between two actions that are as good as equal."""


@dataclass(frozen=True)
class Export:
    """What `export` returns. Shapes leave out the batch axis, which comes first."""

    path: Path
    inputs: dict[str, tuple[tuple[int, ...], np.dtype[Any]]]
    """The shape and the dtype of each, by name."""
    outputs: dict[str, tuple[tuple[int, ...], np.dtype[Any]]]

    def __str__(self) -> str:
        lines = [
            f"  {role:7}{name}: {dtype}[{', '.join(map(str, ('batch', *shape)))}]"
            for role, specs in (("input", self.inputs), ("output", self.outputs))
            for name, (shape, dtype) in specs.items()
        ]
        checked = f"It acts as the policy does on {_STREAMS * _STEPS} random inputs."
        return "\n".join([f"Wrote {self.path}. {checked}", *lines])


def export(policy: Policy, out: str | os.PathLike[str], *, mask: bool | None = None) -> Export:
    """Write a model that maps raw observations to greedy actions, ready for `env.step`.

    Args:
        policy: From `train` or `load`.
        out: A file whose name ends in .onnx. Nothing is written if the model acts differently.
        mask: Whether the model has the input "mask". `None` is if training met a mask that the
            observation does not hold.
    """
    trained, path = parts_of(policy), container.path_at(out)
    trained.require_one_agent()
    if path.suffix.lower() != ".onnx":
        raise UpslopeError(f"The model's name must end in .onnx, unlike {path.name!r}.")
    runtime = import_onnx("onnxruntime")
    signature = Signature(policy, mask=convert(mask, bool | None, "mask"))
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # What it would print is in its exceptions too.
    try:
        content = _with_metadata(to_onnx(signature), trained).SerializeToString()
        session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        _require_agreement(session, signature, trained)
    except UpslopeError:
        raise
    except Exception as error:
        is_own = trained.settings.values()["encoder"]
        hint = " Your encoder may use an operation that jax2onnx lacks." if is_own else ""
        raise UpslopeError(
            f"This policy cannot be expressed in ONNX ({type(error).__name__}: {error!s:.300})."
            f"{hint} Nothing was written."
        ) from error
    with container.atomic_write(path) as file:
        file.write(content)
    inputs, outputs = (
        {name: x[:2] for name, x in side.items()} for side in (signature.inputs, signature.outputs)
    )
    return Export(path, inputs, outputs)


def _with_metadata(model: Any, trained: PolicyData) -> Any:
    model.producer_name, model.producer_version = "upslope", upslope.__version__
    facts = {
        "format": "upslope-onnx",
        "version": str(VERSION),
        "agent": trained.settings.name,
        **{f"{space.name}_space": str(space.gym) for space in trained.raw_spaces},
    }
    import_onnx("onnx").helper.set_model_props(model, facts)
    return model


def _require_agreement(session: Any, signature: Signature, trained: PolicyData) -> None:
    """Raise unless the ONNX model and the policy act alike on random inputs.

    Each keeps its own hidden state. A mismatch ends the episode, as it might persist.
    """
    random, spaces = np.random.default_rng(0), trained.raw_spaces
    normalizers: dict[Any, Normalizer] = trained.normalizers
    unmasked = trained._replace(metadata=trained.metadata._replace(saw_masks=False))
    policies, state, wrong = [Policy(unmasked) for _ in range(_STREAMS)], None, 0
    for _ in range(_STEPS):
        given = {
            name: _random_input(x, normalizers.get(x.leaf), random)
            for name, x in signature.inputs.items()
        }
        obs = spaces.observation.nest([given[name_of("obs", x)] for x in spaces.observation.leaves])
        _leave_a_choice(given, obs, signature, spaces)
        if "state" in given:
            given["state"] = np.zeros_like(given["state"]) if state is None else state
        found = dict(zip(signature.outputs, session.run(None, given), strict=True))
        state = found.get("next_state")
        for i, policy in enumerate(policies):
            more = {name: given[name][i] for name in given.keys() & {"mask", "reward"}}
            action = policy.act(jax.tree.map(operator.itemgetter(i), obs), **more)
            agrees = all(
                _agrees(x, found[name_of("action", x)][i], x.pick(action))
                for x in spaces.action.leaves
            )
            wrong += not agrees
            if state is not None and not (agrees and random.random() < 0.8):
                state[i] = 0
                policy.reset()
    if wrong > _MOST_TIES:
        raise UpslopeError(
            f"The ONNX model's action differs from the policy's on {wrong} of {_STREAMS * _STEPS} "
            "random inputs, so nothing was written. It computes in float32, which may be too "
            "coarse for the action space; or else try another version of jax2onnx."
        )


def _leave_a_choice(given: dict[str, Any], obs: Any, signature: Signature, spaces: Spaces) -> None:
    """Allow everything where a drawn mask allows nothing, which is an error for the policy."""
    layout = MaskLayout(spaces.action)
    flags = layout.read(given.get("mask", mask_in(obs)), (_STREAMS,))
    is_empty = layout.nothing_legal(flags).any(axis=-1)
    for name, spec in signature.inputs.items():
        if name == "mask" or (spec.leaf and is_mask(spec.leaf)):
            given[name][is_empty] = 1


def _agrees(leaf: Leaf, found: Any, expected: Any) -> bool:
    if leaf.kind != "box":
        return np.array_equal(found, expected)
    rounding = 2 * np.spacing(abs(expected)) if leaf.dtype.kind == "f" else 0
    return bool((abs(np.float64(found) - expected) <= _TOLERANCE * leaf.unit[1] + rounding).all())


def _random_input(
    spec: TensorSpec, normalizer: Normalizer | None, random: np.random.Generator
) -> NDArray[Any]:
    """A batch of values like those of training. Far from those, normalized inputs saturate."""
    leaf, shape = spec.leaf, (_STREAMS, *spec.shape)
    values: NDArray[Any]
    if spec.dtype == bool or (leaf and is_mask(leaf)):
        values = random.random(shape) < 0.7
    elif not leaf:
        values = (
            random.normal(size=shape)
            if spec.dtype.kind == "f"
            else random.integers(256, size=shape)
        )
    elif leaf.kind != "box":
        values = random.integers(leaf.low, leaf.high, shape, endpoint=True)
    else:
        centre, std = (normalizer.mean, normalizer.scale) if normalizer else leaf.unit
        values = leaf.shifted(random.normal(centre, std, shape), 1).clip(leaf.low, leaf.high)
    return np.asarray(values).astype(spec.dtype)
