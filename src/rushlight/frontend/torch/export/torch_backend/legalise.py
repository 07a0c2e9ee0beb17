"""Decomposes a trace until torch-mlir's back ends take each of its calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload, for_export
from rushlight.frontend.torch.export.torch_backend import layers, reductions  # noqa: F401
from rushlight.frontend.torch.export.torch_backend.movement import COUNTED
from rushlight.frontend.torch.export.torch_backend.registry import DECOMPOSITIONS, LEGAL
from rushlight.frontend.torch.export.torch_dialect import zeros_for
from rushlight.frontend.torch.rules.decompositions import decompose, decomposition_for
from rushlight.frontend.torch.trace.calls import (
    AtenCall,
    Meta,
    Tensor,
    Trace,
    in_schema_order,
    leaves,
    map_leaves,
    written_positions,
)
from rushlight.frontend.torch.trace.recorder import Recorder, raised_by_fake_kernel
from rushlight.frontend.torch.trace.symbols import Symbols
from rushlight.ir import Expr, Shape, Symbol
from rushlight.ir.sizes import divide_exactly, product, symbols
from rushlight.ir.unsupported import Unsupported

aten = compat.aten

_WITHOUT_INDICES = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
}
_MAY_DO_NOTHING = (aten._to_copy.default, aten.expand.default, aten.view.default)
_ASSUMED = {"Unequality": [(0,), (1,)], "GreaterThan": [(0,), (1,), (2,)]}
_LEAST_INTEGER = -(2**62)


def legalised(trace: Trace, keep: Container[OpOverload]) -> tuple[Trace, list[Unsupported]]:
    """The trace within the back-end contract, and the calls that remain outside it."""
    legaliser = _Legaliser(trace, keep)
    with for_export.without_libraries(), torch.no_grad():
        trace = _pruned(legaliser.trace(trace))
    left = [Unsupported(str(x.op), x.source) for x in _walk(trace) if not legaliser.allows(x)]
    return _in_dialect_names(trace, keep), left


def _walk(trace: Trace) -> Iterator[AtenCall]:
    for call in trace.calls:
        yield call
        for region in call.regions:
            yield from _walk(region)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in leaves(tree) if isinstance(x, Tensor)]


def _substituted(tree: Any, table: dict[Tensor, Tensor]) -> Any:
    return map_leaves(lambda x: table.get(x, x) if isinstance(x, Tensor) else x, tree)


def _dense(dtype: torch.dtype, like: Tensor) -> Tensor:
    return Tensor(Meta.contiguous(dtype, like.meta.shape))


class _Legaliser:
    def __init__(self, trace: Trace, keep: Container[OpOverload]) -> None:
        self._keep = keep
        self._renamed: dict[Tensor, Tensor] = {}
        parts = [*leaves([(x.args, x.results) for x in _walk(trace)])]
        extents = {s for x in _tensors(parts) for size in x.meta.shape for s in symbols(size)}
        others = {s for x in parts if isinstance(x, Expr) for s in x.symbols}
        self._least = {
            x: min(max(x.low, 2 if x in extents else _LEAST_INTEGER), x.high)
            for x in sorted(extents | others, key=str)
        }
        self._recorder = self._new_recorder()

    def _new_recorder(self) -> Recorder:
        """It has its own `ShapeEnv`, since the program's guards are already settled."""
        shape_env, declared = for_export.new_shape_env(), {}
        for x, least in self._least.items():
            hint = int(min(max(x.hint, least, 2), x.high))
            size = for_export.new_size(shape_env, x.name, least, x.high, hint)
            declared[compat.expression(size)] = x
        return Recorder(Symbols(shape_env, declared), ())

    def allows(self, call: AtenCall) -> bool:
        is_assertion = not call.results
        is_quantisation = call.op.namespace == "quantized_decomposed"
        legal = bool(call.regions) or call.op in LEGAL or call.op in self._keep
        return legal or is_assertion or is_quantisation

    def trace(self, whole: Trace) -> Trace:
        calls = [inner for call in _pruned(whole).calls for inner in self._expanded(call, ())]
        return Trace(whole.inputs, tuple(calls), _substituted(whole.outputs, self._renamed))

    def _expanded(self, call: AtenCall, within: tuple[OpOverload, ...]) -> list[AtenCall]:
        call, op = replace(call, args=_substituted(call.args, self._renamed)), call.op
        if call.regions:
            return [replace(call, regions=tuple(map(self.trace, call.regions)))]
        if op in self._keep or not call.results or written_positions(op):
            return [call]
        if any(x.meta.dtype.is_complex for x in _tensors((call.args, call.results))):
            return [call]
        if (op in LEGAL and op in within) or within.count(op) > 1:
            return [call]
        for calls, results in self._decompositions(call):
            inner = [y for x in calls for y in self._expanded(x, (*within, op))]
            if not all(map(self.allows, inner)):
                continue
            for old, new in zip(call.results, _substituted(results, self._renamed), strict=True):
                if old and new and old.meta.dtype != new.meta.dtype:
                    args = new, old.meta.dtype, None, None, None, False, None
                    inner.append(AtenCall(aten._to_copy.default, args, (old,), call.source))
                elif old and new:
                    self._renamed[old] = new
            return inner
        return [call]

    def _decompositions(self, call: AtenCall) -> Iterator[tuple[list[AtenCall], Sequence[Any]]]:
        """The ways to decompose a call, best first: each one's calls and results."""
        op, given = call.op, _tensors(call.results)
        if op is not aten.expand.default and all(0 in x.meta.shape for x in given):
            yield [zeros_for(x, call.source) for x in given], [None] * len(call.results)
        if op in COUNTED:
            yield from self._counted(call)
        if op in DECOMPOSITIONS:
            yield from self._recorded(DECOMPOSITIONS[op], call, is_ours=True)
        if op not in LEGAL:
            for function in filter(None, (decomposition_for(op), compat.decomposition(op))):
                yield from self._recorded(function, call, is_ours=False)

    def _counted(self, call: AtenCall) -> Iterator[tuple[list[AtenCall], Sequence[Any]]]:
        """An unbacked length is read from a tensor first, and then the result is made to fit."""
        (count, make), length = COUNTED[call.op], _tensors(call.results)[0].meta.shape[0]
        calls: list[AtenCall] = []
        if isinstance(length, Symbol):
            total = replace(call, results=(Tensor(Meta.contiguous(torch.int64, ())),))
            for calls, results in self._recorded(_in_order(count, call.op), total, is_ours=True):
                read = aten._local_scalar_dense.default
                calls.append(AtenCall(read, tuple(results), (), call.source, length))
        sized = functools.partial(make, self._recorder.symbols.number(length))
        for rest, results in self._recorded(_in_order(sized, call.op), call, is_ours=True):
            yield calls + rest, results

    def _recorded(
        self, function: Callable[..., Any], call: AtenCall, is_ours: bool
    ) -> Iterator[tuple[list[AtenCall], Sequence[Any]]]:
        """What a function makes of a call, if that holds at every size. A value has no strides."""
        twins = {x: _dense(x.meta.dtype, x) for x in _tensors(call.args)}
        shape_env = self._recorder.symbols.shape_env
        known = {*compat.guards_of(shape_env)}
        try:
            calls, results = decompose(
                function, replace(call, args=_substituted(call.args, twins)), self._recorder
            )
        except Exception as error:
            if is_ours or not raised_by_fake_kernel(error):
                raise
            calls, results = [], None
        guards = (x for x in compat.guards_of(shape_env) if x not in known)
        if not is_ours and not all(self._is_assumed(x, call) for x in guards):
            self._recorder = self._new_recorder()
        elif results is not None and len(results) == len(call.results):
            back = {twin: x for x, twin in twins.items()}
            calls = [replace(x, args=_substituted(x.args, back)) for x in calls]
            yield calls, _substituted(results, back)

    def _is_assumed(self, guard: Any, call: AtenCall) -> bool:
        """Whether a guard only compares a product of the call's sizes with 0, 1 or 2. All of
        export's tracing takes dynamic sizes to be at least 2."""
        if guard.args[1:] not in _ASSUMED.get(type(guard).__name__, ()):
            return False
        size = self._recorder.symbols.convert(guard.args[0])
        for x in _tensors((call.args, call.results)):
            for extent in (x for x in x.meta.shape if isinstance(x, Expr)):
                size = divide_exactly(size, extent) or size
        return isinstance(size, int)


