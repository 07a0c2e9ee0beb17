"""Brings a trace within torch-mlir's back-end contract: the ATen ops that its back ends take."""
