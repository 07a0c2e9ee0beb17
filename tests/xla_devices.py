"""Runs StableHLO on XLA in the ways that `consumers.xla` does not: on several devices, and with
bounded sizes. It imports no PyTorch, so that a process of its own starts quickly."""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

import numpy as np

DEVICES = 4


def _with_devices():
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={DEVICES}"


def host_devices():
    """A process in which to call the functions below, since XLA counts its devices only once."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _with_devices)


def compiled(text, types=None):
    """For as many devices as the module asks for, and refined for any `types` of arguments."""
    import jax
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax.extend.backend import get_backend
    from jaxlib.mlir import ir, passmanager
    from jaxlib.mlir.dialects import stablehlo

    jax.config.update("jax_enable_x64", True)
    stablehlo.register_stablehlo_passes()
    options = xla_client.CompileOptions()
    with mlir.make_ir_context() as context:
        if isinstance(text, bytes):
            module = stablehlo.deserialize_portable_artifact(context, text)
        else:
            module = ir.Module.parse(text)
        if types:
            passes = f"stablehlo-refine-arguments{{types='{types}'}},stablehlo-refine-shapes"
            passes = f"builtin.module({passes},func.func(stablehlo-canonicalize-dynamism))"
            passmanager.PassManager.parse(passes).run(module.operation)
        for name in ("num_replicas", "num_partitions"):
            if f"mhlo.{name}" in module.operation.attributes:
                setattr(options, name, module.operation.attributes[f"mhlo.{name}"].value)
        options.executable_build_options.use_spmd_partitioning = options.num_partitions > 1
        devices = tuple(jax.devices()[: options.num_replicas * options.num_partitions])
        return get_backend("cpu").compile_and_load(module, xla_client.DeviceList(devices), options)


def _types(text, arrays):
    if isinstance(text, str) and "?" in text:
        names = (x.dtype.name.replace("float", "f").replace("int", "i") for x in arrays)
        shapes = ("".join(f"{n}x" for n in x.shape) for x in arrays)
        return ",".join(f"tensor<{a}{b}>" for a, b in zip(shapes, names, strict=True))
    return None


def _each_devices(executable, arguments):
    results = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
    return [[np.asarray(part) for part in parts] for parts in results]


def on_replicas(text, ranks):
    """Takes each rank's arguments, and gives each rank's results."""
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    executable = compiled(text, _types(text, ranks[0]))
    mesh = jax.sharding.Mesh(np.array(executable.local_devices()), ["rank"])
    arguments = [
        jax.make_array_from_single_device_arrays(
            parts[0].shape,
            NamedSharding(mesh, PartitionSpec()),
            [*map(jax.device_put, parts, mesh.devices)],
        )
        for parts in zip(*ranks, strict=True)
    ]
    return list(zip(*_each_devices(executable, arguments), strict=True))


def on_mesh(text, axes, arrays, specs):
    """JAX splits the arguments. Gives each device's part of each result, and the final HLO."""
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    executable = compiled(text, _types(text, arrays))
    devices = np.array(executable.local_devices()).reshape([*axes.values()])
    mesh = jax.sharding.Mesh(devices, list(axes))
    layouts = (NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs)
    arguments = [*map(jax.device_put, arrays, layouts)]
    return _each_devices(executable, arguments), executable.hlo_modules()[0].to_string()


_TYPE = r"tensor<((?:[\d?]+x)*)(\w+)(?:, #stablehlo.bounds<([^>]*)>)?>"


def _type(shape, element, limits):
    """`shape` is as MLIR prints it, and `limits` has a bound for each axis."""
    bounds = ", ".join(limit if n == "?" else "?" for n, limit in zip(shape, limits, strict=True))
    encoding = f", #stablehlo.bounds<{bounds}>" * ("?" in shape)
    return f"tensor<{'x'.join([*shape, element])}{encoding}>"


def _parsed(types):
    for axes, element, bounds in re.findall(_TYPE, types):
        shape = axes.split("x")[:-1]
        limits = bounds.split(", ") if bounds else shape
        yield shape, element, [a if a != "?" else b for a, b in zip(shape, limits, strict=True)]


def _with_padded_entry(text, inputs, outputs):
    """XLA's CPU client has no buffers of dynamic size. So this calls the function from one that
    takes padded tensors and their sizes, and returns the results' sizes after the results."""
    declared, passed, lines = [], [], []
    for k, (shape, element, limits) in enumerate(inputs):
        name, now = f"%x{k}", [*limits]
        declared.append(f"{name}: {_type(now, element, limits)}")
        for axis in (axis for axis, n in enumerate(shape) if n == "?"):
            declared.append(f"%n{k}_{axis}: tensor<i32>")
            before, now[axis] = _type(now, element, limits), "?"
            lines.append(
                f"%x{k}_{axis} = stablehlo.set_dimension_size {name}, %n{k}_{axis}, dim = {axis}"
                f" : ({before}, tensor<i32>) -> {_type(now, element, limits)}"
            )
            name = f"%x{k}_{axis}"
        passed.append(name)
    names, types = [f"%y{k}" for k in range(len(outputs))], [_type(*x) for x in outputs]
    signature = f"({', '.join(_type(*x) for x in inputs)}) -> ({', '.join(types)})"
    lines.append(f"{', '.join(names)} = func.call @bounded({', '.join(passed)}) : {signature}")
    for k, (shape, *_) in enumerate(outputs):
        for axis in range(len(shape)):
            names.append(f"%m{k}_{axis}")
            lines.append(
                f"{names[-1]} = stablehlo.get_dimension_size %y{k}, dim = {axis}"
                f" : ({types[k]}) -> tensor<i32>"
            )
    returned = ", ".join(types + ["tensor<i32>"] * (len(names) - len(types)))
    lines.append(f"return {', '.join(names)} : {returned}")
    entry = f"func.func @main({', '.join(declared)}) -> ({returned}) {{\n" + "\n".join(lines)
    return text.replace("func.func @main", f"{entry}\n}}\nfunc.func private @bounded")


def _padded(array, shape):
    """The padding is what would do most harm if it were read."""
    junk = True if array.dtype == bool else 77 if array.dtype.kind in "iu" else np.nan
    result = np.full(shape, junk, array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


def bounded(text):
    """Compiles once, with no refinement, and gives a function on arrays of any admitted size."""
    import jax

    signature = re.search(r"func.func @main\((.*)\) -> \((.*)\) \{\n", text)
    inputs, outputs = (list(_parsed(side)) for side in signature.groups())
    executable = compiled(_with_padded_entry(text, inputs, outputs))

    def run(*arrays):
        given = []
        for x, (shape, _, limits) in zip(arrays, inputs, strict=True):
            given.append(_padded(np.asarray(x), [*map(int, limits)]))
            given += [np.int32(x.shape[axis]) for axis, n in enumerate(shape) if n == "?"]
        results = [*map(np.asarray, executable.execute([*map(jax.device_put, given)]))]
        sizes = map(int, results[len(outputs) :])
        # XLA moves the elements of a dynamic result together, at the start of its buffer.
        shapes = [[next(sizes) for _ in shape] for shape, *_ in outputs]
        pairs = zip(results, shapes, strict=False)
        return [x.reshape(-1)[: int(np.prod(shape))].reshape(shape) for x, shape in pairs]

    return run
