"""Plans each Fourier transform as calls of the Stockham kernels."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from rushlight import ops
from rushlight.ir import Axis, DType, Graph, Node, Size, TensorType, Value, apply, make_node, sizes
from rushlight.ir.control import If, region
from rushlight.ir.fourier import Fourier
from rushlight.ir.primitives import Transpose
from rushlight.loops.builder import NestBuilder
from rushlight.loops.nests import FourierNest, axes_over
from rushlight.ops.complex import Pair
from rushlight.passes.expansions import fourier as plans
from rushlight.passes.rewrite import rewrite
from rushlight.targets.cpu.machine import Machine

_LONGEST = 2048
"""The most complex points for which a vector of rows stays in L2."""
_SMOOTH = (2 * 3 * 5 * 7) ** 16
"""A multiple of every length whose prime factors all have butterflies."""
_LONGEST_ROW = 1 << 16
"""The same for one row."""
_SHORT, _FEW_ROWS, _LANES = 256, 8, 16


@dataclass(frozen=True)
class Stockham(Fourier):
    """`(x, cosines, sines)`: a transform, given the roots of unity. A real one has an even length.

    If it `transposes`, the last axis of the batch follows the transformed one in the result.
    """

    transposes: bool = False
    lanes: int = 1

    def infer(self, *operands: TensorType) -> TensorType:
        made = super().infer(operands[0])
        if not self.transposes:
            return made
        *batch, rows, points, parts = made.shape
        return TensorType(made.dtype, (*batch, points, rows, parts))

    def preconditions(self, *operands: TensorType) -> Iterable[Size]:
        return [self.length - 1]


def _points(op: Fourier) -> Size:
    return op.length // 2 if op.is_real else op.length


def _width(op: Fourier, dtype: DType, machine: Machine) -> int:
    """The lanes of a kernel that takes one row at a time, or 1 if there can be none."""
    points, most = _points(op), machine.lanes(dtype)
    if not isinstance(points, int) or not 0 < points <= _LONGEST_ROW or _SMOOTH % points:
        return 1
    return next((n for n in (most, most // 2) if n > 2 and 2 * points % n**2 == 0), 1)


def _stockham(machine: Machine, op: Fourier, x: Value, transposes: bool = False) -> Value:
    turns, lanes = ops.iota([op.length]), 1 if transposes else _width(op, x.dtype, machine)
    if lanes > 1:
        k = ops.iota([_points(op)])
        twiddles = ops.mul(ops.mul(ops.div(k, lanes), ops.rem(k, lanes)), 1 + op.is_real)
        turns = ops.concat([turns, twiddles], 0)
    roots = plans.unit_roots(turns, op.length, x.dtype)
    kernel = Stockham(op.length, op.is_real, op.is_inverse, transposes, lanes)
    return apply(kernel, x, roots.real, roots.imag)


def _direct(machine: Machine, z: Pair) -> Pair:
    return Pair.of(_stockham(machine, Fourier(z.real.shape[-1], False, False), z.joined()))


def _down_columns(machine: Machine, z: Pair) -> Pair:
    columns = z.each(lambda x: ops.swap_axes(x, -1, -2))
    return Pair.of(
        _stockham(machine, Fourier(z.real.shape[-2], False, False), columns.joined(), True)
    )


def _is_split(rows: Size, points: Size) -> bool:
    """Whether a transform had better be two shorter ones, whose lanes hold parts of one row."""
    return sizes.hint(points) > (_LONGEST if sizes.hint(rows) >= _FEW_ROWS else _SHORT)


def _transform(machine: Machine, z: Pair) -> Pair:
    """For a static length, or a multiple of `_LANES` that is a power of two."""
    *batch, length = z.real.shape
    if isinstance(length, int) and not plans.is_smooth(length):
        return plans.bluestein(z, _padded(length), partial(_transform, machine))
    first = _LANES
    if isinstance(length, int):
        first = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    has_width = _width(Fourier(length, False, False), z.real.dtype, machine) > 1
    if first == 1 or has_width or not _is_split(sizes.product(batch), length):
        return _direct(machine, z)
    return plans.cooley_tukey(z, first, length // first, partial(_down_columns, machine))


def _padded(length: Size) -> Size:
    """A length for Bluestein's convolution that has small factors."""
    if not isinstance(length, int):
        return _LANES * plans.power_of_two(sizes.ceil_divide(2 * length, _LANES))
    return min(n << (2 * length // n).bit_length() for n in (1, 3, 5, 9))


def _has_small_factors(length: Size) -> Value:
    rest = ops.as_value(length, DType.i64)
    for factor in (n**power for n in (2, 3, 5, 7) for power in (16, 8, 4, 2, 1)):
        rest = ops.select(ops.eq(ops.rem(rest, factor), 0), ops.div(rest, factor), rest)
    return ops.le(rest, plans.LARGEST_RADIX)


def _is_columns(op: Fourier, x: Value) -> bool:
    """Whether complex points have been moved from an outer axis, to which they will go back."""
    return not op.is_real and isinstance(x.op, Transpose) and x.op.order[-3:-2] == (x.rank - 2,)


def _planned(machine: Machine, node: Node) -> Value | None:
    if type(op := node.op) is not Fourier:
        return None
    (x,), length = node.operands, op.length
    rows, points = sizes.product(op.batch(x.type)), _points(op)
    transform = partial(_transform, machine)
    is_whole = not op.is_real or length % 2 == 0
    if isinstance(length, int):
        if _is_columns(op, x) and plans.is_smooth(length) and not _is_split(rows, points):
            return ops.swap_axes(_stockham(machine, op, x, transposes=True), -2, -3)
        fits = _width(op, x.dtype, machine) > 1 or not _is_split(rows, points)
        if is_whole and plans.is_smooth(length) and fits:
            return _stockham(machine, op, x)
        return plans.as_complex(op, x, transform)

    def direct(x: Value) -> list[Value]:
        return [
            _stockham(machine, op, x)
            if is_whole
            else plans.as_complex(op, x, partial(_direct, machine))
        ]

    def chirped(x: Value) -> list[Value]:
        return [plans.as_complex(op, x, lambda z: plans.bluestein(z, _padded(length), transform))]

    choice = If(region(direct, [x]), region(chirped, [x]))
    return make_node(choice, _has_small_factors(length), x).results[0]


def with_stockham(graph: Graph, machine: Machine) -> Graph:
    has_any = any(type(node.op) is Fourier for node in graph.nodes)
    return rewrite(graph, partial(_planned, machine), regions=lambda x: x) if has_any else graph


def lower(nests: NestBuilder, node: Node) -> None:
    """A real signal is read, or written, as half as many complex points."""
    (x, *roots), (result,), op = node.operands, node.results, node.op
    assert isinstance(op, Stockham)
    axes, row = axes_over(op.batch(x.type), "i")
    points, turn = _points(op), Axis("r2", roots[0].shape[0])
    source = Axis("r0", points + (op.is_real and op.is_inverse))
    target = Axis("r1", points + (op.is_real and not op.is_inverse))
    buffer = nests.allocate(result)

    def place(k: Axis, part: int, is_real: bool) -> tuple[Size, ...]:
        return (*row, 2 * k + part) if is_real else (*row, k, part)

    reads = (nests.elements.read(x, place(source, k, x.rank == len(row) + 1)) for k in (0, 1))
    places = [place(target, k, result.rank == len(row) + 1) for k in (0, 1)]
    if op.transposes:
        places = [(*row[:-1], target, row[-1], k) for k in (0, 1)]
    cosine, sine = (nests.strided(y, (turn,), (turn,)) for y in roots)
    nest = FourierNest(
        axes=axes,
        read_axis=source,
        write_axis=target,
        points=points,
        is_real=op.is_real,
        is_inverse=op.is_inverse,
        real=next(reads),
        imag=next(reads),
        cosine=cosine,
        sine=sine,
        write=buffer.at(places[0]),
        write_imag=buffer.at(places[1]),
        lanes=op.lanes,
    )
    nests.add(nest)
