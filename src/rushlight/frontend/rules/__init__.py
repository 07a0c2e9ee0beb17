"""The rules that turn ATen ops into primitives. Importing a module registers its rules."""

from rushlight.frontend.rules import (  # noqa: F401
    activations,
    contraction,
    convolution,
    elementary,
    factories,
    indexing,
    losses,
    movement,
    normalisation,
    padding,
    pointwise,
    pooling,
    reductions,
    resampling,
)
from rushlight.frontend.rules.registry import RULES

__all__ = ["RULES"]
