"""The rows-stationary GEMM: a block of rows stays in L2 while the panels stream past.

The rows are tokens or pixels, and the columns are features, so the result needs no transpose.
Each tile goes through the epilogue at once, and its stores drain while the next one is computed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from rushlight.ir import Axis, Size, sizes
from rushlight.loops.builder import run_stride
from rushlight.loops.elements import zero
from rushlight.loops.expressions import Buffer, Load
from rushlight.loops.nests import Axes, Kernel, Tiling, count, extents
from rushlight.targets.cpu.codegen.epilogue import run_epilogue
from rushlight.targets.cpu.codegen.evaluator import CACHE_LINE, Evaluator, Point
from rushlight.targets.cpu.codegen.sweep import Span, steps, sweep
from rushlight.targets.cpu.codegen.tasks import Tasks, tasks_to_balance, threads_for
from rushlight.targets.cpu.gemm.lowering import RowsStationary
from rushlight.targets.cpu.gemm.packing import padded_stride, place_within
from rushlight.targets.cpu.gemm.panels import PanelReader, reader_for
from rushlight.targets.cpu.gemm.tiles import Matrix

_READING = 8
"""Reading an element of the right operand takes as long as this many rows' multiply-adds."""
_EFFICIENT_ROWS = 4 * _READING


