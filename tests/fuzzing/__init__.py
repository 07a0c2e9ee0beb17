"""Random PyTorch programs, on which eager, the interpreter and the CPU target must agree."""
