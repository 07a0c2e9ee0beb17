"""The attributes that place a sliding window, which convolutions and pools share."""

from collections.abc import Sequence
from typing import TypeAlias

from rushlight import ops
from rushlight.frontend.onnx.registry import one_of
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import Shape, Size, Value, sizes
from rushlight.ir.primitives import Windowed

Ints: TypeAlias = Sequence[int] | None
SAME = ("SAME_UPPER", "SAME_LOWER")


def space_of(x: Value) -> Shape:
    """The axes after the batch and the channels."""
    if x.rank < 3:
        raise InvalidError("its input has no spatial axis")
    return x.shape[2:]


def amounts(name: str, given: Ints, count: int, least: int) -> Shape:
    """An attribute with `count` numbers, each of which is `least` by default."""
    if given and (len(given) != count or min(given) < least):
        raise InvalidError(f"its {name} must be {count} numbers from {least} up, not {given}")
    return tuple(given or [least] * count)


def reach(width: Size, gap: Size) -> Size:
    """How many elements a dilated window spans."""
    return (width - 1) * gap + 1


def halves(totals: Sequence[Size], auto_pad: str) -> tuple[Shape, Shape]:
    """Each axis's padding, shared between its start and its end."""
    less = tuple(sizes.maximum(n, 0) // 2 for n in totals)
    more = tuple(sizes.maximum(n, 0) - half for n, half in zip(totals, less, strict=True))
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def explicit(rank: int, auto_pad: str, dilations: Ints, pads: Ints, strides: Ints) -> Windowed:
    """The placement with the padding that `pads` gives, which `auto_pad` may yet replace."""
    one_of("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", *SAME)
    ends = amounts("pads", pads, 2 * rank, 0)
    if auto_pad not in ("", "NOTSET") and any(ends):
        raise InvalidError("it has both pads and auto_pad")
    steps, gaps = amounts("strides", strides, rank, 1), amounts("dilations", dilations, rank, 1)
    return Windowed(steps, gaps, ends[:rank], ends[rank:])


def placed(
    space: Shape, window: Shape, auto_pad: str, dilations: Ints, pads: Ints, strides: Ints
) -> tuple[Windowed, Shape]:
    """Where a window goes, and how many places it takes along each axis."""
    op = explicit(len(space), auto_pad, dilations, pads, strides)
    if auto_pad not in SAME:
        return op, op.positions(space, window)
    columns = zip(space, window, op.strides, op.dilations, strict=True)
    totals = [reach(width, gap) - 1 - (size - 1) % step for size, width, step, gap in columns]
    counts = tuple(map(sizes.ceil_divide, space, op.strides))
    return Windowed(op.strides, op.dilations, *halves(totals, auto_pad)), counts


def with_space(x: Value, space: Shape) -> Value:
    """`x`, with its spatial sizes in their plainest form."""
    return ops.shape_cast(x, (*x.shape[:2], *space))
