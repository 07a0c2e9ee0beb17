"""The targets that a Graph is compiled for."""
