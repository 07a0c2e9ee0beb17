"""What `rushlight.export` alone needs of PyTorch's private side."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from rushlight.frontend.compat import needed_by

_needed = needed_by("rushlight.export")


@_needed
def replaced(shape_env: Any, symbol: Any) -> Any:
    """What PyTorch has since learnt a sympy symbol to be. Its earlier guards still name it."""
    return shape_env.replace(symbol)


@_needed
def exported_guards(program: torch.export.ExportedProgram) -> list[str]:
    """Python conditions on the arguments, which they call `L['name']`."""
    return list(program._guards_code)


@_needed
def dim_names(shape_env: Any) -> dict[Any, str]:
    """The name of the `torch.export.Dim` behind each sympy symbol that has one."""
    names = shape_env.source_name_to_debug_name
    sources = shape_env.var_to_sources.items()
    return {s: names[x.name] for s, places in sources for x in places[:1] if x.name in names}


@_needed
def assume_several(size: torch.SymInt) -> None:
    """Trace as if a size were at least 2, as export did. A loaded program has forgotten that."""
    shape_env, symbol = size.node.shape_env, size.node.expr
    if symbol.is_Symbol and (size.node.hint or 0) >= 2:
        shape_env.constrain_symbol_range(symbol, 2, shape_env.var_to_range[symbol].upper)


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


@_needed
def share_contents(module: torch.nn.Module, owner: torch.nn.Module) -> None:
    """Give a module another's parameters, buffers and children, under the same names."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(module)[table] = vars(owner)[table]


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)
