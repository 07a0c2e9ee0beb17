"""Exports a model on the meta device as if it were on the CPU, so that it gives the same ops."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rushlight.errors import InputError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import for_export
from rushlight.ir.shapes import span_of

_READS = ("item", "tolist", "numpy", "__bool__", "__float__", "__index__", "__int__")


def _is_meta(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_meta


class Hollows(TorchFunctionMode):
    """Stands in for each meta tensor with one on the CPU that has no memory. As a mode, it does so
    for those that a model keeps elsewhere, and turns the device itself into the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, torch.Tensor] = {}
        self.originals: dict[int, torch.Tensor] = {}
        """The meta tensors, by the identities of their stand-ins."""

    def of(self, x: Any) -> Any:
        if not _is_meta(x):
            return x
        if id(x) not in self._made:
            hollow = for_export.hollow_like(x)
            if isinstance(x, torch.nn.Parameter):
                hollow = torch.nn.Parameter(hollow, x.requires_grad)
            self._made[id(x)], self.originals[id(hollow)] = hollow, x
        return self._made[id(x)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")

        def moved(x: Any) -> Any:
            if isinstance(x, torch.device | str) and str(x) == "meta":
                return compat.CPU
            x = x if for_export.is_fake(x) else self.of(x)
            if id(x) in self.originals and name in _READS:
                raise InputError("the model reads the value of a tensor on the meta device")
            if id(x) in self.originals and name != "__get__":
                _give_memory(x)  # Export really runs an op none of whose operands is fake.
            return x

        args, kwargs = compat.pytree.tree_map(moved, (args, kwargs))
        return func(*args, **kwargs or {})

    def within(self, arguments: Any) -> Any:
        has_any = any(map(_is_meta, compat.pytree.tree_leaves(arguments)))
        return compat.pytree.tree_map(self.of, arguments) if has_any else arguments

    @contextlib.contextmanager
    def in_module(self, module: torch.nn.Module, state: tuple[str, ...]) -> Iterator[None]:
        """`state` names the attributes that hold a module's parameters and buffers."""
        tables = [y for x in module.modules() for y in (vars(x), *map(vars(x).get, state)) if y]
        slots = [(table, name, x) for table in tables for name, x in table.items() if _is_meta(x)]
        try:
            for table, name, x in slots:
                table[name] = self.of(x)
            yield
        finally:
            for table, name, x in slots:
                table[name] = x

    @contextlib.contextmanager
    def in_forward(self, module: torch.nn.Module) -> Iterator[None]:
        """The mode is on only while the model runs, since fake tensors use the meta device too."""

        def enter(*_: Any) -> None:
            running.enter_context(self)

        with contextlib.ExitStack() as hooks, contextlib.ExitStack() as running:
            if self._made:
                leave = module.register_forward_hook(lambda *_: running.close(), always_call=True)
                hooks.enter_context(leave)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            yield


def _give_memory(x: torch.Tensor) -> None:
    """Its pages stay untouched unless an op does run on it."""
    if not (storage := x.untyped_storage()).nbytes():
        storage.resize_(span_of(x.shape, x.stride()) * x.itemsize)
