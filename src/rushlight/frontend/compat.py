"""Every use of PyTorch's private modules and attributes, so that an upgrade breaks one file."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch._decomp
import torch._refs  # Importing it registers the decompositions that it holds.
import torch.ao.quantization.fx._decomposed  # It defines the ops of quantised models.
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    unset_fake_temporarily,
)
from torch.autograd import forward_ad, profiler
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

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
_BLENDING = [
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "upsample_bicubic2d",
]

empty_strided: Callable[..., torch.Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cpu"]
"""`(shape, strides, dtype)`, with no trip through the dispatcher."""


def schema(op: OpOverload) -> Any:
    return op._schema


def as_operator(op: Any) -> Any:
    """The op behind what `torch.library.custom_op` returns; anything else as it is."""
    return op._opoverload if isinstance(op, CustomOpDef) else op


def is_composite(op: OpOverload) -> bool:
    """Whether eager PyTorch itself defines the op by calling others."""
    name, key = op.name(), torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    )


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return torch._decomp.decomposition_table.get(op)


def fake_mode(shape_env: Any) -> FakeTensorMode:
    return FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)


@contextlib.contextmanager
def tracing(mode: FakeTensorMode, device: torch.device) -> Iterator[None]:
    """Run ops on fake tensors, in such a way that a dispatch mode sees composite ops whole.

    Under autocast they arrive in pieces: a mode runs below autocast, and the pieces need it.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(mode)
        stack.enter_context(enable_python_dispatcher())
        stack.enter_context(_without_wrong_pieces())
        stack.enter_context(without_vendor_ops(device))
        if not torch.is_autocast_enabled(device.type):
            stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        yield


@contextlib.contextmanager
def without_vendor_ops(device: torch.device) -> Iterator[None]:
    """On a GPU, PyTorch would spell attention and batch norm with ops of cuDNN's and its like."""
    with contextlib.ExitStack() as stack:
        if device != CPU:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
            torch._C._set_cudnn_enabled(False)
        yield


def _upsample_by_size(plain: OpOverload, x: torch.Tensor, size: Any, *rest: Any) -> Any:
    *settings, factors = rest
    size = torch._decomp.decompositions.upsample_compute_output_size(x.size(), size, factors)
    return plain(x, size, *settings, *(factors or [None] * len(size)))


@contextlib.contextmanager
def _without_wrong_pieces() -> Iterator[None]:
    """Stop the Python dispatcher from taking `interpolate` apart: for some scale factors, its
    pieces pick other elements than eager's kernels do. Those of the margin losses count labels
    that eager ignores."""
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    names = [f"{kind}{rank}d" for kind in _NEAREST for rank in (1, 2, 3)] + _BLENDING
    packets = [getattr(torch.ops.aten, name) for name in names]
    gradients = [getattr(torch.ops.aten, f"{name}_backward").default for name in names]
    changed = [*(op for packet in packets for op in (packet.default, packet.vec)), *gradients]
    aten = torch.ops.aten
    like_input = [
        aten.multi_margin_loss_backward.default,
        aten.multilabel_margin_loss_backward.default,
        aten.hardshrink_backward.default,
        aten.softshrink_backward.default,
    ]
    changed += [
        aten.multi_margin_loss.default,
        aten.multilabel_margin_loss_forward.default,
        *like_input,
    ]
    saved = {op: op.py_kernels for op in changed}
    try:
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


def is_plain(tensor: torch.Tensor, device: torch.device = CPU) -> bool:
    """Whether a tensor is just strided memory on a device, or is a number that any device takes."""
    return (
        (tensor.device == device or (tensor.device == CPU and tensor.dim() == 0))
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and not tensor._is_zerotensor()
    )


def is_weight(placeholder: torch.fx.Node) -> bool:
    """Whether Dynamo takes this input from among a module's parameters or buffers."""
    source: Any = getattr(placeholder, "_dynamo_source", None)
    name = "" if source is None else source.name() if callable(source.name) else source.name
    return re.search(r"\._(parameters|buffers)\[[^\[]*$", name) is not None


def example_value(node: torch.fx.Node) -> Any:
    """The fake value that Dynamo or AOTAutograd left on a node."""
    return node.meta.get("example_value", node.meta.get("val"))


@contextlib.contextmanager
def fresh_symbols(shape_env: Any) -> Iterator[set[Any]]:
    """Afterwards, the set holds the sympy symbols that were made for what depends on data."""
    made: set[Any] = set()
    pending = shape_env.pending_fresh_unbacked_symbols if shape_env else []
    count = len(pending)
    try:
        yield made
    finally:
        made.update(pending[count:])
        del pending[count:]


