"""A policy as an ONNX file, which is compared with the live policy before it is written."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

import upslope
from upslope.core.convert import convert
from upslope.core.errors import UpslopeError
from upslope.maths.moments import Moments
from upslope.nets.encoder import Statistics
from upslope.runs import files
from upslope.runs.policy import Policy, Trained, parts_of
from upslope.tools.converting import import_onnx, to_onnx
from upslope.tools.ports import Port, Ports, is_mask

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
            for role, ports in (("input", self.inputs), ("output", self.outputs))
            for name, (shape, dtype) in ports.items()
        ]
        checked = f"It acts as the policy does on {_STREAMS * _STEPS} random inputs."
        return "\n".join([f"Wrote {self.path}. {checked}", *lines])


def export(policy: Policy, out: str | os.PathLike[str], *, mask: bool | None = None) -> Export:
    """Write a model that maps raw observations to the likeliest actions, ready for `env.step`.

    Args:
        policy: From `train` or `load`.
        out: A file whose name ends in .onnx. Nothing is written if the model acts differently.
        mask: Whether the model has the input "mask". `None` is if training met a mask that the
            observation does not hold.
    """
    trained, path = parts_of(policy), files.path_at(out)
    if path.suffix.lower() != ".onnx":
        raise UpslopeError(f"The model's name must end in .onnx, unlike {path.name!r}.")
    runtime = import_onnx("onnxruntime")
    ports = Ports(policy, mask=convert(mask, bool | None, "mask"))
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # What it would print is in its exceptions too.
    try:
        content = _described(to_onnx(ports), trained).SerializeToString()
        session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        _require_agreement(session, ports, trained)
    except UpslopeError:
        raise
    except Exception as error:
        is_own = trained.settings.values()["encoder"]
        hint = " Your encoder may use an operation that jax2onnx lacks." if is_own else ""
        raise UpslopeError(
            f"This policy cannot be expressed in ONNX ({type(error).__name__}: {error!s:.300})."
            f"{hint} Nothing was written."
        ) from error
    with files.replacing(path) as file:
        file.write(content)
    inputs, outputs = (
        {name: x[:2] for name, x in side.items()} for side in (ports.inputs, ports.outputs)
    )
    return Export(path, inputs, outputs)


def _described(model: Any, trained: Trained) -> Any:
    model.producer_name, model.producer_version = "upslope", upslope.__version__
    facts = {
        "format": "upslope-onnx",
        "version": str(VERSION),
        "agent": trained.settings.name,
        **{f"{space.name}_space": str(space.gym) for space in trained.agent.spaces},
    }
    import_onnx("onnx").helper.set_model_props(model, facts)
    return model


def _require_agreement(session: Any, ports: Ports, trained: Trained) -> None:
    """Both are given the policy's memory at every step, so that one tie cannot lead to more."""
    random, live, moments = np.random.default_rng(0), jax.jit(ports), _moments(trained)
    state, wrong = None, dict.fromkeys(ports.outputs, 0)
    for _ in range(_STEPS):
        given = {name: _drawn(x, moments.get(x.leaf), random) for name, x in ports.inputs.items()}
        if "state" in given:
            goes_on = random.random((_STREAMS, 1)) < 0.8
            given["state"] = 0 * given["state"] if state is None else goes_on * state
        expected = jax.device_get(live(given))
        state = expected.get("next_state")
        for (name, port), found in zip(
            ports.outputs.items(), session.run(None, given), strict=True
        ):
            wrong[name] += _rows_that_differ(port, found, expected[name])
    for name, count in wrong.items():
        if count > _MOST_TIES:
            raise UpslopeError(
                f"The ONNX model's {name} differs from the policy's on {count} of "
                f"{_STREAMS * _STEPS} random inputs, so nothing was written. Another version of "
                "jax2onnx or onnxruntime may help."
            )


def _rows_that_differ(port: Port, found: NDArray[Any], expected: NDArray[Any]) -> int:
    if found.shape != expected.shape:
        return len(expected)
    unit = port.leaf.unit[1] if port.leaf and port.leaf.kind == "box" else 1
    rounding = port.rounding + 1e-6 * abs(expected) if port.dtype.kind == "f" else 0
    agrees = abs(found.astype(float) - expected) <= _TOLERANCE * unit + rounding
    return int((~agrees).reshape(len(expected), -1).any(axis=1).sum())


def _moments(trained: Trained) -> dict[Any, Moments]:
    """What training saw of each Box, if it kept count."""
    parts = jax.tree.leaves(trained.snapshot, is_leaf=lambda x: isinstance(x, Statistics))
    measured = next(x for x in parts if isinstance(x, Statistics)).observations
    boxes = [leaf for leaf in trained.agent.spaces.observation.leaves if leaf.kind == "box"]
    return {leaf: x for leaf, x in zip(boxes, measured, strict=False) if x.mean.shape == leaf.shape}


def _drawn(port: Port, moments: Moments | None, random: np.random.Generator) -> NDArray[Any]:
    """Like what training saw: far from that, every input would be cut to the same value."""
    leaf, shape = port.leaf, (_STREAMS, *port.shape)
    values: NDArray[Any]
    if port.dtype == bool or (leaf and is_mask(leaf)):
        values = random.random(shape) < 0.7
    elif not leaf:
        values = (
            random.normal(size=shape)
            if port.dtype.kind == "f"
            else random.integers(256, size=shape)
        )
    elif leaf.kind != "box":
        values = random.integers(leaf.low, leaf.high, shape, endpoint=True)
    else:
        centre, spread = (moments.mean, moments.scale) if moments else leaf.unit
        values = random.normal(centre, spread, shape).clip(leaf.low, leaf.high)
    return np.asarray(values).astype(port.dtype)
