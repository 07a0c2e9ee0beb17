"""The sorting kernel: each task puts one row's i64 keys in order, and writes their positions."""

from __future__ import annotations

from rushlight.ir import sizes
from rushlight.ir.sizes import Size
from rushlight.ir.types import DType
from rushlight.loops.nests import Sorting, count, extents
from rushlight.targets.cpu.evaluator import Evaluator, Point
from rushlight.targets.cpu.llvm import I1, I64, PTR, Register
from rushlight.targets.cpu.sweep import Span, vectors
from rushlight.targets.cpu.tasks import Tasks

_MOST_INSERTED = 64
"""Up to this many winners are kept in order as the row goes by; most keys then cost one test."""
_WORK_PER_KEY = 64


def sorting_kernel(evaluate: Evaluator, nest: Sorting, tasks: Tasks) -> None:
    indices, b, (along,) = evaluate.indices, evaluate.builder, nest.inner
    # A list is its keys and then their positions, with a spare place after each.
    room = along.extent + 1
    lists = [evaluate.scratch(DType.i64, 2 * room) for _ in range(2)]
    first, second = (evaluate.regions[buffer].base for buffer in lists)
    for row in tasks.over(extents(nest.axes), count(nest.axes) * room * _WORK_PER_KEY):
        point = Point(dict(zip(nest.axes, row, strict=True)))
        for at in vectors(indices, point, Span.whole(along), evaluate.machine.lanes()):
            evaluate.store(lists[0].at([along]), evaluate(nest.value, at), at)
            evaluate.store(lists[0].at([room + along]), indices.value(at.at(along)), at)
        few = sizes.known_le(nest.kept, _MOST_INSERTED)
        result = (_insert if few else _merge)(evaluate, first, second, along.extent, nest.kept)
        for k in indices.loop(nest.kept):
            position = b.load(I64, b.offset(result, I64, indices.value(room + k)))
            evaluate.store(nest.write, position, point.moved({along: k}))


def _insert(
    evaluate: Evaluator, keys: Register, best: Register, size: Size, kept: Size
) -> Register:
    b, length, wanted = evaluate.builder, *map(evaluate.indices.value, (size, kept))

    def cell(k: Register, half: int = 0) -> Register:
        return b.offset(best, I64, k + (length + 1) * half)

    for _ in evaluate.indices.when_positive(kept):
        for i in b.loop(0, length):
            key = b.load(I64, b.offset(keys, I64, i))
            last = b.intrinsic("smin", i, wanted - 1)
            with b.when((i < wanted) | (key < b.load(I64, cell(last)))):
                place = b.variable(I64, last)
                for step in b.loop(0, last):
                    k = last - step
                    moves = key < b.load(I64, cell(k - 1))
                    for half in (0, 1):
                        old, earlier = (b.load(I64, cell(at, half)) for at in (k, k - 1))
                        b.store(b.select(moves, earlier, old), cell(k, half))
                    place.set(b.select(moves, k - 1, place.get()))
                b.store(key, cell(place.get()))
                b.store(i, cell(place.get(), 1))
    return best


def _merge(
    evaluate: Evaluator, first: Register, second: Register, size: Size, kept: Size
) -> Register:
    """Bottom up, and without branches. Of each run, only what may be among the kept is merged."""
    b, length, wanted = evaluate.builder, *map(evaluate.indices.value, (size, kept))
    source, target = b.variable(PTR, first), b.variable(PTR, second)
    last = b.intrinsic("smax", length - 1, 0)
    zeros = b.pure(I64, b.invocation("llvm.ctlz.i64", I64, last, b.constant(I1, 0)), last)
    for level in b.loop(0, 64 - zeros):
        old, new, width = source.get(), target.get(), b.constant(I64, 1) << level
        for pair in b.loop(0, (last >> (level + 1)) + 1):
            start = pair * width * 2
            middle = b.intrinsic("smin", start + width, length)
            left_end = b.intrinsic("smin", middle, start + wanted)
            right_end = b.intrinsic("smin", middle + b.intrinsic("smin", width, wanted), length)
            left, right = b.variable(I64, start), b.variable(I64, middle)
            total = b.intrinsic("smin", left_end - start + right_end - middle, wanted)
            for k in b.loop(start, start + total):
                i, j = left.get(), right.get()
                ours, theirs = (b.load(I64, b.offset(old, I64, at)) for at in (i, j))
                from_right = (i >= left_end) | ((j < right_end) & (theirs < ours))
                position = b.load(I64, b.offset(old, I64, b.select(from_right, j, i) + length + 1))
                b.store(b.select(from_right, theirs, ours), b.offset(new, I64, k))
                b.store(position, b.offset(new, I64, k + length + 1))
                right.set(j + from_right.cast("zext", I64))
                left.set(i + (~from_right).cast("zext", I64))
        source.set(new)
        target.set(old)
    return source.get()
