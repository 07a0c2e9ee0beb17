"""A Rushlight target that takes linalg and runs it on IREE, as a hardware vendor's would."""

from collections.abc import Callable, Mapping

import iree.compiler
import iree.runtime
import numpy as np

from rushlight.extend import PRIMITIVES, DeviceTarget, DType, Graph, Node, name_of, to_mlir

FLAGS = ["--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false"]
MATHS = {"atan2", "cos", "exp", "expm1", "log", "log1p", "pow", "sin", "tan", "tanh"}


Buffer = tuple[iree.runtime.DeviceArray, np.dtype]
"""An array in IREE's memory, and its dtype, since linalg's integers have no sign."""


class Iree(DeviceTarget):
    primitives = PRIMITIVES - {"attention", "mean_var", "softmax"}  # These arrive in pieces.
    dynamic = False  # Like many accelerators, it compiles for each set of sizes.

    def __init__(self) -> None:
        self.config = iree.runtime.Config("local-sync")

    def takes(self, node: Node) -> bool:
        """IREE's bindings pass no bfloat16 arrays. It links no maths for float64.
        Rushlight writes what is refused in other primitives, if it can."""
        dtypes = {x.dtype for x in node.operands + node.results}
        lacking = DType.bf16 in dtypes or (DType.f64 in dtypes and name_of(node.op) in MATHS)
        return super().takes(node) and not lacking

    def upload(self, array: np.ndarray) -> Buffer:
        return iree.runtime.asdevicearray(self.config.device, array), array.dtype

    def download(self, buffer: Buffer) -> np.ndarray:
        array, dtype = buffer
        return array.to_host().view(dtype)

    def compile(
        self, graph: Graph, weights: frozenset[int], aliases: Mapping[int, int]
    ) -> Callable[..., list[Buffer]]:
        """IREE's results may share memory with its arguments, so none of those is overwritten."""
        text = to_mlir(graph, "linalg")
        binary = iree.compiler.compile_str(text, target_backends=["llvm-cpu"], extra_args=FLAGS)
        module = iree.runtime.VmModule.copy_buffer(self.config.vm_instance, binary)
        main = iree.runtime.load_vm_module(module, self.config)["main"]
        dtypes = [value.dtype.numpy for value in graph.outputs]

        def run(*buffers: Buffer) -> list[Buffer]:
            returned = main(*(array for array, _ in buffers))
            return [*zip([returned] if len(dtypes) == 1 else returned, dtypes, strict=True)]

        return run
