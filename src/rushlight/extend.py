"""For other packages: rules for their ops, and targets of their own. See docs/extending.md."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

from rushlight import ops as _ops
from rushlight.errors import InputError
from rushlight.ir import DType, Graph, Node, Primitive, Value
from rushlight.targets.mlir.options import EntryPoint, MlirOptions
from rushlight.targets.mlir.write import EMITTERS, write_mlir
from rushlight.targets.plugins import PRIMITIVES, DeviceTarget
from rushlight.targets.plugins import PluginBase as Target

__all__ = [
    "PRIMITIVES",
    "DType",
    "DeviceTarget",
    "Graph",
    "Node",
    "Target",
    "Value",
    "name_of",
    "ops",
    "rule",
    "to_mlir",
]
_F = TypeVar("_F", bound=Callable[..., Any])
_CHOSEN = """add sub mul div minimum maximum neg absolute floor sqrt exp log tanh erf eq ne lt le
    gt ge and_ or_ not_ select convert full iota reshape transpose broadcast slice_axis pad concat
    gather scatter reduce mean matmul"""


class _Builders(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"ops has no {name}; it has {', '.join(vars(self))}")


ops = _Builders(**{name: getattr(_ops, name) for name in _CHOSEN.split()})
"""The functions that a rule builds its result with."""


def rule(op: Any) -> Callable[[_F], _F]:
    """Register a function as the rule for an op of `torch.library`'s, on every target."""
    from rushlight.frontend.torch.rules import custom  # All else here works without PyTorch.

    return custom.rule(op)


def name_of(op: Primitive) -> str:
    """A primitive's name in a Graph's text, and in `PRIMITIVES`."""
    return op.mnemonic


def to_mlir(graph: Graph, dialect: str, aliases: Mapping[int, int] | None = None) -> str:
    """The graph that a target is handed, as `func.func @main` with the same inputs and outputs.

    Each input in `aliases` is marked as the storage of the output that replaces it.
    """
    if dialect not in EMITTERS:
        raise InputError(f"unknown dialect {dialect!r}; the dialects are {', '.join(EMITTERS)}")
    inputs, outputs = ({k: x.type for k, x in enumerate(y)} for y in (graph.inputs, graph.outputs))
    for k, j in (aliases or {}).items():
        if k not in inputs or inputs[k] != outputs.get(j):
            raise InputError(f"aliases pairs input {k} with output {j}, which are not of one type")
    if aliases and not EMITTERS[dialect].alias_mark:
        raise InputError(f"{dialect} cannot mark aliases")
    options = MlirOptions(donate=bool(aliases))
    entry = EntryPoint.numbered(len(graph.inputs), aliases=aliases or {}, options=options)
    return write_mlir(graph, dialect, entry)


def __dir__() -> list[str]:
    return __all__
