"""Makes a program's arguments out of the arrays that the command has read from files."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rushlight.errors import InputError
from rushlight.ir import Array, DType, TensorType
from rushlight.runtime.nesting import Nesting, built
from rushlight.runtime.numpy_adapter import check_dtype
from rushlight.runtime.signature import Fixed

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from rushlight.program.executable import Executable

Files = Sequence[tuple[Path, Array | Mapping[str, Array]]]
"""Each file, with its one array or its arrays by name."""
Expected = Mapping[str, np.dtype[Any] | Fixed | None]
"""For each leaf of the arguments: a tensor's dtype, a constant, or None for an integer."""


def for_executable(executable: Executable, files: Files) -> dict[str, Any]:
    """The keyword arguments of a call of a loaded executable."""
    expected: dict[str, np.dtype[Any] | Fixed | None] = {}
    for argument in executable._contract.arguments:
        x = argument.expected
        fixed = Fixed(x) if isinstance(x, int) else x if isinstance(x, Fixed) else None
        expected[argument.name] = (
            _dtype(x.dtype, argument.is_complex) if isinstance(x, TensorType) else fixed
        )
    leaves = iter(_leaves(expected, executable._nesting, files))
    return {name: built(tree, leaves) for name, tree in executable._nesting.arguments.items()}


def for_exported(program: ExportedProgram, files: Files) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments of a call of an exported program. With no files, its example serves."""
    import torch
    from torch.export.graph_signature import ConstantArgument, InputKind

    from rushlight.frontend.torch import compat
    from rushlight.frontend.torch.export.nesting import PytreeNesting
    from rushlight.frontend.torch.export.sources import Exported
    from rushlight.frontend.torch.tensors import DTYPES, to_tensor

    if not files and any(program.example_inputs or ()):
        return (), {}
    nesting = PytreeNesting.of(Exported(program))
    expected: dict[str, np.dtype[Any] | Fixed | None] = {}
    nodes = program.graph.find_nodes(op="placeholder")
    inputs = zip(program.graph_signature.input_specs, nodes, strict=True)
    passed = [(spec.arg, node) for spec, node in inputs if spec.kind is InputKind.USER_INPUT]
    for name, (spec, node) in zip(nesting.leaf_names(), passed, strict=True):
        if isinstance(spec, ConstantArgument):
            expected[name] = Fixed(spec.value)
        else:
            x = compat.example_value(node)
            real = DTYPES.get(x.dtype.to_real()) if isinstance(x, torch.Tensor) else None
            expected[name] = None if real is None else _dtype(real, x.dtype.is_complex)
    if not files and (needed := [k for k, x in expected.items() if not isinstance(x, Fixed)]):
        raise InputError(
            f"the .pt2 file holds no example inputs: give input files for {', '.join(needed)}"
            " after its name"
        )
    leaves = _leaves(expected, nesting, files)
    tensors = [to_tensor(x) if isinstance(x, np.ndarray) else x for x in leaves]
    args, kwargs = program.call_spec.in_spec.unflatten(tensors)
    return args, kwargs


def for_inputs(dtypes: Mapping[str, DType], files: Files) -> dict[str, Any]:
    """The arrays by name, for a model whose inputs are tensors of these dtypes."""
    expected = {name: np.dtype(x.numpy) for name, x in dtypes.items()}
    leaves = _leaves(expected, Nesting(dict.fromkeys(dtypes), [*dtypes], None), files)
    return dict(zip(dtypes, leaves, strict=True))


def _dtype(real: DType, is_complex: bool) -> np.dtype[Any]:
    return np.result_type(real.numpy, np.complex64) if is_complex else np.dtype(real.numpy)


def _named(dtype: np.dtype[Any]) -> str:
    """A dtype's name: as in the Graph's text, if it has one there."""
    return str(next((x for x in DType if x.numpy == dtype), dtype))


def _leaves(expected: Expected, nesting: Nesting, files: Files) -> list[Any]:
    """A value for each leaf. A constant that no file gives is the one it was exported with."""
    unnamed, named = _gathered(files, expected)
    needed = [name for name, x in expected.items() if not isinstance(x, Fixed)]
    takes = f"the program takes {', '.join(needed) or 'no tensors'}"
    if unknown := [name for name in named if name not in expected]:
        raise InputError(
            f"{takes}, and no {unknown[0]}: use those names, or give .npy files in that order"
        )
    tops = {x: x if x in nesting.arguments else _argument_of(x) for x in expected}
    order = [x for top in nesting.positional for x in expected if tops[x] == top]
    # The keywords' order at export need not be that of the model's parameters, so it is not used.
    keywords = [name for name in needed if name not in order and name not in named]
    order += keywords if len(keywords) == 1 else []
    spare = max(0, len(unnamed) - sum(name in needed for name in order))
    constants = [name for name in order if name not in needed]
    order = [name for name in order if name not in constants[spare:]]
    if keywords[1:] and spare:
        raise InputError(
            f"the program takes {', '.join(keywords)} by name alone: save them with"
            f" np.savez(file, {', '.join(f'{name}=...' for name in keywords)})"
        )
    if len(unnamed) > len(order):
        raise InputError(f"{takes}, but the files give {len(unnamed)} arrays by position")
    for name, array in zip(order, unnamed, strict=False):
        if name in named:
            raise InputError(f"{name} is given twice, by position and by name")
        named[name] = array
    values = {name: x.value for name, x in expected.items() if isinstance(x, Fixed)}
    values |= {name: _value(name, array, expected[name]) for name, array in named.items()}
    if missing := [name for name in needed if name not in named]:
        raise InputError(f"the argument {missing[0]} is missing: {takes}, from files")
    return [values[name] for name in expected]


def _argument_of(leaf: str) -> str:
    """`cache` for `cache['keys'][0]`."""
    return re.split(r"[.\[]", leaf)[0]


def _gathered(files: Files, expected: Expected) -> tuple[list[Array], dict[str, Array]]:
    """The arrays by position, which `np.savez` calls arr_0, arr_1 and so on, and those by name."""
    unnamed: list[Array] = []
    named: dict[str, Array] = {}
    for path, found in files:
        if isinstance(found, np.ndarray):
            unnamed.append(found)
            continue
        rest = dict(found)
        for name in (f"arr_{k}" for k in range(len(found))):
            if name not in rest or name in expected:
                break
            unnamed.append(rest.pop(name))
        if repeated := sorted(named.keys() & rest.keys()):
            raise InputError(f"{path} gives {repeated[0]} again")
        named |= rest
    return unnamed, named


def _value(name: str, x: Array, expected: np.dtype[Any] | Fixed | None) -> Any:
    """An array of rank 0 stands for a Python value, and exact float32 for bfloat16."""
    if not isinstance(expected, np.dtype) and x.ndim == 0:
        return x.item()
    check_dtype(name, x)
    if not isinstance(expected, np.dtype) or x.dtype == expected:
        return x
    is_bfloat16 = expected == DType.bf16.numpy
    if not (is_bfloat16 and x.dtype == np.float32):
        raise InputError(
            f"{name} has the dtype {_named(x.dtype)}, but must have {_named(expected)}: save it as"
            f" x.astype({'ml_dtypes' if is_bfloat16 else 'np'}.{expected})"
        )
    with np.errstate(invalid="ignore", over="ignore"):
        narrow = x.astype(DType.bf16.numpy)
    if not np.array_equal(narrow.astype(np.float32), x, equal_nan=True):
        raise InputError(
            f"{name} has the dtype f32, with values that the program's bf16 cannot hold:"
            " round them first, with x.astype(ml_dtypes.bfloat16)"
        )
    return narrow
