"""`grid_sample` over two or three axes, and its gradients."""

from typing import Any

from rushlight import ops
from rushlight.frontend.torch.rules.registry import aten, rule
from rushlight.ir import Value
from rushlight.ops import add, mul
from rushlight.ops.sampling import address, grid_sample, if_inside, neighbours, weighted

rule(aten.grid_sampler_2d, aten.grid_sampler_3d)(grid_sample)


@rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(grad: Value, x: Value, grid: Value, *settings: Any) -> list[Value]:
    grad = ops.move_axes(ops.widen(grad), [1], grad.rank - 1)
    # With the channels last, each point's share is added as one row.
    of_x = ops.full((x.shape[0], *x.shape[2:], x.shape[1]), 0, grad.dtype)
    of_grid = [ops.as_value(0, grad.dtype)] * (x.rank - 2)
    for taps in neighbours(x, grid, *settings[:3]):
        share = if_inside(weighted(grad, (tap.weight for tap in taps)), taps)
        of_x = ops.scatter(of_x, range(x.rank - 1), address(taps)[1], share, "add")
        seen = ops.widen(ops.gather(x, *address(taps)))
        pull = ops.reduce(if_inside(mul(grad, seen), taps), "add", [-1], keep=True)
        for k in range(len(taps)):
            factors = (tap.slope if axis == k else tap.weight for axis, tap in enumerate(taps))
            of_grid[k] = add(of_grid[k], weighted(pull, factors))
    results = ops.move_axes(of_x, [-1], 1), ops.concat(of_grid[::-1], -1)
    return [ops.convert(result, x.dtype) for result in results]
