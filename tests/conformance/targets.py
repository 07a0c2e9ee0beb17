"""Compiles a batch of samples as one program for a target. It gives a function that runs and
checks them all, and one that says whether PyTorch's guards admit other sizes."""

import contextlib
import copy
import functools
import re

import consumers
import torch
import torch.fx.experimental._config as shape_config
from exporting import run_text, run_without_empty_tensors
from lazily import moved, random_steps
from torch.export import Dim
from torch.utils._pytree import tree_map_only

import rushlight.lazy
from conformance import gradients
from conformance.compare import WrongAnswerError, copies
from rushlight.frontend.torch.dynamo.backend import backend
from rushlight.ir.parse import parse_graph
from rushlight.targets import plugins

FOREIGN = (*plugins.installed(), *(f"{name}-gradients" for name in plugins.installed()))
"""Other packages' targets, which are swept through `torch.compile`."""
NATIVE = ("cpu", "reference", "triton", "lazy", "cpu-gradients", "lazy-gradients", *FOREIGN)
DIALECTS = ("linalg", "linalg-llvm", "stablehlo", "tosa")


class UntraceableError(Exception):
    """PyTorch itself cannot capture the sample."""


def _all_of(functions, compile=lambda batch: batch):
    forwards = [getattr(function, "forward", function) for function in functions]

    def batch(groups):
        return [function(*tensors) for function, tensors in zip(forwards, groups, strict=True)]

    return compile(batch) if forwards == functions else gradients.of_all(functions, compile(batch))


def capture_is_wrong(functions, cases, dynamic):
    """Whether Dynamo's graph, or AOTAutograd's, differs from eager even when PyTorch runs it."""
    torch.compiler.reset()
    runner = "aot_eager" if isinstance(functions[0], gradients.Gradients) else "eager"
    compile = functools.partial(torch.compile, backend=runner, fullgraph=True, dynamic=dynamic)
    try:
        results = _all_of(functions, compile)([copies(x.tensors) for x in cases])
        for case, result in zip(cases, results, strict=True):
            case.check(result)
    except (RuntimeError, AssertionError, WrongAnswerError):
        return True
    return False


def _for_lazy(function):
    """With its module, and any device that it names, on the lazy device."""
    if isinstance(function, gradients.Gradients):
        twin = copy.copy(function)
        twin.forward = _for_lazy(function.forward)
        return twin

    def move(x):
        if isinstance(x, torch.nn.Module):
            return copy.deepcopy(x).to("lazy")
        return "lazy" if isinstance(x, str | torch.device) and str(x) == "cpu" else x

    scope = {name: move(x) for name, x in function.__globals__.items()}
    return type(function)(function.__code__, scope)


def lazy(functions, fallback):
    """A second run, at other sizes, makes them symbolic."""
    rushlight.lazy.configure(fallback=fallback)
    batch = _all_of([*map(_for_lazy, functions)])

    def run(cases):
        groups = [moved(case.tensors) for case in cases]
        with random_steps(cases[0].name, 0.05):
            try:
                results = batch(groups)
            finally:
                rushlight.lazy.mark_step()
        results, groups = tree_map_only(torch.Tensor, torch.Tensor.cpu, (results, groups))
        for case, result, afterwards in zip(cases, results, groups, strict=True):
            case.check(result, afterwards)

    return run, lambda _: True


def native(functions, target, dynamic, fallback):
    graphs = []

    def counting(module, inputs):
        graphs.append(module)
        return backend(module, inputs, options={"target": target, "fallback": fallback})

    torch.compiler.reset()
    compile = functools.partial(torch.compile, backend=counting, fullgraph=True, dynamic=dynamic)
    compiled = _all_of(functions, compile)

    def call(groups):
        settings = {"error_on_recompile": bool(graphs), "allow_rnn": True}
        with shape_config.patch(use_duck_shape=False), torch._dynamo.config.patch(settings):
            return compiled(groups)

    def run(cases):
        groups = [copies(case.tensors) for case in cases]
        try:
            results = call(groups)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        except Exception as error:
            if not graphs:
                raise UntraceableError(str(error)) from None
            raise
        for case, result, afterwards in zip(cases, results, groups, strict=True):
            case.check(result, afterwards)

    def admits(cases):
        try:
            call([copies(case.tensors) for case in cases])
        except torch._dynamo.exc.RecompileError:
            return False
        return True

    return run, admits


def dialect(functions, target, dynamic, cases):
    groups = [copies(case.tensors) for case in cases]
    module = torch.nn.Module()
    module.forward = _all_of(functions)
    owners = (function.__globals__["function"] for function in functions)
    module.held = torch.nn.ModuleList(x for x in owners if isinstance(x, torch.nn.Module))
    shapes = [[[(Dim.AUTO,) * x.dim() for x in group] for group in groups]] if dynamic else None
    try:
        exported = torch.export.export(module, (groups,), dynamic_shapes=shapes)
    except Exception as error:
        raise UntraceableError(str(error)) from None
    program = rushlight.export(exported)
    if not program._snapshot.externs:
        assert str(parse_graph(str(program))) == str(program), "its text does not round-trip"
    options = {"level": "8k", "drop_empty": True} if target == "tosa" else {}
    text = program.to_mlir(target.removesuffix("-llvm"), **options)
    consume, snapshot = consumers.consumer(text, target), program._snapshot
    further = [torch.tensor(x.array) for x in snapshot.state]
    further[:0] = [torch.tensor(1)] * snapshot.draws

    def admits(cases):
        try:
            program.specialize([case.tensors for case in cases])
        except rushlight.InputError:
            return False
        return True

    def check(consume, cases):
        groups = [case.tensors for case in cases]
        program.specialize(groups)
        like = [torch.as_tensor(x) for case in cases for x in case.results if x is not None]
        run = run_without_empty_tensors if target == "tosa" else run_text
        results = iter(run(consume, groups, further, like=like, cut=True))
        for case in cases:
            pairs = ((x, x is not None and next(results)) for x in case.results)
            case.check([y if isinstance(x, torch.Tensor) else x and y.item() for x, y in pairs])

    def run(cases):
        try:
            check(consume, cases)
        except WrongAnswerError as error:
            raise _blamed(error, target, lambda x: check(x(text), cases), text) from None

    return run, admits


def _blamed(error, target, check_on, text):
    """A dialect leaves the order of a sum, and the accuracy of its maths, to its consumer."""
    found = re.search(r"elative difference: ([0-9.e+-]+)", str(error))
    amount = f" by {float(found[1]):.0e} of the value" if found else ""
    if target == "linalg":
        with contextlib.suppress(WrongAnswerError):
            check_on(consumers.mlir_llvm)
            return consumers.ConsumerError(f"IREE errs{amount}, where MLIR's own passes do not")
    if (
        found
        and float(found[1]) < 1e-4
        and target != "tosa"
        and re.search('"reduction"|hlo.reduce|linalg.conv|matmul', text)
    ):
        return consumers.ConsumerError(f"it takes a long sum in order and errs{amount}")
    if found and float(found[1]) < 1e-5 and "tosa.pow" in text:
        return consumers.ConsumerError(f"the reference model's pow errs{amount}")
    return error
