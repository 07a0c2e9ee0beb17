"""The calls of `torch_mlir.fx`, so that a script moves over by changing its import."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule

from rushlight.errors import InputError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload
from rushlight.frontend.torch.export.api import kept_ops
from rushlight.frontend.torch.export.mlir_module import MlirModule
from rushlight.frontend.torch.export.reader import take_snapshot
from rushlight.frontend.torch.export.sources import exported, is_exported
from rushlight.frontend.torch.export.stateless import snapshot_of_graph
from rushlight.frontend.torch.export.torch_backend.legalise import legalised
from rushlight.frontend.torch.export.torch_dialect import AtenOrigin, is_in_dialect
from rushlight.frontend.torch.export.training import warn_if_training
from rushlight.frontend.torch.trace.calls import in_schema_order
from rushlight.frontend.torch.trace.canonicalise import is_never_whole
from rushlight.ir.unsupported import list_of
from rushlight.program import mlir
from rushlight.program.program import Program
from rushlight.program.snapshot import Snapshot
from rushlight.support.dump import Dump

_NOT_HONOURED = {
    "fx_importer": (None, "it has an importer of its own"),
    "hooks": (None, "it has an importer of its own"),
    "enable_ir_printing": (False, "it runs no MLIR passes"),
    "allow_non_finites": (True, "it keeps infinities where eager has them"),
}
"""torch-mlir's arguments that we take only at these defaults, and why."""
_UPDATES_STATISTICS = ("training", "use_input_stats")


class OutputType(enum.Enum):
    """`TORCH` is the torch dialect within the back-end contract, and `RAW` is it as traced."""

    TORCH = "torch"
    LINALG_ON_TENSORS = "linalg-on-tensors"
    TOSA = "tosa"
    STABLEHLO = "stablehlo"
    RAW = "raw"

    @staticmethod
    def get(spec: Any) -> OutputType:
        """The type with this name, in either case. torch-mlir's own members do too."""
        name = str(getattr(spec, "name", spec)).upper().replace("-", "_")
        name = "LINALG_ON_TENSORS" if name == "LINALG" else name
        if name not in OutputType.__members__:
            known = ", ".join(x.value for x in OutputType)
            raise InputError(f"unknown output_type {spec!r}; the types are {known}")
        return OutputType[name]


@dataclass(frozen=True)
class _Request:
    """The options that both calls have."""

    output_type: OutputType
    entry: str
    legal_ops: Collection[OpOverload]
    binds_shapes: bool
    verbose: bool

    @staticmethod
    def of(output_type: Any, entry: tuple[str, Any], legal: Any, rest: dict[str, Any]) -> _Request:
        """Takes torch-mlir's further options out of `rest`, which leaves the model's arguments."""
        for name, (default, why) in _NOT_HONOURED.items():
            if rest.pop(name, default) != default:
                raise InputError(f"Rushlight does not honour torch-mlir's argument {name!r}: {why}")
        if not isinstance(entry[1], str) or not entry[1]:
            raise InputError(f"{entry[0]} must be a name, not {entry[1]!r}")
        flags = (bool(rest.pop(x, False)) for x in ("import_symbolic_shape_expressions", "verbose"))
        return _Request(OutputType.get(output_type), entry[1], kept_ops(legal or ()), *flags)

    def text(self, snapshot: Snapshot) -> str:
        origin, kind = snapshot.origin, self.output_type
        assert isinstance(origin, AtenOrigin)
        raw = replace(origin, binds_shapes=self.binds_shapes)
        if self.verbose and kind is not OutputType.RAW:
            print(f"// raw\n{self._written(replace(snapshot, origin=raw), 'torch')}")
        if kind is OutputType.TORCH:
            trace, left = legalised(raw.finished(), self.legal_ops)
            snapshot = replace(snapshot, origin=replace(raw, trace=trace, finish=None))
            if left:
                _warn(
                    "these ops stay outside torch-mlir's back-end contract; name those that your"
                    f" back end takes in backend_legal_ops:{list_of(left)}"
                )
        elif kind is OutputType.RAW:
            snapshot = replace(snapshot, origin=raw)
        elif self.binds_shapes:
            _warn(
                "import_symbolic_shape_expressions adds ops to the torch dialect alone: in"
                f" {kind.value}, the comments above the function give the symbolic shapes"
            )
        dialect = "torch" if kind is OutputType.RAW else kind.value.removesuffix("-on-tensors")
        text = self._written(snapshot, dialect)
        if self.verbose:
            print(f"// {kind.value}\n{text}")
        return text

    def _written(self, snapshot: Snapshot, dialect: str) -> str:
        return mlir.to_text(snapshot, dialect, True, self.entry)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # The caller of a public function.


