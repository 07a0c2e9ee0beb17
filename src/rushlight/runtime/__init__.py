"""Loading and calling compiled code."""
