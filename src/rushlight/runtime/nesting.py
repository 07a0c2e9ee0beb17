"""The containers around a call's arguments and results, such as lists and dicts of tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rushlight.errors import InputError


class Nesting:
    """Python's own containers. A tree is None for a leaf, or a dict of its "kind", its "items" and
    any "keys", which JSON can hold. A dict of results is "named" if its keys are their names."""

    def __init__(
        self, arguments: Mapping[str, Any], positional: Sequence[str], results: Any
    ) -> None:
        """`positional` names the arguments that may be passed by position."""
        self.arguments, self.positional, self.results = dict(arguments), positional, results

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        names, given = self.arguments, dict(zip(self.positional, args, strict=False))
        if len(args) > len(given):
            raise InputError(
                f"the program takes {len(given)} arguments by position, not {len(args)}"
            )
        for name in kwargs:
            if name in given or name not in names:
                problem = "is given twice" if name in given else "was not among them at export"
                raise InputError(f"the arguments are {', '.join(names)}; {name} {problem}")
        given |= kwargs
        for name in names:
            if name not in given:
                raise InputError(
                    f"the argument {name} is missing: pass all that the model was exported with,"
                    " constants too"
                )
        return [x for name in names for x in self._argument_leaves(name, given[name])]

    def _argument_leaves(self, name: str, value: Any) -> Sequence[Any]:
        return [*_leaves(name, self.arguments[name], value)]

    def unflatten(self, results: list[Any]) -> Any:
        return built(self.results, iter(results))

    def result_paths(self) -> list[str]:
        """Such as `[0]` and `['logits']`."""
        return [*_paths("", self.results)]

    def result_names(self) -> list[str]:
        """Such as `result[0]`, or an ONNX model's `logits`."""
        if not (self.results and self.results.get("named")):
            return [f"result{path}" for path in self.result_paths()]
        return [x for key, item in _keys(self.results) for x in _paths(key, item)]


def _keys(tree: Any) -> Iterator[tuple[Any, Any]]:
    return zip(tree.get("keys", range(len(tree["items"]))), tree["items"], strict=True)


def _paths(path: str, tree: Any) -> Sequence[str]:
    if tree is None:
        return [path]
    return [x for key, item in _keys(tree) for x in _paths(f"{path}[{key!r}]", item)]


def _leaves(name: str, tree: Any, value: Any) -> Iterator[Any]:
    if tree is None:
        yield value
        return
    keys, items = tree.get("keys"), tree["items"]
    value = value._asdict() if keys and hasattr(value, "_asdict") else value
    if keys is not None and not (isinstance(value, Mapping) and set(value) == set(keys)):
        raise InputError(f"{name} must be a dict with the keys {keys}")
    if keys is None and not (isinstance(value, list | tuple) and len(value) == len(items)):
        raise InputError(f"{name} must be a list or a tuple of {len(items)}")
    for key, item in _keys(tree):
        yield from _leaves(f"{name}[{key!r}]", item, value[key])


def built(tree: Any, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    items = [built(item, leaves) for item in tree["items"]]
    if tree["kind"] == "dict":
        return dict(zip(tree["keys"], items, strict=True))
    return items if tree["kind"] == "list" else tuple(items)
