"""What `torch.compile` alone needs of PyTorch's private side."""

import contextlib
import functools
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat.autograd_shortcut import Passes
from rushlight.frontend.torch.compat.partition import by_minimum_cut
from rushlight.ir.shapes import may_overlap_itself

with compat.needed_by("torch.compile"):
    import torch._functorch.config
    from torch._guards import TracingContext
    from torch.autograd import forward_ad


def is_weight(placeholder: torch.fx.Node) -> bool:
    """Whether Dynamo takes this input from among a module's parameters or buffers."""
    source: Any = getattr(placeholder, "_dynamo_source", None)
    name = "" if source is None else source.name() if callable(source.name) else source.name
    return re.search(r"\._(parameters|buffers)\[[^\[]*$", name) is not None


def starts_or_extends_autograd(result: torch.Tensor, node: torch.fx.Node, grad_mode: bool) -> bool:
    """Whether a node's fake result has a place in an autograd graph that its operands lack.

    A view of a parameter, taken without gradients, still says that it requires them.
    """
    if not result.requires_grad:
        return False
    if any(result is compat.example_value(operand) for operand in node.all_input_nodes):
        return grad_mode
    return not result._is_view() or grad_mode


def has_tangents(args: Sequence[Any]) -> bool:
    """Whether any argument is a dual tensor of forward-mode differentiation."""
    return forward_ad._current_level >= 0 and any(
        isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in args
    )


def through_aot_autograd(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    compiler: Callable[[torch.fx.GraphModule, bool], Callable[[list[Any]], Any]],
    decompositions: dict[Any, Callable[..., Any]] | None = None,
) -> tuple[Callable[..., Any], set[int]]:
    """Let AOTAutograd make ATen graphs of the forward and backward passes, for `compiler`.

    That is told whether a graph is the backward one. What it gives takes a list of arguments, which
    it may empty, so that each saved tensor can be freed as soon as it has been used.

    Gives the function that runs them, and the positions of the inputs that it may write to.
    """
    from torch._dynamo.backends.common import aot_autograd  # This takes half a second.

    written, passes = set[int](), Passes()

    def boxed(compiled: Callable[..., Any]) -> Callable[..., Any]:
        call = functools.partial(compiled)
        call._boxed_call = True  # type: ignore[attr-defined]
        return call

    def forward(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        if _writes_through_unfold(graph, module):
            raise NotImplementedError("a write through unfold, for which it zeroes other elements")
        _without_tokens(graph)
        metadata: Any = TracingContext.get().fw_metadata
        writes = [info.mutates_data for info in metadata.input_info]
        if len(writes) != len(inputs):  # AOTAutograd has merged inputs that share memory.
            writes = [any(writes)] * len(inputs)
        written.update(k for k, write in enumerate(writes) if write)
        metadata.bw_donated_idxs = []  # No saved tensor is overwritten, so `retain_graph` is safe.
        passes.metadata, passes.forward = metadata, compiler(graph, False)
        return boxed(passes.forward)

    def backward(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        _without_tokens(graph)
        gradients: Any = graph.graph.output_node().args[0]
        passes.has_gradient = [x is not None for x in gradients]
        passes.backward = compiler(graph, True)
        return boxed(passes.backward)

    compile_all = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=by_minimum_cut,
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )
    # AOTAutograd copies each incoming gradient to its output's strides, which must not overlap.
    outputs = map(compat.example_value, module.graph.output_node().all_input_nodes)
    settings = {"guess_tangent_strides_as_outputs": False} if any(map(_overlaps, outputs)) else {}
    with compat.without_wrong_decompositions(), torch._functorch.config.patch(settings):
        return passes.shortened(compile_all(module, inputs), inputs), written


def _without_tokens(module: torch.fx.GraphModule) -> None:
    """The tokens that order effects are traced as tensors, but passed as None."""
    for node in module.graph.find_nodes(op="placeholder"):
        if type(node.meta.get("desc")).__name__.endswith("TokenAOTInput"):
            node.meta["val"] = None


def _writes_through_unfold(forward: torch.fx.GraphModule, original: torch.fx.GraphModule) -> bool:
    """Functionalisation spells such a write as `unfold_backward`, which forgets the old base."""

    def count(module: torch.fx.GraphModule, name: str) -> int:
        return sum(name in str(node.target) for node in compat.all_nodes(module))

    sums = count(original, "unfold_backward") + 2 * count(original, "istft")
    return count(original, "unfold") > 0 and count(forward, "unfold_backward") > sums


def _overlaps(x: Any) -> bool:
    """Whether `x` is a tensor of static sizes whose elements may share memory."""
    if not (isinstance(x, torch.Tensor) and compat.is_strided(x)) or x._has_symbolic_sizes_strides:
        return False
    return may_overlap_itself(x.shape, x.stride())


@contextlib.contextmanager
def graph_breaks() -> Iterator[list[tuple[str, Sequence[traceback.FrameSummary]]]]:
    """Yields a list that afterwards holds each graph break's reason and the user's stack there."""
    from torch._dynamo.utils import graph_break_reasons as reasons

    found: list[tuple[str, Sequence[traceback.FrameSummary]]] = []
    count = len(reasons)
    yield found
    found += [(x.reason, x.user_stack) for x in reasons[count:]]


def compiled_apart(function: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` at fixed sizes, which uses up none of the user's own recompilations."""
    from torch._dynamo.eval_frame import OptimizedModule, innermost_fn

    function = function._orig_mod if isinstance(function, OptimizedModule) else function
    known = inspect.signature(torch.compile).parameters
    settings: Any = {"isolate_recompiles": True} if "isolate_recompiles" in known else {}
    settings |= {"backend": backend, "dynamic": False}
    compiled: Callable[..., Any] = torch.compile(innermost_fn(function), **settings)
    return compiled
