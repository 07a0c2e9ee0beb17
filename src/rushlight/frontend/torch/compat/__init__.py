"""Every use of PyTorch's private modules and attributes, so that an upgrade breaks one place.

This module holds what every front end shares. What only one needs is in a module beside it, whose
loss turns off that one alone. tests/frontend/torch/test_compat.py states what each thing assumes.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._decomp
import torch._refs  # Importing it registers the decompositions that it holds.
import torch.ao.quantization.fx._decomposed  # Defines the ops of quantised models.
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.autograd import forward_ad, profiler
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.singleton_int import SingletonInt

from rushlight.errors import UnsupportedError

__all__ = [
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "is_traceable_wrapper_subclass",
    "pytree",
]

CPU = torch.device("cpu")
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST: Callable[..., Any] = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST: Callable[..., Any] = torch.amp.autocast_mode._exit_autocast
WITH_GRAD_MODE, WITH_AUTOCAST = wrap_with_set_grad_enabled, wrap_with_autocast
COND: Any = torch.ops.higher_order.cond
WHILE_LOOP: Any = torch.ops.higher_order.while_loop
NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
DATA_DEPENDENT = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
"""What tracing raises when it would have to know a tensor's data."""
IGNORED_CALLS = (torch._C._log_api_usage_once,)
_NEAREST = ["upsample_nearest", "_upsample_nearest_exact"]
_INTERPOLATING = ["linear1d", "bilinear2d", "trilinear3d", "bicubic2d"]

empty_strided: Callable[..., torch.Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cpu"]
"""Allocates a CPU tensor of `(shape, strides, dtype)`, with no trip through the dispatcher."""


@contextlib.contextmanager
def needed_by(front_end: str) -> Iterator[None]:
    """Wraps a front end's set-up, and reports a change in PyTorch as an `UnsupportedError`."""
    try:
        yield
    except (ImportError, AttributeError, RuntimeError) as error:
        raise UnsupportedError(
            f"{front_end} is turned off, since PyTorch {torch.__version__} has changed something"
            f" that it needs: {error}. `rushlight doctor` shows what still works."
        ) from error


class Absent:
    """Stands for an op that this version of PyTorch lacks, and for its overloads."""

    def __getattr__(self, overload: str) -> Absent:
        return self


class Ops:
    """A namespace of `torch.ops`, in which a rule may name an op that is not there."""

    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = op = getattr(self._namespace, name, Absent())
        return op


aten = Ops(torch.ops.aten)


def schema(op: OpOverload) -> Any:
    return op._schema


def as_operator(op: Any) -> Any:
    """The op behind what `torch.library.custom_op` returns; anything else as it is."""
    return op._opoverload if isinstance(op, CustomOpDef) else op


def is_composite(op: OpOverload) -> bool:
    """Whether eager PyTorch itself defines the op by calling others."""
    name, key = op.name(), torch._C.DispatchKey.CompositeImplicitAutograd
    has_kernel_for = torch._C._dispatch_has_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(name) and has_kernel_for(name, key)


def is_random(node: torch.fx.Node) -> bool:
    """Whether a node draws random numbers. PyTorch tags attention so even if it has no dropout."""
    op: Any = node.target
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    given = dict(zip((x.name for x in schema(op).arguments), node.args, strict=False))
    return "attention" not in op.name() or bool({**given, **node.kwargs}.get("dropout_p"))


def dense_kernel(op: HigherOrderOperator) -> Callable[..., Any]:
    """What a higher-order op does with plain tensors."""
    return op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]


def over_scores(
    function: Callable[..., Any], scores: int, buffers: int, is_joint: bool = False
) -> Callable[..., Any]:
    """Maps one of `flex_attention`'s functions over every batch, head, query and key. It takes so
    many `scores`, then those four positions, a gradient if it `is_joint`, and so many `buffers`."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    results: Any = [0, *[None] * (4 + buffers)] if is_joint else 0
    mapped = _vmap_for_bhqkv(function, (0,) * scores, (0,) * is_joint + (None,) * buffers, results)

    def call(*args: Any) -> Any:
        with TransformGetItemToIndex():
            return mapped(*args)

    return call


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return torch._decomp.decomposition_table.get(op)


def fake_mode(shape_env: Any) -> FakeTensorMode:
    """A fake tensor mode that may read a tensor passed as a size, whatever Dynamo's settings."""
    mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    mode.allow_scalar_outputs = True
    mode.cache_enabled = False  # Recipes are remembered, and its entries are slow to make.
    return mode


