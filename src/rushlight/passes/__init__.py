"""Passes from a Graph to a Graph."""
