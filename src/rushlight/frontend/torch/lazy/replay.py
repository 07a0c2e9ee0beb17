"""Replays a recording into a functional trace, through the recipes that every front end uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rushlight.frontend.torch.lazy.fitting import Fit
from rushlight.frontend.torch.lazy.floats import FloatInputs
from rushlight.frontend.torch.lazy.plans import FLOAT, INTEGER, Hole, Plan, Tracer, own_storage
from rushlight.frontend.torch.lazy.tape import Entry, Place, Recording
from rushlight.frontend.torch.trace.aliasing import Alias, Functionaliser, Storage
from rushlight.frontend.torch.trace.calls import Draw, Meta, Tensor, leaves
from rushlight.frontend.torch.trace.closing import ClosedTrace, close_trace
from rushlight.frontend.torch.trace.recorder import Recipe
from rushlight.ir.shapes import dense_order, dense_strides

Structure = tuple[Any, ...]


def _order(meta: Meta) -> tuple[int, ...]:
    """The axes in memory order. Those of size 1 have no place there, so they keep their own."""
    moving = [axis for axis, size in enumerate(meta.shape) if size != 1]
    by_stride = iter(x for x in dense_order(meta.shape, meta.strides) or moving if x in moving)
    return tuple(next(by_stride) if axis in moving else axis for axis in range(len(meta.shape)))


def structure_of(recording: Recording) -> tuple[Structure, list[tuple[int, ...]]]:
    """Splits a recording into its structure, which keys a family of steps, and nodes' integers."""
    forms: list[Any] = []
    numbers: list[Any] = []
    for node in recording.nodes:
        if node.plan is not None:
            forms.append((node.plan.form, recording.reads(node)))
            numbers.append(node.plan.numbers)
        elif isinstance(node, Place):
            forms.append((node.meta.dtype, _order(node.meta)))
            numbers.append(node.meta.shape)
    return (*forms, recording.ending), numbers


class Replay:
    """A recording's trace. It takes the inputs and then, given `floats`, those and the seeds."""

    def __init__(
        self, recording: Recording, tracer: Tracer, fit: Fit, floats: FloatInputs | None
    ) -> None:
        self.functionaliser = Functionaliser()
        self._tracer, self._fit, self._lifts = tracer, fit, floats is not None
        self._recipes: dict[Any, Recipe] = {}
        self._tensors: list[tuple[Tensor, Storage]] = []
        self._floats: list[tuple[Tensor, Storage]] = []
        lifted = [_new_input(self._floats, FLOAT) for _ in range(len(floats or ()))]
        self._lifted = (lifted[k] for k in (floats.positions if floats else ()))
        self._seeds: list[tuple[Tensor, Storage]] = []
        self._draws: dict[int | None, int] = {}
        self._aliases: dict[Place, Alias] = {}
        for node in recording.nodes:
            if isinstance(node, Entry):
                self._entry(node)
            else:
                self.alias(node)

    def alias(self, place: Place) -> Alias:
        if place not in self._aliases:
            if place.parent and place.plan:
                self._aliases[place] = self._follow(place.plan, [place.parent])
            else:
                shape = tuple(self._fit.take(len(place.meta.shape), extents=True))
                meta = Meta(place.meta.dtype, shape, dense_strides(shape, _order(place.meta)))
                meta = place.meta if shape == place.meta.shape else meta
                self._aliases[place] = _new_input(self._tensors, meta)
        return self._aliases[place]

    def _follow(self, plan: Plan, operands: Sequence[Place], floats: Sequence[Any] = ()) -> Any:
        aliases, numbers = [*map(self.alias, operands)], self._fit.take(len(plan.numbers))
        metas = [x.meta for x in aliases]
        key = plan, *metas, *numbers, *(() if self._lifts else map(repr, floats))
        if recipe := self._recipes.get(key):  # The recorder's own key takes far longer to make.
            return self.functionaliser.follow(recipe, aliases)
        recipe = self._tracer.recipe(plan.template, metas, floats=floats, numbers=numbers)
        if not recipe.has_new_sizes:
            self._recipes[key] = recipe
        results = self.functionaliser.follow(recipe, aliases)
        for result in leaves(results):
            self._fit.learn(result.meta.shape if isinstance(result, Alias) else ())
        return results

    def _entry(self, entry: Entry) -> None:
        functionaliser, floats = self.functionaliser, list[Any](entry.floats)
        functionaliser.source, functionaliser.seed = entry.source, None
        if self._lifts:
            given = [next(self._lifted) for _ in floats]
            floats = self._tracer.read_floats(functionaliser, given)
        if self._lifts and entry.plan.draws:
            functionaliser.seed = _new_input(self._seeds, INTEGER).storage.value
        elif entry.plan.draws:  # Checkpointing draws again from the same seed.
            functionaliser.seed = Draw(self._draws.setdefault(entry.seed, len(self._draws) + 1))
        results = self._follow(entry.plan, entry.operands, floats)
        for hole, result in zip(leaves(entry.plan.results), leaves(results), strict=True):
            if isinstance(hole, Hole) and hole.kind == "fresh":
                self._aliases[entry.made[hole.position]] = own_storage(functionaliser, result)

    def close(self, results: Sequence[Any], updated: Sequence[Place]) -> ClosedTrace:
        """Writes to the inputs that are not `updated` stay within the trace."""
        kept = {self._aliases[place].storage for place in updated}
        for _, storage in self._tensors:
            storage.written = storage in kept
        inputs = [*self._tensors, *self._floats, *self._seeds]
        return close_trace(self.functionaliser, inputs, (), results)


def _new_input(inputs: list[tuple[Tensor, Storage]], meta: Meta) -> Alias:
    tensor = Tensor(meta)
    inputs.append((tensor, Storage(tensor)))
    return Alias(inputs[-1][1])
