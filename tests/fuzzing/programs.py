"""Writes random programs, as Python text.

Their values are small whole numbers, so that no order of summing changes a result and no comparison
is close. Functions that round come last, and nothing reads what they give.
"""

import ast
import copy
import functools
import random
import re
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from rushlight.runtime.program import may_overlap_itself

_EXTENTS = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33)
_DTYPES = ["float32"] * 5 + ["float64", "bfloat16", "float16", "int64", "int32", "int8", "uint8"]
_MOST_ELEMENTS = 40_000

_POINTWISE = """
    ({x} + {y}).clamp(max=6) | ({x} - {y}).clamp(-6, 6) | ({x} * {y}).clamp(-6, 6) | -{x}
    torch.maximum({x}, {y}) | torch.where({x} > {y}, {x}, {k}) | {x}.abs() | {x}.relu()
    {x} % {p} | {x} // {p} | ({x} <= {y}).to({x}.dtype) | ({x} != {y}).to({x}.dtype)
    {x}.to(torch.{dtype}) | ({x} / 2).round() | ({x} / 4).floor()
    ({x} / 4).ceil() | ({x} / 4).trunc()
    ({x}.long() ^ {y}.long()) % 7 | ({x}.long() & {y}.long()).bitwise_or(1) % 7
    (~{x}.int() << 1 >> 2) % 7
    {x}.signbit().to({x}.dtype) * {x}.ne(0) | {x} + {x}.shape[{d}] % 3 | {x}.tril({k})
    {x} + torch.arange({x}.shape[-1]) % 3
"""
_VIEWS = """
    {x}.transpose({d}, {e}) | {x}.unsqueeze({d}) | {x}.flatten({d}) | {x}.select({d}, {k})
    {x}[..., {k}:] | {x}[:{k}] | {x}[{k}::{p}] | {x}[..., ::{p}] | {x}.movedim({d}, {e})
    {x}.unflatten({d}, ({p}, -1)) | {x}.reshape({x}.shape[::-1]) | {x}.diagonal({k}, {d}, {e})
    {x}.unsqueeze(0).expand({p}, *{x}.shape) | {x}.unfold({d}, 2, {p}) | {x}.contiguous()
"""
_MOVEMENT = """
    {x}.flip({d}) | {x}.roll({k}, {d}) | torch.cat([{x}, {y}], {d}) | torch.stack([{x}, {y}], {d})
    F.pad({x}, ({p}, {k}), value=3) | F.pad({x}, (1, 1), mode='replicate') | {x}.clone()
    {x}.repeat_interleave({p}, {d}) | torch.cat([{x}, {y}, {x}, {y}, {x}], {d})
"""
_REDUCTIONS = """
    {x}.float().sum({d}) % 5 | {x}.amax({d}, keepdim=True) | {x}.amin() | {x}.argmax({d}) % 5
    {x}.float().cumsum({d}) % 5 | {x}.cummax({d}).values | ({x} > 0).any({d}).float()
    {x}.sort(dim={d}, stable=True).indices % 5 | {x}.topk(2, {d}).values
    ({x} - {x}.amax({d}, keepdim=True)).clamp(-6, 6) | F.max_pool2d({x}.float(), 2, {p}, 1)
    torch.bucketize({x}.float(), {y}.float().flatten().sort().values) % 5
"""
_CONTRACTIONS = """
    {x}.float() @ {y}.float().mT % 5 | {x}.float().mT @ {y}.float() % 5
    F.linear({x}.float(), {y}.float().flatten(0, -2)) % 5
    F.conv1d({x}.float(), {y}.float()[..., :{p}], None, {p}, 1) % 5
    F.conv2d({x}.float(), {y}.float()[..., :3, :{p}], padding={p}) % 5
"""
_INDEXING = """
    {x}.index_select({d}, {y}.flatten()[:9].long() % {x}.shape[{d}])
    {x}.gather({d}, {y}.long() % {x}.shape[{d}]) | {x}[{y}.long() % {x}.shape[0]]
    {x}.float().scatter_add({d}, {y}.long() % {x}.shape[{d}], {y}.float()) % 5
    {x}.scatter_reduce({d}, {y}.long() % {x}.shape[{d}], {y}.to({x}.dtype), 'amax')
"""
_SIZED_BY_DATA = "{x}[{y} > 0].float().sum() % 5"
_WRITES = """
    {x}.neg_() | {x}.clamp_(max={p}) | {x}.copy_({y}.clone()) | {x}.masked_fill_({y} > 0, {p})
    {x}[..., {k}:].fill_({p}) | {x}[::{p}].copy_({x}[::{p}].flip(0)) | {x}.select({d}, {k}).zero_()
    {x}.sub_({y}.flip({d})).clamp_(-6, 6)
    {x}.index_fill_({d}, {y}.flatten()[:2].long() % {x}.shape[{d}], 2)
"""
_LAST = """
    {x}.softmax({d}) | F.layer_norm({x}, {x}.shape[-1:]) | {x}.mean({d}) | {x}.exp() | {x}.tanh()
    {x}.abs().log1p() + {x}.abs().sqrt() | ({x}.abs() + 1).log() * {x}.erf() | {x}.sin() + {x}.cos()
    ({x} / 8).tan() + ({x} / 8).expm1() | torch.atan2({x}.abs(), {x} + 0.5) | ({x}.abs() + 1) ** 1.5
    F.scaled_dot_product_attention({x} % 7 / 4, {x}.flip(-2) % 7, {x} % 7, is_causal={p} > 2)
"""


def _templates(table):
    return [part.strip() for line in table.strip().splitlines() for part in line.split(" | ")]


