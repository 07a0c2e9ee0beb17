"""Turns what the user hands to `export` into an `ExportedProgram`, with `torch.export.export`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from rushlight.errors import InputError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import for_export
from rushlight.frontend.torch.export.meta import Hollows
from rushlight.frontend.torch.export.pt2 import load_pt2
from rushlight.frontend.torch.trace.canonicalise import RECURRENCES, fake_result

_STATE = ("_parameters", "_buffers")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_LAYOUT_DEPENDENT = (
    *("as_strided", "contiguous", "flatten", "ravel", "reshape", "reshape_as", "to"),
    *("resolve_conj", "resolve_neg"),
)
"""The calls that make a view or a copy according to a tensor's strides or math bits."""


@dataclass(frozen=True)
class Exported:
    program: ExportedProgram
    parameters: Sequence[str] = ()
    """The names of the arguments of `forward` that can be given by position, if they are known."""
    saw_layout: bool = True
    """Whether tracing may have depended on the strides of a tensor that was written to."""
    on_meta: Mapping[int, torch.Tensor] = field(default_factory=dict)
    """The model's meta tensors, by the identities of those that stand for them in `program`."""


def is_exported(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | ExportedProgram)


def exported(
    source: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    strict: bool = False,
) -> Exported:
    hollows = Hollows()
    if is_exported(source):
        if dynamic_shapes is not None:
            raise InputError("dynamic_shapes cannot change a program that is already exported")
        program = source if isinstance(source, ExportedProgram) else load_pt2(source)
        program = for_export.off_meta(for_export.without_transforms(program), hollows.of)
        return Exported(program, on_meta=hollows.originals)
    if not callable(source):
        raise InputError(
            "export takes a module, a function, an ExportedProgram, an onnx.ModelProto or the path"
            f" of a .pt2 or .onnx file, not {type(source).__name__}"
        )
    if not isinstance(args, tuple | list):
        kind = type(args).__name__
        raise InputError(f"args must be a tuple of the model's arguments, not {kind}")
    module = source if isinstance(source, torch.nn.Module) else _as_module(source, len(args))
    args, kwargs = _distinct((tuple(args), dict(kwargs or {})))
    _refuse_lazy([*module.parameters(), *module.buffers(), args, kwargs])
    watch = _LayoutWatch()
    args, kwargs = hollows.within((args, kwargs))
    with (
        hollows.in_module(module, _STATE),
        contextlib.nullcontext() if strict else hollows.in_forward(module),
        watch,
        _restoring_attributes(module, source),
        _whole_recurrences(),
    ):
        program = torch.export.export(
            module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=strict
        )
    program = for_export.without_transforms(program)
    parameters = inspect.signature(module.forward).parameters.values()
    positional = [x.name for x in parameters if x.kind in _POSITIONAL]
    return Exported(program, positional, strict or watch.saw_written_layout(), hollows.originals)


@contextlib.contextmanager
def _whole_recurrences() -> Iterator[None]:
    """PyTorch finds a recurrent layer's sizes by taking each step, which fixes its length."""

    def results(op: compat.OpOverload, x: torch.Tensor, *args: Any) -> Any:
        is_dynamic = isinstance(x.shape[int(args[-1])], torch.SymInt) and for_export.is_fake(x)
        return fake_result(op, (x, *args)) if is_dynamic else NotImplemented

    with contextlib.ExitStack() as stack:
        for op in RECURRENCES:
            stack.enter_context(compat.traced_as(op, functools.partial(results, op), True))
        yield


@contextlib.contextmanager
def _restoring_attributes(module: torch.nn.Module, source: Any) -> Iterator[None]:
    """Undo the writes that export really makes to tensors other than parameters and buffers."""
    owners = [*module.modules(), getattr(source, "__self__", None)]
    held = [_values_named_by(source), *(getattr(x, "__dict__", {}) for x in owners)]
    values = [x for table in held for name, x in table.items() if name not in _STATE]
    tensors = [x for x in compat.pytree.tree_leaves(values) if type(x) is torch.Tensor]
    dense = (x for x in tensors if (x.is_cpu or x.is_cuda) and compat.is_strided(x))
    usable = (x for x in dense if x.untyped_storage().nbytes())
    before = [(x, compat.version(x), x.detach().clone()) for x in usable]
    try:
        yield
    finally:
        for tensor, version, value in before:
            if compat.version(tensor) != version:
                for_export.undo_write(tensor, value, version)


