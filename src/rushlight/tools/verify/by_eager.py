"""Runs a PyTorch model in step with eager, and finds the first op that differs.

Each op is compiled alone and given eager's own operands, so that no error builds up from op to op.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from rushlight.errors import InternalError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.export.api import export
from rushlight.frontend.torch.export.sources import exported
from rushlight.frontend.torch.lazy.single_op import SingleOpRunner
from rushlight.frontend.torch.rules import rule_for
from rushlight.frontend.torch.tensors import copies
from rushlight.frontend.torch.trace.calls import in_schema_order, leaves, written_by
from rushlight.frontend.torch.trace.capture import source_of
from rushlight.ir import SourceLocation
from rushlight.program.program import Program
from rushlight.targets.registry import REFERENCE
from rushlight.tools.accuracy import InFloat64, difference, widened
from rushlight.tools.standins import standing_in
from rushlight.tools.stepping import Stepping
from rushlight.tools.verify.verdict import Quantize, Verdict, quantised, stage_of_op

_UNINITIALISED = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided"
_PICKERS = "kthvalue median mode nanmedian sort topk"
"""Among equal values, these may give any one's index."""


def verify(
    source: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    target: str,
    quantize: Quantize | None,
) -> Verdict:
    with standing_in(source, args, kwargs):
        program = exported(source, args, kwargs, None).program
        given = (args, kwargs or {}) if args or kwargs else program.example_inputs or ((), {})
        compiled = export(program)
        given = given[0], compiled._with_constants(*given)
        verdict = _verdict(program, compiled, given, target)
        if quantize is None:
            return verdict
        small = quantised(compiled, quantize)
        return replace(
            verdict, layers=small._snapshot.layers, error=_error(program, small, given, target)
        )


def _error(program: ExportedProgram, small: Program, given: Any, target: str) -> float:
    """The root mean square of the float results' differences, over that of eager's results."""
    runs, sums = (
        (small.compile(target, "allow"), _copied(program.module())),
        torch.zeros(2).double(),
    )
    with torch.no_grad():
        both = (run(*args, **kwargs) for run in runs for args, kwargs in [copies(given)])
        for got, wanted in zip(*map(compat.pytree.tree_leaves, both), strict=True):
            if isinstance(wanted, torch.Tensor) and wanted.is_floating_point():
                got, wanted = (x.double()[wanted.double().isfinite()] for x in (got, wanted))
                sums = sums + torch.stack([(got - wanted).square().sum(), wanted.square().sum()])
    return float((sums[0] / sums[1].clamp(min=1e-300)).sqrt())


def _verdict(program: ExportedProgram, compiled: Program, given: Any, target: str) -> Verdict:
    module, checker = program.module(), _OpChecker(target)
    inputs = compiled._checked(*given)
    with torch.no_grad():
        expected = [
            *leaves(Stepping(_copied(module), checker, checker.reach).flat(*copies(inputs)))
        ]
        checker.read(expected)
        verdict = checker.verdict if checker.verdict is not None else Verdict(checker.checked)
        if not verdict or checker.unspecified:
            return replace(verdict, unspecified=tuple(checker.unspecified))

        @functools.cache
        def exact() -> list[Any]:
            wide = Stepping(_copied(module).double(), InFloat64())  # type: ignore[no-untyped-call]
            return [*leaves(wide.flat(*widened(copies(inputs))))]

        def first_difference(on: str) -> str | None:
            args, kwargs = copies(given)
            results = compat.pytree.tree_leaves(compiled.compile(on, "allow")(*args, **kwargs))
            return next(iter(_differences(results, expected, exact).values()), None)

        if found := first_difference(target):
            in_front = first_difference(REFERENCE)
            stage = "views, writes or simplification" if in_front else "fusion or the memory plan"
            return Verdict(checker.checked, stage, found)
    return verdict


def _copied(module: fx.GraphModule) -> fx.GraphModule:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # PyTorch's, to itself.
        return copy.deepcopy(module)


