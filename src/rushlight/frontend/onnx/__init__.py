"""ONNX as a way in. Nothing here imports PyTorch."""
