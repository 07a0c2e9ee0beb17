"""The Graph: sizes, types, primitives, the verifier, the text form and the interpreter."""
