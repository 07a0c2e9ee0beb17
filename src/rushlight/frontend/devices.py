"""Which device a captured graph runs on, and what keeps one from running on a GPU alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from rushlight.frontend import compat
from rushlight.frontend.options import Options
from rushlight.frontend.signature import Signature
from rushlight.frontend.trace import Unsupported, leaves
from rushlight.ir.effects import Extern
from rushlight.ir.graph import Graph
from rushlight.passes.split import is_barrier


def _tensors(nodes: Sequence[fx.Node]) -> list[torch.Tensor]:
    values = leaves([*map(compat.example_value, nodes)])
    return [x for x in values if isinstance(x, torch.Tensor)]


def device_of(module: fx.GraphModule, options: Options) -> torch.device:
    """The first GPU that it uses, if the target has one. Tensors elsewhere are then obstacles."""
    gpus = (x.device for x in _tensors(list(module.graph.nodes)) if x.device.type == "cuda")
    return next(gpus, compat.CPU) if options.target_for("cuda") == "triton" else compat.CPU


def needing_the_host(
    module: fx.GraphModule, graph: Graph, signature: Signature
) -> list[Unsupported]:
    found = [
        Unsupported(f"{what}, on a GPU", node.source, whole_graph=True)
        for node in graph.walk()
        if isinstance(node.op, Extern) or is_barrier(node)
        for what in [getattr(node.op, "name", "control flow or a size that depends on data")]
    ]
    inputs = _tensors(module.graph.find_nodes(op="placeholder"))
    written = [x for k, x in enumerate(inputs) if k in signature.mutated]
    if any(x.is_cpu for x in written + _tensors(module.graph.output_node().all_input_nodes)):
        found.append(Unsupported("a result on the CPU, in a graph on a GPU", None, True))
    return found


def with_numbers_moved(
    device: torch.device, run: Callable[..., Any], args: Sequence[Any], tensors: list[torch.Tensor]
) -> Any:
    """Ops on a GPU take tensors of rank 0 from the CPU, where a kernel cannot read them."""
    return run(args, [x.to(device) if x.is_cpu else x for x in tensors])
