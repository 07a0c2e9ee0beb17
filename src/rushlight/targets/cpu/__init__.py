"""The CPU target: loop nests to LLVM IR with explicit vectors, and on to object code."""
