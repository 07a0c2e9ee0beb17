"""An explanation as one page of HTML, with no script and nothing to fetch."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterable, Iterator
from importlib import resources

from rushlight.tools.explain import layers
from rushlight.tools.explain.facts import Compiled, Facts, StageText, StepFacts, amount, duration
from rushlight.tools.explain.table import HEADINGS, alike, cells

_LONGEST_STAGE = 2_000_000


class _Markup(str):
    """Text that is HTML already. All other text is escaped."""


def _tag(name: str, *children: str | Iterable[str], **attributes: str) -> _Markup:
    parts = itertools.chain.from_iterable([x] if isinstance(x, str) else x for x in children)
    inside = "".join(x if isinstance(x, _Markup) else html.escape(x) for x in parts)
    listed = "".join(f' {k.rstrip("_")}="{html.escape(v)}"' for k, v in attributes.items())
    return _Markup(f"<{name}{listed}>{inside}</{name}>")


def html_of(facts: Facts) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text("ascii")
    body = _tag(
        "body",
        _tag("h1", facts.name),
        _tag("p", f"{facts.summary}. {facts.limit}."),
        _time_chart(facts),
        _listing("Graph breaks", facts.graph_breaks),
        _listing("Run by PyTorch", facts.fallbacks),
        _layers(facts),
        (_graph(facts, k, graph) for k, graph in enumerate(facts.graphs)),
    )
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"{_tag('title', f'{facts.name} in Rushlight')}<style>{style}</style>{body}</html>\n"
    )


def _listing(title: str, lines: tuple[str, ...]) -> Iterator[str]:
    if lines:
        yield from [_tag("h2", title), _tag("ul", (_tag("li", line) for line in lines))]


def _layers(facts: Facts) -> Iterator[str]:
    if facts.layers:
        head = _tag("thead", _tag("tr", (_tag("th", x) for x in layers.HEADINGS)))
        rows = (_tag("tr", (_tag("td", x) for x in row)) for row in layers.rows(facts.layers))
        yield from [_tag("h2", "Quantised"), _tag("table", head, _tag("tbody", rows))]


def _time_chart(facts: Facts) -> Iterator[str]:
    bars, kinds = [], dict[str, float]()
    for k, graph in enumerate(facts.graphs):
        rows = {n: numbers[0] for _, numbers in alike(graph.steps) for n in numbers}
        for x in graph.steps:
            kinds[x.kind] = kinds.get(x.kind, 0) + x.seconds
            share = min(facts.limit.share(x)[0], 1) if x.bytes else 1
            fill = _tag("span", class_=x.kind, style=f"height: {share:.1%}")
            link = f"#step-{k}-{rows[x.number]}"
            title = f"Step {x.number}: {x.kind} {x.loops}, {duration(x.seconds)}"
            width = f"flex: {x.seconds / (facts.steps_seconds or 1) * 100:.4f}"
            bars.append(_tag("a", fill, class_=x.kind, href=link, title=title, style=width))
    yield _tag("h2", "Time")
    yield _tag("p", "The steps in order. Width is time, and height the share of the limit reached.")
    yield _tag("div", bars, class_="time")
    ranked = sorted(kinds.items(), key=lambda item: -item[1])
    keys = (_tag("span", _tag("i", class_=x), f"{x} {duration(time)}") for x, time in ranked)
    yield _tag("p", keys, class_="legend")


def _graph(facts: Facts, number: int, graph: Compiled) -> str:
    rows = (_rows(facts, number, step, len(numbers)) for step, numbers in alike(graph.steps))
    head = _tag("thead", _tag("tr", (_tag("th", x) for x in HEADINGS)))
    caption = f"{graph.memory}. Each row is one of its blocks, from the first step to the last."
    steps = _tag("h2", f"Graph {number}"), _tag("table", head, rows)
    memory = _tag("h3", "Memory"), _tag("p", caption), *_memory_chart(graph)
    return _tag("section", steps, memory, _tag("h3", "Stages"), map(_stage, graph.stages))


def _stage(stage: StageText) -> str:
    summary = _tag("summary", f"{stage.name} ", _tag("small", duration(stage.seconds)))
    more = "\n(and more)" * (len(stage.text) > _LONGEST_STAGE)
    return _tag("details", summary, _tag("pre", stage.text[:_LONGEST_STAGE], more))


def _rows(facts: Facts, graph: int, step: StepFacts, times: int) -> str:
    figures = [_tag("td", x) for x in cells(facts, step, times)]
    figures[2] = _tag("td", _tag("i", class_=step.kind), step.kind)
    notes = []
    for x in step.lines:
        place, ops = f"{x.place} ", ", ".join(x.ops)
        code = _tag("code", x.code or ops, title=ops)
        notes.append(_tag("div", _tag("span", place, title=x.file), code))
    if step.choice:
        notes.append(_tag("div", f"Chosen: {step.choice}."))
    if step.apart:
        notes.append(_tag("div", f"Not fused with step {step.after}: {step.apart}."))
    summary = _tag("summary", "Loops" if step.loops else "More")
    notes.append(_tag("details", summary, _tag("pre", step.text)))
    cell = _tag("td", notes, colspan=str(len(HEADINGS) - 1))
    rows = _tag("tr", figures), _tag("tr", _tag("td"), cell, class_="notes")
    return _tag("tbody", rows, id=f"step-{graph}-{step.number}")


def _memory_chart(graph: Compiled) -> Iterator[str]:
    steps = 1 + max((x.last for block in graph.blocks for x in block.tenants), default=0)
    for block in graph.blocks:
        tenants = (
            _tag(
                "span",
                title=f"{x.name}, {amount(x.bytes, 'B')}, steps {x.first} to {x.last}",
                style=f"left: {x.first / steps:.2%}; width: {(x.last + 1 - x.first) / steps:.2%};"
                f" height: {max(x.bytes / (block.bytes or 1), 0.1):.0%}",
            )
            for x in block.tenants
        )
        label = _tag("small", amount(block.bytes, "B"))
        yield _tag("div", label, _tag("div", tenants), class_="block")
