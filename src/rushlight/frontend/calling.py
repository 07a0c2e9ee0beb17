"""Calling a compiled graph with PyTorch tensors: sizes in, outputs allocated, results rebuilt."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rushlight.errors import InputError, InternalError
from rushlight.frontend import compat
from rushlight.frontend.frozen import Prepared
from rushlight.frontend.overlap import lie_apart
from rushlight.frontend.signature import Returned, Signature
from rushlight.frontend.symbols import Scalar, Symbols
from rushlight.frontend.tensors import allocator, draw_seed, strided_view
from rushlight.frontend.trace import Meta, leaves, map_leaves
from rushlight.ir.effects import SEED
from rushlight.ir.graph import Node
from rushlight.ir.sizes import Expr, Size, Symbol, evaluate
from rushlight.ir.sizes import symbols as symbols_of
from rushlight.runtime.program import Runnable, check_preconditions, may_overlap_itself, span_of
from rushlight.runtime.staged import StagedProgram

Reader = Callable[[Sequence[Any]], Any]
Ints = tuple[int, ...]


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


class Caller:
    """Runs one compiled graph. `given` are the symbols whose values `run` is handed."""

    def __init__(
        self,
        program: Runnable,
        preconditions: Mapping[Size, Node],
        signature: Signature,
        examples: Sequence[Any],
        symbols: Symbols,
        given: Sequence[Symbol] = (),
        prepared: Prepared | None = None,
        device: torch.device = compat.CPU,
    ) -> None:
        self._prepared, self._device = prepared, device
        self._program, self._preconditions, self._signature = program, preconditions, signature
        self.mutated = signature.mutated
        results = list(leaves(signature.results))
        views = [r.view for r in results if isinstance(r, Returned) and r.view]
        metas = list(
            dict.fromkeys([*signature.fresh, *views, *signature.inputs * bool(self.mutated)])
        )
        self._conformed = functools.lru_cache(maxsize=256)(self._input_layouts)
        self._lengths = functools.lru_cache(maxsize=256)(self._input_lengths)
        sizes = [
            *results,
            *(x.room for x in signature.reaches),
            *(s for m in metas for s in (*m.shape, *m.strides, m.offset)),
        ]
        needed = {s for size in sizes if isinstance(size, Expr) for s in size.symbols}
        self._staged = program if isinstance(program, StagedProgram) else None
        self._seed_place = program.symbols.index(SEED) if SEED in program.symbols else None
        late = self._staged.late if self._staged else []
        read = list({*needed, *program.symbols} - {*given, *late, SEED})
        readers = symbol_readers(examples)
        self._symbols = [*read, *given]
        self._divisors = [x for x in symbols.divisors if symbols_of(x) <= {*self._symbols}]
        self._readers = [_reader_of(symbols.originals[symbol], readers, int) for symbol in read]
        self._scalars = {
            r: _reader_of(
                r.expression, readers, float if isinstance(r.number, torch.SymFloat) else bool
            )
            for r in results
            if isinstance(r, Scalar)
        }
        self._bind = functools.lru_cache(maxsize=256)(self._work_out)
        # The commonest case needs no walk over the results.
        plain = [
            (r.fresh, r.position, r.view or r.as_number) if isinstance(r, Returned) else r
            for r in results
        ]
        self._returns_fresh = isinstance(signature.results, tuple | list) and (
            len(plain) == len(signature.results)
            and plain == [(True, k, False) for k in range(len(signature.fresh))]
        )

    def _work_out(self, *values: int) -> tuple[dict[Symbol, int], list[int], list[Any]]:
        """All that depends on the arguments' sizes alone."""
        bound = dict(zip(self._symbols, values, strict=True))
        if any(evaluate(divisor, bound) == 0 for divisor in self._divisors):
            raise ZeroDivisionError("integer division or modulo by zero")
        check_preconditions(self._preconditions, bound)
        sizes = [bound[symbol] for symbol in self._program.symbols if symbol is not SEED]
        return bound, sizes, [] if self._staged else self._allocations(bound)

    def _allocations(self, bound: dict[Symbol, int]) -> list[Any]:
        return [
            allocator(*_concrete(meta, bound)[:2], meta.dtype, self._device)
            for meta in self._signature.fresh
        ]

    def _run_in_stages(
        self, program: StagedProgram, bound: dict[Symbol, int], sizes: list[int], inputs: list[int]
    ) -> list[torch.Tensor]:
        """The fresh outputs. `bound` learns the sizes that depend on data."""
        fresh: list[torch.Tensor] = []

        def allocate(learnt: dict[Symbol, int]) -> list[int]:
            bound.update(learnt)
            fresh.extend(make() for make in self._allocations(bound))
            return [x.data_ptr() for x in fresh]

        program.run_then_allocate(sizes, inputs, torch.get_num_threads(), allocate)
        return fresh

    def _input_layouts(self, *values: int) -> list[tuple[Ints, Ints]]:
        bound = self._bind(*values)[0]
        return [_concrete(meta, bound)[:2] for meta in self._signature.inputs]

    def _input_lengths(self, *values: int) -> list[int] | None:
        """The bytes that each tensor spans. None if one that is written to may overlap itself."""
        layouts = self._conformed(*values)
        if any(may_overlap_itself(*layouts[k]) for k in self.mutated):
            return None
        return [
            span_of(*layout) * meta.dtype.itemsize
            for layout, meta in zip(layouts, self._signature.inputs, strict=True)
        ]

    def surely_apart(self, args: Sequence[Any], tensors: list[torch.Tensor]) -> bool:
        lengths = self._lengths(*[read(args) for read in self._readers])
        return lengths is not None and lie_apart(map(torch.Tensor.data_ptr, tensors), lengths)

    def shortcut(self, positions: Sequence[int]) -> Callable[[Sequence[Any]], Any] | None:
        """`run`, if that has only to allocate and call. The tensors are these of the arguments."""
        signature, run = self._signature, self._program.run
        if signature.mutated or signature.reaches or self._prepared or self._staged:
            return None
        if not self._returns_fresh or self._seed_place is not None:
            return None
        bind, readers, threads = self._bind, self._readers, torch.get_num_threads

        def call(args: Sequence[Any]) -> Any:
            _, sizes, allocations = bind(*[read(args) for read in readers]) if readers else bind()
            addresses, fresh = [], []
            for k in positions:
                addresses.append(args[k].data_ptr())
            for allocate in allocations:
                fresh.append(tensor := allocate())
                addresses.append(tensor.data_ptr())
            run(sizes, addresses, threads())
            return fresh

        return call

    def run_conformed(
        self, run: Callable[..., Any], args: Sequence[Any], tensors: list[torch.Tensor]
    ) -> Any:
        """`run`, on copies of the tensors that are not laid out as the code expects."""
        layouts = self._conformed(*[read(args) for read in self._readers])
        metas = self._signature.inputs
        usable = [
            conform(tensor, meta.dtype, *layout, self._device)
            for tensor, meta, layout in zip(tensors, metas, layouts, strict=True)
        ]
        results = run(args, usable)
        for k in self._signature.mutated:
            if usable[k] is not tensors[k]:
                tensors[k].detach().copy_(usable[k])
        return results

    def run(
        self, args: Sequence[Any], tensors: list[torch.Tensor], given: Sequence[int] = ()
    ) -> Any:
        bound, sizes, allocations = self._bind(*[read(args) for read in self._readers], *given)
        for reach in self._signature.reaches:
            moved = reach.starts_its_storage and tensors[reach.argument].storage_offset()
            if moved or evaluate(reach.room, bound) < 0:
                raise OutOfReachError("as_strided that reaches beyond its operand")
        if self._seed_place is not None:
            sizes = [*sizes[: self._seed_place], draw_seed(), *sizes[self._seed_place :]]
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if self._prepared:
            prepared = self._prepared.kept(tensors)  # Another thread may replace it meanwhile.
            addresses += prepared.addresses
        try:
            if self._staged:
                fresh = self._run_in_stages(self._staged, bound := dict(bound), sizes, addresses)
            else:
                fresh = [allocate() for allocate in allocations]
                addresses += map(torch.Tensor.data_ptr, fresh)
                self._program.run(sizes, addresses, torch.get_num_threads())
        finally:
            if self._signature.mutated:
                torch.autograd.graph.increment_version([tensors[k] for k in self.mutated])
        if self._returns_fresh:
            return fresh

        @functools.cache  # A tensor that is returned twice is one object.
        def tensor(result: Returned) -> torch.Tensor:
            base = (fresh if result.fresh else tensors)[result.position]
            if result.view is None:
                return base
            return strided_view(base, result.view.dtype, *_concrete(result.view, bound))

        def rebuild(leaf: Any) -> Any:
            if isinstance(leaf, Returned):
                return tensor(leaf).item() if leaf.as_number else tensor(leaf)
            if isinstance(leaf, Scalar):
                return self._scalars[leaf](args)
            return evaluate(leaf, bound) if isinstance(leaf, Expr) else leaf

        return map_leaves(rebuild, self._signature.results)


def _concrete(meta: Meta, bound: dict[Symbol, int]) -> tuple[Ints, Ints, int]:
    shape, strides = (
        tuple(evaluate(s, bound) for s in sizes) for sizes in (meta.shape, meta.strides)
    )
    return shape, strides, evaluate(meta.offset, bound)


def conform(
    tensor: torch.Tensor,
    dtype: torch.dtype,
    shape: Ints,
    strides: Ints,
    device: torch.device = compat.CPU,
) -> torch.Tensor:
    """The tensor, or a copy of it, as plain memory with these strides."""
    if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, device):
        raise InputError(
            f"expected {dtype}{list(shape)} on {device},"
            f" not {tensor.dtype}{list(tensor.shape)} on {tensor.device}"
        )
    if compat.is_plain(tensor, device) and (tensor.stride() == strides or not tensor.numel()):
        return tensor
    copy = allocator(shape, strides, dtype, device)()
    distinct = tuple(slice(None if step else 1) for step in strides)
    if may_overlap_itself(copy[distinct].shape, copy[distinct].stride()):
        raise InputError(f"expected a tensor with the strides {strides}, not {tensor.stride()}")
    copy[distinct].copy_(tensor.detach()[distinct])
    return copy
