"""What the tests need to play the part of a package that has a target."""

import sys
from importlib import metadata
from types import SimpleNamespace

from rushlight.ir.interpreter import interpret
from rushlight.ir.readings import readings
from rushlight.ir.sizes import evaluate
from rushlight.targets import plugins


def install(monkeypatch, module, *classes):
    """Gives each class of a module an entry point, which has its name in lower case."""
    monkeypatch.setitem(sys.modules, "vendor", sys.modules[module])
    ours = [metadata.EntryPoint(x.lower(), f"vendor:{x}", plugins.GROUP) for x in classes]
    known = metadata.EntryPoints([*metadata.entry_points(group=plugins.GROUP), *ours])
    monkeypatch.setattr(plugins, "metadata", SimpleNamespace(entry_points=known.select))


def interpreted(graph, *arrays):
    given, sizes = [n for x in arrays for n in x.shape], {}
    for symbol, at in readings([n for x in graph.inputs for n in x.shape]).items():
        sizes[symbol] = (given[at.position] - evaluate(at.rest, sizes)) // at.scale
    return interpret(graph, [sizes[s] for s in graph.symbols], arrays)
