"""Single matmuls and convolutions, in GFLOP/s, beside oneDNN with its weights packed."""

import argparse
import functools
import statistics
from typing import Any

import contenders
import timing
import torch
from torch import nn
from workloads import Workload

MATMULS = [
    (1, 1536, 576),
    (3, 4096, 4096),
    (16, 1536, 384),
    (64, 3072, 768),
    (257, 1001, 383),
    (1024, 1536, 384),
    (3136, 64, 64),
    (2048, 2048, 2048),
    (33, 17, 9000),
]
"""Rows, features and depth."""
CONVOLUTIONS = [
    (3, 64, 224, 7, 2, 1),
    (64, 64, 56, 3, 1, 1),
    (256, 256, 14, 3, 1, 1),
    (512, 512, 7, 3, 1, 1),
    (128, 128, 56, 3, 2, 1),
    (256, 1024, 14, 1, 1, 1),
    (35, 51, 37, 5, 1, 1),
    (144, 144, 56, 3, 1, 144),
    (384, 384, 14, 7, 1, 384),
    (256, 256, 28, 3, 1, 32),
]
"""Channels, features, the image's side, the window's side, stride and groups."""


def _one_dnn(layer: nn.Module, x: torch.Tensor) -> contenders.Call:
    """The calls that frozen Inductor makes."""
    ops = torch.ops.mkldnn
    if isinstance(layer, nn.Linear):
        weight = ops._reorder_linear_weight(layer.weight, len(x))
        return lambda: ops._linear_pointwise(x, weight, layer.bias, "none", [], "")
    geometry = layer.padding, layer.stride, layer.dilation, layer.groups
    weight = ops._reorder_convolution_weight(layer.weight, *geometry, x.shape)
    return lambda: ops._convolution_pointwise(x, weight, layer.bias, *geometry, "none", [], "")


def measured(name: str, layer: nn.Module, x: torch.Tensor, rounds: int) -> dict[str, Any]:
    workload, expected = Workload(layer.forward, (x,), layer), layer(x)
    torch.compiler.reset()
    calls = {
        "Eager": functools.partial(layer, x),
        "oneDNN": _one_dnn(layer, x),
        "Rushlight": contenders.compiled(workload, "rushlight"),
        "Rushlight exported": contenders.exported(workload),
    }
    for call in calls.values():
        torch.testing.assert_close(call(), expected, rtol=1e-4, atol=1e-4)
    times, flops = timing.race(calls, rounds, 0.05), 2 * expected.numel() * layer.weight[0].numel()
    rates = {k: f"{flops / statistics.median(each) / 1e9:.0f}" for k, each in times.items()}
    return {
        "Shape": name,
        **rates,
        "Exported, × oneDNN": timing.speed(times["Rushlight exported"], times["oneDNN"]),
    }


def convolution(settings: tuple[int, ...]) -> tuple[str, nn.Module, torch.Tensor]:
    channels, features, side, window, stride, groups = settings
    name = f"{window}×{window}, {channels} to {features} on {side}×{side}"
    name += f", stride {stride}" * (stride > 1) + f", {groups} groups" * (groups > 1)
    layer = nn.Conv2d(channels, features, window, stride, window // 2, groups=groups)
    return name, layer, torch.randn(1, channels, side, side).to(memory_format=torch.channels_last)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    timing.print_machine()
    cases = [(f"{m}×{n}×{k}", nn.Linear(k, n), torch.randn(m, k)) for m, n, k in MATMULS]
    timing.print_table(
        measured(*case, rounds) for case in (*cases, *map(convolution, CONVOLUTIONS))
    )


if __name__ == "__main__":
    main()
