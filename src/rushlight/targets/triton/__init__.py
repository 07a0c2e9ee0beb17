"""The Triton target: the same loop nests and fusion as the CPU's, as Triton source."""
