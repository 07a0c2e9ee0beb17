"""Kernels made of elementwise nests, reductions, scans and scattered writes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rushlight.ir import sizes
from rushlight.ir.primitives import identity
from rushlight.ir.sizes import Size
from rushlight.ir.types import DType
from rushlight.loops import expressions as e
from rushlight.loops.dependences import Indexed, dependences
from rushlight.loops.nests import (
    Computation,
    Elementwise,
    Kernel,
    Reduction,
    RunningTotal,
    ScatteredWrite,
    count,
    extents,
    position,
)
from rushlight.targets.cpu import arithmetic
from rushlight.targets.cpu.arithmetic import convert, register_type
from rushlight.targets.cpu.evaluator import Evaluator, Point
from rushlight.targets.cpu.indices import lane_axis
from rushlight.targets.cpu.llvm import Register, Variable
from rushlight.targets.cpu.sweep import TILE_HEIGHT, Span, sweep
from rushlight.targets.cpu.tasks import Tasks

_TASK_WORK = 1 << 15
_LONGEST_F32_SUM = 64
_CHEAP = frozenset(
    [
        "add",
        "sub",
        "mul",
        "neg",
        "abs",
        "min",
        "max",
        "and",
        "or",
        "xor",
        "not",
        "eq",
        "ne",
        "lt",
        "le",
        "select",
        "convert",
    ]
)


def _work_per_point(kernel: Kernel) -> int:
    nodes = e.walk(root for nest in kernel.nests for root in (nest.write, *nest.expressions))
    return sum(
        50
        if isinstance(n, e.Search)
        else 12
        if isinstance(n, e.Apply) and n.function not in _CHEAP
        else 1
        for n in nodes
    )


def _width(evaluate: Evaluator, kernel: Kernel) -> int:
    lanes, vector = evaluate.machine.lanes(), kernel.tiling.vector
    if not kernel.columns or vector is None or vector in kernel.columns:
        return lanes
    # Each step down a column should use whole cache lines, and keep several sums going.
    contiguous = all(
        isinstance(d, Indexed)
        and vector not in d.jumps
        and sizes.stride(d.offset, vector) in (0, 1)
        for d in dependences(kernel)
    )
    most = sizes.hint(vector.extent) if contiguous else 0
    return next((lanes * n for n in (4, 2) if lanes * n <= most), lanes)


def fused_kernel(evaluate: Evaluator, kernel: Kernel, tasks: Tasks) -> None:
    tiling, width = kernel.tiling, _width(evaluate, kernel)
    rows = sorted(kernel.rows, key=lambda axis: (axis is tiling.vector, axis is tiling.across))
    per_row = count(kernel.columns) * _work_per_point(kernel)

    def work_within(k: int) -> int:
        return max(sizes.hint(count(rows[k + 1 :]) * per_row), 1)

    # A task is one step of the outer rows, one block of the next, and all of the rest.
    cut = next(
        (k for k, axis in enumerate(rows) if work_within(k) <= _TASK_WORK or axis is tiling.across),
        len(rows) - 1,
    )
    spans, size = [Span.whole(axis) for axis in rows[max(cut, 0) :]], 1
    if rows:
        unit = max(width, TILE_HEIGHT) if rows[cut] in (tiling.vector, tiling.across) else 1
        size = -(-max(_TASK_WORK // work_within(cut), 1) // unit) * unit
    outer = rows[: max(cut, 0)]
    body = _Body(evaluate, kernel, width)
    grid = (*extents(outer), spans[0].blocks(size) if spans else 1)
    for *at, block in tasks.over(grid, work=count(rows) * per_row, even=False):
        point = Point(dict(zip(outer, at, strict=True)))
        body.emit(
            point, [span.block(evaluate.indices, block, size) for span in spans[:1]] + spans[1:]
        )


def run_elementwise(
    evaluate: Evaluator, kernel: Kernel, nests: Sequence[Computation], point: Point
) -> None:
    for nest in nests:
        _deliver(evaluate, kernel, nest, evaluate(nest.value, point), point)


def _deliver(
    evaluate: Evaluator, kernel: Kernel, nest: Computation, value: Register, point: Point
) -> None:
    point.held[nest.write.buffer] = value
    if nest.write.buffer not in kernel.local:
        evaluate.store(nest.write, value, point)


@dataclass(frozen=True)
class _Total:
    """A running total. Long f32 sums and products run in f64, which keeps their error flat."""

    nest: Reduction | RunningTotal
    dtype: DType
    variable: Variable

    @staticmethod
    def start(evaluate: Evaluator, nest: Reduction | RunningTotal, lanes: int) -> _Total:
        dtype = nest.value.dtype
        if dtype.is_float and nest.combiner in ("add", "mul"):
            short = isinstance(nest, Reduction) and sizes.known_le(
                count(nest.inner), _LONGEST_F32_SUM
            )
            dtype = dtype.compute if short else DType.f64
        type = register_type(dtype).times(lanes)
        return _Total(nest, dtype, evaluate.builder.variable(type, identity(nest.combiner, dtype)))

    def _combined(self, total: Register, value: Register) -> Register:
        return arithmetic.apply(self.nest.combiner, self.dtype, [total, value])

    def add(self, value: Register, mask: Register | None) -> None:
        value = convert(value, self.nest.value.dtype, self.dtype)
        if mask is not None:
            value = value.builder.select(mask, value, identity(self.nest.combiner, self.dtype))
        self.variable.set(self._combined(self.variable.get(), value))

    def result(self, across_lanes: bool) -> Register:
        total = self.variable.get()
        while across_lanes and (half := total.type.lanes // 2):
            halves = (total.builder.shuffle(total, total, range(k, k + half)) for k in (0, half))
            total = self._combined(*halves)
        return convert(total, self.dtype, self.nest.value.dtype)


class _Body:
    """Writes the loops of one task."""

    def __init__(self, evaluate: Evaluator, kernel: Kernel, width: int) -> None:
        self._evaluate, self._kernel, self._width = evaluate, kernel, width
        self._columns = [Span.whole(axis) for axis in kernel.columns]
        self._stages = list(_stages(kernel))
        self._set_aside: dict[e.Buffer, e.Load] = {}
        """Where a row of a local buffer waits for a later pass over the columns."""
        lanes = width if kernel.tiling.vector in kernel.rows else 1
        slot = position(kernel.columns) * lanes + (lane_axis(lanes) if lanes > 1 else 0)
        for k, stage in enumerate(self._stages):
            later = {
                d.buffer for others in self._stages[k + 1 :] for n in others for d in dependences(n)
            }
            for nest in stage:
                buffer = nest.write.buffer
                spanning = isinstance(nest, Elementwise) and kernel.spans_columns(nest)
                if spanning and buffer in later and buffer in kernel.local:
                    row = evaluate.scratch(buffer.dtype, count(kernel.columns) * lanes)
                    self._set_aside[buffer] = row.at([slot])

    def _sweep(
        self, point: Point, spans: Sequence[Span], nests: Sequence[Computation] = ()
    ) -> Iterator[Point]:
        roots = [nest.value for nest in nests]
        return sweep(self._evaluate, point, spans, self._kernel.tiling, self._width, roots)

    def emit(self, point: Point, rows: Sequence[Span]) -> None:
        kernel = self._kernel
        match kernel.nests[0]:
            case ScatteredWrite() as nest:
                self._scatter(nest, point, rows)
            case RunningTotal() as nest:
                for row in self._sweep(point, rows):
                    self._scan(nest, row)
            case _:
                for row in self._sweep(point, rows, () if kernel.columns else kernel.computations):
                    for stage in self._stages:
                        if kernel.spans_columns(stage[0]):
                            self._pass(stage, row)
                        else:
                            run_elementwise(self._evaluate, kernel, stage, row)

    def _pass(self, stage: Sequence[Computation], row: Point) -> None:
        """One walk along the columns."""
        evaluate, kernel = self._evaluate, self._kernel
        within_row = kernel.tiling.vector in kernel.columns
        lanes = self._width if within_row else row.lanes.width
        totals = {n: _Total.start(evaluate, n, lanes) for n in stage if isinstance(n, Reduction)}
        for point in self._sweep(row, self._columns, stage):
            for nest in stage:
                value = evaluate(nest.value, point)
                if isinstance(nest, Reduction):
                    totals[nest].add(
                        value, point.lanes.full_mask(evaluate.builder) if within_row else None
                    )
                    continue
                _deliver(evaluate, kernel, nest, value, point)
                if nest.write.buffer in self._set_aside:
                    evaluate.store(self._set_aside[nest.write.buffer], value, point)
        for nest in stage:
            if isinstance(nest, Reduction):
                _deliver(evaluate, kernel, nest, totals[nest].result(within_row), row)
            elif nest.write.buffer in self._set_aside:
                row.held[nest.write.buffer] = self._set_aside[nest.write.buffer]

    def _scan(self, nest: RunningTotal, row: Point) -> None:
        total = _Total.start(self._evaluate, nest, row.lanes.width)
        for point in self._sweep(row, self._columns):
            total.add(self._evaluate(nest.value, point), None)
            self._evaluate.store(nest.write, total.result(across_lanes=False), point)

    def _scatter(self, nest: ScatteredWrite, start: Point, rows: Sequence[Span]) -> None:
        evaluate = self._evaluate
        room: Size = sizes.product(axis.extent for axis, _ in nest.positions)
        for _ in evaluate.indices.when_positive(room):
            for update in self._sweep(start, self._columns):
                for point in self._sweep(evaluate.looked_up(update, nest.positions), rows):
                    value = evaluate(nest.value, point)
                    if nest.combiner:
                        value = arithmetic.apply(
                            nest.combiner, nest.write.dtype, [evaluate(nest.write, point), value]
                        )
                    evaluate.store(nest.write, value, point)


def _stages(kernel: Kernel) -> Iterator[list[Computation]]:
    """Runs of nests that can share a loop. One that reads a reduction must wait for its end."""
    stage: list[Computation] = []
    for nest in kernel.computations:
        unfinished = {n.write.buffer for n in stage if isinstance(n, Reduction)}
        waits = any(dependence.buffer in unfinished for dependence in dependences(nest))
        if stage and (waits or kernel.spans_columns(nest) != kernel.spans_columns(stage[0])):
            yield stage
            stage = []
        stage.append(nest)
    yield stage