@contextlib.contextmanager
def tracing(mode: FakeTensorMode, device: torch.device, whole: bool = True) -> Iterator[None]:
    """Run ops on fake tensors, in such a way that a dispatch mode sees composite ops whole.

    Composite ops arrive decomposed unless `whole`, and under autocast, which a mode runs below.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(mode)
        stack.enter_context(enable_python_dispatcher())
        stack.enter_context(without_wrong_decompositions())
        stack.enter_context(without_vendor_ops(device))
        if whole and not torch.is_autocast_enabled(device.type):
            stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        yield


def all_nodes(module: torch.nn.Module) -> list[torch.fx.Node]:
    """The nodes of a graph, and of those that its higher-order ops call."""
    graphs = (x.graph for x in module.modules() if isinstance(x, torch.fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


@contextlib.contextmanager
def without_vendor_ops(device: torch.device) -> Iterator[None]:
    """Keep PyTorch from tracing attention and batch norm on a GPU as cuDNN's ops and their like."""
    with contextlib.ExitStack() as stack:
        if device != CPU:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
            torch._C._set_cudnn_enabled(False)
        yield


@contextlib.contextmanager
def traced_as(
    op: OpOverload, function: Callable[..., Any], for_autograd: bool = False
) -> Iterator[None]:
    """While tracing, `function` gets each argument of a composite op by position, after autocast.
    Where it gives NotImplemented, PyTorch's own definition serves. Some ops have a second
    definition `for_autograd`."""
    keys = torch._C.DispatchKey

    def kernel(*args: Any, **kwargs: Any) -> Any:
        rest = (kwargs.get(x.name, x.default_value) for x in schema(op).arguments[len(args) :])
        result = function(*args, *rest)
        return theirs(*args, **kwargs) if result is NotImplemented else result

    saved, composite = op.py_kernels, keys.CompositeImplicitAutograd
    theirs = saved.get(composite, functools.partial(op._op_dk, composite))
    try:
        op.py_kernels = saved | dict.fromkeys([composite, *[keys.Autograd] * for_autograd], kernel)
        op._dispatch_cache.clear()
        yield
    finally:
        op.py_kernels = saved
        op._dispatch_cache.clear()


def _upsample_by_size(plain: OpOverload, x: torch.Tensor, size: Any, *rest: Any) -> Any:
    *settings, factors = rest
    size = torch._decomp.decompositions.upsample_compute_output_size(x.size(), size, factors)
    return plain(x, size, *settings, *(factors or [None] * len(size)))