_FAMILIES = [
    *map(_templates, [_POINTWISE] * 3 + [_VIEWS] * 3 + [_WRITES] * 2),
    *map(_templates, [_MOVEMENT, _REDUCTIONS, _CONTRACTIONS, _INDEXING]),
]


@dataclass
class Program:
    inputs: list
    """For each, its dtype, its shape in which "a" and "b" vary, and whether it is transposed."""
    statements: list
    """Pairs of a name and an expression."""
    results: list
    sizes: list
    """The values of "a" and "b" in each call."""

    def __str__(self):
        lines = [f"# {self.inputs} at {self.sizes}"]
        lines.append(f"def program({', '.join(f'x{k}' for k in range(len(self.inputs)))}):")
        lines += [f"    {name} = {expression}" for name, expression in self.statements]
        return "\n".join([*lines, f"    return [{', '.join(self.results)}]"])

    @property
    def is_dynamic(self):
        return any(isinstance(size, str) for _, shape, _ in self.inputs for size in shape)

    @property
    def needs_dynamo(self):
        """Some size varies, or depends on data."""
        return self.is_dynamic or any("> 0]" in expression for _, expression in self.statements)

    @property
    def op_count(self):
        return sum(_op_count(expression) for _, expression in self.statements)

    def function(self):
        scope = {"torch": torch, "F": F}
        exec(compile(str(self), "<program>", "exec"), scope)
        return scope["program"]

    def arguments(self, call):
        numbers, made = torch.Generator().manual_seed(call), []
        for dtype, shape, transposed in self.inputs:
            sizes = [self.sizes[call].get(size, size) for size in shape]
            least = 0 if dtype == "uint8" else -3
            x = torch.randint(least, 5, sizes[:: -1 if transposed else 1], generator=numbers)
            x = x.to(getattr(torch, dtype))
            made.append(x.permute(*reversed(range(x.dim()))) if transposed else x)
        return made


@functools.cache
def _op_count(expression):
    """Its calls, operators and subscripts, but for those on sizes and numbers."""
    text = re.sub(r"\.shape\[.*?\]|-(?=\d)", "", expression)
    kinds = ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare | ast.Subscript
    return sum(isinstance(node, kinds) for node in ast.walk(ast.parse(text)))


def _is_tame(x):
    return x.dim() <= 5 and x.numel() <= _MOST_ELEMENTS and bool((x.double().abs() <= 256).all())


def generate(seed, fewest=5, most=40):
    r = random.Random(seed)
    # Only some are dynamic, since PyTorch takes ten times as long to trace those.
    extents = [*_EXTENTS, *"aaaaaabbbbbb" * (r.random() < 0.12), *[0] * (r.random() < 0.2)]
    shape = [r.choice(extents) for _ in range(r.choice([1, 2, 2, 3, 3, 3, 4]))]
    shapes = [[size if r.random() < 0.85 else 1 for size in shape] for _ in range(r.randint(0, 2))]
    inputs = [(r.choice(_DTYPES), s, r.random() < 0.2) for s in (shape, *shapes)]
    sizes = [{"a": r.choice([4, 6, 12]), "b": r.choice([5, 10, 19])} for _ in range(2)]
    program, length = Program(inputs, [], [], sizes), r.randint(fewest + 2, most)
    scopes = [
        {"torch": torch, "F": F} | {f"x{k}": x for k, x in enumerate(program.arguments(call))}
        for call in range(2)
    ]
    names = [f"x{k}" for k in range(len(inputs))]

    def attempt(template, last=False):
        x = names[-1] if r.random() < 0.5 else r.choice(names)
        rank, writes = max(scopes[0][x].dim(), 1), "_(" in template
        alike = [y for y in names if all(s[y].shape == s[x].shape for s in scopes)]
        expression = template.format(
            x=f"{x}.float()" if last else x,
            y=r.choice(alike if r.random() < 0.7 else names),
            d=r.randrange(-rank, rank),
            e=r.randrange(rank),
            k=r.randint(-2, 2),
            p=r.randint(1, 3),
            dtype=r.choice(_DTYPES[:-1]),
        )
        if program.op_count + _op_count(expression) > length:
            return None
        try:
            # A write is tried on copies first, since it may fail in just one of the calls.
            trials = [copied(scope) if writes else scope for scope in scopes]
            values = [eval(expression, scope) for scope in trials]
            repeats = writes and any(_may_repeat(scope[x]) for scope in scopes)
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
            return None
        if (
            repeats
            or values[0].dim() != values[1].dim()
            or not (last or all(map(_is_tame, values)))
        ):
            return None
        name = f"v{len(program.statements)}"
        program.statements.append((name, expression))
        for k, value in enumerate(values):
            scopes[k] = trials[k] | {name: value}
        return name

    with warnings.catch_warnings(action="ignore"):
        families = _FAMILIES + [[_SIZED_BY_DATA]] * 2 * (r.random() < 0.04)
        for _ in range(length * 20):
            if program.op_count >= length - 2 - length // 8:
                break
            if name := attempt(r.choice(r.choice(families))):
                names.append(name)
        length = most
        last = attempt(r.choice(_templates(_LAST)), last=True)
    used = " ".join(expression for _, expression in program.statements).replace(".", " ").split()
    unread = [name for name in names[len(inputs) :] if name not in used]
    program.results = [*r.sample(unread, min(len(unread), 6)), names[-1], *filter(None, [last])]
    return program


def copied(scope):
    return scope | copy.deepcopy({k: x for k, x in scope.items() if isinstance(x, torch.Tensor)})


def _may_repeat(x):
    """A write to elements that share memory has no defined result."""
    return may_overlap_itself(x.shape, x.stride())
