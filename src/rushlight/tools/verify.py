"""`rushlight.verify`: runs a model in step with eager, and finds the first op that differs.

Each op is compiled alone and given eager's own operands, so that no error builds up from op to op.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from rushlight.errors import InternalError
from rushlight.frontend import compat
from rushlight.frontend.capture import source_of
from rushlight.frontend.export.program import export
from rushlight.frontend.export.sources import exported
from rushlight.frontend.lazy.alone import Alone
from rushlight.frontend.options import Options
from rushlight.frontend.rules import RULES
from rushlight.frontend.tensors import copies
from rushlight.frontend.trace import leaves, map_leaves, written_positions
from rushlight.ir.graph import Source


@dataclass(frozen=True)
class Verdict:
    """It is true if all agreed with eager. Otherwise `op` is None if no single op is at fault."""

    checked: int
    stage: str | None = None
    difference: str = ""
    op: str | None = None
    line: str | None = None

    def __bool__(self) -> bool:
        return self.stage is None

    def __str__(self) -> str:
        if self.stage is None:
            return f"The results agree with eager's, and so did {self.checked} ops one by one."
        what = self.op + (f", at {self.line}," if self.line else "") if self.op else "The result"
        return f"{what} differs from eager: {self.difference}. At fault: {self.stage}."


def verify(source: Any, args: Sequence[Any] = (), target: str = "cpu") -> Verdict:
    """`source` is what `rushlight.export` takes. Neither it nor `args` is changed."""
    target = Options.parse(None, {"target": target}).target_for()
    program = exported(source, args, None, None).program
    compiled, module = export(program, args), _copied(program.module())
    watch = _Watch(target)
    with torch.no_grad():
        flat = compat.pytree.tree_leaves(copies(args))
        expected = _Stepping(_copied(module), watch).run(*flat, enable_io_processing=False)
        if watch.verdict is not None or watch.saw_random_op:
            return Verdict(watch.checked) if watch.verdict is None else watch.verdict

        def difference(on: str) -> str | None:
            results = compat.pytree.tree_leaves(compiled.compile(on, "allow")(*copies(args)))
            exact = lambda: compat.pytree.tree_leaves(module.double()(*_widened(args)))  # noqa: E731
            return _difference(results, [*leaves(expected)], exact)

        if found := difference(target):
            in_front = target == "reference" or difference("reference")
            stage = "views, writes or simplification" if in_front else "fusion or the memory plan"
            return Verdict(watch.checked, stage, found)
    return Verdict(watch.checked)


def _copied(module: fx.GraphModule) -> fx.GraphModule:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # PyTorch's, to itself.
        return copy.deepcopy(module)


class _Stepping(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, watch: _Watch) -> None:
        super().__init__(module)
        self.extra_traceback, self._watch = False, watch

    def run_node(self, n: fx.Node) -> Any:
        self._watch.source = source_of(n)
        with self._watch:
            return super().run_node(n)


class _Watch(compat.TorchDispatchMode):
    def __init__(self, target: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.checked, self.saw_random_op = 0, False
        self.source: Source | None = None
        self.verdict: Verdict | None = None
        self._target, self._alone = target, Alone()

    def __torch_dispatch__(
        self, op: compat.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_ours = op.namespace == "aten" or op in RULES
        if self.verdict is not None or op.is_view or "empty" in op.name() or not is_ours:
            return op(*args, **kwargs)
        given, state = copies((args, kwargs)), torch.get_rng_state()
        results = op(*args, **kwargs)
        if not torch.equal(state, torch.get_rng_state()):
            self.saw_random_op = True
        elif found := self._compared(op, given, results, self._target):
            in_rule = self._target == "reference" or self._compared(op, given, results, "reference")
            stage = "the op's rule" if in_rule else f"the {self._target} target's code for it"
            line = str(self.source) if self.source else None
            self.verdict = Verdict(self.checked, stage, found, str(op), line)
        return results

    def _compared(self, op: compat.OpOverload, given: Any, results: Any, target: str) -> str | None:
        def exact() -> list[Any]:
            args, kwargs = _widened(given)
            return [*leaves(op(*args, **kwargs))]

        args, kwargs = copies(given)
        try:
            ours = self._alone.run(op, args, kwargs, target)
        except InternalError as error:
            return str(error)
        if ours is NotImplemented or (results is None and written_positions(op)):
            return None
        self.checked += target == self._target
        return _difference([*leaves(ours)], [*leaves(results)], exact)


def _widened(tree: Any) -> Any:
    def wide(x: Any) -> Any:
        return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x

    return map_leaves(wide, copies(tree))


def _difference(ours: Sequence[Any], theirs: Sequence[Any], exact: Callable[[], Any]) -> str | None:
    for k, (got, wanted) in enumerate(zip(ours, theirs, strict=True)):
        try:
            torch.testing.assert_close(got, wanted, equal_nan=True)
        except AssertionError as error:
            if not (torch.is_tensor(wanted) and _is_accurate(got, wanted, lambda k=k: exact()[k])):  # type: ignore[misc]
                return " ".join(str(error).split()[:60]).rstrip(".")
    return None


def _is_accurate(got: torch.Tensor, wanted: torch.Tensor, exact: Callable[[], Any]) -> bool:
    """A sum in another order may err, against float64, 8 times as much as eager's does."""
    finite = wanted.isfinite()
    if not wanted.is_floating_point() or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    if not torch.equal(got[~finite].nan_to_num(), wanted[~finite].nan_to_num()):
        return False
    try:
        truth = exact()[finite].double()
    except (RuntimeError, IndexError):  # Not every op takes float64.
        return False
    ours, eagers = ((x[finite].double() - truth).abs().max() for x in (got, wanted))
    return bool(ours <= max(8 * eagers, 1e-6 * truth.abs().max()))
