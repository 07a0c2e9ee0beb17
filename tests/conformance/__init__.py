"""PyTorch's own OpInfo and ModuleInfo databases, against eager, on every target."""
