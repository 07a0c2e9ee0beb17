"""Exports a model on the meta device as if it were on the CPU, so that it gives the same ops."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from rushlight.frontend.torch import compat


def _is_meta(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_meta


class Hollows:
    """Stands in for each meta tensor with one on the CPU that has no memory."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def of(self, x: Any) -> Any:
        if not _is_meta(x):
            return x
        if id(x) not in self._made:
            hollow = torch.empty_like(x, device="cpu", requires_grad=x.requires_grad)
            hollow.untyped_storage().resize_(0)  # Its pages were never touched.
            if isinstance(x, torch.nn.Parameter):
                hollow = torch.nn.Parameter(hollow, x.requires_grad)
            self._made[id(x)] = x, hollow
        return self._made[id(x)][1]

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

    def put_back(self, program: ExportedProgram) -> None:
        """Gives a program that was traced on the stand-ins the meta tensors themselves."""
        originals = {id(hollow): x for x, hollow in self._made.values()}
        tables: list[dict[str, Any]] = [program.state_dict, program.constants]
        for table in tables:
            table.update(
                {name: originals[id(x)] for name, x in table.items() if id(x) in originals}
            )
