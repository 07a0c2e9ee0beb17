"""An explanation for the terminal. Steps that are alike, as each layer's are, share a row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rushlight.tools.explain import layers
from rushlight.tools.explain.facts import Facts, StepFacts, amount, duration

_FIGURES = ("Time", "Share", "FLOP/s", "Bytes", "Of the limit")
HEADINGS = ("Step", "Times", "Kind", "Loops", "Tile", *_FIGURES)


def alike(steps: Sequence[StepFacts]) -> list[tuple[StepFacts, list[int]]]:
    """Slowest first: each group's first step, with the figures of them all, and their numbers."""
    groups: defaultdict[object, list[StepFacts]] = defaultdict(list)
    for x in steps:
        lines = tuple(y if y.number else y.ops for y in x.lines)  # Each layer has its own nodes.
        groups[x.kind, x.loops, x.tiling, lines, x.apart, x.choice, x.loops or x.text].append(x)
    totals = []
    for group in groups.values():
        seconds = sum(x.seconds for x in group)
        flops, traffic = sum(x.flops for x in group), sum(x.bytes for x in group)
        total = replace(group[0], seconds=seconds, flops=flops, bytes=traffic)
        totals.append((total, [x.number for x in group]))
    return sorted(totals, key=lambda pair: -pair[0].seconds)


def cells(facts: Facts, step: StepFacts, times: int) -> list[str]:
    """A step's row of the table, in the order of `HEADINGS`."""
    share, bound = facts.limit.share(step)
    return [
        str(step.number),
        str(times),
        step.kind,
        step.loops,
        step.tiling,
        duration(step.seconds),
        f"{step.seconds / (facts.steps_seconds or 1):.0%}",
        amount(step.flops / step.seconds, "") if step.flops and step.seconds else "",
        amount(step.bytes, "B") if step.bytes else "",
        f"{share:.0%} of {bound}" if step.bytes else "",
    ]


def _notes(step: StepFacts) -> Iterator[str]:
    if not step.loops:
        yield step.text
    for x in step.lines:
        yield f"{x.place}  {', '.join(x.ops)}"
    if step.choice:
        yield step.choice
    if step.apart:
        yield f"not fused with step {step.after}: {step.apart}"


def _all_lines(facts: Facts) -> Iterator[str]:
    yield f"{facts.name}: {facts.summary}"
    yield str(facts.limit)
    for number, graph in enumerate(facts.graphs):
        groups = alike(graph.steps)
        rows = [list(HEADINGS), *(cells(facts, step, len(numbers)) for step, numbers in groups)]
        (head, *body), indent = layers.aligned(rows), max(len(row[0]) for row in rows) + 2
        yield from ["", f"Graph {number}", head]
        for row, (step, _) in zip(body, groups, strict=True):
            yield row
            yield from (" " * indent + note for note in _notes(step))
        yield graph.memory
    if facts.layers:
        yield from ["", "Quantised", *layers.aligned([layers.HEADINGS, *layers.rows(facts.layers)])]
    for title, listing in ("Graph breaks", facts.graph_breaks), ("Run by PyTorch", facts.fallbacks):
        yield from ["", f"{title}:{' none' * (not listing)}", *(f"  {x}" for x in listing)]


def text_of(facts: Facts) -> str:
    return "\n".join(map(layers.printable, _all_lines(facts)))
