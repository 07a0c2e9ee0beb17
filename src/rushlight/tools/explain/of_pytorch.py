"""Compiles a PyTorch model for `explain`, and notes its graph breaks and fallbacks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from rushlight.errors import FallbackWarning, InputError
from rushlight.frontend.torch.compat import for_compile
from rushlight.frontend.torch.dynamo.backend import backend
from rushlight.frontend.torch.export.reader import take_snapshot
from rushlight.frontend.torch.export.sources import Exported, exported, is_exported
from rushlight.frontend.torch.export.training import warn_if_training
from rushlight.frontend.torch.tensors import copies
from rushlight.program.executable import Executable
from rushlight.program.program import Program
from rushlight.support.dump import Dump, Stage
from rushlight.tools.explain.facts import Facts
from rushlight.tools.explain.measure import measured
from rushlight.tools.standins import standing_in


def facts(name: str, source: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Facts:
    stages: list[Stage] = []
    with (
        torch.no_grad(),
        standing_in(source, args) as restart,
        for_compile.graph_breaks() as breaks,
        _fallbacks() as fallbacks,
    ):
        run, args, kwargs = _compiled(source, args, kwargs, stages)

        def fresh() -> Callable[[], Any]:
            """A call that starts from the model's first state."""
            restart()
            if isinstance(run, Executable):
                return functools.partial(run.fresh(), *copies(args), **copies(kwargs))
            return functools.partial(run, *copies(args))

        layers = source._snapshot.layers if isinstance(source, Program) else ()
        found = measured(name, fresh, stages, torch.get_num_threads, layers)
    reasons = dict.fromkeys(
        why.partition("\n")[0] + "".join(f", at {x.filename}:{x.lineno}" for x in stack[-1:])
        for why, stack in breaks
    )
    return dataclasses.replace(
        found, graph_breaks=tuple(reasons), fallbacks=tuple(dict.fromkeys(fallbacks))
    )


def _compiled(
    source: Any, args: Sequence[Any], kwargs: dict[str, Any], stages: list[Stage]
) -> tuple[Callable[..., Any], Sequence[Any], Any]:
    """The compiled source and its arguments. An exported program given none takes its example's."""
    if is_exported(source):
        program = exported(source, (), None, None).program
        if not (args or kwargs) and program.example_inputs:
            args, kwargs = program.example_inputs
        warn_if_training(source, program)
        source = Program(take_snapshot(Exported(program), (), Dump(stages)))
    if isinstance(source, Program):
        run = source._compile(None, "warn", Dump(stages))
        return run, args, source._with_constants(args, kwargs)
    if not callable(source):
        raise InputError(
            "explain takes a module, a function, a Program, an ExportedProgram, an onnx.ModelProto"
            f" or the path of a .pt2 or .onnx file, not {type(source).__name__}"
        )
    watched = functools.partial(backend, stages=stages)
    return for_compile.compiled_apart(source, lambda *x: watched(*x)), args, {}


@contextlib.contextmanager
def _fallbacks() -> Iterator[list[str]]:
    """Yields a list that afterwards holds the lines of every `FallbackWarning`."""
    lines: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        yield lines
    for x in caught:
        if x.category is FallbackWarning:
            head, *listing = str(x.message).split("\n  ")
            lines += [line + " (and the rest of its graph)" * ("whole" in head) for line in listing]
        else:
            warnings.warn_explicit(x.message, x.category, x.filename, x.lineno)
