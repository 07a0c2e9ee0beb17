"""The CPU's fused kernels: elementwise nests, reductions and scans."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rushlight.ir import sizes
from rushlight.loops import expressions as e
from rushlight.loops.dependences import Indexed, WholeBuffer, dependences
from rushlight.loops.nests import (
    Computation,
    Elementwise,
    Kernel,
    Reduction,
    ScanNest,
    count,
    extents,
    position,
)
from rushlight.targets.cpu.codegen.epilogue import run_elementwise, write_result
from rushlight.targets.cpu.codegen.evaluator import Evaluator, Point
from rushlight.targets.cpu.codegen.indices import lane_axis
from rushlight.targets.cpu.codegen.sweep import TILE_HEIGHT, Span, sweep
from rushlight.targets.cpu.codegen.tasks import COSTLY_WORK, Tasks, work_of
from rushlight.targets.cpu.kernels.accumulators import Accumulator

_TASK_WORK, _FEW_BANDS = 1 << 15, 64
_SMALL_BODY, _UNROLLED_COLUMNS, _LONG_AXIS = 16, 7, 8


def _work_per_point(kernel: Kernel) -> int:
    return work_of(root for nest in kernel.nests for root in (nest.write, *nest.expressions))


def _width(evaluate: Evaluator, kernel: Kernel) -> int:
    """The lanes of one step. Several vectors go at once to hide latency, as in a search, a small
    reduction or a polynomial. Then each step down a column also uses whole cache lines."""
    lanes, vector, found = evaluate.machine.lanes(), kernel.tiling.vector, dependences(kernel)
    if vector is None or (isinstance(kernel.nests[0], ScanNest) and vector in kernel.columns):
        return lanes
    searches = any(isinstance(d, WholeBuffer) for d in found)
    reduces = bool(kernel.columns) and _work_per_point(kernel) <= _SMALL_BODY
    streams = all(
        vector not in d.jumps and sizes.stride(d.offset, vector) in (0, 1, 2)
        for d in found
        if isinstance(d, Indexed)
    )
    extent = sizes.hint(vector.extent)
    most = extent // 4 if vector in kernel.columns else sizes.round_up(extent, lanes)
    points = sizes.hint(count(kernel.rows + kernel.columns))
    is_long = extent >= _LONG_AXIS * lanes and points >= _TASK_WORK
    is_deep = _work_per_point(kernel) > (_SMALL_BODY if kernel.columns else COSTLY_WORK)
    doubled = searches or (is_long and is_deep and streams and kernel.tiling.across is None)
    factors = (2,) if doubled else (4, 2) if reduces and streams else ()
    return next((lanes * n for n in factors if sizes.known_le(lanes * n, most)), lanes)


def fused_kernel(evaluate: Evaluator, kernel: Kernel, tasks: Tasks) -> None:
    tiling, width = kernel.tiling, _width(evaluate, kernel)
    rows = sorted(kernel.rows, key=lambda axis: (axis is tiling.vector, axis is tiling.across))
    height = 1 if tiling.across is None else TILE_HEIGHT
    evaluate.note_tile(height, 1 if tiling.vector is None else width)
    per_row = count(kernel.columns) * _work_per_point(kernel)

    def work_within(k: int) -> int:
        return max(sizes.hint(count(rows[k + 1 :]) * per_row), 1)

    # A task is one step of the outer rows, one block of the next, and all of the rest.
    cuts = (k for k, x in enumerate(rows) if work_within(k) <= _TASK_WORK or x is tiling.across)
    cut = next(cuts, len(rows) - 1)
    outer, spans = rows[: max(cut, 0)], [Span.whole(axis) for axis in rows[max(cut, 0) :]]
    blocked: list[int] = []
    if rows:
        unit = max(width, TILE_HEIGHT) if rows[cut] in (tiling.vector, tiling.across) else 1
        blocked.append(-(-max(_TASK_WORK // work_within(cut), 1) // unit) * unit)
        bands = sizes.hint(count(outer) * spans[0].blocks(blocked[0]))
        if (
            len(spans) == 2
            and bands < _FEW_BANDS
            and blocked[0] * work_within(cut) > 4 * _TASK_WORK
        ):
            # A few long bands of tiles would leave most threads idle, so each is cut too.
            length = 2 * _TASK_WORK // (blocked[0] * work_within(cut + 1))
            blocked.append(-(-max(length, 1) // width) * width)
    body = _Body(evaluate, kernel, width)
    pairs = [*zip(spans, blocked, strict=False)]
    grid = (*extents(outer), *(span.blocks(size) for span, size in pairs))
    for at in tasks.over(grid, work=count(rows) * per_row):
        point, numbers = Point(dict(zip(outer, at, strict=False))), at[len(outer) :]
        blocks = (x.block(evaluate.indices, k, n) for (x, n), k in zip(pairs, numbers, strict=True))
        body.emit(point, [*blocks, *spans[len(pairs) :]])


class _Body:
    """Writes the loops of one task."""

    def __init__(self, evaluate: Evaluator, kernel: Kernel, width: int) -> None:
        self._evaluate, self._kernel, self._width = evaluate, kernel, width
        self._columns = [Span.whole(axis) for axis in kernel.columns]
        if kernel.tiling.vector in kernel.rows and _work_per_point(kernel) <= _SMALL_BODY:
            last = self._columns[-1:]
            self._columns[-1:] = [replace(span, unroll=_UNROLLED_COLUMNS) for span in last]
        self._stages = list(_stages(kernel))
        self._stashed: dict[e.Buffer, e.Load] = {}
        """Where a row of a local buffer waits for a later pass over the columns."""
        lanes = width if kernel.tiling.vector in kernel.rows else 1
        slot = position(kernel.columns) * lanes + (lane_axis(lanes) if lanes > 1 else 0)
        for k, stage in enumerate(self._stages):
            later_nests = (nest for others in self._stages[k + 1 :] for nest in others)
            later = {d.buffer for nest in later_nests for d in dependences(nest)}
            for nest in stage:
                buffer = nest.write.buffer
                spanning = isinstance(nest, Elementwise) and kernel.spans_columns(nest)
                if spanning and buffer in later and buffer in kernel.local:
                    row = evaluate.scratch(buffer.dtype, count(kernel.columns) * lanes)
                    self._stashed[buffer] = row.at([slot])

    def _sweep(
        self, point: Point, spans: Sequence[Span], nests: Sequence[Computation] = ()
    ) -> Iterator[Point]:
        roots, kernel = [nest.value for nest in nests], self._kernel
        within = [] if nests else [nest.value for nest in kernel.computations]
        return sweep(self._evaluate, point, spans, kernel.tiling, self._width, roots, within)

    def emit(self, point: Point, rows: Sequence[Span]) -> None:
        kernel = self._kernel
        match kernel.nests[0]:
            case ScanNest() as nest:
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
        """Emits one pass over a row's columns."""
        evaluate, kernel = self._evaluate, self._kernel
        within_row = kernel.tiling.vector in kernel.columns
        lanes = self._width if within_row else row.lanes.width
        reductions = (nest for nest in stage if isinstance(nest, Reduction))
        totals = {nest: Accumulator(evaluate, nest, lanes, within_row) for nest in reductions}
        for point in self._sweep(row, self._columns, stage):
            for nest in stage:
                if not within_row:
                    evaluate.prefetch(nest.value, point, kernel.columns[-1])
                if isinstance(nest, Reduction):
                    totals[nest].add(point)
                    continue
                value = evaluate(nest.value, point)
                write_result(evaluate, kernel, nest, value, point)
                if nest.write.buffer in self._stashed:
                    evaluate.store(self._stashed[nest.write.buffer], value, point)
        for nest in stage:
            if isinstance(nest, Reduction):
                write_result(evaluate, kernel, nest, totals[nest].result(), row)
            elif nest.write.buffer in self._stashed:
                row.held[nest.write.buffer] = self._stashed[nest.write.buffer]

    def _scan(self, nest: ScanNest, row: Point) -> None:
        total = Accumulator(self._evaluate, nest, row.lanes.width, across_lanes=False)
        for point in self._sweep(row, self._columns):
            if self._kernel.tiling.vector in self._kernel.columns:
                self._evaluate.store(nest.write, total.running_totals(point), point)
            else:
                total.add(point)
                self._evaluate.store(nest.write, total.result(), point)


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
