"""Sizes, loop nests and data movement in `tensor`, `arith` and `linalg`, for the linalg target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from rushlight import ops
from rushlight.ir import Array, DType, Number, Shape, Size, Value, sizes
from rushlight.ir import primitives as p
from rushlight.targets.mlir import printer
from rushlight.targets.mlir.arith import Scalars
from rushlight.targets.mlir.emitter import DeferredView, Emitter
from rushlight.targets.mlir.options import MlirOptions
from rushlight.targets.mlir.printer import ModuleText, Ssa, dense, element_type, extents, listed
from rushlight.targets.mlir.sizes import MlirTensor, SizeFunction

Mixed: TypeAlias = Sequence[Size | Ssa]
"""Offsets or sizes, each of which is a size or an `index` value."""
Access: TypeAlias = tuple[MlirTensor, Sequence[str]]
"""An operand of a `linalg.generic`, and its indices: affine in the loops `d0`, `d1` and so on."""

_SIZE_OPS = {"div": "arith.divui", "rem": "arith.remui", "min": "arith.minsi", "max": "arith.maxsi"}


def _reassociation(source: Shape, target: Shape) -> list[tuple[list[int], list[int]]]:
    """Both shapes' axes, cut into as many runs of equal element count as can be."""
    counts = {sizes.product(target[:k]): k for k in range(1, len(target))}
    cuts = [(0, 0)]
    for k in range(1, len(source)):
        if (other := counts.get(sizes.product(source[:k]), 0)) > cuts[-1][1]:
            cuts.append((k, other))
    ends = [*cuts[1:], (len(source), len(target))]
    return [([*range(a, c)], [*range(b, d)]) for (a, b), (c, d) in zip(cuts, ends, strict=True)]


def access(view: DeferredView) -> Access:
    return view.tensor, ["0" if k is None else f"d{k}" for k in view.axes]


def _typed(keyword: str, operands: Sequence[Ssa]) -> str:
    return f"{keyword}({listed(operands)} : {printer.types(operands)})"


