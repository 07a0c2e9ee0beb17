"""Calls the code compiled from a trace, for `torch.compile` and lazy steps.

Their guards have already checked the arguments' sizes, so this reads the symbols from them and
goes on to the shared call path, `runtime.calling`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

import torch

from rushlight.errors import InputError, InternalError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.adapter import GpuAdapter, TorchAdapter, dtype_of
from rushlight.frontend.torch.overlap import lie_apart
from rushlight.frontend.torch.trace.closing import ClosedTrace
from rushlight.frontend.torch.trace.symbols import Scalar, Symbols
from rushlight.ir import Expr, Graph, Size, Symbol
from rushlight.ir.effects import SEED
from rushlight.ir.shapes import may_overlap_itself, span_of
from rushlight.ir.sizes import evaluate, known_le
from rushlight.ir.sizes import symbols as symbols_of
from rushlight.runtime.borrowing import addresses_of, has_own_kernels
from rushlight.runtime.buffers import Buffer
from rushlight.runtime.calling import BoundCall, Caller, Numbers
from rushlight.runtime.compiled import CompiledGraph, check_preconditions
from rushlight.runtime.devices import HOST, Device
from rushlight.runtime.signature import Signature, TensorResult

Reader = Callable[[Sequence[Any]], Any]
Prepare = Callable[[Sequence[torch.Tensor], Sequence[int]], Any]
"""From a call's tensors and their addresses, to what holds the `addresses` of prepared weights."""


class OutOfReachError(Exception):
    """This call needs memory that the compiled code cannot see. Nothing has been run."""


def symbol_readers(examples: Sequence[Any]) -> dict[Any, Reader]:
    """For each sympy symbol that a call's arguments give away, how to read it from them."""
    readers: dict[Any, Reader] = {}

    def offer(number: Any, reader: Reader) -> None:
        if isinstance(number, torch.SymInt | torch.SymFloat):
            for expression in compat.spellings(number):
                if expression.is_Symbol:
                    readers.setdefault(expression, reader)

    def read(position: int, method: Callable[..., Any], *args: int) -> Reader:
        return lambda arguments: method(arguments[position], *args)

    for position, example in enumerate(examples):
        offer(example, operator.itemgetter(position))
    tensors = [(k, x) for k, x in enumerate(examples) if isinstance(x, torch.Tensor)]
    for position, example in tensors:
        offer(compat.item_of_scalar_input(example), read(position, torch.Tensor.item))
    for method in (torch.Tensor.size, torch.Tensor.stride):
        for position, example in tensors:
            for axis in range(example.dim()):
                offer(method(example, axis), read(position, method, axis))
    return readers


def _reader_of(expression: Any, readers: dict[Any, Reader], convert: type) -> Reader:
    if expression in readers:
        return readers[expression]
    free = list(expression.free_symbols)
    if not all(symbol in readers for symbol in free):
        raise InternalError(f"no argument gives the value of {expression}")

    @functools.lru_cache(maxsize=256)
    def work_out(*values: Any) -> Any:
        return convert(compat.evaluate(expression, dict(zip(free, values, strict=True))))

    return lambda args: work_out(*(readers[symbol](args) for symbol in free))


def _number_reader(x: Expr | Scalar, readers: dict[Any, Reader]) -> Expr | Reader:
    if isinstance(x, Expr):
        return x
    kind = float if isinstance(x.number, torch.SymFloat) else bool
    return _reader_of(x.expression, readers, kind)


def _spans(graph: Graph, signature: Signature) -> list[tuple[Size, Size]]:
    """Each input's count of elements, and the bytes that they span. Zeros if nothing uses them."""
    results = (x for x in signature.results if isinstance(x, TensorResult))
    touched = {x.position for x in results if x.view and not x.fresh} | {*signature.mutated}
    used = graph.used_values()
    touched |= {k for k, value in enumerate(graph.inputs) if value in used}
    return [
        (x.type.count, x.bytes_spanned) if k in touched and 0 not in x.type.shape else (0, 0)
        for k, x in enumerate(signature.inputs)
    ]


