"""Whole training steps, lazily and through `torch.compile`; and the first lazy result."""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import contenders
import timing
import torch
import workloads


@dataclass(frozen=True)
class Task:
    model: torch.nn.Module
    batch: dict[str, torch.Tensor]
    optimiser: Callable[[Any], torch.optim.Optimizer]


def minilm() -> Task:
    """With dropout, as it is usually fine-tuned."""
    model = workloads.pretrained("AutoModelForSequenceClassification", workloads.MINILM)
    ids, mask = workloads.padded_tokens(8, 64)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": torch.randint(2, (8,))}
    return Task(model, batch, lambda weights: torch.optim.AdamW(weights, 2e-5))


def resnet() -> Task:
    import transformers

    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    batch = {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(1000, (8,))}
    model = transformers.ResNetForImageClassification(config)
    return Task(model, batch, lambda weights: torch.optim.SGD(weights, 1e-3, momentum=0.9))


TASKS = {"minilm-8x64": minilm, "resnet-18-8x64x64": resnet}


def stepper(task: Task, way: str) -> Callable[[], float]:
    """A step has the batch's copy to the device, both passes, the update and reading the loss."""
    import rushlight.lazy

    rushlight.lazy.configure(fallback="error")
    device = "lazy" if way == "Lazy" else "cpu"
    model = copy.deepcopy(task.model).train().to(device)
    optimiser = task.optimiser(model.parameters())

    def loss_of(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return model(**batch).loss

    if way in ("Inductor", "Rushlight"):
        loss_of = contenders.compile_apart(loss_of, way.lower())

    def step() -> float:
        loss = loss_of({name: x.to(device) for name, x in task.batch.items()})
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        rushlight.lazy.mark_step()
        return loss.item()

    return step


def contest(name: str, ways: list[str], rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    task, first, steps = TASKS[name](), {}, {}
    with torch.enable_grad():
        for way in ("Eager", *ways):
            start, steps[way] = time.perf_counter(), stepper(task, way)
            losses = [steps[way]() for _ in range(3)]
            first[way] = time.perf_counter() - start
            assert all(x == x for x in losses), f"{way} gave {losses}"
        times = timing.race(steps, rounds, 0.5)
    return {
        "Step": name,
        "Eager, ms": f"{statistics.median(times['Eager']) * 1e3:.0f}",
        **{f"{way}, × eager": timing.speed(times[way], times["Eager"]) for way in ways},
        **{f"{way}: three steps from cold, s": f"{first[way]:.1f}" for way in ways},
    }


def first_result(way: str) -> float:
    """Seconds from a loaded model, which include importing `rushlight.lazy` and moving it."""
    workload, start = workloads.load("smollm2-1x32"), time.perf_counter()
    if way == "Lazy":
        import rushlight.lazy

        rushlight.lazy.configure(fallback="error")
        assert workload.model is not None
        workload.model.to("lazy")
        workload.function(*(x.to("lazy") for x in workload.args)).cpu()
    else:
        contenders.CONTENDERS[way](workload)()
    return time.perf_counter() - start


def from_cold(function: Callable[..., Any], *args: Any) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        return timing.in_fresh_process(cache, function, *args)


def main() -> None:
    timing.serve_if_child()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(TASKS)}, and first-result")
    parser.add_argument("--no-inductor", action="store_true", help="it needs a C++ compiler")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    names, peers = (
        options.names or [*TASKS, "first-result"],
        [] if options.no_inductor else ["Inductor"],
    )
    timing.print_machine()
    ways = ["Lazy", "Rushlight", *peers]
    timing.print_table(from_cold(contest, x, ways, options.rounds) for x in TASKS if x in names)
    if "first-result" in names:
        cold = {f"{way}, s": from_cold(first_result, way) for way in ("Lazy", *peers)}
        timing.print_table([{"First result": "smollm2-1x32", **cold}])


if __name__ == "__main__":
    main()
