"""The linalg emitter: linalg on tensors, with `arith`, `math`, `tensor`, `scf` and `cf`.

Matmuls, convolutions and pooling are named ops, where linalg has a name. The pointwise work of each
ATen op is one `linalg.generic`, whose maps take in its operands' broadcasts and transposes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rushlight import ops
from rushlight.ir import DType, Graph, Node, Shape, Size, Value, sizes
from rushlight.ir import primitives as p
from rushlight.ir.composites import SearchSorted, Sort
from rushlight.ir.control import Control, If, While
from rushlight.ir.effects import AsSize
from rushlight.ir.fourier import Fourier
from rushlight.ir.pointwise import Convert, Map, Pointwise
from rushlight.passes.expand import expansion
from rushlight.passes.expansions import (
    arithmetic,
    doubling,
    indexed,
    merging,
    scattering,
    selection,
    sorting,
    updating,
    windows,
)
from rushlight.passes.expansions.merging import MergePath
from rushlight.passes.rewrite import Replacement, rewrite
from rushlight.targets.mlir import legal, partial_ops
from rushlight.targets.mlir.emitter import DeferredView
from rushlight.targets.mlir.linalg_control import ControlFlow
from rushlight.targets.mlir.linalg_forms import other_form
from rushlight.targets.mlir.linalg_fusion import Element, Schedule, fused_groups, schedule
from rushlight.targets.mlir.narrow_products import with_narrow_products
from rushlight.targets.mlir.options import EntryPoint, MlirOptions
from rushlight.targets.mlir.printer import ModuleText, Ssa, dense, is_static, listed, types
from rushlight.targets.mlir.sizes import MlirTensor
from rushlight.targets.mlir.tensor_ops import Access, Mixed, access

_LONGEST_UNROLLED = 1 << 12
"""A scan whose dynamic length may exceed this is a loop, with only the passes that it needs."""
_MOST_OPERANDS = 12
"""A pointwise loop that would read more tensors than this computes its op's earlier parts again.
IREE has a limit on what one kernel is passed."""
_CONVOLUTIONS = {
    1: ("linalg.conv_1d_ncw_fcw", "linalg.depthwise_conv_1d_ncw_cw"),
    2: ("linalg.conv_2d_nchw_fchw", "linalg.depthwise_conv_2d_nchw_chw"),
    3: ("linalg.conv_3d_ncdhw_fcdhw", "linalg.depthwise_conv_3d_ncdhw_cdhw"),
}
_POOLS = {
    1: {"add": "linalg.pooling_ncw_sum", "max": "linalg.pooling_ncw_max"},
    2: {"add": "linalg.pooling_nchw_sum", "max": "linalg.pooling_nchw_max"},
    3: {"add": "linalg.pooling_ndhwc_sum", "max": "linalg.pooling_ndhwc_max"},
}


def _is_depthwise(groups: Size, weight: Value) -> bool:
    return groups != 1 and weight.shape[:2] == (groups, 1)


def _empties(axis: Size, other: Size) -> bool:
    """Whether `other` is zero if `axis` is. A gather from an empty axis then reads nothing."""
    return sizes.known_le(other, axis) or sizes.divide_exactly(other, axis) is not None


def _spreads_over_fill(node: Node) -> bool:
    """Whether an update has steps, and a filled operand. IREE 3.14 may fold such an insertion into
    a padding, and lose the steps."""

    def has_steps(op: object) -> bool:
        return isinstance(op, p.UpdateSlice) and set(op.steps) != {1}

    if not has_steps(node.op):
        return False
    x = node.operands[0]
    while isinstance(x.op, p.UpdateSlice | p.Reshape | p.ShapeCast) and not has_steps(x.op):
        x = x.operands[0]
    return isinstance(x.op, p.Broadcast | p.Pad)


def _claims(node: Node) -> bool:
    match node.op:
        case Map("pow" | "atan2"):  # MLIR's usual lowerings give NaN for 0 ** 0 and the like.
            return isinstance(node.op, arithmetic.PositivePower)
        case p.Gather():
            return indexed.is_clamped(node)
        case p.Scatter():
            return updating.writes_one_slice(node) and indexed.is_clamped(node)
        case p.Windowed() as op if len(op.strides) > 3 or not is_static(op.strides + op.dilations):
            return False
        case p.ReduceWindow(combiner=combiner):
            return combiner in ("add", "max") and node.results[0].dtype.kind in "if"
        case p.Convolution(strides=strides, groups=groups):
            return len(strides) > 1 or groups == 1 or _is_depthwise(groups, node.operands[1])
    sources = p.Constant | p.Iota | p.SizeValue | AsSize | SearchSorted | MergePath
    return isinstance(node.op, sources | Pointwise | p.Movement | p.Reduce | p.Matmul | Control)


def _lower(node: Node) -> Replacement:
    match node.op, node.operands:
        case p.Convolution(strides=[_]) as op, operands:
            return windows.in_two_dimensions(op, *operands)
        case p.Scatter(), _ if updating.writes_one_slice(node):
            return indexed.clamped(node)
        case p.Scatter() as op, _:  # IREE would run a loop over the updates on the host.
            return scattering.by_gathering(node, op, loops=True)
        case p.Scan(axis=axis), [x] if not sizes.known_le(x.shape[axis], _LONGEST_UNROLLED):
            return expansion(node, loops=True)
        case Fourier(), _:
            return expansion(node, loops=True)
        case Sort() as op, [x] if not sorting.is_short(x):
            has_keys = x.dtype in (DType.i32, DType.i64) and not op.descending
            whole = merging.merge_sort if has_keys else sorting.integer_keys
            return selection.by_groups(op, x) or whole(op, x)
    return legal.expanded(node, loops=False)


class Linalg(ControlFlow):
    title, alias_mark = "linalg", "iree.abi.output = {} : index"

    def __init__(self, module: ModuleText, options: MlirOptions) -> None:
        super().__init__(module, options)
        self._groups: dict[Node, list[Node]] = {}
        self._copying: set[Node] = set()
        self._graph = Graph.of((), (), ())
        """The function's own, without its regions."""

    def legalise(self, graph: Graph) -> Graph:
        graph = updating.with_updates_in_place(with_narrow_products(graph), self.mutated)
        graph = rewrite(legal.legalised(graph, self.title, _claims, _lower), other_form)
        return partial_ops.with_total_ops(graph)

    def run(self, graph: Graph, operands: Sequence[MlirTensor]) -> list[MlirTensor]:
        self._groups |= fused_groups(graph)
        arguments = enumerate(() if self._depth else graph.inputs)
        self._copying |= updating.copying_updates(
            graph, [x for k, x in arguments if k not in self.mutated]
        )
        if not self._depth:
            self._graph = graph
        return super().run(graph, operands)

    def argument_attributes(
        self, entry: EntryPoint, arguments: Sequence[MlirTensor]
    ) -> list[list[str]]:
        """IREE stores a result in the marked buffer without waiting for that buffer's readers."""
        graph, aliases = self._graph, entry.aliases if self.options.donate else {}
        copying = self._copying | {*filter(_spreads_over_fill, graph.nodes)}
        safe = {
            k: j
            for k, j in aliases.items()
            if updating.can_overwrite(graph, graph.inputs[k], graph.outputs[j], copying)
        }
        return super().argument_attributes(replace(entry, aliases=safe), arguments)

    def emit(self, node: Node) -> DeferredView | Sequence[MlirTensor] | None:
        match node.op:
            case Pointwise():
                return [self._pointwise(self._groups[node])] if self._groups[node] else None
            case If() as op:
                return self._if(op, node)
            case While() as op if (limit := doubling.loop_limit(node)) is not None:
                return self._doubling(op, node, limit)
            case While() as op:
                return self._while(op, node)
        return [self._single_result(node, node.results[0], *node.operands)]

    def _single_result(self, node: Node, result: Value, *operands: Value) -> MlirTensor:
        match node.op:
            case p.SizeValue():
                value = self._scalar(result)
                return self._map([], DType.i64, (), lambda: value)
            case p.Slice(starts, steps, shape):
                return self._slice(self.materialise(operands[0]), starts, steps, shape)
            case p.UpdateSlice(starts, steps):
                x, update = self.operands(node)
                return self._update(node, x, update, starts, steps)
            case p.Scatter(axes):
                places = dict(zip(axes, (self.shaped(x, ()) for x in operands[2:]), strict=True))
                shape = tuple(1 if k in axes else n for k, n in enumerate(result.shape))
                at = [self.as_size(places[k]) if k in axes else 0 for k in range(result.rank)]
                whole, part = self.materialise(operands[0]), self.shaped(operands[1], shape)
                return self._update(node, whole, part, at, (1,) * result.rank)
            case p.Pad(before, after):
                x = self.materialise(operands[0])
                return self._pad(x, before, after, self._scalar(operands[1]))
            case p.Concat(axis):
                pieces = self.operands(node)
                text = f"tensor.concat dim({axis}) {listed(pieces)} : ({types(pieces)}) ->"
                return self._op(text, result.dtype, result.shape)
            case p.Reverse(axes):
                return self._reverse(self.materialise(operands[0]), axes)
            case p.Gather(axes):
                return self._gather(axes, result, *operands[1:])
            case MergePath(length):
                return self._merge_path(length, *operands)
            case SearchSorted(right):
                return self._search(right, *operands)
            case p.Reduce() as op:
                return self._reduce(op, operands[0], result)
            case p.ReduceWindow() as op:
                return self._pool(op, operands[0], result)
            case p.Matmul():
                return self._matmul(result, *operands)
            case p.Convolution() as op:
                return self._convolution(op, result, *operands)
        raise AssertionError(node.op)

    def _known_scalar(self, x: Value) -> Value | None:
        """The value of rank 0 that `x` repeats, if that needs no tensor."""
        small = x.operands[0] if isinstance(x.op, p.Broadcast) else x
        is_known = small.rank == 0 and isinstance(small.op, p.Constant | p.SizeValue)
        return small if is_known or small in self._scalar_values else None

    def _reads(self, steps: Schedule) -> dict[Element, DeferredView]:
        return {
            x: self.views[x.value].renumbered(
                {k: n for k, n in enumerate(x.loops) if n is not None}
            )
            for x, operands in steps.items()
            if operands is None and not self._known_scalar(x.value)
        }

    def _pointwise(self, nodes: Sequence[Node]) -> MlirTensor:
        made, result = {node.results[0] for node in nodes}, nodes[-1].results[0]

        def is_of_this_op(x: Value) -> bool:
            is_own = x.node is not None and x.node.source == nodes[-1].source
            return is_own and not self._known_scalar(x)

        steps = schedule(result, made.__contains__)
        if len(self._reads(steps)) > _MOST_OPERANDS:
            choices = steps, schedule(result, is_of_this_op)
            steps = min(choices, key=lambda choice: len({*self._reads(choice).values()}))
        reads = self._reads(steps)
        views = [*dict.fromkeys(reads.values())]
        known = {x: self._scalar(small) for x in steps if (small := self._known_scalar(x.value))}
        gathers = (
            x.value for x, each in steps.items() if each and isinstance(x.value.op, p.Gather)
        )
        tables = {x: self._table(x) for x in gathers}

        def body(*elements: Ssa) -> Ssa:
            known.update({x: elements[views.index(view)] for x, view in reads.items()})
            for x, operands in steps.items():
                match x.value.op, [known[each] for each in operands or ()]:
                    case _, []:
                        pass
                    case Pointwise() as op, scalars:
                        known[x] = self.scalars.apply(op, x.value.operands[-1].dtype, *scalars)
                    case p.Gather(axes), scalars:
                        others = x.loops[x.value.operands[1].rank :]
                        known[x] = self._picked(tables[x.value], axes, scalars, others)
                    case _, [moved]:
                        known[x] = moved
            return known[x]

        return self._map(views, result.dtype, result.shape, body)

    def _update(
        self, node: Node, x: MlirTensor, part: MlirTensor, starts: Mixed, steps: Shape
    ) -> MlirTensor:
        """IREE 3.14 may insert in place although `x` is still needed, and any consumer may write
        to an argument. So where `x` has to be copied, the copy is made as the part is put in."""
        if node not in self._copying and not _spreads_over_fill(node):
            return self._insert(x, part, starts, steps)
        table, index = self._never_empty(part, range(len(part.shape))), self.size_function
        firsts = [start if isinstance(start, Ssa) else self.size(start) for start in starts]
        columns = [*zip(firsts, map(self.size, steps), map(self.size, part.shape), strict=True)]
        plain, zero = self.scalars.plain, self.size(0)

        def body(old: Ssa) -> Ssa:
            is_new, places = self.scalars.constant(True, DType.bool), []
            for axis, (first, step, count) in enumerate(columns):
                if (starts[axis], steps[axis], part.shape[axis]) == (0, 1, x.shape[axis]):
                    places.append(self._index(axis))
                    continue
                offset = index("sub", self._index(axis), first)  # It wraps around before `first`.
                place = index("div", offset, step)
                is_within = self.scalars.function("lt", DType.u64, place, count)
                is_hit = self.scalars.function("eq", DType.u64, index("rem", offset, step), zero)
                is_new = plain("arith.andi", is_new, plain("arith.andi", is_within, is_hit))
                places.append(plain("arith.select", is_within, place, zero))
            return plain("arith.select", is_new, self._extract(table, places), old)

        return self._map([DeferredView.of(x)], x.dtype, x.shape, body)

    def _reverse(self, x: MlirTensor, axes: Sequence[int]) -> MlirTensor:
        lasts = {axis: self.size(x.shape[axis] - 1) for axis in axes}

        def body() -> Ssa:
            index = [self._index(axis) for axis in range(len(x.shape))]
            for axis, last in lasts.items():
                index[axis] = self.size_function("sub", last, index[axis])
            return self._extract(x, index)

        return self._map([], x.dtype, x.shape, body)

    def _never_empty(self, x: MlirTensor, axes: Sequence[int]) -> MlirTensor:
        """`x` itself, or zeros with a row to read if one of these axes is empty. A test in the
        gather's own loop would keep that from being vectorised, and padding would copy `x`."""
        shape = tuple(sizes.maximum(n, 1) if k in axes else n for k, n in enumerate(x.shape))
        if shape == x.shape:
            return x
        shortest = functools.reduce(sizes.minimum, (x.shape[axis] for axis in axes))
        has_rows = self.scalars.function("lt", DType.i64, self.size(0), self.size(shortest))
        return self._either(has_rows, x, lambda: self._filled(0, x.dtype, shape))

    def _table(self, gathered: Value) -> MlirTensor:
        """What a gather reads."""
        op, x = gathered.op, gathered.operands[0]
        assert isinstance(op, p.Gather)
        risky = [k for k in op.axes if not any(_empties(x.shape[k], n) for n in gathered.shape)]
        return self._never_empty(self.materialise(x), risky)

    def _picked(
        self,
        table: MlirTensor,
        axes: Sequence[int],
        indices: Sequence[Ssa],
        loops: Sequence[int | None],
    ) -> Ssa:
        """An element of a gather. `loops` run along the table's other axes."""
        others = (self.size(0) if loop is None else self._index(loop) for loop in loops)
        at = {k: self.scalars.index_cast(i, "index") for k, i in zip(axes, indices, strict=True)}
        return self._extract(table, [at.get(k) or next(others) for k in range(len(table.shape))])

    def _gather(self, axes: Sequence[int], result: Value, *indices: Value) -> MlirTensor:
        table, loops = self._table(result), range(indices[0].rank, result.rank)
        views = [self.views[index] for index in indices]
        return self._map(
            views, result.dtype, result.shape, lambda *at: self._picked(table, axes, at, loops)
        )

    def _reduce(self, op: p.Reduce, x: Value, result: Value) -> MlirTensor:
        view = self.covering(x)
        if 1 in x.shape:  # Every loop must index some operand.
            view = DeferredView(self.materialise(x), tuple(range(x.rank)))
        start = self._filled(p.identity(op.combiner, x.dtype), x.dtype, result.shape)
        out = DeferredView(start, tuple(axis for axis in range(x.rank) if axis not in op.axes))
        combine = functools.partial(self.scalars.function, op.combiner, x.dtype)
        return self._generic([access(view), access(out)], combine, x.rank, op.axes)

    def _windowed(
        self, name: str, op: p.Windowed, x: MlirTensor, window: MlirTensor, out: MlirTensor
    ) -> MlirTensor:
        dilations, strides = (
            f"{dense(np.array(amounts))} : vector<{len(amounts)}xi64>"
            for amounts in (op.dilations, op.strides)
        )
        attributes = f"{{dilations = {dilations}, strides = {strides}}}"
        return self._named(f"{name} {attributes}", [x, window], out)

    def _pool(self, op: p.ReduceWindow, x: Value, result: Value) -> MlirTensor:
        rank, fill = len(op.window), p.identity(op.combiner, x.dtype)
        image = self.materialise(x)
        image = self._pad(image, op.before, op.after, self.scalars.constant(fill, x.dtype))
        leading = x.shape[:-rank]
        head: Shape = sizes.product(leading[:-1]), sizes.product(leading[-1:])
        tail: Shape = ()
        if rank == 3:  # The only named op has the channels last, so there is one channel.
            head, tail = (sizes.product(leading),), (1,)
        image = self.reshaped(image, head + image.shape[-rank:] + tail)
        window = self._empty(x.dtype, op.window)
        out = self._filled(fill, x.dtype, head + result.shape[-rank:] + tail)
        pooled = self._windowed(_POOLS[rank][op.combiner], op, image, window, out)
        return self.reshaped(pooled, result.shape)

    def _matmul(self, result: Value, left: Value, right: Value) -> MlirTensor:
        batch = () if result.rank == 2 else (sizes.product(result.shape[:-2]),)
        operands = [self.shaped(x, batch + x.shape[-2:]) for x in (left, right)]
        out = self._filled(0, result.dtype, batch + result.shape[-2:])
        product = self._named("linalg.batch_matmul" if batch else "linalg.matmul", operands, out)
        return self.reshaped(product, result.shape)

    def _convolution(self, op: p.Convolution, result: Value, x: Value, weight: Value) -> MlirTensor:
        image = self.materialise(x)
        image = self._pad(image, op.before, op.after, self.scalars.constant(0, x.dtype))
        rank, groups, filters, out = len(op.strides), op.groups, weight.shape, result.shape
        plain, depthwise = _CONVOLUTIONS[rank]
        name: str | None
        if groups == 1:
            name = plain
        elif _is_depthwise(groups, weight):
            name, filters = depthwise, ops.replaced(filters, 1)
        else:
            name = "linalg.conv_2d_ngchw_gfchw" if rank == 2 else None
            features = filters[0] // groups
            image = self.reshape(image, ops.replaced(image.shape, 1, groups, filters[1]))
            filters = ops.replaced(filters, 0, groups, features)
            out = ops.replaced(out, 1, groups, features)
        zeros = self._filled(0, result.dtype, out)
        operands = op, image, self.shaped(weight, filters), zeros
        sums = self._windowed(name, *operands) if name else self._grouped_3d(*operands)
        return self.reshaped(sums, result.shape)

    def _grouped_3d(
        self, op: p.Convolution, image: MlirTensor, filters: MlirTensor, out: MlirTensor
    ) -> MlirTensor:
        """A grouped 3-D convolution has no named op, and im2col would copy the image per tap."""
        loops = [f"d{k}" for k in range(10)]
        batch, group, feature, *places = loops[:6]
        channel, *taps = loops[6:]
        reads = zip(places, op.strides, taps, op.dilations, strict=True)
        operands: list[Access] = [
            (image, [batch, group, channel, *(f"{i} * {s} + {k} * {d}" for i, s, k, d in reads)]),
            (filters, [group, feature, channel, *taps]),
            (out, loops[:6]),
        ]

        def body(pixel: Ssa, weight: Ssa, total: Ssa) -> Ssa:
            factors = [pixel, weight]
            if image.dtype is not out.dtype:
                factors = [self.scalars.apply(Convert(out.dtype), image.dtype, x) for x in factors]
            product = self.scalars.function("mul", out.dtype, *factors)
            return self.scalars.function("add", out.dtype, total, product)

        return self._generic(operands, body, len(loops), range(6, 10))