def _lstm_layer(theirs: Callable[..., Any], x: Any, start: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch 2.11's decomposition leaves the last states an axis too many."""
    shown, last = theirs(x, start, *args, **kwargs)
    return shown, tuple(y.squeeze(0) if y.dim() > start[0].dim() else y for y in last)


@contextlib.contextmanager
def without_wrong_decompositions() -> Iterator[None]:
    """Turn off PyTorch's decompositions that differ from eager's kernels. For some scale factors,
    those of `interpolate` pick other elements. Those of the margin losses count labels that eager
    ignores, and that of `softshrink` rounds its bound to a half type."""
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    names = [f"{kind}{rank}d" for kind in _NEAREST for rank in (1, 2, 3)]
    names += [f"upsample_{kind}" for kind in _INTERPOLATING]
    packets = [getattr(torch.ops.aten, name) for name in names]
    gradients = [getattr(torch.ops.aten, f"{name}_backward").default for name in names]
    changed = [*(op for packet in packets for op in (packet.default, packet.vec)), *gradients]
    aten = torch.ops.aten
    margin_gradients = aten.multi_margin_loss_backward, aten.multilabel_margin_loss_backward
    shrink_gradients = aten.hardshrink_backward, aten.softshrink_backward
    like_input = [op.default for op in (*margin_gradients, *shrink_gradients)]
    forwards = aten.softshrink, aten.multi_margin_loss, aten.multilabel_margin_loss_forward
    changed += [op.default for op in forwards] + like_input
    saved, functions = {op: op.py_kernels for op in changed}, vars(torch._decomp.decompositions)
    lstm_layer = functions["one_layer_lstm"]
    try:
        functions["one_layer_lstm"] = functools.partial(_lstm_layer, lstm_layer)
        for op, kernels in saved.items():
            op.py_kernels = {key: kernel for key, kernel in kernels.items() if key not in keys}
            op._dispatch_cache.clear()
        for packet in packets:
            by_size = functools.partial(_upsample_by_size, packet.default)
            packet.vec.py_kernels.update(dict.fromkeys(keys, by_size))
        for op in gradients:  # Their own meta kernels take no symbolic sizes.
            op.py_kernels[torch._C.DispatchKey.Meta] = lambda g, _, shape, *__: g.new_empty(shape)
        for op in like_input:
            op.py_kernels[torch._C.DispatchKey.Meta] = lambda _, x, *__: x.new_empty(x.shape)
        yield
    finally:
        functions["one_layer_lstm"] = lstm_layer
        for op, kernels in saved.items():
            op.py_kernels = kernels
            op._dispatch_cache.clear()


def real_tensors() -> contextlib.AbstractContextManager[Any]:
    return unset_fake_temporarily()


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def known_value(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor with its data: itself, or the constant that a fake one stands for."""
    return tensor.constant if isinstance(tensor, FakeTensor) else tensor


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether a tensor, real or fake, is described by its dtype, sizes, strides and math bits."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and torch._C._has_storage(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def set_math_bits(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> torch.Tensor:
    """Set a tensor's conjugate and negative bits, in place."""
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)
    return tensor


def example_value(node: torch.fx.Node) -> Any:
    """The fake value that Dynamo or AOTAutograd left on a node."""
    return node.meta.get("example_value", node.meta.get("val"))


@contextlib.contextmanager
def fresh_symbols(shape_env: Any) -> Iterator[set[Any]]:
    """Yields a set that afterwards holds the unbacked sympy symbols that were made meanwhile."""
    made: set[Any] = set()
    pending = shape_env.pending_fresh_unbacked_symbols if shape_env else []
    count = len(pending)
    try:
        yield made
    finally:
        made.update(pending[count:])
        del pending[count:]


def has_unbacked_sizes(example: Any) -> bool:
    kinds = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool
    return any(
        free_unbacked_symbols(x) for x in pytree.tree_leaves(example) if isinstance(x, kinds)
    )


def shape_env_of(examples: Sequence[Any]) -> Any:
    for value in examples:
        if isinstance(value, FakeTensor):
            return value.fake_mode.shape_env
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return value.node.shape_env
    context = torch._guards.TracingContext.try_get()
    return context.fake_mode.shape_env if context and context.fake_mode else None


def spellings(number: Any) -> tuple[Any, Any]:
    """A symbolic number's expression, after and before PyTorch learnt which symbols are equal."""
    return number.node.expr, number.node._expr


class _Python(PythonReferenceAnalysis):
    int_truediv = staticmethod(operator.truediv)  # PyTorch's gives one of sympy's numbers.


def evaluate(expression: Any, values: dict[Any, Any]) -> Any:
    """An expression's value, with Python's arithmetic."""
    return sympy_interp(_Python, values, expression)


def is_never_negative(shape_env: Any, expression: Any) -> bool:
    return bool(shape_env.bound_sympy(expression).lower >= 0)


def expression(number: Any) -> Any:
    """A symbolic number's sympy expression."""
    return number.node.expr


def symbolic_int(shape_env: Any, expression: Any) -> torch.SymInt:
    known = shape_env.backed_var_to_val
    backed = expression.free_symbols <= known.keys()
    hint = int(expression.xreplace(known)) if backed else None
    number: torch.SymInt = shape_env.create_symintnode(expression, hint=hint)
    return number


def hint(number: Any) -> Any:
    """A symbolic number's value in the example inputs, or None."""
    return number.node.hint


def size_hint(size: Any) -> int:
    return size if isinstance(size, int) else hint(size) or 0


def symbol_facts(shape_env: Any, symbol: Any) -> tuple[Any, Any, Any]:
    """A sympy symbol's least and greatest value, and its value in the example inputs or None."""
    span = shape_env.var_to_range[symbol]
    return span.lower, span.upper, shape_env.backed_var_to_val.get(symbol)


def is_ragged(shape_env: Any, symbol: Any) -> bool:
    """Whether a sympy symbol stands for the varying lengths of a jagged tensor's rows."""
    return isinstance(shape_env.backed_var_to_val.get(symbol), SingletonInt)


def in_shape_env(number: Any, shape_env: Any) -> Any:
    """A symbolic number rebound to `shape_env`, which is its own `ShapeEnv` or a copy of that."""
    if number.node.shape_env is shape_env:
        return number
    node = number.node
    return type(number)(SymNode(node._expr, shape_env, node.pytype, node.hint))


def item_of_scalar_input(tensor: Any) -> Any:
    """The number that Dynamo reads from this fake input before the graph runs, if there is one."""
    item = getattr(tensor, "item_memo", None)
    is_symbolic = isinstance(item, torch.SymFloat | torch.SymInt)
    return item if is_symbolic and hint(item) is not None else None


COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd")


@functools.cache
def counts_each_id_of_a_bag() -> bool:
    """Whether eager's `scale_grad_by_freq` divides by an id's own frequency, as from 2.14 on."""
    with real_tensors(), _disable_current_modes():
        ids, bags = torch.tensor([[0, 0, 1], [0, 0, 0]], device=CPU)
        grad, sizes = torch.ones(1, 1, device=CPU), torch.tensor([3], device=CPU)
        backward = aten._embedding_bag_dense_backward
        return bool(backward(grad, ids, bags, sizes, sizes, 2, True, 0, None)[1] == 1)


def process_group(name: Any) -> Any:
    """The group that a functional collective names or holds, if it exists."""
    from torch._C._distributed_c10d import _resolve_process_group  # Some builds lack it.

    try:
        return _resolve_process_group(name) if isinstance(name, str) else name  # type: ignore[arg-type]
    except RuntimeError:
        return None


def waited_for(result: torch.Tensor) -> Any:
    return torch.ops._c10d_functional.wait_tensor(result)


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(first.untyped_storage()._cdata == second.untyped_storage()._cdata)


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def is_observed() -> bool:
    """Whether the profiler is on, or tensors may carry forward-mode tangents."""
    return profiler._is_profiler_enabled or forward_ad._current_level >= 0


def assigns_buffer(node: torch.fx.Node) -> bool:
    """Whether a node is export's `self.buffer = x`: a last `copy_` with the metadata of `x`."""
    if node.target is not torch.ops.aten.copy_.default or node.users:
        return False
    buffer, value = node.all_input_nodes[0], node.all_input_nodes[-1]
    origin = node.meta.get("torch_fn")
    borrowed = node.meta is value.meta or (origin and origin == value.meta.get("torch_fn"))
    return buffer.op == "placeholder" and bool(borrowed)


def python_text(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression))


def guards_of(shape_env: Any) -> list[Any]:
    """The guards and deferred assertions that tracing has relied on so far, in sympy."""
    assertions = (x for group in shape_env.deferred_runtime_asserts.values() for x in group)
    return [guard.expr for guard in (*shape_env.guards, *assertions)]


def version(tensor: torch.Tensor) -> int:
    """The version counter: how often the tensor, or a view of its memory, has been written to."""
    return 0 if tensor.is_inference() else int(tensor._version)


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Many version counters, quickly. An inference tensor has none, and raises `RuntimeError`."""
    return [tensor._version for tensor in tensors]


def call_composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Call an op's composite kernel, which works on any device by calling other ops."""
    keys = torch._C.DispatchKey
    key = keys.CompositeImplicitAutograd if is_composite(op) else keys.CompositeExplicitAutograd
    return op._op_dk(key, *args, **kwargs)