def _differences(ours: Sequence[Any], theirs: Sequence[Any], exact: Any) -> dict[int, str]:
    pairs = enumerate(zip(ours, theirs, strict=True))
    found = {k: difference(*pair, lambda k=k: exact()[k]) for k, pair in pairs}  # type: ignore[misc]
    return {k: text for k, text in found.items() if text}


def _effects(op: compat.OpOverload, args: Any, kwargs: Any, results: Any) -> list[Any]:
    """An op's results, and then the tensors that it has written to."""
    written = written_by(op, in_schema_order(op, args, kwargs))
    return [x for x in leaves(results) if x is not None] + written


def _is_compared(op: compat.OpOverload) -> bool:
    if op.namespace != "aten":
        return rule_for(op) is not None
    return not (op.is_view or op.overloadpacket.__name__ in _UNINITIALISED.split())


def _picks_a_tie(op: compat.OpOverload, given: Any, indices: Any, values: Any) -> bool:
    names = [x.name for x in compat.schema(op).arguments]
    named = dict(zip(names, in_schema_order(op, *given), strict=True))
    if op.overloadpacket.__name__ not in _PICKERS.split() or named.get("stable"):
        return False
    x, axis = named["self"], named["dim"]
    indices = indices if indices.dim() == x.dim() else indices.unsqueeze(axis)
    if not ((indices >= 0) & (indices < x.shape[axis])).all():
        return False
    return not difference(x.gather(axis, indices).view_as(values), values, lambda: values)


class _OpChecker(compat.TorchDispatchMode):
    def __init__(self, target: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.checked, self._target, self._runner = 0, target, SingleOpRunner()
        self.unspecified: dict[str, None] = {}
        self.verdict: Verdict | None = None
        self._source: SourceLocation | None = None
        self._suspects: list[tuple[torch.Tensor, Verdict]] = []
        """An op's later results may be its kernel's scratch, so one counts once it is read."""

    def reach(self, node: fx.Node) -> None:
        self._source = source_of(node)

    def read(self, operands: Any) -> None:
        tensors = [x for x in leaves(operands) if isinstance(x, torch.Tensor)]
        for suspect, verdict in self._suspects:
            if self.verdict is None and any(compat.share_storage(suspect, x) for x in tensors):
                self.verdict = verdict

    def __torch_dispatch__(
        self, op: compat.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.read((args, kwargs))
        if self.verdict is not None or not _is_compared(op):
            return op(*args, **kwargs)
        given, state = copies((args, kwargs)), torch.get_rng_state()
        results = op(*args, **kwargs)
        made = _effects(op, args, kwargs, results)
        if not torch.equal(state, torch.get_rng_state()):
            self.unspecified[str(op)] = None
        elif made and all(isinstance(x, torch.Tensor) for x in made):
            found = self._compared(op, given, made, self._target)
            checked = self.checked
            in_rule = found and self._compared(op, given, made, REFERENCE)
            self.checked = checked
            for k, text in found.items():
                stage = stage_of_op(self._target, k in in_rule)
                line = str(self._source) if self._source else None
                self._suspects.append((made[k], Verdict(self.checked, stage, text, str(op), line)))
            self.read([made[0], args, kwargs])
        return results

    def _compared(
        self, op: compat.OpOverload, given: Any, made: Sequence[Any], target: str
    ) -> dict[int, str]:
        """How each of the op's effects differs, if it does."""

        def exact() -> list[Any]:
            args, kwargs = widened(copies(given))
            return _effects(op, args, kwargs, op(*args, **kwargs))

        args, kwargs = copies(given)
        try:
            results = self._runner.run(op, args, kwargs, target)
        except InternalError as error:
            return {0: str(error)}
        if results is NotImplemented:
            return {}
        self.checked += 1
        ours = _effects(op, args, kwargs, results)
        if len(ours) != len(made):  # Eager has left some scratch out.
            ours, made = ours[:1], made[:1]
        found = _differences(ours, made, exact)
        if [*found] == [1] and _picks_a_tie(op, given, ours[1], made[0]):
            self.unspecified[str(op)] = None
            return {}
        return found