def _in_order(function: Callable[..., Any], op: OpOverload) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*in_schema_order(op, args, kwargs))


def _pruned(trace: Trace) -> Trace:
    """The trace without assertions and unused calls, which the dialect's text leaves out too."""
    used, calls = {*trace.outputs}, []
    for call in reversed(trace.calls):
        if call.number is not None or used.intersection(call.results):
            used.update(_tensors(call.args))
            calls.append(replace(call, regions=tuple(map(_pruned, call.regions))))
    return replace(trace, calls=tuple(reversed(calls)))


def _in_dialect_names(trace: Trace, keep: Container[OpOverload]) -> Trace:
    """Gives the contract's own op for each that PyTorch's tracing would turn back into another."""
    used = {*trace.outputs, *_tensors([x.args for x in trace.calls])}
    same: dict[Tensor, Tensor] = {}
    calls = []
    for call in trace.calls:
        regions = tuple(_in_dialect_names(x, keep) for x in call.regions)
        call = replace(call, args=_substituted(call.args, same), regions=regions)
        found = call if call.op in keep or regions or not call.results else _renamed(call, used)
        if isinstance(found, Tensor):
            same[_tensors(call.results)[0]] = found
        elif found.op is aten.view.default and _is_ambiguous(
            found.args[0].meta.shape, found.args[1]
        ):
            x, shape = found.args
            flat = Tensor(Meta.contiguous(x.meta.dtype, [product(shape)]))
            calls.append(replace(found, args=(x, [product(shape)]), results=(flat,)))
            calls.append(replace(found, args=(flat, shape)))
        else:
            calls.append(found)
    return Trace(trace.inputs, tuple(calls), _substituted(trace.outputs, same))


