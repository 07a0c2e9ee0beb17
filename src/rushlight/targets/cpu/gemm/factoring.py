"""Takes a narrow weight's expression apart, so that a GEMV does little for each element."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rushlight.ir import Axis, DType, Size, sizes
from rushlight.loops.elements import as_size
from rushlight.loops.expressions import Apply, Expression, Literal, unconverted, walk

WORD = 8
"""The most levels in one element."""
_LONGEST_RUN, _SHORTEST_GROUP = 256, 16


@dataclass(frozen=True)
class Factored:
    """A weight as `level * scale + offset`, where the last two are the same throughout a `run`."""

    level: Expression
    scale: Expression | None
    offset: Expression | None
    run: int

    @staticmethod
    def of(weight: Expression, depth: Axis) -> Factored:
        found = (op for x in walk([weight]) for size in x.sizes for op in sizes.operations(size))
        groups = [op.right for op in found if op.left is depth and isinstance(op.right, int)]
        even = math.gcd(depth.extent, _LONGEST_RUN) if isinstance(depth.extent, int) else 0
        runs = (n for n in groups if n >= _SHORTEST_GROUP and n % WORD == 0)
        run = min(runs, default=even if even >= 2 * _SHORTEST_GROUP else _LONGEST_RUN)
        step = Axis("step", run)
        within = {depth: Axis("run", sizes.ceil_divide(depth.extent, run)) * run + step}

        def is_fixed(x: Expression) -> bool:
            moved = (sizes.substitute(size, within) for node in walk([x]) for size in node.sizes)
            return not any(step in sizes.symbols(size) for size in moved)

        def split(x: Expression, function: str) -> tuple[Expression, Expression | None]:
            if isinstance(x, Apply) and x.function == function:
                for varying, fixed in (x.arguments, x.arguments[::-1]):
                    if is_fixed(fixed):
                        return varying, fixed
            return x, None

        scaled, offset = split(weight, "add") if weight.dtype.is_float else (weight, None)
        level, scale = split(scaled, "mul")
        inner, more = split(level, "mul")
        if scale and more:
            level, scale = inner, Apply(scale.dtype, "mul", (more, scale))
        match level:  # Each group's own zero point is an offset, which leaves a bare nibble.
            case Apply(dtype, "sub", (bare, zero)) if scale and not offset:
                if Nibble.of(bare) and is_fixed(zero):
                    level = bare
                    offset = Apply(dtype, "neg", (Apply(dtype, "mul", (zero, scale)),))
        return Factored(level, scale, offset, run)


@dataclass(frozen=True)
class Nibble:
    """A level that is `((word >> shift) & 15) - zero`, in f32.

    It needs no shift and no subtraction of its own. The masked word is converted where it lies,
    another factor is scaled down to match, and the zero point is taken from a run's sum.
    """

    word: Expression
    shift: Size
    zero: int

    @staticmethod
    def of(level: Expression) -> Nibble | None:
        match level:
            case Apply(DType.f32, "convert", (Apply(DType.i32, "sub", (bits, Literal(_, zero))),)):
                match bits:
                    case Apply(_, "and", (Apply(_, "shift_right", (word, by)), Literal(_, 15))):
                        shift = as_size(unconverted(by))
                        if shift is not None and sizes.in_range(shift, 29) and 0 <= zero <= 15:
                            return Nibble(word, shift, int(zero))
        return None

    @property
    def excess(self) -> Size:
        """The power of two by which a masked word is too large. The highest nibble, which holds
        the sign bit, is shifted after all."""
        return self.shift % 28
