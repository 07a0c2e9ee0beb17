"""The lazy device's compilation cache. The cache key is the target and `Recording.cache_key`, in
tape.py. After a miss, a step of the same structure serves if its guards admit the sizes."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from rushlight import pipeline
from rushlight.errors import UnsupportedError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.adapter import TorchAdapter, profiling
from rushlight.frontend.torch.calling import TracedCaller
from rushlight.frontend.torch.compat import for_lazy
from rushlight.frontend.torch.lazy.fitting import Fit
from rushlight.frontend.torch.lazy.floats import FloatInputs
from rushlight.frontend.torch.lazy.plans import Tracer
from rushlight.frontend.torch.lazy.replay import Replay, Structure, structure_of
from rushlight.frontend.torch.lazy.tape import Place, Recording
from rushlight.frontend.torch.rules.importer import import_for
from rushlight.frontend.torch.tensors import to_array
from rushlight.frontend.torch.trace.calls import CannotTraceError
from rushlight.frontend.torch.trace.recorder import raised_by_fake_kernel
from rushlight.ir.sizes import evaluate
from rushlight.ir.unsupported import list_of
from rushlight.runtime.buffers import BufferDevice
from rushlight.support.collector import compiling
from rushlight.support.dump import Dump
from rushlight.targets import registry
from rushlight.targets.protocol import Target

T = TypeVar("T")
_MOST_STRUCTURES, _MOST_KEYS, _MOST_VARIANTS = 512, 512, 12
_RELATIVES, _SHORTEST_COMMON_START = 8, 16


class CompiledStep:
    """One compilation, which serves the recordings of one structure that satisfy its guards."""

    def __init__(
        self, recording: Recording, tracer: Tracer, fit: Fit, floats: FloatInputs, target: Target
    ) -> None:
        dump, self.floats = Dump(), floats
        replay, symbols = Replay(recording, tracer, fit, floats), tracer.symbols
        updated = [*recording.updated, *recording.zeros]
        closed = replay.close([*map(replay.alias, recording.outputs)], updated)
        dump.stage("aten", closed.trace)
        graph, left = import_for(target, closed, tracer.recorder)
        if len(left) > sum(len(entry.plan.fallbacks) for entry in recording.entries):
            raise CannotTraceError(f"with symbolic sizes, it cannot compile:{list_of(left)}")
        weights = frozenset(k for k, x in enumerate(recording.inputs) if x.cell.is_weight)
        layout = replace(closed.signature.layout(graph), weights=weights)
        code = pipeline.compile_graph(graph, layout, target, dump)
        self._caller = TracedCaller(
            code, graph, closed, fit.examples, symbols, device=target.device
        )
        self._place = TorchAdapter().on(target.device).place
        self._uploads = target.device.holds_tensors
        self._memory = target.device if isinstance(target.device, BufferDevice) else None
        self._sizes, self._free = fit.sizes, fit.free
        self._originals = [symbols.originals[symbol] for symbol in fit.free]
        guards = compat.guards_of(symbols.shape_env) if fit.free else []
        self._guards = [x for x in dict.fromkeys(guards) if not symbols.depends_on_data(x)]
        seeds = sum(entry.plan.draws for entry in recording.entries)
        scalars = (
            torch.empty(len(floats), dtype=torch.float64),
            torch.empty(seeds, dtype=torch.int64),
        )
        self._floats, self._seeds = (x.numpy() for x in scalars)
        self._tables, self._scalars = scalars, [*scalars[0], *scalars[1]]

    def values(self, numbers: Sequence[int]) -> list[int] | None:
        """The values of the step's symbols, or None if these integers break its guards."""
        bound = {symbol: numbers[k] for symbol, k in self._free.items()}
        if not all(symbol.low <= value <= symbol.high for symbol, value in bound.items()):
            return None
        if any(evaluate(x, bound) != n for x, n in set(zip(self._sizes, numbers, strict=True))):
            return None
        values = dict(zip(self._originals, bound.values(), strict=True))
        try:
            holds = all(compat.evaluate(guard, values) for guard in self._guards)
        except ZeroDivisionError:
            return None
        return list(bound.values()) if holds else None

    def run(self, recording: Recording, values: Sequence[int]) -> Iterator[None]:
        """Run the step, yielding wherever it can pause. If it raises, no cell has changed."""
        self._floats[:] = self.floats.values(recording)
        if len(self._seeds):
            self._seeds[:] = [x.seed for x in recording.entries if x.seed is not None]
        zeros = {place: self._empty(place.meta).zero_() for place in recording.zeros}
        if self._memory and self._caller.gives_buffers:
            return self._run_on_buffers(self._memory, recording, values, zeros)
        for place in recording.inputs if self._memory else ():
            if place.cell.buffer:
                place.real()
        inputs: list[Any] = [zeros.get(place, place.cell.data) for place in recording.inputs]
        scalars = self._scalars
        if self._uploads:
            tables = (
                x.to(self._place, non_blocking=True, copy=True) for x in self._tables if len(x)
            )
            scalars = [x for table in tables for x in table.unbind()]
        with profiling():
            results = yield from self._caller.run_pausing(values, inputs + scalars)
        for place, result in zip(recording.outputs, results, strict=True):
            x = place.layout.meta
            if result.stride() != x.strides and all(type(size) is int for size in x.shape):
                result = self._empty(x).copy_(result)
            place.cell.data = result
        for place, data in zeros.items():
            place.cell.data = data
        for place in recording.updated if self._memory else ():
            place.cell.buffer = None

    def _run_on_buffers(
        self,
        memory: BufferDevice,
        recording: Recording,
        values: Sequence[int],
        zeros: dict[Place, torch.Tensor],
    ) -> None:
        """Whatever the target takes or makes stays in its memory, and leaves the host's."""
        inputs = {
            x.cell: x.cell.buffer or memory.buffer(to_array(zeros[x] if x in zeros else x.real()))
            for x in recording.inputs
        }
        scalars = [
            memory.buffer(table[k, ...].copy())
            for table in (self._floats, self._seeds)
            for k in range(len(table))
        ]
        with profiling():
            results = self._caller.run_on_buffers(values, [*inputs.values(), *scalars])
        made = zip((x.cell for x in recording.outputs), results, strict=True)
        written = {x.cell for x in (*recording.updated, *zeros)}
        for cell, buffer in (*inputs.items(), *made):
            if buffer.array is None or cell in written or not cell.has_value:
                cell.data, cell.buffer = None, buffer

    def _empty(self, meta: Any) -> torch.Tensor:
        return torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=self._place)


