"""What lazy tensors alone need of PyTorch's private side."""

import contextlib
import functools
import importlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from rushlight.frontend.torch.compat import fresh_symbols, needed_by

with needed_by("rushlight.lazy"):
    from torch._C import (
        DisableTorchFunction,
        _are_functorch_transforms_active,
        _disabled_torch_function_impl,
        _ForceDispatchKeyGuard,
        _InferenceMode,
        _len_torch_dispatch_stack,
        _set_grad_enabled,
        _will_engine_execute_node,
    )
    from torch._ops import _len_torch_dispatch_stack_pre_dispatch as _len_pre_dispatch
    from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
    from torch.utils._python_dispatch import _disable_current_modes

    make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
    DATA: Any = torch._C.TensorBase.data
    """The descriptor behind `Tensor.data`."""
    _apply = torch.nn.Module._apply

NO_FAKE_KERNEL = UnsupportedOperatorException
NO_TORCH_FUNCTION: Any = _disabled_torch_function_impl
PARAMETER_MARK = "_is_param"
"""The attribute that makes an instance of a tensor subclass count as a `Parameter`."""


def new_shape_env() -> Any:
    return ShapeEnv(duck_shape=False)


def new_float(shape_env: Any) -> Any:
    """A new unbacked symbolic float, whose value PyTorch does not know."""
    with fresh_symbols(shape_env):
        return shape_env.create_unbacked_symfloat()


def new_integer(shape_env: Any, name: str, value: int, is_size: bool) -> Any:
    """A new symbolic integer whose hint is `value`. A size is taken to be at least 2."""
    from torch._dynamo.source import ConstantSource

    create = shape_env.create_symbol if is_size else shape_env.create_unspecified_symbol
    symbol = create(value, ConstantSource(name), DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=value)


def counting_writes() -> contextlib.AbstractContextManager[Any]:
    """Within `__torch_dispatch__`, have the ops that are called bump version counters."""
    key = torch._C.DispatchKey.ADInplaceOrView
    guard: contextlib.AbstractContextManager[Any] = torch._C._SetExcludeDispatchKeyGuard(key, False)
    return guard


def is_transformed() -> bool:
    """Whether a dispatch mode, `torch.func` or forward-mode AD is watching the ops."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return is_dual or bool(_len_torch_dispatch_stack()) or _are_functorch_transforms_active()


def wanted_gradients(ctx: Any) -> list[bool]:
    """A `Function`'s `needs_input_grad`, less those that this pass drops. Tensors come first."""
    wanted = list(ctx.needs_input_grad)
    for k, (node, _) in enumerate(ctx.next_functions):
        try:
            wanted[k] = node is not None and _will_engine_execute_node(node)
        except RuntimeError:  # It will not answer for a leaf that `autograd.grad` returns.
            continue
    return wanted


def takes_symbols(type: Any) -> bool:
    """Whether an integer of this type in a schema may be symbolic."""
    kinds = "SymIntType", "NumberType", "TensorType"
    return type.kind() in kinds or any(map(takes_symbols, type.containedTypes()))


@functools.cache
def _first_dispatch_keys() -> Any:
    def keys() -> Any:
        dispatch: Any = torch._C
        included = dispatch._dispatch_tls_local_include_set()
        return included, dispatch._dispatch_tls_local_exclude_set()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(keys).result()


@contextlib.contextmanager
def plain_dispatch() -> Iterator[None]:
    """Run ops as a new thread would, without gradients, whatever modes the caller is in."""
    keys, has_modes = _first_dispatch_keys(), _len_torch_dispatch_stack() or _len_pre_dispatch()
    with (
        DisableTorchFunction(),
        _disable_current_modes() if has_modes else contextlib.nullcontext(),
        _InferenceMode(False),
        _ForceDispatchKeyGuard(*keys),
    ):
        _set_grad_enabled(False)  # Leaving `_InferenceMode` restores it.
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
    """Silence fake tensors, which log every error that they raise."""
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
    thread = threading.local()

    @functools.wraps(_apply)
    def wrapped(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        outer = getattr(thread, "shared", None)
        thread.shared = {} if outer is None else outer
        try:
            convert = functools.partial(_apply, module, *args, **kwargs)
            return wrapper(convert, [module._parameters, module._buffers], thread.shared)
        finally:
            thread.shared = outer

    torch.nn.Module._apply = wrapped  # type: ignore[assignment]


@functools.cache
def autocast_ops() -> frozenset[Any]:
    """The ops whose operands the CPU's autocast casts."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    parts = (x.removeprefix("aten::").partition(".") for x in names if x.startswith("aten::"))
    return frozenset(getattr(getattr(torch.ops.aten, x), y or "default") for x, _, y in parts)


def with_autograd(op: Any) -> Callable[..., Any]:
    """An op's usual kernel for gradients, which serves every device."""
    keys = torch._C.DispatchKey
    key = keys.CompositeImplicitAutograd
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return functools.partial(op._op_dk, key if is_composite else keys.Autograd)


_AUTOCAST_FUNCTIONS = (
    (torch, "is_autocast_enabled"),
    (torch, "get_autocast_dtype"),
    (torch.amp, "is_autocast_available"),
    (torch.amp.autocast_mode, "is_autocast_available"),
    (torch.autocast, "__init__"),
)


def alias_autocast_device(name: str, other: str, prepare: Callable[[], None]) -> None:
    """Has autocast's functions take one device's name for another's. `prepare` is called whenever
    a context is made for it."""

    def aliased(function: Callable[..., Any], position: int) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("device_type") == name:
                kwargs["device_type"] = other
            elif args[position : position + 1] == (name,):
                args = (*args[:position], other, *args[position + 1 :])
            else:
                return function(*args, **kwargs)
            if position:
                prepare()
            return function(*args, **kwargs)

        return call

    # Dynamo and TorchScript know PyTorch's own functions by identity, so they must see them first.
    importlib.import_module("torch._dynamo.variables.torch")
    for owner, attribute in _AUTOCAST_FUNCTIONS:
        original = getattr(owner, attribute)
        builtin = torch.jit._builtins._find_builtin(original)
        setattr(owner, attribute, wrapper := aliased(original, owner is torch.autocast))
        if builtin:
            torch.jit._builtins._register_builtin(wrapper, builtin)


def allow_in_optimisers(device: str) -> None:
    """Lets `fused=True` and `capturable=True` take the device. Each module has its own copy of the
    function that lists the devices."""

    def extended(others: Callable[..., list[str]]) -> Callable[..., list[str]]:
        return lambda *args, **kwargs: [*others(*args, **kwargs), device]

    modules = [x for name, x in sys.modules.items() if name.startswith("torch.optim.")]
    for name in ("_get_fused_kernels_supported_devices", "_get_capturable_supported_devices"):
        for module in (x for x in modules if hasattr(x, name)):
            setattr(module, name, extended(getattr(module, name)))
