"""`Program`, which `rushlight.export` makes. It knows no framework."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from rushlight.errors import InputError
from rushlight.ir import Graph
from rushlight.passes.simplify import simplify
from rushlight.program import mlir
from rushlight.program.entry import entry_graph
from rushlight.program.options import Options
from rushlight.program.snapshot import Snapshot
from rushlight.runtime.contract import describe
from rushlight.runtime.devices import HOST
from rushlight.runtime.signature import Fixed, TensorResult
from rushlight.support.collector import compiling
from rushlight.support.dump import Dump
from rushlight.support.files import output_path
from rushlight.support.formats import warn_if_misnamed
from rushlight.targets import registry

if TYPE_CHECKING:
    from rushlight.program.executable import Executable


class Program:
    """A model's computation and weights, as they were at export. It prints as its Graph."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def __str__(self) -> str:
        return str(simplify(entry_graph(self._snapshot)))

    def specialize(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program with every size fixed to those of these arguments. Weights are shared."""
        contract, leaves = self._snapshot.contract, self._snapshot.nesting.flatten(args, kwargs)
        described, *_ = describe(self._snapshot.adapter, contract, leaves)
        return Program(self._snapshot.fixed(contract.check(described)[0]))

    def _checked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arguments' leaves, in the graph's order."""
        self.specialize(*args, **kwargs)
        return self._snapshot.nesting.flatten(args, kwargs)

    def _with_constants(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """`kwargs`, with the exported value of each constant argument that the call leaves out."""
        nesting = self._snapshot.nesting
        left = nesting.arguments.keys() - {*nesting.positional[: len(args)]}
        omitted = (x for x in self._snapshot.contract.arguments if x.name in left)
        constants = {x.name: x.expected.value for x in omitted if isinstance(x.expected, Fixed)}
        return {**constants, **kwargs}

    @compiling()
    def quantize(
        self, scheme: str, calibration: Iterable[Any] | None = None, skip: Iterable[str] = ()
    ) -> Program:
        """The program with narrow weights: "w8", "w4", or "w8a8", which has 8-bit activations too.

        Those are scaled at run time, or else by fixed scales that suit `calibration`, an iterable
        of tuples of arguments. `skip` has patterns of the names of weights to leave as they are.
        """
        from rushlight.program.quantising import quantised

        patterns = [skip] if isinstance(skip, str) else [*(skip or ())]
        if not all(isinstance(x, str) for x in patterns):
            raise InputError("skip takes patterns of weights' names, which are strings")
        if calibration is not None and not isinstance(calibration, Iterable):
            raise InputError(f"calibration must be an iterable, not {type(calibration).__name__}")
        samples = None if calibration is None else map(self._sample, calibration)
        return Program(quantised(self._snapshot.with_values("quantise"), scheme, samples, patterns))

    def _sample(self, given: Any) -> list[Any]:
        """The leaves of one item of a calibration: arguments by position, or by name."""
        if not isinstance(given, tuple | list | Mapping):
            kind = type(given).__name__
            raise InputError(
                f"each item of the calibration must be a tuple of arguments, not {kind}"
            )
        args, kwargs = ((), given) if isinstance(given, Mapping) else (given, {})
        return self._snapshot.nesting.flatten(args, self._with_constants(args, kwargs))

    @overload
    def to_mlir(self, dialect: str, *, version: None = None, **options: Any) -> str: ...

    @overload
    def to_mlir(self, dialect: str, *, version: str, **options: Any) -> bytes: ...

    def to_mlir(self, dialect: str, **options: Any) -> str | bytes:
        """A module in "linalg", "stablehlo", "tosa" or "torch", with the weights in it.

        It is text, or with a `version` of StableHLO the bytes of a portable artifact.
        """
        return mlir.to_module(self._snapshot, dialect, with_weights=True, settings=options)

    def save_mlir(self, path: str | os.PathLike[str], dialect: str, **options: Any) -> None:
        """Write a module whose weights are arguments, and them to a .safetensors beside it.

        A .safetensors file that Rushlight did not write is never replaced.
        """
        mlir.save(self._snapshot, output_path(path), dialect, options)
        content = ("MLIR bytecode", ".mlirbc") if options.get("version") else ("MLIR text", ".mlir")
        warn_if_misnamed(Path(path), *content, stacklevel=2)

    @compiling()
    def save_object(self, path: str | os.PathLike[str], cpu: str | None = None) -> None:
        """Write an object file for this processor or a named one, and a C header beside it.

        A header that Rushlight did not write is never replaced.
        """
        from rushlight.program import object_file

        object_file.save(self._snapshot.with_values("compile"), output_path(path), cpu)
        warn_if_misnamed(Path(path), "an object file", ".o", ".obj", stacklevel=3)

    def compile(
        self, target: str | None = None, fallback: str = "error", *, device: Any = None
    ) -> Executable:
        """The fallback is "error", "warn" or "allow", as for `torch.compile`.

        The device is "cpu", "cuda" or such as "cuda:1". By default it is where the examples'
        tensors lay, if the target runs there, and the target is the device's own.
        """
        return self._compile(target, fallback, Dump(), device)

    @compiling()
    def _compile(
        self, target: str | None, fallback: str, dump: Dump, device: Any = None
    ) -> Executable:
        # Writing MLIR needs none of this, and LLVM is slow to load.
        from rushlight.program.executable import Executable
        from rushlight.program.module import build

        snapshot = self._snapshot.with_values("compile").with_known_zeros()
        options = Options.parse(
            None, {"fallback": fallback} | ({} if target is None else {"target": target})
        )
        if device is None:
            device = snapshot.device if registry.runs_on(target, snapshot.device) else HOST.name
        chosen = registry.find(target, registry.checked_device(device))
        options.report(snapshot.externs, whole_graph=False)
        if not chosen.has_doubles:
            snapshot = snapshot.without_doubles(keeps_scalars=True)
        signature, whole = snapshot.signature, snapshot.graph
        fresh, adapter = len(signature.outputs), snapshot.adapter.on(chosen.device)
        values = sum(isinstance(result, TensorResult) for result in signature.results)
        outputs = whole.outputs[:fresh] + whole.outputs[fresh + values :]
        graph = Graph.of(whole.symbols, whole.inputs, outputs, whole.effects)
        state, weights = ([x.array for x in side] for side in (snapshot.state, snapshot.weights))
        module = build(graph, signature, weights, chosen, adapter.threads(), dump)
        return Executable(module, signature, snapshot.contract, snapshot.nesting, state, adapter)