def _is_ambiguous(old: Shape, new: Shape) -> bool:
    """Whether a view must go by way of a vector. torch-mlir pairs up dynamic axes by guessing: it
    takes the second axis of [?, ?, 8] to be 1 if the view is [?, 8]."""

    def dynamic(shape: Shape) -> list[Any]:
        return [(product(shape[:k]), x) for k, x in enumerate(shape) if isinstance(x, Expr)]

    is_plain = dynamic(old) == dynamic(new) and len(dynamic(old)) <= 1
    return min(len(old), len(new)) > 1 and not is_plain


def _renamed(call: AtenCall, used: Container[Tensor | None]) -> AtenCall | Tensor:
    """The call under the contract's name for it, or a tensor that is its result."""
    op, (result, *others) = call.op, call.results
    if result is None or not call.args:
        return call
    x, dtype, shape = call.args[0], result.meta.dtype, result.meta.shape
    if op in _MAY_DO_NOTHING and isinstance(x, Tensor) and x.meta.type == result.meta.type:
        return x
    if op is aten.scalar_tensor.default and isinstance(x, int | float):
        return Tensor(result.meta, torch.scalar_tensor(x, dtype=dtype))
    if op in (aten._to_copy.default, aten.scalar_tensor.default):
        return replace(call, op=aten.to.dtype, args=(x, dtype, False, False, None))
    if op is aten.expand.default and product(x.meta.shape) == product(shape):
        op = aten.view.default  # torch-mlir cannot broadcast a scalar to the shape [1].
    if op is aten.expand.default:
        given = (None,) * (len(shape) - len(x.meta.shape)) + x.meta.shape
        sizes = [
            -1 if a == b and isinstance(a, Expr) else b for a, b in zip(given, shape, strict=True)
        ]
        return replace(call, op=aten.broadcast_to.default, args=(x, sizes))
    if op is aten.view.default:
        return replace(call, op=op, args=(x, list(shape)))
    if op is aten.index.Tensor:
        return replace(call, op=aten.index.Tensor_hacked_twin)
    if op is aten.index_put.default:
        return replace(call, op=aten.index_put.hacked_twin)
    if op in _WITHOUT_INDICES and others[0] not in used:
        return replace(call, op=_WITHOUT_INDICES[op], results=(result,))
    return call
