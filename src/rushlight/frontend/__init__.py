"""All that knows PyTorch: capture, aliasing, the rules from ATen to primitives, and calling."""