def _row_blocks(reader: PanelReader, rows: Span, panels: Size, threads: Size) -> Size:
    """Blocks are as tall as L2 allows, since each reads every panel again. With few panels they
    shrink: as far as one tile to give each thread a task, and less far to balance the threads."""
    fitting, tiles = rows.blocks(reader.block_rows), rows.blocks(reader.height)
    if sizes.known_le(tiles, 1):
        return fitting
    efficient = rows.count // max(_EFFICIENT_ROWS, reader.height)
    one_each = sizes.minimum(threads // panels, tiles)
    balanced = sizes.minimum(sizes.ceil_divide(tasks_to_balance(threads), panels), efficient)
    return sizes.maximum(fitting, sizes.maximum(one_each, balanced))


def panel_tasks(
    tasks: Tasks, reader: PanelReader, batch: Axes, row: Axis
) -> Iterator[tuple[Point, Span, Span, Size]]:
    """A task is one block of rows and one panel. Each is yielded with its block's number."""
    indices, rows, columns = reader.evaluate.indices, Span.whole(row), Span.whole(reader.column)
    panels = columns.blocks(reader.panel)
    work = count(batch) * (row.extent + _READING) * columns.count * (reader.depth + 2) // 2
    blocks = _row_blocks(reader, rows, sizes.maximum(count(batch) * panels, 1), threads_for(work))
    for *image, block, panel in tasks.over((*extents(batch), blocks, panels), work):
        yield (
            Point(dict(zip(batch, image, strict=True))),
            rows.share(indices, block, blocks, reader.height),
            columns.block(indices, panel, reader.panel),
            tasks.current // panels,
        )


def rows_stationary_kernel(
    evaluate: Evaluator, kernel: Kernel, nest: RowsStationary, tasks: Tasks
) -> None:
    indices, dtype, row = evaluate.indices, nest.write.dtype, nest.row
    reader = reader_for(evaluate, nest, 1 if nest.has_one_row else row.extent)
    batch = tuple(axis for axis in nest.axes if axis not in (row, reader.column))
    depth = Span.whole(Axis("depth", reader.depth))
    most_rows = sizes.minimum(row.extent, reader.block_rows)
    slices = sizes.maximum(depth.blocks(reader.depth_step), 1)
    by_tile = kernel.tiling == Tiling(reader.column)
    one_tile, stride = slices == 1 and by_tile, _row_stride(nest, reader.interleave)
    if reader.is_small and one_tile and stride is not None:
        return _whole_rows(reader, kernel, batch, stride, tasks)
    sums = evaluate.scratch(dtype, (reader.height + (0 if one_tile else most_rows)) * reader.panel)
    result = Matrix(evaluate.regions[sums].base, dtype, reader.panel)
    narrow, step = nest.left.dtype, reader.interleave
    packed_stride = padded_stride(reader.depth * step + evaluate.machine.lanes(narrow) - 1, narrow)
    packed = evaluate.scratch(narrow, most_rows * packed_stride) if stride is None else None

    for point, rows, columns, block in panel_tasks(tasks, reader, batch, row):
        if packed is not None:
            for _ in tasks.unless_cached(block):
                _pack_rows(reader, point, rows, packed, packed_stride)
            left = Matrix(evaluate.regions[packed].base, narrow, packed_stride, step)
        else:
            assert isinstance(nest.left, Load) and stride is not None
            corner = point.moved({row: rows.start, **dict.fromkeys(nest.inner, 0)})
            left = Matrix(evaluate.pointer(nest.left, corner), narrow, stride, step)
        for k in indices.loop(slices):
            part = depth.slice(indices, k, reader.depth_step)
            multiply = reader.multiplier(point, columns, part)
            for number in indices.loop(rows.blocks(reader.height)):
                tile = rows.block(indices, number, reader.height)
                top = tile.start if one_tile else rows.start
                cell = sums.at([(row - top) * reader.panel + place_within([columns])])
                if one_tile and reader.waits_for_stores:
                    _prefetch_output(reader, kernel, point, tile, columns)
                operand = left.at(indices, tile.start - rows.start, part.start)
                multiply(number, operand, result.at(indices, tile.start - top), tile.count, k)
                for _ in indices.when_positive(k + 2 - slices if by_tile else 0):
                    run_epilogue(evaluate, kernel, cell, point, [tile, columns])
        if not by_tile:
            cell = sums.at([(row - rows.start) * reader.panel + place_within([columns])])
            run_epilogue(evaluate, kernel, cell, point, [rows, columns])


def _whole_rows(
    reader: PanelReader, kernel: Kernel, batch: Axes, stride: Size, tasks: Tasks
) -> None:
    """With a weight that stays in L1, each tile of rows meets every panel before its epilogue,
    which then reads and writes memory in order."""
    evaluate, nest, indices = reader.evaluate, reader.nest, reader.evaluate.indices
    assert isinstance(nest.left, Load)
    rows, columns = Span.whole(nest.row), Span.whole(reader.column)
    pitch = sizes.round_up(columns.count, reader.panel)
    depth = Span.whole(Axis("depth", reader.depth))
    sums = evaluate.scratch(reader.dtype, reader.height * pitch)
    result = Matrix(evaluate.regions[sums].base, reader.dtype, pitch)
    work = count(batch) * rows.count * columns.count * (reader.depth + 2) // 2
    for *image, number in tasks.over((*extents(batch), rows.blocks(reader.height)), work):
        point = Point(dict(zip(batch, image, strict=True)))
        tile = rows.block(indices, number, reader.height)
        corner = point.moved({nest.row: tile.start, **dict.fromkeys(nest.inner, 0)})
        left = Matrix(
            evaluate.pointer(nest.left, corner), nest.left.dtype, stride, reader.interleave
        )
        for panel in columns.in_blocks(indices, reader.panel):
            multiply = reader.multiplier(point, panel, depth)
            multiply(0, left, result.at(indices, 0, panel.start), tile.count, 0)
        cell = sums.at([(nest.row - tile.start) * pitch + columns.axis])
        run_epilogue(evaluate, kernel, cell, point, [tile, columns])


def _prefetch_output(
    reader: PanelReader, kernel: Kernel, point: Point, rows: Span, columns: Span
) -> None:
    """Prefetch the cache lines that a tile will write, too far apart for hardware to predict."""
    evaluate = reader.evaluate
    for write in (nest.write for nest in (reader.nest, *kernel.computations)):
        if write.buffer in kernel.local or sizes.stride(write.offset, columns.axis) != 1:
            continue
        lines = range(0, reader.panel, CACHE_LINE // write.dtype.bytes)
        for down, across in itertools.product(range(reader.height), lines):
            at = point.moved({rows.axis: rows.start + down, columns.axis: columns.start + across})
            evaluate.builder.prefetch(evaluate.pointer(write, at))


def _row_stride(nest: RowsStationary, interleave: int) -> Size | None:
    """The left operand's row stride, or None if it must be packed."""
    is_whole_words = count(nest.inner) % interleave == 0
    if isinstance(nest.left, Load) and run_stride(nest.left, nest.inner) == 1 and is_whole_words:
        return run_stride(nest.left, (nest.row,))
    return None


def _pack_rows(reader: PanelReader, point: Point, rows: Span, into: Buffer, stride: Size) -> None:
    """Packs the left operand: im2col, for a convolution. Any overrun of a run is overwritten."""
    evaluate, nest = reader.evaluate, reader.nest
    inner, start = [Span.whole(axis) for axis in nest.inner], (nest.row - rows.start) * stride
    cell, width = into.at([start + place_within(inner)]), evaluate.machine.lanes(into.dtype)
    for at in sweep(evaluate, point, [rows, *inner], Tiling(nest.inner[-1]), width):
        evaluate.store(cell, evaluate(nest.left, at), at, spill=True)
    if into.dtype.is_float and count(nest.inner) % reader.interleave != 0:
        # The weight's last word is padded with zeros, which would not cancel a NaN.
        for at in steps(evaluate.indices, point, [rows]):
            evaluate.store(into.at([start + count(nest.inner)]), evaluate(zero(into.dtype), at), at)
