"""`Pad`."""

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, axis_in, one_of, rule
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import Size, Value, sizes
from rushlight.ops.windows import Fold, pad_from_edges, pad_or_crop, reflected, replicated


def _bounced(position: Value, last: Size) -> Value:
    """Padding that is longer than its axis reflects again and again."""
    return reflected(ops.rem(position, sizes.maximum(2 * last, 1)), last)


def _wrapped(position: Value, last: Size) -> Value:
    rest = ops.rem(position, last + 1)
    return ops.select(ops.lt(rest, 0), ops.add(rest, last + 1), rest)


_FOLDS: dict[str, Fold] = {"reflect": _bounced, "edge": replicated, "wrap": _wrapped}


@rule("Pad")
def pad(
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    node: Context,
) -> Value:
    """Negative pads crop. The other modes than `constant` copy from what that leaves."""
    one_of("mode", mode, "constant", *_FOLDS)
    chosen = [axis_in(k, x.rank) for k in node.ints(axes)] if axes else range(x.rank)
    if len(given := node.sizes(pads)) != 2 * len({*chosen}) or len({*chosen}) < len(chosen):
        raise InvalidError(f"it has {len(given)} pads for the axes {[*chosen]}")
    before, after = (
        [side[chosen.index(k)] if k in chosen else 0 for k in range(x.rank)]
        for side in (given[: len(chosen)], given[len(chosen) :])
    )
    shape = [*map(sizes.total, zip(before, x.shape, after, strict=True))]
    if any(isinstance(n, int) and n < 0 for n in shape):
        raise InvalidError("its pads remove more elements than there are")
    if mode == "constant":
        fill = ops.reshape(value, ()) if value and value.type.count != 0 else 0
        return ops.shape_cast(pad_or_crop(x, before, after, fill), shape)
    x = pad_or_crop(x, [sizes.minimum(n, 0) for n in before], [sizes.minimum(n, 0) for n in after])
    for k in chosen:
        first, last = sizes.maximum(before[k], 0), sizes.maximum(after[k], 0)
        if (first, last) != (0, 0):
            if not sizes.known_le(1, x.shape[k]):
                has_source = ops.or_(ops.gt(x.shape[k], 0), ops.eq(first + last, 0))
                node.check(has_source, RuntimeError, f"an empty axis cannot be padded by {mode!r}")
            x = pad_from_edges(x, k, first, last, _FOLDS[mode])
    return ops.shape_cast(x, shape)
