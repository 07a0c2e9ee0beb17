"""The linalg emitter: linalg on tensors, with `arith`, `math`, `tensor`, `scf` and `cf`.

Matmuls, convolutions and pooling are named ops, where linalg has a name. The pointwise work of each
ATen op is one `linalg.generic`, whose maps take in its operands' broadcasts and transposes.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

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
    windows,
)
from rushlight.passes.expansions.merging import MergePath
from rushlight.passes.rewrite import Replacement
from rushlight.targets.mlir import legal, partial_ops
from rushlight.targets.mlir.emitter import DeferredView
from rushlight.targets.mlir.narrow_products import with_narrow_products
from rushlight.targets.mlir.options import MlirOptions
from rushlight.targets.mlir.printer import ModuleText, Ssa, dense, is_static, listed, region, types
from rushlight.targets.mlir.searching import Searching
from rushlight.targets.mlir.sizes import MlirTensor
from rushlight.targets.mlir.tensor_ops import Access, access

_LONGEST_UNROLLED = 1 << 12
"""A scan whose dynamic length may exceed this is a loop, with only the passes that it needs."""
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


def _writes_one_slice(node: Node) -> bool:
    """Whether a scatter replaces one slice, as each step of a loop does, of axes that have one."""
    (x, _, index, *_), op = node.operands, node.op
    assert isinstance(op, p.Scatter)
    has_room = all(sizes.known_le(1, x.shape[axis]) for axis in op.axes)
    return op.combiner is None and index.type.count == 1 and has_room


def _claims(node: Node) -> bool:
    match node.op:
        case Map("pow" | "atan2"):  # MLIR's usual lowerings give NaN for 0 ** 0 and the like.
            return isinstance(node.op, arithmetic.PositivePower)
        case p.Gather():
            return indexed.is_clamped(node)
        case p.Scatter():
            return _writes_one_slice(node) and indexed.is_clamped(node)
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
        case p.Scatter(), _ if _writes_one_slice(node):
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


def _fused_groups(graph: Graph) -> dict[Node, list[Node]]:
    """For each pointwise node, the nodes that its loop computes: none if a later one's does."""
    readers: defaultdict[Value, list[Node | None]] = defaultdict(list)
    for output in graph.outputs:
        readers[output].append(None)
    root: dict[Node | None, Node] = {}
    groups: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.op, Pointwise):
            groups[node] = []
            match list({root.get(reader) for reader in readers[node.results[0]]}):
                case [Node() as last] if last.source == node.source:
                    root[node] = last
            groups[root.setdefault(node, node)].insert(0, node)
        for operand in node.operands:
            readers[operand].append(node)
    return groups


