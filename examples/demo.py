"""Compiles a small vision transformer, checks it against eager PyTorch, and times both."""

import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Classifier(nn.Module):
    def __init__(self, width: int = 192) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, kernel_size=8, stride=8)
        self.blocks = nn.Sequential(*(Block(width, heads=6) for _ in range(4)))
        self.head = nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        return self.head(self.blocks(tokens).mean(1))


def seconds(function: nn.Module, images: torch.Tensor) -> float:
    start = time.perf_counter()
    function(images)
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model, images = Classifier().eval(), torch.randn(1, 3, 64, 64)
    fast = torch.compile(model, backend="rushlight", fullgraph=True, options={"fallback": "error"})
    print(f"Compiled in {seconds(fast, images):.1f} s.")
    torch.testing.assert_close(fast(images), model(images))
    print("The result matches eager.")
    pairs = [(seconds(model, images), seconds(fast, images)) for _ in range(30)]
    eager, ours = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
    print(
        f"eager      {eager:6.2f} ms\nrushlight  {ours:6.2f} ms  ({eager / ours:.2f} times as fast)"
    )


if __name__ == "__main__":
    main()
