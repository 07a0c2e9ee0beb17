"""The normalisation layers. They compute in float32 or wider, whatever `stash_type` says."""

from rushlight import ops
from rushlight.frontend.onnx.registry import axis_in, rule
from rushlight.frontend.onnx.tensors import dtype_of
from rushlight.ir import Value
from rushlight.ops import normalisation


@rule("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    rank = x.rank - axis_in(axis, x.rank)
    result, *statistics = normalisation.layer_norm(ops.widen(x), rank, scale, bias, epsilon)
    return [
        ops.convert(result, x.dtype),
        *(ops.convert(y, dtype_of(stash_type)) for y in statistics),
    ]