class Linalg(Searching):
    title, alias_mark = "linalg", "iree.abi.output = {} : index"

    def __init__(self, module: ModuleText, options: MlirOptions) -> None:
        super().__init__(module, options)
        self._groups: dict[Node, list[Node]] = {}

    def legalise(self, graph: Graph) -> Graph:
        graph = with_narrow_products(graph)
        return partial_ops.with_total_ops(legal.legalised(graph, self.title, _claims, _lower))

    def run(self, graph: Graph, operands: Sequence[MlirTensor]) -> list[MlirTensor]:
        self._groups |= _fused_groups(graph)
        return super().run(graph, operands)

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
                return self._insert(x, update, starts, steps)
            case p.Scatter(axes):
                places = dict(zip(axes, (self.shaped(x, ()) for x in operands[2:]), strict=True))
                shape = tuple(1 if k in axes else n for k, n in enumerate(result.shape))
                at = [self.as_size(places[k]) if k in axes else 0 for k in range(result.rank)]
                whole, part = self.materialise(operands[0]), self.shaped(operands[1], shape)
                return self._insert(whole, part, at, (1,) * result.rank)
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
                return self._gather(axes, result, *operands)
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

    def _pointwise(self, nodes: Sequence[Node]) -> MlirTensor:
        made, result = {node.results[0] for node in nodes}, nodes[-1].results[0]
        outer = dict.fromkeys(x for node in nodes for x in node.operands if x not in made)
        known: dict[Value, Ssa] = {}
        for x in outer:
            small = x.operands[0] if isinstance(x.op, p.Broadcast) else x
            is_known = small.rank == 0 and isinstance(small.op, p.Constant | p.SizeValue)
            if is_known or small in self._scalar_values:
                known[x] = self._scalar(small)
        read = [x for x in outer if x not in known]

        def body(*elements: Ssa) -> Ssa:
            known.update(zip(read, elements, strict=True))
            for node in nodes:
                dtype, operands = node.operands[-1].dtype, (known[x] for x in node.operands)
                known[node.results[0]] = self.scalars.apply(node.op, dtype, *operands)
            return known[result]

        return self._map([self.views[x] for x in read], result.dtype, result.shape, body)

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
        with self.b.block() as kept:
            self.b.end("scf.yield", [x])
        with self.b.block() as zeros:
            self.b.end("scf.yield", [self._filled(0, x.dtype, shape)])
        text = f"scf.if {has_rows} -> ({x.type}) {region(kept)} else {region(zeros)}"
        return self.tensor(self.b.op(text, x.type), x.dtype, shape)

    def _gather(self, axes: Sequence[int], result: Value, x: Value, *indices: Value) -> MlirTensor:
        risky = [k for k in axes if not any(_empties(x.shape[k], n) for n in result.shape)]
        table = self._never_empty(self.materialise(x), risky)

        def body(*picked: Ssa) -> Ssa:
            others = map(self._index, range(indices[0].rank, result.rank))
            at = {k: self.scalars.index_cast(i, "index") for k, i in zip(axes, picked, strict=True)}
            return self._extract(table, [at.get(k) or next(others) for k in range(x.rank)])

        return self._map([self.views[index] for index in indices], x.dtype, result.shape, body)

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

    def _if(self, op: If, node: Node) -> list[MlirTensor]:
        condition, branches = self._scalar(node.operands[0]), []
        operands = [*map(self.materialise, node.operands[1:])]
        for branch in (op.then, op.otherwise):
            with self.b.block() as block:
                self.b.end("scf.yield", self.run(branch, operands))
            branches.append(region(block))
        results = self.types_of(node.results)
        text = f"scf.if {condition} -> ({listed(results)}) {' else '.join(branches)}"
        return self.tensors(self.b.several(text, *results), node.results)

    def _doubling(self, op: While, node: Node, limit: Size) -> list[MlirTensor]:
        """An `scf.for`, which needs no tensor for its counter.

        IREE 3.14 may read a loop-carried tensor at a wrong offset until the loop has written it.
        So the first step takes the starting values directly, and runs even if it is not wanted.
        """
        _, *operands = self.operands(node)
        carried, scalars = node.results[1:], self.scalars

        def after(steps: Ssa, state: Sequence[Ssa]) -> list[MlirTensor]:
            """The loop-carried values once this many steps have run."""
            power = scalars.index_cast(scalars.plain("arith.shli", self.size(1), steps), "i64")
            self._scalar_values[op.body.inputs[0]] = power
            is_start = scalars.function("eq", DType.i64, steps, self.size(0))
            choose = functools.partial(scalars.plain, "arith.select", is_start)
            values = [self._map([], DType.i64, (), lambda: power)]
            for pair in zip(operands, self.tensors(state, carried), strict=False):
                views = [*map(DeferredView.of, pair)]
                values.append(self._map(views, pair[0].dtype, pair[0].shape, choose))
            return values

        def body(steps: Ssa, *state: Ssa) -> list[MlirTensor]:
            return self.run(op.body, after(steps, state) + operands[len(state) :])[1:]

        wanted = self._bit_length(self.size(sizes.maximum(limit - 1, 0)))
        trips = self.size_function("max", wanted, self.size(1))
        return after(wanted, self._for(trips, operands[: len(carried)], body))

    def _while(self, op: While, node: Node) -> list[MlirTensor]:
        operands, count = self.operands(node), len(node.results)
        before, after = self.arguments(node.results), self.arguments(node.results)
        with self.b.block() as test:
            (flag,) = self.run(op.condition, before + operands[count:])
            self.b.end(f"scf.condition({self._extract(flag, [])})", before)
        with self.b.block() as body:
            self.b.end("scf.yield", self.run(op.body, after + operands[count:]))
        starts = listed(f"{name} = {start}" for name, start in zip(before, operands, strict=False))
        text = f"scf.while ({starts}) : ({types(before)}) -> ({types(before)}) {region(test)}"
        results = self.b.several(f"{text} do {region(body, after)}", *self.types_of(node.results))
        return self.tensors(results, node.results)