def starts_or_extends_autograd(result: torch.Tensor, node: torch.fx.Node, grad_mode: bool) -> bool:
    """Whether a node's fake result has a place in an autograd graph that its operands lack.

    A view of a parameter, taken without gradients, still says that it requires them.
    """
    if not result.requires_grad:
        return False
    if any(result is example_value(operand) for operand in node.all_input_nodes):
        return grad_mode
    return not result._is_view() or grad_mode


def has_tangents(args: Sequence[Any]) -> bool:
    """Whether any argument is a dual tensor of forward-mode differentiation."""
    return forward_ad._current_level >= 0 and any(
        isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in args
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


def replaced(shape_env: Any, symbol: Any) -> Any:
    """What PyTorch has since learnt a sympy symbol to be. Its earlier guards still name it."""
    return shape_env.replace(symbol)


def evaluate(expression: Any, values: dict[Any, Any]) -> Any:
    """An expression's value, with Python's arithmetic."""
    return sympy_interp(PythonReferenceAnalysis, values, expression)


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


def typical(size: Any) -> int:
    return size if isinstance(size, int) else hint(size) or 0


def symbol_facts(shape_env: Any, symbol: Any) -> tuple[Any, Any, Any]:
    """A sympy symbol's least and greatest value, and its value in the example inputs or None."""
    span = shape_env.var_to_range[symbol]
    return span.lower, span.upper, shape_env.backed_var_to_val.get(symbol)


def item_of_scalar_input(tensor: Any) -> Any:
    """The number that Dynamo reads from this fake input before the graph runs, if there is one."""
    item = getattr(tensor, "item_memo", None)
    return (
        item if isinstance(item, torch.SymFloat | torch.SymInt) and hint(item) is not None else None
    )


def through_aot_autograd(
    module: torch.fx.GraphModule, inputs: Sequence[Any], compiler: Callable[..., Any]
) -> tuple[Callable[..., Any], set[int]]:
    """Let AOTAutograd make ATen graphs of the forward and backward passes, for `compiler`.

    Gives the function that runs them, and the positions of the inputs that it may write to.
    """
    from torch._dynamo.backends.common import aot_autograd  # This takes half a second.

    written: set[int] = set()

    def boxed(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        compiled = compiler(graph)

        def call(args: list[Any]) -> Any:
            return compiled(*args)

        call._boxed_call = True  # type: ignore[attr-defined]
        return call

    def forward(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        writes = [info.mutates_data for info in metadata.input_info]
        if len(writes) != len(inputs):  # It has merged inputs that share memory.
            writes = [any(writes)] * len(inputs)
        written.update(k for k, write in enumerate(writes) if write)
        return boxed(graph, examples)

    compile_all = aot_autograd(
        fw_compiler=forward, bw_compiler=boxed, keep_inference_input_mutations=True
    )
    with _without_wrong_pieces():
        return compile_all(module, inputs), written


COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd")


def waited_for(result: torch.Tensor) -> Any:
    return torch.ops._c10d_functional.wait_tensor(result)


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(first.untyped_storage()._cdata == second.untyped_storage()._cdata)


# Looking on


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


@contextlib.contextmanager
def graph_breaks() -> Iterator[list[tuple[str, Sequence[traceback.FrameSummary]]]]:
    """Afterwards, the list holds why Dynamo broke a graph meanwhile, and the user's stack there."""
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
    compiled: Callable[..., Any] = torch.compile(
        innermost_fn(function), backend=backend, dynamic=False, **settings
    )
    return compiled


# Export


def assigns_buffer(node: torch.fx.Node) -> bool:
    """Export writes `self.buffer = x` as a last `copy_`, which it gives the notes of `x`."""
    if node.target is not torch.ops.aten.copy_.default or node.users:
        return False
    buffer, value = node.all_input_nodes[0], node.all_input_nodes[-1]
    origin = node.meta.get("torch_fn")
    borrowed = node.meta is value.meta or (origin and origin == value.meta.get("torch_fn"))
    return buffer.op == "placeholder" and bool(borrowed)


def python_text(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression))


def exported_guards(program: torch.export.ExportedProgram) -> list[str]:
    """Python conditions on the arguments, which they call `L['name']`."""
    return list(program._guards_code)


def guards_of(shape_env: Any) -> list[Any]:
    """The sympy conditions that tracing has relied on so far."""
    assertions = (x for group in shape_env.deferred_runtime_asserts.values() for x in group)
    return [guard.expr for guard in (*shape_env.guards, *assertions)]


def dim_names(shape_env: Any) -> dict[Any, str]:
    """The name of the `torch.export.Dim` behind each sympy symbol that has one."""
    names = shape_env.source_name_to_debug_name
    sources = shape_env.var_to_sources.items()
    return {s: names[x.name] for s, places in sources for x in places[:1] if x.name in names}


@contextlib.contextmanager
def learning_guards(shape_env: Any) -> Iterator[None]:
    """A finished export has frozen its sizes, and would quietly drop any further guard.

    Choosing a library for a convolution would add needless ones, such as `batch < 16`.
    """
    frozen = shape_env is not None and shape_env.frozen
    try:
        if frozen:
            shape_env.frozen = False
        libraries = (
            torch.backends.mkldnn.flags(False, None, None, None),
            torch.backends.nnpack.flags(False),
        )
        with libraries[0], libraries[1]:
            yield
    finally:
        if frozen:
            shape_env.frozen = True


@contextlib.contextmanager
def keeping_lines_of(function: Callable[..., Any]) -> Iterator[None]:
    """Export keeps source lines only from functions called `forward`, and from those it is told."""
    code, anchors = getattr(function, "__code__", None), torch.fx.proxy._STACK_TRACE_ANCHORS
    added = {(code.co_filename, code.co_name)} - anchors if code else set()
    anchors |= added
    try:
        yield
    finally:
        anchors -= added


def share_contents(module: torch.nn.Module, owner: torch.nn.Module) -> None:
    """Give a module another's parameters, buffers and children, under the same names."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(module)[table] = vars(owner)[table]


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def version(tensor: torch.Tensor) -> int:
    """How often it, or a view of the same memory, has been written to."""
    return 0 if tensor.is_inference() else int(tensor._version)


# Lazy tensors

NO_FAKE_KERNEL = UnsupportedOperatorException
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
DATA: Any = torch._C.TensorBase.data
"""The descriptor behind `Tensor.data`."""
PARAMETER_MARK = "_is_param"
"""The attribute that makes an instance of a tensor subclass count as a `Parameter`."""
make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass


def new_shape_env() -> Any:
    return ShapeEnv(duck_shape=False)


def new_float(shape_env: Any) -> Any:
    """One whose value is not known."""
    with fresh_symbols(shape_env):
        return shape_env.create_unbacked_symfloat()


def new_integer(shape_env: Any, name: str, value: int, is_size: bool) -> Any:
    """A size is at least 2."""
    from torch._dynamo.source import ConstantSource

    create = shape_env.create_symbol if is_size else shape_env.create_unspecified_symbol
    symbol = create(value, ConstantSource(name), DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=value)


def takes_symbols(type: Any) -> bool:
    """Whether an integer of this type in a schema may be symbolic."""
    kinds = "SymIntType", "NumberType", "TensorType"
    return type.kind() in kinds or any(map(takes_symbols, type.containedTypes()))


def in_pieces(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Call the kernel that does an op, on any device, by calling others."""
    keys = torch._C.DispatchKey
    key = keys.CompositeImplicitAutograd if is_composite(op) else keys.CompositeExplicitAutograd
    return op._op_dk(key, *args, **kwargs)


@functools.cache
def _first_dispatch_keys() -> Any:
    def keys() -> Any:
        dispatch: Any = torch._C
        return (
            dispatch._dispatch_tls_local_include_set(),
            dispatch._dispatch_tls_local_exclude_set(),
        )

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(keys).result()


@contextlib.contextmanager
def plain_dispatch() -> Iterator[None]:
    """Run ops as a new thread would, without gradients, whatever modes the caller is in."""
    with (
        torch._C.DisableTorchFunction(),
        torch.utils._python_dispatch._disable_current_modes(),
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(*_first_dispatch_keys()),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    try:
        if dtype != before:
            torch.set_default_dtype(dtype)
        yield
    finally:
        if dtype != before:
            torch.set_default_dtype(before)


@contextlib.contextmanager
def quiet_fakes() -> Iterator[None]:
    """Fake tensors log every error that they raise."""
    log = logging.getLogger(FakeTensor.__module__)
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


def attach_hooks(tensor: torch.Tensor, owner: torch.Tensor) -> None:
    """Hooks belong to the Python object, and must be attached again when its contents change."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(owner, name)) is not None:
            setattr(tensor, name, hooks)


def around_conversions(wrapper: Callable[..., Any]) -> None:
    """Have each module's part of `model.to` and its like go through `wrapper`. That is given the
    conversion, the module's tables of tensors, and a dict that lasts for the outermost call."""
    apply, thread = torch.nn.Module._apply, threading.local()

    @functools.wraps(apply)
    def wrapped(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        outer = getattr(thread, "shared", None)
        thread.shared = {} if outer is None else outer
        try:
            convert = functools.partial(apply, module, *args, **kwargs)
            return wrapper(convert, [module._parameters, module._buffers], thread.shared)
        finally:
            thread.shared = outer

    torch.nn.Module._apply = wrapped  # type: ignore[assignment]
