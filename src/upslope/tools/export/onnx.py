"""From a JAX function to an ONNX model, through jax2onnx.

jax2onnx replaces `jax.numpy` while it traces, and takes neither empty arrays nor random keys. So
the function is traced here first, and reaches it as bare primitives with all constants worked out.
"""

import contextlib
import copy
import functools
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from upslope.backend.jaxpr import bind, retraced
from upslope.core.extras import import_extra
from upslope.tools.export.signature import Signature, TensorSpec

OPSET, _IR_VERSION = 21, 10
_BATCH = "batch"
_NEEDING_FLAX = "jax2onnx.plugins.flax.", "jax2onnx.plugins.jax.nn.silu"
_POOLS = {"reduce_window_max": (jax.lax.max, -np.inf), "reduce_window_sum": (jax.lax.add, 0.0)}


def import_onnx(module: str) -> ModuleType:
    """Import a package of the onnx extra, with onnxruntime's telemetry switched off first."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return import_extra(module, "onnx", "Exporting")


def to_onnx(signature: Signature) -> Any:
    """A model of the function for batches of any size."""
    jax2onnx = import_onnx("jax2onnx")
    rows = [(spec.shape, _narrowed(spec)) for spec in signature.inputs.values()]

    def for_one(*row: Any) -> list[Any]:
        results = signature({name: x[None] for name, x in zip(signature.inputs, row, strict=True)})
        return [results[name][0] for name in signature.outputs]

    example = [jax.ShapeDtypeStruct(*row) for row in rows]
    plain = retraced(retraced(for_one, _simplified, *example), bind, *example)
    batches = [jax.ShapeDtypeStruct((_BATCH, *shape), dtype) for shape, dtype in rows]
    with _silenced(), _without_flax(), jax.numpy_rank_promotion("allow"):
        model = jax2onnx.to_onnx(jax.vmap(plain), batches, model_name="policy", opset=OPSET)
    model.ir_version = _IR_VERSION
    _connect(model.graph, signature)
    import_onnx("onnx").checker.check_model(model)
    return model


def _narrowed(spec: TensorSpec) -> Any:
    return spec.leaf.stored if spec.leaf else spec.dtype


def _simplified(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    shapes: list[Any] = [result.aval for result in equation.outvars]
    if not any(x.size for x in shapes):
        return [np.zeros(x.shape, x.dtype) for x in shapes]
    if not any(isinstance(x, jax.core.Tracer) for x in operands):
        with jax.ensure_compile_time_eval():
            return bind(equation, operands)
    name, params = equation.primitive.name, equation.params
    if name == "concatenate":
        parts = [x for x in operands if x.size]
        return parts if len(parts) == 1 else bind(equation, parts)
    if name == "dot_general":  # ONNX promotes no dtype.
        return bind(equation, [x.astype(shapes[0].dtype) for x in operands])
    if name == "pad":
        return [_padded(operands[0], operands[1], params["padding_config"])]
    if name in _POOLS and {*params["base_dilation"], *params["window_dilation"]} == {1}:
        return [_pooled(operands[0], *_POOLS[name], params)]
    return bind(equation, operands)


def _pooled(x: Any, combine: Any, filler: float, params: Mapping[str, Any]) -> Any:
    """Pool by slices, as onnxruntime pools at most three axes and jax2onnx counts the batch's."""
    x = _padded(x, filler, [(*widths, 0) for widths in params["padding"]])
    windows = zip(params["window_dimensions"], params["window_strides"], strict=True)
    for axis, (size, stride) in enumerate(windows):
        reach = x.shape[axis] - size + 1
        parts = [jax.lax.slice_in_dim(x, i, i + reach, stride, axis) for i in range(size)]
        x = functools.reduce(combine, parts)
    return x


def _padded(x: Any, filler: Any, widths: Any) -> Any:
    """Pad by concatenation, as jax2onnx cannot pad a batch of unknown size."""
    if any(low < 0 or high < 0 or between for low, high, between in widths):
        return jax.lax.pad(x, filler, widths)
    for axis, (low, high, _) in enumerate(widths):
        before, after = (
            [jax.lax.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), filler, x.dtype)] * bool(n)
            for n in (low, high)
        )
        x = jax.lax.concatenate([*before, x, *after], axis)
    return x


def _connect(graph: Any, signature: Signature) -> None:
    """Give the inputs and outputs their names, and the environment's dtypes: JAX has 32 bits."""
    onnx = import_onnx("onnx")
    node, code = onnx.helper.make_node, onnx.helper.np_dtype_to_tensor_dtype
    nodes = []
    for (name, spec), inner in zip(signature.inputs.items(), graph.input, strict=True):
        shifted = name
        if spec.leaf and spec.leaf.offset is not None:
            offset = spec.leaf.offset.astype(np.float64 if spec.dtype.kind == "f" else np.int64)
            graph.initializer.append(onnx.numpy_helper.from_array(offset, f"offset:{name}"))
            nodes.append(node("Cast", [name], [f"wide:{name}"], to=code(offset.dtype)))
            nodes.append(
                node("Sub", [f"wide:{name}", f"offset:{name}"], [shifted := f"near:{name}"])
            )
        nodes.append(node("Cast", [shifted], [inner.name], to=inner.type.tensor_type.elem_type))
    nodes += map(copy.deepcopy, graph.node)
    for (name, spec), inner in zip(signature.outputs.items(), graph.output, strict=True):
        steps: list[tuple[str, list[str], dict[str, int]]] = [
            ("Cast", [], {"to": code(spec.dtype)})
        ]
        if spec.leaf and spec.dtype == np.float64:  # A bound in 32 bits may lie just outside.
            for kind, bound in (("Max", spec.leaf.low), ("Min", spec.leaf.high)):
                graph.initializer.append(onnx.numpy_helper.from_array(bound, f"{kind}:{name}"))
                steps.append((kind, [f"{kind}:{name}"], {}))
        names = [inner.name, *(f"{i}:{name}" for i in range(1, len(steps))), name]
        nodes += [
            node(kind, [names[i], *more], [names[i + 1]], **attributes)
            for i, (kind, more, attributes) in enumerate(steps)
        ]
    for field in ("node", "input", "output"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    for side, named in ((graph.input, signature.inputs), (graph.output, signature.outputs)):
        side.extend(
            onnx.helper.make_tensor_value_info(name, code(x.dtype), (_BATCH, *x.shape))
            for name, x in named.items()
        )


@contextlib.contextmanager
def _without_flax() -> Iterator[None]:
    """Disable jax2onnx's Flax plugins: it sees only primitives, and Flax lags behind jax."""
    system = import_onnx("jax2onnx.plugins.plugin_system")
    system.import_all_plugins()
    plugins, before = system.PLUGIN_REGISTRY, dict(system.PLUGIN_REGISTRY)
    for name, plugin in before.items():
        if type(plugin).__module__.startswith(_NEEDING_FLAX):
            del plugins[name]
    try:
        yield
    finally:
        plugins.update(before)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hide jax2onnx's warnings, and keep it from adding a handler to the root logger."""
    handler, root = logging.NullHandler(), logging.getLogger()
    root.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        root.removeHandler(handler)
