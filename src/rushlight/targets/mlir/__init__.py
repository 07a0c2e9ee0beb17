"""The MLIR targets: one printer, and an emitter for each dialect."""
