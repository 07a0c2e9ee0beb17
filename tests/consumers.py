"""Runs MLIR text on real consumers. Each takes the text and gives a function on NumPy arrays."""

import contextlib
import ctypes
import itertools
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from rushlight.ir.types import DType, TensorType
from rushlight.runtime.devices import array_at
from rushlight.runtime.native import Linked
from rushlight.targets.mlir.printer import element_type

TOSA_TOOLS = Path(os.environ.get("TOSA_TOOLS", Path(sys.prefix) / "tosa"))
"""The venv of `tosa-tools`, which pins a NumPy of its own. `make test` sets it up."""
MLIR_TOOLS = Path(os.environ.get("MLIR_TOOLS", Path(sys.prefix) / "mlir" / "bin"))
"""Where `mlir-opt` and `mlir-translate` are. Only `make conformance` needs them."""


class ConsumerError(Exception):
    pass


def _without_weights(text):
    return re.sub(r'"0x[0-9a-fA-F]{64,}"', '"..."', text)[:3000]


def iree(text, dialect, entry="main", threads=False):
    import iree.compiler
    import iree.runtime as rt

    try:
        binary = iree.compiler.compile_str(
            text,
            input_type={"linalg": "none"}.get(dialect, dialect),
            target_backends=["llvm-cpu"],
            extra_args=["--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false"],
        )
    except iree.compiler.CompilerToolError as error:
        raise ConsumerError(_without_weights(str(error))) from None
    config = rt.Config("local-task" if threads else "local-sync")
    try:
        module = rt.load_vm_module(rt.VmModule.copy_buffer(config.vm_instance, binary), config)
    except IndexError as error:  # Its own kernel takes more arguments than its runtime passes.
        raise ConsumerError(
            re.search("dispatch requiring[^;]*|$", str(error))[0] or error
        ) from None

    def run(*arrays):
        results = module[entry](*(_to_iree(config.device, np.asarray(x)) for x in arrays))
        results = results if isinstance(results, tuple | list) else [results]
        return [_from_iree(result) for result in results if result is not None]

    return run


def _to_iree(device, array):
    import iree.runtime as rt

    array = np.array(array, order="C")
    if array.dtype.name != "bfloat16":
        return array
    view = device.allocator.allocate_buffer_copy(
        rt.MemoryType.DEVICE_LOCAL,
        rt.BufferUsage.DEFAULT,
        device,
        array.view(np.int16),
        rt.HalElementType.BFLOAT_16,
    )
    return rt.DeviceArray(device, view)


def _from_iree(result):
    import iree.runtime as rt

    view = result._buffer_view
    if view.element_type != int(rt.HalElementType.BFLOAT_16):
        return np.array(result.to_host())
    return np.array(view.map().asarray(view.shape, np.dtype(np.int16))).view(DType.bf16.numpy)


_TO_LLVM = [
    "--llvm-request-c-wrappers",
    "--convert-elementwise-to-linalg",
    "--one-shot-bufferize=bufferize-function-boundaries allow-return-allocs-from-loops"
    " function-boundary-type-conversion=identity-layout-map",
    "--convert-bufferization-to-memref",
    "--convert-linalg-to-loops",
    "--memref-expand",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-math-to-funcs=convert-ctlz",
    "--convert-math-to-libm",
    "--convert-scf-to-cf",
    "--arith-expand",
    "--convert-to-llvm",
    "--reconcile-unrealized-casts",
]