class TensorOps(Emitter):
    def __init__(self, module: ModuleText, options: MlirOptions) -> None:
        super().__init__(module, options)
        self.scalars = Scalars(self.b)
        self._scalar_values: dict[Value, Ssa] = {}
        """The values of rank 0 that are also at hand as scalars."""

    def _op(self, text: str, dtype: DType, shape: Sequence[Size]) -> MlirTensor:
        """An op whose text ends with its result's type."""
        type = self.type(dtype, tuple(shape))
        return self.tensor(self.b.op(f"{text} {type}", type), dtype, shape)

    # Sizes

    def size_constant(self, number: int) -> Ssa:
        return self.b.op(f"arith.constant {number} : index", "index")

    def size_of(self, x: MlirTensor, axis: int) -> Ssa:
        return self.b.op(f"tensor.dim {x}, {self.size(axis)} : {x.type}", "index")

    def size_function(self, function: SizeFunction, left: Ssa, right: Ssa) -> Ssa:
        return self.scalars.plain(_SIZE_OPS.get(function, f"arith.{function}i"), left, right)

    def as_size(self, x: MlirTensor) -> Ssa:
        return self.scalars.index_cast(self._extract(x, []), "index")

    def require(self, constraint: Size, text: str) -> None:
        holds = self.scalars.function("le", DType.i64, self.size(0), self.size(constraint))
        self.b.several(f"cf.assert {holds}, {printer.string(text)}")

    def _mixed(self, amounts: Mixed) -> str:
        each = (self.size(x) if isinstance(x, sizes.Expr) else x for x in amounts)
        return f"[{listed(each)}]"

    # Making and moving tensors

    def constant(self, array: Array) -> MlirTensor:
        return self._op(f"arith.constant {dense(array)} :", DType.of(array), array.shape)

    def _empty(self, dtype: DType, shape: Sequence[Size]) -> MlirTensor:
        dynamic = [self.size(size) for size in shape if not isinstance(size, int)]
        return self._op(f"tensor.empty({listed(dynamic)}) :", dtype, shape)

    def _named(self, name: str, inputs: Sequence[Ssa], out: MlirTensor) -> MlirTensor:
        text = f"{name} {_typed('ins', inputs)} {_typed('outs', [out])} ->"
        return self._op(text, out.dtype, out.shape)

    def _filled(self, fill: Number, dtype: DType, shape: Sequence[Size]) -> MlirTensor:
        value = self.scalars.constant(fill, dtype)
        return self._named("linalg.fill", [value], self._empty(dtype, shape))

    def _extract(self, x: MlirTensor, index: Sequence[Ssa]) -> Ssa:
        return self.b.op(f"tensor.extract {x}[{listed(index)}] : {x.type}", element_type(x.dtype))

    def _generic(
        self, operands: list[Access], body: Callable[..., Ssa], rank: int, reduced: Sequence[int]
    ) -> MlirTensor:
        """A `linalg.generic` that writes its last operand. `body` takes an element of each."""
        loops = listed(f"d{k}" for k in range(rank))
        maps = [
            self.b.module.alias("map", f"affine_map<({loops}) -> ({listed(indices)})>")
            for _, indices in operands
        ]
        kinds = ['"reduction"' if k in reduced else '"parallel"' for k in range(rank)]
        elements = [self.b.fresh(element_type(tensor.dtype)) for tensor, _ in operands]
        source, self.b.source = self.b.source, None
        with self.b.block() as block:
            self.b.end("linalg.yield", [body(*elements)])
        self.b.source = source
        *read, written = (tensor for tensor, _ in operands)
        attributes = f"indexing_maps = [{listed(maps)}], iterator_types = [{listed(kinds)}]"
        text = f"linalg.generic {{{attributes}}}" + (f" {_typed('ins', read)}" if read else "")
        text += f" {_typed('outs', [written])} {printer.region(block, elements)} ->"
        return self._op(text, written.dtype, written.shape)

    def _map(
        self, inputs: Sequence[DeferredView], dtype: DType, shape: Shape, body: Callable[..., Ssa]
    ) -> MlirTensor:
        out = DeferredView(self._empty(dtype, shape), tuple(range(len(shape))))
        operands = [access(view) for view in (*inputs, out)]
        return self._generic(operands, lambda *elements: body(*elements[:-1]), len(shape), ())

    def _index(self, axis: int) -> Ssa:
        # The text means another thing in each loop nest, but is only used in the innermost block.
        return self.b.op(f"linalg.index {axis} : index", "index")

    def iota(self, count: Size) -> MlirTensor:
        cast = self.scalars.index_cast
        return self._map([], DType.i64, (count,), lambda: cast(self._index(0), "i64"))

    def broadcast(self, view: DeferredView, shape: Shape) -> MlirTensor:
        # Given a `linalg.fill` to sum, IREE 3.14 would count one term alone.
        return self._map([view], view.tensor.dtype, shape, lambda x: x)

    def transpose(self, x: MlirTensor, order: Sequence[int]) -> MlirTensor:
        out = self._empty(x.dtype, [x.shape[axis] for axis in order])
        text = f"linalg.transpose ins({x} : {x.type}) outs({out} : {out.type})"
        result = self.b.op(f"{text} permutation = {list(order)}", out.type)
        return self.tensor(result, out.dtype, out.shape)

    def _cast(self, x: MlirTensor, shape: Sequence[Size]) -> MlirTensor:
        if extents(x.shape) == extents(tuple(shape)):
            return self.tensor(x, x.dtype, shape)
        return self._op(f"tensor.cast {x} : {x.type} to", x.dtype, shape)

    def _resized(self, x: MlirTensor, shape: Shape) -> MlirTensor:
        wanted, elements = f"tensor<{len(shape)}xindex>", listed(map(self.size, shape))
        held = self.b.op(f"tensor.from_elements {elements} : {wanted}", wanted)
        return self._op(f"tensor.reshape {x}({held}) : ({x.type}, {wanted}) ->", x.dtype, shape)

    def reshape(self, x: MlirTensor, shape: Shape) -> MlirTensor:
        if not (x.shape and shape):
            x = self._cast(x, [1] * len(x.shape))
            if not shape:
                return self._op(f"tensor.collapse_shape {x} [] : {x.type} into", x.dtype, ())
            ones = [1] * len(shape)
            text = f"tensor.expand_shape {x} [] output_shape {ones} : {x.type} into"
            return self._cast(self._op(text, x.dtype, ones), shape)
        runs = _reassociation(x.shape, shape)
        if any(extents(tuple(shape[k] for k in run)).count("?") > 1 for _, run in runs):
            # Some versions of MLIR crash on an expansion into two dynamic sizes.
            return self._resized(x, shape)
        if len(runs) < len(x.shape):
            merged = [sizes.product(x.shape[k] for k in run) for run, _ in runs]
            text = f"tensor.collapse_shape {x} {[run for run, _ in runs]} : {x.type} into"
            x = self._op(text, x.dtype, merged)
        x = self._cast(x, [sizes.product(shape[k] for k in run) for _, run in runs])
        if len(runs) == len(shape):
            return x
        text = f"tensor.expand_shape {x} {[run for _, run in runs]} output_shape"
        return self._op(f"{text} {self._mixed(shape)} : {x.type} into", x.dtype, shape)

    def _slice(self, x: MlirTensor, starts: Mixed, steps: Shape, shape: Shape) -> MlirTensor:
        where = " ".join(map(self._mixed, (starts, shape, steps)))
        return self._op(f"tensor.extract_slice {x}{where} : {x.type} to", x.dtype, shape)

    def _insert(self, x: MlirTensor, part: MlirTensor, starts: Mixed, steps: Shape) -> MlirTensor:
        where = " ".join(map(self._mixed, (starts, part.shape, steps)))
        text = f"tensor.insert_slice {part} into {x}{where} : {part.type} into"
        return self._op(text, x.dtype, x.shape)

    def _pad(self, x: MlirTensor, before: Shape, after: Shape, fill: Ssa) -> MlirTensor:
        before, after = ((0,) * (len(x.shape) - len(side)) + side for side in (before, after))
        if set(before + after) <= {0}:
            return x
        text = f"tensor.pad {x} low{self._mixed(before)} high{self._mixed(after)}"
        with self.b.block() as block:
            self.b.end("tensor.yield", [fill])
        body = printer.region(block, [self.b.fresh("index") for _ in x.shape])
        shape = [*map(sizes.total, zip(before, x.shape, after, strict=True))]
        return self._op(f"{text} {body} : {x.type} to", x.dtype, shape)

    def _scalar(self, x: Value) -> Ssa:
        if x in self._scalar_values:
            return self._scalar_values[x]
        if (known := ops.uniform(x)) is not None:
            return self.scalars.constant(known, x.dtype)
        if isinstance(x.op, p.SizeValue):
            return self.scalars.index_cast(self.size(x.op.size), "i64")
        return self._extract(self.materialise(x), [])
