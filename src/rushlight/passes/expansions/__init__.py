"""Primitives written in terms of others, for the targets that lack them."""
