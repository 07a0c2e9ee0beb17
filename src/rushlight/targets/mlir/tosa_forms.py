"""Legalisation for TOSA: the forms of the primitives that it has ops for, and how to reach them.

TOSA 1.0 has no f64, no unsigned types and no i64; version 1.1 adds i64 as an extension. So work is
moved to 32 bits wherever it can be, and i64 remains only where values may need it.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rushlight import ops
from rushlight.ir import DType, Graph, Node, Primitive, TensorType, Value, apply, make_node, sizes
from rushlight.ir import primitives as p
from rushlight.ir.composites import ArgReduce, Sort
from rushlight.ir.control import Control
from rushlight.ir.encoded import unbroadcast
from rushlight.ir.fourier import Fourier
from rushlight.ir.pointwise import Bitcast, Convert, Map, Select
from rushlight.ops.complex import Pair
from rushlight.ops.quantisation import as_signed, as_unsigned
from rushlight.passes.expand import refuse
from rushlight.passes.expansions import (
    arithmetic,
    bitonic,
    fourier,
    indexed,
    scattering,
    selection,
    sorting,
)
from rushlight.passes.halves import in_half_types
from rushlight.passes.narrow import demote_floats, narrow_integers
from rushlight.passes.rewrite import Maker, Replacement, rewrite, substituted
from rushlight.passes.simplify import simplify
from rushlight.targets.mlir import legal, partial_ops, tosa_ranks, tosa_regions, tosa_wide
from rushlight.targets.mlir.narrow_products import (
    NarrowConvolution,
    NarrowMatmul,
    with_narrow_products,
)
from rushlight.targets.mlir.partial_ops import InDomain
from rushlight.targets.mlir.printer import is_static
from rushlight.targets.mlir.tosa_integers import Clamp, LookUp, Rescale, in_integers
from rushlight.targets.mlir.tosa_level import MAX_KERNEL, MAX_TENSOR_LIST_SIZE
from rushlight.targets.mlir.tosa_windows import has_window_op, window_step

TITLE = "TOSA"
_COMMON = "add sub mul div min max neg abs eq lt le"
_FUNCTIONS = {
    DType.bool: ["and", "or", "xor", "not"],
    DType.f32: f"{_COMMON} floor ceil sqrt exp log tanh erf sin cos".split(),
    DType.i32: f"{_COMMON} and or xor not shift_left shift_right".split(),
}
_FUNCTIONS[DType.i64] = _FUNCTIONS[DType.i32]
_HALVES = (DType.f16, DType.bf16)
# A quotient and a root take two of TOSA's ops, and what lies between them must not be rounded.
_FUNCTIONS |= {
    half: [x for x in _FUNCTIONS[DType.f32] if x not in ("div", "sqrt")] for half in _HALVES
}
_MISSING = (DType.f64, DType.u64, DType.f8e4m3fnuz, DType.f8e5m2fnuz)
_COMBINERS = {
    DType.bool: ("and", "or"),
    DType.f32: ("add", "mul", "min", "max"),
    DType.i32: ("add", "min", "max"),
    DType.i64: ("add", "min", "max"),
    **dict.fromkeys(_HALVES, ("min", "max")),
}


@dataclass(frozen=True)
class Fft2d(Primitive):
    """TOSA's forward transform of `[batch, 1, length]`: of two parts, or of a real signal."""

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        *rows, length = operands[0].shape
        return (TensorType(DType.f32, (*rows, length if operands[1:] else length // 2 + 1)),) * 2


def _fft2d(*parts: Value) -> Pair:
    *batch, length = parts[0].shape
    rows = (ops.reshape(x, (sizes.product(batch), 1, length)) for x in parts)
    return Pair(*make_node(Fft2d(), *rows).results).each(
        lambda x: ops.reshape(x, (*batch, x.shape[2]))
    )


def legalise(graph: Graph) -> Graph:
    graph = tosa_regions.with_legal_regions(tosa_wide.with_sizes_as_values(graph))
    graph = simplify(demote_floats(simplify(rewrite(graph, _sign_bit))))
    graph = rewrite(graph, tosa_wide.u64_as_i64)
    graph = simplify(with_narrow_products(simplify(in_integers(graph)), takes_zero_points=True))
    graph = legal.legalised(in_half_types(_with_biases(graph)), TITLE, _claims, _lower)
    if any(x.dtype is DType.f64 for node in graph.walk() for x in node.results):
        graph = simplify(demote_floats(graph))  # Expansions use it for accuracy too.
    if any(not is_static(x.shape) for x in graph.inputs) and any(map(_is_wide_pad, graph.walk())):
        graph = legal.legalised(rewrite(graph, _pad_by_concat), TITLE, _claims, _lower)
    graph = simplify(narrow_integers(rewrite(graph, tosa_wide.size_arithmetic)))
    graph = partial_ops.with_wrap_around(partial_ops.with_total_ops(graph))
    graph = tosa_ranks.with_legal_ranks(simplify(rewrite(graph, tosa_wide.split_i64)))
    refuse(f"in {TITLE}", [node for node in graph.walk() if not _has_legal_types(node)])
    return graph


def _with_biases(graph: Graph) -> Graph:
    """Puts a bias into the convolution of narrow operands that it follows. A half type's sum must
    be rounded there too, since TOSA's convolution of those gives no f32."""
    readers = Counter(x for node in graph.nodes for x in node.operands) + Counter(graph.outputs)
    makers: dict[Node, Maker] = {}
    for node in graph.nodes:
        rounds = isinstance(node.op, Convert) and node.op.dtype in _HALVES
        if not (rounds or node.op == InDomain("add")):
            continue
        total, dtype = node.operands[0] if rounds else node.results[0], node.results[0].dtype
        is_sum = isinstance(total.op, Map) and total.op.function == "add"
        sums, *bias = total.operands if is_sum and (readers[total] == 1 or not rounds) else [total]
        if not isinstance(sums.op, p.Convolution) or readers[sums] > 1:
            continue
        bias = [_narrow_bias(x, sums.shape[1], dtype) or sums for x in bias]
        if sums.operands[0].dtype is (dtype if rounds else DType.i8) and sums not in bias:
            makers[node] = [*sums.operands, *bias], functools.partial(_biased, sums.op, dtype)
    return substituted(graph, makers) if makers else graph


def _narrow_bias(x: Value, features: sizes.Size, dtype: DType) -> Value | None:
    """What a tensor holds for each feature, if that is all, and has this dtype."""
    small = unbroadcast(x)
    if (
        small.type.count != features
        or small.rank < x.rank - 1
        or small.shape[1 - x.rank] != features
    ):
        return None
    while isinstance(small.op, p.Reshape | Convert) and small.dtype is not dtype:
        small = small.operands[0]
    return small if small.dtype is dtype else None


def _biased(op: p.Convolution, dtype: DType, operands: Sequence[Value]) -> list[Value]:
    x, weight, *bias = operands
    row = ops.reshape(bias[0], weight.shape[:1]) if bias else ops.full(weight.shape[:1], 0, dtype)
    attributes: dict[str, Any] = {"zero": 0} | op.attributes()
    return [apply(NarrowConvolution(**attributes), x, weight, row)]


def _has_legal_types(node: Node) -> bool:
    values = node.operands + node.results
    return all(x.dtype not in _MISSING and 0 not in x.shape for x in values)


def _sign_bit(node: Node) -> Value | None:
    """TOSA cannot see a float's bits, but can tell the sign of all but a NaN."""
    if node.op == Map("lt") and ops.uniform(node.operands[1]) == 0:
        bits = node.operands[0]
        is_signed_bitcast = isinstance(bits.op, Bitcast) and bits.dtype.kind == "i"
        if is_signed_bitcast and bits.operands[0].dtype.is_float:
            return arithmetic.is_negative(ops.widen(bits.operands[0]))
    return None


def _claims(node: Node) -> bool:
    dtype = node.operands[0].dtype if node.operands else None
    match node.op:
        case arithmetic.PositivePower():
            return True
        case Map(function):
            return function in _FUNCTIONS.get(node.operands[0].dtype, ())
        case p.Reduce(combiner):
            return combiner in _COMBINERS.get(node.operands[0].dtype, ())
        case ArgReduce(greatest=greatest):
            return greatest and dtype is DType.f32
        case p.Slice(steps=steps):
            return set(steps) <= {1}
        case p.Gather(axes):
            picks_rows = axes == (0,) and [x.rank for x in node.operands] == [2, 1]
            return picks_rows and dtype is not DType.bool and indexed.is_clamped(node)
        case p.Concat():
            is_short = len(node.operands) <= MAX_TENSOR_LIST_SIZE
            return is_short and dtype not in (DType.i16, DType.u16)
        case p.Pad():
            return ops.uniform(node.operands[1]) is not None
        case p.UpdateSlice():
            return False
        case p.Matmul():
            return dtype in (DType.f32, *_HALVES) or isinstance(node.op, NarrowMatmul)
        case Rescale() | LookUp() | Clamp() | Fft2d():
            return True
        case p.Windowed() as op:
            return window_step(op, node.operands) is None and has_window_op(op, node.operands)
    sources = p.Constant | p.Iota | p.SizeValue
    return isinstance(node.op, sources | Select | Convert | p.Movement | Control)


def _lower(node: Node) -> Replacement:
    if not node.results:
        return None
    operands, dtype = node.operands, node.operands[0].dtype
    match node.op:
        case Map() if dtype is DType.f64:
            result = apply(node.op, *(ops.convert(x, DType.f32) for x in operands))
            return ops.convert(result, node.results[0].dtype)
        case Bitcast(target) if not (dtype.is_float or target.is_float):
            return ops.convert(operands[0], target)
        case ArgReduce(axis, greatest) if dtype.is_float:
            x = ops.widen(operands[0])
            return apply(ArgReduce(axis, True), x if greatest else ops.neg(x))
        case Fourier(int(length)) as op if length.bit_count() == 1 and 1 < length <= MAX_KERNEL:
            if op.is_real and not op.is_inverse:
                return _fft2d(operands[0]).joined()
            return fourier.as_complex(op, operands[0], lambda z: _fft2d(z.real, z.imag))
        case Fourier(length) if not isinstance(length, int):
            return None
        case p.Gather(axes) if dtype is DType.bool:
            table = ops.convert(operands[0], DType.i8)
            return ops.convert(ops.gather(table, axes, operands[1:]), dtype)
        case p.Gather(axes):
            return indexed.gather_rows(node, axes)
        case p.Scatter() as op:
            return scattering.by_gathering(node, op, loops=False)
        case Sort() as op if not sorting.is_short(operands[0]):
            return selection.by_groups(op, operands[0]) or bitonic.bitonic_sort(op, operands[0])
        case p.Concat(axis) if len(operands) > (most := MAX_TENSOR_LIST_SIZE):
            runs = (operands[k : k + most] for k in range(0, len(operands), most))
            return ops.concat([ops.concat(run, axis) for run in runs], axis)
        case p.Concat(axis):
            pieces = [ops.convert(x, DType.i32) for x in operands]
            return ops.convert(ops.concat(pieces, axis), dtype)
        case p.Pad(before, after):
            inside = ops.pad(ops.full(operands[0].shape, True, DType.bool), before, after)
            return ops.select(inside, ops.pad(operands[0], before, after), operands[1])
        case Map("min" | "max" as end) if (
            dtype is DType.i8 and (n := ops.uniform(operands[1])) is not None
        ):
            return apply(Clamp(int(n), 127) if end == "max" else Clamp(-128, int(n)), operands[0])
        case p.ReduceWindow(combiner="max") if dtype is DType.u8:
            return as_unsigned(as_signed(node.results[0]))
        case p.Windowed() as op if has_window_op(op, operands):
            return window_step(op, operands)
        case p.Windowed() if dtype in _HALVES and not isinstance(node.op, NarrowConvolution):
            return ops.convert(apply(node.op, *map(ops.widen, operands)), node.results[0].dtype)
    return legal.expanded(node, loops=False)


def _is_wide_pad(node: Node) -> bool:
    """TOSA's `infer_shapes`, which dynamic modules go through, cuts each padding to a byte."""
    amounts = node.op.before + node.op.after if isinstance(node.op, p.Pad) else ()
    return not all(sizes.known_le(n, 255) for n in amounts)


def _pad_by_concat(node: Node) -> Value | None:
    """No tensor may be empty, so a side that might be gets an extra element, which is cut off."""
    if not isinstance(op := node.op, p.Pad) or not _is_wide_pad(node):
        return None
    (x, fill), none = node.operands, [0] * len(op.before)
    for axis, (before, after) in enumerate(zip(op.before, op.after, strict=True)):
        if sizes.known_le(before, 255) and sizes.known_le(after, 255):
            x = ops.pad(x, ops.replaced(none, axis, before), ops.replaced(none, axis, after), fill)
        else:
            extra = [int(n != 0 and not sizes.known_le(1, n)) for n in (before, after)]
            shapes = (ops.replaced(x.shape, axis, n) for n in (before + extra[0], after + extra[1]))
            first, last = (ops.broadcast(fill, shape) for shape in shapes)
            size = before + x.shape[axis] + after
            x = ops.slice_axis(ops.concat([first, x, last], axis), axis, extra[0], size)
    return x
