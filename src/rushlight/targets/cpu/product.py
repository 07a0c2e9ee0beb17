"""The register-tiled block product that matmul, convolution and attention share.

One operand is read where it lies, an element at a time, and spread across a vector: so weights
need no packed copy. The other has been packed so that its columns are neighbours in memory.
"""

from __future__ import annotations

from dataclasses import dataclass

from rushlight.ir import sizes
from rushlight.ir.sizes import Size
from rushlight.ir.types import DType
from rushlight.targets.cpu.arithmetic import from_memory, memory_type
from rushlight.targets.cpu.evaluator import Evaluator
from rushlight.targets.cpu.llvm import (
    I64,
    PTR,
    VOID,
    Builder,
    Module,
    Operand,
    Register,
    Type,
    Variable,
)
from rushlight.targets.cpu.machine import Machine

_UNROLL = 4
_SHORTER = 2


@dataclass(frozen=True)
class Matrix:
    """A block of memory with a stride for its rows and one for its columns, in elements."""

    start: Register
    row_stride: Size
    column_stride: Size = 1


@dataclass(frozen=True)
class Panels:
    """The packed operand, in panels that are each as wide as a register tile."""

    start: Register
    row_stride: Size
    panel_stride: Size


def multiply(
    evaluate: Evaluator,
    dtype: DType,
    left: Matrix,
    right: Panels,
    result: Matrix,
    shape: tuple[Size, Size, Size],
    accumulate: Size,
    streamed_panels: int = 0,
) -> None:
    """`result = left @ right`, or `+=` if `accumulate` is not 0. `shape` is (rows, depth, columns).

    `dtype` is that of `left`, and the others have its compute dtype. Whole register tiles are
    written, and whole vectors read. If `left` comes from main memory, `streamed_panels` is the
    usual number of panels, over which the prefetching of its next rows is spread.
    """
    machine, value = evaluate.machine, evaluate.indices.value
    rows, depth, columns = shape
    panel = machine.tile[1] * machine.lanes(dtype.compute)
    variant = _Variant(
        dtype,
        contiguous=left.column_stride == 1,
        packed_stride=panel if right.row_stride == panel else None,
        prefetched_rows=-(-machine.tile[0] // streamed_panels)
        if streamed_panels and left.column_stride == 1
        else 0,
    )
    if variant.name not in evaluate.builder.module.definitions:
        _BlockProduct(evaluate.builder.module, machine, variant).write()
    vectors = sizes.ceil_divide(columns, machine.lanes(dtype.compute))
    numbers = (
        left.row_stride,
        left.column_stride,
        right.row_stride,
        right.panel_stride,
        result.row_stride,
    )
    arguments = map(value, (*numbers, rows, depth, vectors, accumulate))
    function = evaluate.builder.symbol(variant.name)
    evaluate.builder.call(function, VOID, left.start, right.start, result.start, *arguments)


@dataclass(frozen=True)
class _Variant:
    """What is fixed when the block product is compiled. All kernels of a graph share a few."""

    dtype: DType
    contiguous: bool
    packed_stride: int | None
    prefetched_rows: int

    @property
    def name(self) -> str:
        return (
            f"product.{self.dtype}.{self.contiguous:d}.{self.packed_stride}.{self.prefetched_rows}"
        )


class _BlockProduct:
    def __init__(self, module: Module, machine: Machine, variant: _Variant) -> None:
        self.variant, (self.height, self.width) = variant, machine.tile
        self.b: Builder = module.function(variant.name, VOID, *[PTR] * 3, *[I64] * 9)
        self.left, self.right, self.result, *numbers = self.b.parameters
        self.left_stride, left_step, right_step, self.panel_stride, self.result_stride = numbers[:5]
        self.rows, self.depth, self.vectors, self.accumulate = numbers[5:]
        self.left_step = self.b.coerce(1 if variant.contiguous else left_step, I64)
        self.right_step = self.b.coerce(variant.packed_stride or right_step, I64)
        self.stored = memory_type(variant.dtype)
        self.element = memory_type(variant.dtype.compute)
        self.vector = self.element.times(machine.lanes(variant.dtype.compute))

    def write(self) -> None:
        """The last rows go in one or two short tiles, if that wastes less than a full one."""
        b, short = self.b, self.height - _SHORTER
        over = b.binary("urem", self.rows, self.height)
        in_two = (over <= short - _SHORTER) & (self.rows > self.height)
        last_rows = b.select(
            over.equals(0) | (over > short), 0, b.select(in_two, over + self.height, over)
        )
        seam, panels = self.rows - last_rows, b.binary("udiv", self.vectors, self.width)
        for start, stop, height in ((0, seam, self.height), (seam, self.rows, short)):
            for top in b.loop(start, stop, height):
                for panel in b.loop(0, panels):
                    self._tile(top, height, panel, b.constant(I64, 0), self.width)
                for vector in b.loop(0, self.vectors - panels * self.width):
                    self._tile(top, height, panels, vector * self.vector.lanes, 1)
        b.finish()

    def _tile(
        self, top: Register, height: int, panel: Register, column: Register, width: int
    ) -> None:
        """One tile of the result, held in registers while the whole depth goes by."""
        b, lanes, ahead = self.b, self.vector.lanes, self.variant.prefetched_rows

        def row(number: Register) -> Register:
            return b.offset(self.left, self.stored, number * self.left_stride)

        # Rows past the end repeat the last one, and their results land in slack.
        rows = [row(b.intrinsic("smin", top + r, self.rows - 1)) for r in range(height)]
        turn = b.binary("urem", panel * ahead, self.height) + top + height
        coming = [row(turn + r) for r in range(ahead)]
        packed = b.offset(self.right, self.element, panel * self.panel_stride + column)
        sums = [[b.variable(self.vector, 0.0) for _ in range(width)] for _ in rows]

        def step(k: Register, extra: int) -> None:
            def moved(pointer: Register, element: Type, stride: Register) -> Register:
                return b.offset(b.offset(pointer, element, k * stride), element, stride * extra)

            line = moved(packed, self.element, self.right_step)
            columns = [
                b.load(self.vector, b.offset(line, self.element, c * lanes)) for c in range(width)
            ]
            for start, totals in zip(rows, sums, strict=True):
                stored = b.load(self.stored, moved(start, self.stored, self.left_step))
                factor = from_memory(stored.spread(lanes), self.variant.dtype)
                for total, vector in zip(totals, columns, strict=True):
                    total.set(b.multiply_add(factor, vector, total.get()))

        unrolled = self.depth & -_UNROLL
        for k in b.loop(0, unrolled, _UNROLL):
            for start in coming:
                b.prefetch(b.offset(start, self.stored, k))
            for extra in range(_UNROLL):
                step(k, extra)
        for k in b.loop(unrolled, self.depth):
            step(k, 0)
        self._store(sums, top, panel * (self.width * lanes) + column)

    def _store(self, sums: list[list[Variable]], top: Register, column: Operand) -> None:
        b, cells = self.b, []
        for r, totals in enumerate(sums):
            start = b.offset(
                b.offset(self.result, self.element, (top + r) * self.result_stride),
                self.element,
                column,
            )
            cells += [
                (total, b.offset(start, self.element, c * self.vector.lanes))
                for c, total in enumerate(totals)
            ]
        with b.when(self.accumulate.differs(0)):
            for total, cell in cells:
                total.set(total.get() + b.load(self.vector, cell))
        for total, cell in cells:
            b.store(total.get(), cell)
