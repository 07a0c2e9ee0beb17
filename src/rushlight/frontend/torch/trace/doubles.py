"""Finds a program's own f64, as opposed to that of Python's floats and of the rules."""

from collections.abc import Iterator

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.trace.calls import Tensor, Trace, leaves
from rushlight.ir import DType
from rushlight.ir.unsupported import Unsupported

_ON_NUMBERS = (compat.aten.scalar_tensor.default, compat.aten._local_scalar_dense.default)


def float64_ops(trace: Trace) -> Iterator[Unsupported]:
    """The calls that give or take a tensor of f64 that does not merely stand for a number."""
    given = {*trace.inputs}
    used = {x for call in trace.calls for x in leaves(call.args) if isinstance(x, Tensor)}
    used.update(trace.outputs)
    for call in trace.calls:
        if call.op is compat.aten.empty.memory_format and call.results[0] not in used:
            continue  # As in PyTorch's batch norm of an empty batch.
        for region in call.regions:
            yield from float64_ops(region)
        read = (x for x in leaves(call.args) if isinstance(x, Tensor))
        tensors = [*filter(None, call.results), *(x for x in read if x.meta.shape or x in given)]
        if call.op not in _ON_NUMBERS and any(x.meta.type.dtype is DType.f64 for x in tensors):
            yield Unsupported(call.source.op if call.source else str(call.op), call.source)
