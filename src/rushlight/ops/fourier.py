"""The discrete Fourier transform along any axis."""

from rushlight import ops
from rushlight.ir import Value, apply
from rushlight.ir.fourier import Fourier


def transform(op: Fourier, x: Value, axis: int) -> Value:
    given = op.sides[0]
    last = x.rank - len(given)
    x = ops.move_axes(x, [axis], last)
    x = ops.shape_cast(x, (*x.shape[:last], *given))
    return ops.move_axes(apply(op, x), [last], axis)
