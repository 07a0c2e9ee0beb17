"""Packs a block of any expression for the block product. For a convolution this is im2col."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rushlight.ir import sizes
from rushlight.ir.sizes import Size
from rushlight.ir.types import DType
from rushlight.loops.expressions import Buffer, Expression
from rushlight.loops.nests import Tiling
from rushlight.loops.tile import lies_across
from rushlight.targets.cpu.access import Lanes
from rushlight.targets.cpu.evaluator import CACHE_LINE, Evaluator, Point
from rushlight.targets.cpu.indices import lane_axis
from rushlight.targets.cpu.product import Panels
from rushlight.targets.cpu.sweep import Span, sweep, turned_tile


def place_within(spans: Sequence[Span]) -> Size:
    """How far into a block a point lies. Only the first span may be less than its whole axis."""
    strides = sizes.dense_strides([span.axis.extent for span in spans])
    return sizes.flatten([span.axis - span.start for span in spans], strides)


def padded_stride(columns: Size, dtype: DType) -> Size:
    """An odd number of cache lines, so that the rows of a block spread over every cache set."""
    line = CACHE_LINE // dtype.bytes
    return (sizes.ceil_divide(columns, line) // 2 * 2 + 1) * line


@dataclass(frozen=True)
class Packed:
    """Scratch memory for a packed operand."""

    buffer: Buffer
    panel: int
    row_stride: Size
    panel_stride: Size

    @staticmethod
    def allocate(
        evaluate: Evaluator, dtype: DType, depth: Size, columns: Size, in_panels: bool
    ) -> Packed:
        """Whole panels lie together if `in_panels`; otherwise whole rows do."""
        lanes = evaluate.machine.lanes(dtype)
        panel, depth = lanes * evaluate.machine.tile[1], sizes.round_up(depth, lanes)
        if in_panels:
            # The extra row keeps the panels from all starting in one cache set.
            stride = (depth + 1) * panel
            return Packed(
                evaluate.scratch(dtype, stride * sizes.ceil_divide(columns, panel)),
                panel,
                panel,
                stride,
            )
        stride = padded_stride(columns, dtype)
        return Packed(evaluate.scratch(dtype, stride * depth + panel), panel, stride, panel)

    def _offset(self, row: Size, column: Size) -> Size:
        if self.panel_stride == self.panel:
            return row * self.row_stride + column
        return column // self.panel * self.panel_stride + row * self.panel + column % self.panel

    def fill(
        self,
        evaluate: Evaluator,
        node: Expression,
        point: Point,
        depth: Sequence[Span],
        columns: Sequence[Span],
    ) -> Panels:
        """Vectors are stored whole and in order, so what spills over an end is overwritten."""
        indices, width = evaluate.indices, evaluate.machine.lanes(node.dtype)
        region, last = evaluate.regions[self.buffer], columns[-1]
        if len(depth) == len(columns) == 1 and lies_across(node, last.axis, depth[0].axis):
            for along in last.in_blocks(indices, width):
                for across in depth[0].in_blocks(indices, width):
                    column = along.start - last.start + lane_axis(width)
                    for k, vector in enumerate(
                        turned_tile(evaluate, node, point, along, across, width)
                    ):
                        region.store(
                            self._offset(across.start - depth[0].start + k, column),
                            vector,
                            Lanes.all(width),
                        )
        else:
            row, column = place_within(depth), place_within(columns)
            for inner in sweep(evaluate, point, [*depth, *columns], Tiling(last.axis), width):
                offset = self._offset(inner.at(row), inner.at(column))
                region.store(offset, evaluate(node, inner), Lanes.all(width))
        return Panels(region.base, self.row_stride, self.panel_stride)
