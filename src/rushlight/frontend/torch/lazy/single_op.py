"""Compiles and runs a single op on ordinary tensors, for `verify`. It needs no lazy device."""

from __future__ import annotations

from typing import Any

import torch

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import for_lazy
from rushlight.frontend.torch.lazy.plans import Tracer, filled, layout_of, make_plan
from rushlight.frontend.torch.lazy.steps import StepCache
from rushlight.frontend.torch.lazy.tape import Cell, Entry, Owner, Place, Recording
from rushlight.frontend.torch.trace.calls import Meta, leaves


class SingleOpRunner:
    def __init__(self) -> None:
        self._tracer, self._steps = Tracer(), StepCache()
        self._plans: dict[Any, Any] = {}

    def run(self, op: compat.OpOverload, args: Any, kwargs: Any, target: str) -> Any:
        """Run an op on dense tensors. NotImplemented if compiled code would not compute it."""
        tensors, owner = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)], Owner()
        metas = [Meta(x.dtype, tuple(x.shape), x.stride()) for x in tensors]
        with for_lazy.plain_dispatch():
            plan = make_plan(self._tracer, op, args, kwargs, metas, floats=0)
            if plan.obstacle or plan.fallbacks or plan.view or plan.draws:
                return NotImplemented
            plan = self._plans.setdefault((plan.form, plan.numbers, *metas), plan)
            operands = [
                Place(Cell(owner, x), layout_of(y)) for x, y in zip(tensors, metas, strict=True)
            ]
            made = [Place(Cell(owner, None), layout) for layout in plan.fresh]
            recording = Recording([Entry(plan, operands, made, (), None, ("", 0))], Cell.is_live)
            step, values, _ = self._steps.find(recording, self._tracer, (target, "cpu"))
            list(step.run(recording, values))
            for k in plan.written:
                if operands[k].cell.buffer:
                    tensors[k].copy_(operands[k].real())
            fresh = [x.real() if x.cell.buffer else x.cell.data for x in made]
        return filled(plan.results, fresh=fresh, tensors=tensors)
