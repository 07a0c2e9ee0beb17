"""For other packages: rules for their ops, and targets of their own. See docs/extending.md."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from rushlight.errors import InputError
from rushlight.frontend import compat
from rushlight.frontend.rules import registry
from rushlight.ir import ops as _ops
from rushlight.ir.graph import Graph, Node, Value
from rushlight.ir.types import DType
from rushlight.targets.foreign import PRIMITIVES, Target
from rushlight.targets.mlir.write import EMITTERS, write_mlir

__all__ = ["PRIMITIVES", "DType", "Graph", "Node", "Target", "Value", "ops", "rule", "to_mlir"]
_F = TypeVar("_F", bound=Callable[..., Any])
_CHOSEN = """add sub mul div minimum maximum neg absolute floor sqrt exp log tanh erf eq ne lt le
    gt ge and_ or_ not_ select convert full iota reshape transpose broadcast slice_axis pad concat
    gather scatter reduce mean matmul"""

ops = SimpleNamespace(**{name: getattr(_ops, name) for name in _CHOSEN.split()})
"""The functions that a rule builds its result with."""


def rule(op: Any) -> Callable[[_F], _F]:
    """Register a function as the rule for an op of `torch.library`'s, on every target."""
    op = compat.as_operator(op)
    if not isinstance(op, compat.OpOverload | compat.OpOverloadPacket):
        raise InputError(f"a rule is for an op such as torch.ops.mylib.op, not for {op!r}")
    return registry.rule(op)


def to_mlir(graph: Graph, dialect: str) -> str:
    """The graph that a target is handed, as `func.func @main` with the same inputs and outputs."""
    if dialect not in EMITTERS:
        raise InputError(f"unknown dialect {dialect!r}; the dialects are {', '.join(EMITTERS)}")
    return write_mlir(graph, dialect, [f"x{k}" for k in range(len(graph.inputs))])


def __dir__() -> list[str]:
    return __all__
