"""What scripts use of `torch_mlir.fx`.

Each call returns MLIR's own module where its Python bindings are installed, and otherwise text.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rushlight.frontend.torch.export import torch_mlir
from rushlight.frontend.torch.export.mlir_module import module_of
from rushlight.frontend.torch.export.torch_mlir import OutputType

if TYPE_CHECKING:
    from torch.fx import GraphModule

__all__ = ["OutputType", "export_and_import", "stateless_fx_import"]


def export_and_import(
    f: Any,
    *args: Any,
    output_type: str | OutputType = OutputType.RAW,
    fx_importer: None = None,
    dynamic_shapes: Any = None,
    strict: bool = False,
    experimental_support_mutation: bool = False,
    import_symbolic_shape_expressions: bool = False,
    hooks: None = None,
    decomposition_table: Mapping[Any, Callable[..., Any]] | Iterable[Any] | None = None,
    func_name: str = "main",
    enable_graph_printing: bool = False,
    verbose: bool = False,
    enable_ir_printing: bool = False,
    backend_legal_ops: Iterable[str] | None = None,
    allow_non_finites: bool = True,
    **kwargs: Any,
) -> Any:
    """Export a model, called with `args` and `kwargs`, to MLIR. Mutation is always supported.

    `f` may be a .pt2 file. Loading one unpickles it, which can run any code.
    """
    kwargs |= _further(fx_importer, hooks, verbose, enable_ir_printing, allow_non_finites)
    kwargs["import_symbolic_shape_expressions"] = import_symbolic_shape_expressions
    settings = output_type, dynamic_shapes, strict, decomposition_table, func_name
    return module_of(
        torch_mlir.exported_text(
            f, args, *settings, enable_graph_printing, backend_legal_ops, kwargs
        )
    )


def stateless_fx_import(
    gm: GraphModule,
    output_type: str | OutputType = OutputType.RAW,
    fx_importer: None = None,
    hooks: None = None,
    model_name: str = "main",
    enable_graph_printing: bool = False,
    verbose: bool = False,
    enable_ir_printing: bool = False,
    backend_legal_ops: Iterable[str] | None = None,
    allow_non_finites: bool = True,
) -> Any:
    """A graph from a `torch.compile` back end or `make_fx`, as a function of its placeholders."""
    options = _further(fx_importer, hooks, verbose, enable_ir_printing, allow_non_finites)
    settings = output_type, model_name, enable_graph_printing, backend_legal_ops
    return module_of(torch_mlir.graph_text(gm, *settings, options))


def _further(*values: Any) -> dict[str, Any]:
    names = "fx_importer", "hooks", "verbose", "enable_ir_printing", "allow_non_finites"
    return dict(zip(names, values, strict=True))


def __dir__() -> list[str]:
    return __all__
