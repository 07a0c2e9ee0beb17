"""Reads an `ExportedProgram` into our own trace and Graph, with copies of its weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from rushlight.errors import UnsupportedError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import for_export
from rushlight.frontend.torch.export.guards import declared_symbols
from rushlight.frontend.torch.export.nesting import PytreeNesting
from rushlight.frontend.torch.export.snapshots import Traced, copied
from rushlight.frontend.torch.export.sources import Exported
from rushlight.frontend.torch.rules import RULES
from rushlight.frontend.torch.trace.aliasing import Alias
from rushlight.frontend.torch.trace.calls import leaves
from rushlight.frontend.torch.trace.capture import Capture, beyond_limits
from rushlight.frontend.torch.trace.recorder import Recorder
from rushlight.frontend.torch.trace.subclasses import Unwrapped, named_parts, unwrapped
from rushlight.frontend.torch.trace.symbols import Symbols
from rushlight.ir import Array
from rushlight.ir.unsupported import list_of
from rushlight.program.snapshot import Snapshot
from rushlight.runtime.borrowing import has_memory, has_own_kernels, math_bits
from rushlight.support.collector import compiling
from rushlight.support.dump import Dump

_HELD = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


@compiling()
def take_snapshot(exported: Exported, keep: Collection[compat.OpOverload], dump: Dump) -> Snapshot:
    program = exported.program
    if excess := beyond_limits(program.graph_module):
        raise UnsupportedError(f"Rushlight cannot export {excess.what}")
    dump.stage("fx", program.graph)
    examples = [*map(compat.example_value, program.graph.find_nodes(op="placeholder"))]
    if (shape_env := compat.shape_env_of(examples)) is not None:
        shape_env = for_export.own_shape_env(shape_env)
    for size in (size for x in examples if isinstance(x, torch.Tensor) for size in x.shape):
        if isinstance(size, torch.SymInt):
            for_export.assume_at_least_two(compat.in_shape_env(size, shape_env))
    symbols = Symbols(shape_env, declared_symbols(program, shape_env))
    made = leaves([*map(compat.example_value, program.graph.nodes)])
    gpus = (x.device for x in made if isinstance(x, torch.Tensor) and x.is_cuda)
    recorder = Recorder(symbols, {*RULES, *keep}, next(gpus, compat.CPU))
    with for_export.without_libraries(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        return _Reader(exported, examples, recorder).snapshot(keep, dump)


def _held_tensors(exported: Exported) -> dict[int, tuple[str, torch.Tensor]]:
    """The parameters, buffers and constants, by the positions of their placeholders."""
    program = exported.program
    stored: dict[Any, Any] = {**program.constants, **program.state_dict}
    tensors = {name: exported.on_meta.get(id(x), x) for name, x in stored.items()}
    found = {}
    for k, spec in enumerate(program.graph_signature.input_specs):
        if spec.kind in _HELD:
            found[k] = str(spec.target), tensors[spec.target]
        elif spec.kind is not InputKind.USER_INPUT:
            kind = spec.kind.name.lower()
            raise UnsupportedError(f"Rushlight cannot export {spec.arg.name}, a {kind}")
    return found


def _ties(held: Mapping[int, tuple[str, torch.Tensor]]) -> dict[int, int]:
    first: dict[Any, int] = {}
    keys = {k: tuple(_identity(*x) for x in _parts(*pair)) for k, pair in held.items()}
    return {k: j for k, key in keys.items() if (j := first.setdefault(key, k)) != k}


def _parts(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    return [*named_parts(name, unwrapped(tensor))]


def _identity(name: str, x: torch.Tensor) -> Any:
    """A key that is equal for tensors that show the same memory in the same way."""
    if x.is_meta:
        return id(x)
    if not ((x.is_cpu or x.is_cuda) and compat.is_strided(x)) or has_own_kernels(x):
        raise UnsupportedError(
            f"Rushlight cannot export {name}: it is not dense data on the CPU or a GPU"
        )
    has_memory(name, x)
    return x.data_ptr(), x.dtype, x.shape, x.stride(), math_bits(x)


class _Reader:
    def __init__(self, exported: Exported, examples: Sequence[Any], recorder: Recorder) -> None:
        self._exported, self._program = exported, exported.program
        self._held = _held_tensors(exported)
        ties, examples = _ties(self._held), [*examples]
        for k, (_, x) in self._held.items():
            if compat.is_traceable_wrapper_subclass(x):  # A loaded program's example is plain.
                examples[k] = x
        with ThreadPoolExecutor(1) as pool:  # The weights are copied while the graph is read.
            untied = (pair for k, pair in self._held.items() if k not in ties)
            self._copies = {id(x): pool.submit(copied, x) for y in untied for _, x in _parts(*y)}
            module = self._program.graph_module
            self._capture = Capture(module, examples, recorder, tied=ties, by_value=True)
        if self._capture.obstacles:
            raise UnsupportedError(f"Rushlight cannot export:{list_of(self._capture.obstacles)}")
        self._leaves = [x for k, x in enumerate(self._capture.inputs) if k not in self._held]
        for x in (*self._leaves, *self._capture.results):
            if isinstance(x, Unwrapped):
                raise UnsupportedError(
                    f"Rushlight cannot export a model that takes or returns a"
                    f" {x.subclass.type.__name__}: pass the plain tensors within it"
                )
        self._arguments = [x.argument or 0 for x in self._leaves if isinstance(x, Alias)]

    def _user_results(self) -> list[Any]:
        """The model's results. The mutations that a functionalised program returns are applied."""
        signature, functionaliser = self._program.graph_signature, self._capture.functionaliser
        inputs = zip(signature.input_specs, self._capture.inputs, strict=True)
        named = {(x.kind is InputKind.USER_INPUT, x.target or x.arg.name): a for x, a in inputs}
        results, writes = [], list(self._capture.assignments)
        for spec, result in zip(signature.output_specs, self._capture.results, strict=True):
            if spec.kind in (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT):
                results.append(result)
            elif spec.kind.name.endswith("_MUTATION"):
                target = named[spec.kind is OutputKind.USER_INPUT_MUTATION, spec.target]
                writes.append((target, functionaliser.copy(result)))
            else:
                raise UnsupportedError(f"Rushlight cannot export a {spec.kind.name.lower()} result")
        written = {target.storage for target, _ in writes}  # These writes do not reach the results.
        results = [
            functionaliser.copy(x) if isinstance(x, Alias) and x.storage in written else x
            for x in results
        ]
        for target, value in writes:
            functionaliser.assign(target, value)
        return results

    def _tensors(self) -> dict[int, tuple[list[str], torch.Tensor]]:
        """The model's own tensors, by their positions among the trace's inputs."""
        found: dict[int, tuple[list[str], torch.Tensor]] = {}
        for k, pair in self._held.items():
            aliases = named_parts("", self._capture.inputs[k])
            for (name, tensor), (_, alias) in zip(_parts(*pair), aliases, strict=True):
                found.setdefault(alias.argument, ([], tensor))[0].append(name)
        first = len(found) + len(self._arguments)
        for k, tensor in enumerate(self._capture.attributes):
            found[first + k] = [f"attribute_{k}"], tensor
        return found

    def _array(self, tensor: torch.Tensor) -> Array:
        copying = self._copies.get(id(tensor))
        return copying.result() if copying else copied(tensor)

    def snapshot(self, keep: Collection[compat.OpOverload], dump: Dump) -> Snapshot:
        nesting = PytreeNesting.of(self._exported)
        traced = Traced(
            self._capture,
            dict(zip(nesting.leaf_names(), self._leaves, strict=True)),
            self._tensors(),
            self._user_results(),
            nesting,
            for_export.exported_guards(self._program),
            self._exported.saw_layout,
            self._program.example_inputs,
        )
        return traced.snapshot(keep, dump, self._array)