class _TracedCall(BoundCall):
    """Adds what it takes to check quickly that a call's tensors can be used where they lie."""

    def __init__(self, caller: Caller, bound: dict[Symbol, int], spans: Any, places: Any) -> None:
        super().__init__(caller, bound)
        self.places = places
        """The device of each tensor."""
        lengths = (
            n if type(n) is int else evaluate(count, bound) and evaluate(n, bound)
            for count, n in spans
        )
        self.spans = [*enumerate(lengths)]
        """Each tensor's position, and how many bytes the code may touch from its address on."""

    @functools.cached_property
    def forms(self) -> list[tuple[Any, ...]]:
        pairs = zip(self.inputs, self.places, strict=True)
        return [(dtype_of(x), x.shape, x.strides, place, *x.math_bits) for x, place in pairs]

    def conform(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether tensors that have memory also have the layouts that the code was compiled for."""
        return self.forms == [
            (x.dtype, x.shape, x.stride(), x.device, x.is_conj(), x.is_neg())
            for x in tensors
            if not (x.is_nested or has_own_kernels(x))
        ]

    @functools.cached_property
    def lengths(self) -> list[int] | None:
        """The bytes that each tensor spans. None if a mutated one may overlap itself."""
        written = (self.inputs[k] for k in self._signature.mutated)
        if any(may_overlap_itself(x.shape, x.strides) for x in written):
            return None
        return [span_of(x.shape, x.strides) * dtype_of(x).itemsize for x in self.inputs]


class TracedCaller:
    """`given` are symbols whose values `run` is handed, since no argument shows them."""

    def __init__(
        self,
        code: CompiledGraph,
        graph: Graph,
        closed: ClosedTrace,
        examples: Sequence[Any],
        symbols: Symbols,
        given: Sequence[Symbol] = (),
        prepare: Prepare | None = None,
        device: Device = HOST,
    ) -> None:
        signature, self._reaches, self._prepare = closed.signature, closed.reaches, prepare
        self._adapter, self._device = TorchAdapter().on(device), device
        self._caller = Caller(code, signature, self._adapter)
        self._places = [compat.CPU if x.on_host else self._adapter.place for x in signature.inputs]
        self._on_host = [k for k, x in enumerate(signature.inputs) if x.on_host]
        self._preconditions, self._spans = graph.preconditions(), _spans(graph, signature)
        self.mutated = signature.mutated
        sizes = [*closed.numbers, *(x.room for x in closed.reaches)]
        sizes += [size for x in (*signature.outputs, *signature.views()) for size in x.sizes]
        needed = {s for size in sizes if isinstance(size, Expr) for s in size.symbols}
        read = list({*needed, *code.symbols} - {*given, *code.unbacked, SEED})
        readers = symbol_readers(examples)
        self._symbols = [*read, *given]
        self._divisors = [x for x in symbols.divisors if symbols_of(x) <= {*self._symbols}]
        self._readers = [_reader_of(symbols.originals[symbol], readers, int) for symbol in read]
        self._results = [_number_reader(x, readers) for x in closed.numbers]
        self._bind = functools.lru_cache(maxsize=256)(self._bound)

    def _bound(self, *values: int) -> _TracedCall:
        bound = dict(zip(self._symbols, values, strict=True))
        if any(evaluate(divisor, bound) == 0 for divisor in self._divisors):
            raise ZeroDivisionError("integer division or modulo by zero")
        check_preconditions(self._preconditions, bound)
        return _TracedCall(self._caller, bound, self._spans, self._places)

    def _call_for(self, args: Sequence[Any], given: Sequence[int] = ()) -> _TracedCall:
        return self._bind(*[read(args) for read in self._readers], *given)

    def _numbers(self, args: Sequence[Any], bound: Mapping[Symbol, int]) -> list[Any]:
        return [evaluate(x, bound) if isinstance(x, Expr) else x(args) for x in self._results]

    def have_memory(self, args: Sequence[Any], tensors: list[torch.Tensor]) -> bool:
        """Dynamo's guards check sizes and strides, but not that there is memory behind them."""
        return addresses_of(tensors, self._call_for(args).spans) is not None

    def surely_apart(self, args: Sequence[Any], tensors: list[torch.Tensor]) -> bool:
        lengths = self._call_for(args).lengths
        return lengths is not None and lie_apart(map(torch.Tensor.data_ptr, tensors), lengths)

    def shortcut(
        self, positions: Sequence[int], general: Callable[..., Any], guarded: bool
    ) -> Callable[..., Any]:
        """What `general` does, in as few steps as can be, for the commonest graphs and calls.

        The tensors are the arguments at these positions. A call goes to `general` if one of them
        lacks the memory that it shows, or may overlap one that is written to, or, unless it
        is `guarded`, has another layout.
        """
        caller = self._caller
        is_special = self._reaches or caller.code.unbacked or caller.seed_place is not None
        if is_special or isinstance(self._adapter, GpuAdapter):
            return general
        run, readers, threads = caller.code.run, self._readers, torch.get_num_threads
        prepare, written = self._prepare, [positions[k] for k in self.mutated]

        @functools.lru_cache(maxsize=256)
        def bind(*values: int) -> tuple[Any, ...]:
            x = self._bind(*values)
            spans = [(positions[k], n) for k, n in x.spans]
            return x, x.sizes, x.allocators, spans, x.lengths if written else []

        def call(*args: Any) -> Any:
            if compat.is_observed():
                return general(*args)
            bound, sizes, allocators, spans, lengths = (
                bind(*[read(args) for read in readers]) if readers else bind()
            )
            addresses, fresh = addresses_of(args, spans), []
            if addresses is None or (written and not (lengths and lie_apart(addresses, lengths))):
                return general(*args)
            if not (guarded or bound.conform([args[k] for k in positions])):
                return general(*args)
            if prepare:
                prepared = prepare([args[k] for k in positions], addresses)
                addresses += prepared.addresses
            for allocate in allocators:
                fresh.append(tensor := allocate())
                addresses.append(tensor.data_ptr())
            try:
                run(sizes, addresses, threads())
            finally:
                if written:
                    torch.autograd.graph.increment_version([args[k] for k in written])
            if caller.returns_outputs:
                return fresh
            numbers = functools.partial(self._numbers, args)
            return caller.results(bound, [args[k] for k in positions], fresh, numbers)

        return call

    def consuming(
        self, positions: Sequence[int], general: Callable[..., Any]
    ) -> Callable[[list[Any]], Any]:
        """What `general` does, for a backward pass. It empties the list of arguments, so that each
        saved tensor is freed after its last use, and it allocates each gradient when it is due."""
        caller, signature = self._caller, self._caller.signature
        moves = self._on_host or caller.host_outputs
        if self._reaches or caller.code.unbacked or self.mutated or self._prepare or moves:
            return lambda args: general(*args)
        lent = {
            x.position for x in signature.results if isinstance(x, TensorResult) and not x.fresh
        }

        def call(args: list[Any]) -> Any:
            bound, tensors = self._call_for(args), [args[k] for k in positions]
            is_plain = not compat.is_observed() and addresses_of(tensors, bound.spans) is not None
            if not (is_plain and bound.conform(tensors)):
                return general(*args)
            numbers, kept = self._numbers(args, bound.bound), [None] * len(tensors)
            for k in lent:
                kept[k] = tensors[k]
            args.clear()
            fresh = caller.code.run_lean(
                caller.sizes(bound), tensors, bound, torch.get_num_threads()
            )
            return caller.results(bound, kept, fresh, lambda _: numbers)

        return call

    def run_unguarded(
        self, run: Callable[..., Any], args: Sequence[Any], tensors: list[torch.Tensor]
    ) -> Any:
        """`run`, for tensors that no guard has checked. Those with other layouts are copied."""
        call = self._call_for(args)
        if addresses_of(tensors, call.spans) is not None and call.conform(tensors):
            return run(args, tensors)
        if not all(compat.is_strided(x) and not has_own_kernels(x) for x in tensors):
            raise OutOfReachError("a tensor that is not plain memory")
        wanted = [x if span else None for x, (_, span) in zip(call.inputs, call.spans, strict=True)]
        for tensor, x, place in zip(tensors, wanted, self._places, strict=False):
            if x and (tensor.dtype, tensor.shape, tensor.device) != (dtype_of(x), x.shape, place):
                raise InputError(
                    f"expected {dtype_of(x)}{list(x.shape)} on {place},"
                    f" not {tensor.dtype}{list(tensor.shape)} on {tensor.device}"
                )
        return self._caller.with_layouts(wanted, tensors, functools.partial(run, args))

    def _begin(
        self, args: Sequence[Any], tensors: list[torch.Tensor], given: Sequence[int] = ()
    ) -> tuple[tuple[_TracedCall, list[torch.Tensor], list[Any], Numbers], object]:
        """The arguments for the shared call path, and what keeps any prepared weights alive."""
        call = self._call_for(args, given)
        for reach in self._reaches:
            moved = reach.starts_its_storage and tensors[reach.argument].storage_offset()
            if moved or evaluate(reach.room, call.bound) < 0:
                raise OutOfReachError("as_strided that reaches beyond its operand")
        addresses = list(map(self._adapter.address, tensors))
        if prepared := self._prepare and self._prepare(tensors, [x.data_ptr() for x in tensors]):
            addresses += prepared.addresses
        return (call, tensors, addresses, functools.partial(self._numbers, args)), prepared

    def run(
        self, args: Sequence[Any], tensors: list[torch.Tensor], given: Sequence[int] = ()
    ) -> list[Any]:
        (call, _, addresses, numbers), _prepared = self._begin(args, tensors, given)
        if not self._on_host:
            return self._caller.run(call, tensors, addresses, numbers)
        adapter = self._adapter
        assert isinstance(adapter, GpuAdapter)
        # The GPU works on a copy of each tensor that lies on the CPU.
        copies = {
            k: adapter.uploaded(tensors[k], n) for k in self._on_host if (n := call.spans[k][1])
        }
        addresses = [copies.get(k, x) for k, x in enumerate(addresses)]
        results = self._caller.run(call, tensors, addresses, numbers)
        for k in copies.keys() & {*self.mutated}:
            adapter.copy(adapter.view(copies[k], call.inputs[k]), tensors[k])
        return results

    @property
    def gives_buffers(self) -> bool:
        """Whether `run_on_buffers` can serve: it knows nothing of strides or of unbacked sizes."""
        caller = self._caller
        rooms_vary = any(not known_le(0, x.room) for x in self._reaches)
        return caller.returns_outputs and not (caller.code.unbacked or rooms_vary)

    def run_on_buffers(self, args: Sequence[Any], inputs: Sequence[Buffer]) -> list[Buffer]:
        """Runs on whole tensors in the memory of another package's target."""
        caller, call = self._caller, self._call_for(args)
        fresh = [self._device.allocate(0)[0] for _ in caller.signature.outputs]
        caller.code.run(caller.sizes(call), [*inputs, *fresh], torch.get_num_threads())
        return fresh

    def run_pausing(
        self, args: Sequence[Any], tensors: list[torch.Tensor]
    ) -> Generator[None, None, list[Any]]:
        arguments, _prepared = self._begin(args, tensors)
        return (yield from self._caller.run_pausing(*arguments))
