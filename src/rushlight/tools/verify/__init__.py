"""`rushlight.verify`: finds the first op whose compiled result differs from an oracle's."""
