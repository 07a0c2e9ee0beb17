"""If, Loop and Scan."""

from rushlight.frontend.onnx.registry import Context, Datum, Subgraph, rule
from rushlight.ir import Value


@rule("If")
def branch(
    condition: Value, *, then_branch: Subgraph, else_branch: Subgraph, node: Context
) -> list[Datum]:
    return (then_branch if node.ints(condition)[0] else else_branch).run([])
