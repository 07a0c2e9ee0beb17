"""A Rushlight target that takes linalg and runs it on IREE, as a hardware vendor's would."""

from collections.abc import Callable
from typing import Any

import iree.compiler
import iree.runtime
import numpy as np

from rushlight.extend import PRIMITIVES, DType, Graph, Node, Target, name_of, to_mlir

FLAGS = ["--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false"]
MATHS = {"atan2", "cos", "exp", "expm1", "log", "log1p", "pow", "sin", "tan", "tanh"}


class Iree(Target):
    primitives = PRIMITIVES - {"attention", "mean_var", "softmax"}  # These arrive in pieces.
    dynamic = False  # Like many accelerators, it compiles for each set of sizes.

    def takes(self, node: Node) -> bool:
        """IREE's bindings pass no bfloat16 arrays. It links no maths for float64, and writes some
        strided slices wrongly. Rushlight writes what is refused in other primitives, if it can."""
        dtypes = {x.dtype for x in node.operands + node.results}
        lacking = DType.bf16 in dtypes or (DType.f64 in dtypes and name_of(node.op) in MATHS)
        strided = name_of(node.op) == "update_slice" and set(node.op.steps) - {1}
        return super().takes(node) and not lacking and not strided

    def compile(self, graph: Graph) -> Callable[..., list[np.ndarray]]:
        text = to_mlir(graph, "linalg")
        binary = iree.compiler.compile_str(text, target_backends=["llvm-cpu"], extra_args=FLAGS)
        config = iree.runtime.Config("local-sync")
        module = iree.runtime.VmModule.copy_buffer(config.vm_instance, binary)
        main = iree.runtime.load_vm_module(module, config)["main"]

        def run(*arrays: np.ndarray) -> list[np.ndarray]:
            returned: Any = main(*arrays)
            results = [returned] if len(graph.outputs) == 1 else returned
            pairs = zip(results, graph.outputs, strict=True)  # linalg's integers have no sign.
            return [np.array(x.to_host()).view(value.dtype.numpy) for x, value in pairs]

        return run
