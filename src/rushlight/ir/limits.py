"""The most that Rushlight takes. Each is far above what real models need; docs/limits.md says what
becomes of a program beyond one."""

MOST_RANK = 30
"""Of a model's tensors. A rule may split each axis in two, and add a few."""
MOST_CALLS = 1 << 17
"""In a captured graph."""
MOST_REGIONS = 16
"""Branches and loops within each other."""
MOST_BYTES = 1 << 46
"""Of one temporary buffer. One of this size for every thread still fits in 64 bits."""

MOST_AXES, MOST_NODES = 64, 1 << 22
"""In a Graph's text."""
MOST_TERMS, MOST_NESTING = 256, 64
"""Of a size there, and of its brackets."""
