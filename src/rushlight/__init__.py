"""Rushlight, a PyTorch compiler. Use it as `torch.compile(model, backend="rushlight")`."""

from rushlight.errors import InputError, RushlightError, UnsupportedError

__all__ = ["InputError", "RushlightError", "UnsupportedError"]