def _decompositions(table: Any) -> dict[Any, Callable[..., Any]]:
    """A mapping as it is, or PyTorch's decomposition of each op in a list."""
    if isinstance(table, Mapping):
        return {**table}
    if isinstance(table, str) or not isinstance(table, Iterable):
        raise InputError("decomposition_table must list ops, or map ops to their decompositions")
    found: dict[Any, Callable[..., Any]] = {}
    usual: Any = torch.export.default_decompositions() if (table := [*table]) else {}
    for op in table:
        if not isinstance(op, OpOverload | compat.OpOverloadPacket):
            raise InputError(f"decomposition_table lists {op!r}, which is not one of torch.ops")
        overloads = [op] if isinstance(op, OpOverload) else [getattr(op, x) for x in op.overloads()]
        functions = {x: usual[x] if x in usual else compat.decomposition(x) for x in overloads}
        if not any(functions.values()):
            raise InputError(f"decomposition_table lists {op}, which PyTorch cannot decompose")
        found |= {x: function for x, function in functions.items() if function}
    return found


def _composites(module: GraphModule) -> set[OpOverload]:
    """A graph's composite ops that the dialect has, and that are pure as the graph calls them."""
    found, impure = set(), set()
    graphs = (x.graph for x in module.modules() if isinstance(x, GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        op = node.target
        if not (isinstance(op, OpOverload) and is_in_dialect(op) and compat.is_composite(op)):
            continue
        names = (x.name for x in compat.schema(op).arguments)
        given = dict(zip(names, in_schema_order(op, node.args, node.kwargs), strict=True))
        updates = given.get("running_mean") and any(map(given.get, _UPDATES_STATISTICS))
        varies = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape} & {*op.tags}
        found.add(op)
        if updates or varies or is_never_whole(op) or node.meta.get("unbacked_bindings"):
            impure.add(op)
    return found - impure


def exported_text(
    f: Any,
    args: tuple[Any, ...],
    output_type: Any,
    dynamic_shapes: Any,
    strict: bool,
    decomposition_table: Any,
    func_name: str,
    enable_graph_printing: bool,
    backend_legal_ops: Iterable[str] | None,
    kwargs: dict[str, Any],
) -> str:
    """`kwargs` holds torch-mlir's further options, and the model's keyword arguments."""
    request = _Request.of(output_type, ("func_name", func_name), backend_legal_ops, kwargs)
    table = None if decomposition_table is None else _decompositions(decomposition_table)
    keep = {*request.legal_ops}
    if strict and is_exported(f):
        warnings.warn("strict has no effect on a program that is already exported", stacklevel=3)
    source = exported(f, args, kwargs, dynamic_shapes, strict)
    warn_if_training(f, source.program, stacklevel=4)
    if table:
        table = {op: function for op, function in table.items() if op not in keep}
        source = replace(source, program=source.program.run_decompositions(table))
    if enable_graph_printing:
        source.program.graph_module.print_readable()
    if table is not None and request.output_type is OutputType.RAW:
        keep |= _composites(source.program.graph_module)  # The table takes the place of ours.
    snapshot = take_snapshot(source, keep, Dump())
    if (args or kwargs) and is_exported(f):
        Program(snapshot).specialize(*args, **kwargs)  # They change nothing, but must fit.
    return request.text(snapshot)


def graph_text(
    gm: GraphModule,
    output_type: Any,
    model_name: str,
    enable_graph_printing: bool,
    backend_legal_ops: Iterable[str] | None,
    options: dict[str, Any],
) -> str:
    request = _Request.of(output_type, ("model_name", model_name), backend_legal_ops, options)
    if not isinstance(gm, GraphModule):
        raise InputError(f"stateless_fx_import takes a GraphModule, not {type(gm).__name__}")
    if enable_graph_printing:
        gm.print_readable()
    with compat.real_tensors():  # AOTAutograd calls its compilers in a fake mode.
        return request.text(snapshot_of_graph(gm, request.legal_ops))


def export_and_import(
    f: Any,
    *args: Any,
    output_type: Any = "raw",
    dynamic_shapes: Any = None,
    strict: bool = False,
    experimental_support_mutation: bool = False,
    decomposition_table: Mapping[Any, Callable[..., Any]] | Iterable[Any] | None = None,
    func_name: str = "main",
    enable_graph_printing: bool = False,
    backend_legal_ops: Iterable[str] | None = None,
    **kwargs: Any,
) -> MlirModule:
    """`rushlight.fx.export_and_import`, with a result that is always a `str`.

    `f` may be a .pt2 file. Loading one unpickles it, which can run any code.
    """
    settings = output_type, dynamic_shapes, strict, decomposition_table, func_name
    return MlirModule(
        exported_text(f, args, *settings, enable_graph_printing, backend_legal_ops, kwargs)
    )
