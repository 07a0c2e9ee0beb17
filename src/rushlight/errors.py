"""The exceptions and warnings that Rushlight raises."""


class RushlightError(Exception):
    """The base of every error that Rushlight raises on purpose."""


class UnsupportedError(RushlightError):
    """The program holds something that Rushlight cannot compile."""


class InputError(RushlightError):
    """An argument or option is not one that the compiler, or the compiled code, accepts."""


class FormatError(RushlightError):
    """A saved executable, or a Graph's text, is not one that can be read."""


class InternalError(RushlightError):
    """A bug in Rushlight: one of its stages made something that is not legal."""


class FallbackWarning(UserWarning):
    """PyTorch runs some of a compiled graph's ops."""