def _refuse_lazy(tree: Any) -> None:
    tensors = (x for x in compat.pytree.tree_leaves(tree) if isinstance(x, torch.Tensor))
    if any(x.device.type == "lazy" for x in tensors):
        raise InputError(
            "PyTorch cannot trace lazy tensors: move the model and its arguments to the CPU,"
            " or use rushlight.lazy.pending"
        )


def _distinct(arguments: Any) -> Any:
    """Copy a tensor that is passed twice, which export would take for one input in every call."""
    seen: set[int] = set()

    def own(x: torch.Tensor) -> torch.Tensor:
        repeated = id(x) in seen
        seen.add(id(x))
        return x.detach().clone() if repeated else x

    leaves = compat.pytree.tree_leaves(arguments)
    tensors = [id(x) for x in leaves if isinstance(x, torch.Tensor)]
    if len(set(tensors)) == len(tensors):
        return arguments
    return compat.pytree.tree_map_only(torch.Tensor, own, arguments)


def _as_forward(callable: Callable[..., Any], count: int) -> Callable[..., Any]:
    """The callable under the name `forward`, the only code whose source lines export keeps. Export
    also reads a signature, which builtins lack."""
    if inspect.ismethod(callable):
        return types.MethodType(_as_forward(callable.__func__, count + 1), callable.__self__)
    if inspect.isfunction(callable):
        code, scope = callable.__code__.replace(co_name="forward"), callable.__globals__
        twin = types.FunctionType(code, scope, None, callable.__defaults__, callable.__closure__)
        twin.__kwdefaults__ = callable.__kwdefaults__
        vars(twin).update(vars(callable))
        return twin

    def forward(*args: Any, **kwargs: Any) -> Any:
        return callable(*args, **kwargs)

    try:
        signature = inspect.signature(callable)
    except ValueError:
        signature = None
    kind = inspect.Parameter
    parameters = signature.parameters.values() if signature else ()
    if signature is None or any(x.kind is kind.VAR_POSITIONAL for x in parameters):
        given = (kind(f"x{k}", kind.POSITIONAL_OR_KEYWORD) for k in range(count))
        signature = inspect.Signature([*given, kind("kwargs", kind.VAR_KEYWORD)])
    vars(forward)["__signature__"] = signature
    return forward


def _as_module(function: Callable[..., Any], count: int) -> torch.nn.Module:
    """A function as a module that holds the modules it uses, so that weights keep their names."""
    methods = {"forward": staticmethod(_as_forward(function, count))}
    module: torch.nn.Module = type("Function", (torch.nn.Module,), methods)()
    if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
        for_export.share_contents(module, owner)
    for name, used in _values_named_by(function).items():
        if isinstance(used, torch.nn.Module) and not hasattr(module, name):
            module.add_module(name, used)
    return module


def _values_named_by(function: Any) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    used = inspect.getclosurevars(function)
    return {**used.globals, **used.nonlocals}


class _LayoutWatch(TorchFunctionMode):
    """Watches for calls like a `.contiguous()` that did nothing, of which export keeps no trace."""

    def __init__(self) -> None:
        super().__init__()
        self._asked: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (
            getattr(func, "__name__", None) in _LAYOUT_DEPENDENT
            and args
            and for_export.is_fake(args[0])
            and not for_export.is_making_fakes(sys._getframe(1))
        ):
            self._asked.append((args[0], compat.version(args[0])))
        return func(*args, **kwargs or {})

    def saw_written_layout(self) -> bool:
        return any(compat.version(tensor) != version for tensor, version in self._asked)
