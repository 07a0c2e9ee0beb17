"""How far a result may lie from an oracle's, by rounding alone."""


def is_rounding(our_error: float, oracles_error: float, largest: float) -> bool:
    """The errors are against float64. A sum in another order may err 8 times as much."""
    return our_error <= max(8 * oracles_error, 1e-6 * largest)
