"""Plans: what a call does to tensors of given sizes, traced once so that recording it is cheap."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload, for_lazy
from rushlight.frontend.torch.rules import RULES
from rushlight.frontend.torch.rules.extern import must_run
from rushlight.frontend.torch.rules.importer import import_trace
from rushlight.frontend.torch.tensors import with_bits
from rushlight.frontend.torch.trace.aliasing import Alias, Functionaliser, Storage
from rushlight.frontend.torch.trace.calls import CannotTraceError, Meta, Tensor, map_leaves
from rushlight.frontend.torch.trace.closing import close_trace
from rushlight.frontend.torch.trace.recorder import Recipe, Recorder, raised_by_fake_kernel
from rushlight.frontend.torch.trace.symbols import Scalar, Symbols
from rushlight.ir.effects import SEED, Extern
from rushlight.ir.shapes import dense_order
from rushlight.runtime.compiled import check_preconditions
from rushlight.support.signals import let_through

FLOAT, INTEGER = Meta(torch.float64, (), ()), Meta(torch.int64, (), ())


@dataclass(frozen=True, eq=False, slots=True)
class Layout:
    """A `Meta` with no offset. It is interned, so that keys hash and compare it by identity."""

    meta: Meta
    has_bits: bool


@functools.lru_cache(maxsize=1 << 16)
def layout_of(meta: Meta) -> Layout:
    """A layout that has left the cache is made again, which costs only its plans."""
    if meta.offset != 0:
        return layout_of(replace(meta, offset=0))
    return Layout(meta, any(meta.math_bits))


@dataclass(frozen=True, slots=True)
class Hole:
    """One of a call's "tensors", "floats" or "numbers"; among results, also a "fresh" tensor."""

    kind: str
    position: int


def filled(tree: Any, **contents: Sequence[Any]) -> Any:
    return map_leaves(lambda x: contents[x.kind][x.position] if type(x) is Hole else x, tree)


class Template(NamedTuple):
    """A call without its tensors, and without the numbers that may change from step to step."""

    op: OpOverload
    args: Any
    kwargs: Any
    default_dtype: torch.dtype

    def filled(self, **contents: Sequence[Any]) -> Any:
        return filled((self.args, self.kwargs), **contents)


@dataclass(eq=False, slots=True)
class Plan:
    template: Template
    numbers: tuple[int, ...]
    lifts: bool
    """Whether the call's floats are lifted to inputs of the compiled step."""
    form: str = field(init=False)
    """The template, in a form that is quick to compare."""
    results: Any = None
    fresh: tuple[Layout, ...] = ()
    written: tuple[int, ...] = ()
    view: Layout | None = None
    """The result, if the call only makes a view of its first tensor."""
    offset: Any = 0
    """Where that view starts within the tensor."""
    draws: bool = False
    makes_zeros: bool = False
    must_run: bool = False
    sized_by_data: bool = False
    fallbacks: tuple[str, ...] = ()
    """The ops within the call that the compiled step has PyTorch run."""
    obstacle: str | None = None
    """Why the call cannot be part of a step at all."""

    def __post_init__(self) -> None:
        self.form = sys.intern(repr(self.template))


class Tracer:
    """Traces calls on fake tensors, with a `ShapeEnv` of its own for symbolic sizes and floats."""

    def __init__(self) -> None:
        self.symbols = Symbols(for_lazy.new_shape_env())
        self.recorder = Recorder(self.symbols, whole=RULES)
        self._floats: list[Scalar] = []

    def read_floats(self, functionaliser: Functionaliser, given: Sequence[Alias]) -> list[Scalar]:
        """Every call reads its floats into the same symbols, so that calls can share recipes.

        PyTorch has no values for them, and so can rely on none.
        """
        while len(self._floats) < len(given):
            self._floats.append(self.symbols.converted(for_lazy.new_float(self.symbols.shape_env)))
        return [functionaliser.item(*pair) for pair in zip(given, self._floats, strict=False)]

    def recipe(
        self, template: Template, metas: Sequence[Meta], **contents: Sequence[Any]
    ) -> Recipe:
        args, kwargs = template.filled(tensors=metas, **contents)
        with for_lazy.default_dtype(template.default_dtype):
            return self.recorder.recipe(template.op, args, kwargs)


