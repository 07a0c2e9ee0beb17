"""The StableHLO emitter. Its modules use `func` and no other dialect."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from rushlight import ops
from rushlight.ir import DType, Graph, Node, Shape, Size, TensorType, Value
from rushlight.ir import primitives as p
from rushlight.ir.composites import Sort
from rushlight.ir.control import Call, If, While
from rushlight.ir.effects import CustomOp
from rushlight.ir.fourier import Fourier
from rushlight.ir.pointwise import Bitcast, Convert, Map, Select
from rushlight.ir.sizes import clamp, known_le, maximum
from rushlight.targets.mlir import printer, stablehlo_forms
from rushlight.targets.mlir.collectives import CrossReplica, ReplicaId, replica_count
from rushlight.targets.mlir.emitter import DeferredView, conversion_steps
from rushlight.targets.mlir.padding import ScatterOrDrop, SetSizes
from rushlight.targets.mlir.printer import Ssa, integers, is_static, listed, region, string
from rushlight.targets.mlir.shardings import Mesh, Sharded
from rushlight.targets.mlir.size_bounds import require_bound
from rushlight.targets.mlir.sizes import MlirTensor
from rushlight.targets.mlir.stablehlo_ops import StableHloOps


def _struct_attribute(name: str, **fields: object) -> str:
    """An attribute such as `#stablehlo.dot<...>`, which leaves out its empty lists."""
    return f"{name}<{listed(f'{k} = {v}' for k, v in fields.items() if v != [])}>"


def _arrays(**lists: Sequence[Size]) -> dict[str, str]:
    return {name: integers(items) for name, items in lists.items()}


def _padding(before: Shape, after: Shape) -> str:
    pairs = [[*pair] for pair in zip(before, after, strict=True)]
    return f"dense<{pairs}> : tensor<{len(pairs)}x2xi64>"


class StableHlo(StableHloOps, Sharded):
    title, alias_mark = "StableHLO", "tf.aliasing_output = {} : i32"

    def legalise(self, graph: Graph) -> Graph:
        graph = stablehlo_forms.legalised(graph, self.options.bounded)
        replicas, partitions = replica_count(graph), Mesh(self.options.mesh or {}).devices
        if replicas > 1 or self.options.mesh is not None:
            counts = {"num_partitions": partitions, "num_replicas": replicas}
            self.b.module.attributes += [f"mhlo.{key} = {n} : i32" for key, n in counts.items()]
        return graph

    def check_signature(self, graph: Graph, names: Sequence[str]) -> None:
        for name, x in zip(names if self.options.bounded else (), graph.inputs, strict=False):
            for axis, size in enumerate(x.shape):
                require_bound(size, f"{name}.shape[{axis}]", "give its Dim a max")

    def _combiner_region(self, combiner: str | None, dtype: DType) -> str:
        """The region of a reduction. With no combiner it keeps its second operand."""
        pair = [self.tensor(self.b.fresh(self.type(dtype, ())), dtype, ()) for _ in range(2)]
        with self.b.block(isolated=True) as block:
            self._return([self._function(combiner, *pair) if combiner else pair[1]])
        return region(block, pair)

    def _return(self, values: Sequence[Ssa]) -> None:
        self.b.generic("stablehlo.return", values, [])

    def emit(self, node: Node) -> DeferredView | Sequence[MlirTensor]:
        match node.op:
            case If() as op:
                return self._if(op, node)
            case While() as op:
                return self._while(op, node)
            case Convert(dtype):
                view = self.views[node.operands[0]]
                steps = conversion_steps(view.tensor.dtype, dtype)
                return DeferredView(functools.reduce(self._convert, steps, view.tensor), view.axes)
            case p.Matmul():
                return [self._dot(node.results[0], *node.operands)]
            case p.Gather(axes):
                return [self._gather(axes, node.results[0], *node.operands)]
            case p.Scatter() as op:
                return [self._scatter(op, *node.operands)]
        return [self._materialised_op(node, node.results[0], self.operands(node))]

    def _materialised_op(self, node: Node, result: Value, operands: list[MlirTensor]) -> MlirTensor:
        def make(name: str, *further_operands: Ssa, **properties: object) -> MlirTensor:
            return self._op(name, [*operands, *further_operands], result, **properties)

        match node.op:
            case Map(function):
                return self._function(function, *operands)
            case Select():
                return make("stablehlo.select")
            case Bitcast():
                return make("stablehlo.bitcast_convert")
            case p.SizeValue(size):
                return self._size_value(size)
            case SetSizes(shape):
                return self._set_sizes(operands[0], shape)
            case p.Slice() as op:
                return self._slice(op, operands[0], result)
            case p.UpdateSlice(starts):
                return make("stablehlo.dynamic_update_slice", *map(self.size, starts))
            case Sort():
                return self._sort(operands[0])
            case Fourier() as op:
                return self._fourier(op, operands[0], result)
            case p.Reverse(axes):
                return make("stablehlo.reverse", dimensions=integers(axes))
            case p.Concat(axis):
                return self._concatenate(operands, result.shape, axis)
            case p.Pad(low, high):
                zeros = (0,) * result.rank
                if not is_static(low + high):
                    return make("stablehlo.dynamic_pad", *map(self._shape, (low, high, zeros)))
                pads = _arrays(edge_padding_low=low, edge_padding_high=high, interior_padding=zeros)
                return make("stablehlo.pad", **pads)
            case ReplicaId():
                return make("stablehlo.replica_id")
            case CrossReplica(exchange) as op:
                (name, properties), how = op.spelling(), exchange.reduction
                body = [self._combiner_region(how, result.dtype)] if how else []
                return self.generic(name, operands, result.dtype, result.shape, *body, **properties)
            case p.Scan(combiner, axis):
                # XLA recognises a window as long as its axis, and does linear work for it.
                ones, zeros = ((n,) * (result.rank - axis) for n in (1, 0))
                window = (result.shape[axis], *ones[1:])
                before = (result.shape[axis] - 1, *zeros[1:])
                sliding = p.ReduceWindow(ones, ones, before, zeros, window, combiner)
                return self._reduce(sliding, operands[0], result.shape)
            case p.Reduce() | p.ReduceWindow() as op:
                return self._reduce(op, operands[0], result.shape)
            case p.Convolution() as op:
                space = listed(range(result.rank - 2))
                layouts = f"[b, f, {space}]x[o, i, {space}]->[b, f, {space}]"
                return make(
                    "stablehlo.convolution",
                    window_strides=integers(op.strides),
                    padding=_padding(op.before, op.after),
                    rhs_dilation=integers(op.dilations),
                    dimension_numbers=f"#stablehlo.conv<{layouts}>",
                    feature_group_count=op.groups,
                    batch_group_count=1,
                )
        raise AssertionError(node.op)

    def _dot(self, result: Value, left: Value, right: Value) -> MlirTensor:
        """A matrix that is held transposed, as a cache of keys is, is contracted as it lies."""
        *batch, row, column = range(result.rank)
        operands, contracted = [], []
        for x, axis in (left, column), (right, row):
            is_swapped = self.views[x].axes[-2:] == (column, row)
            order = [*batch, column, row] if is_swapped else [*batch, row, column]
            operands.append(self.materialise(x, order))
            contracted.append([order.index(axis)])
        numbers = _struct_attribute(
            "#stablehlo.dot",
            lhs_batching_dimensions=batch,
            rhs_batching_dimensions=batch,
            lhs_contracting_dimensions=contracted[0],
            rhs_contracting_dimensions=contracted[1],
        )
        return self._op("stablehlo.dot_general", operands, result, dot_dimension_numbers=numbers)

    def _slice(self, op: p.Slice, x: MlirTensor, result: Value) -> MlirTensor:
        if set(op.steps) <= {1} and is_static(op.shape) and not is_static(op.starts + x.shape):
            operands, sizes = [x, *map(self.size, op.starts)], integers(op.shape)
            return self._op("stablehlo.dynamic_slice", operands, result, slice_sizes=sizes)
        columns = zip(op.starts, op.steps, op.shape, x.shape, strict=True)
        limits = tuple(
            start + count if step == 1 else clamp(start + (count - 1) * step + 1, start, size)
            for start, step, count, size in columns
        )
        if not is_static(op.starts + limits + op.steps):
            amounts = map(self._shape, (op.starts, limits, op.steps))
            return self._op("stablehlo.real_dynamic_slice", [x, *amounts], result)
        properties = _arrays(start_indices=op.starts, limit_indices=limits, strides=op.steps)
        return self._op("stablehlo.slice", [x], result, **properties)

    def _reduce(self, op: p.Reduce | p.ReduceWindow, x: MlirTensor, shape: Shape) -> MlirTensor:
        start = self.constant(x.dtype.cast(np.asarray(p.identity(op.combiner, x.dtype))))
        body = self._combiner_region(op.combiner, x.dtype)
        if isinstance(op, p.Reduce):
            name, properties = "stablehlo.reduce", _arrays(dimensions=op.axes)
        else:
            ones, zeros = ((n,) * (len(shape) - len(op.window)) for n in (1, 0))
            name = "stablehlo.reduce_window"
            properties = _arrays(window_dimensions=ones + op.window)
            properties["window_strides"] = integers(ones + op.strides)
            properties["window_dilations"] = integers(ones + op.dilations)
            properties["padding"] = _padding(zeros + op.before, zeros + op.after)
        return self.generic(name, [x, start], x.dtype, shape, body, **properties)

    def _fourier(self, op: Fourier, x: MlirTensor, result: Value) -> MlirTensor:
        def as_complex(shape: Shape) -> str:
            return self.type(x.dtype, shape).removesuffix(f"{x.dtype}>") + f"complex<{x.dtype}>>"

        def part(k: int) -> MlirTensor:
            starts, shape = (*[0] * (len(x.shape) - 1), k), (*x.shape[:-1], 1)
            like = Value(TensorType(x.dtype, shape))
            return self.reshape(
                self._slice(p.Slice(starts, (1,) * len(shape), shape), x, like), shape[:-1]
            )

        given: Sequence[Ssa] = [x]
        if op.is_inverse or not op.is_real:
            given = self.b.generic(
                "stablehlo.complex", [part(0), part(1)], [as_complex(x.shape[:-1])]
            )
        kind, ends_real = (
            f"{'I' * op.is_inverse}{'R' * op.is_real}FFT",
            op.is_real and op.is_inverse,
        )
        types = self.types_of([result]) if ends_real else [as_complex(result.shape[:-1])]
        settings = {"fft_type": f"#stablehlo<fft_type {kind}>", "fft_length": integers([op.length])}
        made = self.b.generic("stablehlo.fft", given, types, (), **settings)
        if ends_real:
            return self.tensor(made[0], x.dtype, result.shape)
        parts = (
            self.generic(name, made, x.dtype, result.shape[:-1])
            for name in ("stablehlo.real", "stablehlo.imag")
        )
        columns = [self.reshape(y, (*y.shape, 1)) for y in parts]
        return self._concatenate(columns, result.shape, result.rank - 1)

    def _sort(self, keys: MlirTensor) -> MlirTensor:
        last = len(keys.shape) - 1
        positions = self._sized("stablehlo.iota", [], DType.i64, keys.shape, iota_dimension=last)
        dtypes = keys.dtype, keys.dtype, DType.i64, DType.i64
        scalars = [self.tensor(self.b.fresh(self.type(dtype, ())), dtype, ()) for dtype in dtypes]
        with self.b.block(isolated=True) as block:
            self._return([self._function("lt", *scalars[:2])])
        types, order = [keys.type, positions.type], [region(block, scalars)]
        results = self.b.generic(
            "stablehlo.sort", [keys, positions], types, order, dimension=last, is_stable="true"
        )
        return self.tensor(results[1], DType.i64, keys.shape)

    def _index_vectors(self, indices: Sequence[Value]) -> MlirTensor:
        if len(indices) == 1:
            return self.materialise(indices[0])
        axes = [*range(indices[0].rank), None]
        columns = [self.arranged(self.covering(index), axes) for index in indices]
        return self._concatenate(columns, (*indices[0].shape, len(indices)), len(axes) - 1)

    def _never_empty(self, x: MlirTensor, axes: Sequence[int]) -> MlirTensor:
        """A gather's slices must fit in its operand, even if it takes none. So each axis that may
        be empty gets a row of zeros if it is. If it is not, refinement leaves nothing to copy."""
        for axis in axes:
            size = x.shape[axis]
            if (length := maximum(size, 1)) != size:
                zero = DeferredView.of(self.constant(np.zeros((), x.dtype.numpy)))
                pieces = [x, self.broadcast(zero, ops.replaced(x.shape, axis, length - size))]
                x = self._concatenate(pieces, ops.replaced(x.shape, axis, length), axis)
        return x

    def _gather(self, axes: Sequence[int], result: Value, x: Value, *indices: Value) -> MlirTensor:
        numbers = _struct_attribute(
            "#stablehlo.gather",
            offset_dims=list(range(indices[0].rank, result.rank)),
            collapsed_slice_dims=sorted(axes),
            start_index_map=list(axes),
            index_vector_dim=indices[0].rank,
        )
        operands = [self._never_empty(self.materialise(x), axes), self._index_vectors(indices)]
        taken = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        if is_static(taken):
            properties = {"dimension_numbers": numbers, "slice_sizes": integers(taken)}
            return self._op("stablehlo.gather", operands, result, **properties)
        operands.append(self._shape(taken))
        return self._op("stablehlo.dynamic_gather", operands, result, dimension_numbers=numbers)

    def _one_update(
        self, axes: Sequence[int], x: Value, update: Value, *indices: Value
    ) -> MlirTensor:
        """A scatter to one place, as when a cache takes a token."""
        starts = dict(zip(axes, (self.shaped(index, ()) for index in indices), strict=True))
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        operands = [self.materialise(x), self.shaped(update, shape)]
        corner = [starts.get(axis) or self.size(0) for axis in range(x.rank)]
        return self._op("stablehlo.dynamic_update_slice", [*operands, *corner], x)

    def _scatter(self, op: p.Scatter, x: Value, updates: Value, *indices: Value) -> MlirTensor:
        has_room = all(known_le(1, x.shape[axis]) for axis in op.axes)
        overwrites = op.combiner is None and not isinstance(op, ScatterOrDrop)
        if overwrites and has_room and indices[0].type.count == 1:
            return self._one_update(op.axes, x, updates, *indices)
        numbers = _struct_attribute(
            "#stablehlo.scatter",
            update_window_dims=list(range(indices[0].rank, updates.rank)),
            inserted_window_dims=sorted(op.axes),
            scatter_dims_to_operand_dims=list(op.axes),
            index_vector_dim=indices[0].rank,
        )
        operands = [self.materialise(x), self._index_vectors(indices), self.materialise(updates)]
        body = self._combiner_region(op.combiner, x.dtype)
        return self.generic(
            "stablehlo.scatter", operands, x.dtype, x.shape, body, scatter_dimension_numbers=numbers
        )

    def _region(self, graph: Graph, arguments: list[MlirTensor], captured: list[MlirTensor]) -> str:
        with self.b.block() as block:
            self._return(self.run(graph, arguments + captured))
        return region(block, arguments)

    def _if(self, op: If, node: Node) -> list[MlirTensor]:
        condition, *operands = map(self.materialise, node.operands)
        branches = [self._region(branch, [], operands) for branch in (op.then, op.otherwise)]
        results = self.b.generic("stablehlo.if", [condition], self.types_of(node.results), branches)
        return self.tensors(results, node.results)

    def _while(self, op: While, node: Node) -> list[MlirTensor]:
        operands, like = self.operands(node), node.results
        carried, fixed = operands[: len(like)], operands[len(like) :]
        regions = [self._region(part, self.arguments(like), fixed) for part in op.regions()]
        results = self.b.generic("stablehlo.while", carried, self.types_of(like), regions)
        return self.tensors(results, like)

    def call(self, op: Call, name: str, operands: list[MlirTensor], types: list[str]) -> list[Ssa]:
        return self.b.generic(
            "stablehlo.composite",
            operands,
            types,
            name=string(op.name),
            composite_attributes=printer.dictionary(op.settings),
            decomposition=f"@{string(name)}",
        )

    def external(
        self, op: CustomOp, operands: Sequence[MlirTensor], results: Sequence[Value]
    ) -> list[Ssa]:
        """Results of dynamic size need their shapes as further operands, until they are refined."""
        dynamic = not (self.options.bounded or all(is_static(x.shape) for x in results))
        given = [*operands, *(self._shape(x.shape) for x in results if dynamic)]
        places = f"dense<{[*range(len(operands), len(given))]}> : tensor<{len(results)}xi64>"
        notes = [
            f"call_target_name = {string(str(op))}",
            f"api_version = 4 : i32, backend_config = {printer.dictionary(op.settings)}",
            f"has_side_effect = {printer.attribute(not results)}",
            *[f"indices_of_shape_operands = {places}"] * dynamic,
        ]
        made = self.types_of(results)
        call = f'"stablehlo.custom_call"({listed(given)}) {{{listed(notes)}}}'
        return self.b.several(f"{call} : ({printer.types(given)}) -> ({listed(made)})", *made)
