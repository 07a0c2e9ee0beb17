"""A rule for a `torch.library` op. With it, the op is fused like any other, on every target."""

import torch

import rushlight
from rushlight.extend import Value, ops, rule


@torch.library.custom_op("example::soft_cap", mutates_args=())
def soft_cap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy() / cap).tanh() * cap


soft_cap.register_fake(lambda x, cap: torch.empty_like(x))


@rule(soft_cap)
def soft_cap_rule(x: Value, cap: float) -> Value:
    return ops.mul(ops.tanh(ops.div(x, cap)), cap)


def model(x: torch.Tensor) -> torch.Tensor:
    return soft_cap(x @ x.T, 30.0).softmax(-1)


if __name__ == "__main__":
    x = torch.randn(8, 16)
    compiled = torch.compile(model, backend="rushlight", options={"fallback": "error"})
    torch.testing.assert_close(compiled(x), model(x))
    print(rushlight.export(model, (x,)).to_mlir("stablehlo"))
