"""The `torch.compile` back end: compiles Dynamo's FX graphs, through AOTAutograd for training."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import fx

from rushlight import pipeline
from rushlight.errors import InputError, UnsupportedError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.adapter import TorchAdapter
from rushlight.frontend.torch.calling import OutOfReachError, TracedCaller, symbol_readers
from rushlight.frontend.torch.compat import for_compile
from rushlight.frontend.torch.dynamo import devices
from rushlight.frontend.torch.dynamo.frozen import FrozenCache, can_freeze
from rushlight.frontend.torch.dynamo.sparse import with_whole_sparse_gradients, without_sparse_end
from rushlight.frontend.torch.overlap import Overlap, find_overlaps
from rushlight.frontend.torch.rules import RULES
from rushlight.frontend.torch.rules.importer import import_for
from rushlight.frontend.torch.trace.calls import NeedsAotError, leaves, map_leaves
from rushlight.frontend.torch.trace.capture import Capture, beyond_limits
from rushlight.frontend.torch.trace.dropout import for_checkpoints
from rushlight.frontend.torch.trace.recorder import Recorder
from rushlight.frontend.torch.trace.symbols import Symbols
from rushlight.frontend.torch.trace.widening import MIXED_NORMS, rejoin_updates
from rushlight.ir.graph import sizes_within
from rushlight.ir.unsupported import Unsupported
from rushlight.program.options import Options
from rushlight.runtime.borrowing import has_own_kernels
from rushlight.support.collector import compiling
from rushlight.support.dump import Dump, Stage
from rushlight.support.platform.linking import NoRoomForCodeError
from rushlight.support.signals import let_through
from rushlight.targets.protocol import Target

_TANGENTS = "forward-mode differentiation"


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    stages: list[Stage] | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `explain` passes `stages`, which collects the IR."""
    try:
        chosen = Options.parse(mode, options)
        if excess := beyond_limits(module):
            chosen.report([excess], whole_graph=True)
            return module.forward
        rejoin_updates(module)
        target = devices.target_for(module, chosen)
        if target.device.holds_tensors:
            devices.keep_layouts(module)
        if not _needs_autograd(module):
            with contextlib.suppress(NeedsAotError):
                given = zip(inputs, module.graph.find_nodes(op="placeholder"), strict=True)
                frozen = [can_freeze(x, node) for x, node in (given if chosen.freeze else ())]
                return _Compilation(module, chosen, stages, False, frozen).finish()
        return _through_aot(module, inputs, chosen, target, stages)
    except (InputError, UnsupportedError) as error:
        # Dynamo would wrap the error in one of its own, or suppress it. The call that follows at
        # once is out of Dynamo's reach.
        return functools.partial(_refuse, type(error), str(error))


def _refuse(error: type[Exception], message: str, *_: Any) -> NoReturn:
    raise error(message)


def _needs_autograd(module: fx.GraphModule) -> bool:
    """Whether the graph needs gradients, or holds tensors that only AOTAutograd can unwrap."""
    grad_mode = torch.is_grad_enabled()
    for node in module.graph.nodes:
        if node.target is compat.SET_GRAD_ENABLED:
            grad_mode = node.args[0]
        for value in leaves(compat.example_value(node)):
            if compat.is_traceable_wrapper_subclass(value) or (
                isinstance(value, torch.Tensor)
                and node.op != "placeholder"
                and for_compile.starts_or_extends_autograd(value, node, grad_mode)
            ):
                return True
    return False


def _in_pytorch(module: fx.GraphModule, options: Options, why: str, args: Sequence[Any]) -> Any:
    options.report([Unsupported(why, None)], whole_graph=True)
    return module.forward(*args)


