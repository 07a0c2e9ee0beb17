"""Extern calls: ops that PyTorch runs for the compiled code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rushlight import ops
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.rules.collectives import exchange_of
from rushlight.frontend.torch.tensors import to_array, to_tensor
from rushlight.frontend.torch.trace.calls import (
    AtenCall,
    Meta,
    Tensor,
    as_python_call,
    leaves,
    map_leaves,
    settings_of,
    written_positions,
)
from rushlight.ir import Array, DType, Expr, Node, TensorType, Value, make_node
from rushlight.ir.collectives import Collective
from rushlight.ir.effects import CustomOp, Extern
from rushlight.ir.shapes import dense_order
from rushlight.ir.sizes import hint


def is_collective(op: compat.OpOverload) -> bool:
    """A collective always compiles to an extern call, so that call does not count as a fallback."""
    return op.namespace in compat.COLLECTIVES


def must_run(call: AtenCall) -> bool:
    """Whether a call may matter even if nothing reads its results."""
    random = torch.Tag.nondeterministic_seeded in call.op.tags
    return random or call.op.namespace != "aten" or not call.results


@dataclass(frozen=True)
class _OperandSlot:
    position: int
    order: tuple[int, ...] | None
    """A tensor's axes in eager, from outermost to innermost. None for a number."""
    is_complex: bool = False
    on_host: bool = False


def _memory_order(meta: Meta) -> tuple[int, ...]:
    by_stride = sorted(range(len(meta.shape)), key=lambda axis: -hint(meta.strides[axis]))
    return tuple(dense_order(meta.shape, meta.strides) or by_stride)


def _axes_in_memory(meta: Meta) -> tuple[int, ...]:
    """Those of the tensor in the Graph, where a complex one has an axis more."""
    return *_memory_order(meta), *[len(meta.shape)] * meta.dtype.is_complex


def chosen_call(call: AtenCall, args: Sequence[Any]) -> list[Value]:
    """An extern call that is no fallback."""
    node = extern_call(str(call.op), call, args, is_chosen=True)
    orders = (_axes_in_memory(x.meta) for x in call.results if x)
    return [ops.transpose(x, ops.inverse(y)) for x, y in zip(node.results, orders, strict=True)]


def extern_call(name: str, call: AtenCall, args: Sequence[Any], is_chosen: bool = False) -> Node:
    """`args` are the call's, with values for its tensors and symbolic floats. The results of one
    that `is_chosen` have their axes in memory's order, since LAPACK's are column-major."""
    op, operands, originals = call.op, [], leaves(call.args)

    def lift(leaf: Any) -> Any:
        original = next(originals)
        if not isinstance(leaf, Value | Expr):
            return leaf
        operands.append(leaf if isinstance(leaf, Value) else ops.as_value(leaf, DType.i64))
        if not isinstance(original, Tensor):
            return _OperandSlot(len(operands) - 1, None)
        meta = original.meta
        return _OperandSlot(
            len(operands) - 1, _memory_order(meta), meta.dtype.is_complex, meta.on_host
        )

    template = map_leaves(lift, args)
    written = written_positions(op)
    # Only ATen's own pure ops are trusted neither to change nor to keep what they are lent.
    must_copy = bool(written) or op.namespace != "aten"
    present = [result is not None for result in call.results]
    metas = [result.meta for result in call.results if result is not None]

    def run(given: Sequence[Any]) -> list[torch.Tensor]:
        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, _OperandSlot):
                return leaf
            tensor = given[leaf.position]
            if leaf.order is None:
                return tensor if isinstance(tensor, int) else tensor.item()
            if leaf.on_host:
                tensor = tensor.cpu()
            if leaf.is_complex:
                tensor = torch.complex(tensor[..., 0], tensor[..., 1])
            laid_out = tensor.permute(leaf.order)
            if must_copy or not laid_out.is_contiguous():
                laid_out = laid_out.clone(memory_format=torch.contiguous_format)
            return laid_out.permute(ops.inverse(leaf.order))

        filled = map_leaves(fill, template)
        positional, keywords = as_python_call(op, filled)
        with torch.no_grad(), compat.without_autocast():
            returned = op(*positional, **keywords)
        results = list(leaves(returned)) if compat.schema(op).returns else []
        if is_collective(op):  # The collective's results are about to be read.
            results = [*map(compat.waited_for, results)]
        results += [x for x in leaves([filled[k] for k in written]) if x is not None]
        results = [x for x, wanted in zip(results, present, strict=True) if wanted]
        return (
            [x.permute(y) for x, y in zip(results, orders, strict=True)] if is_chosen else results
        )

    def on_arrays(*arrays: Array) -> list[Array]:
        return [*map(to_array, run([*map(to_tensor, arrays)]))]

    def on_tensors(*given: Any) -> list[torch.Tensor]:
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in run(given)]

    types = tuple(x.type for x in metas)
    if is_chosen:
        orders = [*map(_memory_order, metas)]
        types = tuple(
            TensorType(x.dtype, tuple(x.shape[k] for k in _axes_in_memory(meta)))
            for x, meta in zip(types, metas, strict=True)
        )
    extern = Extern(
        name,
        types,
        on_arrays,
        not (is_chosen or is_collective(op)),
        _custom(call, args),
        on_tensors,
    )
    return make_node(extern, *operands)


def _custom(call: AtenCall, args: Sequence[Any]) -> CustomOp | None:
    op = call.op
    if op.namespace in ("aten", "prims"):
        return None
    library, _, name = str(op).removesuffix(".default").partition(".")
    settings = settings_of(op, args, (Value, Expr))
    if not is_collective(op):
        return CustomOp(library, name, settings)
    named = {x.name: arg for x, arg in zip(compat.schema(op).arguments, args, strict=True)}
    is_complex = any(x.meta.dtype.is_complex for x in call.results if x)
    return Collective(library, name, settings, exchange_of(name, named, is_complex))
