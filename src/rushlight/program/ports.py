"""`Executable.signature`: the names, dtypes and symbolic shapes of what it takes and gives."""

from __future__ import annotations

from typing import NamedTuple

from rushlight.ir import TensorType
from rushlight.runtime.contract import Argument, Contract
from rushlight.runtime.nesting import Nesting
from rushlight.runtime.signature import Fixed, NumberResult, Result, Signature

_PYTHON_TYPES = {"b": "bool", "f": "float"}


class Port(NamedTuple):
    """One leaf of the arguments or of the results."""

    name: str
    dtype: str
    """NumPy's name for a tensor's dtype, or the name of a Python value's type."""
    shape: tuple[int | str, ...] | None
    """None unless it is a tensor. A size that varies is text, such as "2*batch"."""

    def __str__(self) -> str:
        sizes = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.name}: {self.dtype}{sizes}"


class Ports(NamedTuple):
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]

    def __str__(self) -> str:
        return " -> ".join(f"({', '.join(map(str, side))})" for side in self)


def ports(signature: Signature, contract: Contract, nesting: Nesting) -> Ports:
    numbers = contract.numbers.outputs[len(contract.numbers.unbacked_symbols()) :]

    def result(name: str, x: Result) -> Port:
        if isinstance(x, Fixed):
            return Port(name, type(x.value).__name__, None)
        if isinstance(x, NumberResult):
            return _number(name, numbers[x.position].type)
        spec = x.view or (signature.outputs if x.fresh else signature.inputs)[x.position]
        return (
            _number(name, spec.type) if x.as_number else _tensor(name, spec.type, spec.is_complex)
        )

    results = map(result, nesting.result_names(), signature.results)
    return Ports((*map(_argument, contract.arguments),), (*results,))


def _argument(x: Argument) -> Port:
    if isinstance(x.expected, TensorType):
        return _tensor(x.name, x.expected, x.is_complex)
    return Port(
        x.name, type(x.expected.value).__name__ if isinstance(x.expected, Fixed) else "int", None
    )


def _number(name: str, type: TensorType) -> Port:
    return Port(
        name,
        "float" if type.dtype.is_float else _PYTHON_TYPES.get(type.dtype.numpy.kind, "int"),
        None,
    )


def _tensor(name: str, type: TensorType, is_complex: bool) -> Port:
    dtype = f"complex{16 * type.dtype.bytes}" if is_complex else type.dtype.numpy_name
    shape = type.shape[: type.rank - is_complex]
    return Port(name, dtype, tuple(n if isinstance(n, int) else str(n) for n in shape))