@dataclass
class _Family:
    """The steps of one structure, and the integers of each recording that caused a compilation."""

    history: list[list[tuple[int, ...]]]
    steps: list[tuple[Any, CompiledStep]] = field(default_factory=list)
    shares_floats: bool = True


def _lru_put(table: OrderedDict[Any, T], key: Any, value: T, most: int) -> T:
    table[key] = value
    table.move_to_end(key)
    if len(table) > most:
        table.popitem(last=False)
    return value


class StepCache:
    def __init__(self) -> None:
        self._by_key: OrderedDict[Any, tuple[CompiledStep, list[int]]] = OrderedDict()
        self._families: OrderedDict[Structure, _Family] = OrderedDict()

    def find(
        self, recording: Recording, tracer: Tracer, target: tuple[str | None, str]
    ) -> tuple[CompiledStep, list[int], bool]:
        """The step, its symbols' values, and whether it had to be compiled. `target` is a name and
        a device."""
        key = target, recording.cache_key()
        if (found := self._by_key.get(key)) and found[0].floats.serve(recording):
            return *found, False
        structure, numbers = structure_of(recording)
        family = self._families.get(structure) or _Family(self._inherited(structure, numbers))
        _lru_put(self._families, structure, family, _MOST_STRUCTURES)
        flat = [*itertools.chain(*numbers)]
        for its_target, step in family.steps:
            if not step.floats.serve(recording):
                family.shares_floats = False
            elif its_target == target and (values := step.values(flat)) is not None:
                return *_lru_put(self._by_key, key, (step, values), _MOST_KEYS), False
        family.history = [*family.history[-_MOST_VARIANTS:], numbers]
        floats = FloatInputs(recording, family.shares_floats)
        step, values = _compiled(recording, tracer, family.history, floats, registry.find(*target))
        family.steps = [*family.steps[-_MOST_VARIANTS:], (target, step)]
        return *_lru_put(self._by_key, key, (step, values), _MOST_KEYS), True

    def _inherited(
        self, structure: Structure, numbers: list[tuple[int, ...]]
    ) -> list[list[tuple[int, ...]]]:
        """A history borrowed from a step that starts alike, as SGD's first two do."""

        def common(other: Structure) -> int:
            pairs = enumerate(zip(structure, other, strict=False))
            return next((k for k, (ours, theirs) in pairs if ours != theirs), 0)

        recent = itertools.islice(reversed(self._families), _RELATIVES)
        nearest = max(recent, key=common, default=())
        if (length := common(nearest)) < max(_SHORTEST_COMMON_START, len(structure) // 4):
            return []
        return [theirs[:length] + numbers[length:] for theirs in self._families[nearest].history]


@compiling()
def _compiled(
    recording: Recording,
    tracer: Tracer,
    history: list[list[tuple[int, ...]]],
    floats: FloatInputs,
    target: Target,
) -> tuple[CompiledStep, list[int]]:
    rows = [[*itertools.chain(*numbers)] for numbers in history]
    if any(row != rows[-1] for row in rows):
        own = Tracer()  # The guards that it gathers must be this step's alone.
        try:
            with for_lazy.quiet_fakes():
                step = CompiledStep(recording, own, Fit(own.symbols, rows), floats, target)
        except Exception as error:
            # Some rules, and some of PyTorch's fake kernels, take no symbolic sizes.
            if not (isinstance(error, CannotTraceError) or raised_by_fake_kernel(error)):
                raise
        else:
            if (values := step.values(rows[-1])) is not None:
                return step, values
    try:
        return CompiledStep(recording, tracer, Fit(tracer.symbols, rows[-1:]), floats, target), []
    except CannotTraceError as error:
        raise UnsupportedError(f"the lazy device cannot compile this step: {error}") from None