def _is_ordinary(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and compat.is_strided(x) and not has_own_kernels(x)


def _through_aot(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    target: Target,
    stages: list[Stage] | None,
) -> Callable[..., Any]:
    is_traced = False

    def compiler(graph: fx.GraphModule, is_backward: bool) -> Callable[[list[Any]], Any]:
        nonlocal is_traced
        is_traced = True
        if is_backward and (parts := without_sparse_end(graph)):
            options.report(parts[2], whole_graph=False)
            dense = compiler(parts[0], True)
            return lambda args: parts[1](*dense(args))
        if is_backward:
            return _Compilation(graph, options, stages, from_aot=True, is_boxed=True).finish()
        run = _Compilation(graph, options, stages, from_aot=True).finish()
        return lambda args: run(*args)

    try:
        with (
            compat.without_vendor_ops(devices.device_of(module, options)),
            devices.tracing_for(target),
            with_whole_sparse_gradients(),
        ):
            compiled, written = for_compile.through_aot_autograd(
                module, inputs, compiler, MIXED_NORMS | for_checkpoints(module)
            )
    except Exception as error:
        let_through(error)
        if is_traced or type(error).__module__ != "builtins":  # Dynamo steers by PyTorch's own.
            raise
        why = f"a graph that AOTAutograd cannot trace ({str(error).partition(chr(10))[0]})"
        options.report([Unsupported(why, None)], whole_graph=True)
        return module.forward
    plain = [k for k, x in enumerate(inputs) if _is_ordinary(x)]
    targets = {place for place, k in enumerate(plain) if k in written}

    def call(*args: Any) -> Any:
        if for_compile.has_tangents(args):
            return _in_pytorch(module, options, _TANGENTS, args)
        # AOTAutograd has already reordered the reads and writes, as if no two inputs overlapped.
        if targets and find_overlaps([args[k] for k in plain], targets):
            why = "a write to overlapping inputs in a graph that AOTAutograd has rewritten"
            return _in_pytorch(module, options, why, args)
        return compiled(*args)

    return call


class _Compilation:
    """One FX graph, on its way from capture to a function that runs it."""

    def __init__(
        self,
        module: fx.GraphModule,
        options: Options,
        stages: list[Stage] | None,
        from_aot: bool,
        frozen: Sequence[bool] = (),
        is_boxed: bool = False,
    ) -> None:
        """`frozen` says of each input whether it is a weight that never changes. If `is_boxed`, the
        function takes its arguments in a list, which it may empty."""
        self._is_boxed, self._target = is_boxed, devices.target_for(module, options)
        self._module, self._options, self._from_aot = module, options, from_aot
        self._examples = [*map(compat.example_value, module.graph.find_nodes(op="placeholder"))]
        flags = zip(frozen, self._examples, strict=False)
        tensors = (is_frozen for is_frozen, x in flags if isinstance(x, torch.Tensor))
        self._device = devices.device_of(module, options)
        self._frozen = [k for k, x in enumerate(tensors) if x and self._device == compat.CPU]
        self._symbols = Symbols(compat.shape_env_of(self._examples))
        self._recorder = Recorder(self._symbols, RULES, self._device)
        self._stages, self._dump = stages, Dump(stages)

    def _captured(self, overlaps: Sequence[Overlap]) -> Capture:
        self._dump.stage("fx", self._module.graph)
        with devices.tracing_for(self._target):
            return Capture(self._module, self._examples, self._recorder, overlaps, self._from_aot)

    def _compiled(self, capture: Capture, overlaps: Sequence[Overlap]) -> TracedCaller | None:
        closed = capture.close([*leaves(capture.results)])
        signature, target = closed.signature, self._target
        self._dump.stage("aten", closed.trace)
        graph, externs = import_for(target, closed, self._recorder, capture.wrapped_floats)
        readable, known = symbol_readers(self._examples), self._symbols
        if any(known.is_unbacked(s) and known.originals[s] not in readable for s in graph.symbols):
            why = "a size that depends on data in a way that has no rule"
            externs.append(Unsupported(why, None, whole_graph=True))
        blocked = bool(capture.obstacles) or any(x.whole_graph for x in externs)
        if blocked or not overlaps:
            self._options.report([*capture.obstacles, *externs], blocked)
        if blocked:
            return None
        examples = [x for x in self._examples if isinstance(x, torch.Tensor)]
        weights = frozenset(k for k, x in enumerate(examples) if isinstance(x, torch.nn.Parameter))
        layout = replace(signature.layout(graph), is_donated=self._is_boxed, weights=weights)
        sizes = {k: (graph.inputs[k].type, layout.input_strides[k]) for k in self._frozen}
        static = (k for k in self._frozen if not list(sizes_within(sizes[k])))
        whole, prepare = graph, None
        if frozen := [k for k in static if k not in signature.mutated and not overlaps]:
            parts = pipeline.with_frozen(graph, layout, frozen, target)
            buffers = [k for k in frozen if k not in weights]
            prepare = FrozenCache(parts, frozen, {k: signature.inputs[k] for k in buffers}).find
            graph, layout = parts.graph, parts.layout
        try:
            with compat.real_tensors():  # A target may time some choices on its device.
                code = pipeline.compile_graph(graph, layout, target, self._dump)
        except UnsupportedError as error:  # Another package's target may lack a primitive.
            lines = str(error).splitlines()
            refused = [Unsupported(line.strip(), None) for line in lines[1:] or lines]
            self._options.report(refused, whole_graph=True)
            return None
        given = [symbol for overlap in overlaps for symbol in overlap.symbols]
        reading = self._examples, self._symbols, given
        return TracedCaller(code, whole, closed, *reading, prepare, target.device)

    def finish(self) -> Callable[..., Any]:
        try:
            return self._finished()
        except NoRoomForCodeError:  # Dynamo would wrap it, so the calls try again, and raise it.
            again = functools.cache(self._finished)
            return lambda *args: again()(*args)

    @compiling()
    def _finished(self) -> Callable[..., Any]:
        capture = self._captured(())
        caller = self._compiled(capture, ())
        if caller is None:
            return self._as_called(self._module.forward)
        written = caller.mutated
        run = self._checking_overlap(caller, written) if written else caller.run
        positions = [k for k, x in enumerate(self._examples) if isinstance(x, torch.Tensor)]
        attributes, final_grad_mode = capture.attributes, capture.final_grad_mode
        tree, profiled = map_leaves(lambda _: None, capture.results), TorchAdapter().profiled
        is_flat = isinstance(tree, tuple | list) and [*tree] == [*leaves(tree)]

        conformed: Callable[..., Any] = functools.partial(caller.run_unguarded, run)

        def call(*args: Any) -> Any:
            if for_compile.has_tangents(args):
                return _in_pytorch(self._module, self._options, _TANGENTS, args)
            tensors = [args[k] for k in positions] + attributes
            # No guard stands before AOTAutograd's graphs. Hooks may hand back a saved tensor with
            # other strides, and a gradient may be any kind of tensor.
            as_they_lie = not self._from_aot and caller.have_memory(args, tensors)
            try:
                results = profiled(run if as_they_lie else conformed)(args, tensors)
            except OutOfReachError as error:
                return _in_pytorch(self._module, self._options, str(error), args)
            if final_grad_mode is not None:
                torch.set_grad_enabled(final_grad_mode)
            return results if is_flat else map_leaves(functools.partial(next, iter(results)), tree)

        if not is_flat or attributes or final_grad_mode is not None:
            return self._as_called(call)
        if self._is_boxed:
            return caller.consuming(positions, call)
        return caller.shortcut(positions, call, guarded=not self._from_aot)

    def _as_called(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return (lambda args: function(*args)) if self._is_boxed else function

    def _checking_overlap(self, plain: TracedCaller, written: Sequence[int]) -> Callable[..., Any]:
        variants: dict[tuple[Overlap, ...], TracedCaller | None] = {}
        lock, targets = threading.Lock(), frozenset(written)

        def run(args: Sequence[Any], tensors: list[torch.Tensor]) -> Any:
            overlaps = () if plain.surely_apart(args, tensors) else find_overlaps(tensors, targets)
            if not overlaps:
                return plain.run(args, tensors)
            try:
                sizes = [size for overlap in overlaps for size in overlap.measure(tensors)]
            except InputError as error:
                if self._options.fallback == "error":
                    raise
                raise OutOfReachError(f"a call in which {error}") from None
            with lock:
                if overlaps not in variants:
                    self._dump = Dump(self._stages)
                    variants[overlaps] = self._compiled(self._captured(overlaps), overlaps)
            variant = variants[overlaps]
            if variant is None:
                return [*leaves(self._module.forward(*args))]
            # The variant bumps the version of each group's first tensor; others may have their own.
            torch.autograd.graph.increment_version(tensors[k] for k in written)
            return variant.run(args, tensors + [tensors[o.members[0]] for o in overlaps], sizes)

        return run