def _blank(op: OpOverload, args: Any, kwargs: Any, lifts: bool) -> Plan:
    found: dict[str, list[Any]] = {"tensors": [], "floats": [], "numbers": []}

    def hole(kind: str, x: Any) -> Hole:
        found[kind].append(x)
        return Hole(kind, len(found[kind]) - 1)

    def argument(parameter: Any, value: Any) -> Any:
        may_vary = for_lazy.takes_symbols(parameter.real_type)

        def leaf(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return hole("tensors", x)
            if type(x) is float and lifts:
                return hole("floats", x)
            if type(x) is int and may_vary and abs(x) < 2**31:
                return hole("numbers", x)
            if isinstance(x, torch.device):
                return compat.CPU
            return None if isinstance(x, torch.Generator) else x

        return map_leaves(leaf, value)

    parameters = {parameter.name: parameter for parameter in compat.schema(op).arguments}
    args = tuple(map(argument, parameters.values(), args))
    kwargs = {name: argument(parameters[name], x) for name, x in kwargs.items()}
    template = Template(op, args, kwargs, torch.get_default_dtype())
    return Plan(template, tuple(found["numbers"]), lifts)


def make_plan(
    tracer: Tracer, op: OpOverload, args: Any, kwargs: Any, metas: Sequence[Meta], floats: int
) -> Plan:
    """Plan a call, lifting its `floats` if there are any. Raises what eager would for its sizes."""
    plan = _blank(op, args, kwargs, lifts=floats > 0)
    try:
        with for_lazy.quiet_fakes():
            _try_out(tracer, plan, metas, floats)
    except CannotTraceError as error:
        plan.obstacle = str(error)
    except for_lazy.NO_FAKE_KERNEL:
        plan.obstacle = "PyTorch cannot tell the sizes of its results"
    except Exception as error:
        let_through(error)
        is_pytorchs = raised_by_fake_kernel(error)
        if not (is_pytorchs and plan.lifts):  # Otherwise it is tried again, with its floats known.
            _run_on_zeros(_blank(op, args, kwargs, lifts=False), metas)
        if not is_pytorchs:
            raise
        plan.obstacle = f"PyTorch cannot trace it: {str(error).partition(chr(10))[0]}"
    if not plan.lifts and any(0 in metas[k].strides for k in plan.written):
        _run_on_zeros(plan, metas)
    return plan


def _run_on_zeros(plan: Plan, metas: Sequence[Meta]) -> None:
    """Run the op in eager, so that a mistake gets eager's exception and not a fake kernel's."""
    if plan.template.op.namespace == "aten":
        blanks = (compat.empty_strided(x.shape, x.strides, x.dtype).zero_() for x in metas)
        zeros = [with_bits(x, meta.math_bits) for x, meta in zip(blanks, metas, strict=True)]
        args, kwargs = plan.template.filled(tensors=zeros, numbers=plan.numbers)
        try:
            plan.template.op(*args, **kwargs)
        except Exception as error:
            raise error from None


def _try_out(tracer: Tracer, plan: Plan, metas: Sequence[Meta], floats: int) -> None:
    """Trace and import the call alone, and note in the plan what it turned out to do."""
    functionaliser, tensors = Functionaliser(), [Tensor(x) for x in (*metas, *[FLOAT] * floats)]
    aliases = [Alias(Storage(tensor)) for tensor in tensors]
    operands, scalars = aliases[: len(metas)], aliases[len(metas) :]
    contents = {"floats": tracer.read_floats(functionaliser, scalars), "numbers": plan.numbers}
    results = functionaliser.follow(tracer.recipe(plan.template, metas, **contents), operands)
    storages = [x.storage for x in operands]
    plan.written = tuple(k for k, storage in enumerate(storages) if storage.written)
    if isinstance(results, Alias) and results.storage in storages[:1] and not plan.written:
        plan.view, plan.offset = layout_of(results.meta), results.meta.offset
        return
    fresh: list[Alias] = []

    def described(x: Any) -> Any:
        if not isinstance(x, Alias):
            if not isinstance(x, int | float | None):
                raise CannotTraceError("it returns a number that depends on data")
            return x
        if x in operands:
            return Hole("tensors", operands.index(x))
        if x.storage in storages:
            raise CannotTraceError("it returns a view beside its other results")
        fresh.append(own_storage(functionaliser, x))
        return Hole("fresh", len(fresh) - 1)

    plan.results = map_leaves(described, results)
    plan.fresh = tuple(layout_of(x.meta) for x in fresh)
    inputs = [(tensor, x.storage) for tensor, x in zip(tensors, aliases, strict=True)]
    closed = close_trace(functionaliser, inputs, (), fresh)
    graph, left = import_trace(closed, tracer.recorder, has_lapack=True)
    if obstacles := [x.what for x in left if x.whole_graph]:
        raise CannotTraceError(obstacles[0])
    if any(map(tracer.symbols.is_unbacked, graph.symbols)):
        raise CannotTraceError("a size depends on data in a way that has no rule")
    if left and torch.Tag.nondeterministic_seeded in plan.template.op.tags:
        raise CannotTraceError("it has no rule, and draws random numbers")
    plan.fallbacks, plan.draws = tuple(x.what for x in left), SEED in graph.symbols
    is_counter = plan.template.op is compat.aten.zeros.default and not fresh[0].meta.shape
    plan.makes_zeros = plan.template.op is compat.aten.zeros_like.default or is_counter
    plan.sized_by_data = bool(graph.unbacked_symbols())
    has_externs = any(isinstance(node.op, Extern) for node in graph.nodes)
    has_effects = has_externs and any(map(must_run, closed.trace.calls))
    plan.must_run = has_effects or not (fresh or plan.written)
    if not plan.sized_by_data:
        check_preconditions(graph.preconditions(), {})


def own_storage(functionaliser: Functionaliser, result: Alias) -> Alias:
    """A fresh result as the whole of a dense storage, which is what a cell holds."""
    meta, plain = result.meta, replace(result.meta.with_bits(), offset=0)
    if dense_order(meta.shape, meta.strides) is None:
        return functionaliser.copy(result)
    if result.views or meta != plain:
        result = functionaliser.copy(result)
        result.storage.value.meta = plain  # The copy would have other strides for axes of size 1.
    return result