def mlir_llvm(text):
    """linalg by MLIR's own passes, as plain loops that call the C library's maths."""
    import llvmlite.binding as llvm

    lib, *_ = MLIR_TOOLS.parent.glob("lib/libmlir_c_runner_utils.so*")
    ctypes.CDLL(str(lib), mode=ctypes.RTLD_GLOBAL)
    lowered = text
    for tool, *flags in (["mlir-opt", *_TO_LLVM], ["mlir-translate", "--mlir-to-llvmir"]):
        command = [MLIR_TOOLS / tool, *flags]
        done = subprocess.run(command, input=lowered, capture_output=True, text=True)
        if done.returncode:
            raise ConsumerError(f"{tool}: {_without_weights(done.stderr)}")
        lowered = done.stdout
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, reloc="pic")
    linked = Linked(machine.emit_object(llvm.parse_assembly(lowered)), "_mlir_ciface_main")
    dtypes = {element_type(dtype, signless=True): dtype for dtype in reversed(DType)}
    signature = re.search(r"func.func @main.*\) -> \((.*)\) \{\n", text)[1]
    types = re.findall(r"tensor<((?:[0-9?]+x)*)(\w+)>", signature)

    def run(*arrays):
        """A memref is two pointers, an offset, the sizes and the strides."""
        arrays = [np.array(x, order="C") for x in arrays]
        steps = ([step // x.itemsize for step in x.strides] for x in arrays)
        memrefs = [
            np.array([x.ctypes.data] * 2 + [0, *x.shape, *each], np.int64)
            for x, each in zip(arrays, steps, strict=True)
        ]
        words = np.zeros(sum(3 + 2 * axes.count("x") for axes, _ in types), np.int64)
        pointers = [x.ctypes.data for x in [words] * bool(types) + memrefs]
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(pointers))(linked.address)(*pointers)
        results, given = [], iter(words.tolist())
        for axes, element in types:
            _, address, offset = itertools.islice(given, 3)
            shape, strides = (tuple(itertools.islice(given, axes.count("x"))) for _ in "ab")
            type = TensorType(dtypes[element], shape)
            results.append(array_at(address + offset * type.dtype.bytes, type, strides, {}).copy())
        return results

    return run


def _tensor_type(array):
    element = element_type(DType.of(array), signless=False)
    return f"tensor<{'x'.join([*map(str, array.shape), element])}>"


def xla(text):
    """A dynamic text is refined for the sizes of each call, as JAX does with its own exports."""
    import jax
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax.extend.backend import get_backend
    from jaxlib.mlir import ir, passmanager
    from jaxlib.mlir.dialects import stablehlo

    jax.config.update("jax_enable_x64", True)
    stablehlo.register_stablehlo_passes()
    backend = get_backend("cpu")

    def run(*arrays):
        with mlir.make_ir_context():
            module = ir.Module.parse(text)
            if "?" in text:
                types = ",".join(map(_tensor_type, arrays))
                passes = [
                    "func.func(stablehlo-legalize-composite-to-call)",
                    f"stablehlo-refine-arguments{{types='{types}'}}",
                    "stablehlo-refine-shapes",
                    "func.func(stablehlo-canonicalize-dynamism)",
                ]
                manager = passmanager.PassManager.parse(f"builtin.module({','.join(passes)})")
                manager.run(module.operation)
            devices = xla_client.DeviceList(tuple(backend.devices()[:1]))
            executable = backend.compile_and_load(module, devices, xla_client.CompileOptions())
        return [np.asarray(x) for x in executable.execute([*map(jax.device_put, arrays)])]

    def checked(*arrays):
        try:
            return run(*map(np.asarray, arrays))
        except (ir.MLIRError, jax.errors.JaxRuntimeError) as error:
            raise ConsumerError(_without_weights(str(error))) from None

    return checked


def tosa_tool(name, *args, folder):
    (tool,) = TOSA_TOOLS.glob(f"lib/*/site-packages/tosa_tools/bin/{name}")
    # With no PATH, a tool that fails cannot start a debugger on itself.
    done = subprocess.run(
        [tool, *args], cwd=folder, capture_output=True, text=True, env={"PATH": folder}
    )
    if done.returncode or "UNPREDICTABLE" in done.stdout + done.stderr:
        raise ConsumerError(f"{name}: {_without_weights(done.stderr + done.stdout)}")


def tosa_target(text):
    """Level 8k, with the least version and extensions that a text's types and shapes call for."""
    dynamic, wide = "?" in text, re.search(r"tensor<[0-9?x]*i64>", text)
    needs = {"dynamic,shape": dynamic, "int64": wide, "bf16": "bf16>" in text}
    needs |= {"fp8e4m3": "f8E4M3FN>" in text, "fp8e5m2": "f8E5M2>" in text}
    needs |= {"controlflow": "tosa.yield" in text, "fft": "fft2d" in text}
    extensions = ",".join(name for name, needed in needs.items() if needed)
    version = "1.1.draft" if dynamic or wide else "1.0"
    target = f"specification_version={version} profiles=pro_int,pro_fp level=8k"
    return target + f" extensions={extensions}" * bool(extensions)


def _validated(text, folder, target=None):
    (Path(folder) / "given.mlir").write_text(text)
    tosa_tool(
        "tosa-opt",
        "given.mlir",
        f"--tosa-attach-target={target or tosa_target(text)}",
        "--tosa-validate=strict-op-spec-alignment",
        "-o=valid.mlir",
        folder=folder,
    )


def validate_tosa(text, target=None):
    with tempfile.TemporaryDirectory() as folder:
        _validated(text, folder, target)


def _inlined(text):
    from iree.compiler.tools.binaries import find_tool

    command = [find_tool("iree-opt"), "--inline", "--symbol-dce", "--mlir-print-op-generic"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def tosa_reference(text):
    """Validates the text. A dynamic one is bound to the sizes of each call by TOSA's own tool."""
    scratch = tempfile.TemporaryDirectory()
    _validated(text, scratch.name)
    if "func.call" in text:  # TOSA's own file format has no calls.
        _validated(_inlined(text), scratch.name)
    tosa_tool("tosa-translate", "--serialize", "valid.mlir", "-o=a.tosa", folder=scratch.name)
    count = re.search(r"\) -> \((.*)\) \{\n", text)[1].count("tensor<")

    def run(*arrays):
        folder, graph = Path(scratch.name), "a.tosa"
        inputs = {f"TosaInput_{k}": np.array(x, order="C") for k, x in enumerate(arrays)}
        outputs = [f"TosaOutput_{k}" for k in range(count)]
        if "?" in text:
            shapes = {name: x.shape for name, x in inputs.items()}
            (folder / "sizes.json").write_text(json.dumps({"tosa_file": graph, "shapes": shapes}))
            tosa_tool("infer_shapes", "sizes.json", folder=folder)
            graph = "resolved_a.tosa"
        for name, x in inputs.items():
            np.save(folder / name, x.view(f"i{x.itemsize}") if x.dtype.kind == "u" else x)
        description = {
            "tosa_file": graph,
            "ifm_name": list(inputs),
            "ifm_file": [f"{name}.npy" for name in inputs],
            "ofm_name": outputs,
            "ofm_file": [f"{name}.npy" for name in outputs],
        }
        (folder / "test.json").write_text(json.dumps(description))
        tosa_tool(
            "tosa_reference_model", "--test_desc=./test.json", "--tosa_level=EIGHTK", folder=folder
        )
        results = (np.load(folder / f"{name}.npy") for name in outputs)
        return [x.view(DType.bf16.numpy) if x.dtype.kind == "V" else x for x in results]

    return run


def consumer(text, dialect):
    """The usual one for a dialect."""
    if dialect in ("stablehlo", "linalg-llvm"):
        return xla(text) if dialect == "stablehlo" else mlir_llvm(text)
    return tosa_reference(text) if dialect == "tosa" else iree(text, dialect)


@contextlib.contextmanager
def in_subprocess(text, dialect):
    """The usual consumer in a process of its own, so that a crash fails one test alone."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__], **pipes) as child:

        def run(*arrays):
            pickle.dump(arrays, child.stdin)
            child.stdin.flush()
            try:
                answer = pickle.load(child.stdout)
            except EOFError:
                raise ConsumerError(f"the consumer died with status {child.wait()}") from None
            if isinstance(answer, Exception):
                raise answer
            return answer

        pickle.dump((text, dialect), child.stdin)
        yield run
    assert child.returncode == 0, f"the consumer died with status {child.returncode}"


def _serve(requests, answers):
    run = consumer(*pickle.load(requests))
    while requests.peek(1):
        try:
            answer = run(*pickle.load(requests))
        except (ConsumerError, RuntimeError) as error:
            answer = RuntimeError(str(error))
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve(sys.stdin.buffer, sys.stdout.buffer)
